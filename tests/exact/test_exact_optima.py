import itertools
import math

import numpy as np
import pytest
from test_exact_solve import close, dense, listed, random_mdp

import torchtd
from torchtd import MDP, exact, solve
from torchtd.cli import main
from torchtd.envs.finite.restarts import restarting
from torchtd.envs.resolve import resolve
from torchtd.exact import horizon, returns


def mixed_mdp(rng, n, k, ending, limit=None):
    """Two actions, with periodic loops, several closed classes, and loops that pay nothing."""
    state, action, _ = np.indices((n, 2, k)).reshape(3, -1)
    to = np.where(rng.random(len(state)) < 0.5, state, rng.integers(n, size=len(state)))
    reward = rng.integers(-2, 3, len(state)) * (rng.random(len(state)) < 0.5) + 0.0
    reward += (reward != 0) * rng.random(len(state))
    outcomes = np.full(len(state), 1 / k), to, reward, rng.random(len(state)) < ending
    start = np.bincount(rng.integers(n, size=2), minlength=n) / 2
    return MDP.from_outcomes(state, action, *outcomes, start=start, time_limit=limit)


def long_run(mdp, policy):
    """A policy's chain, its rewards, and where it spends its time in the long run."""
    moves, rewards = (each[range(mdp.n_states), policy] for each in dense(mdp))
    lazy = (np.eye(mdp.n_states) + moves) / 2
    return moves, rewards, mdp.start @ np.linalg.matrix_power(lazy, 2**14)


