import gc
import itertools
import math
import weakref

import gymnasium
import numpy as np
import pytest
import torch

from torchtd.envs.finite.mdp import MDP
from torchtd.errors import UsageError
from torchtd.exact import greedy_returns, iteration, linear, model, optimal, solve, solve_mdp


def close(actual, expected, tolerance=1e-10):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def listed(*outcomes, start=0, **keywords):
    """An MDP from (state, action, probability, next state, reward, terminated) rows."""
    return MDP.from_outcomes(*zip(*outcomes, strict=True), start=start, **keywords)


def random_mdp(seed, n, n_actions=3, k=3, ending=0.05):
    rng = np.random.default_rng(seed)
    state, action, _ = np.indices((n, n_actions, k)).reshape(3, -1)
    chance = rng.dirichlet(np.ones(k), n * n_actions).ravel()
    size = len(state)
    outcomes = rng.integers(n, size=size), rng.normal(size=size), rng.random(size) < ending
    return MDP.from_outcomes(state, action, chance, *outcomes, start=np.full(n, 1 / n))


def dense(mdp):
    """P [S, A, S] without the terminating moves, and R [S, A]."""
    pair = np.repeat(np.arange(mdp.legal.size), np.diff(mdp.first))
    moves = np.zeros((mdp.legal.size, mdp.n_states))
    np.add.at(moves, (pair, mdp.next_state), mdp.probability * ~mdp.terminated)
    rewards = np.bincount(pair, mdp.probability * mdp.reward, mdp.legal.size)
    return moves.reshape(*mdp.legal.shape, -1), rewards.reshape(mdp.legal.shape)


def dense_values(mdp, gamma, probabilities):
    moves, rewards = dense(mdp)
    chain = np.einsum("sa,sat->st", probabilities, moves)
    v = np.linalg.solve(np.eye(mdp.n_states) - gamma * chain, (probabilities * rewards).sum(1))
    return v, rewards + gamma * moves @ v


@pytest.mark.parametrize(
    ("env", "start_value", "expected_return"),
    [
        ("Taxi-v4", 6.3274643149, 7.93),
        ("FrozenLake-v1", 0.5420259320, 0.7401648978),
        ("FrozenLake8x8-v1", 0.4146403618, 0.8629553800),
        ("CliffWalking-v1", -12.2478977001, -13),
    ],
)
def test_reference_values(env, start_value, expected_return):
    solution = solve(env, 0.99)
    close([solution.start_value, solution.expected_return], [start_value, expected_return])
    assert solution.q.dtype == solution.v.dtype == torch.float64
    close(solution.q.max(1).values, solution.v)


def test_blackjack():
    best = solve("Blackjack-v1", 1)
    close([best.start_value, best.expected_return], -0.043113105413)
    close(solve("Blackjack-v1", 1, policy=best).start_value, -0.043113105413)
    hit = np.arange(len(best.v)) // 22 < 20
    close(solve("Blackjack-v1", 1, policy=hit.astype(int)).start_value, -0.3501, 5e-5)


def test_terminal_rows_read_zero_and_are_not_scored():
    taxi, cliff = solve("Taxi-v4"), solve("CliffWalking-v1")
    assert taxi.scored.sum() == 400 and not taxi.q[[0, 85, 410, 475]].any()
    assert cliff.scored.tolist() == [True] * 37 + [False] * 11 and not cliff.q[47].any()
    assert solve("CliffWalking-v1", policy=cliff).scored.sum() == 13


@pytest.mark.parametrize("gamma", [0, 0.9, 0.9999, 1])
@pytest.mark.parametrize("n", [7, 60, 1100])
def test_random_mdps_match_dense_linear_algebra(n, gamma):
    mdp = random_mdp(n, n, ending=0.0 if gamma < 1 else 0.3)
    if gamma == 1:
        mdp = mdp.changed(reward=np.where(mdp.terminated, mdp.reward, -np.abs(mdp.reward) - 5))
    best = solve_mdp(mdp, gamma)
    v, q = dense_values(mdp, gamma, np.eye(3)[best.policy])
    close(best.v, v)
    close(best.q, q)
    close(q.max(1), v)  # Bellman's equation: nothing improves on the policy

    probabilities = np.random.default_rng(0).dirichlet(np.ones(3), n)
    evaluated = solve_mdp(mdp, gamma, probabilities)
    v, q = dense_values(mdp, gamma, probabilities)
    close(evaluated.v, v)
    close(evaluated.q, q)


