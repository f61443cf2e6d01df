"""Putting a log's rows in time order."""

import numpy as np
import pandas as pd

from torchtd.errors import UsageError
from torchtd.offline import cells
from torchtd.offline.sources import Rows


def by_time(rows: Rows, episode: np.ndarray | None) -> np.ndarray | None:
    """The order of the rows by episode, and then by the time columns that were named."""
    if "time" not in rows.found:
        return None
    names, keys = rows.found["time"], []
    episode = np.zeros(len(rows.frame), np.int32) if episode is None else episode
    for name in names:
        if not (readings := cells.times(rows.frame[name], rows.decimal)):
            raise UsageError(
                f"Column {name!r} must hold a number in each row, or dates in one form: "
                f"{cells.unreadable_time(rows.frame[name], rows.decimal)}."
            )
        if len(readings) > 1 and np.ptp([np.lexsort([t, episode]) for t in readings], 0).any():
            raise UsageError(
                f"The dates in column {name!r} could have the day or the month first, which order "
                "the rows differently. Write them like 2024-01-31."
            )
        keys.append(readings[0])
    # Episodes go in order of their beginnings, so that the order of the rows counts for nothing.
    begins = pd.Series(keys[0]).groupby(episode).transform("min")
    order = np.lexsort([*keys[::-1], episode, begins])
    inside = np.diff(episode[order]) == 0
    tied = inside & np.all([np.diff(key[order]) == 0 for key in keys], axis=0)
    shuffled = episode[order][1:][inside & (np.diff(order) < 0)]
    if (unsure := tied & np.isin(episode[order][1:], shuffled)).any():
        one, other = rows.frame.index[order[unsure.argmax() :][:2]] + 1
        raise UsageError(
            f"Rows {one} and {other} have the same time, in an episode that is out of order, so "
            "either could be first. Add a column that settles it to time=, or name episode=."
        )
    return order


def require_order(rows: Rows, first: np.ndarray, linked: bool) -> bool:
    """A column that only looks like a time must not reorder the rows, nor be overruled by them.

    Rows are `linked` if each step's next state shows that the right row follows it. Returns
    whether that or a time shows their order.
    """
    ordered = linked
    for name in rows.found["time"]:
        readings = cells.times(column := rows.frame[name], rows.decimal)
        # Words alone, such as the steps of a checkout, are no times.
        if (
            not (readings or linked)
            and cells.distinct(column)[1].astype(str).str.contains(r"\d").any()
        ):
            raise UsageError(
                f"Column {name!r} cannot be read in full, so it cannot show that the rows are in "
                f"order: {cells.unreadable_time(column, rows.decimal)}. Mend it and give "
                f"time={name!r} (--time), or give time=() (--time alone) to take the rows as they "
                "stand."
            )
        early = [_inside(np.diff(t) < 0, first) for t in readings]
        if early and all(map(len, early)):
            raise UsageError(
                f"Row {rows.frame.index[early[0][0]] + 1} has an earlier {name!r} than the step "
                f"before it. Give time={name!r} (--time) to order the rows by it, or time=() "
                "(--time alone) to take them as they stand."
            )
        ordered |= any(not len(_inside(np.diff(t) <= 0, first)) for t in readings)
    return ordered


def _inside(between: np.ndarray, first: np.ndarray) -> np.ndarray:
    """The steps that follow where `between` [N - 1] is set, but for each episode's `first`."""
    return np.setdiff1d(np.flatnonzero(between) + 1, first, assume_unique=True)
