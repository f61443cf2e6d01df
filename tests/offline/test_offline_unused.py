"""A column that could change the answer is used or asked about, and other columns are let be."""

import io
import sys

import duckdb
import numpy as np
import pandas as pd
import pytest
import torch

from torchtd import UsageError, fit
from torchtd.cli import main

LIMIT = 6


def walks(seed=0, episodes=150):
    """A walk from state 0 or 1 that may end at any step, and is cut short after LIMIT steps."""
    random, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        state = random.integers(2)
        for step in range(LIMIT):
            chance = random.choice([0.2, 0.8])  # of action 1, by something that the state omits
            action = int(random.random() < chance)
            following = (state + action + random.integers(2)) % 7
            ends = random.random() < 0.2
            cut = step == LIMIT - 1 and not ends
            propensity = chance if action else 1 - chance
            rows.append(
                (episode, step, state, action, random.normal(1), following, ends, cut, propensity)
            )
            state = following
            if ends:
                break
    names = "episode step state action reward next_state terminated truncated propensity"
    return pd.DataFrame(rows, columns=names.split())


FULL = walks()
BARE = FULL[["episode", "state", "action", "reward"]]
ENDED, CUT, LAST = FULL.terminated, FULL.truncated, FULL.terminated | FULL.truncated
STATUS = np.select([ENDED, CUT], ["Ziel", "Abbruch"], "weiter")
WHEN = pd.Timestamp("2024-03-13") + pd.to_timedelta(np.arange(len(FULL)), "min")


def answer(log, **keywords):
    summary = fit(log, gamma=0.9, n_envs=1, **keywords).summary
    return [summary[key] for key in ("start_value", "episodes", "truncated_episodes")]


RIGHT = pytest.approx(answer(BARE.assign(terminated=ENDED, truncated=CUT)))


def with_unrelated(log, seed):
    random, size = np.random.default_rng(seed), len(log)
    episode = FULL.episode.to_numpy() if size == len(FULL) else np.arange(size) // 5
    days = pd.to_timedelta(random.integers(999, size=size), "D")
    return log.assign(
        price=random.uniform(1, 50, size).round(2),
        score=random.random(size),
        feature=random.normal(size=size),
        quantity=random.integers(1, 9, size),
        weekend=(random.random(size) < 2 / 7)[episode],
        clicked=random.random(size) < 0.1,
        colour=random.choice(["red", "green", "blue"], size),
        is_even=log.state % 2 == 0,
        signup=(pd.Timestamp("2020-01-01") + days)[episode if "episode" in log else slice(None)],
        hour=np.arange(size) % 24,
        tags=[{each} for each in random.integers(3, size=size).tolist()],
        ratio=np.where(random.random(size) < 0.5, np.inf, 2),
        version="1.2.3",
        note=None,
        line=np.arange(size),
    )


def saved_as(kind, log, folder):
    path = folder / f"log.{kind}"
    if kind == "parquet":
        duckdb.from_df(log).write_parquet(str(path))
    elif kind == "csv":
        log.to_csv(path, index=False)
    elif kind == "xlsx":
        log.to_excel(path, index=False)
    elif kind == "jsonl":
        log.to_json(path, orient="records", lines=True, date_format="iso")
    elif kind == "npz":
        np.savez(path, **{name: np.array(log[name].tolist()) for name in log}, info={}, seed=3)
    else:
        return log.to_dict("list") if kind == "dict" else log
    return path