@pytest.mark.parametrize(("k", "alone"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("ending", [0, 0.15])
def test_policy_scores_match_dense_algebra(k, alone, ending, monkeypatch):
    monkeypatch.setattr(returns, "MOST_SHARED_STATES", 0 if alone else 1000)
    rng, seen = np.random.default_rng(k), set()
    for n in [2, 3, 5, 12, 30] * 3:
        mdp = mixed_mdp(rng, n, k, ending, limit=[None, 9][n % 2])
        policies, gammas = rng.integers(2, size=(9, n)), [0, 0.5, 0.999] + [0.9, 1] * 3
        scores = exact.score_policies(mdp, policies, gammas)
        for policy, gamma, *own in zip(policies, gammas, *scores, strict=True):
            moves, rewards, stays = long_run(mdp, policy)
            powers = np.linalg.matrix_power
            if gamma < 1:
                value = mdp.start @ np.linalg.solve(np.eye(n) - gamma * moves, rewards)
            elif stays @ np.abs(rewards) > 1e-9:
                value = math.copysign(math.inf, stays @ rewards)
            else:
                step = np.block([[moves, rewards[:, None]], [np.zeros(n), 1]])
                value = mdp.start @ powers(step, 2**14)[:n, n]
            within = sum(mdp.start @ powers(moves, t) @ rewards for t in range(9))
            assert own[1] == (stays.sum() < 1e-9)
            close(own[2], value, 1e-8)
            endless = exact.never_ends(mdp.staying_in_traps())
            close(own[3], stays @ rewards if endless else math.nan, 1e-8)
            if mdp.time_limit:
                close(own[0], within)
            seen.add(math.isinf(own[2]))
    assert seen == {False, True}


def test_progress_counts_every_policy():
    done = []
    exact.score_policies(random_mdp(0, 20), np.zeros((21, 20), int), 0.9, done.append)
    assert sum(done) == 21


@pytest.mark.parametrize("k", [1, 2])
def test_the_optimal_gain_is_the_best_of_every_policy(k):
    rng = np.random.default_rng(0)
    for _ in range(25):
        if exact.never_ends(mdp := mixed_mdp(rng, 4, k, 0)):
            runs = (long_run(mdp, each) for each in itertools.product(range(2), repeat=4))
            close(exact.optimal_gain(mdp), max(stays @ rewards for _, rewards, stays in runs), 1e-9)


def test_the_gain_of_access_control():
    best = solve("torchtd/AccessControl-v0")
    assert round(best.gain, 4) == 2.7476 and "2.7476" in str(best)
    assert solve("torchtd/AccessControl-v0", policy="uniform").gain < 2
    assert math.isnan(solve("FrozenLake-v1").gain)


def test_a_task_that_ends_has_a_gain_if_it_restarts():
    """From two starts, the goal is one step away or three."""
    corridor = restarting(MDP.from_map("SG..S", step_reward=0, goal_reward=1))
    close(exact.optimal_gain(corridor), 1 / 2)
    scores = exact.score_policies(corridor, [[1, 0, 3, 3, 3], [1, 0, 0, 0, 0]], 0.9)
    close(scores.reward_per_step, [1 / 2, 0])


def test_a_periodic_chain_has_its_return():
    close(solve("torchtd/RandomWalk-v0", policy="uniform").expected_return, 0.5)


def test_the_gain_waits_for_a_rare_way_to_a_better_loop():
    mdp = listed((0, 0, 1, 0, 1, False), (0, 1, 1 - 1e-8, 0, 0, False), (0, 1, 1e-8, 1, 0, False),
                 (1, 0, 1, 1, 2, False))  # fmt: skip
    close(exact.optimal_gain(mdp), 2)


@pytest.mark.parametrize(
    ("env", "best"), [("FrozenLake-v1", 0.7441902878), ("FrozenLake8x8-v1", 0.9132201502)]
)
def test_the_best_chance_of_winning_in_time(env, best):
    mdp = resolve(env, None).mdp
    close([solve(env).optimal_return, solve(env, 1, horizon=mdp.time_limit).start_value], best)
    close(exact.optimal_return(mdp.with_limit(10**15)), solve(env, 1).start_value, 1e-9)


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize("gamma", [0.9, 1])
def test_horizons_match_plain_backward_induction(k, gamma):
    rng = np.random.default_rng(0)
    for n, ending in itertools.product([3, 12], [0, 0, 0.1]):
        mdp = mixed_mdp(rng, n, k, ending)
        (moves, rewards), v, own = dense(mdp), np.zeros(n), np.zeros(n)
        for steps in range(1, 2001):
            q = rewards + gamma * moves @ v
            v, own = q.max(1), (rewards + gamma * moves @ own).mean(1)
            if steps in (1, 7, 2000):
                best = solve(mdp, gamma, horizon=steps)
                close(best.q, q, 1e-9)
                close(best.v, v, 1e-9)
                close(solve(mdp, gamma, horizon=steps, policy="uniform").v, own, 1e-9)


def test_a_huge_horizon_is_cheap_and_sees_a_slow_gain_overtake():
    """A million at once, or a loop of three steps that pays a thousandth."""
    loop = [(state, 0, 1, (state + 1) % 3, 0.001 * (state == 2), False) for state in range(3)]
    mdp = listed(*loop, (0, 1, 1, 0, 1e6, True))
    close(solve(mdp, 1, horizon=3 * 10**12 + 1).start_value, 1e9 + 1e6, 1e-6)


def test_a_huge_horizon_is_cheap_where_values_settle_slowly():
    mdp = listed((0, 0, 1 - 2**-30, 0, 1, False), (0, 0, 2**-30, 0, 1, True), (0, 1, 1, 0, 0, True))
    close(solve(mdp, 1, horizon=2**31).start_value, 2**30 * (1 - math.exp(-2)), 1e-6)


def test_with_a_horizon_the_policy_watches_the_clock():
    mdp = listed((0, 0, 1, 0, 1, False), (0, 1, 1, 0, 5, True))
    best = solve(mdp, 0.9, horizon=3)
    assert best.policies.tolist() == [[0], [0], [1]] and best.policy.tolist() == [0]
    close([best.start_value, best.expected_return, best.optimal_return], [5.95, 7, 7])
    with pytest.raises(torchtd.UsageError, match="horizon must be"):
        solve(mdp, horizon=0)


def gaps(mdp, gamma, policies):
    gamma = np.broadcast_to(gamma, len(policies))
    return exact.Truth(mdp, gamma).gap(exact.score_policies(mdp, policies, gamma)).tolist()


def test_the_gap_is_discounted():
    maze = MDP.from_map("S.G\n...", step_reward=0, goal_reward=1)
    detour, straight, idle = [2, 1, 0, 1, 1, 0], [1] * 6, [0] * 6
    assert gaps(maze, [0.5, 1, 0.5, 1], [detour, detour, straight, idle]) == [0.375, 0, 0, 1]
    assert gaps(MDP.from_map("S.G\n...", time_limit=9), 1, [detour, idle]) == [2, math.inf]


@pytest.mark.parametrize(("rewards", "total"), [([-10, -1], -math.inf), ([1, 10], math.inf)])
def test_the_gap_where_the_optimum_is_no_number(rewards, total):
    mdp = MDP([[[1], [1]]], [rewards], start=0)
    assert exact.optimal_return(mdp) == total and gaps(mdp, 1, [[0], [1]]) == [9, 0]
    assert exact.optimal_return(mdp.with_limit(10)) == 10 * rewards[1]
    assert gaps(mdp.with_limit(10), 1, [[0], [1]]) == [90, 0]


@pytest.mark.parametrize("env", ["FrozenLake8x8-v1", "CliffWalkingSlippery-v1", "Blackjack-v1"])
def test_each_discounts_own_optimum_has_no_gap(env):
    mdp, gammas = resolve(env, None).mdp, np.linspace(0, 1, 21)
    best = [solve(mdp, gamma) for gamma in gammas]
    assert gaps(mdp, gammas, np.array([each.policy for each in best])) == [0] * 21
    close(exact.Truth(mdp, gammas).start_value, [each.start_value for each in best])


def test_hidden_state_gives_an_upper_bound():
    """A coin that the agent cannot see says which action pays."""
    seen = listed(*((s, a, 1, s, s == a, True) for s in (0, 1) for a in (0, 1)), start=[0.5, 0.5])
    hidden = seen.changed(row=np.zeros(2, np.int32))
    best = solve(hidden)
    assert best.start_value == 1 and best.upper_bound and "upper bound" in str(best) + repr(best)
    assert not solve(seen).upper_bound and not solve(hidden, policy="uniform").upper_bound
    assert gaps(hidden, 0.9, [[0, 0]]) == [0.5]
    truth, blackjack = exact.Truth(hidden, 0.9), exact.Truth(resolve("Blackjack-v1", None).mdp, 1)
    assert not truth.markov and np.isnan(truth.q).all()
    assert np.isfinite(blackjack.q).any()  # a natural is hidden, but changes no choice


def test_a_solution_shows_itself_and_exports_its_policy(capsys):
    corridor = solve(MDP.from_map("S..G"), 1)
    assert corridor.policy_table().values.tolist() == [[0, 1], [1, 1], [2, 1]]
    assert "<th>optimal start value</th><td>-3.0000000000" in corridor._repr_html_()
    main(["solve", "--env", "FrozenLake-v1", "--gamma", "1", "--horizon", "100"])
    assert "0.7441902878" in capsys.readouterr().out


def test_a_huge_horizon_is_printed_or_refused_at_once():
    best = solve("FrozenLake-v1", 0.9, horizon=10**12)
    unlimited = solve("FrozenLake-v1", 0.9, env_kwargs={"max_episode_steps": -1})
    close(
        [best.start_value, best.expected_return], [unlimited.start_value, unlimited.expected_return]
    )
    for ask in (lambda: best.policies, best.policy_table):
        with pytest.raises(torchtd.UsageError, match="horizon is 1,000,000,000,000"):
            ask()
    with pytest.raises(torchtd.UsageError, match="too long"):
        str(solve("FrozenLake-v1", 1 - 1e-12, horizon=10**12))


def test_a_horizon_that_never_settles_is_refused(monkeypatch):
    monkeypatch.setattr(horizon, "TRIAL_WORK", 1e6)
    state = np.arange(5003)
    ring = MDP.from_outcomes(state, 0, 1, (state + 1) % 5003, state == 0)
    with pytest.raises(torchtd.UsageError, match="too long"):
        solve(ring, 1, horizon=10**15)
