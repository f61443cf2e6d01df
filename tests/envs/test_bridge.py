import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TransformReward
from gymnasium.wrappers.vector import DictInfoToList

from torchtd.envs.finite.mdp import MDP
from torchtd.envs.gym.bridge import Bridge
from torchtd.envs.gym.copies import Copies
from torchtd.envs.gym.rollouts import play_tables
from torchtd.envs.policies import Quota
from torchtd.envs.resolve import resolve
from torchtd.errors import UsageError

SEEDS = [5, 1, 9]


class Subclassed(SyncVectorEnv):
    """Unlike a plain SyncVectorEnv, this is stepped through its own `step`."""


def taxi():
    return gym.make("Taxi-v4", is_rainy=True, max_episode_steps=7)


def lake():
    return gym.make("FrozenLake-v1", max_episode_steps=5)


def played(env, table, episodes, steps=0, cap=1000):
    keys = ~np.array(SEEDS[: len(table)], np.uint64)
    return play_tables(env, table, keys, Quota(np.full(len(table), episodes), steps, cap))


def pick(state, legal):
    options = np.arange(4) if legal is None else np.flatnonzero(legal)
    return options[(state + 1) % len(options)]


def plain_loop(env, seed, masked, steps):
    """The transitions of one env, stepped with no vector env."""
    state, info = env.reset(seed=seed)
    for _ in range(steps):
        action = pick(state, info["action_mask"] if masked else None)
        after, reward, terminated, truncated, info = env.step(action)
        mask = info["action_mask"].tolist() if masked else None
        yield state, action, after, reward, terminated, truncated, mask
        state, info = env.reset() if terminated or truncated else (after, info)


def through(bridge, steps):
    """The real transitions of each env of a bridge."""
    state, legal = bridge.reset(SEEDS)
    seen = [[] for _ in SEEDS]
    while min(map(len, seen)) < steps:
        actions = np.array(
            [pick(s, None if legal is None else legal[i]) for i, s in enumerate(state)]
        )
        state, step = state.copy(), bridge.step(actions)
        for i in range(3) if step.real is None else np.flatnonzero(step.real):
            mask = None if legal is None else step.next_legal[i].tolist()
            seen[i].append((state[i], actions[i], *(field[i] for field in step[1:5]), mask))
        state, legal = step.state, step.legal
    return [own[:steps] for own in seen]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, Subclassed, AsyncVectorEnv])
@pytest.mark.parametrize(("make", "masked"), [(taxi, True), (lake, False)])
def test_every_autoreset_mode_gives_a_plain_loops_transitions(mode, kind, make, masked):
    envs = kind([make] * 3, autoreset_mode=mode)
    problem = resolve(envs, action_mask=masked)
    assert (problem.n_envs, problem.time_limit) == (3, make().spec.max_episode_steps)
    bridge = problem.open(3)
    assert through(bridge, 60) == [list(plain_loop(make(), seed, masked, 60)) for seed in SEEDS]
    bridge.close()
    assert not envs.closed
    envs.close()


@pytest.mark.parametrize(("make", "masked"), [(taxi, True), (lake, False)])
def test_own_envs_give_a_plain_loops_transitions(make, masked):
    bridge = resolve(make, action_mask=masked, model="never").open(3)
    assert through(bridge, 60) == [list(plain_loop(make(), seed, masked, 60)) for seed in SEEDS]
    closed = []
    for env in bridge.envs:
        env.close = lambda: closed.append(True)
    bridge.close()
    assert len(closed) == 3


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_the_cap_acts_as_a_time_limit(mode, kind):
    envs = kind([lambda: gym.make("FrozenLake-v1", max_episode_steps=-1)] * 3, autoreset_mode=mode)
    problem = resolve(envs)
    seen = through(Bridge(envs, problem.observations, problem.actions, cap=5), 80)
    envs.close()
    for own, seed in zip(seen, SEEDS, strict=True):
        # Termination wins, so whether a terminating step is also truncated does not matter.
        assert [(*t[:5], t[4] or t[5]) for t in own] == [
            (*t[:5], t[4] or t[5]) for t in plain_loop(lake(), seed, False, 80)
        ]


def test_a_third_party_env():
    pytest.importorskip("kraken_crossing")
    problem = resolve("kraken_crossing:KrakenCrossing-v0", model="never")
    assert (problem.mdp, problem.observations.size, problem.actions.size) == (None, 1024, 10)
    expected = [list(plain_loop(gym.make("KrakenCrossing-v0"), seed, False, 250)) for seed in SEEDS]
    assert through(problem.open(3), 250) == expected


@pytest.mark.parametrize("mode", AutoresetMode)
def test_gymnasiums_torch_wrapper(mode):
    pytest.importorskip("array_api_compat")
    envs = gym.wrappers.vector.NumpyToTorch(SyncVectorEnv([taxi] * 3, autoreset_mode=mode))
    bridge = resolve(envs, action_mask=True).open(3)
    assert through(bridge, 20) == [list(plain_loop(taxi(), seed, True, 20)) for seed in SEEDS]


