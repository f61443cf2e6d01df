"""Batch learning against hand-worked logs and plain linear algebra."""

import numpy as np
import pandas as pd
import pytest

from torchtd.errors import UsageError
from torchtd.offline import NotConverged, fit

FULL = ["episode", "state", "action", "reward", "next_state", "terminated"]


def log_of(*rows):
    short = ["episode", "state", "reward", "terminated"]
    return pd.DataFrame(rows, columns=short if len(rows[0]) == 4 else FULL)


def row_of(result, state):
    return result.values.set_index("state").loc[state]


EIGHT = log_of((0, "A", 0, 0), (0, "B", 0, 1), *[(i, "B", int(i < 7), 1) for i in range(1, 8)])


def random_log(seed, episodes=60, longest=8, states=5, ending=0.15):
    random, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        state = random.integers(states)
        for _ in range(longest):
            successor, ends = random.integers(states), random.random() < ending
            rows.append((episode, state, random.integers(3), random.normal(-1), successor, ends))
            state = successor
            if ends:
                break
    return log_of(*rows)


def plain_td(log, gamma):
    size = log.state.max() + 1
    system, rewards = np.zeros((size, size)), np.zeros(size)
    for step in log.itertuples():
        system[step.state, step.state] += 1
        system[step.state, step.next_state] -= gamma * (not step.terminated)
        rewards[step.state] += step.reward
    return np.linalg.solve(system, rewards)


def plain_mc(log, gamma):
    size = log.state.max() + 1
    system, returns = np.zeros((size, size)), np.zeros(size)
    for _, episode in log.groupby("episode"):
        steps = list(episode.itertuples())
        total, discount = 0.0, float(not steps[-1].terminated)
        for step in reversed(steps):
            total, discount = step.reward + gamma * total, gamma * discount
            system[step.state, step.state] += 1
            system[step.state, steps[-1].next_state] -= discount
            returns[step.state] += total
    return np.linalg.solve(system, returns)


def plain_q(log, gamma):
    steps, value = log.to_dict("series"), np.zeros(log.state.max() + 1)
    pair = 3 * log.state.to_numpy() + log.action.to_numpy()
    counts = np.bincount(pair, minlength=3 * len(value))
    reward, successor, ends = (steps[name].to_numpy() for name in FULL[3:])
    for _ in range(3000):
        sums = np.bincount(pair, reward + gamma * ~ends * value[successor], len(counts))
        value = np.where(counts > 0, sums / counts.clip(1), -np.inf).reshape(-1, 3).max(1)
    return value


PLAIN = {"td0": plain_td, "mc": plain_mc, "model_optimum": plain_q}


@pytest.mark.parametrize(("algo", "a"), [("td0", 0.75), ("mc", 0)])
def test_eight_episodes_exactly(algo, a):
    result = fit(EIGHT, algo, gamma=1)
    assert list(result.values) == ["state", "value", "low", "high", "visits"]
    assert (result.value("A"), result.value("B")) == (a, 0.75)
    assert result.values.visits.tolist() == [1, 8]
    assert result.policy is None


@pytest.mark.parametrize("algo", PLAIN)
@pytest.mark.parametrize("gamma", [0, 0.9, 1])
def test_matches_a_plain_solution_with_truncations(algo, gamma):
    log = random_log(1)
    result = fit(log, algo, gamma=gamma, n_envs=1)
    assert result.summary["truncated_episodes"] > 5
    np.testing.assert_allclose(result.values.value, PLAIN[algo](log, gamma), rtol=1e-10)


@pytest.mark.parametrize("algo", ["td0", "mc"])
def test_intervals_are_as_wide_as_refitted_resamples_vary(algo):
    log, random = random_log(2, episodes=150, ending=0.3), np.random.default_rng(0)
    rows, refits = list(log.groupby("episode").indices.values()), []
    for _ in range(100):
        picked = [rows[e] for e in random.integers(len(rows), size=len(rows))]
        resample = log.iloc[np.concatenate(picked)]
        resample = resample.assign(episode=np.arange(len(rows)).repeat([*map(len, picked)]))
        refits.append(fit(resample, algo, gamma=0.8, n_envs=1).values.value)
    values = fit(log, algo, gamma=0.8).values
    np.testing.assert_allclose(values.high - values.low, 3.92 * np.std(refits, 0), rtol=0.25)


def test_intervals_cover_the_truth():
    rewards = np.random.default_rng(0).normal(size=400 * 100)
    index = np.arange(len(rewards))
    log = pd.DataFrame({"episode": index, "state": index % 400, "reward": rewards, "terminated": 1})
    values = fit(log).values
    assert 0.91 < ((values.low < 0) & (values.high > 0)).mean() < 0.98


@pytest.mark.parametrize("algo", [*PLAIN, "q_learning"])
def test_interleaving_changes_nothing(algo):
    log = random_log(3)
    mixed = log.iloc[np.argsort(log.groupby("episode").cumcount().to_numpy(), kind="stable")]
    pd.testing.assert_frame_equal(*(fit(each, algo, gamma=0.9).values for each in (mixed, log)))


def test_where_nothing_varies_intervals_have_no_width():
    log = log_of((0, "rare", 5, 1), *[(i, "common", 1, 1) for i in range(1, 9)])
    assert row_of(fit(log), "rare").tolist() == [5, 5, 5, 1]


@pytest.mark.parametrize("gamma", [0.9, 1])
def test_an_action_never_seen_is_not_used(gamma):
    log = log_of(
        (0, "A", "go", -1, "B", 0),
        (0, "B", "slow", -5, "", 1),
        (1, "A", "fast", -7, "", 1),
    )
    result = fit(log, "q_learning", gamma=gamma)
    assert result.value("A") == pytest.approx(-1 - 5 * gamma)
    assert (result.action("A"), result.action("B")) == ("go", "slow")


