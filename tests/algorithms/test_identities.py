"""Algorithms that must agree with each other, and values that are known in closed form."""

import numpy as np
import pytest
import torch
from scalar_learners import CONTROL, EPISODE
from scalar_world import random_model

import torchtd

MDP = random_model(11).mdp()
V = np.random.default_rng(0).normal(size=5)
Q = np.random.default_rng(1).normal(size=(5, 3))


def table(algo, mdp=MDP, **given):
    settings = {"alpha": 0.2, "gamma": 0.9, "episodes": 30, "n_envs": 16, "init": V}
    if algo in CONTROL:
        settings |= {"epsilon": 0.3, "init": Q}
    return torchtd.train(algo, mdp, **settings | given, dtype="float64", device="cpu").q


def assert_close(a, b, tolerance=1e-12):
    torch.testing.assert_close(a, b, rtol=0, atol=tolerance)


def one_way(length, time_limit=None):
    """States that come once an episode, each with two random rewards. The last step terminates."""
    rng = np.random.default_rng(2)
    state = np.arange(length).repeat(2)
    outcomes = state, 0, 0.5, (state + 1) % length, rng.normal(size=2 * length), state == length - 1
    return torchtd.MDP.from_outcomes(*outcomes, start=0, time_limit=time_limit)


@pytest.mark.parametrize(
    ("algo", "settings", "one_step"),
    [
        ("n_step_td", {"n_step": 1}, "td0"),
        ("td_lambda", {"lam": 0}, "td0"),
        ("td_lambda", {"lam": 0, "trace": "replacing"}, "td0"),
        ("true_online_td_lambda", {"lam": 0}, "td0"),
        ("n_step_sarsa", {"n_step": 1}, "sarsa"),
        ("sarsa_lambda", {"lam": 0}, "sarsa"),
    ],
)
def test_no_reach_gives_the_one_step_method(algo, settings, one_step):
    assert_close(table(algo, **settings), table(one_step))


def test_no_reach_gives_q_learning():
    """These two draw A′ before the update, so Q-learning is made to as well."""

    def drawing_ahead(q, t):
        return t.reward + t.discount * torchtd.rules.row_max(q, t.next_state) + 0 * t.next_action

    expected = table(drawing_ahead, epsilon=0.3, init=Q)
    assert_close(table("tree_backup", n_step=1), expected)
    assert_close(table("q_lambda", lam=0), expected)


@pytest.mark.parametrize("time_limit", [None, 3])
def test_a_lambda_return_of_zero_is_td0_where_no_state_comes_twice(time_limit):
    mdp = one_way(5, time_limit)
    assert_close(table("lambda_return", mdp, lam=0), table("td0", mdp))


def test_expected_sarsa_without_exploration_is_q_learning():
    assert_close(table("expected_sarsa", epsilon=0), table("q_learning", epsilon=0))
    assert_close(table("double_expected_sarsa", epsilon=0), table("double_q", epsilon=0))


@pytest.mark.parametrize("algo", ["lambda_return", "true_online_td_lambda", "n_step_td"])
def test_full_reach_gives_monte_carlo(algo):
    # At a truncation, only Monte Carlo and the λ-return read the bootstrap before any update.
    mdp = MDP if algo == "lambda_return" else MDP.with_limit(10_000)
    reach = {"n_step": 10**6} if algo == "n_step_td" else {"lam": 1}
    assert_close(table(algo, mdp, **reach), table("mc", mdp, alpha=0.2))


@pytest.mark.parametrize("time_limit", [None, 3])
def test_full_reach_gives_monte_carlo_where_no_state_comes_twice(time_limit):
    mdp, control = one_way(5, time_limit), {"init": V[:, None]}
    expected = table("mc", mdp)
    assert_close(table("td_lambda", mdp, lam=1), expected)
    assert_close(table("n_step_td", mdp, n_step=6), expected)
    assert_close(table("mc_first_visit", mdp), expected)
    assert_close(table("mc_control", mdp, **control), expected)
    for algo in ("sarsa_lambda", "q_lambda"):
        assert_close(table(algo, mdp, lam=1, **control), expected)
    for algo in ("n_step_sarsa", "tree_backup"):
        assert_close(table(algo, mdp, n_step=6, **control), expected)


@pytest.mark.parametrize("lam", [0.0, 0.6, 1.0])
@pytest.mark.parametrize("algo", ["td_lambda", "true_online_td_lambda"])
def test_backward_sums_equal_forward_sums_while_the_table_stands_still(algo, lam):
    def summed(algo):
        return (table(algo, lam=lam, alpha=1e-8, episodes=5)[..., 0] - torch.tensor(V)) / 1e-8

    forward = summed("lambda_return")
    assert forward.abs().mean() > 1
    assert_close(summed(algo), forward, 1e-4)


def test_a_tiny_step_size_does_not_shorten_dutch_traces():
    settings = {"alpha": 1e-30, "lam": 0.9, "init": 0, "episodes": 1}
    dutch, forward = table("true_online_td_lambda", **settings), table("lambda_return", **settings)
    assert_close(dutch / 1e-30, forward / 1e-30)


@pytest.mark.parametrize("algo", ["mc", "mc_first_visit"])
def test_monte_carlo_by_default_is_the_plain_mean_after_a_million_visits(algo):
    coin = torchtd.MDP.from_table([[[(0.5, 0, 99, True), (0.5, 0, 102, True)]]])
    run = torchtd.train(algo, coin, episodes=10**6, n_envs=2, init=-50, device="cpu")
    assert_close(run.v[:, 0], run.returns.double().mean(1), 1e-9)


@pytest.mark.parametrize("algo", EPISODE)
def test_an_endless_task_under_a_time_limit_is_worth_its_endless_sum(algo):
    endless = torchtd.MDP(np.full((2, 2, 2), 0.5), np.ones((2, 2)), time_limit=5)
    exploring = {"epsilon": 0.5} if algo in CONTROL else {}
    run = torchtd.train(algo, endless, gamma=0.9, alpha=0.2, steps=20_000, n_envs=4, **exploring)
    assert_close(run.q, torch.full_like(run.q, 1 / (1 - 0.9)), 1e-3)
    assert run.summary["truncated_share"] == 1
