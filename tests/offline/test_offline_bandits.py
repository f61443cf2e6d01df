"""Logs in which each row is an episode, against means worked out by hand."""

import numpy as np
import pandas as pd
import pytest

import torchtd
from torchtd import UsageError, fit
from torchtd.cli import main

# Arm 0 pays 1 on average, and arm 1 pays 5.
PULLS = pd.DataFrame(
    [(0, 0, 0.5), (0, 2, 0.8), (0, 1, 0.8), (1, 4, 0.5), (1, 6, 0.2)] * 40,
    columns=["action", "reward", "propensity"],
)
STATELESS = {"bandit": True, "state": ()}


def test_the_errors_lead_to_the_keywords():
    with pytest.raises(UsageError, match=r"no column 'state'.*state=\(\)"):
        fit(PULLS)
    with pytest.raises(UsageError, match=r"bandit=True.*each row is an episode.*one long episode"):
        fit(PULLS, state=())
    assert fit(PULLS.assign(reward=1), state=(), episode=(), gamma=0.5).value() == pytest.approx(2)


@pytest.mark.parametrize("algo", ["td0", "mc"])
def test_the_logged_value_is_the_mean_reward(algo):
    result = fit(PULLS, algo, **STATELESS)
    assert result.value() == result.summary["start_value"] == pytest.approx(13 / 5)
    assert (result.summary["episodes"], result.summary["truncated_episodes"]) == (200, 0)


def test_the_better_arm_is_recommended_saved_and_loaded(tmp_path):
    PULLS.to_csv(path := tmp_path / "log.csv", index=False)
    main(["fit", str(path), "--algo", "q_learning", "--bandit", "--state", "--out", str(tmp_path)])
    result = torchtd.load(tmp_path)
    assert (result.action(), result.value()) == ("1", pytest.approx(5, abs=0.05))
    assert torchtd.solve(result).start_value == pytest.approx(5)
    assert fit(path, policy=result, **STATELESS).value() == pytest.approx(5)


@pytest.mark.parametrize(
    "policy",
    [
        {0: 0.25, 1: 0.75},
        [0.25, 0.75],
        [[0.25, 0.75]],
        pd.Series([0.25, 0.75]),
        {0: {0: 0.25, 1: 0.75}},
    ],
)
def test_a_policy_is_evaluated_with_propensities(policy):
    summary = fit(PULLS, policy=policy, **STATELESS).summary
    weights = np.where(PULLS.action, 0.75, 0.25) / PULLS.propensity
    errors = PULLS.reward - np.where(PULLS.action, 5, 1)
    assert summary["start_value"] == pytest.approx(4)
    assert summary["importance_sampling"] == pytest.approx(
        np.average(PULLS.reward, weights=weights)
    )
    assert summary["doubly_robust"] == pytest.approx(4 + np.average(errors, weights=weights))


def test_one_action_is_a_policy():
    assert [fit(PULLS, policy=arm, **STATELESS).value() for arm in (0, 1)] == [1, 5]


def test_each_context_has_its_own_best_arm():
    evening = PULLS.assign(state="evening", action=1 - PULLS.action, reward=2 * PULLS.reward)
    log = pd.concat([PULLS.assign(state="day"), evening]).assign(timestamp=range(400, 0, -1))
    result = fit(log.assign(user_id=np.arange(400) % 7), "model_optimum", bandit=True)
    assert result.recommended == {"day": 1, "evening": 0}
    assert result.summary["start_value"] == pytest.approx((5 + 10) / 2)


def test_a_text_is_an_action_or_a_file_and_nothing_else(tmp_path):
    log = pd.DataFrame({"action": ["red", "blue"] * 50, "reward": [1, 0] * 50})
    (path := tmp_path / "policy.json").write_text('{"red": 0.25, "blue": 0.75}')
    for policy in (path, str(path)):
        assert torchtd.fit(log, policy=policy, bandit=True, state=()).value() == 0.25
    with pytest.raises(torchtd.UsageError, match="'redd'"):
        torchtd.fit(log, policy="redd", bandit=True, state=())