class TensorCounter(VectorEnv):
    """Natively batched, on tensors: adds the action to a count from 1, and ends at 3."""

    def __init__(self):
        self.num_envs, self.metadata = 2, {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = Discrete(3, start=1)
        self.single_action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = torch.ones(2, dtype=torch.int64)
        return self.count, {}

    def step(self, actions):
        ended = self.count.add_(actions) == 3
        info = {"final_obs": self.count * ended}
        return self.count.masked_fill_(ended, 1), ended.float(), ended, ended & False, info


def test_a_native_env_on_tensors():
    problem = resolve(TensorCounter())
    bridge = Bridge(problem.vector_env, problem.observations, problem.actions, cap=3)
    bridge.reset([0, 1])
    steps = [bridge.step(np.array([1, 0])) for _ in range(3)]
    assert [step.next_state.tolist() for step in steps] == [[1, 0], [2, 0], [1, 0]]
    assert [step.state.tolist() for step in steps] == [[1, 0], [0, 0], [0, 0]]
    assert [step.truncated.tolist() for step in steps] == [[0, 0], [0, 0], [1, 1]]


def test_a_vector_env_must_say_how_it_resets():
    envs = TensorCounter()
    envs.metadata = {}
    with pytest.raises(UsageError, match="autoreset_mode"):
        resolve(envs)


class InPlace(gym.Env):
    """Shows its action in one reused array and ends; masks come one for each dimension."""

    def __init__(self):
        self.observation_space = self.action_space = MultiDiscrete([2, 3], start=[1, 1])
        self.shown = np.ones(2, np.int64)

    def reset(self, *, seed=None, options=None):
        self.shown[:] = 1
        return self.shown, {"action_mask": (np.array([0, 1]), np.array([1, 0, 1]))}

    def step(self, action):
        self.shown[:] = action
        return self.shown, 0.0, True, False, {}


def test_multidiscrete_actions_and_a_reused_observation():
    bridge = resolve(InPlace, action_mask=True).open(2)
    assert bridge.reset([0, 1])[1].tolist() == [[0, 0, 0, 1, 0, 1]] * 2
    step = bridge.step(np.array([3, 5]))
    assert (step.next_state.tolist(), step.state.tolist()) == ([3, 5], [0, 0])
    assert step.next_legal.all()


def test_bad_envs_are_refused():
    bridge = resolve(lambda: TransformReward(lake(), lambda _: np.nan)).open(1)
    bridge.reset([0])
    with pytest.raises(UsageError, match="reward of nan"):
        bridge.step(np.array([0]))
    shared = InPlace()
    with pytest.raises(UsageError, match="share one env"):
        resolve(lambda: shared).open(2)
    with pytest.raises(UsageError, match="VectorEnv has 2"):
        resolve(TensorCounter()).open(3)
    with pytest.raises(UsageError, match="does not give"):
        resolve(TensorCounter(), action_mask=True)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("limit", "looping"), [(None, (-40, 0, True)), (6, (-18, 3, False))])
def test_rollouts_score_finishing_and_looping_policies(mode, limit, looping):
    envs = SyncVectorEnv([lambda: MDP.from_map("S..G", time_limit=limit)] * 2, autoreset_mode=mode)
    right_and_left = np.eye(4)[[[1] * 4, [3] * 4]]
    result = played(resolve(DictInfoToList(envs)), right_and_left, 3, cap=40)
    assert [*zip(result.reward, result.episodes, result.gave_up, strict=True)] == [
        (-9, 3, False),
        looping,
    ]
    assert result.terminated.tolist() == [3, 0]


def test_rollouts_play_whole_episodes_as_long_as_they_are_asked_to():
    env = resolve(MDP.from_map("S" + "." * 1499 + "G"), model="never")
    right = np.eye(4)[np.ones((3, 1501), int)]
    result = played(env, right, 1, steps=np.array([0, 1501, 0]), cap=np.array([1500, 1500, 1499]))
    assert (result.steps.tolist(), result.episodes.tolist()) == ([1500, 3000, 1499], [1, 2, 0])


def test_copies_are_capped_as_by_a_time_limit():
    env = resolve("FrozenLake-v1", model="never")
    codecs = env.observations, env.actions
    copies = Copies([lake().unwrapped for _ in SEEDS], *codecs, cap=5, seed_limit=2**64)
    for own, seed in zip(through(copies, 80), SEEDS, strict=True):
        expected = plain_loop(lake(), seed, False, 80)
        assert [(*t[:5], t[4] or t[5]) for t in own] == [(*t[:5], t[4] or t[5]) for t in expected]


def test_rollouts_take_only_legal_actions():
    mdp = MDP.from_outcomes(0, [1, 2], 1.0, 0, [10, 20], True)
    problem = resolve(lambda: TransformReward(mdp.fresh(), lambda reward: -reward))
    scores = np.array([[[9, 0, 1]], [[9, 1, 1]], [[9, -np.inf, np.nan]]])
    assert played(problem, scores, 1).reward.tolist() == [-20, -10, -10]


@pytest.mark.parametrize("native", [False, True])
def test_a_hand_made_policy_balances_the_pole_on_binned_observations(native):
    env = gym.make_vec("CartPole-v1", 2) if native else "CartPole-v1"
    problem = resolve(env, bins=[1, [1, -3, 3], 40, [40, -2, 2]])
    *_, angle, spin = problem.observations.decode(np.arange(1600)).T
    policies = np.array([3 * angle + spin > 0, np.zeros(1600)], np.int64)
    returns = played(problem, np.eye(2)[policies], 2).reward / 2
    assert problem.time_limit == 500
    assert returns[0] > 150 and returns[1] < 12
