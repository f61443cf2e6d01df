"""Envs that would fool a careless extraction. Each gets its exact model, or a reason."""

import contextlib
import copy
import functools
import heapq
import itertools
import json
import logging
import os
import random
import secrets
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from decimal import Decimal

import gymnasium
import numpy as np
import pandas
import pytest
import torch
from scipy import stats
from walking import env, first_step, model, reason, total

import torchtd
from torchtd.envs.gym.extraction import effort

LATE = 40  # a step that short probes do not reach


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(effort, "BUDGET", 150_000)


def ticking(reward):
    """An env whose clock ends the episode only by truncating it."""

    def step(self, _):
        self.t += 1
        return 0, reward(self.t), False, self.t >= 50

    return env(step)


def swallowed(t):
    try:
        return ([0] * LATE + [1] + [0] * 20)[t]
    except BaseException:
        return 0


def converted(t):
    try:
        return Decimal(t) == LATE
    except TypeError:
        return 0


def divided(t):
    try:
        1 / (t - LATE)
    except ZeroDivisionError:
        return 1
    return 0


def matched(t):
    match t:
        case int(40):
            return 1
    return 0


@pytest.mark.parametrize(
    "reward",
    [
        lambda t: t == LATE,
        lambda t: 1 if t == LATE else 0,
        lambda t: isinstance(t, int) and t == LATE,
        lambda t: type(t) is int and t == LATE,
        lambda t: (t == LATE) is True,
        lambda t: {LATE: 1}.get(t, 0),
        lambda t: str(t) == "40",
        lambda t: json.dumps([t]) == "[40]",
        lambda t: np.array([t, 1]).prod() == LATE,
        lambda t: np.equal(t, LATE),
        lambda t: t in range(LATE, LATE + 1),
        lambda t: copy.deepcopy(t) == LATE,
        lambda t: t.bit_count() == 2 and t // 8 == 5,
        lambda t, kind=type: kind(t) is int and t == LATE,
        lambda t: t.__class__ is int and t == LATE,
        lambda t: not hasattr(t, "__len__") and t == LATE,
        lambda t, yes=True: (t == LATE) is yes,
        lambda t: t is LATE,
        converted,
        swallowed,
        divided,
        matched,
    ],
)
def test_a_clock_that_reaches_the_reward_is_state(reward):
    mdp = model(ticking(reward))
    assert mdp.time_limit == 50
    assert torchtd.solve(mdp, gamma=0.9).start_value == pytest.approx(0.9 ** (LATE - 1))


def test_an_array_keeps_its_layout():
    def reset(self):
        self.grid = np.zeros((2, 2), order="F" if random.random() < 1e-6 else "C")

    def step(self, _):
        self.grid.ravel()[0] = 1  # which writes to a copy, if the order is F
        return 0, 1 - self.grid[0, 0], True

    assert total(env(step, reset), 1) == 1e-6


def test_a_clock_that_changes_only_a_chance_is_state():
    def step(self, _):
        self.t += 1
        return 0, random.random() < (0.5001 if self.t == LATE else 0.5), False, self.t == 50

    assert total(env(step), 50) == 25.0001


def in_an_if(self):
    if self.t > 29:
        self.note = "out of time"
        return True
    return False


def remembered(self):
    self.over = self.t >= 30
    return self.over


@pytest.mark.parametrize(
    "over",
    [
        lambda self: self.t >= 30,
        lambda self: self.t == 30,
        lambda self: bool(self.t + 5 > 34),
        in_an_if,
        remembered,
    ],
)
def test_a_clock_that_only_truncates_is_the_time_limit(over):
    def step(self, action):
        assert not self.over
        self.t += 1
        return action, -1, False, over(self)

    mdp = model(env(step, lambda self: setattr(self, "over", False), actions=2, states=2))
    assert (mdp.time_limit, mdp.n_states, mdp.row) == (30, 2, None)


@pytest.mark.parametrize(
    "step",
    [
        lambda self, action: (action, 0, False, action == 1),
        lambda self, action: (0, 0, False, random.random() < 0.001),
        lambda self, action: (setattr(self, "t", self.t + action) or 0, 0, False, self.t >= 5),
        lambda self, action: (setattr(self, "t", self.t + 1) or 0, 0, False, self.t >= 5 + action),
    ],
)
def test_other_truncations_are_stepped(step):
    assert "truncates" in reason(env(step, actions=2))