@pytest.mark.parametrize(
    ("marks", "remedy"),
    [
        (CUT, {"truncated": "x"}),
        (ENDED * 1, {"terminated": "x", "ends": "truncated"}),
        (CUT.map({True: "ja", False: None}), {"truncated": {"x": "ja"}}),
        (0.99 * ~ENDED, {"terminated": {"x": 0}, "ends": "truncated"}),
        (STATUS, {"truncated": {"x": ["Abbruch"]}}),
        (np.select([ENDED, CUT, FULL.step == 0], [2, 3, 0], 1), {"truncated": {"x": 3}}),
        (pd.Series(STATUS).groupby(FULL.episode).transform("last"), {"time_limit": LIMIT}),
    ],
)
def test_marks_that_tell_ends_from_time_outs(marks, remedy):
    for log in (BARE.assign(x=marks), BARE.assign(x=marks, done=LAST)):
        with pytest.raises(UsageError, match=r"Column 'x'.*ignore=\['x'\]"):
            fit(log)
        assert answer(log, ignore="x")[2] == 0
        right = answer(BARE, **remedy) if "time_limit" in remedy else RIGHT
        assert answer(log, **remedy) == right
    assert answer(BARE.assign(x=marks, terminated=ENDED, truncated=CUT)) == RIGHT


@pytest.mark.parametrize(
    ("marks", "remedy"),
    [
        (CUT, {"truncated": "x"}),
        (LAST, {"truncated": "x"}),
        (STATUS, {"truncated": {"x": "Abbruch"}}),
        (FULL.step == 0, {"episode": {"x": True}}),
        (FULL.step + 1, {"episode": {"x": 1}}),
        ("run " + FULL.episode.astype(str), {"episode": "x"}),
    ],
)
def test_marks_that_split_a_log_without_episodes(marks, remedy):
    log = BARE.drop(columns="episode").assign(terminated=ENDED, x=marks)
    with pytest.raises(UsageError, match="Column 'x'"):
        fit(log)
    assert answer(log, ends="truncated", **remedy) == RIGHT


def test_ends_under_another_name_beside_time_outs_or_among_samples():
    with pytest.raises(UsageError, match="Column 'fin'"):
        fit(BARE.drop(columns="episode").assign(truncated=CUT, fin=ENDED))
    samples = FULL[["state", "action", "reward", "next_state"]].sample(frac=1, random_state=0)
    with pytest.raises(UsageError, match="Column 'fin'"):
        fit(samples.assign(fin=samples.next_state == 4))


@pytest.mark.parametrize("names", ["terminateds truncateds", "term trunc", "Terms Truncs"])
def test_plurals_and_abbreviations_are_used(names):
    log = BARE.assign(**dict(zip(names.split(), (ENDED, CUT), strict=True)))
    assert answer(log) == RIGHT and answer(log.assign(dones=LAST)) == RIGHT
    assert answer(BARE.assign(terminated=ENDED, term=36)) == RIGHT


@pytest.mark.parametrize("kind", ["dict", "csv", "parquet", "xlsx", "jsonl", "npz"])
def test_every_source_is_checked_and_lists_its_columns(kind, tmp_path):
    path = saved_as(kind, BARE.assign(état=STATUS, price=FULL.step * 2.5), tmp_path)
    with pytest.raises(UsageError, match="Column 'état'"):
        fit(path)
    result = fit(path, gamma=0.9, truncated={"état": "Abbruch"})
    assert result.summary["start_value"] == pytest.approx(RIGHT.expected[0])
    assert result.summary["columns"]["truncated"] == ["état"]
    assert result.summary["ignored_columns"] == [
        "action",
        "price",
        *["info", "seed"] * (kind == "npz"),
    ]
    for shown in (repr(result), result._repr_html_()):
        assert "truncated=état" in shown and "action, price" in shown


@pytest.mark.parametrize("kind", ["frame", "parquet", "jsonl"])
def test_a_flag_inside_a_column_of_dicts(kind, tmp_path):
    infos = [{"cut": cut, "lives": at} for at, cut in enumerate(CUT.tolist())]
    source = saved_as(kind, BARE.assign(info=infos), tmp_path)
    for log in (source, BARE.to_dict("list") | {"info": {"cut": CUT.to_numpy()}}):
        with pytest.raises(UsageError, match=r"Column 'info\.cut'"):
            fit(log)
        assert answer(log, truncated="info.cut") == RIGHT
        assert answer(log, ignore="info") == pytest.approx(answer(BARE))


