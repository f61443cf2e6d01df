"""Evaluating a given policy from a log, and what can be done with a fit."""

import json

import numpy as np
import pandas as pd
import pytest

import torchtd
from torchtd import UsageError, fit
from torchtd.cli import main
from torchtd.pictures import picture

COLUMNS = ["episode", "state", "action", "reward", "terminated", "p"]
WITH_PROPENSITIES = pd.DataFrame(
    [
        (0, "new", "email", 1, False, 0.5),
        (0, "regular", "wait", 4, True, 0.25),
        (1, "new", "email", 3, False, 0.5),
        (1, "regular", "email", 10, True, 0.75),
        (2, "new", "email", 2, True, 0.2),
        (3, "new", "wait", 7, True, 0.5),
    ],
    columns=COLUMNS,
)
SHOP = WITH_PROPENSITIES.drop(columns="p")
PLAN = {"new": "email", "regular": "wait"}
LAKE = "FrozenLake-v1"


@pytest.fixture(scope="module")
def lake():
    log = torchtd.collect(LAKE, torchtd.solve(LAKE), 2000, epsilon=0.4)
    return log, fit(log, "q_learning")


def test_the_three_estimates_by_hand():
    summary = fit(WITH_PROPENSITIES, policy=PLAN, propensity="p", gamma=0.5).summary
    assert summary["start_value"] == pytest.approx(2 + 0.5 * 2 / 3 * 4)
    # The weights are (2, 2, 5, 0) at the first step, and (8, 0, 5, 0) at the second.
    assert summary["importance_sampling"] == pytest.approx(18 / 9 + 0.5 * 32 / 13)
    errors = np.array([1 + 2, 3 + 2, 2]) - 10 / 3
    assert summary["doubly_robust"] == pytest.approx(10 / 3 + errors @ [2, 2, 5] / 9)
    assert summary["effective_sample_size"] == pytest.approx(13**2 / (8**2 + 5**2))
    assert (summary["unsupported_share"], summary["behavior"]) == (0, "logged")
    assert summary["logged_start_value"] == (3 + 8 + 2 + 7) / 4


def test_without_propensities_the_behaviour_is_estimated():
    summary = fit(SHOP, policy=PLAN, gamma=0.5).summary
    assert summary["importance_sampling"] == pytest.approx(2 + 0.5 * 4 * 2 / 3)
    assert summary["behavior"] == "estimated"


@pytest.mark.parametrize(
    "policy",
    [
        {"new": {"email": 1, "wait": 0}, "regular": "wait", "elsewhere": "call"},
        pd.Series(PLAN),
        pd.DataFrame({"state": list(PLAN), "action": list(PLAN.values())}),
        pd.DataFrame({"email": [1, 0], "wait": [0, 1]}, index=list(PLAN)),
    ],
)
def test_forms_of_a_policy(policy):
    assert fit(SHOP, policy=policy).values.equals(fit(SHOP, policy=PLAN).values)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"policy": {"New": "email"}}, "none of the log's states"),
        ({"policy": {"new": {"email": 0.7}}}, "'new' .* sum to 1"),
        ({"policy": {"new": {"email": 2, "wait": -1}}}, "'new' .* sum to 1"),
        ({"policy": PLAN, "propensity": "terminated", "terminated": ()}, "holds False in row 1"),
        ({"policy": "best"}, "Unknown policy 'best'"),
    ],
)
def test_bad_policies(keywords, message):
    with pytest.raises(UsageError, match=message):
        fit(SHOP, **keywords)


def test_what_the_log_does_not_support_leaves_the_answer_open(caplog):
    log = pd.concat([SHOP.assign(episode=SHOP.episode + 4 * k) for k in range(200)])
    sure, open_ = (
        fit(log, policy=PLAN | {"regular": a}, gamma=1).summary for a in ("wait", "call")
    )
    assert open_["unsupported_share"] == pytest.approx(2 / 5) and "'call'" in caplog.text
    for key in ("start_value", "importance_sampling", "doubly_robust"):
        assert np.ptp(sure[f"{key}_interval"]) < 1 and np.ptp(open_[f"{key}_interval"]) > 6


