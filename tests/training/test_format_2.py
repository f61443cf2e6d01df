"""What release 0.2 saved opens whole, and resumes to the bits that it would have reached."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from format_1_maker import code_of, shown
from format_2_maker import RUNS, SWEEPS

import torchtd

CASES = RUNS | SWEEPS
EPISODIC_REGRET = [case for case in CASES if "regret" in case and "unlimited" not in case]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format_2")
    shutil.unpack_archive(Path(__file__).with_name("format_2.zip"), folder)
    return folder


def resumed(old, case, folder):
    shutil.copytree(old / case / "stopped", folder / case)
    resume = torchtd.train if case in RUNS else torchtd.sweep
    resume(**code_of(CASES[case]), resume=folder / case)
    return torchtd.load(folder / case)


@pytest.mark.parametrize(
    "folder", [*(f"{case}/stopped" for case in RUNS), *(f"{case}/finished" for case in CASES)]
)
def test_it_opens_whole(old, folder):
    now = shown(torchtd.load(old / folder))
    for name, before in np.load(old / f"{folder}.npz").items():
        if folder.split("/")[0] in EPISODIC_REGRET:
            name = name.replace("regret", "discounted_regret")
        if "scores/" in name and np.isnan(before).all():
            continue
        np.testing.assert_allclose(now[name], before, rtol=1e-9, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("case", CASES)
def test_it_resumes_to_the_same_bits(old, case, tmp_path):
    now, expected = shown(resumed(old, case, tmp_path)), np.load(old / case / "finished.npz")
    for name in expected:
        is_score = "eval/" in name or "scores/" in name or name.endswith("greedy_return")
        if not is_score and not ("regret" in name and case in EPISODIC_REGRET):
            np.testing.assert_array_equal(now[name], expected[name], err_msg=name)


@pytest.mark.parametrize("case", EPISODIC_REGRET)
def test_an_old_regret_never_passes_for_an_episodic_one(old, case):
    result = torchtd.load(old / case / "finished")
    for run in result if case in SWEEPS else [result]:
        assert run.summary["regret"] is None and "charts/regret" not in run.mean_curves


@pytest.mark.parametrize("case", [case for case in EPISODIC_REGRET if case in RUNS])
def test_a_resumed_runs_regret_is_episodic_from_its_first_episode(old, case, tmp_path):
    run, fresh = resumed(old, case, tmp_path), torchtd.train(**RUNS[case], device="cpu")
    np.testing.assert_allclose(run.scores["regret"], fresh.scores["regret"], rtol=1e-5)
    curves = (each.mean_curves["charts/regret"].mean for each in (run, fresh))
    np.testing.assert_allclose(*curves, rtol=1e-5)


def test_a_run_that_restarted_at_a_trap_goes_on_as_it_began(old, tmp_path):
    shutil.copytree(old / "average_reward_trap" / "stopped", tmp_path / "run")
    with pytest.raises(torchtd.UsageError, match="the saved one is used"):
        torchtd.train(**RUNS["average_reward_trap"], resume=tmp_path / "run")
    shutil.copytree(old / "trap" / "stopped", tmp_path / "discounted")
    assert torchtd.train(**RUNS["trap"], resume=tmp_path / "discounted").finished