@pytest.mark.parametrize("gamma", [0.5, 0.99, 1])
@pytest.mark.parametrize("drop", [[], ["next_state"]])
def test_an_abandoned_episode_does_not_look_best(gamma, drop):
    log = log_of((0, "A", "finish", -10, "", 1), (1, "A", "wander", -1, "X", 0))
    result = fit(log.drop(columns=drop), "q_learning", gamma=gamma)
    assert (result.action("A"), result.value("A")) == ("finish", -10)
    assert result.summary["coverage"] == 0.5


def test_abandoning_is_worse_than_a_route_pieced_from_short_episodes():
    route = [(i, i, "on", -1, i + 1, i == 9) for i in range(10)]
    result = fit(log_of(*route, (10, 0, "away", -1, 99, False)), "q_learning", gamma=1)
    assert (result.action(0), result.value(0)) == ("on", -10)


@pytest.mark.parametrize("algo", ["td0", "mc"])
def test_prediction_widens_only_what_rests_on_an_unknown_state(algo):
    ended = [(i, "A", 0, -4, "", 1) for i in range(30)] + [(30, "C", 0, -4, "", 1)]
    abandoned = [(i, "A", 0, -4, "X", 0) for i in range(40, 70)]
    result = fit(log_of(*ended, *abandoned), algo, gamma=0.5)
    assert result.summary["states_never_left"] == 1
    assert np.isnan(result.value("X"))
    # With V(X) from -12 to 0, V(A) = -4 + V(X) / 4.
    a = row_of(result, "A")
    assert a.low <= -7 < a.value < -5 and -4 <= a.high < -3.5
    c = row_of(result, "C")
    assert c.value == -4 and c.high + 4 == pytest.approx(-4 - c.low)


@pytest.mark.parametrize("algo", ["td0", "mc"])
def test_a_log_that_stops_without_next_states_does_not_inflate_endings(algo):
    # Half of those who stay leave at each step; after two steps the log stops.
    rows = [(0, "in", 1, 1), (1, "in", 1, 1), (2, "in", 1, 0), (2, "in", 1, 1)]
    result = fit(log_of(*rows, (3, "in", 1, 0), (3, "in", 1, 0)), algo, gamma=1)
    assert result.value("in") == pytest.approx(2)


def test_an_endless_task_is_worth_its_geometric_sum():
    log = log_of(*[(0, i % 7, 0, 1, (i + 1) % 7, 0) for i in range(70)])
    for algo in PLAIN:
        result = fit(log, algo, gamma=0.9999, n_envs=1)
        np.testing.assert_allclose(result.values.value, 10_000, rtol=1e-8)


def test_a_long_corridor_is_solved_for_any_policy():
    at = np.arange(3000)
    rows = [(s, s, "on", -1, s + 1, s == 2999) for s in at]
    log = log_of(*rows, *[(3000 + s, s, "back", -1, max(s - 1, 0), False) for s in at])
    assert fit(log, "q_learning", gamma=1).value(0) == -3000
    assert fit(log, gamma=1, n_envs=1).value(0) == pytest.approx(-3000 * 3001, rel=1e-7)


def test_very_long_episodes_converge_quickly():
    log = random_log(5, episodes=3, longest=10**6, ending=1e-4)
    result = fit(log, gamma=1)
    np.testing.assert_allclose(result.values.value, plain_td(log, 1), rtol=1e-9)
    assert result.summary["sweeps"] < 1000


@pytest.mark.parametrize("algo", PLAIN)
def test_a_loop_with_no_end_is_reported(algo, tmp_path):
    log = log_of((0, "A", 0, 1, "B", 0), (0, "B", 0, 1, "A", 0))
    with pytest.raises(NotConverged, match="no way to an end"):
        fit(log, algo, gamma=1, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert fit(log.assign(reward=0), algo, gamma=1).value("A") == 0


def test_a_loop_that_earns_and_too_few_sweeps_are_reported():
    log = log_of((0, "A", "stay", 1, "A", 0), (0, "A", "leave", 0, "", 1))
    with pytest.raises(NotConverged, match="'A' the log has a loop that earns"):
        fit(log, "q_learning", gamma=1)
    with pytest.raises(NotConverged, match="after 3 sweeps"):
        fit(random_log(0), max_sweeps=3)
    with pytest.raises(NotConverged):
        fit(log.assign(reward=1e308), "q_learning")


def test_an_absorbing_state_that_pays_nothing_is_an_end():
    log = log_of((0, "A", "go", 3, "Z", 0), *[(0, "Z", "stay", 0, "Z", 0)] * 9)
    assert [fit(log, algo, gamma=1).value("A") for algo in PLAIN] == [3, 3, 3]


def test_a_free_loop_keeps_no_stale_value_and_is_not_recommended():
    waits = [(0, "A", "wait", 0, "A", 0)] * 3
    log = log_of(*waits, (0, "A", "go", 3, "B", 0), (0, "B", "pay", -2, "", 1))
    result = fit(log, "q_learning", gamma=1)
    assert (result.value("A"), result.action("A")) == (1, "go")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algo": "td"}, "td0"),
        ({"gamma": 1.5}, "gamma"),
        ({"gamma": float("nan")}, "gamma"),
        ({"n_envs": 0}, "n_envs"),
        ({"seed": -1}, "seed"),
        ({"engine": "numba"}, "no engine="),
        ({"algo": "q_learning"}, "no column 'action'"),
        ({"algo": "mc", "policy": "uniform"}, "Leave algo out"),
        ({"stat": "page"}, "Did you mean state"),
        ({"ends": "cut"}, "terminated"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(UsageError, match=message):
        fit(EIGHT, **settings)
