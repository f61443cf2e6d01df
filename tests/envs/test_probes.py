"""What the trials before training find out about an env, and how they say it."""

import json

import gymnasium
import numpy as np
import pytest
import torch
from example_envs import Once
from gymnasium.spaces import Discrete, MultiDiscrete
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from test_as_they_come import learned

import torchtd
from torchtd import UsageError
from torchtd.envs.resolve import resolve

either_path = pytest.mark.parametrize("model", ["auto", "never"])


@either_path
@pytest.mark.parametrize("flag", [np.array([True, False]), torch.ones(2) > 0, [False, False]])
def test_an_array_as_terminated_is_named(flag, model):
    with pytest.raises(UsageError, match="one True or False"):
        learned(type("Odd", (Once,), {"step": lambda *_: (0, 1.0, flag, False, {})}), model)


@either_path
def test_an_env_may_have_its_own_spec(model):
    env = type("Odd", (Once,), {"spec": {"size": 3}})
    assert learned(env, model) == learned(env(), model, env_kwargs={"max_episode_steps": 5}) == [1]


@either_path
def test_a_reset_that_needs_more_is_named(model):
    with pytest.raises(UsageError, match=r"defaults.*level"):
        learned(type("Odd", (Once,), {"reset": lambda self, level, seed=None: (0, {})}), model)


class SharedClock(Once):
    """Its class counts the steps, and the count matters only late in an episode."""

    t = 0

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        SharedClock.t = 0
        return 0, {}

    def step(self, action):
        SharedClock.t += 1
        return 0, self.np_random.random(), False, SharedClock.t >= 100, {}


class SharedStack(Once):
    """It raises if another copy has emptied the stack."""

    stack = []

    def reset(self, *, seed=None, options=None):
        self.stack[:], self.left = [0, 0], 2
        return 0, {}

    def step(self, action):
        self.left -= 1
        return self.stack.pop(), 1.0, not self.left, False, {}


@pytest.mark.parametrize("env", [SharedClock, SharedStack])
def test_sharing_is_found_when_it_shows_late_or_as_an_error(env):
    assert resolve(env, model="never").alone


class Overwriting(Once):
    """It reuses its array, and its first steps leave it at the start."""

    observation_space, action_space = MultiDiscrete([2]), Discrete(2)

    def __init__(self):
        self.shown = np.zeros(1, int)

    def reset(self, *, seed=None, options=None):
        self.shown[0] = self.t = 0
        return self.shown, {}

    def step(self, action):
        self.t += 1
        self.shown[0] = self.t == 3
        return self.shown, 1.0, self.t == 3, False, {}


def test_a_lost_last_observation_is_refused_and_so_is_a_failed_trial():
    envs = SyncVectorEnv([Overwriting], autoreset_mode="SameStep")
    for each in envs, VectorWrapper(envs):
        with pytest.raises(UsageError, match="overwrites"):
            torchtd.Learner("q_learning", each)
    envs.envs[0].step = lambda action: 1 / 0
    with pytest.raises(UsageError, match="ZeroDivisionError"):
        resolve(VectorWrapper(envs))


FILES = {
    "model.csv": "0,0,1,1,0\n1,0,0,1,1\n",
    "tiger.pomdp": "discount: 0.95\nvalues: reward\nstates: left right\n",
    "model.json": json.dumps({"P": [[[0.5, 0.5]], [[0.0, 1.0]]]}),
    "model.txt": "0 0 1 0.25 3\n0 0 0 0.75 1\n",
    "log.tsv": "state\taction\treward\n0\t1\t2\n",
}


def test_a_file_of_data_is_not_taken_for_a_maze(tmp_path):
    np.savez(tmp_path / "model.npz", P=np.eye(3))
    np.save(tmp_path / "model.npy", np.eye(30))
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    for path in tmp_path.iterdir():
        with pytest.raises(UsageError, match=r"not a text map.*from_outcomes.*torchtd\.fit"):
            resolve(str(path))


def test_a_maze_may_have_any_name(tmp_path):
    (path := tmp_path / "maze.csv").write_text("S..G")
    assert resolve(path).mdp.n_states == 4
    path.write_text("2,1,3")
    assert resolve(path, {"legend": {2: "S", 1: ".", 3: "G", ",": ""}}).mdp.n_states == 3
    for text in "S,.,G", "****\nS  G":
        path.write_text(text)
        with pytest.raises(UsageError, match="legend"):
            resolve(path)
