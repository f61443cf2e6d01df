"""A simulator's floats and integers mean what Python's do."""

import itertools
import operator

import numpy as np
import pytest
import torch
from gymnasium import spaces

import torchtd
from torchtd.engines import build_kernel
from torchtd.envs.classic import MountainCar
from torchtd.errors import UsageError
from torchtd.ops import Memory
from torchtd.ops.faults import Faults
from torchtd.rules import constant, counting, floor, maximum, stack, variables, when, where

ONCE = {"n_envs": 1, "episodes": 1, "device": "cpu", "engine": "torch"}


def simulator(move, start, kind=None, **members):
    """Its state `x` begins at `start`, and its one step pays `move(self)`."""
    members = {
        "observation_space": spaces.Discrete(1),
        "action_space": spaces.Discrete(1),
        "state": {"x": kind or type(start)},
        "time_limit": 1,
        "reset": lambda self: setattr(self, "x", start),
        "step": lambda self, action: (move(self), False),
        "observe": lambda self: 0,
    } | members
    return type("Example", (torchtd.Simulator,), members)


def trained(env, **settings):
    return torchtd.train("q_learning", env, **ONCE | settings).returns.item()


def gain(self):
    before = self.x
    self.x += self.deposit + self.bonus[self.random.integer(1)] + (10**9 + 1) / 1 - 10**9
    return self.x - before


FUND = {"parameters": {"deposit": 2.0**25 + 1}, "bonus": np.array([1 - 2.0**25 + 0.5])}


@pytest.mark.parametrize(
    ("declared", "expected"),
    [({}, 3.5), ({"kind": np.float32}, 0), ({"float_dtype": "float32"}, 0)],
)
def test_every_way_of_running_it_has_the_same_floats(declared, expected):
    kind = simulator(gain, 1e8, **FUND, **declared)
    env, envs = kind(), torchtd.make_vec(kind, 1, device="cpu", engine="torch")
    env.reset(), envs.reset()
    run = torchtd.train("q_learning", kind, **ONCE)
    assert env.step(0)[1] == envs.step(torch.zeros(1, dtype=torch.int64))[1].item() == expected
    assert run.returns.item() == run.greedy_return.item() == expected
    assert trained(kind, dtype="float64") == expected
    assert torchtd.collect(kind, run, 1, engine="torch").reward.item() == expected


def test_the_runs_dtype_is_used_only_by_the_class_that_asks():
    kind = simulator(gain, 1e8, **FUND, float_dtype="run")
    assert (trained(kind), trained(kind, dtype="float64")) == (0, 3.5)
    assert trained(type("Child", (kind,), {})) == 3.5
    assert type("Child", (MountainCar,), {}).float_dtype == "float64"
    with pytest.raises(UsageError, match="float_dtype"):
        simulator(gain, 1e8, float_dtype="half")


EDGES = [0, 1, -1, 2, -3, 39, 63, 70, 50_000, 2**31 - 1, -(2**31), 3_037_000_499, 3_037_000_500]
EDGES += [2**32, 2**62, -(2**62), 2**63 - 1, -(2**63), -(2**63) + 1]


def summed(a, b):
    return stack([a, b, b]).sum() if hasattr(a, "dtype") else a + b + b


def running(a, b):
    return stack([a, b]).cumsum()[1] if hasattr(a, "dtype") else a + b


def raised(a, b):
    return a ** maximum(b, 0) if hasattr(a, "dtype") else a ** max(min(b, 100 + b % 2), 0)