@pytest.mark.parametrize("sign", [-1, 1])
def test_undiscounted_values_are_the_best_of_every_policy(sign):
    """Tiny MDPs full of free loops and traps, against each policy's sum over 2⁴⁰ steps."""
    rng, n = np.random.default_rng(1), 4
    state, action, _ = np.indices((n, 2, 2)).reshape(3, -1)
    policies = np.array(list(itertools.product(range(2), repeat=n)))
    for _ in range(150):
        successor = rng.integers(n, size=(8, 2))
        successor[:, 1] = np.where(rng.random(8) < 0.5, *successor.T)
        ends = rng.random(16) < 0.12
        reward = sign * (rng.random(16) < 0.3) + ends * sign * rng.integers(3, size=16)
        mdp = MDP.from_outcomes(
            state, action, np.full(16, 0.5), successor.ravel(), reward, ends, start=[1 / n] * n
        )
        moves, rewards = dense(mdp)
        step = np.zeros((len(policies), n + 1, n + 1))
        step[:, :n, :n], step[:, :n, n] = moves[range(n), policies], rewards[range(n), policies]
        step[:, n, n] = 1
        powers = np.linalg.matrix_power(step, 2**40)
        sums, finishing = powers[:, :n, n], powers[:, :n, :n].sum(2) < 1e-9
        sums[np.abs(sums) > 1e6] *= np.inf
        if sums.max() == np.inf:
            if mdp.real_ends().any():
                with pytest.raises(UsageError, match="unbounded"):
                    solve_mdp(mdp, 1)
            else:
                close(solve_mdp(mdp, 1).v, sums.max(0))
            continue
        best = solve_mdp(mdp, 1)
        own = (policies == best.policy.numpy()).all(1).argmax()
        close(best.v, sums.max(0))
        close(sums[own], sums.max(0))
        optimal = np.isclose(sums, sums.max(0))
        assert (finishing[own] == (finishing & optimal).any(0)).all()


@pytest.mark.parametrize("gamma", [0, 0.99, 1])
def test_ties_are_broken_towards_finishing(gamma):
    mdp = listed((0, 0, 1, 0, 0, False), (0, 1, 1, 1, 0, True))
    assert solve_mdp(mdp, gamma).policy[0] == 1


@pytest.mark.parametrize(("env", "value"), [("FrozenLake-v1", 14 / 17), ("FrozenLake8x8-v1", 1)])
def test_undiscounted_frozen_lake(env, value):
    best = solve(env, 1, env_kwargs={"max_episode_steps": -1})
    close([best.start_value, best.expected_return], value)


def test_uniform_policy_on_the_cliff():
    table = gymnasium.make("CliffWalking-v1").unwrapped.P
    steps = {
        s: {a: [(p, t, 1, end) for p, t, _, end in table[s][a]] for a in row}
        for s, row in table.items()
    }
    assert round(solve(MDP.from_table(steps, start=36), 1, policy="uniform").start_value) == 6453


@pytest.mark.parametrize("n", [40, 1100])
def test_a_chain_that_lasts_for_ages_keeps_its_digits(n):
    """Falling back to state 0 is likely, so the prize comes after about 10¹⁹ steps."""
    onward = 10 ** (-19 / n)
    rows = [(s, 0, onward, min(s + 1, n - 1), s == n - 1, s == n - 1) for s in range(n)]
    mdp = listed(*rows, *((s, 0, 1 - onward, 0, 0, False) for s in range(n)))
    close(solve_mdp(mdp, 1).v, np.ones(n))


