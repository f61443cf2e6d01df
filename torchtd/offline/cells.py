"""What the cells of a log's columns mean: labels, numbers, flags and times."""

import re
import unicodedata
import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from torchtd.envs.labels import NONE, meaning, tupled, unwrapped
from torchtd.errors import UsageError

_YES = ("true", "t", "yes", "y", "x", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar")
_NO = ("false", "f", "no", "n", "falsch", "faux", "falso", "onwaar")
_FLAGS = dict.fromkeys(_YES, 1) | dict.fromkeys(_NO, 0)
_NUMBER = {  # by decimal mark, with the other mark, a space or an apostrophe between thousands
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other} '’]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?(?<![-+])"
    )
    for mark, other in (".,", ",.")
}
_ABRIDGED = re.compile(r"\[.*\s\.\.\.\s.*\]", re.DOTALL)
_FORMS = [  # in which spreadsheets and arrays show a number
    (re.compile(r"^\[\s*(.*?)\s*\]$|^(.*?)\s*[$€£¥]$"), r"\1\2"),
    (re.compile(r"^([-(]?)[$€£¥]\s*"), r"\1"),
    (re.compile(r"^\((.+)\)$|^(.+)-$"), r"-\1\2"),
    (re.compile(r"\s*%$"), "e-2"),
]


def distinct(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """(codes [N], the distinct cells), in order of appearance. An empty cell's code is NONE.

    Text is trimmed, and lists are tuples.
    """
    try:
        codes, cells = column.factorize()
    except TypeError:
        codes, cells = column.map(tupled).factorize()
    if isinstance(cells, pd.CategoricalIndex):
        cells = cells.categories[cells.codes]
    cells = cells.to_flat_index()
    if cells.dtype.kind == "O" and (tidy := [*map(_tidy, cells)]) != list(cells):
        merged, cells = pd.Index(tidy, dtype=object, tupleize_cols=False).factorize()
        codes = np.append(merged, NONE)[codes]
    return codes.astype(np.int32), cells


def _tidy(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    # Fixed-width exports pad text with NULs.
    return unicodedata.normalize("NFC", cell.rstrip("\0").strip()) or None


def unify(labels: pd.Index, name: Hashable) -> tuple[np.ndarray, pd.Index]:
    """Merge a file's `labels` that mean the same, such as 2 and 2.0: (codes, those kept)."""
    meanings = pd.Index([*map(meaning, labels)], dtype=object, tupleize_cols=False)
    codes = meanings.factorize()[0]
    kept = labels[np.unique(codes, return_index=True)[1]]
    words: dict[str, str] = {}
    for label in kept:
        if _ABRIDGED.fullmatch(str(label)):
            raise UsageError(
                f"Column {name!r} holds {label!r}, an array that was printed with a part left out. "
                "Save the log with lists in place of arrays."
            )
        word = unicodedata.normalize("NFKC", str(label)).casefold().removesuffix(".")
        if len(word) > 1 and word.isalpha() and words.setdefault(word, label) != label:
            raise UsageError(
                f"Column {name!r} has both {words[word]!r} and {label!r}. If they are one thing, "
                "spell it one way; if they are two, give fit the log as a DataFrame."
            )
    return codes, kept


def numbers(column: pd.Series, decimal: str | None, likely: str | None = None) -> np.ndarray:
    """float64 [N], NaN where a cell is no number.

    The `decimal` mark, if not given, is the one that suits every cell. If both do, it is the
    `likely` one, so long as that needs no marks between thousands.
    """
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    codes, cells = distinct(column)
    texts = [_number_text(cell) if isinstance(cell, str) else "" for cell in cells]
    marks = [m for m in decimal or _NUMBER if all(map(_NUMBER[m].fullmatch, texts))]
    marked = (text for text in texts if "," in text or ("." in text and likely != "."))
    if len(marks) > 1 and (text := next(marked, None)):
        readings = " or ".join(f"{_read(text, mark):g}" for mark in _NUMBER)
        meant = f"Say whether the decimal mark is '.' or ',' with decimal= (--decimal): {readings}"
        require(codes != texts.index(text), column, meant=meant)
    mark = marks[0] if marks else max(decimal or _NUMBER, key=lambda m: _suited(texts, m))
    values = [
        _read(text, mark) if text else _plain_number(cell)
        for text, cell in zip(texts, cells, strict=True)
    ]
    return np.array([*values, np.nan])[codes]


def _suited(texts: list[str], mark: str) -> int:
    return sum(bool(_NUMBER[mark].fullmatch(text)) for text in texts)


def _number_text(cell: str) -> str:
    if cell[-1].isdigit() and cell.isascii() and "$" not in cell:
        return cell
    text = unwrapped(unicodedata.normalize("NFKC", cell)).replace("−", "-")
    for form, plain in _FORMS:
        text = form.sub(plain, text)
    return {"true": "1", "false": "0"}.get(text.lower(), text)


def _read(text: str, mark: str) -> float:
    if not (_NUMBER[mark].fullmatch(text) and re.match(r"\D*(?<![eE])\d", text)):
        return np.nan
    return float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))


