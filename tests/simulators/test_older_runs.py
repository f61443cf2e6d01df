"""Runs on simulators resume across versions of torchtd, and only in their own simulator."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from example_simulators import Inventory, Market
from older_runs_maker import JOBS, Tally

import torchtd
from torchtd.envs.simulated.signature import signature_of
from torchtd.errors import UsageError
from torchtd.rules import counting, exp, log, variables, when


@pytest.fixture
def older(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("older_runs.zip"), tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", JOBS)
def test_an_older_run_resumes_to_the_same_bits(older, name, caplog):
    job, own = JOBS[name]
    assert [*(older / name).glob("checkpoint*")]
    result = job(resume=older / name, **({} if name == "built_in" else {"env": own["env"]}))
    tables = [run.q for run in getattr(result, "runs", [result])]
    np.testing.assert_array_equal(tables, np.load(older / f"{name}.npy"))
    assert caplog.text.count("cannot be checked") == (name != "built_in")


@pytest.mark.parametrize(
    "change", [{"time_limit": 5}, {"state": Tally.state | {"cells": [int] * 51}}]
)
def test_an_older_run_refuses_what_it_can_tell_has_changed(older, change):
    changed = type("Tally", (Tally,), change | {"step": lambda self, action: (0, False)})
    with pytest.raises(UsageError, match="keeps its env"):
        torchtd.train(resume=older / "run", env=changed)


def nested(inside):
    def move(self, action):
        total = variables(x=0.0)
        with when(action[0] == 1):
            if inside:
                total.x += 1
        if not inside:
            total.x += 1
        return total.x

    return move


def looped(turns):
    def move(self, action):
        total = variables(x=0)
        with counting(turns):
            total.x += 1
        return total.x

    return move


def test_every_change_to_a_simulator_changes_its_signature():
    moves = [
        lambda self, action: action[0],
        lambda self, action: action[1],
        lambda self, action: action[0] - action[1],
        lambda self, action: action[1] - action[0],
        lambda self, action: action[0] + action[1],
        lambda self, action: self.day == 77,
        lambda self, action: self.day == 78,
        lambda self, action: self.mood == 78,
        lambda self, action: exp(self.mood),
        lambda self, action: log(self.mood),
        lambda self, action: self.random.normal(std=2),
        lambda self, action: self.random.normal(mean=2),
        lambda self, action: self.random.categorical(np.array([1, 2])),
        lambda self, action: self.random.categorical(np.array([1, 3])),
        lambda self, action: self.prices[self.day, 0],
        *map(nested, (False, True)),
        *map(looped, (2, 3)),
    ]
    changes = [{"move": move} for move in moves]
    others = [{"prices": Market.prices + 1}, {"fee": 0.2}, {"float_dtype": "float32"}]
    others += [{"state": Market.state | {"mood": np.float32}}, {"legal": lambda self: [1] * 4}]
    changes += [{"move": moves[-5]} | other for other in others]

    def signature(change):
        members = {"step": lambda self, action: (self.move(action), False)} | change
        return signature_of(type("Changed", (Market,), members)())

    assert len(set(map(signature, changes))) == len(changes)


def test_signatures_are_as_saved_runs_have_them():
    assert [signature_of(kind()) for kind in (Inventory, Market, Tally)] == [
        "2e1230aad80d41e5",
        "b1fff5942c6baa31",
        "aabb2f95c53f5719",
    ]
