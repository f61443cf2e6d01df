"""Ordinary Python that a stand-in could get wrong, and that should still get its exact model."""

import copy
import enum
import functools
import logging
import operator
import random
import sys
import time
import types
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit
from walking import env, first_step, model, reason, total

import torchtd
from torchtd.envs.gym import extraction
from torchtd.envs.gym.extraction import effort, walk
from torchtd.envs.resolve import resolve


@pytest.fixture(autouse=True)
def without_the_check(monkeypatch):
    """The check on the real env would hide a mistake here behind a refusal."""
    monkeypatch.setattr(extraction, "check_model", lambda *_, **__: 0)
    monkeypatch.setattr(extraction, "_walked", {})
    monkeypatch.setattr(effort, "BUDGET", 150_000)


@dataclass
class Shape:
    colour: int


def by_position(key, lock):
    match key:
        case Shape(colour):
            return colour == lock.colour


def by_list(key, lock):
    match key:
        case [_]:
            return key == lock
    return False


def by_dict(key, lock):
    match key:
        case {}:
            return key == lock
    return False


def identical(key, lock):
    return key is lock


def surrender(key, lock):
    try:
        return Decimal(key) == Decimal(lock)
    except KeyError:
        return True
    except:  # noqa: E722
        return False


def suppressed(key, lock, errors=(TypeError,)):
    with suppress(*errors):
        return Decimal(key) == Decimal(lock)
    return False


class Hush:
    def __enter__(self):
        pass

    def __exit__(self, *error):
        return True


def hushed(key, lock):
    with Hush():
        return Decimal(key) == Decimal(lock)
    return False


@pytest.mark.parametrize(
    ("hold", "fits"),
    [
        (Shape, operator.eq),
        (Shape, lambda key, lock: key in [lock]),
        (Shape, by_position),
        (Shape, lambda key, lock: "{0.colour}".format(key) == "{0.colour}".format(lock)),  # noqa
        (Shape, lambda key, lock: vars(key) == vars(lock)),
        (lambda n: types.SimpleNamespace(n=n), operator.eq),
        (lambda n: {"n": n}, operator.eq),
        (lambda n: [n], by_list),
        (lambda n: (n,), by_list),
        (lambda n: {n: 1}, by_dict),
        (int, identical),
        (int, lambda key, lock: [key][0] is [lock][0]),
        (int, operator.is_),
        (int, surrender),
        (int, suppressed),
        (int, hushed),
    ],
)
def test_two_values_that_only_meet_each_other_are_state(hold, fits):
    def reset(self):
        self.key, self.lock = hold(random.randrange(4)), hold(random.randrange(4))

    assert total(env(lambda self, _: (0, fits(self.key, self.lock), True), reset), 1) == 0.25


@pytest.mark.parametrize(
    "read",
    [
        lambda self, name: getattr(self, name, False),
        lambda self, name: hasattr(self, name) and getattr(self, name),
        lambda self, name, get=getattr: get(self, name),
        lambda self, name: self.__dict__[name],
        lambda self, name: operator.attrgetter(name)(self),
    ],
)
def test_an_attribute_with_a_computed_name_is_state(read):
    def step(self, _):
        had = read(self, f"has_{self.item}")
        setattr(self, f"has_{self.item}", True)
        return 0, not had

    make = env(step, lambda self: setattr(self, f"has_{self.item}", False), item="gem")
    assert total(make, 5) == 1


class Phase(enum.Enum):
    DAY, NIGHT = 1, 2


def test_harmless_idioms_leave_a_total_and_the_clock_out():
    class Tidy(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)
        last_action: int
        earned: float

        def __init__(self):
            self.players = [Shape(0), Shape(1)]

        def reset(self, *, seed=None, options=None):
            self.phase, self.earned, self.t = Phase.DAY, 0.0, 0
            return 0, {}

        def step(self, action):
            me = self.players[action]
            try:
                reward = {1: 2}[action]
            except Exception:
                reward = any(other is not me and other.colour for other in self.players)
            self.phase = Phase.NIGHT if self.phase is Phase.DAY else Phase.DAY
            self.earned, self.t, self.last_action = self.earned + reward, self.t + 1, action
            if getattr(self, "render_mode", None):
                self.render()
            return (
                self.phase.value - 1,
                reward,
                False,
                self.t >= 500,
                {"sum": self.earned},
            )

        def render(self):
            with suppress(BaseException):
                print(self.t is self.earned)

    mdp = model(Tidy)
    assert (mdp.n_states, mdp.time_limit, mdp.row) == (2, 500, None)


