"""The model of a generated env is exact, or there is none.

The check on the real env is left out for most seeds. The true model is a sharper test, and quicker.
To try more seeds than the tests do: `python tests/extraction/test_generated_envs.py FIRST LAST`.
Given one seed twice, it also prints that env's source.
"""

import random
import re
import sys
from collections import Counter, defaultdict
from contextlib import nullcontext
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
from programs import program
from scipy import stats

from torchtd.envs.gym import extraction, variation
from torchtd.envs.gym.extraction import effort, walk
from torchtd.envs.resolve import resolve

TOLERANCE = 1e-9
# The check on the real env rejects only a model that extraction got wrong. The other is a crash.
OUR_FAULT = re.compile("the real env|could not be examined")
SEEDS_PER_CASE, CHECK_EVERY = 50, 10
LEAST_SHARE_WITH_A_MODEL = 0.75


def plain(observation):
    return tuple(np.ravel(observation).tolist())


class Extracted:
    """An MDP, with the methods by which a `Program` gives its true model."""

    is_timed = False

    def __init__(self, mdp):
        self.mdp, self.ends, self.n_actions = mdp, mdp.real_ends(), mdp.n_actions

    def starts(self):
        return {state: chance for state, chance in enumerate(self.mdp.start.tolist()) if chance}

    def outcomes(self, state, action, time):
        mdp, chances = self.mdp, Counter()
        for each in range(*mdp.first[state * mdp.n_actions + action :][:2]):
            outcome = int(mdp.next_state[each]), float(mdp.reward[each]), bool(self.ends[each])
            chances[outcome] += float(mdp.probability[each])
        return chances

    def observe(self, state):
        row = state if self.mdp.row is None else self.mdp.row[state]
        return plain(self.mdp.observations.decode_one(row))


def behavior(model, limit):
    """The best return in `limit` steps, and the chance under random actions of each event.

    An event is (step, observation, action, next observation, reward, terminated).
    """
    outcomes, observe, actions = cache(model.outcomes), cache(model.observe), range(model.n_actions)
    events, layers, reached = defaultdict(float), [], model.starts()
    for step in range(1, limit + 1):
        time = step if model.is_timed else None  # so that steps share their outcomes if they can
        layers.append({state: [outcomes(state, a, time) for a in actions] for state in reached})
        before, reached = reached, defaultdict(float)
        for state, choices in layers[-1].items():
            for action, chances in enumerate(choices):
                for (after, reward, ended), chance in chances.items():
                    weight = before[state] * chance / model.n_actions
                    events[step, observe(state), action, observe(after), reward, ended] += weight
                    if not ended:
                        reached[after] += weight

    def worth(chances, later):
        return sum(p * (r + (0 if end else later[s])) for (s, r, end), p in chances.items())

    values = dict.fromkeys(reached, 0)
    for layer in reversed(layers):
        values = {state: max(worth(each, values) for each in layer[state]) for state in layer}
    return sum(chance * values[state] for state, chance in model.starts().items()), events


def mistake(truth, mdp):
    """How the model differs from the truth, or None."""
    best, events = behavior(truth, truth.limit)
    # If every episode terminates in time, any limit that cuts none of them short is right.
    is_met = any(step == truth.limit and not ended for step, *_, ended in events)
    is_ample = (mdp.time_limit or truth.limit) >= max(events)[0]
    if mdp.time_limit != truth.limit and (is_met or not is_ample):
        return f"the time limit is {mdp.time_limit}, not {truth.limit}"
    if mdp.reward_std is not None and mdp.reward_std.any():
        return "the rewards are noisy"
    if mdp.restricted or not mdp.legal[mdp.next_state[~mdp.real_ends()]].all():
        return "some actions are missing"
    found_best, found = behavior(Extracted(mdp), truth.limit)
    for event in sorted(events.keys() | found.keys()):
        if abs(found[event] - events[event]) > TOLERANCE:
            return f"the chance of {event} is {found[event]:.9g}, not {events[event]:.9g}"
    if abs(found_best - best) > TOLERANCE:
        return f"the best return is {found_best}, not {best}"
    return None