FORMULAS = {
    **{each.__name__: each for each in (operator.add, operator.sub, operator.mul)},
    **{"sum": summed, "cumsum": running, "power": raised},
    "quotient": lambda a, b: a // (b | 1),
    "remainder": lambda a, b: a % (b | 1),
    "negative": lambda a, b: -a,
    "abs": lambda a, b: abs(a),
    "cube": lambda a, b: a**3,
    "shift": lambda a, b: a >> 3,
    "plus a literal": lambda a, b: a + 2**31,
    "minus a literal": lambda a, b: a - 1,
    "from a literal": lambda a, b: -2 - a,
    "times a literal": lambda a, b: a * np.int32(-3),
    "narrow ranges": lambda a, b: (a % 70_000) * (b & 0xFFFFF) // 3 - (a > b),
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_give_pythons_answer_or_a_fault(dtype, name):
    bounds, rng = torch.iinfo(dtype), np.random.default_rng(0)
    drawn = rng.integers(bounds.min, bounds.max, 20) >> rng.integers(bounds.bits, size=20)
    numbers = [x for x in EDGES + drawn.tolist() if bounds.min <= x <= bounds.max]
    pairs = list(itertools.product(numbers, repeat=2))
    memory = Memory(len(pairs), torch.device("cpu"), torch.float32)
    given = memory.given(dtype, **dict(zip("ab", np.array(pairs).T, strict=True)))
    my, faults = memory.registers(out=torch.int64), Faults("a test", memory)

    def step():
        with faults.checking_integers():
            result = FORMULAS[name](given.a, given.b)
        my.out = result

    build_kernel(step, memory, "torch")()
    formula = (lambda a, b: a * -3) if name == "times a literal" else FORMULAS[name]
    expected = [x if -(2**63) <= x < 2**63 else None for x in itertools.starmap(formula, pairs)]
    found = zip(my["out"].tolist(), faults.my["fault"].tolist(), strict=True)
    assert [None if fault else x for x, fault in found] == expected


def doubled(self):
    my = variables(n=1)
    with counting(self.x):
        my.n *= 2
    return my.n


def stored(self):
    self.x = self.x * self.x + 1
    return self.x % 1000


def skipped(self):
    with when(self.x < 0):
        self.x = self.x**9
    return self.x


MEMBERS = {"sizes": np.array([2**31 - 1, 2**60 + 1]), "parameters": {"scale": 2**53 + 1}}
ANSWERS = [
    (lambda self: -1e-6 * self.x**2, 50_000, -2500),
    (stored, 3_000_000_001, 2),
    (doubled, 40, 2**40),
    (skipped, 1000, 1000),
    (lambda self: 2**self.x % 7, 40, 2**40 % 7),
    (lambda self: 2**self.x, -2, 0.25),
    (lambda self: floor(self.x / 2) ** 2, 100_000, 50_000**2),
    (lambda self: (self.sizes[self.x] + 1) % 10, 1, (2**60 + 2) % 10),
    (lambda self: self.sizes[:1][self.x] + 1, 0, 2**31),
    (lambda self: self.scale % 10, 0, (2**53 + 1) % 10),
    (lambda self: self.random.integer(2**30, 2**30 + 1) * 8, 0, 2**33),
    (lambda self: self.random.uniform(-self.x, self.x) < self.x, 2**62 + 2**61, 1),
    (lambda self: stack(self.x * k for k in (2**30, 2**30)).sum(), 2, 2**32),
    (lambda self: where(self.x < 100, self.x**9 + 1, 5), 1000, 5),
    (lambda self: stack([self.x**9, self.x])[(self.x + 1) % 2], 1000, 1000),
    (lambda self: where(stack(range(60)) < 9, stack(range(60)) * self.x, 0).max(), 2**59, 2**62),
]


@pytest.mark.parametrize(("move", "start", "expected"), ANSWERS)
def test_a_step_has_pythons_answer(move, start, expected):
    assert trained(simulator(move, start, **MEMBERS), dtype="float64") == pytest.approx(expected)


OVERFLOWS = [
    (lambda self: self.x**4, 60_000),
    (lambda self: where(self.x > 100, self.x**9 + 1, 5), 1000),
    (lambda self: where(self.x**9 > 0, 1, 5), 1000),
    (lambda self: stack([self.x**9, self.x])[self.x % 2], 1000),
    (lambda self: (stack(range(60)) * self.x).max(), 2**59),
    (lambda self: self.sizes[self.x * 4], 2**62),
    (lambda self: setattr(self, "x", (self.x + 1 for _ in "x")) or 0, 2**63 - 1),
    (lambda self: setattr(self, "x", 2.0 * self.x) or 0, 2**62),
    (lambda self: setattr(self, "x", 2**63) or 0, 0),
    (lambda self: (self.x + 2**64) % 7, 0),
    (lambda self: self.scale * self.scale, 0),
    (lambda self: 3**self.x % 7, 39),
    (lambda self: self.x.to(torch.int32), 2**31),
    (lambda self: constant(2**31, torch.int32), 0),
]


@pytest.mark.parametrize(("move", "start"), OVERFLOWS)
def test_an_overflow_stops_the_run_at_its_line(move, start):
    line = rf"test_numbers.py, line {move.__code__.co_firstlineno}: "
    with pytest.raises(UsageError, match=rf"(?s)(64.bit|more digits|not fit).*{line}"):
        trained(simulator(move, start, **MEMBERS))


def test_attributes_are_never_wrapped_or_truncated():
    env = simulator(lambda self: setattr(self, "x", self.x + self.scale) or 0, 0, **MEMBERS)()
    env.reset()
    env.x = 2**62
    env.step(0)
    assert env.x == 2**62 + 2**53 + 1
    for name, wrong in itertools.product(["scale", "x"], [2**63, 2**70, 0.5, np.nan, [1, 2]]):
        env.x = env.scale = 1
        setattr(env, name, wrong)
        with pytest.raises(UsageError, match=f"{name} holds 1 int64"):
            env.step(0)
    with pytest.raises(UsageError, match="x is not a 32-bit integer"):
        trained(simulator(stored, 50_000, np.int32))


def thrice(start, amount):
    def move(self):
        my = variables(total=start)
        with counting(3):
            my.total = my.total | (amount > 0) if start is False else my.total + amount * self.x
        return my.total

    return simulator(move, 1.0)


def test_variables_start_from_plain_numbers():
    found = [trained(thrice(*each)) for each in [(0.0, 0.5), (0, 2), (False, 1)]]
    assert found == [1.5, 6, 1]
    for start in 0, True:
        with pytest.raises(UsageError, match=r"total holds only .* start it at 0\.0"):
            trained(thrice(start, 0.5))


def test_a_rules_whole_variable_refuses_a_fraction():
    def rule(q, t):
        total = variables(x=0)
        total.x += t.reward + 0.5
        return 1.0 * total.x

    with pytest.raises(UsageError, match="x holds only whole numbers"):
        torchtd.train(rule, "FrozenLake-v1", **ONCE)


@pytest.mark.parametrize("row", [np.array([True, False]), [False], stack])
@pytest.mark.parametrize(("place", "name"), [(0, "the reward"), (1, "terminated")])
def test_an_array_in_place_of_one_value_is_named(row, place, name):
    def step(self, action):
        result = [0, False]
        result[place] = stack([action, action]) == 0 if row is stack else row
        return tuple(result)

    with pytest.raises(UsageError, match=f"{name}.* must be (one value|true or false)"):
        trained(simulator(None, 0, step=step))
