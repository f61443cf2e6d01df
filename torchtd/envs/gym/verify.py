"""Checking a model that a user vouches for against what the env really does."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import gymnasium
import numpy as np

from torchtd.envs.finite.mdp import MDP
from torchtd.errors import UsageError

MIN_STEPS, MAX_STEPS, STEPS_PER_PAIR = 50_000, 300_000, 100
RESETS = 5_000
LONGEST_EPISODE = 10_000
# A true model fails one test of frequencies with a chance of about exp(-SURPRISE).
SURPRISE = 25.0

Chances = Mapping[Any, float]


def verify(mdp: MDP, env: gymnasium.Env) -> int:
    """Raise unless the unwrapped env behaves like `mdp`; return the number of steps compared."""
    env.reset(seed=0)
    starts = Counter(mdp.observations.encode_one(env.reset()[0]) for _ in range(RESETS))
    tests: dict[str, tuple[Counter, Chances]] = {
        "At reset": (starts, dict(enumerate(mdp.start.tolist())))
    }
    steps = min(max(STEPS_PER_PAIR * mdp.legal.size, MIN_STEPS), MAX_STEPS)
    for (state, action), seen in _explore(mdp, env, steps).items():
        tests[_place(mdp, state, action)] = seen, _listed(mdp, state, action)

    # Many small errors, none telling alone, show in the G-test of all the pairs together.
    statistic = freedom = 0.0
    for place, (seen, listed) in tests.items():
        n = seen.total()
        for outcome in seen.keys() | listed.keys():
            share, chance = seen[outcome] / n, listed.get(outcome, 0.0)
            if n * (_divergence(share, chance) + _divergence(1 - share, 1 - chance)) > SURPRISE:
                raise _mismatch(
                    f"{place}, {_describe(mdp, outcome)} came {seen[outcome]:,} times in {n:,}, "
                    f"but its listed probability is {chance:.6g}"
                )
        possible = {outcome: chance for outcome, chance in listed.items() if chance}
        if n * min(possible.values()) >= 10:
            statistic += 2 * n * sum(_divergence(seen[key] / n, p) for key, p in possible.items())
            freedom += len(possible) - 1
    if statistic > 1.05 * freedom + 2 * math.sqrt(freedom * SURPRISE) + 2 * SURPRISE:
        raise _mismatch("Over all states, outcomes do not come as often as their probabilities say")
    return steps


def _explore(mdp: MDP, env: gymnasium.Env, steps: int) -> dict[tuple[int, int], Counter]:
    """Count each pair's outcomes along a walk that heads for the pairs it has tried least."""
    counts: dict[tuple[int, int], Counter] = defaultdict(Counter)
    novelty: dict[int, list[float]] = defaultdict(lambda: [100.0] * mdp.n_actions)
    can_act = np.count_nonzero(mdp.legal, axis=1)
    left = state = 0
    for _ in range(steps):
        if not left:
            state = mdp.observations.encode_one(env.reset()[0])
            left = mdp.time_limit or LONGEST_EPISODE
        if not can_act[state]:
            raise _mismatch(f"The env reached {_describe(mdp, state)}, where P lists no outcome")
        scores = novelty[state]
        action = scores.index(max(scores))
        observation, reward, terminated, truncated, _ = env.step(mdp.actions.decode_one(action))
        successor = mdp.observations.encode_one(observation)
        left = 0 if terminated else left - 1
        if truncated and left:
            raise _mismatch(f"{_place(mdp, state, action)}, the env truncated by a rule of its own")
        seen = counts[state, action]
        seen[_outcome(successor, reward, terminated)] += 1
        ahead = 0.0 if terminated else max(novelty[successor])
        scores[action] = 1 / seen.total() + 0.9 * ahead
        state = successor
    return counts


def _outcome(next_state: Any, reward: Any, terminated: Any) -> Hashable:
    # An env may pay in float32 what its table lists in float64.
    return int(next_state), float(np.float32(reward)), bool(terminated)


def _listed(mdp: MDP, state: int, action: int) -> Chances:
    chances: dict[Hashable, float] = defaultdict(float)
    pair = state * mdp.n_actions + action
    for i in range(mdp.first[pair], mdp.first[pair + 1]):
        ends = mdp.terminated[i] and not (mdp.trapped is not None and mdp.trapped[i])
        chances[_outcome(mdp.next_state[i], mdp.reward[i], ends)] += mdp.probability[i]
    return chances


def _divergence(share: float, chance: float) -> float:
    """One term of the Kullback-Leibler divergence."""
    if share <= 0:
        return 0.0
    return share * math.log(share / chance) if chance > 0 else math.inf


def _place(mdp: MDP, state: int, action: int) -> str:
    return f"In {_describe(mdp, state)}, action {mdp.actions.decode_one(action)}"


def _describe(mdp: MDP, outcome: Any) -> str:
    if isinstance(outcome, tuple):
        return f"next {_describe(mdp, outcome[0])} (reward {outcome[1]:g}, terminated {outcome[2]})"
    return f"state {mdp.observations.decode_one(outcome)}"


def _mismatch(finding: str) -> UsageError:
    return UsageError(
        f"The env's P is not what its step and reset do. {finding}. Correct P and "
        "initial_state_distrib, or leave out trust_model to learn from the env itself."
    )
