"""Ctrl-C and SIGTERM end a step or a compile of any length, and spoil no checkpoint."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import gymnasium
import numpy as np
import pytest
import torch
from support import assert_same_learning, same_bits

import torchtd
from torchtd.engines import build_kernel, llvm_compiler, numba_engine
from torchtd.ops import Memory
from torchtd.rules import Algorithm, Setting, repeat_while, row_max
from torchtd.training import supervisor
from torchtd.training.trainer import Trainer

pytestmark = pytest.mark.skipif(os.name == "nt", reason="os.kill ends a process on Windows")
CLIFF = {"env": "CliffWalking-v1", "n_envs": 3, "steps": 200, "evaluations": 1, "device": "cpu"}


@contextmanager
def signal_in(seconds, number=signal.SIGINT):
    timer = threading.Timer(seconds, os.kill, (os.getpid(), number))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@pytest.fixture
def impatient(monkeypatch):
    """SIGTERM comes in the first launch that is slow."""
    launch = Trainer.launch

    def watched(trainer):
        with signal_in(0.4, signal.SIGTERM):
            launch(trainer)

    monkeypatch.setattr(Trainer, "launch", watched)
    monkeypatch.setattr(supervisor, "_GRACE_SECONDS", 0.1)


def stuck_from(step):
    class Stuck(Algorithm):
        name = "stuck"

        def target(self, q, t):
            return t.reward + t.discount * row_max(q, t.next_state)

        def learn(self, q, t):
            super().learn(q, t)
            with repeat_while(lambda: self.steps >= step):
                q[t.state, t.action] *= 1

    return Stuck


@pytest.mark.parametrize("own", [{}, {"engine": "torch", "steps": 20}, {"model": "never"}])
def test_an_abandoned_step_keeps_the_last_checkpoint(own, impatient, tmp_path, caplog, monkeypatch):
    with pytest.raises(torchtd.Interrupted) as stop:
        torchtd.train(stuck_from(9), **CLIFF | own, out=tmp_path, checkpoint_seconds=0)
    assert stop.value.signal_number == signal.SIGTERM and "abandoned" in caplog.text
    assert stop.value.run.q.any() and same_bits(stop.value.run.q, torchtd.load(tmp_path).q)
    assert (tmp_path / "checkpoint.safetensors").exists()
    monkeypatch.undo()
    resumed = torchtd.train(stuck_from(10**6), resume=tmp_path)
    assert resumed.finished
    if "model" not in own:
        assert_same_learning(resumed, torchtd.train(stuck_from(10**6), **CLIFF | own))


def test_a_sweep_with_an_abandoned_step_resumes(impatient, tmp_path):
    grid = CLIFF | {"alpha": [0.1, 0.5]}
    with pytest.raises(torchtd.Interrupted) as stop:
        torchtd.sweep(stuck_from(9), **grid, out=tmp_path)
    assert stop.value.run.runs[0].q.any() and not list(tmp_path.glob("checkpoint*"))
    resumed = torchtd.sweep(stuck_from(10**6), resume=tmp_path)
    for run, whole in zip(resumed, torchtd.sweep(stuck_from(10**6), **grid), strict=True):
        assert_same_learning(run, whole)


def test_a_launch_that_turns_slow_pauses_between_steps(impatient, tmp_path, monkeypatch, caplog):
    def slow_from(step):
        class Slow(stuck_from(10**9)):
            turns = Setting(10**6, whole=True)

            def learn(self, q, t):
                super().learn(q, t)
                with torchtd.rules.counting(self.turns * (self.steps >= step)):
                    q[t.state, t.action] *= 1 + self.turns * 0.0

        return Slow

    monkeypatch.setattr(supervisor, "_GRACE_SECONDS", 60)
    settings = CLIFF | {"steps": 10**5}
    with pytest.raises(torchtd.Interrupted):
        torchtd.train(slow_from(5000), **settings, out=tmp_path)
    assert "abandoned" not in caplog.text and (tmp_path / "checkpoint.safetensors").exists()
    monkeypatch.undo()
    resumed = torchtd.train(slow_from(10**9), resume=tmp_path)
    assert_same_learning(resumed, torchtd.train(slow_from(10**9), **settings))


class Sleepy(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    steps, seconds = 0, 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.steps += 1
        time.sleep(self.seconds * (self.steps > 30))
        return 0, 1.0, True, False, {}


def test_an_env_that_never_answers_loses_no_step(impatient, tmp_path, monkeypatch):
    launch = Trainer.launch

    def sleepy_from_now(trainer):  # and not in the spare copies that are tried first
        with monkeypatch.context() as patch:
            patch.setattr(Sleepy, "seconds", 60)
            launch(trainer)

    monkeypatch.setattr(Trainer, "launch", sleepy_from_now)
    with pytest.raises(torchtd.Interrupted) as stop:
        torchtd.train(env=Sleepy, model="never", n_envs=2, steps=50, out=tmp_path)
    assert stop.value.run.execution.reached == 30
    assert (tmp_path / "checkpoint.safetensors").exists()
    monkeypatch.undo()
    assert torchtd.train(env=Sleepy, resume=tmp_path).finished


def test_an_endless_estimate_does_not_hold_up_the_rescue(impatient, monkeypatch):
    class Endless(stuck_from(9)):
        def estimate(self, q, state):
            with repeat_while(lambda: self.steps >= 0):
                pass
            return q[state]

    with pytest.raises(torchtd.Interrupted) as stop:
        torchtd.train(Endless, **CLIFF)
    assert stop.value.run is None


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("stuck", [0, 30_000, 59_999])
def test_an_abandoned_launch_stops_writing_on_every_thread(stuck, together):
    memory = Memory(60_000, torch.device("cpu"), torch.float32)
    turns = memory.table("turns", 1, 1, torch.int64)
    my = memory.given(torch.bool, stuck=np.arange(60_000) == stuck)

    def step():
        with repeat_while(lambda: my.stuck, together):
            turns[0] += 1

    kernel = build_kernel(step, memory, "numba")
    launch = kernel.bound()
    with pytest.raises(KeyboardInterrupt), signal_in(0.1):
        launch()
    seen = turns.tensor.clone()
    time.sleep(0.02)
    assert kernel.abandoned and seen[stuck] > 0 and torch.equal(seen, turns.tensor)


def test_a_learner_whose_update_was_abandoned_refuses_more():
    envs = torchtd.make_vec("CliffWalking-v1", 3, device="cpu")
    learner, (seen, _) = torchtd.Learner(stuck_from(1), envs), envs.reset(seed=0)
    action = learner.act(seen)
    after, reward, *rest = envs.step(action)
    learner.update(seen, action, reward, after, *rest)
    with pytest.raises(KeyboardInterrupt), signal_in(0.1):
        learner.update(seen, action, reward, after, *rest)
    with pytest.raises(torchtd.UsageError, match="interrupted midway"):
        learner.update(seen, action, reward, after, *rest)
    assert torchtd.Learner("q_learning", envs, init=learner.q).q.any()


class Spinning(torchtd.Simulator):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    state, time_limit = {"place": int}, 5

    def reset(self):
        self.place = 0

    def step(self, action):
        with repeat_while(lambda: action >= 0):
            self.place = 1 - self.place
        return 0.0, False


@pytest.mark.parametrize("way", ["step", "make_vec", "collect"])
def test_an_endless_simulator_can_be_left(way, monkeypatch):
    bind = numba_engine.NumbaKernel._bind

    def watched(kernel):
        launch = bind(kernel)

        def launch_watched(*arguments):
            with signal_in(0.2):
                launch(*arguments)

        return launch_watched

    monkeypatch.setattr(numba_engine.NumbaKernel, "_bind", watched)
    with pytest.raises(KeyboardInterrupt):
        if way == "collect":
            torchtd.collect(Spinning, episodes=2, device="cpu")
        env = Spinning() if way == "step" else torchtd.make_vec(Spinning, 2, device="cpu")
        env.reset(seed=0)
        env.step(env.action_space.sample())


def test_a_child_process_compiles_the_same_code_and_dies_with_ctrl_c(monkeypatch):
    memory = Memory(1, torch.device("cpu"), torch.float32)
    my = memory.registers(x=torch.float32)
    program = build_kernel(lambda: setattr(my, "x", my.x + 1), memory, "numba").program
    source = numba_engine.source_for(program, 1, 32, llvm_compiler.this_machine())
    here = llvm_compiler.compile_interruptibly(source)
    monkeypatch.setattr(llvm_compiler, "_LONGEST_IN_PROCESS", 0)
    assert llvm_compiler.compile_interruptibly(source) == here

    children = []

    def interrupt(child, *_, **__):
        children.append(child)
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess.Popen, "communicate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        llvm_compiler.compile_interruptibly(source)
    assert children[0].args[0] == sys.executable and children[0].wait(60) == -signal.SIGKILL


def test_a_bad_index_keeps_the_checkpoint_from_before_it(tmp_path):
    def indexing(size):
        class Indexing(stuck_from(10**6)):
            bonuses = np.zeros(size)

            def target(self, q, t):
                return super().target(q, t) + self.bonuses[self.steps]

        return Indexing

    with pytest.raises(torchtd.UsageError, match="outside"):
        torchtd.train(indexing(100), **CLIFF, out=tmp_path, checkpoint_seconds=0)
    assert (tmp_path / "checkpoint.safetensors").exists()
    resumed = torchtd.train(indexing(200), resume=tmp_path)
    assert_same_learning(resumed, torchtd.train(indexing(200), **CLIFF))
