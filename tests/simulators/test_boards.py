"""Long rows of state, which are held in tables and looped over."""

import time

import numpy as np
import pytest
from gymnasium import spaces
from support import assert_same_learning

import torchtd
from torchtd.engines import waiting
from torchtd.engines.unroll import is_bulky
from torchtd.envs.resolve import env_of
from torchtd.ops.program import walk
from torchtd.rules import stack, where
from torchtd.training.plan import make_plan
from torchtd.training.trainer import Trainer


def board(size, move):
    class Board(torchtd.Simulator):
        observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)
        state, time_limit = {"cells": [int] * size}, 5

        def reset(self):
            self.cells = np.arange(size) % 3

        def step(self, action):
            before = self.cells
            self.cells = move(before, action, stack(range(size)), where, stack)
            return self.cells.sum() - before.max(), False

        def observe(self):
            return self.cells[7] % 3

    return Board


def mark(cells, action, places, where, stack):
    return where(places == (cells.sum() + action) % 50, cells[1] * 2**31, cells)


def shift(cells, action, places, where, stack):
    return stack([cells[-1] + action, *list(cells)[:-1]])


def chain(cells, action, places, where, stack):
    for i in range(len(list(places))):
        cells = where(places == i, cells[i - 1] ^ action, cells.cumsum() % 5 if i == 9 else cells)
    return cells


def program_of(env):
    settings = torchtd.Settings(env=env(), n_envs=8, device="cpu")
    return Trainer([make_plan(settings, env_of(settings))]).envs.kernel.program


@pytest.mark.parametrize("move", [mark, shift, chain])
def test_a_long_row_steps_as_numpy_does(move):
    env = board(51, move)()
    env.reset()
    env.cells[3] = 4
    cells = env.cells.copy()
    for action in 1, 0:
        before, cells = cells, move(cells, action, np.arange(51), np.where, np.array)
        assert env.step(action)[1] == cells.sum() - before.max()
        assert env.cells.tolist() == cells.tolist()


@pytest.mark.parametrize("engine", ["torch", "triton"])
def test_a_long_row_has_the_same_bits_on_every_engine(engine):
    if engine == "triton":
        pytest.importorskip("triton")
    env, settings = board(51, lambda c, a, p, *_: where(p == a + 6, c * 3 + 1, c))(), {"n_envs": 6}
    runs = [torchtd.train("sarsa", env, engine=e, steps=2, **settings) for e in (engine, "numba")]
    assert_same_learning(*runs)


def test_the_code_grows_no_faster_than_the_board():
    def size(*arguments):
        return sum(node.width for node in walk(program_of(board(*arguments)).nodes))

    assert size(1600, mark) < 1.1 * size(56, mark)
    assert size(200, chain) < 2.1 * size(100, chain)


def test_only_code_that_names_every_cell_is_compiled_as_scalar():
    assert [is_bulky(program_of(board(56, move))) for move in (mark, shift)] == [False, True]


def test_a_long_compilation_is_announced_once(monkeypatch, caplog):
    with waiting.noticing_if_slow("quick"):
        pass
    monkeypatch.setattr(waiting, "_PATIENCE", -1)
    monkeypatch.setattr(waiting, "_POLL_SECONDS", 0.001)
    with waiting.noticing_if_slow("slow"):
        deadline = time.monotonic() + 30
        while not caplog.messages and time.monotonic() < deadline:
            time.sleep(0.01)
    assert caplog.messages == ["slow"]