def _plain_number(cell: Any) -> float:
    try:
        (number,) = np.ravel(cell)
        return float(number) if not isinstance(number, np.timedelta64 | np.datetime64) else np.nan
    except (TypeError, ValueError):
        return np.nan


def flags(column: pd.Series) -> np.ndarray:
    """bool [N]"""
    if column.dtype == bool:
        return column.to_numpy()
    codes, cells = distinct(column)
    words = [
        _FLAGS.get(unwrapped(str(cell)).lower().removeprefix("np.").strip("_")) for cell in cells
    ]
    as_numbers = numbers(pd.Series(cells), None, ".")
    meanings = [n if word is None else word for word, n in zip(words, as_numbers, strict=True)]
    # An empty cell is a no only in a column that has no other way of saying so.
    values = np.array([*meanings, np.nan if 0 in meanings else 0], float)[codes]
    require((values == 0) | (values == 1), column, "true or false, 1 or 0, yes or no")
    return values == 1


def marked(column: pd.Series, values: Any) -> np.ndarray:
    """bool [N]: where the cell is one of `values`, however it is spelled. None is an empty cell."""

    def key(cell: Any) -> Hashable:
        return meaning({"true": 1, "false": 0, "": None}.get(str(cell).lower(), cell))

    codes, cells = distinct(column)
    keys = [*map(key, cells), None]
    values = list(values) if pd.api.types.is_list_like(values) else [values]
    for value in values:
        if key(value) not in keys:
            raise UsageError(
                f"Column {column.name!r} never holds {value!r}; it has {cells[:10].tolist()}."
            )
    wanted = set(map(key, values))
    return np.array([each in wanted for each in keys])[codes]


def times(column: pd.Series, decimal: str | None) -> list[np.ndarray]:
    """Each way of reading all the cells as times: numbers [N] in their order."""
    return [each for each in partial_times(column, decimal) if not np.isnan(each).any()]


def partial_times(column: pd.Series, decimal: str | None) -> list[np.ndarray]:
    """Each way of reading the cells as times, the fullest first: ranks [N], NaN if unread.

    There are two where a date such as 01/02/2024 could have its day or its month first.
    """
    if column.dtype.kind in "biufmM":
        return [column.rank(method="dense").to_numpy(float, na_value=np.nan)]
    codes, cells = distinct(column)
    texts = pd.Series(cells.astype(str))
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        if pd.to_numeric(texts.head(10).str.replace(",", "."), errors="coerce").isna().mean() < 0.5:
            marked = texts.str.replace(",", ".") if decimal != "." else texts
            readings = [pd.to_numeric(marked, errors="coerce")]
        elif not texts.head(10).str.match(r"\d{4}\D").mean() < 0.5:
            readings = [pd.to_datetime(texts, "coerce", utc=True, format="ISO8601")]
        else:
            # pandas takes `dayfirst` as a wish, and swaps the two where it must.
            readings, lead = [], pd.to_numeric(texts.str.extract(r"^(\d\d?)[-/.]\d")[0])
            for part in ("month", "day"):
                dates = pd.to_datetime(texts, "coerce", part == "day", utc=True)
                readings.append(dates.where(lead.isna() | (lead == getattr(dates.dt, part))))
    readings.sort(key=lambda each: -each.count())
    return [np.append(each.rank(method="dense"), np.nan)[codes] for each in readings]


def unreadable_time(column: pd.Series, decimal: str | None) -> str:
    """Words for the first cell that is no time."""
    cell = column.iloc[[np.isnan(partial_times(column, decimal)[0]).argmax()]]
    return f"row {cell.index[0] + 1} {_content(cell)}"


def _content(cell: pd.Series) -> str:
    return "is empty" if distinct(cell)[0][0] == NONE else f"holds {cell.tolist()[0]!r}"


def require(good: np.ndarray, column: pd.Series, expected: str = "", meant: str = "") -> None:
    if not good.all():
        cell = column.iloc[[good.argmin()]]
        raise UsageError(
            f"Column {column.name!r} {_content(cell)} in row {cell.index[0] + 1} (the first below "
            f"the header is row 1). {meant or f'It must be {expected}'}."
        )