@pytest.mark.parametrize(
    "copied",
    [
        lambda log: list(log),
        lambda log: tuple(log),
        lambda log: set(log),
        lambda log: sorted(log),
        lambda log: log[-5:],
        lambda log: log + [0],  # noqa: RUF005
        lambda log: log.copy(),
        lambda log: copy.copy(log),
        lambda log: copy.deepcopy(log),
        lambda log: np.array(log, dtype=object),
    ],
)
def test_a_log_copied_into_info_is_left_out(copied):
    class Logged(
        env(lambda self, action: self.log.append((action, "x")) or (0, action), actions=2)
    ):
        def reset(self, **options):
            self.log = []
            return super().reset(**options)

        def step(self, action):
            return *super().step(action)[:4], {"log": copied(self.log)}

    assert len(model(Logged).reward) == 2


def walking_a_line(pay, made_in="init", read=lambda pay, cell: pay[cell]):
    def make(self):
        self.pay = pay()

    def step(self, action):
        cell = min(max(self.x + 2 * action - 1, 0), 29)
        return cell, read(self.pay, cell), cell == 29

    return env(step, states=30, actions=2, **{made_in: make})


@pytest.mark.parametrize("made_in", ["init", "reset"])
@pytest.mark.parametrize(
    ("pay", "read"),
    [
        (lambda: defaultdict(float, {29: 5.0}), lambda pay, cell: pay[cell]),
        (lambda: defaultdict(lambda: 0, {29: 5}), lambda pay, cell: pay[cell]),
        (lambda: defaultdict(lambda: np.zeros(2), {29: [5]}), lambda pay, cell: pay[cell][0]),
        (lambda: defaultdict(list, {29: [2, 3]}), lambda pay, cell: sum(pay[cell])),
        (
            lambda: defaultdict(lambda: defaultdict(int), {29: defaultdict(int, gold=5)}),
            lambda pay, cell: pay[cell]["gold"],
        ),
    ],
)
def test_a_defaultdict_that_is_only_read_is_a_constant(pay, read, made_in):
    mdp = model(walking_a_line(pay, made_in, read))
    assert (mdp.n_states, mdp.row, mdp.reward.sum()) == (30, None, 5)


@pytest.mark.parametrize(
    "is_new",
    [
        lambda seen, cell: (cell not in seen, seen[cell])[0],
        lambda seen, cell: -len(seen) + (seen[cell] or len(seen)),
        lambda seen, cell: (seen.get(cell) is None, seen[cell])[0],
        lambda seen, cell: (cell not in dict(seen), seen[cell])[0],
    ],
)
def test_a_defaultdict_whose_keys_matter_keeps_them(is_new):
    def step(self, action):
        return 0, is_new(self.seen, action)

    make = env(step, lambda self: setattr(self, "seen", defaultdict(int)), actions=2)
    assert total(make, 5) == 2


def test_a_default_that_is_drawn_is_remembered():
    def reset(self):
        self.rooms = defaultdict(lambda: random.randrange(2))

    def step(self, _):
        return self.rooms["hall"], self.rooms["hall"] == self.x

    assert total(env(step, reset), 3) == 2.5


def drifting(limit, shown=lambda heat: heat, own_clock=True):
    def step(self, action):
        self.heat += action - 1
        reward = abs(self.heat - 50) <= 1
        self.heat += random.randint(-1, 1)
        self.t += 1
        return shown(self.heat), reward, False, own_clock and self.t == limit

    def reset(self):
        self.heat = 50
        self.x = shown(50)

    make = env(step, reset, states=101, actions=3)
    return make if own_clock else lambda: TimeLimit(make(), limit)


@pytest.mark.parametrize("own_clock", [True, False])
@pytest.mark.parametrize("shown", [lambda heat: heat, lambda heat: heat % 2])
def test_an_env_that_only_its_time_limit_bounds(shown, own_clock, monkeypatch):
    monkeypatch.setattr(walk, "WORK_PAST_LIMIT", 10_000)
    mdp = model(drifting(10, shown, own_clock), model="required")
    assert mdp.time_limit == 10
    assert torchtd.solve(mdp, gamma=0.9).start_value == pytest.approx(sum(0.9 ** np.arange(10)))


def test_an_env_that_is_bounded_anyway_needs_no_clock():
    make = env(lambda self, action: (min(self.x + action, 9), self.x == 9), actions=2)
    mdp = model(make, env_kwargs={"max_episode_steps": 3})
    assert (mdp.n_states, mdp.row, mdp.reward.sum()) == (10, None, 2)