@pytest.mark.parametrize("kind", ["frame", "parquet"])
def test_a_long_log_is_judged_by_all_its_rows(kind, tmp_path):
    at = np.arange(30_000)
    log = pd.DataFrame({"episode": at // 5, "state": at % 5, "reward": 1.0})
    late = (at % 5 == 4) & (at > 25_000)
    with pytest.raises(UsageError, match="Column 'late'"):
        fit(saved_as(kind, with_unrelated(log, 0).assign(tags="", late=late), tmp_path))
    log = log.assign(early=(at % 5 == 4) | (at > 25_000))
    assert fit(saved_as(kind, log, tmp_path), gamma=1).value(0) == 5


@pytest.mark.parametrize(
    "kept",
    ["episode", "episode terminated", "episode truncated", "terminated", "next_state", "done"],
)
def test_unrelated_columns_raise_no_question(kept):
    log = FULL.assign(done=LAST)[["state", "action", "reward", *kept.split()]]
    for seed in range(3):
        for keywords in ({}, {"policy": "uniform"}):
            assert answer(with_unrelated(log, seed), **keywords) == answer(log, **keywords)


TABLE = pd.DataFrame(
    [
        ("good", "run", "good", 0.95, 10),
        ("good", "run", "worn", 0.05, 10),
        ("good", "service", "good", 1, 7),
        ("worn", "run", "worn", 1, 0),
        ("worn", "service", "good", 1, -20),
    ],
    columns=["state", "action", "next_state", "w", "reward"],
)


@pytest.mark.parametrize("algo", ["td0", "model_optimum"])
@pytest.mark.parametrize(
    "weights", [TABLE.w, 100 * TABLE.w, ["95%", "5%", "1", "1", "1"], [19, 1, 4, 2, 7]]
)
def test_a_table_of_transitions_is_no_log(algo, weights):
    with pytest.raises(UsageError, match=r"Column 'w'.*from_outcomes"):
        fit(TABLE.assign(w=weights), algo)


def test_counted_rows_can_be_repeated_as_advised():
    log = TABLE.assign(w=[19, 1, 4, 2, 7])
    value = fit(log.loc[log.index.repeat(log.pop("w"))], "model_optimum", gamma=0.9).value("good")
    assert value == pytest.approx((10 - 0.9 * 0.05 * 20) / (1 - 0.9 * 0.95 - 0.9 * 0.05 * 0.9))


@pytest.mark.parametrize("form", [np.asarray, np.log])
def test_propensities_under_another_name(form):
    log = FULL.drop(columns="propensity").assign(chance_de_choix=form(FULL.propensity))
    with pytest.raises(UsageError, match=r"Column 'chance_de_choix'.*propensity="):
        fit(log, policy="uniform")
    assert fit(log, policy="uniform", propensity=()).summary["behavior"] == "estimated"
    assert answer(log) == answer(FULL)


@pytest.mark.parametrize("bad", ["", None, "n/a", "13 March 2024"])
@pytest.mark.parametrize("name", ["timestamp", "Zeit"])
@pytest.mark.parametrize("row", [0, 7])
def test_one_unreadable_time_does_not_hide_the_order(bad, name, row):
    log = BARE.assign(**{name: WHEN.astype(str).astype(object)})[::-1].reset_index(drop=True)
    log.loc[row, name] = bad
    with pytest.raises(UsageError, match=f"Column '{name}'.*time=\\(\\)"):
        fit(log)
    with pytest.raises(UsageError, match=f"row {row + 1} "):
        fit(log, time=name)


def test_an_unreadable_time_is_let_be_where_the_order_is_known_or_it_is_words():
    assert answer(FULL.assign(step=FULL.step.where(FULL.index != 3))) == answer(FULL)
    assert answer(BARE.assign(time="morning")) == answer(BARE)


@pytest.mark.parametrize(
    "times", [WHEN, WHEN.strftime("%d.%m.%Y %H:%M"), FULL.step, 1.7e9 + FULL.index * 7.5]
)
def test_a_time_under_another_name(times):
    log = BARE.assign(wann=times)
    assert answer(log) == answer(BARE)
    for disordered in (log[::-1], log.sample(frac=1, random_state=0)):
        with pytest.raises(UsageError, match="time='wann'"):
            fit(disordered)
        assert answer(disordered, time="wann") == pytest.approx(answer(BARE))


def test_a_reversed_log_without_episodes():
    log = BARE.drop(columns="episode").assign(terminated=ENDED, truncated=CUT, wann=WHEN)[::-1]
    with pytest.raises(UsageError, match="time='wann'"):
        fit(log)
    assert answer(log, time="wann") == RIGHT


def test_many_episodes_of_the_greatest_length_suggest_a_time_limit():
    log = pd.DataFrame({"episode": np.arange(8).repeat([20] * 6 + [3, 9]), "state": 0, "reward": 1})
    with pytest.raises(UsageError, match=r"time_limit=20.*ends='terminated'"):
        fit(log)
    assert fit(log, gamma=1, time_limit=20).value() == pytest.approx(132 / 2)
    assert fit(log, gamma=1, ends="terminated").value() == pytest.approx(132 / 8)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ignore": "statsu"}, "Did you mean status"),
        ({"ignore": "status", "truncated": "status"}, "both"),
        ({"truncated": {"status": "Abruch"}}, "never holds 'Abruch'"),
        ({"reward": {"status": "Ziel"}}, "Only episode"),
        ({"bandit": True, "episode": "episode"}, "Drop episode="),
    ],
)
def test_bad_keywords(keywords, message):
    with pytest.raises(UsageError, match=message):
        fit(BARE.assign(status=STATUS), **keywords)


