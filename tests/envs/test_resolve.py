import itertools
import random
import subprocess
import sys
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformReward

from torchtd.envs.finite.mdp import MDP
from torchtd.envs.gym import extraction
from torchtd.envs.gym.makers import maker
from torchtd.envs.gym.variation import may_vary
from torchtd.envs.resolve import resolve
from torchtd.errors import UsageError


class Ring(gym.Env):
    """Action 1 advances with chance `real`, and its P says `claimed`. States are 10 and up."""

    def __init__(self, real=0.8, claimed=0.8, size=6, last_reward=1.0, first=10):
        self.observation_space = gym.spaces.Discrete(size, start=10)
        self.action_space = gym.spaces.Discrete(2)
        self.real, self.end, self.last_reward, self.first = real, 9 + size, last_reward, first
        self.initial_state_distrib = np.eye(size)[0]
        self.P = {
            s: {
                0: [(1.0, 10, 0.0, False)],
                1: [
                    (claimed, min(s + 1, self.end), float(s == self.end), s == self.end),
                    (1 - claimed, s, 0.0, False),
                ],
            }
            for s in range(10, 10 + size)
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.s = self.first
        return self.s, {}

    def step(self, action):
        moved = action == 1 and self.np_random.random() < self.real
        done = moved and self.s == self.end
        self.s = min(self.s + moved, self.end) if action else 10
        return self.s, self.last_reward * done, done, False, {}


class BonusLake(FrozenLakeEnv):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, 2 * reward, *rest


def patched_lake():
    env = FrozenLakeEnv()
    env.reset = lambda **kwargs: (1, {})
    return env


def varying_lake(slippery=itertools.cycle([True, True, False])):  # noqa: B008
    return gym.make("FrozenLake-v1", is_slippery=next(slippery))


@pytest.mark.parametrize("vouched", [False, True])
@pytest.mark.parametrize(
    ("env", "kwargs", "reason"),
    [
        ("Taxi-v4", {"fickle_passenger": True}, "fickle"),
        ("FrozenLake-v1", {"map_name": None}, "each copy"),
        (varying_lake, {}, "each copy"),
        (lambda: TransformReward(gym.make("FrozenLake-v1"), abs), {}, "TransformReward"),
        (lambda: TransformReward(MDP.from_map("S.G"), abs), {}, "TransformReward"),
        (BonusLake, {}, "overrides step"),
        (patched_lake, {}, "overrides reset"),
    ],
)
def test_a_model_that_is_not_the_env_is_never_used(env, kwargs, reason, vouched, monkeypatch):
    monkeypatch.setattr(extraction, "extract", Mock(side_effect=extraction.NotExtractable("no")))
    problem = resolve(env, kwargs, trust_model=vouched)
    assert problem.source == "stepped"
    assert reason in problem.reason


def test_recording_wrappers_keep_the_model_and_the_tightest_limit_counts():
    def make():
        return TimeLimit(RecordEpisodeStatistics(gym.make("FrozenLake-v1")), 500)

    for env in make, make():
        problem = resolve(env)
        assert (problem.name, problem.time_limit, problem.mdp.time_limit) == (
            "FrozenLake-v1",
            100,
            100,
        )


def test_a_third_party_table_needs_vouching():
    assert resolve(Ring).source != "model"
    problem = resolve(Ring, trust_model=True)
    assert problem.mdp.next_state[:3].tolist() == [0, 1, 0]
    assert problem.mdp.fresh().reset(seed=0)[0] == 10


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"real": 0.77}, "probabilit"),
        ({"claimed": 1.0, "real": 0.999}, "real env gave state .*, but the model has state"),
        ({"size": 40, "last_reward": 2.0}, "state 49, action 1"),
        ({"first": 11}, "at reset"),
    ],
)
def test_a_vouched_table_is_checked(kwargs, message):
    with pytest.raises(UsageError, match=message):
        resolve(Ring, kwargs, trust_model=True)


@pytest.mark.parametrize(("given", "limit"), [(7, 7), (500, 500), (None, None), (-1, None)])
def test_max_episode_steps_replaces_any_limit(given, limit, tmp_path):
    path = tmp_path / "map.txt"
    path.write_text("S.G")
    for env in (
        "Taxi-v4",
        path,
        MDP.from_map("S.G", time_limit=20),
        lambda: MDP.from_map("S.G", time_limit=20),
        lambda: TransformReward(gym.make("Taxi-v4"), abs),
    ):
        problem = resolve(env, {"max_episode_steps": given})
        assert (problem.time_limit, problem.episode_cap) == (limit, limit or 100_000)
        assert problem.mdp is None or problem.mdp.time_limit == limit
        real = problem.make_env()
        real.reset(seed=0)
        assert next((t for t in range(1, 600) if real.step(0)[3]), None) == limit


