"""Whatever goes wrong, what was learned is on the disk and on the error."""

import itertools
import os
import signal
import stat
from pathlib import Path

import gymnasium
import pytest
import safetensors.numpy
from support import assert_same_learning, same_bits

import torchtd
from torchtd.files import write_atomically
from torchtd.results.board import Board
from torchtd.results.scoring import Scorer
from torchtd.training.trainer import Trainer

LAKE = {"env": "FrozenLake-v1", "n_envs": 40, "steps": 600, "init": 0.5, "evaluations": 3}
BOTH = pytest.mark.parametrize(
    ("job", "own"), [(torchtd.train, {}), (torchtd.sweep, {"alpha": [0.1, 0.5]})]
)


def runs_of(result):
    return result.runs if isinstance(result, torchtd.Study) else [result]


def failing(function, error, at=1):
    calls = itertools.count(1)

    def fail(*args, **keywords):
        if next(calls) >= at:
            raise error
        return function(*args, **keywords)

    return fail


def assert_kept(error, folder, cells):
    held, loaded = runs_of(error.run), runs_of(torchtd.load(folder))
    assert len(held) == len(loaded) == cells
    assert all(same_bits(a.q, b.q) and a.q.std() > 0 for a, b in zip(held, loaded, strict=True))


@BOTH
@pytest.mark.parametrize(
    ("owner", "method", "error", "at"),
    [
        (Board, "add_curves", ValueError("too many bins"), 1),
        (Board, "add_outcome", ValueError("no picture"), 1),
        (Scorer, "evaluate", ZeroDivisionError(), 1),
        (Scorer, "score", ZeroDivisionError(), 1),
        (Trainer, "launch", MemoryError(), 2),
        (Trainer, "launch", SystemExit(), 2),
    ],
)
def test_an_error_loses_nothing(job, own, owner, method, error, at, tmp_path, monkeypatch):
    vars(error).clear()
    with monkeypatch.context() as patch, pytest.raises(type(error)) as raised:
        patch.setattr(owner, method, failing(getattr(owner, method), error, at))
        job(**LAKE, **own, out=tmp_path)
    assert raised.value is error
    assert_kept(error, tmp_path, 1 + bool(own))
    for resumed, whole in zip(
        runs_of(job(resume=tmp_path)), runs_of(job(**LAKE, **own)), strict=True
    ):
        assert_same_learning(resumed, whole)


class Failing(gymnasium.Env):
    """It pays for one action, and breaks at the 60th step."""

    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)
    steps, breaks_at = 0, 60

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.steps += 1
        if self.steps == self.breaks_at:
            raise RuntimeError("the simulator has gone")
        return 0, float(action), True, False, {}


@BOTH
@pytest.mark.parametrize("saved", [True, False])
def test_an_error_in_the_env(job, own, saved, tmp_path, monkeypatch):
    settings = {"model": "never", "n_envs": 3, "steps": 100, "epsilon": 1, "evaluations": 1}
    with pytest.raises(RuntimeError, match="has gone") as raised:
        job(env=Failing, **settings, **own, out=tmp_path if saved else None)
    for run in runs_of(raised.value.run):
        assert run.q[:, 0, 1].min() > 0.5 and run.execution.reached == 59
    if saved:
        assert_kept(raised.value, tmp_path, 1 + bool(own))
        monkeypatch.setattr(Failing, "breaks_at", None)
        assert all(run.finished for run in runs_of(job(env=Failing, resume=tmp_path)))


@BOTH
def test_tables_are_on_the_disk_before_slow_scoring(job, own, tmp_path, monkeypatch):
    score, found = Scorer.score, []

    def watched(*args):
        found.append({path.name.partition(".")[0] for path in tmp_path.glob("*.safetensors")})
        return score(*args)

    monkeypatch.setattr(Scorer, "score", watched)
    job(**LAKE | {"evaluations": 1}, **own, out=tmp_path)
    assert found[0] == {"inputs", "checkpoint-0" if own else "results"}


def test_a_handler_set_from_c_is_left_alone(monkeypatch):
    """Python reads one as None, which it then refuses to set."""
    before = signal.getsignal(signal.SIGTERM)
    change, changed = signal.signal, set()
    monkeypatch.setattr(signal, "getsignal", lambda n: None if n == signal.SIGTERM else before)
    monkeypatch.setattr(signal, "signal", lambda n, handler: changed.add(n) or change(n, handler))
    assert torchtd.train(**LAKE).finished and changed == {signal.SIGINT}


def test_a_mount_that_refuses_chmod(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "chmod", failing(None, PermissionError(1, "Not permitted")))
    assert same_bits(torchtd.train(**LAKE, out=tmp_path).q, torchtd.load(tmp_path).q)


def test_a_kill_while_saving_leaves_nothing_for_good(tmp_path, monkeypatch):
    torchtd.train(**LAKE, out=tmp_path)
    before = set(tmp_path.iterdir())

    def killed(arrays, path, metadata):
        path.with_name(".tmpA1b2C3").touch()  # as safetensors names it
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(safetensors.numpy, "save_file", killed)
        patch.setattr("shutil.rmtree", lambda *_, **__: None)
        torchtd.results.storage.Folder(tmp_path).write_tensors("results.safetensors", {})
    assert set(tmp_path.iterdir()) > before
    torchtd.train(resume=tmp_path)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot sync a folder")
def test_files_and_then_their_names_reach_the_disk(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.append(stat.S_ISDIR(os.fstat(file).st_mode))
    )
    torchtd.train(**LAKE, out=tmp_path)
    assert synced[-5:] == [False] * 4 + [True]  # four files, and then their folder
    synced.clear()
    write_atomically(tmp_path / "notes", b"")
    assert synced == [False, True]
