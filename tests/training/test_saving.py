"""Runs on disk: loading, refusing, and surviving."""

import json
import os
import shutil
import signal
from fractions import Fraction
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from support import assert_same_learning, random_mdp, same_bits, scalars, stop_after

import torchtd
from torchtd.results.scoring import Scorer
from torchtd.rules import row_max

SMALL = {"n_envs": 20, "episodes": 400, "evaluations": 10, "snapshots": [100, 300]}


@pytest.fixture
def saved(tmp_path):
    torchtd.train("q_learning", "FrozenLake-v1", out=tmp_path / "run", **SMALL)
    return tmp_path / "run"


def test_a_loaded_run_is_the_run(tmp_path):
    alphas, init = np.linspace(0.1, 0.9, 100), torch.rand(7, 3)
    settings = SMALL | {"n_envs": 100, "alpha": alphas, "init": init}
    run = torchtd.train("double_q", random_mdp(), out=tmp_path, **settings)
    loaded = torchtd.load(tmp_path)
    assert_same_learning(loaded, run)
    assert loaded.summary == run.summary == json.loads((tmp_path / "summary.json").read_text())
    assert all(same_bits(loaded.curves[tag], curve) for tag, curve in run.curves.items())
    assert same_bits(loaded.v, run.v) and (loaded.settings.alpha == alphas).all()
    assert [loaded.policy(state) for state in range(7)] == run.greedy_actions.tolist()


def test_a_library_call_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torchtd.train(n_envs=2, steps=5)
    assert not list(tmp_path.iterdir())


def test_a_run_is_never_overwritten(saved):
    before = {path.name: path.read_bytes() for path in saved.iterdir()}
    with pytest.raises(ValueError, match="already holds a run"):
        torchtd.train(n_envs=2, steps=5, out=saved)
    assert {path.name: path.read_bytes() for path in saved.iterdir()} == before
    with pytest.raises(ValueError, match="Cannot write"):
        torchtd.train(n_envs=2, steps=5, out=saved / "summary.json" / "below")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-50] ^= 1
    path.write_bytes(content)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def from_another_run(path):
    torchtd.train(n_envs=2, steps=5, out=path.parents[1] / "other")
    shutil.copy(path.parents[1] / "other" / path.name, path)


@pytest.mark.parametrize(
    ("name", "harm", "message"),
    [
        ("results.safetensors", flip_a_bit, "checksum"),
        ("results.safetensors", lambda p: p.write_bytes(p.read_bytes()[:-9]), "damaged"),
        ("results.safetensors", lambda p: torch.save({"q": torch.ones(1)}, p), "damaged"),
        ("results.safetensors", lambda p: safetensors.numpy.save_file({}, p), "not written by"),
        ("results.safetensors", from_another_run, "another run"),
        ("inputs.safetensors", Path.unlink, "missing"),
        ("settings.json", lambda p: p.write_text("{"), "damaged"),
        ("settings.json", lambda p: p.write_text('{"theme": "dark"}'), "not written by torchtd"),
        ("settings.json", lambda p: edit(p, '"format": 3', '"format": 4'), "newer release"),
        ("settings.json", lambda p: edit(p, '"seed": 0', '"seed": 1'), "has been edited"),
        ("settings.json", Path.unlink, "not a run's folder"),
    ],
)
def test_a_bad_file_is_refused_by_name(saved, name, harm, message):
    harm(saved / name)
    for opening in (torchtd.load, lambda folder: torchtd.train(resume=folder)):
        with pytest.raises(torchtd.UsageError, match=message) as refusal:
            opening(saved)
        assert name in str(refusal.value)


def interrupted(monkeypatch, launches, *args, number=signal.SIGINT, **settings):
    with stop_after(monkeypatch, launches, number), pytest.raises(torchtd.Interrupted) as stop:
        torchtd.train(*args, **settings)
    return stop.value.run


