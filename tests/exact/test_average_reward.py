"""Tasks that never end, against brute force, linear programming and closed forms."""

import itertools
import math

import numpy as np
import pytest
from scipy.optimize import linprog
from test_exact_solve import close, dense, listed, random_mdp

from torchtd import MDP, exact, solve, sweep
from torchtd.exact import long_run


def small_mdp(rng, n, n_actions, k):
    """Whole rewards and many self-loops, so that there are ties, periods and several classes."""
    state, action, _ = np.indices((n, n_actions, k)).reshape(3, -1)
    to = np.where(rng.random(len(state)) < 0.3, state, rng.integers(n, size=len(state)))
    to = np.where(rng.random(len(state)) < 0.6, np.maximum(to, state), to)
    reward = rng.integers(-2, 3, n * n_actions).repeat(k)
    return MDP.from_outcomes(state, action, 1 / k, to, reward, start=np.full(n, 1 / n))


def gains_of(mdp, policy):
    """Each state's, from the limit of the chain's powers."""
    moves, rewards = (each[range(mdp.n_states), policy] for each in dense(mdp))
    return np.linalg.matrix_power((np.eye(mdp.n_states) + moves) / 2, 2**16) @ rewards


def gains_by_linear_program(mdp):
    """The least g with g ≥ P g and g + h ≥ r + P h."""
    (moves, rewards), n = dense(mdp.staying_in_traps()), mdp.n_states
    own = np.eye(n).repeat(mdp.n_actions, 0)
    drift = moves.reshape(-1, n) - own
    rows, bounds = np.block([[drift, 0 * own], [-own, drift]]), np.append(0 * rewards, -rewards)
    return linprog(np.repeat([1, 0], n), rows, bounds, bounds=(None, None)).x[:n]


@pytest.mark.parametrize("k", [1, 2])
def test_no_policy_earns_more_from_any_state(k):
    rng = np.random.default_rng(k)
    for _ in range(40):
        mdp = small_mdp(rng, 5, 2, k)
        best = np.max([gains_of(mdp, each) for each in itertools.product(range(2), repeat=5)], 0)
        solution = solve(mdp, 1)
        close(gains_of(mdp, solution.policy), best, 1e-9)
        close([solution.gain, solution.expected_gain], best.mean(), 1e-9)


@pytest.mark.parametrize("tangled", [False, True])
def test_the_gains_are_those_of_the_linear_program(tangled, monkeypatch):
    if tangled:
        monkeypatch.setattr(long_run, "NARROW_WORK", 0)
    rng = np.random.default_rng(0)
    for n, k in [(20, 1), (20, 2), (60, 1), (60, 3)] * 4:
        mdp = small_mdp(rng, n, 3, k)
        close(gains_of(mdp, solve(mdp, 1).policy), gains_by_linear_program(mdp), 1e-7)


def test_a_machine_is_replaced_at_the_best_age():
    """Age x costs 1 + x for two steps on average, and a new machine costs 10."""
    age, replaces, wears = np.indices((10, 2, 2))
    kept = age * (1 - replaces)
    cost = 1 + 10 * replaces + kept
    mdp = MDP.from_outcomes(age, replaces, 0.5, np.minimum(kept + wears, 9), -cost, start=0)
    best = solve(mdp, 1)
    by_threshold = [(10 + n * (n + 1)) / (2 * n) for n in range(1, 10)]
    close([best.gain, solve(mdp, policy=best).gain], -min(by_threshold))
    assert best.policy[:4].tolist() == [0, 0, 0, 1] and best.start_value == -math.inf


def test_rewards_that_never_stop_are_solved_too():
    best = solve("torchtd/AccessControl-v0", 1)
    assert best.start_value == math.inf and round(best.expected_gain, 4) == 2.7476
    uniform = solve("torchtd/AccessControl-v0", 1, policy="uniform")
    assert solve("torchtd/AccessControl-v0", policy=uniform).gain > uniform.gain + 0.5


def test_a_short_sighted_policy_shows_its_own_gain():
    mdp = listed((0, 0, 1, 0, 1, False), (0, 1, 1, 1, -50, False), (1, 0, 1, 1, 2, False))
    facts = solve(mdp, 0.9).facts()
    assert facts["its gain"].startswith("1.000") and facts["optimal gain"].startswith("2.000")
    assert solve(mdp, 1).policy[0] == 1
    assert str(solve(mdp, 0.9)).isascii()


