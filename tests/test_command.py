"""The command, as a user runs it."""

import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_learning, scalars

import torchtd
from torchtd.algorithms.catalog import ALGORITHMS
from torchtd.cli import COMMANDS, main

SCRIPT = Path(__file__).parents[1] / "scripts" / "train.py"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_script_trains_and_saves():
    flags = ["--algo", "double_q", "--device", "cuda", "--env", "Taxi-v3", "--n-envs", "64"]
    done = subprocess.run([sys.executable, SCRIPT, *flags], capture_output=True, text=True)
    (folder,) = Path("runs").iterdir()
    assert done.returncode == 0 and str(folder) in done.stdout
    assert "using Taxi-v4" in done.stderr and "steps/s" in done.stdout
    assert "optimal return    7.93" in done.stdout and "95%" in done.stdout
    assert json.loads((folder / "summary.json").read_text())["greedy_return"] > 7.9


def test_help_imports_no_torch_and_names_every_algorithm():
    script = """
import contextlib, sys
from torchtd.cli import main
for command in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert "torch" not in sys.modules and "pandas" not in sys.modules
"""
    names = [command.__name__.rpartition(".")[2] for command in COMMANDS]
    shown = subprocess.check_output([sys.executable, "-c", script, *names], text=True)
    assert set(ALGORITHMS) <= {word.strip(",;") for word in shown.split()}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --algo dubble_q", "Did you mean double_q"),
        ("train --algo sarsa q_learning", "use sweep"),
        ("train --alpha nan", "alpha must be"),
        ("train --alpha 0,1", "alpha must be"),
        ("train --n-envs many", "n_envs must be"),
        ("train --env-kwargs is_rainy=1", "not a JSON object"),
        ("train --algo td0 --policy missing.json", "missing.json"),
        ("train --resume nowhere", "nowhere"),
        ("train --epi 5", "unrecognized"),
        ("solve --gamma 2", "gamma must be"),
        ("solve --env CartPole-v1", "CartPole|bins"),
    ],
)
def test_a_mistake_exits_with_2_and_its_cause(line, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    assert stop.value.code == 2 and not Path("runs").exists()
    said = capsys.readouterr().err
    assert any(part in said for part in message.split("|"))


def test_maps_tables_and_lists_reach_the_library(capsys):
    Path("line.txt").write_text("S..G\n")
    Path("right.json").write_text("[1, 1, 1, 1]")
    np.save("init.npy", [9.0, 9.0, 9.0, 9.0])
    flags = "--policy right.json --init init.npy --alpha 1 0.5 --n-envs 2 --episodes 1e0 --gamma 1"
    main(f"train --algo mc --env line.txt --out a {flags}".split())
    assert torchtd.load("a").v.tolist() == [[-3, -2, -1, 0], [3, 3.5, 4, 0]]
    main(["solve", "--env", "Taxi-v4", "--gamma", "0.99"])
    assert "6.3274643149" in capsys.readouterr().out


LONG = {"n_envs": 64, "steps": 3_000_000}


def launch_long_run(*more):
    flags = ["--algo=double_q", *(f"--{k.replace('_', '-')}={v}" for k, v in LONG.items())]
    process = subprocess.Popen([sys.executable, SCRIPT, *flags, "--out=cut", *more])
    while not Path("cut/settings.json").exists():
        assert process.poll() is None
        time.sleep(0.005)
    return process


@pytest.mark.parametrize("seed", range(3))
def test_kill_9_at_any_moment_loses_nothing(seed):
    process = launch_long_run("--checkpoint-seconds=0")
    time.sleep(seed * random.Random(seed).uniform(0.3, 0.6))
    process.kill()
    process.wait()
    main(["train", "--resume", "cut"])
    assert_same_learning(torchtd.load("cut"), torchtd.train("double_q", out="whole", **LONG))
    assert scalars("cut")["losses/td_error"] == scalars("whole")["losses/td_error"]


def test_ctrl_c_keeps_what_was_learned():
    process = launch_long_run("--steps=2000000000", "--checkpoint-seconds=0")
    while not Path("cut/checkpoint.safetensors").exists():
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    run = torchtd.load("cut")
    assert not run.finished and run.q.any() and run.greedy_return.isfinite().all()
