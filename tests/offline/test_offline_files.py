"""Reading logs as people save them, and writing results without losing any."""

import csv
import json

import duckdb
import numpy as np
import pandas as pd
import pytest

from torchtd.cli import main
from torchtd.errors import UsageError
from torchtd.offline import fit

CLEAN = """episode,state,action,reward,next_state,terminated
1,007,go,-1.5,7,false
2,007,quit,-4,end,true
1,7,go,2,NA,false
1,NA,#1,0.25,end,true
"""


@pytest.fixture
def saved(tmp_path):
    def save(text, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode())
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("episode,state", "EPISODE, State").replace("next_state", "Next State"),
        CLEAN.replace("false\n", "false\n\n,,,,,\n"),
        CLEAN.replace("true", "Yes").replace("false", "0"),
        CLEAN.replace("false", "").replace("end,", ","),
        "Exported steps\n\n" + CLEAN,
        "Exported steps,,,,,\n,,,,,\nBy episode,,,,,\n" + CLEAN,
        CLEAN.replace(",", ", "),
        CLEAN.replace("1,007", "1,007\0\0"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace("false", "no").replace("end", "(1, 2, 3, 4, 5, 6, 7, 8)"),
    ],
)
def test_dialects_give_the_clean_result(saved, text):
    result = fit(saved(text), "q_learning", gamma=1)
    assert result.policy[["state", "action", "value"]].to_numpy().tolist() == [
        ["007", "go", 0.75],
        ["7", "go", 2.25],
        ["NA", "#1", 0.25],
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("reward", "pay", "no column 'reward'"),
        (",2,", ",,", "'reward' is empty in row 3"),
        (",2,", ",two,", "'reward' holds 'two' in row 3"),
        (",2,", ",inf,", "'reward' holds inf in row 3"),
        (",2,NA,false", "", "'reward' is empty in row 3"),
        ("NA,false", "NA,false,5", "Row 3 of .* more cells than the header"),
        ("1,7,", "1,,", "'state' is empty in row 3"),
        ("NA,false", "NA,maybe", "'terminated' holds 'maybe' in row 3"),
        ("NA,false", "NA,", "'terminated' is empty in row 3"),
        ("2,007", "1,007", "ends in row 2 goes on in row 3"),
        (",7,false", ",8,false", "Row 1 leads to state '8'"),
        (CLEAN[CLEAN.index("1") :], "", "no rows"),
    ],
)
def test_faults_are_named_with_their_row(saved, old, new, message):
    with pytest.raises(UsageError, match=message):
        fit(saved(CLEAN.replace(old, new)), "mc")


def test_next_states_spelled_as_floats_are_not_taken_for_new_states(saved):
    text = "episode,state,reward,next_state,terminated\n1,1,0,2.0,0\n1,2,1,,1\n"
    assert fit(saved(text), gamma=1).values.state.tolist() == ["1", "2"]
    values = fit(pd.read_csv(saved(text)), gamma=1).values
    assert values.state.dtype == np.int64
    assert values.value.tolist() == [1, 1]


def test_a_name_is_not_a_pattern_or_a_column(saved, tmp_path):
    saved(CLEAN.replace("0.25", "9"), "reward=5/log1.csv")
    for name in ("log[1].csv", "log*.csv", "it's.csv"):
        assert fit(saved(CLEAN, f"reward=5/{name}")).value("NA") == 0.25
    with pytest.raises(UsageError, match="no file"):
        fit(tmp_path / "absent.csv")
    with pytest.raises(UsageError, match="Cannot read"):
        fit(saved(CLEAN, "log.parquet"))


def test_labels_in_several_columns_with_the_users_names(tmp_path):
    log = pd.DataFrame(
        [("u", 1, "007", 1, "a", 1, 0, 1, "007", 2), ("u", 1, "007", 2, "b", 5, 1, 1, None, None)],
        columns=["user", "day", "shop", "value", "do", "pay", "done", "size", "next_shop", "to"],
    )
    duckdb.from_df(log).write_parquet(str(tmp_path / "log.parquet"))
    names = {"episode": ["user", "day"], "state": ["shop", "value"], "action": ["do", "size"]}
    names |= {"reward": "pay", "terminated": "done", "next_state": ["next_shop", "to"]}
    for source in (log, tmp_path / "log.parquet"):
        result = fit(source, "q_learning", gamma=1, **names)
        assert list(result.values)[:3] == ["shop", "state_value", "value"]
        assert (result.value(("007", 1)), result.action(("007", 2))) == (6, ("b", 1))
    with pytest.raises(UsageError, match=r"include \('007', 1\)"):
        result.value((7, 1))


