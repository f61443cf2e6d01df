"""A score is of the learner, the env and the policy that were trained."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from support import stop_after

import torchtd
from torchtd import MDP
from torchtd.rules import Algorithm, row_max, stack, where

GREEDY = {"init": 2, "epsilon": 0, "alpha": 1, "episodes": 30, "n_envs": 12}


class Bandit(gymnasium.Env):
    """One arm pays. Each copy draws which, in one of the ways that people write."""

    observation_space, action_space = Discrete(1), Discrete(10)

    def __init__(self, drawn="globally"):
        generator = np.random if drawn == "globally" else np.random.default_rng()
        self.drawn, self.best = drawn, generator.choice(10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.drawn == "when seeded" and seed is not None:
            self.best = self.np_random.integers(10)
        return 0, {}

    def step(self, action):
        return 0, float(action == self.best), True, False, {}


class ClosingBandit(Bandit):
    def close(self):
        del self.best


@pytest.mark.parametrize("env", [Bandit, ClosingBandit])
@pytest.mark.parametrize("drawn", ["globally", "from entropy", "when seeded"])
def test_each_learner_is_scored_in_its_own_copy(env, drawn):
    settings = GREEDY | {"env": env, "env_kwargs": {"drawn": drawn}, "model": "never"}
    run = torchtd.train(evaluations=2, **settings)
    assert (run.curves["eval/greedy_return"] == 1).all() and run.summary["best_score"] == 1
    for cell in torchtd.sweep(gamma=[0.5, 0.9], **settings):
        assert (cell.greedy_return == 1).all() and cell.summary["best_score"] == 1


def test_a_vector_env_keeps_its_tasks():
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(
        gymnasium.vector.SyncVectorEnv([lambda: Bandit("when seeded")] * 12)
    )
    assert (torchtd.train(env=envs, **GREEDY).greedy_return == 1).all()


def test_a_resumed_learner_gets_its_copy_again(tmp_path, monkeypatch):

    settings = GREEDY | {"env": Bandit, "model": "never", "episodes": 300}
    with stop_after(monkeypatch, 3), pytest.raises(torchtd.Interrupted):
        torchtd.train(out=tmp_path, **settings)
    resumed = torchtd.train(env=Bandit, resume=tmp_path)
    assert torch.equal(resumed.q, torchtd.train(**settings).q)


class Corridor(torchtd.Simulator):
    """Sutton and Barto's Example 13.1. Its three cells look alike, and the second is reversed."""

    observation_space, action_space = Discrete(1), Discrete(2)
    state, time_limit = {"cell": int}, 500

    def reset(self):
        self.cell = 0

    def step(self, action):
        moved = self.cell + (2 * action - 1) * where(self.cell == 1, -1, 1)
        self.cell = where(moved < 0, 0, moved)
        return -1, self.cell == 3

    def observe(self):
        return 0


def corridor_model():
    cell, action = np.indices((3, 2))
    moved = (cell + (2 * action - 1) * np.where(cell == 1, -1, 1)).clip(0)
    mdp = MDP.from_outcomes(cell, action, 1, moved % 3, -1, moved == 3, start=0, time_limit=500)
    return mdp.changed(
        row=np.zeros(3, np.int32), n_rows=1, observations=MDP([[[1]]], [[1]]).observations
    )


class Fixed(Algorithm):
    critic = True

    def target(self, v, t):
        return t.reward

    def chances(self, v, state):
        return stack([4.0, 6.0])

    result = chances


@pytest.mark.parametrize(
    ("env", "model", "error"),
    [(corridor_model(), "auto", 1e-6), (Corridor, "auto", 0.5), (Corridor, "never", 3)],
)
def test_a_stochastic_policy_is_scored(env, model, error):
    size = {"episodes": 100, "n_envs": 16} if model == "never" else {"episodes": 1000, "n_envs": 99}
    run = torchtd.train(Fixed, env, model=model, gamma=1, **size)
    assert run.summary["stochastic_return"] == pytest.approx(-2 * 1.4 / (0.6 * 0.4), abs=error)
    assert run.summary["greedy_return"] == -500 and "stochastic return" in str(run)
    assert run.probabilities[0, 0].tolist() == [0.4, 0.6]


def test_actor_critics_own_policy_is_scored_as_solve_scores_it():
    run = torchtd.train("actor_critic", "torchtd/AccessControl-v0", n_envs=9, steps=500)
    gains = [torchtd.solve(run.mdp, policy=each).gain for each in run.probabilities]
    np.testing.assert_allclose(run.scores["stochastic_reward_per_step"], gains)


@pytest.mark.parametrize("gamma", [0.9, 1])
def test_regret_under_a_time_limit_is_episodic(gamma):
    """From cell c of a corridor that pays 1 at its far end, five steps can earn 2 + c."""
    cell, right = np.indices((4, 2))
    moved = (cell + 2 * right - 1).clip(0, 3)
    settings = {"gamma": gamma, "episodes": 50, "n_envs": 8, "keep": ["returns", "regret"]}
    for start in (0, 2):
        mdp = MDP.from_outcomes(cell, right, 1, moved, cell == 3, start=start, time_limit=5)
        run = torchtd.train("q_learning", mdp, **settings)
        assert torch.equal(run.scores["regret"], (2 + start - run.returns).sum(1).double().cpu())
    best = torchtd.train(
        env=mdp.with_start([0.25] * 4), init=1.0 * right, alpha=0, epsilon=0, **settings
    )
    assert not best.scores["regret"].any()


