"""Seeded random programs leave the same bits in memory on every engine."""

import operator
import random

import numpy as np
import pytest
import torch

from torchtd import ops
from torchtd.engines import build_kernel, rolling

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DTYPES = [torch.bool, torch.int32, torch.int64, torch.float32, torch.float64]
ROWS = 5
UNARY = [operator.neg, abs, ops.floor, lambda x: ops.sqrt(abs(x)), lambda x: x.to(torch.int32) >> 2]
BINARY = [
    *(operator.add, operator.sub, operator.mul, operator.lt, operator.le, operator.eq),
    *(ops.maximum, ops.minimum, lambda a, b: a / (abs(b) + 0.5)),
    lambda a, b: a.to(torch.int32) // b.to(torch.int32),
    lambda a, b: a.to(torch.int64) % b.to(torch.int64),
    lambda a, b: a.to(torch.int32) ^ (b.to(torch.int32) | (a > b) & (b != 1)),
]


class RandomProgram:
    def __init__(self, seed, memory, width):
        self.random, self.width = random.Random(seed), width
        self.my = memory.registers(**{f"r{i}": dtype for i, dtype in enumerate(DTYPES)})
        self.tables = [memory.table(f"t{i}", ROWS, width, dtype) for i, dtype in enumerate(DTYPES)]
        rng = np.random.default_rng(seed)
        for tensor in memory.state().values():
            tensor.copy_(
                torch.from_numpy(
                    rng.normal(0, 9, tensor.shape).round(1).clip(-20, 20)
                    * (rng.random(tensor.shape) < 0.7)
                )
            )

    def __call__(self):
        self.block([getattr(self.my, f"r{i}") for i in range(len(DTYPES))], 16, depth=2)

    def block(self, known, length, depth):
        known = list(known)
        for _ in range(length):
            kind = self.random.random()
            if kind < 0.3:
                self.write(self.value(known), known)
            elif kind < 0.45 and depth:
                self.nest(known, depth - 1)
            else:
                known.append(self.value(known))
        self.write(known[-1], known)

    def nest(self, known, depth):
        kind, hint = self.random.randrange(3), self.random.random() < 0.5
        if kind == 0:
            with ops.when(self.single(known) > self.single(known), hint):
                self.block(known, 4, depth)
        elif kind == 1:
            with ops.counting(self.index(known, 3), hint) as turn:
                self.block([*known, turn], 4, depth)
        else:
            table, change = self.random.choice(self.tables[1:]), self.pick(known)
            with ops.each(self.index(known, ROWS + 1)) as turn:
                table[turn] = ops.clip(table[turn] + change, -99, 99)

    def write(self, value, known):
        table = self.random.choice(self.tables)
        if value.width > 1 or self.random.random() < 0.2:
            table[self.index(known, ROWS)] = value
        elif self.random.random() < 0.5:
            table[self.index(known, ROWS), self.index(known, self.width)] = value
        else:
            setattr(self.my, f"r{self.random.randrange(len(DTYPES))}", value)

    def value(self, known):
        choose, x = self.random.choice, self.pick(known)
        value = choose(
            [
                lambda: choose(UNARY)(x),
                lambda: choose(BINARY)(x, self.pick(known)),
                lambda: choose(BINARY)(self.pick(known), x),
                lambda: ops.where(self.pick(known) > 0, x, choose([1, 0.1, self.pick(known)])),
                lambda: x.to(choose(DTYPES)),
                lambda: x.cumsum(),
                lambda: getattr(self.my, f"r{self.random.randrange(len(DTYPES))}"),
                lambda: choose(self.tables)[self.index(known, ROWS)],
                lambda: choose(self.tables)[self.index(known, ROWS)] * x,
                lambda: choose(self.tables)[self.index(known, ROWS), self.index(known, self.width)],
                lambda: ops.stack(
                    map(choose, [[3, -0.7, choose([2, self.single(known)])]] * self.width)
                ),
            ]
        )()
        # The largest entry of a row that has a NaN is not promised.
        return ops.clip(value, -1e6, 1e6) if value.dtype.is_floating_point else value

    def pick(self, known):
        return known[-1 - min(int(self.random.expovariate(0.25)), len(known) - 1)]

    def single(self, known):
        x = self.pick(known)
        column = self.random.randrange(x.width)
        ways = [x.max, x.sum, lambda: x[column], lambda: x[-1], lambda: x[self.my.r1 % x.width]]
        return self.random.choice(ways)()

    def index(self, known, count):
        return self.single(known).to(torch.int32) % count


def outcome(seed, engine, n_envs, width, steps):
    device = "cuda" if engine != "numba" and torch.cuda.is_available() else "cpu"
    memory = ops.Memory(n_envs, torch.device(device), DTYPES[3 + seed % 2])
    build_kernel(RandomProgram(seed, memory, width), memory, engine)(steps)
    return {name: tensor.cpu() for name, tensor in memory.state().items()}


def assert_same(seed, engine, n_envs, width, steps=3):
    ours, theirs = (outcome(seed, each, n_envs, width, steps) for each in (engine, "torch"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(12))
def test_numba_matches_torch_on_random_programs(seed):
    assert_same(seed, "numba", n_envs=[3, 19][seed % 3 > 0], width=[3, 2, 5, 1][seed % 4])


def test_a_mask_is_read_from_the_right_register():
    assert_same(179, "numba", n_envs=3, width=3)  # which LLVM 22 gets wrong with AVX-512VL


@pytest.mark.parametrize("seed", range(30, 40))
def test_long_rows_match_when_rolled(seed, monkeypatch):
    monkeypatch.setattr(rolling, "LONGEST_UNROLLED", 4)
    monkeypatch.setattr(rolling, "_PIECE", 2)
    monkeypatch.setattr(rolling, "_MOST_READ_PARTS", [8, 0][seed % 2])
    assert_same(seed, "numba", n_envs=[19, 5][seed % 10 > 0], width=7 - (seed < 33))


@pytest.mark.parametrize("seed", range(40, 44))
def test_triton_matches_torch_on_random_programs(seed, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(rolling, "LONGEST_UNROLLED", 2 + seed % 2)
    monkeypatch.setattr(rolling, "_PIECE", 2)
    assert_same(seed, "triton", n_envs=2, width=3, steps=1)
