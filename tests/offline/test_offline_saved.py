"""A saved fit opens whole or is refused, with the name of the file at fault."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import torchtd
from torchtd import UsageError, fit

LOG = pd.DataFrame(
    {"episode": range(6), "state": "s", "action": list("aaabbb"), "reward": range(6)}
)
DATA = ["values.parquet", "policy.parquet", "q.parquet", "model.safetensors", "summary.json"]
HERE = Path(__file__).parent


@pytest.mark.parametrize("name", [*DATA, "checksums.json"])
def test_a_flipped_bit_a_lost_file_and_another_fits_file(name, tmp_path):
    fit(LOG, "q_learning", out=tmp_path / "own")
    fit(LOG.assign(reward=-1), "q_learning", out=tmp_path / "other")
    good, random = (tmp_path / "own" / name).read_bytes(), np.random.default_rng(0)
    damaged = [(tmp_path / "other" / name).read_bytes(), b"", b"[]"]
    for at in random.integers(len(good), size=20):
        damaged.append(good[:at] + bytes([good[at] ^ 0x80]) + good[at + 1 :])
    for content in damaged:
        (tmp_path / "own" / name).write_bytes(content)
        with pytest.raises(UsageError, match=name):
            torchtd.load(tmp_path / "own")
    (tmp_path / "own" / name).unlink()
    with pytest.raises(UsageError, match=name):
        torchtd.load(tmp_path / "own")


def test_an_edited_summary_and_an_added_table_are_refused(tmp_path):
    fit(LOG, out=tmp_path)
    text = (tmp_path / "summary.json").read_text()
    (tmp_path / "summary.json").write_text(text.replace("0.99", "0.98"))
    with pytest.raises(UsageError, match=r"summary\.json"):
        torchtd.load(tmp_path)
    (tmp_path / "summary.json").write_text(text)
    shutil.copy(HERE / "second_release" / "policy.parquet", tmp_path)
    with pytest.raises(UsageError, match=r"policy\.parquet"):
        torchtd.load(tmp_path)


def test_csv_copies_and_line_ends_are_free_to_change(tmp_path):
    saved = fit(LOG, "q_learning", out=tmp_path)
    (tmp_path / "values.csv").unlink()
    (tmp_path / "policy.csv").write_text("notes")
    for path in tmp_path.glob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert torchtd.load(tmp_path).summary == saved.summary


def test_a_fit_of_the_second_release_opens_whole():
    opened = torchtd.load(HERE / "second_release")
    assert (opened.value("new"), opened.action("regular"), len(opened.q)) == (11, "email", 4)
    assert torchtd.solve(opened, gamma=1).start_value == pytest.approx(11)
    assert "start value" in repr(opened) and "start value" in opened._repr_html_()


@pytest.mark.parametrize("release", ["first_release", "second_release"])
def test_an_earlier_fit_can_be_saved_again_and_misses_a_lost_file(release, tmp_path):
    opened = torchtd.load(HERE / release)
    opened.save(tmp_path / "again")
    assert repr(torchtd.load(tmp_path / "again")) == repr(opened)
    for name in (name for name in DATA if (HERE / release / name).exists()):
        shutil.copytree(HERE / release, tmp_path / name, ignore=shutil.ignore_patterns(name))
        with pytest.raises(UsageError, match=f"{name} is missing"):
            torchtd.load(tmp_path / name)