def test_the_best_learner_is_the_best_by_the_headline():
    run = torchtd.train(env=MDP.random(30, 3), gamma=0.5, n_envs=32, steps=300)
    gains = run.scores["reward_per_step"]
    assert gains[run.scores["optimality_gap"].argmin()] < gains.max()
    assert gains[run.best_learner] == gains.max() == run.summary["best_score"]
    assert f"{gains.max():.5g} for learner {run.best_learner}, exactly" in str(run)


class Noise(torchtd.Simulator):
    """Every policy earns 0 on average."""

    observation_space, action_space, state = Discrete(1), Discrete(2), {"cell": int}

    def reset(self):
        self.cell = 0

    def step(self, action):
        return self.random.normal(), True


def test_the_best_learner_is_measured_again_without_its_luck(tmp_path):
    runs = [torchtd.train(env=Noise, n_envs=64, episodes=200, seed=seed) for seed in range(40)]
    assert np.mean([run.greedy_return.max() for run in runs]) > 0.6
    assert abs(np.mean([run.summary["best_score"] for run in runs])) < 0.1
    intervals = np.array([run.summary["best_score_interval"] for run in runs])
    assert ((intervals[:, 0] < 0) & (intervals[:, 1] > 0)).mean() >= 0.85
    torchtd.sweep(env=Noise, n_envs=64, episodes=200, alpha=[0.5, 0.1], out=tmp_path)
    cell = torchtd.load(tmp_path).select(alpha=0.1)
    assert cell.summary["best_score_interval"] == runs[0].summary["best_score_interval"]
    assert "over 40 fresh episodes" in str(cell)


class Shift(gymnasium.Env):
    """It is cut off by design after ten steps, each of which costs 1 or 2."""

    observation_space, action_space = Discrete(1), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.hour = 0
        return 0, {}

    def step(self, action):
        self.hour += 1
        return 0, -1.0 - action, False, self.hour == 10, {}


SURVIVAL = MDP.from_outcomes(0, [0, 1], 1, 0, [1, 0], [False, True], time_limit=9)


@pytest.mark.parametrize(
    ("algo", "env", "settings", "matters"),
    [
        ("differential_sarsa", "CliffWalking-v1", {"steps": 20_000}, True),
        ("q_learning", "CliffWalking-v1", {}, True),
        ("q_learning", "Taxi-v4", {}, True),
        ("q_learning", "MountainCar-v0", {}, True),
        (
            "q_learning",
            "CartPole-v1",
            {"env_kwargs": {"max_episode_steps": 7}, "steps": 9999},
            False,
        ),
        ("q_learning", SURVIVAL, {}, False),
        ("q_learning", SURVIVAL, {"model": "never"}, False),
        ("q_learning", Shift, {}, False),
        ("q_learning", Shift, {"model": "never"}, False),
        ("differential_q", "torchtd/AccessControl-v0", {}, False),
    ],
)
def test_never_finishing_is_mentioned_where_it_matters(algo, env, settings, matters):
    run = torchtd.train(algo, env, **{"n_envs": 8, "steps": 400} | settings)
    assert run.summary["never_finishes"] > 0 and ("never finish " in str(run)) == matters


def test_a_trap_is_no_restart():
    """Careful pays 1 a step. Flat out pays 5 once, and then nothing for ever."""
    machine = MDP.from_outcomes([0, 0, 1], [0, 1, 0], 1, [0, 1, 1], [1, 5, 0], start=0)
    run = torchtd.train("differential_q", machine, n_envs=4, steps=3000)
    assert run.summary["optimal_reward_per_step"] == 1 and run.summary["total_episodes"] == 0
    discounted = torchtd.train("q_learning", machine, n_envs=16, steps=300, init=20)
    assert discounted.headline == "reward_per_step" and discounted.policy(0) == 0
    with pytest.raises(torchtd.UsageError, match="can only stay"):
        torchtd.Learner("differential_q", torchtd.make_vec(machine, 2))


def test_a_large_bonus_is_no_divergence():
    def hopeful(q, t):
        return t.reward + 1e6 + t.discount * row_max(q, t.next_state)

    assert not torchtd.train(hopeful, "CliffWalking-v1", n_envs=4, steps=99).summary[
        "diverged_learners"
    ]


@pytest.mark.parametrize("env", [Shift, "CliffWalking-v1"])
def test_a_value_for_each_learner_sets_their_number(env):
    assert torchtd.train(env=env, alpha=np.linspace(0.1, 0.5, 32), steps=1).n_envs == 32
    shape = torchtd.solve(env).q.shape
    assert torchtd.train(env=env, init=np.zeros((5, *shape)), steps=1).n_envs == 5


def test_quitting_is_not_best_where_going_on_earns_without_bound():
    stay, quit = [(1, 0, 1, False)], [(1, 0, 5, True)]
    mdp = torchtd.MDP.from_table({0: [stay, quit]}, start=0)
    run = torchtd.train("q_learning", mdp, init=[[[0, 1]], [[1, 0]]] * np.ones(1), alpha=0, steps=5)
    assert run.best_learner == 1 and run.policy(0) == 0
    assert "without bound" in str(run) and "worst" not in str(run)