def test_the_command_takes_marks_and_columns_to_ignore(tmp_path, capsys):
    path = saved_as("csv", BARE.assign(alive=~LAST, cut=CUT * 1), tmp_path)
    flags = ["--ignore", "alive", "--truncated", "cut=1", "--out", str(tmp_path / "fit")]
    main(["fit", str(path), *flags])
    assert f"({CUT.sum()} truncated)" in capsys.readouterr().out


def test_entries_that_are_no_columns_are_listed():
    log = BARE.to_dict("series") | {"size": 6, "info": {}, "names": ["a", "b"], "z": np.array(1)}
    assert answer(log) == answer(BARE) == answer(log, ignore="info") == answer(BARE.to_dict())
    assert fit(log).summary["ignored_columns"] == ["action", "size", "info", "names", "z"]
    for short in ("state", "terminated"):
        with pytest.raises(UsageError, match="one length"):
            fit(log | {short: [0, 1]})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_tensors_as_columns_and_as_cells(device):
    log = {name: torch.tensor(FULL[name].to_numpy(), device=device) for name in FULL}
    log["reward"].requires_grad_()
    log |= {name: torch.stack([log[name]] * 2, 1) for name in ("state", "next_state")}
    cells = {name: list(column) for name, column in log.items()}
    frame = pd.DataFrame({name: np.fromiter(each, object) for name, each in cells.items()})
    for source in (log, cells, frame):
        assert answer(source) == pytest.approx(answer(FULL))


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_printing_suits_any_encoding(encoding, monkeypatch):
    assert repr(fit(FULL, "q_learning")).isascii() and repr(fit(FULL, policy="uniform")).isascii()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), encoding))
    print(fit(BARE.assign(state="東", 価格=1)), flush=True)
    assert rb"\u6771" in output.getvalue()


def test_an_encoding_that_is_a_close_call_is_asked_about(tmp_path):
    log = pd.DataFrame({"episode": range(200), "state": ["España", "niño"] * 100})
    log.assign(action="go", reward=1).to_csv(
        path := tmp_path / "log.csv", encoding="cp1252", index=False
    )
    with pytest.raises(UsageError, match=r"encoding=.*España"):
        fit(path)
    assert fit(path, encoding="cp1252").states == ["España", "niño"]