@pytest.mark.parametrize("n", [3, 3000])
def test_a_better_loop_is_found_however_long_the_way(n):
    """The way there costs a million a step, and goes against a drift of nine to one."""
    way = [(s, 1, p, t, -1e6, False) for s in range(n) for p, t in ((0.9, 0), (0.1, s + 1))]
    mdp = listed((0, 0, 1, 0, 1, False), *way, (n, 0, 1, n, 1.001, False))
    best = solve(mdp, 1)
    assert best.gain == 1.001 and best.policy[0] == 1


def test_a_gamble_that_takes_very_many_tries_is_worth_its_mean():
    """Forty successes in a row lead to a loop that pays 5, or as often to one that pays −1."""
    way = [(s, 1, p, t, 0, False) for s in range(40) for p, t in ((0.9, 0), (0.1, s + 1))]
    ends = [(40, 0, 0.5, 41, 0, False), (40, 0, 0.5, 42, 0, False)]
    loops = [(s, 0, 1, s, reward, False) for s, reward in ((0, 1), (41, 5), (42, -1))]
    best = solve(listed(*way, *ends, *loops), 1)
    close([best.gain, best.expected_gain], 2)


def test_of_the_ways_to_the_best_loop_the_cheapest_is_taken():
    ways = [(0, action, 1, 1, -cost, False) for action, cost in enumerate([9, 1, 5])]
    assert solve(listed(*ways, (1, 0, 1, 1, -1, False)), 1).policy[0] == 1


def test_a_long_queue_is_served_at_the_best_speed():
    """At one speed it is a birth-death chain, whose length has a geometric distribution."""
    length, fast, event = np.indices((20_000, 2, 3))
    served = 0.2 + 0.4 * fast
    chance = np.choose(event, [served, 0.7 - served, 0.3])
    cost = np.minimum(length, 50) + 0.1 * fast * (length > 0)
    mdp = MDP.from_outcomes(length, fast, chance, (length + event - 1).clip(0, 19_999), -cost)
    best = solve(mdp, 1)
    close([best.gain, best.expected_gain], -(1 + 0.1 * 0.5))


def test_a_tangled_model_has_the_gain_of_relative_value_iteration():
    mdp = random_mdp(0, 3000, k=4, ending=0)
    pair, bias = np.arange(mdp.legal.size).repeat(4), np.zeros(3000)
    for _ in range(200):
        q = np.bincount(pair, mdp.probability * (mdp.reward + bias[mdp.next_state]))
        before, bias = bias, q.reshape(3000, -1).max(1)
    best = solve(mdp, 1)
    close([best.gain, best.expected_gain], bias[0] - before[0], 1e-9)


def test_a_trap_is_an_end_only_if_nothing_earns_more():
    careful, flat_out, broken = (
        (0, 0, 1, 0, 1, False),
        (0, 1, 1, 1, 5, False),
        (1, 0, 1, 1, 0, False),
    )
    machine = listed(careful, flat_out, broken)
    assert exact.never_ends(machine) and solve(machine).gain == 1
    assert solve(machine, 0.5).start_value == 5 and solve(machine, 0.5).expected_gain == 0
    assert solve(machine, 1).policy[0] == 0
    saved = MDP.from_saved(machine.to_arrays())
    assert solve(saved).gain == 1
    maze = listed((0, 0, 1, 0, -1, False), flat_out, broken)
    assert not exact.never_ends(maze) and solve(maze, 1).start_value == 5
    assert math.isnan(solve(listed(careful, (0, 1, 1, 1, 5, True), broken)).gain)


@pytest.mark.parametrize("rewards", [[1, -1, 0], [0.1, 0.2, -0.3]])
@pytest.mark.parametrize("moves", [np.full((3, 3), 1 / 3), np.roll(np.eye(3), 1, 1)])
def test_rewards_that_cancel_for_ever_have_no_total(rewards, moves):
    loop = MDP(moves[:, None], np.array(rewards)[:, None], start=0)
    scores = exact.score_policies(loop, [[0, 0, 0]], 1)
    assert math.isnan(scores.start_value[0]) and scores.reward_per_step[0] == 0
    assert math.isnan(solve(loop, 1).start_value) and solve(loop, 1).gain == 0


@pytest.mark.parametrize("env", ["FrozenLake-v1", "Blackjack-v1", "torchtd/AccessControl-v0"])
def test_what_is_printed_suits_any_encoding(env):
    study = sweep(env=env, alpha=[0.1, 0.2], n_envs=2, steps=100)
    for result in solve(env), solve(env, 1, policy="uniform"), study, study.runs[0]:
        assert str(result).isascii() and repr(result).isascii()
