"""The check on the real env, alone: it is given a model, and extraction takes no part."""

import itertools
import random

import gymnasium
import numpy as np
import pytest
from walking import env, reason

from torchtd import MDP
from torchtd.envs.finite.outcomes import from_flat
from torchtd.envs.gym.validation import Mismatch, check_model
from torchtd.envs.spaces import Codec

STEPS = 2000


def coin(heads=0.5, **options):
    """One state and one action, which pays 1 or 0."""
    return MDP.from_table({0: [[(heads, 0, 1, False), (1 - heads, 0, 0, False)]]}, **options)


def tossing(toss, **options):
    return env(lambda self, _: (0, toss(self)), states=1, **options)


def lock(length, prize):
    """One of three actions leads on from each cell, and the others lead back to the start."""

    def step(self, action):
        is_right = action == self.x % 3
        is_open = is_right and self.x == length - 1
        return (self.x + 1) % length * is_right, prize * is_open, is_open

    return env(step, states=length, actions=3)


def table_of(make, states, actions, **options):
    """The model of an env that draws nothing, by trying each pair."""

    def outcome(state, action):
        real = make()
        real.reset()
        real.x = state
        return [(1.0, *real.step(action)[:3])]

    table = [[outcome(state, action) for action in range(actions)] for state in range(states)]
    return MDP.from_table(table, start=0, **options)


def test_it_follows_the_optimal_policy_where_random_play_never_goes():
    model = table_of(lock(300, 10), 300, 3)
    assert check_model(model, lock(300, 10), STEPS) >= STEPS
    message = r"state 299, action 2, the real env gave state 0 \(reward -10, terminated\), but the "
    with pytest.raises(Mismatch, match=message + r"model has state 0 \(reward 10, terminated\)"):
        check_model(model, lock(300, -10), STEPS)


@pytest.mark.parametrize("seed", range(5))
def test_it_finds_one_wrong_transition_far_from_the_best_path(seed):
    cell, move = random.Random(seed).randrange(1, 400), seed % 4

    def grid(bonus):
        def step(self, action):
            row, column = np.add(divmod(self.x, 20), [(0, 1), (1, 0), (0, -1), (-1, 0)][action])
            after = int(min(max(row, 0), 19) * 20 + min(max(column, 0), 19))
            return after, bonus * ((self.x, action) == (cell, move)) - 1, after == action == 0

        return env(step, states=400, actions=4)

    with pytest.raises(Mismatch, match=f"state {cell}, action {move},"):
        check_model(table_of(grid(0), 400, 4), grid(0.5), STEPS)


def test_it_plays_to_the_time_limit_though_the_best_policy_stops_at_once():
    def waiting(late=0, limit=3000):
        def step(self, action):
            self.t += 1
            return 0, late * (self.t == 2900) + action - 1, action == 1, self.t == limit

        return env(step, states=1, actions=2)

    model = table_of(waiting(), 1, 2, time_limit=3000)
    check_model(model, waiting(), STEPS)
    with pytest.raises(Mismatch, match="at step 2,900"):
        check_model(model, waiting(late=1), STEPS)
    with pytest.raises(Mismatch, match=r"step 2,999 .* real env was cut off"):
        check_model(model, waiting(limit=2999), STEPS)
    with pytest.raises(Mismatch, match=r"step 3,000 .* real env went on"):
        check_model(model, waiting(limit=3001), STEPS)


def twins(self):
    self.one, self.other = random.Random(1), random.Random(1)


def alternating(self):
    """Each toss is fair, but every second one is the opposite of the one before."""
    self.t += 1
    self.last = random.random() < 0.5 if self.t % 2 else not self.last
    return self.last


@pytest.mark.parametrize(
    ("model", "make"),
    [
        (coin(0.5), tossing(lambda _: random.random() < 0.4)),
        (coin(0.01), tossing(lambda _: 0)),
        (coin(1e-6), tossing(lambda _: random.random() < 0.01)),
        (
            coin(),
            tossing(lambda self: self.one.randrange(2) == self.other.randrange(2), init=twins),
        ),
        (coin(), tossing(lambda _: random.random() < 0.5, reset=lambda _: random.seed(42))),
        (coin(), tossing(alternating)),
    ],
)
def test_it_compares_frequencies(model, make):
    random.seed(0)
    with pytest.raises(Mismatch, match=r"times in [\d,]+ and .* probabilities are"):
        check_model(model, make, 4 * STEPS)


