"""Logs as other programs write them: each gives the clean log's result, or asks what it means."""

import numpy as np
import pandas as pd
import pytest

from torchtd import UsageError, fit

CLEAN = pd.DataFrame(
    [
        (1, 0, "café", 1, -1.5, "shop", False),
        (1, 1, "shop", 0, 1200.25, "till", False),
        (1, 2, "till", 1, 0.5, "gone", True),
        (2, 0, "café", 0, -4, "gone", True),
        (3, 0, "Zürich", 1, 3, "till", False),
        (3, 1, "till", 1, 2500, "gone", True),
    ],
    columns=["episode", "step", "state", "action", "reward", "next_state", "terminated"],
)
NUMBERS = {"café": 0, "shop": 1, "till": 2, "Zürich": 3, "gone": 4}
NUMBERED = CLEAN.assign(**{name: CLEAN[name].map(NUMBERS) for name in ("state", "next_state")})


def outcome(log, label=lambda state: state, **keywords):
    result = fit(log, "model_optimum", gamma=0.9, **keywords)
    values = [result.value(label(state)) for state in list(NUMBERS)[:4]]
    return pytest.approx([*values, result.summary["start_value"], len(result.values)])


def same(log, **keywords):
    return outcome(log, **keywords) == outcome(CLEAN).expected


@pytest.mark.parametrize(
    "dropped",
    [
        "episode",
        "terminated",
        "next_state",
        "episode next_state",
        "terminated next_state",
        "episode terminated",
    ],
)
def test_columns_that_others_make_needless(dropped):
    assert same(CLEAN.drop(columns=dropped.split()))


@pytest.mark.parametrize(
    "names",
    [
        "Episode Step State Action Reward NextState Terminated",
        "eps_id t obs actions rewards new_obs dones",
        "episode_id timestep observations actions rewards next_observations terminations",
        "traj t s a r s' terminal",
    ],
)
def test_usual_names(names):
    log = CLEAN.set_axis(names.split(), axis="columns")
    assert same(log) and same(log.set_index(list(log)[:2]))
    # Only the next states can join rows that are each an episode.
    apart = log.assign(**{log.columns[0]: range(6)})
    assert fit(apart, gamma=1).value("shop") == fit(CLEAN, gamma=1).value("shop")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252", "mac-roman"])
def test_excels_encodings(tmp_path, encoding):
    CLEAN.to_csv(tmp_path / "log.txt", sep="\t", encoding=encoding, lineterminator="\r\n")
    assert same(tmp_path / "log.txt")


def test_an_encoding_can_be_named(tmp_path):
    CLEAN.to_csv(tmp_path / "log.csv", encoding="cp850")
    assert same(tmp_path / "log.csv", encoding="cp850")
    with pytest.raises(UsageError, match="encoding="):
        fit(tmp_path / "log.csv", encoding="utf-8")


def test_workbooks_and_json(tmp_path):
    for name, lines in {
        "log.jsonl": True,
        "log.json": False,
        "lines.json": True,
        "log.jsonl.gz": True,
    }.items():
        CLEAN.to_json(tmp_path / name, orient="records", lines=lines)
        assert same(tmp_path / name)
    with pd.ExcelWriter(path := tmp_path / "log.xlsx") as book:
        pd.DataFrame(["Notes"]).to_excel(book, sheet_name="about")
        CLEAN.to_excel(book, sheet_name="March", startrow=3)
    assert same(path)
    with pd.ExcelWriter(path, mode="a") as book:
        CLEAN.assign(reward=0).to_excel(book, sheet_name="April")
    with pytest.raises(UsageError, match="'March' or 'April'"):
        fit(path)
    assert same(path, sheet="March")


def test_what_numpy_saves(tmp_path):
    numbers = NUMBERED.to_numpy(float)
    for separator in " ,":
        np.savetxt(tmp_path / "log.txt", numbers, delimiter=separator, header=separator.join(CLEAN))
        assert same(tmp_path / "log.txt", label=NUMBERS.get)
    arrays = {
        "observations": numbers[:, [2, 2]],
        "actions": numbers[:, 3:4],
        "rewards": numbers[:, 4],
    }
    arrays |= {"terminals": numbers[:, 6], "timeouts": np.zeros(6)}
    np.savez(tmp_path / "log.npz", **arrays)
    for log in (arrays, tmp_path / "log.npz"):
        assert same(log, label=lambda state: (NUMBERS[state],) * 2)


@pytest.mark.parametrize("form", [np.array, list, tuple, lambda n: tuple(np.array(n)), np.float32])
def test_labels_of_several_parts_as_pandas_prints_them(tmp_path, form):
    log = NUMBERED.assign(state=[form([n, 10]) for n in NUMBERED.state])
    log["next_state"] = [(n, 10) for n in NUMBERED.next_state]
    log.to_csv(tmp_path / "log.csv")
    for source in (log, tmp_path / "log.csv"):
        assert same(source, label=lambda state: (NUMBERS[state], 10))


@pytest.mark.parametrize(
    "rewards",
    [
        "-1,5|1.200,25|0,5|-4|3|2.500",
        "−1.5|1,200.25|.5|(4)|3E+00|2,500",
        "-$1.50|$1,200.25|50%|4-|np.float64(3.0)|tensor(2500.)",
        "-1,5 €|1\xa0200,25 €|0,5 €|-4 €|3 €|2\u202f500 €",
    ],
)
def test_numbers_as_they_are_shown(tmp_path, rewards):
    flags = CLEAN.terminated.map({True: "WAHR", False: "FALSCH"})
    CLEAN.assign(reward=rewards.split("|"), terminated=flags).to_csv(tmp_path / "log.csv", sep=";")
    assert same(tmp_path / "log.csv")