def test_one_episode_does_not_make_importance_sampling_sure():
    random = np.random.default_rng(0)
    log = pd.DataFrame(
        {"action": random.integers(2, size=999), "reward": random.normal(1, size=999)}
    )
    summary = fit(log.assign(state=0, terminated=False), policy=[0], gamma=0.9).summary
    for key in ("importance_sampling", "doubly_robust", "logged_start_value"):
        assert summary[f"{key}_interval"][0] < 8 and summary[f"{key}_interval"][1] > 12


def test_runs_solutions_tables_and_fits_are_evaluated_alike(lake, tmp_path):
    (log, advice), best = lake, torchtd.solve(LAKE)
    log.to_csv(tmp_path / "log.csv")
    run = torchtd.train("q_learning", LAKE, n_envs=1, steps=1, alpha=1e-9, init=best.q)
    for policy in (best, best.policy, run, advice):
        summary = fit(tmp_path / "log.csv", policy=policy).summary
        truth = torchtd.solve(LAKE, policy=policy).start_value
        low, high = summary["start_value_interval"]
        assert low < truth < high < low + 0.15


def test_a_fit_has_its_model_and_q(lake):
    log, advice = lake
    plain, solution = fit(log, "model_optimum"), torchtd.solve(advice)
    np.testing.assert_allclose(solution.v, plain.values.value, rtol=1e-7)
    rows = [plain.states.index(state) for state in plain.q.state]
    np.testing.assert_allclose(solution.q[rows, plain.q.action.tolist()], plain.q.q, atol=1e-8)
    chosen = advice.policy.merge(advice.q, on=["state", "action"])
    np.testing.assert_allclose(chosen.q, chosen.value)


def test_labels_are_not_rows(lake):
    advice = lake[1]
    run = torchtd.train("q_learning", LAKE, n_envs=1, steps=1, alpha=1e-9, init=advice)
    np.testing.assert_allclose(
        run.q[0, advice.q.state.tolist(), advice.q.action.tolist()], advice.q.q, atol=1e-6
    )
    played = torchtd.collect(LAKE, advice, 20)
    assert played.action.tolist() == [advice.action(state) for state in played.state]
    shop = fit(SHOP, "model_optimum", gamma=1)
    assert set(torchtd.collect(shop, shop, 50).state) == {"new", "regular"}
    assert fit(SHOP, policy=torchtd.solve(shop), gamma=1).value("new") == shop.value("new")
    with pytest.raises(UsageError, match="'new' is not in the env's space"):
        torchtd.solve(LAKE, policy=shop)


def test_a_saved_fit_opens_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    saved = fit(torchtd.collect("Blackjack-v1", episodes=500), "q_learning", out="~/fit")
    opened = torchtd.load(tmp_path / "fit")
    for name in ("values", "policy", "q"):
        pd.testing.assert_frame_equal(getattr(opened, name), getattr(saved, name))
    assert (opened.summary, repr(opened)) == (saved.summary, repr(saved))
    for env in (opened, "Blackjack-v1"):
        assert len({torchtd.solve(env, policy=each).start_value for each in (opened, saved)}) == 1


def test_a_folder_with_no_model_opens_as_far_as_it_can():
    opened = torchtd.load(__file__.replace("test_offline_policies.py", "first_release"))
    assert (opened.action("new"), opened.value("regular")) == ("email", 10)
    assert "luck flatters" in repr(opened) and picture(opened).width == 700
    assert fit(SHOP, policy=opened).value("regular") == 10
    with pytest.raises(UsageError, match="Fit the log again"):
        torchtd.solve(opened)


def test_a_fit_shows_itself_and_labels_stay_text():
    result = fit(SHOP.replace("new", "<b>$x^$"), "q_learning")
    assert "&lt;b&gt;$x^$" in result._repr_html_() and "<b>" not in result._repr_html_()
    assert "start value" in repr(result) and "overage" not in repr(result)
    assert len(picture(result).getcolors(2**16)) > 3


def test_the_command_evaluates_a_policy_from_a_file_or_a_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    WITH_PROPENSITIES.to_csv("log.csv")
    advice = fit(SHOP, "q_learning", out="advice")
    (tmp_path / "policy.json").write_text(json.dumps(advice.recommended))
    for at, policy in enumerate(["advice", "advice/policy.csv", "policy.json"]):
        main(["fit", "log.csv", "--policy", policy, "--propensity", "p", "--out", str(at)])
        assert torchtd.load(str(at)).values.equals(fit(SHOP, policy=advice).values)
    assert "doubly robust" in capsys.readouterr().out