def test_an_outcome_that_never_comes_is_sought_out_among_many_states():
    def ring(broken):
        def step(self, action):
            heads = self.np_random.random() < 0.1 and self.x != broken
            return (self.x + action) % 30, heads

        return env(step, states=30, actions=2)

    ways = [[(0.1, s, 1, False), (0.9, s, 0, False)] for s in range(30)]
    model = MDP.from_table([[ways[s], ways[(s + 1) % 30]] for s in range(30)], start=0)
    check_model(model, ring(None), STEPS)
    with pytest.raises(Mismatch, match=r"state 17, .*\(reward 1\) 0 times"):
        check_model(model, ring(17), STEPS)


@pytest.mark.parametrize(
    ("mean", "std", "is_right"), [(1, 2, True), (1.5, 2, False), (1, 3, False)]
)
def test_it_compares_noise_on_the_reward(mean, std, is_right):
    model = MDP.from_outcomes([0], [0], [1.0], [0], [1.0], reward_std=[2.0])
    make = tossing(lambda self: self.np_random.normal(mean, std))
    if is_right:
        assert check_model(model, make, STEPS)
    else:
        with pytest.raises(Mismatch, match=r"reward -?\w+ to"):
            check_model(model, make, STEPS)


def test_it_filters_hidden_state():
    """Each toss of a coin with two heads or two tails is fair, and yet all are the same."""
    table = from_flat([0, 1], [0, 0], 1.0, [0, 1], [0.0, 1.0], False)
    shown = {"row": np.zeros(2, np.int32), "observations": Codec(gymnasium.spaces.Discrete(1))}
    model = MDP.assemble(table, [0.5, 0.5], **shown)

    def reset(self):
        self.side = self.np_random.integers(2)

    check_model(model, tossing(lambda self: self.side, reset=reset), STEPS)
    with pytest.raises(Mismatch, match="real env gave"):
        check_model(model, tossing(lambda self: self.np_random.integers(2)), STEPS)


def test_it_compares_masks():
    model = MDP.from_outcomes([0], [1], [1.0], [0], [1.0], n_actions=2)
    assert check_model(model, model.fresh, STEPS, masked=True)
    other = MDP.from_outcomes([0, 0], [1, 2], 1.0, [0, 0], [1.0, 1.0], n_actions=3)
    wider = MDP.from_outcomes([0], [1], [1.0], [0], [1.0], n_actions=3)
    with pytest.raises(Mismatch, match=r"allowed the actions \[1, 2\], but the model has \[1\]"):
        check_model(wider, other.fresh, STEPS, masked=True)


def test_it_plays_a_copy_that_is_seldom_made():
    made = itertools.count()
    init = lambda self: setattr(self, "prize", 1 + (next(made) == 12))  # noqa: E731
    with pytest.raises(Mismatch, match=r"reward 2"):
        check_model(coin(1), tossing(lambda self: self.prize, init=init), STEPS)


def test_copies_with_one_fixed_seed_are_no_mismatch():
    def init(self):
        self.rng, self.name = random.Random(3), random.random()

    assert check_model(coin(), tossing(lambda self: self.rng.random() < 0.5, init=init), STEPS)


@pytest.mark.parametrize("seed", range(12))
def test_a_right_model_passes_in_the_same_steps_each_time(seed):
    options = {"branching": 1 + seed % 4, "termination": 0.1 * (seed % 2), "seed": seed}
    model = MDP.random(4 + seed, 2, time_limit=[None, 1, 20][seed % 3], **options)
    assert check_model(model, model.fresh, 300) == check_model(model, model.fresh, 300)


def test_an_env_that_fails_the_check_is_stepped():
    class Twins(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(1)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            if seed is not None:
                self.other = np.random.default_rng(seed)
            return 0, {}

        def step(self, action):
            return 0, self.np_random.integers(2) == self.other.integers(2), True, False, {}

    assert "in state 0, action 0, the real env gave state 0 (reward 1" in reason(Twins)


def test_generators_with_one_seed_are_found_though_their_events_are_rare():
    def reset(self):
        if not hasattr(self, "other"):
            self.other = np.random.default_rng(self.np_random_seed)

    def both(self):
        return (self.np_random.random() < 1e-4) & (self.other.random() < 1e-4)

    with pytest.raises(Mismatch, match="two generators that have one seed"):
        check_model(coin(1e-8), tossing(both, reset=reset), STEPS)
    assert check_model(coin(), tossing(lambda self: self.other.random() < 0.5, reset=reset), STEPS)


def test_spare_copies_do_not_print(capsys):
    check_model(coin(1), tossing(lambda _: 1, init=lambda _: print(random.random())), STEPS)
    assert capsys.readouterr().out == ""


def test_costly_steps_shorten_the_check():
    calls = []
    make = tossing(lambda _: calls.append(0) or random.random() < 0.5)
    assert check_model(coin(), make, STEPS, seconds=0) == len(calls) < 10