def test_a_truncation_flag_is_no_termination_and_no_bridge():
    log = pd.DataFrame({"episode": 1, "state": ["A", "B"], "reward": 1, "terminated": [0, 1]})
    with pytest.raises(UsageError, match="ends in row 1"):
        fit(log.assign(truncated=[1, 0]))
    assert fit(log.assign(truncated=[0, 1]), gamma=1).value("A") == 2


def test_csv_escapes_formulas_and_parquet_is_exact(tmp_path):
    labels = ["+2e3", "-1+1", "-5", "007", "=1+1", "@x", "a\r=b"]
    log = pd.DataFrame({"state": labels, "episode": range(7), "reward": -1, "terminated": 1})
    result = fit(log.assign(action="=go"), "q_learning", out=tmp_path)
    assert result.values.state.tolist() == labels
    assert duckdb.read_parquet(str(tmp_path / "policy.parquet")).df().state.tolist() == labels
    with open(tmp_path / "policy.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["state"] for row in rows] == ["+2e3", "'-1+1", "-5", "007", "'=1+1", "'@x", "a\r=b"]
    assert {(row["action"], row["value"]) for row in rows} == {("'=go", "-1.0")}


def test_results_are_never_overwritten(saved, tmp_path):
    path = saved(CLEAN)
    fit(path, out=tmp_path)
    before = (tmp_path / "values.csv").read_bytes()
    with pytest.raises(UsageError, match="already holds"):
        fit(path, "mc", gamma=0.1, out=tmp_path)
    with pytest.raises(UsageError, match="Cannot write"):
        fit(path, out=path / "inside")
    assert (tmp_path / "values.csv").read_bytes() == before


def test_the_command_saves_under_runs_and_the_library_nowhere(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    path = saved(CLEAN.replace("reward", "pay"))
    fit(path, reward="pay")
    assert list(tmp_path.iterdir()) == [path]
    main(["fit", "log.csv", "--algo", "q_learning", "--reward", "pay", "--n-envs", "50"])
    (folder,) = (tmp_path / "runs").iterdir()
    assert folder.name in capsys.readouterr().out
    assert json.loads((folder / "summary.json").read_text())["n_envs"] == 50
    assert (folder / "values.csv").read_text().startswith("state,value,low,high,visits\n007,")
    with pytest.raises(SystemExit) as stopped:
        main(["fit", "log.csv"])
    assert stopped.value.code == 2


def test_binned_labels_are_saved_and_times_are_no_rewards(tmp_path):
    log = pd.DataFrame({"episode": [1, 2], "state": pd.cut([1, 3], [0, 2, 4]), "terminated": 1})
    assert fit(log.assign(reward=[5, 6]), out=tmp_path).value(pd.Interval(2, 4)) == 6
    saved = duckdb.read_parquet(str(tmp_path / "values.parquet")).df()
    assert saved.state.tolist() == ["(0, 2]", "(2, 4]"]
    with pytest.raises(UsageError, match="'reward' holds Timedelta"):
        fit(log.assign(reward=pd.Timedelta(seconds=1)))


def test_a_comma_that_could_mark_thousands_is_refused(saved):
    with pytest.raises(UsageError, match="'reward' holds '1,500' in row 1"):
        fit(saved("episode;state;reward;terminated\n1;A;1,500;true\n"))


def test_rows_longer_than_the_header_lose_no_cells(saved):
    with pytest.raises(UsageError, match="more cells than the header"):
        fit(saved("episode,state,terminated,reward\n1,a,1,1,5\n2,b,1,2,75\n"))


def test_tuples_in_a_tab_separated_file_stay_whole(saved):
    rows = "".join(f"{episode}\t(0, 1, 2, 3, 4)\t1\tTrue\n" for episode in range(50))
    assert fit(saved("episode\tstate\treward\tterminated\n" + rows)).value("(0, 1, 2, 3, 4)") == 1


def test_abandoning_is_worse_than_a_long_way_round_that_no_one_episode_shows():
    rows = [(0, "s", "quit", -1, "z", False)]
    rows += [(1 + step // 3, "s", "go", -1, "s", False) for step in range(300)]
    rows += [(200 + episode, "s", "go", -1, "end", True) for episode in range(30)]
    log = pd.DataFrame(rows, columns=CLEAN.split()[0].split(","))
    result = fit(log, "model_optimum", gamma=1)
    assert (result.action("s"), result.value("s")) == ("go", pytest.approx(-330 / 30))
    assert fit(log, "q_learning", gamma=1).action("s") == "go"