@pytest.mark.parametrize("algo", ["double_q", "sarsa_lambda", "mc_first_visit", "tree_backup"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_resumed_run_equals_an_unbroken_one(algo, number, tmp_path, monkeypatch):
    settings = {"n_envs": 20, "steps": 3000, "evaluations": 7, "snapshots": [10, 2900]}
    whole = torchtd.train(algo, out=tmp_path / "whole", **settings)
    part = interrupted(monkeypatch, 4, algo, out=tmp_path / "cut", number=number, **settings)
    assert not part.finished and same_bits(torchtd.load(tmp_path / "cut").q, part.q)
    interrupted(monkeypatch, 2, resume=tmp_path / "cut")
    resumed = torchtd.train(resume=tmp_path / "cut")
    assert_same_learning(resumed, whole)
    assert all(same_bits(resumed.curves[tag], curve) for tag, curve in whole.curves.items())
    logged, expected = scalars(tmp_path / "cut"), scalars(tmp_path / "whole")
    assert logged.pop("charts/SPS") and expected.pop("charts/SPS") and logged == expected
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    "place", [{"engine": "torch"}, pytest.param({"device": "cuda"}, marks=pytest.mark.cuda)]
)
def test_a_run_resumes_on_another_engine(place, tmp_path, monkeypatch):
    settings = {"n_envs": 9, "steps": 400, "evaluations": 4, "device": "cpu"}
    interrupted(monkeypatch, 2, "q_lambda", out=tmp_path, **settings)
    resumed = torchtd.train(resume=tmp_path, **place)
    assert resumed.summary["engine"] != "numba"
    assert_same_learning(resumed, torchtd.train("q_lambda", **settings))


def test_resuming_never_loads_code_and_never_changes_settings(tmp_path, monkeypatch):
    def halved(q, t):
        return t.reward + 0.5 * t.discount * row_max(q, t.next_state)

    def make():
        return gymnasium.Wrapper(gymnasium.make("FrozenLake-v1"))

    interrupted(
        monkeypatch, 3, halved, make, model="never", n_envs=2, steps=300, init=1, out=tmp_path
    )
    assert torchtd.load(tmp_path).q.shape == (2, 16, 4)
    for given, message in [
        ({}, "Give it as algo again"),
        ({"algo": halved}, "Give it as env again"),
        ({"algo": halved, "env": make, "alpha": 0.2}, "alpha would change from 0.1 to 0.2"),
    ]:
        with pytest.raises(torchtd.UsageError, match=message):
            torchtd.train(resume=tmp_path, **given)
    assert torchtd.train(halved, make, resume=tmp_path).summary["total_steps"] == 600


def test_an_outside_env_resumes_with_new_episodes_and_says_so(tmp_path, monkeypatch, caplog):
    fickle = {"env_kwargs": {"fickle_passenger": True}, "model": "never", "snapshots": [2]}
    interrupted(monkeypatch, 3, "mc_control", n_envs=3, episodes=4, out=tmp_path, **fickle)
    run = torchtd.train(resume=tmp_path)
    assert "starts a new episode" in caplog.text
    assert run.lengths.shape == (3, 4) and run.lengths.min() > 0 and run.snapshots[2].any()


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path, monkeypatch, caplog):
    interrupted(monkeypatch, 3, out=tmp_path, **SMALL)
    good = (tmp_path / "checkpoint.safetensors").read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(torchtd.UsageError, match="No space left") as failure:
            torchtd.train(resume=tmp_path, checkpoint_seconds=0)
    assert failure.value.run.finished
    assert "No checkpoint was taken" in caplog.text
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == good
    assert not list(tmp_path.glob(".*partial"))
    assert_same_learning(torchtd.train(resume=tmp_path), torchtd.train(**SMALL))


def test_tensorboard_has_the_means_the_band_and_the_histogram(saved):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run, logged = torchtd.load(saved), scalars(saved)
    steps, means = zip(*logged["charts/episodic_return"], strict=True)
    assert steps == tuple(range(2, 401, 2))
    by_learner = run.returns.view(20, 200, 2).mean(2).double()
    np.testing.assert_allclose(means, by_learner.mean(0), atol=1e-7)
    high = by_learner.mean(0) + 2.093024 * by_learner.std(0) / 20**0.5  # Student's t, 19 degrees
    np.testing.assert_allclose(
        [v for _, v in logged["confidence/episodic_return_high"]], high, atol=1e-6
    )
    assert [step for step, _ in logged["eval/greedy_return"]] == list(range(40, 401, 40))
    assert logged["eval/greedy_return"][-1][1] == pytest.approx(run.summary["greedy_return"])
    charts = ("episodic_length", "epsilon", "learning_rate", "SPS")
    evaluations = ("optimality_gap", "rms_error", "start_value_bias")
    tags = {
        "losses/td_error",
        *(f"charts/{n}" for n in charts),
        *(f"eval/{n}" for n in evaluations),
    }
    assert tags <= logged.keys()
    events = EventAccumulator(str(saved)).Reload()
    assert events.Histograms("learners/episodic_return")[-1].histogram_value.num == 20
    assert b"q_learning" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_a_signal_that_a_library_swallows_or_mangles_still_saves(tmp_path, monkeypatch):
    def score(*_):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)  # an impatient second press
            raise RuntimeError("as a compiler's callback does") from None

    with monkeypatch.context() as patch, pytest.raises(torchtd.Interrupted):
        patch.setattr(Scorer, "score", score)
        torchtd.train(out=tmp_path, **SMALL)
    assert torchtd.load(tmp_path).q.any()
    assert_same_learning(torchtd.train(resume=tmp_path), torchtd.train(**SMALL))


def test_settings_are_saved_as_numbers_whatever_held_them(tmp_path, monkeypatch):
    alphas = np.linspace(0.1, 1, 70)
    odd = {"n_envs": 70, "steps": 90, "n_step": range(1, 71), "gamma": Fraction(9, 10)}
    run = interrupted(monkeypatch, 1, "n_step_sarsa", alpha=alphas, out=tmp_path, **odd)
    listed, alphas[:] = alphas.tolist(), 0
    assert run.settings.alpha.tolist() == listed
    resumed = torchtd.train(resume=tmp_path, alpha=listed)
    assert_same_learning(resumed, torchtd.train("n_step_sarsa", alpha=listed, **odd))


class Coin(gymnasium.Env):
    """A coin that pays, in plain Python."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        heads = int(self.np_random.random() < 0.3)
        return heads, float(heads == action), bool(heads), False, {}


@pytest.mark.parametrize("again", [{}, {"env": Coin}])
def test_an_extracted_model_is_not_extracted_again(again, tmp_path, monkeypatch):
    settings = {"env": Coin, "n_envs": 4, "steps": 90, "evaluations": 3}
    whole = torchtd.train(**settings)
    assert interrupted(monkeypatch, 2, out=tmp_path, **settings).record.source == "extracted"
    monkeypatch.setattr(Coin, "step", None)
    resumed = torchtd.train(resume=tmp_path, **again)
    assert_same_learning(resumed, whole)
    assert resumed.summary["path"] == whole.summary["path"]


def test_load_opens_a_fit(tmp_path):
    log = pd.DataFrame({"episode": [0, 1], "state": "a", "reward": [1, 3], "terminated": True})
    torchtd.fit(log, "mc", out=tmp_path)
    assert torchtd.load(tmp_path).summary["start_value"] == pytest.approx(2)
