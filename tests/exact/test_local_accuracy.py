"""No state's accuracy depends on the size of an unrelated state's value."""

import numpy as np
import pytest
from test_exact_solve import close, listed

import torchtd
from torchtd import MDP, exact, solve


def with_pit(n, size, kind, ending=0.05, near=False):
    """A model with few rewards, and a state n whose every step pays `size`.

    Nothing leads there, or only a fourth action does, or that state leads to the others.
    """
    rng = np.random.default_rng(0)
    state, action, _ = np.indices((n, 3, 3)).reshape(3, -1)
    jump = rng.integers(-3, 4, 9 * n) if near else rng.integers(n, size=9 * n)
    reward = (rng.random(3 * n) < 0.005).repeat(3)
    ends = (ending > 0) & (np.arange(9 * n) % 3 == 0) & (reward | (rng.random(9 * n) < ending))
    rows = [*zip(state, action, [1 / 3] * 9 * n, (state + jump) % n, reward, ends, strict=True)]
    rows += [
        (n, 0, 0.5, n, size, False),
        (n, 0, 0.5, 0 if kind == "upstream" else n, size, ending > 0),
    ]
    rows += [(s, 3, 1, n, 0, False) for s in range(n) if kind == "avoidable"]
    return listed(*rows, start=np.append(np.full(n, 1 / n), 0), n_actions=4)


PITS = [(-1e10, "unreachable"), (1e15, "upstream"), (-1e12, "avoidable")]


@pytest.mark.parametrize(("size", "kind"), PITS)
@pytest.mark.parametrize(("n", "near"), [(300, False), (2000, False), (2000, True)])
def test_values_and_policy(size, kind, n, near):
    clean, spoilt = with_pit(n, -1, "unreachable", near=near), with_pit(n, size, kind, near=near)
    for gamma, horizon in [(0.99, None), (1, None), (0.99, 10**5)]:
        right, found = solve(clean, gamma, horizon=horizon), solve(spoilt, gamma, horizon=horizon)
        np.testing.assert_allclose(found.v[:n], right.v[:n], rtol=1e-8)
        close(solve(clean, gamma, policy=found.policy).start_value, right.start_value, 1e-8)
    if kind != "avoidable":
        right, found = (solve(mdp, policy="uniform").v[:n] for mdp in (clean, spoilt))
        np.testing.assert_allclose(found, right, rtol=1e-8)


@pytest.mark.parametrize(("size", "kind"), PITS)
def test_the_gain(size, kind):
    right = solve(with_pit(2000, -1, "unreachable", ending=0), 1).gain
    found = solve(with_pit(2000, size, kind, ending=0), 1)
    np.testing.assert_allclose([found.gain, found.expected_gain], right, rtol=1e-8)


@pytest.mark.parametrize(("algo", "ending"), [("q_learning", 0.05), ("differential_q", 0)])
def test_an_untrained_policy_is_not_at_the_optimum(algo, ending):
    mdp = with_pit(300, -1e14, "avoidable", ending)
    run = torchtd.train(algo, mdp, n_envs=2, steps=1, alpha=0)
    assert run.summary["at_optimum"] == 0 and run.summary["optimality_gap"] > 0


def test_tiny_values_keep_their_digits():
    """Each step toward the one reward succeeds half of the time."""
    state, action, coin = np.indices((1500, 2, 2))
    target = np.maximum(state - action * coin, 0)
    mdp = MDP.from_outcomes(state, action, 0.5, target, state == 0, state == 0)
    best = solve(mdp, 0.9)
    np.testing.assert_allclose(best.v, (0.45 / 0.55) ** np.arange(1500), rtol=1e-9)
    assert best.policy[1:].all()


def test_a_rare_way_to_a_huge_penalty_is_counted():
    """One episode in 10¹² walks down a corridor of 200 steps, to a penalty of 10¹²."""
    corridor = [(s, 0, 1, s + 1, 0, False) for s in range(1, 200)]
    start = [(0, 0, 1e-12, 1, 0, False), (0, 0, 1 - 1e-12, 0, 0, True)]
    mdp = listed(*start, *corridor, (200, 0, 1, 0, -1e12, True), time_limit=5000)
    close([solve(mdp).expected_return, exact.greedy_returns(mdp, [[0] * 201])[0][0]], -1)