def test_totals_logs_and_records_are_left_out(capsys):
    class Diary(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def __init__(self):
            self.episodes, self.returns, self.visits, self.best = 0, [], np.zeros(2), 0
            self.counts, self.log = defaultdict(int), logging.getLogger("diary")

        def reset(self, *, seed=None, options=None):
            self.episodes += 1
            self.left, self.earned, self.path, self.began = 9, 0.0, [], time.time()
            return 0, {"episode": self.episodes}

        def step(self, action):
            reward = random.gauss(action, 1)
            self.left -= 1
            self.earned += reward
            self.best = max(self.best, self.earned)
            self.path.append((action, reward))
            self.returns += [self.earned]
            self.visits[action] += 1
            self.counts[action] += 1
            self.log.warning("step %s", self.left)
            print("earned", self.earned)
            info = {"earned": float(self.earned), "steps": len(self.path)}
            return action, reward, False, self.left <= 0, info | {"s": time.time() - self.began}

    mdp = model(Diary)
    assert (mdp.n_states, mdp.time_limit, len(mdp.reward)) == (2, 9, 4)
    assert capsys.readouterr().out.count("earned") <= 1


POSITION, BOX = 0, [0]


def in_a_global():
    def reset(_):
        global POSITION
        POSITION = 0

    def step(_, __):
        global POSITION
        POSITION = min(POSITION + 1, 50)
        return 0, POSITION == LATE

    return env(step, reset)


def counting(read, write, **options):
    """Pays 1 at the late step, by a count that it keeps wherever `write` puts it."""

    def step(self, _):
        write(self, min(read(self) + 1, 50))
        return 0, read(self) == LATE

    return env(step, lambda self: write(self, 0), **options)


def in_a_closure():
    count = 0

    def write(_, value):
        nonlocal count
        count = value

    return counting(lambda _: count, write)


def in_a_function():
    def write(_, value):
        write.count = value

    return counting(lambda _: write.count, write)


def in_a_default():
    def swap(_, value=None, box=[0]):  # noqa: B006
        box[0] = box[0] if value is None else value
        return box[0]

    return counting(swap, swap)


def in_the_class():
    def write(self, value):
        type(self).count = value

    return counting(lambda self: self.count, write)


def through_an_alias():
    def write(self, value):
        if value == 0:
            self.shown = self.hidden = [0]
        self.hidden[0] = value

    return counting(lambda self: self.shown[0], write)


def through_a_view():
    def init(self):
        self.grid = np.zeros((60, 60), int)

    def write(self, value):
        self.line = self.grid[7]
        self.line[3] = value

    return counting(lambda self: int(self.grid[7, 3]), write, init=init)


def deep_in_a_table(put):
    def init(self):
        self.table = {key: {"cell": [0]} for key in range(100)}

    return lambda: counting(
        lambda self: self.table[77]["cell"][0],
        lambda self, value: put(self.table[77]["cell"], value),
        init=init,
    )


def in_a_large_array():
    def write(self, value):
        with contextlib.suppress(ValueError):
            self.big[5000] = value

    return counting(
        lambda self: self.big[5000], write, init=lambda self: setattr(self, "big", np.zeros(9000))
    )


@dataclass(slots=True)
class Counted:
    count: int = 0


def in_a_helper():
    def write(self, value):
        self.helper = Counted() if value == 0 else self.helper
        self.helper.count = value

    return counting(lambda self: self.helper.count, write)


def in_dict_order():
    def write(self, value):
        self.queue = dict.fromkeys(range(51)) if value == 0 else self.queue
        while next(iter(self.queue)) != value:
            self.queue[first] = self.queue.pop(first := next(iter(self.queue)))

    return counting(lambda self: next(iter(self.queue)), write)


@pytest.mark.parametrize(
    "build",
    [
        in_a_global,
        in_a_closure,
        in_a_function,
        in_a_default,
        in_the_class,
        through_an_alias,
        through_a_view,
        deep_in_a_table(lambda cell, value: cell.__setitem__(0, value)),
        deep_in_a_table(heapq.heapreplace),
        in_a_large_array,
        in_a_helper,
        in_dict_order,
        lambda: counting(lambda _: BOX[0], lambda _, value: BOX.__setitem__(0, value)),
        lambda: counting(
            lambda self: getattr(self, "co" + self.rest),
            lambda self, value: vars(self).update(count=value),
            rest="unt",
        ),
    ],
)
def test_state_is_found_wherever_it_is_kept(build):
    assert total(build(), LATE - 1) == 0
    assert total(build(), LATE + 20) == 1


def test_what_the_walk_changed_is_put_back():
    make = counting(lambda _: BOX[0], lambda _, value: BOX.__setitem__(0, value))
    model(make)
    assert BOX in ([0], [1])  # as one real step left it


def init_with(**makers):
    return lambda self: vars(self).update({name: make(self) for name, make in makers.items()})


@functools.cache
def lucky(key):
    return random.random() < 0.5


def in_a_thread(self):
    worker = threading.Thread(target=lambda: setattr(self, "t", random.random() < 1e-6))
    worker.start()
    worker.join()
    return self.t


def late_import(_):
    from os import urandom

    return urandom(2) == b"ab"


def hushed(_):
    try:
        return os.urandom(2) == b"ab"
    except BaseException:
        return 0


@pytest.mark.parametrize(
    ("reward", "named"),
    [
        (lambda _: os.urandom(3) == b"abc", "urandom"),
        (lambda _: secrets.randbelow(10**6) == 0, "randbelow"),
        (lambda _: random.SystemRandom().random() < 1e-6, "SystemRandom"),
        (lambda _: bool(torch.rand(1) < 1e-6), "torch"),
        (lambda _: stats.bernoulli.rvs(1e-6), "scipy"),
        (lambda _: time.time() % 1e6 < 1, "time of day"),
        (lambda _: id([]) % 10**6 == 1, "id"),
        (lambda _: np.random.Generator(np.random.PCG64()).random() < 1e-6, "PCG64"),
        (lambda self: copy.deepcopy(self.np_random).random() < 0.5, "copies a generator"),
        (lambda self: lucky(self.x), "lucky"),
        (lambda self: next(self.ticks) == 10**6, "Env.ticks"),
        (lambda self: self.files[0].write("x"), "Env.files"),
        (lambda _: open(os.devnull).close() or 0, "open"),
        (in_a_thread, "Thread"),
        (late_import, "urandom"),
        (hushed, "urandom"),
    ],
)
def test_what_lies_outside_is_named(reward, named):
    with open(os.devnull, "w") as file:
        init = init_with(ticks=lambda _: itertools.count(), files=lambda _: [file])
        assert named in reason(env(lambda self, _: (0, reward(self)), init=init))


def test_an_env_that_holds_or_starts_something_is_stepped():
    with open(os.devnull) as file:
        assert "Env.log" in reason(env(lambda *_: (0, 0), init=init_with(log=lambda _: file)))
    done = threading.Event()
    starting = env(lambda *_: (0, 0), init=lambda _: threading.Thread(target=done.wait).start())
    try:
        assert "thread" in reason(starting)
    finally:
        done.set()


def test_an_iterator_in_the_state_is_named():
    def reset(self):
        self.deck = iter([1, 2, 3])

    assert "Env.deck" in reason(env(lambda self, _: (0, next(self.deck, 0)), reset))


def test_draws_made_ahead_are_named():
    def reset(self):
        self.ahead = deque(self.np_random.random(50))

    assert "Env.ahead" in reason(
        env(lambda self, _: (0, self.ahead.pop() < 0.5, not self.ahead), reset)
    )


def test_the_order_of_a_set_is_not_guessed():
    def reset(self):
        self.left = {0, 8, 16}

    def step(self, action):
        self.left.discard(8 * action)
        self.left.add(8 * action)
        return 0, next(iter(self.left))

    assert "Env.left" in reason(env(step, reset, actions=3))

    def draw(self, _):
        self.left.remove(card := random.choice(list(self.left)))
        return 0, card, not self.left

    assert total(env(draw, reset), 2) == 16


def curriculum(self):
    self.episodes += 1
    self.x = int(self.episodes > 1000)


def high_score(self, action):
    self.won = self.won or action == 1
    return 0, self.won, True


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (env(lambda *_: (0, 0, True), curriculum, episodes=0), "Env.episodes"),
        (
            env(
                lambda self, _: (0, self.episodes > 10**6),
                lambda self: setattr(self, "episodes", self.episodes + 1),
                episodes=0,
            ),
            "Env.episodes",
        ),
        (env(high_score, actions=2, won=False), "Env.won"),
    ],
)
def test_state_that_outlives_an_episode_is_named(make, named):
    assert named in reason(make)


