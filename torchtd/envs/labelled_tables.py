"""Policies and tables of values that are given by their labels: mappings, pandas objects, files."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import chardet
import numpy as np
import pandas as pd

from torchtd import checks
from torchtd.envs.labels import NONE, flattened_label, listed, meaning, numbers_in
from torchtd.envs.spaces import Codec, Codecs
from torchtd.errors import UsageError
from torchtd.files import PathLike, from_spreadsheet

_FAR = 1e30  # in place of an outer bin's missing edge

_HEADER = re.compile(r'(?im)^("?step"?)?[,;\t]?"?(state|observation)"?[,;\t] *"?action\b')


class Entries(NamedTuple):
    """A table as a list of its entries, [n] each."""

    state: list[Any]
    action: list[Any]  # None where a number is for the state as a whole
    number: np.ndarray  # a probability or a value; NaN where it is blank
    step: np.ndarray | None = None  # if the table depends on the step of the episode


def read_file(path: PathLike) -> Any:
    """An array from .npy, a list or a mapping from JSON, or else a DataFrame from CSV."""
    path = Path(path).expanduser()
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, allow_pickle=False)
        content = path.read_bytes()
        if path.suffix.lower() == ".json":
            return json.loads(content)
        text = content.decode(chardet.detect(content)["encoding"] or "utf-8")
        header = _HEADER.search(text)  # which may have a title above it
        lines = io.StringIO(text[header.start() if header else 0 :], "")
        cells = pd.read_csv(
            lines, sep=None, engine="python", dtype=str, na_filter=False, skipinitialspace=True
        )
    except Exception as error:  # each of the three parsers has kinds of its own
        raise UsageError(
            f"Cannot read a table from {path}: {error}. Give a CSV, JSON or .npy file."
        ) from error
    cells = cells[(cells != "").any(axis=1)].map(from_spreadsheet)
    # pandas writes its index as a first column, which has no name unless it was given one.
    if _named(cells, "action|state|obs"):
        return cells.set_index(cells.columns[0]) if _named(cells, "unnamed: 0$") else cells
    return cells.set_index(cells.columns[0])


def entries_of(table: Any, is_policy: bool, codecs: Codecs | None = None) -> Entries:
    """From a mapping, a Series or a DataFrame. `codecs` settle forms that could mean two things."""
    if isinstance(table, pd.DataFrame):
        return _from_frame(table, is_policy, codecs)
    found = [each for key, row in table.items() for each in _row(key, row, is_policy, codecs)]
    if not found:
        raise UsageError("The table is empty.")
    states, actions, numbers = map(list, zip(*found, strict=True))
    return Entries(states, actions, _numbers(numbers))


def laid_out(entries: Entries, codecs: Codecs, name: str) -> np.ndarray:
    """The numbers as float64 [steps or 1, rows, A], with NaN where none is given."""
    observations, actions = codecs
    steps = np.zeros(len(entries.number), int) if entries.step is None else entries.step
    rows = numbers_in(observations, entries.state, f"{name}'s state")
    whole_row = np.array([action is None for action in entries.action])
    columns = np.full(len(rows), actions.size)
    named = [action for action in entries.action if action is not None]
    columns[~whole_row] = numbers_in(actions, named, f"{name}'s action")
    # What has no place goes to a spare last row, and numbers for a whole row to a spare column.
    table = np.full((steps.max() + 1, observations.size + 1, actions.size + 2), np.nan)
    table[steps, rows, columns] = entries.number
    kept = table[steps, rows, columns]
    differs = (kept < entries.number) | (kept > entries.number)  # and a blank differs from nothing
    if (twice := differs & (rows != NONE) & (columns != NONE)).any():
        raise UsageError(f"{name} gives state {entries.state[twice.argmax()]!r} twice.")
    own, for_all = table[:, :-1, :-2], table[:, :-1, -2:-1]
    return np.where(np.isnan(own), for_all, own)


def _row(key: Any, row: Any, is_policy: bool, codecs: Codecs | None) -> Iterator[tuple]:
    """The (state, action, number) of each entry under one key of a mapping."""
    several_parts = codecs is None or codecs[1].n_numbers > 1 or codecs[1].space.shape
    if isinstance(row, Mapping | pd.Series) and not (codecs and _is_dict_action(row, codecs[1])):
        yield from ((key, action, number) for action, number in row.items())
    elif codecs and np.ndim(row) == 1 and not (is_policy and several_parts):
        if len(row) != codecs[1].size:
            raise UsageError(
                f"State {key!r} has {len(row)} numbers, and there are {codecs[1].size} actions."
            )
        labels = codecs[1].labels(np.arange(len(row)))
        yield from ((key, *each) for each in zip(labels, checks.to_numpy(row), strict=True))
    elif codecs and (pair := _as_pair(key, codecs)):
        yield *pair, row
    else:
        yield (key, row, 1.0) if is_policy else (key, None, row)


def _is_dict_action(row: Any, actions: Codec) -> bool:
    return isinstance(actions.space, Mapping) and set(row.keys()) == set(actions.space)


def _as_pair(key: Any, codecs: Codecs) -> tuple[Any, Any] | None:
    """A key with too many parts for a state is a state and an action."""
    parts = meaning(key)
    if hasattr(codecs[0].space, "labels") or not isinstance(parts, tuple):
        return None
    flat, n = flattened_label(parts), codecs[0].n_numbers
    if len(flat) != n + codecs[1].n_numbers:
        return None
    state, action = (own[0] if len(own) == 1 else tuple(own) for own in (flat[:n], flat[n:]))
    return state, action


def _from_frame(frame: pd.DataFrame, is_policy: bool, codecs: Codecs | None) -> Entries:
    """A line for each state and action, or else a line for each state and a column an action."""
    action, step = _named(frame, "action"), _named(frame, "step$")
    state = _named(frame, "state|obs")
    number = _named(frame, "prob(ability)?$" if is_policy else "(q|q.?value|value)$")
    if action:
        before = [
            name for name in frame.columns[: list(frame).index(action[0])] if name not in step
        ]
        state = before if before and (codecs is None or not state) else state
        step = [name for name in step if name not in state]
    states = _states(frame[state], codecs) if state else list(frame.index)
    if not len(frame):
        raise UsageError("The table has no rows.")
    if not action:
        rest = frame.drop(columns=state).set_axis(range(len(frame)))
        if rest.shape[1] == 1 and not (codecs and codecs[1].size == 1):
            entries = entries_of(rest.iloc[:, 0], is_policy)
            return entries._replace(state=states)
        repeated = [each for each in states for _ in rest.columns]
        return Entries(repeated, [*rest.columns] * len(states), _numbers(rest.to_numpy().ravel()))
    if not (number or is_policy):
        raise UsageError("A table with a column `action` needs its values in a column `q`.")
    numbers = _numbers(frame[number[0]]) if number else np.ones(len(frame))
    return Entries(states, listed(frame[action]), numbers, _steps(frame[step[0]]) if step else None)


def _named(frame: pd.DataFrame, beginning: str) -> list[Any]:
    return [name for name in frame if re.match(beginning, str(name).strip().lower())]


def _states(columns: pd.DataFrame, codecs: Codecs | None) -> list[Any]:
    """Each line's state. A bin, which has a column for each edge, stands for a point inside it."""
    lows = _named(columns, "observation.*_low$")
    if not lows:
        return listed(columns)
    mismatch = UsageError("This table is over bins. Give the env, and the bins, that it came from.")
    given = _numbers(columns.to_numpy().ravel()).reshape(columns.shape)
    at = columns.columns.get_indexer(lows)
    points = given.copy()
    points[:, at] = (given[:, at].clip(-_FAR) + given[:, at + 1].clip(max=_FAR)) / 2
    states = listed(pd.DataFrame(np.delete(points, at + 1, 1)))
    if (
        codecs is None
        or not codecs[0].bins
        or len(columns.columns) != codecs[0].n_numbers + len(at)
    ):
        raise mismatch
    own = pd.DataFrame(codecs[0].columns("", numbers_in(codecs[0], states, "The table's state")))
    if own.shape != given.shape or not np.allclose(own.to_numpy(float), given, 1e-5, 1e-9):
        raise mismatch
    return states


def _steps(column: pd.Series) -> np.ndarray:
    steps = _numbers(column)
    if not np.array_equal(distinct := np.unique(steps), np.arange(len(distinct))):
        raise UsageError("The column `step` must count an episode's steps from 0, without gaps.")
    return steps.astype(int)


def _numbers(cells: Any) -> np.ndarray:
    cells = [np.nan if isinstance(cell, str) and not cell.strip() else cell for cell in cells]
    try:
        return np.fromiter(map(float, cells), np.float64, len(cells))
    except (TypeError, ValueError) as error:
        raise UsageError(f"The table must hold numbers, written like 0.25: {error}.") from error
