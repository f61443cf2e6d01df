"""A log as checked arrays, with the user's labels turned into numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torchtd.errors import UsageError
from torchtd.offline.sources import Columns, load

NONE = -1  # in place of a label that is not given
_DECIMAL_COMMA = r"[+-]?(0,\d+|\d+,(\d{1,2}|\d{4,}))"
_FLAGS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], 1),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0"], 0),
}


@dataclass(frozen=True)
class Log:
    """N steps, episode after episode, each in time order. Episode e starts at step `first[e]`."""

    first: np.ndarray  # int64 [E + 1]
    state: np.ndarray  # int32 [N]
    action: np.ndarray  # int32 [N], all 0 for prediction
    reward: np.ndarray  # float64 [N]
    next_state: np.ndarray  # int32 [N], NONE after termination and where the log does not say
    terminated: np.ndarray  # bool [N]
    states: pd.DataFrame  # the label of each number, in one column or several
    actions: pd.DataFrame

    def ends_surely(self) -> bool:
        """Whether every episode runs unbroken to a termination."""
        onward = self.terminated | (self.next_state == np.roll(self.state, -1))
        return bool(onward.all() and self.terminated[self.first[1:] - 1].all())


def read_log(source: Any, columns: Columns, needs_order: bool) -> Log:
    """`needs_order` demands unbroken episodes even where each row names its next state."""
    frame, found = load(source, columns)
    used = list(dict.fromkeys(name for names in found.values() for name in names))
    frame = frame[used].reset_index(drop=True)
    blank = np.logical_and.reduce([_is_empty(frame[name]) for name in used])
    frame = frame[~blank] if blank.any() else frame
    if frame.empty:
        raise UsageError("The log has no rows. Give it one for each step.")
    for name in (name for role in ("episode", "state", "action") for name in found.get(role, [])):
        _require(~_is_empty(frame[name]), frame[name], "a label")

    reward = _rewards(frame[found["reward"][0]])
    terminated = _flags(frame[found["terminated"][0]])
    ended = (
        terminated | _flags(frame[found["truncated"][0]]) if "truncated" in found else terminated
    )
    episode, _ = _number(frame[found["episode"]])
    action, actions = np.zeros(len(frame), np.int32), pd.DataFrame()
    if "action" in found:
        action, actions = _number(frame[found["action"]])
    named, successors = np.zeros(len(frame), bool), None
    if "next_state" in found:
        named = ~np.logical_or.reduce(
            [terminated, *(_is_empty(frame[n]) for n in found["next_state"])]
        )
        successors = frame.loc[named, found["next_state"]]
    numbers, states = _number(frame[found["state"]], successors)
    next_state = np.full(len(frame), NONE, np.int32)
    state, next_state[named] = numbers[: len(frame)], numbers[len(frame) :]

    order = np.argsort(episode, kind="stable")
    first = np.append(0, np.bincount(episode).cumsum())
    steps = (column[order] for column in (state, action, reward, next_state, terminated))
    log = Log(first, *steps, states, actions)  # type: ignore[call-arg, arg-type]
    _link(log, ended[order], frame.index.to_numpy()[order] + 1, needs_order)
    return log


def _link(log: Log, ended: np.ndarray, row: np.ndarray, needs_order: bool) -> None:
    """Fill in next states from the rows that follow, and check those that were given."""
    goes_on = np.ones(len(ended), bool)
    goes_on[log.first[1:] - 1] = False
    following, unnamed = np.roll(log.state, -1), (log.next_state == NONE) & ~log.terminated
    needs_order = needs_order or bool((unnamed & goes_on).any())
    if needs_order and (late := goes_on & ended).any():
        raise UsageError(
            f"The episode that ends in row {row[late.argmax()]} goes on in row "
            f"{row[late.argmax() + 1]}. Give each episode its own label, and keep rows in order."
        )
    goes_on &= ~ended
    np.copyto(log.next_state, following, where=goes_on & unnamed)
    broken = goes_on & (log.next_state != following)
    if not needs_order:
        # A gap does no harm, but a next state that no row starts from is probably misspelled.
        broken &= log.next_state > log.state.max()
    if broken.any():
        at = broken.argmax()
        raise UsageError(
            f"Row {row[at]} leads to state {label(log.states, log.next_state[at])!r}, but its "
            f"episode goes on in row {row[at + 1]} from {label(log.states, following[at])!r}. "
            "Spell each state one way, keep rows in order, and start a new episode after a gap."
        )


def label(labels: pd.DataFrame, number: int) -> Any:
    """One label as plain Python: a tuple if it has several columns."""
    parts = next(labels.iloc[[number]].itertuples(index=False, name=None))
    return parts if len(parts) > 1 else parts[0]


def _number(
    labels: pd.DataFrame, more: pd.DataFrame | None = None
) -> tuple[np.ndarray, pd.DataFrame]:
    """Number the rows of `labels` and then of `more` by first appearance: (int32, the labels)."""
    numbers = np.zeros(0, np.int32)
    distinct: dict[Any, pd.Index] = {}
    for at, name in enumerate(labels.columns):
        codes, values = _factorize(labels[name])
        if more is not None and len(more):
            later_codes, later = _factorize(more.iloc[:, at])
            # Empty cells turn a column of whole numbers into floats.
            if values.dtype.kind in "iu" and later.dtype.kind == "f" and (later % 1 == 0).all():
                later = later.astype(values.dtype)
            merged, values = values.append(later).factorize()
            codes = np.append(codes, merged[-len(later) :].astype(np.int32)[later_codes])
        if at:
            codes, pairs = pd.factorize(numbers.astype(np.int64) * len(values) + codes)
            distinct = {key: part[pairs // len(values)] for key, part in distinct.items()}
            values = values[pairs % len(values)]
        numbers, distinct[name] = codes.astype(np.int32, copy=False), values
    return numbers, pd.DataFrame(distinct).infer_objects()


def _factorize(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    try:
        codes, values = column.factorize(use_na_sentinel=False)
    except TypeError as error:
        raise UsageError(
            f"Column {column.name!r} holds lists or arrays. Use tuples, numbers or text."
        ) from error
    if isinstance(values, pd.CategoricalIndex) and not values.hasnans:
        values = values.categories[values.codes]
    return codes.astype(np.int32), values.to_flat_index()


def _is_empty(column: pd.Series) -> np.ndarray:
    empty = column.isna()
    return (empty | column.isin([""]) if column.dtype.kind == "O" else empty).to_numpy(bool)


def _rewards(column: pd.Series) -> np.ndarray:
    cells = column
    if column.dtype.kind == "O":
        texts = pd.Series(_factorize(column.dropna())[1]).astype(str).str.strip()
        # 1,500 could be either, but a column with 1,5 and no point has decimal commas.
        if texts.str.fullmatch(_DECIMAL_COMMA).any() and not texts.str.contains(r"\.").any():
            cells = column.astype(str).str.replace(",", ".")
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    is_time = column.dtype.kind in "mM"  # which pandas would count in its own units
    _require(np.isfinite(numbers) & (not is_time), column, "a finite number, such as -1.5")
    return numbers


def _flags(column: pd.Series) -> np.ndarray:
    codes, values = _factorize(column)
    words = ["" if pd.isna(value) else str(value).strip().lower() for value in values]
    # An empty cell is a no only in a column that has no other way of saying so.
    meanings = _FLAGS if 0 in map(_FLAGS.get, words) else _FLAGS | {"": 0}
    flags = np.array([meanings.get(word, NONE) for word in words], np.int8)[codes]
    _require(flags != NONE, column, "true or false, 1 or 0, yes or no")
    return flags == 1


def _require(good: np.ndarray, column: pd.Series, expected: str) -> None:
    if not good.all():
        cell = column.iloc[[good.argmin()]]
        content = "is empty" if _is_empty(cell)[0] else f"holds {cell.tolist()[0]!r}"
        raise UsageError(
            f"Column {column.name!r} {content} in row {cell.index[0] + 1} (the first below the "
            f"header is row 1). It must be {expected}."
        )