@pytest.mark.parametrize(
    "draw",
    [
        lambda self: random.random() < 0.02,
        lambda self: int(pandas.Series([1, 5]).sample(1).iloc[0]),
        lambda self: bool(torch.rand(1) < 0.02),
        lambda self: self.np_random.integers(3),
        lambda self: np.random.default_rng().random(),
        lambda self: np.random.permutation(30)[0],
        lambda self: os.urandom(1)[0] < 16,
        lambda self, count=itertools.count(): next(count),  # noqa: B008
    ],
)
def test_copies_that_differ_are_stepped(draw):
    assert "copies" in reason(env(lambda self, _: (0, self.prize), init=init_with(prize=draw)))


@pytest.mark.parametrize(
    "init",
    [
        lambda self: self.reset(),
        init_with(x=lambda _: random.randrange(9), t=lambda _: time.time()),
        init_with(x=lambda _: random.randrange(9), name=lambda _: random.random()),
        init_with(prize=lambda _: int(np.random.default_rng(3).integers(9) >= 0)),
        lambda self: (np.random.seed(0), setattr(self, "prize", int(np.random.rand() < 2))),
    ],
)
def test_harmless_draws_in_the_constructor(init):
    def reset(self):
        self.x = int(self.np_random.integers(3))

    assert total(env(lambda self, _: (0, self.x * self.prize, True), reset, init, prize=1), 1) == 1