# These limits are enough for such small envs, and make refusals quick.
@patch.object(effort, "BUDGET", 80_000)
@patch.object(walk, "WORK_PAST_LIMIT", 5_000)
@patch.dict(variation.LIMITS, {True: (1, 1, 0)})
def examine(seeds):
    """By seed: what is wrong with each model (None if nothing), and why the others have none."""
    mistakes, refusals = {}, {}
    for seed in seeds:
        truth = program(seed)
        with patch.object(extraction, "check_model") if seed % CHECK_EVERY else nullcontext():
            found = resolve(truth.make)
        if found.mdp is None:
            refusals[seed] = found.reason
        else:
            mistakes[seed] = mistake(truth, found.mdp)
    return mistakes, refusals


@pytest.mark.parametrize("first", range(0, 4 * SEEDS_PER_CASE, SEEDS_PER_CASE))
def test_a_generated_env_gets_its_true_model_or_none(first):
    mistakes, refusals = examine(range(first, first + SEEDS_PER_CASE))
    failures = {seed: text for seed, text in mistakes.items() if text}
    failures |= {seed: text for seed, text in refusals.items() if OUR_FAULT.search(text)}
    reports = [f"Seed {seed}: {text}\n{program(seed).source}" for seed, text in failures.items()]
    if reports:
        pytest.fail("\n\n".join(reports), pytrace=False)
    assert len(mistakes) >= LEAST_SHARE_WITH_A_MODEL * SEEDS_PER_CASE, refusals


def assert_truth_matches_play(seed, episodes):
    truth, seen, chooser = program(seed), Counter(), random.Random(-1)
    env, note = truth.make(), f"Seed {seed}:\n{truth.source}"
    # Each generator that the env may use gets a seed of its own, so that they are independent.
    random.seed(2)
    np.random.seed(2)
    env.unwrapped.rng = np.random.default_rng(1)
    for sides, die in getattr(env.unwrapped, "dice", {}).items():
        die.seed(sides)
    for episode in range(episodes):
        before = plain(env.reset(seed=None if episode else 0)[0])
        for step in range(1, truth.limit + 1):
            action = chooser.randrange(truth.n_actions)
            after, reward, terminated, truncated, _ = env.step(action)
            assert truncated == (step == truth.limit), note
            assert after in env.observation_space, note
            seen[step, before, action, before := plain(after), reward, terminated] += 1
            if terminated:
                break
    events = behavior(truth, truth.limit)[1]
    assert seen.keys() <= events.keys(), note
    counts = np.array([seen[event] for event in events])
    law = stats.binom(episodes, np.minimum(list(events.values()), 1))
    assert min(law.cdf(counts).min(), law.sf(counts - 1).min()) > 1e-8, note


def test_the_true_models_agree_with_real_play(monkeypatch):
    monkeypatch.setattr("programs.RARE", 0.3)  # or play would not reach the rare branches
    for seed in range(40):
        assert_truth_matches_play(seed, episodes=150)


if __name__ == "__main__":
    first, last = map(int, sys.argv[1:])
    if first == last:
        print(program(first).source)
    mistakes, refusals = examine(range(first, last + 1))
    wrong = {seed: text for seed, text in mistakes.items() if text}
    print(f"{len(mistakes)} models, of which {len(wrong)} are wrong")
    for seed, text in wrong.items():
        print(f"  seed {seed}: {text}")
    print(f"{len(refusals)} refusals")
    by_reason = defaultdict(list)
    for seed, reason in refusals.items():
        by_reason[re.sub(r"\d+([,.]\d+)*", "", reason)].append(seed)
    for reason, seeds in sorted(by_reason.items(), key=lambda pair: -len(pair[1])):
        print(f"  {len(seeds)}, such as {seeds[:5]}: {reason}")