def test_built_in_models_are_cached_and_never_stale(monkeypatch):
    assert resolve("Taxi-v4").mdp is resolve("Taxi-v4").mdp
    desc = ["SG"]
    first = resolve("FrozenLake-v1", {"desc": desc})
    desc[0] = "SFG"
    assert resolve("FrozenLake-v1", {"desc": desc}).mdp.n_states == 3
    assert first.make_env().observation_space.n == 2
    assert resolve("FrozenLake-v1").mdp.n_states == 16
    monkeypatch.setitem(gym.spec("FrozenLake-v1").kwargs, "map_name", "8x8")
    assert resolve("FrozenLake-v1").mdp.n_states == 64


def test_other_spellings_of_an_id(caplog):
    assert resolve("Taxi-v3").name == "Taxi-v4"
    assert "Taxi-v4" in caplog.text
    assert resolve("Taxi").name == resolve("gymnasium.envs:Taxi-v4").name == "Taxi-v4"


def test_taxis_mask_applies_only_when_asked_for():
    env, plain = gym.make("Taxi-v4").unwrapped, resolve("Taxi-v4")
    masked = resolve("Taxi-v4", action_mask=True)
    assert plain.mdp.legal.all() and masked.masked and not plain.masked
    assert np.array_equal(masked.mdp.legal, [env.action_mask(state) for state in range(500)])
    assert np.array_equal(masked.mdp.next_state, plain.mdp.next_state[masked.mdp.legal.ravel()])


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Taxy-v4", {}, "Did you mean Taxi-v4"),
        ("Taxi-v9", {}, "Taxi-v4"),
        ("no_such_module:Env-v0", {}, "No module named"),
        ("Taxi-v3", {"env_kwargs": {"is_rainy": True}}, "Ask for Taxi-v4"),
        ("Taxi-v4", {"env_kwargs": {"rainy": True}}, "Did you mean is_rainy"),
        ("Taxi-v4", {"env_kwargs": {"is_rainy": "false"}}, "without quotes"),
        ("Taxi-v4", {"env_kwargs": {"max_episode_steps": 0}}, "time limit"),
        ("Taxi-v4", {"env_kwargs": [1]}, "env_kwargs"),
        ("Taxi-v4", {"bins": 4}, "bins"),
        ("FrozenLake-v1", {"env_kwargs": {"success_rate": 1.5}}, "State 0, action 0.*-0.25"),
        ("FrozenLake-v1", {"env_kwargs": {"map_name": "5x5"}}, "5x5"),
        ("FrozenLake-v1", {"action_mask": True}, "does not give"),
        (MDP.from_map("S.G"), {"action_mask": True}, "does not give"),
        (MDP.from_map("S.G"), {"env_kwargs": {"slip": 0.1}}, "already made"),
        ("map.txt", {"env_kwargs": {"slipp": 0.1}}, "Did you mean slip"),
        (lambda: TransformReward(gym.make("CartPole-v1"), abs), {}, "needs bins"),
        ("CartPole-v1", {"bins": 4}, "Dimension 1"),
        ("Pendulum-v1", {"bins": 4}, "action space"),
        ("ring.py", {}, "ring.py:MyEnv"),
        ("Taxi-v4", {"model": "always"}, "required"),
        ("Taxi-v4", {"start": 500}, "start must be an observation"),
        ("Taxi-v4", {"start": 1, "model": "never"}, "start needs a finite model"),
        (lambda: 3, {}, "must return one"),
        (3, {}, "env must be"),
    ],
)
def test_mistakes_are_named(env, settings, message):
    with pytest.raises(UsageError, match=message):
        resolve(env, **settings)


def test_resolving_imports_nothing_heavy():
    code = (
        "import sys; from torchtd.envs.resolve import resolve; resolve('Taxi-v4');"
        "assert not {'torch', 'numba', 'scipy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def rare_makers():
    generator, calls, counter = np.random.default_rng(0), [], itertools.count()

    def lake(rare):
        return gym.make("FrozenLake-v1", is_slippery=not rare)

    class Counted(FrozenLakeEnv):
        made = 0

        def __init__(self):
            type(self).made += 1
            super().__init__(is_slippery=self.made % 20 > 0)

    yield lambda: lake(random.uniform(0, 20) < 1)
    yield lambda: lake(generator.integers(20) == 0)
    yield lambda: lake(np.random.default_rng().integers(10) == 0)
    yield lambda: lake(next(counter) % 20 == 19)
    yield lambda: lake(calls.append(0) or len(calls) % 20 == 0)
    yield Counted


@pytest.mark.parametrize("make", list(rare_makers()))
def test_a_maker_that_seldom_differs_has_no_one_model(make):
    assert "each copy" in resolve(make).reason


def test_a_steady_maker_is_not_suspected():
    desc = ["SG"]
    for source in FrozenLakeEnv, Ring, lambda: TimeLimit(gym.make("FrozenLake-v1", desc=desc), 3):
        assert not may_vary(maker("", source, {}))
    assert not may_vary(maker("", gym.spec("Taxi-v4"), {}))
