"""Gymnasium's vector wrappers around `make_vec`, against the same around plain arrays."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector as wrappers

import torchtd
from torchtd.checks import to_numpy
from torchtd.envs.spaces import leaves

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


class Screen(gymnasium.Env):
    """A picture of one pixel, which an integer Box of actions sets."""

    observation_space, action_space = Box(0, 255, (1, 1, 3), np.uint8), Box(0, 2, (1,), np.int64)

    def reset(self, *, seed=None, options=None):
        return np.zeros((1, 1, 3), np.uint8), {}

    def step(self, action):
        return np.full((1, 1, 3), 100 * action[0], np.uint8), 1.0, action[0] == 2, False, {}


# Left out: the wrappers for JAX's arrays, those that render, and ResizeObservation, which needs
# OpenCV and has the same base class as GrayscaleObservation.
CASES = [
    ("Taxi-v4", wrappers.ClipReward, -0.5, 0.5),
    ("Taxi-v4", wrappers.NormalizeReward),
    ("Taxi-v4", wrappers.RecordEpisodeStatistics),
    ("Taxi-v4", wrappers.TransformReward, abs),
    ("Taxi-v4", wrappers.TransformAction, lambda action: 5 - action),
    ("Taxi-v4", wrappers.TransformObservation, lambda observation: 499 - observation),
    ("Taxi-v4", wrappers.DtypeObservation, np.int32),
    ("Taxi-v4", wrappers.NumpyToTorch),
    ("Taxi-v4", wrappers.ArrayConversion, torch, np),
    ("Blackjack-v1", wrappers.DictInfoToList),
    ("Blackjack-v1", wrappers.FilterObservation, [0, 2]),
    ("Blackjack-v1", wrappers.FlattenObservation),
    ("MountainCar-v0", wrappers.DtypeObservation, np.float64),
    ("MountainCar-v0", wrappers.NormalizeObservation),
    ("MountainCar-v0", wrappers.RescaleObservation, np.float32(0), np.float32(1)),
    ("MountainCar-v0", wrappers.ReshapeObservation, (2, 1)),
    (Screen, wrappers.GrayscaleObservation),
    (Screen, wrappers.ClipAction),
]


def trajectory(envs):
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(5):
        action = envs.action_space.sample()
        takes_tensors = isinstance(envs, wrappers.NumpyToTorch)
        observation, *outcome, _ = envs.step(torch.tensor(action) if takes_tensors else action)
        parts = *leaves(envs.single_observation_space, observation), *outcome
        yield [to_numpy(part).tolist() for part in parts]


@pytest.mark.parametrize("device", DEVICES)
def test_every_wrapper_gives_what_it_gives_on_arrays(device):
    models = {Screen: torchtd.MDP.from_env(Screen)}
    for env, wrapper, *arguments in CASES:
        keywords = {"env_kwargs": {"max_episode_steps": 2}, "device": device}
        found, expected = (
            wrapper(torchtd.make_vec(models.get(env, env), 3, arrays=kind, **keywords), *arguments)
            for kind in ("auto", "numpy")
        )
        assert list(trajectory(found)) == list(trajectory(expected)), wrapper


def test_only_calls_through_a_numpy_wrapper_get_arrays():
    envs = torchtd.make_vec("CliffWalking-v1", 2, env_kwargs={"max_episode_steps": 2})
    wrapped = wrappers.RecordEpisodeStatistics(envs)
    assert isinstance(wrapped.reset(seed=0)[0], np.ndarray) and torch.is_tensor(envs.reset()[0])
    wrapped.step([0, 0])
    assert wrapped.step([0, 0])[-1]["episode"]["r"].tolist() == [-2, -2]
    assert torch.is_tensor(envs.step([0, 0])[0])


def test_a_list_of_infos_has_each_envs_last_observation():
    envs = wrappers.DictInfoToList(torchtd.make_vec("Blackjack-v1", 4))
    hands = list(zip(*envs.reset(seed=0)[0], strict=True))
    assert [info["final_obs"] for info in envs.step([0] * 4)[-1]] == hands  # sticking ends it


def test_an_episodes_last_observation_is_normalized_too():
    limit = {"env_kwargs": {"max_episode_steps": 1}}
    envs = wrappers.NormalizeObservation(torchtd.make_vec("CartPole-v1", 8, **limit))
    plain = torchtd.make_vec("CartPole-v1", 8, arrays="numpy", **limit)
    assert copy.deepcopy(envs).metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP
    seen = [plain.reset(seed=0)[0], plain.step([1] * 8)[-1]["final_obs"]]
    envs.reset(seed=0)
    observation, _, _, truncated, info = envs.step([1] * 8)
    expected = (seen[1] - np.mean(seen, (0, 1))) / np.std(seen, (0, 1))
    np.testing.assert_allclose(observation, expected, rtol=0.01, atol=0.01)
    assert truncated.all() and "final_obs" not in info


@pytest.mark.parametrize(
    "use",
    [
        wrappers.RecordEpisodeStatistics,
        lambda envs: envs.reset(),
        lambda envs: torchtd.Learner("q_learning", envs),
    ],
)
def test_a_mode_that_is_relied_on_stays(use):
    envs = torchtd.make_vec(torchtd.MDP.random(3, 2), 2)
    use(envs)
    with pytest.raises(torchtd.UsageError, match='autoreset_mode="NextStep"'):
        wrappers.TransformObservation(envs, abs, single_observation_space=Discrete(3))
    assert envs.autoreset_mode is AutoresetMode.SAME_STEP