def test_a_long_random_walk():
    n, state = 30_000, np.arange(30_000).repeat(2)
    to = state + np.tile([-1, 1], n)
    columns = state * 0, state * 0 + 0.5, to.clip(0, n - 1), to * 0 - 1, (to < 0) | (to == n)
    solution = solve_mdp(MDP.from_outcomes(state, *columns, start=n // 2), 1)
    close(solution.v, -np.arange(1, n + 1) * np.arange(n, 0, -1))


@pytest.mark.parametrize("gamma", [0.99, 1])
def test_a_slippery_grid_beyond_the_dense_solver(gamma):
    mdp = MDP.from_map("\n".join(["S" + "." * 34, *["." * 35] * 33, "." * 34 + "G"]), slip=0.4)
    best = solve_mdp(mdp, gamma)
    moves, rewards = dense(mdp)
    close((rewards + gamma * moves @ best.v.numpy()).max(1)[:-1], best.v[:-1], 1e-12)
    close(solve(mdp, gamma, policy=best).v, best.v)


def test_a_faint_prize_beats_a_near_hole():
    mdp = MDP.from_map("HS" + "." * 1200 + "G", step_reward=0, hole_reward=0, goal_reward=1)
    best = solve_mdp(mdp, 0.9)
    assert best.expected_return == 1 and best.start_value == pytest.approx(0.9**1200, 1e-12, 0)


@pytest.mark.parametrize(("gamma", "goal_reward"), [(0.99, -1), (1, -1), (1, 50), (0.9999, 0)])
@pytest.mark.parametrize("slip", [0, 0.2, 0.7])
def test_a_deep_map_agrees_with_plain_elimination(gamma, goal_reward, slip, monkeypatch):
    cells = np.random.default_rng(0).choice(list(".#HC"), (12, 100), p=[0.94, 0.04, 0.01, 0.01])
    cells[0, 0], cells[-1, -1] = "S", "G"
    mdp = MDP.from_map("\n".join(map("".join, cells)), slip=slip, goal_reward=goal_reward)
    best = solve_mdp(mdp, gamma)
    for module in (iteration, linear, optimal):
        monkeypatch.setattr(module, "SMALL", 2000)
    close(best.v, solve_mdp(mdp.fresh(), gamma).v)
    close(best.v, solve(mdp, gamma, policy=best).v)


def test_a_worthless_state_in_a_large_model_is_worth_exactly_nothing():
    mdp = random_mdp(0, 1100)
    own = np.arange(len(mdp.reward)) < mdp.first[3]  # state 0 stays, for nothing
    stays = {name: getattr(mdp, name) * ~own for name in ("reward", "next_state", "terminated")}
    assert solve_mdp(mdp.changed(**stays), 0.9).v[0] == 0


def test_a_large_models_chain_is_patched_as_it_would_be_made(monkeypatch):
    expected = solve_mdp(random_mdp(0, 1100, 8, ending=0.2), 0.9)
    monkeypatch.setattr(model, "CACHED_MOVES", 0)
    assert solve_mdp(random_mdp(0, 1100, 8, ending=0.2), 0.9).q.equal(expected.q)


def test_states_that_cannot_finish():
    mdp = listed(
        *[(0, 0, 0.5, 1, 9, False), (0, 0, 0.5, 0, 9, True), (0, 1, 1, 0, -3, True)],
        *[(1, 0, 1, 2, 1, False), (2, 0, 1, 1, -2, False)],
    )
    best = solve_mdp(mdp, 1)
    assert best.q.tolist() == [[-math.inf, -3], [-math.inf] * 2, [-math.inf] * 2]
    assert best.policy.tolist() == [1, 0, 0] and best.expected_return == -3
    rash = solve(mdp, 1, policy=[0, 0, 0])
    assert rash.start_value == -math.inf and math.isnan(rash.expected_return)


def test_a_free_loop_can_beat_finishing():
    mdp = listed((0, 0, 1, 0, -1, True), (0, 1, 0.1, 0, 3, False), (0, 1, 0.9, 0, -1 / 3, False))
    best = solve_mdp(mdp, 1)
    assert best.v.tolist() == [0] and best.policy.tolist() == [1]
    assert not greedy_returns(mdp, best.policy[None])[1]


def test_loops_with_no_value_are_refused():
    there, out = (0, 0, 1, 1, 2, False), (1, 1, 1, 1, 5, True)
    with pytest.raises(UsageError, match="state 0 is unbounded"):
        solve_mdp(listed(there, (1, 0, 1, 0, -1.999, False), out), 1)
    with pytest.raises(UsageError, match="state 0 is undefined"):
        ending = (2, 0, 1, 2, 1, True)
        solve_mdp(listed(there, (1, 0, 1, 0, -2, False), ending, start=[0.5, 0, 0.5]), 1)
    assert solve_mdp(listed(there, (1, 0, 1, 0, -2, False), out), 1).v.tolist() == [7, 5]


def test_what_follows_termination_does_not_count():
    mdp = listed((0, 0, 1, 1, 4, True), (1, 0, 1, 1, 1, False))
    assert solve_mdp(mdp, 1).v.tolist() == [4, 0]


def test_illegal_actions_under_a_mask():
    masked = solve("Taxi-v4", action_mask=True)
    close(masked.start_value, 6.3274643149)
    assert (masked.q.isinf() == ~masked.legal)[masked.scored].all() and not masked.legal.all()


def test_remembered_solutions_are_private_and_do_not_keep_the_mdp_alive():
    mdp = random_mdp(0, 5)
    solve_mdp(mdp, 0.5).q.zero_()
    solution = solve_mdp(mdp, 0.5)
    assert solution.q.all()
    alive = weakref.ref(mdp)
    del mdp
    gc.collect()
    assert alive() is None and isinstance(solution.expected_return, float)


@pytest.mark.parametrize("gamma", [-0.1, 1.01, math.nan, "0.9", True])
def test_bad_gamma(gamma):
    with pytest.raises(UsageError, match="gamma must be"):
        solve("Taxi-v4", gamma)


def test_an_env_with_no_trusted_model():
    with pytest.raises(UsageError, match=r"cannot be solved exactly"):
        solve("MountainCar-v0")


def test_a_fickle_passenger_is_hidden_state():
    best = solve("Taxi-v4", env_kwargs={"fickle_passenger": True})
    assert best.upper_bound and round(best.start_value, 10) == 6.8181375289