@pytest.mark.parametrize("n", [3, 50])
def test_a_map_drawn_by_the_first_reset_is_not_taken_for_fixed(n):
    def reset(self):
        self.prize = random.randrange(n) == 1 if self.prize is None else self.prize

    for init in None, lambda self: self.reset():
        assert reason(env(lambda self, _: (0, self.prize), reset, init, prize=None))


def reseeding(how):
    class Seeded(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)
        prize = 1

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.rng = how(self, seed) or random
            return 0, {}

        def step(self, action):
            return 0, self.prize * (self.rng.random() < 0.25), True, False, {}

    return Seeded


def by_the_seed(self, seed):
    if seed is not None:
        self.prize = seed % 1000 == 7


@pytest.mark.parametrize(
    ("how", "named"),
    [
        (lambda _, seed: random.seed(seed), None),
        (lambda _, seed: np.random.default_rng(seed), None),
        (lambda _, seed: random.seed(42), "seeds"),
        (lambda _, seed: random.Random(42), "Seeded.rng"),
        (by_the_seed, "seed"),
    ],
)
def test_seeding_in_reset(how, named):
    assert named in reason(reseeding(how)) if named else total(reseeding(how), 1) == 0.25


def test_generators_with_one_seed_are_not_independent():
    init = init_with(a=lambda _: random.Random(1), b=lambda _: random.Random(1))
    step = lambda self, _: (0, self.a.randrange(2) == self.b.randrange(2))  # noqa: E731
    assert "one seed" in reason(env(step, init=init))
    assert "one seed" in reason(
        reseeding(lambda _, seed: random.Random(seed) and random.Random(seed))
    )


def test_a_loop_that_catches_every_error_is_still_stopped():
    def stubborn(self, _):
        while True:
            try:
                return 0, np.exp(random.random())
            except BaseException:
                pass

    assert "continuous" in reason(env(stubborn))


def test_a_wrapper_that_the_env_looks_at_is_not_taken_off():
    def make():
        inner = env(lambda self, _: (0, self.outer._elapsed_steps == LATE))()
        inner.outer = gymnasium.wrappers.TimeLimit(inner, 50)
        return inner.outer

    assert "TimeLimit" in reason(make)


def test_hidden_state_is_called_an_upper_bound():
    def reset(self):
        self.door = random.randrange(2)

    make = env(lambda self, action: (1, action == self.door, True), reset, actions=2)
    assert "upper bound" in torchtd.envs.resolve.resolve(make).reason
    assert total(make, 1) == 1
    assert torchtd.train("q_learning", make, n_envs=2, steps=50).greedy_return.tolist() == [
        0.5,
        0.5,
    ]


def test_an_error_in_the_env_means_stepping():
    assert "IndexError" in reason(env(lambda self, _: (self.x + 1, [0, 0, 0][self.x])))


def test_an_endless_count_is_named():
    def step(self, _):
        self.t += 1
        return 0, self.t % 1000 == 0

    assert "Env.t has the most values" in reason(env(step))


def test_a_changed_constant_is_never_served_from_the_cache():
    prizes = {"gold": [1]}
    make = env(
        lambda self, _: (0, self.scale * prizes["gold"][0] * self.bonus(), True),
        scale=1,
        bonus=lambda _: 1,
    )
    assert total(make, 1) == 1
    prizes["gold"][0] = 2
    assert total(make, 1) == 2
    make.scale = 3
    assert total(make, 1) == 6
    make.bonus = lambda _: 5
    assert total(make, 1) == 30


def test_globals_are_put_back_after_an_interrupt():
    def everything():
        return [dict(globals()), dict(vars(random)), dict(vars(np.random))]

    def interrupted(self, action):
        if action:
            raise KeyboardInterrupt
        return int(random.random() < 0.5) * np.random.randint(2), time.sleep(0) or 0

    before = everything()
    with pytest.raises(KeyboardInterrupt):
        model(env(interrupted, actions=2))
    assert everything() == before


def test_another_thread_draws_as_if_nothing_were_going_on():
    make = env(lambda self, _: (min(self.x + int(random.random() < 0.5), 999), 1), states=1000)
    drawn, done = [], threading.Event()

    def draw():
        while not done.is_set():
            drawn.append(random.random())
            time.sleep(1e-4)

    random.seed(5)
    (other := threading.Thread(target=draw)).start()
    try:
        mdp = model(make)
    finally:
        done.set()
        other.join()
    twin = random.Random(5)
    assert len(drawn) > 3 and drawn == [twin.random() for _ in drawn]
    assert first_step(mdp)[:2].tolist() == [0.5, 0.5]