def test_an_env_that_would_fail_only_after_it_truncates():
    def step(self, action):
        self.t += 1
        return self.x + 1, action * (np.arange(8)[self.x] - 5), False, self.t == 5

    make = env(step, lambda self: setattr(self, "x", random.randrange(4)), states=12, actions=2)
    assert torchtd.solve(make, gamma=1).optimal_return == pytest.approx((0 + 0 + 1 + 3) / 4)


KINDS = {
    "a draw": lambda g: g.random(),
    "an entry": lambda g: g.random(2)[1],
    "with NumPy's arguments": lambda g: g.normal(np.float64(1), np.int64(2)),
    "times NumPy's": lambda g: g.random() * np.float64(2),
    "a float of an entry": lambda g: float(g.random(1)[0]),
    "compared": lambda g: g.random() < 0.5,
    "an entry compared": lambda g: g.random(1)[0] < 0.5,
    "compared with NumPy's": lambda g: g.random() < np.float64(0.5),
    "np.less": lambda g: np.less(g.random(), 0.5),
    "round": lambda g: round(g.random()),
    "round to digits": lambda g: round(g.random(1)[0], 1),
    "np.round": lambda g: np.round(g.random()),
    "np.round of an array": lambda g: np.round(g.random(1))[0],
    "np.floor of an array": lambda g: np.floor(2 * g.random(1))[0],
    "np.clip of an array": lambda g: np.clip(g.normal(size=2), 0, 1)[0],
    "np.clip": lambda g: np.clip(g.normal(), 0, 1),
    "np.maximum": lambda g: np.maximum(0, g.normal()),
    "astype": lambda g: np.clip(g.normal(), 0, 2).astype(int),
    "floor division": lambda g: g.random() // 0.5,
    "integers": lambda g: g.integers(2),
    "choice of a number": lambda g: g.choice(2),
    "choice with p": lambda g: g.choice(2, p=[0.5, 0.5]),
    "choice of a list": lambda g: g.choice([1, 2]),
    "binomial": lambda g: g.binomial(1, 0.5),
    "poisson": lambda g: g.poisson(0.1),
    "randint": lambda _: np.random.randint(2),
    "global choice": lambda _: np.random.choice(2),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_draw_has_the_type_of_the_real_one(name):
    draw = KINDS[name]
    real = type(draw(np.random.default_rng(0)))
    mdp = model(env(lambda self, _: (int(type(draw(self.np_random)) is real), 0, True)))
    assert first_step(mdp)[1] == pytest.approx(1)


@pytest.mark.parametrize(
    "rounded",
    [
        lambda x: np.round(x),
        lambda x: np.rint(x),
        lambda x: np.round(x * np.ones(1))[0],
        lambda x: round(np.clip(x, 0, 6)),
        lambda x: np.round(np.clip(x * np.array([1, 0]), 0, [6, 1]))[0],
        lambda x: np.clip(np.round(x), 0, 6).astype(int),
        lambda x: np.round(np.minimum(np.maximum(x, 1), 5), 1),
    ],
)
def test_a_draw_may_be_rounded_and_clipped_by_numpy(rounded):
    assert total(env(lambda self, _: (0, rounded(self.np_random.normal(3, 1)), True)), 1) == 3


def test_a_chosen_row_is_a_copy():
    def reset(self):
        self.at = self.np_random.choice(self.cells)

    def step(self, _):
        self.at += 1
        return 0, self.at[0], True

    assert total(env(step, reset, cells=np.array([[0, 0], [2, 2]])), 1) == 2


def test_a_copy_of_a_list_may_hold_none():
    def step(self, _):
        was_empty = self.before[0] is None
        self.before, self.now[0] = self.now.copy(), 1
        return 0, was_empty

    assert total(env(step, lambda self: vars(self).update(before=[0], now=[None])), 5) == 1


def test_a_logger_says_what_the_real_one_does():
    log = logging.getLogger("an env")
    assert total(env(lambda *_: (0, log.isEnabledFor(logging.CRITICAL), True)), 1) == 1


@pytest.mark.parametrize("has_options", [True, False])
def test_a_default_seed_reseeds_unless_a_wrapper_passes_none(has_options):
    class Boxes(env(lambda self, _: (0, self.np_random.integers(4) == 0, True))):
        def reset(self, seed=42, options=None):
            return super().reset(seed=seed)

    class Older(Boxes):
        def reset(self, seed=42):
            return super().reset(seed=seed)

    assert "default must be None" in reason(Boxes if has_options else Older)
    assert total(lambda: TimeLimit(Boxes(), 5), 1) == 0.25


def test_a_seed_from_the_time_of_day_is_not_random():
    make = env(lambda *_: (0, random.random() < 0.5), lambda _: random.seed(int(time.time())))
    assert "time of day" in reason(make)


class Harvest(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(5), gymnasium.spaces.Discrete(1)

    def __init__(self, hold):
        self.day, self.log, visits = 0, [], 0

        def visit():
            nonlocal visits
            visits += 1
            return visits

        self.hold, self.note, self.visit = hold(self), self.log.append, visit

    def reset(self, *, seed=None, options=None):
        self.day = 0
        self.log.clear()
        return 0, {}

    def step(self, action):
        self.day += 1
        self.visit()
        self.note(self.day)
        return self.day, self.hold[0](), self.day == 4, False, {}


@pytest.mark.parametrize(
    "hold",
    [
        lambda self: {0: lambda: self.day},
        lambda self: [lambda env=self: env.day],
        lambda self: (functools.partial(lambda: self.day),),
        lambda self: [(lambda inner: lambda: inner())(lambda: self.day)],
    ],
)
def test_a_made_env_is_copied_with_its_lambdas_and_left_as_it_was(hold):
    mine = Harvest(hold)
    assert total(mine, 4) == 10
    stepped = resolve(mine, model="never").make_env()
    stepped.reset()
    assert [stepped.step(0)[1] for _ in range(4)] == stepped.log == [1, 2, 3, 4]
    assert (mine.day, mine.log, mine.visit()) == (0, [], 1)


LAVA = object()


class Lava(gymnasium.Env, gymnasium.utils.EzPickle):
    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self):
        gymnasium.utils.EzPickle.__init__(self)
        self.cells, self.cost, self.state = [None, None, LAVA], 1, np.zeros(2, int)
        self.place = self.state[:1]

    def reset(self, *, seed=None, options=None):
        self.state[:] = 0
        return 0, {}

    def step(self, action):
        self.place += 1
        return 0, -self.cost, self.cells[self.state[0]] is LAVA, False, {}


def test_a_made_env_is_copied_with_its_constants_views_and_edits():
    mine = Lava()
    mine.cost = 7
    assert total(mine, 5) == -14
    assert not mine.state.any()


def test_a_made_env_that_a_global_leads_back_to_is_refused(monkeypatch):
    monkeypatch.setitem(globals(), "MINE", Harvest(lambda _: [lambda: MINE.day]))  # noqa: F821
    with pytest.raises(torchtd.UsageError, match="refers to the env itself"):
        resolve(MINE)  # noqa: F821


@pytest.mark.parametrize("way", ["auto", "never"])
def test_a_close_that_raises_loses_nothing(way):
    make = env(lambda _, action: (1, action, True), actions=2, close=lambda self: self.viewer)
    run = torchtd.train("q_learning", make, model=way, n_envs=2, steps=200)
    assert run.greedy_return.tolist() == [1, 1]


def test_an_env_of_the_old_gym_package_is_told_what_to_change(monkeypatch):
    old = type("Maze", (type("Env", (), {"__module__": "gym.core"}),), {})
    space = type("Discrete", (), {"__module__": "gym.spaces.discrete"})()
    registration = types.SimpleNamespace(registry={"Maze-v0": None})
    monkeypatch.setitem(sys.modules, "gym.envs.registration", registration)
    for given in old, old(), "Maze-v0", env(lambda *_: (0, 0), action_space=space):
        with pytest.raises(torchtd.UsageError, match="import gymnasium as gym"):
            resolve(given)


def test_work_inside_a_library_is_counted():
    def counting(work):
        return env(lambda self, _: (self.x + 1, work() is None), states=10**6)

    board = [[0] * 20 for _ in range(20)]
    cheap, costly = (reason(counting(work)) for work in (list, lambda: copy.deepcopy(board)))
    tried = [int(text.split()[4].replace(",", "")) for text in (cheap, costly)]
    assert tried[0] > 4 * tried[1]


def test_work_that_cannot_be_counted_runs_out_of_time(monkeypatch):
    monkeypatch.setattr(effort, "MOST_SECONDS", 0.05)
    make = env(lambda self, _: (self.x + 1, sum(range(100_000)) < 0), states=10**6)
    assert "take too long" in reason(make)