def test_a_point_that_could_mark_thousands_is_asked_about(tmp_path):
    (path := tmp_path / "log.csv").write_text("state;reward;terminated\nA;-20;0\nB ;1.500;1\n")
    with pytest.raises(UsageError, match=r"row 2 .* 1\.5 or 1500"):
        fit(path)
    assert [fit(path, gamma=1, decimal=mark).value("A") for mark in ".,"] == [-18.5, 1480]


@pytest.mark.parametrize(
    "form", ["%Y-%m-%dT%H:%M", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y %I:%M %p", "%d %b %Y", "%j"]
)
def test_time_orders_the_rows_once_it_is_named(form):
    days = pd.to_datetime(["2024-01-09", "2024-01-20", "2024-02-01"])[CLEAN.step].strftime(form)
    log = CLEAN.assign(step=days).rename(columns={"step": "date"}).drop(columns="next_state")
    assert same(log.assign(t=CLEAN.step)) and same(log[::-1], time="date")
    with pytest.raises(UsageError, match=r"time='date'.*time=\(\)"):
        fit(log[::-1])


@pytest.mark.parametrize(
    ("log", "keywords", "message"),
    [
        (
            CLEAN.assign(step=["01/02/2024", "02/01/2024", "03/03/2024"] * 2),
            {"time": "step"},
            "day or the month",
        ),
        (
            CLEAN.assign(step=[1, 0, 0, 0, 0, 1]),
            {"time": "step"},
            "Rows 2 and 3 have the same time",
        ),
        (CLEAN.assign(step="soon"), {"time": "step"}, "dates in one form"),
        (CLEAN[["state", "reward"]], {}, "no column for the episode"),
        (
            CLEAN[["state", "reward", "terminated"]].assign(user_id=[1, 2] * 3),
            {},
            "episode='user_id'",
        ),
        (CLEAN.rename(columns={"state": "obs"}).assign(s=1), {}, "'obs' or 's'"),
        (CLEAN.drop(columns="terminated").replace("gone", "shop"), {}, "ends='terminated' or"),
    ],
)
def test_what_could_mean_two_things_is_asked_about(log, keywords, message):
    with pytest.raises(UsageError, match=message):
        fit(log, **keywords)


@pytest.mark.parametrize(
    ("label", "message"), [("Till", "'till' and 'Till'"), ("[0 ... 1]", "left out")]
)
def test_labels_that_may_not_be_what_they_seem(tmp_path, label, message):
    CLEAN.assign(state=[*CLEAN.state[:5], label]).to_csv(tmp_path / "log.csv")
    with pytest.raises(UsageError, match=message):
        fit(tmp_path / "log.csv")


def test_the_order_of_timed_rows_and_reused_labels_change_no_figure():
    log = pd.concat([CLEAN.assign(episode=CLEAN.episode + 3 * k) for k in range(9)])
    log["reward"] += np.random.default_rng(0).normal(size=len(log))
    clean = fit(log, "q_learning").summary
    assert fit(log.sample(frac=1, random_state=0), "q_learning", time="step").summary == clean
    reused = fit(log.assign(episode=1), "q_learning", time=()).summary
    assert reused | {key: clean[key] for key in ("columns", "ignored_columns")} == clean


def test_a_journey_simply_stops():
    journeys = [["ad", "shop"], ["ad", "shop", "shop"], ["ad", "shop"], ["ad"]]
    rows = [
        (k, page, k % 2 == 0 and page == "shop") for k, js in enumerate(journeys) for page in js
    ]
    log = pd.DataFrame(rows, columns=["visitor", "page", "bought"])
    names = {"episode": "visitor", "state": "page", "reward": "bought", "gamma": 1}
    assert fit(log, "mc", **names).value("ad") == 0.5
    with pytest.raises(UsageError, match="without 'bought'"):
        fit(log, "mc", terminated="bought", **names)
    for ends, value in {"terminated": 0.5, "truncated": 1}.items():
        assert fit(log, terminated="bought", ends=ends, **names).value("ad") == pytest.approx(value)


def test_separate_samples_of_an_endless_task():
    rows = [("near", "walk", 8, "home"), ("far", "wait", -0.5, "far")]
    rows += [("home", "wait", 0, "home"), ("far", "walk", -1, "near")]
    log = pd.DataFrame(rows, columns=["State", "Action", "Reward", "Next State"])
    for each in (log, log.assign(episode=range(4), terminated=False)):
        result = fit(each, "q_learning", gamma=0.5)
        assert (result.value("far"), result.action("far")) == (3, "walk")


def test_done_may_hide_a_time_limit():
    done = ([False] * 19 + [True]) * 5
    log = pd.DataFrame({"state": "s", "reward": 1, "next_state": "s", "done": done})
    with pytest.raises(UsageError, match=r"time_limit=20.*terminated='done'"):
        fit(log)
    assert fit(log, terminated="done", gamma=1).value("s") == pytest.approx(20)
    for cut in (fit(log, time_limit=20), fit(log.assign(**{"TimeLimit.truncated": done}))):
        assert cut.value("s") == pytest.approx(100)
