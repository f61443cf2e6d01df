"""From a log's rows to its steps, episode after episode."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from torchtd.envs.labels import NONE, ONLY_STATE, in_order
from torchtd.errors import UsageError, unknown
from torchtd.offline import cells, endings, ordering, unused
from torchtd.offline.columns import Columns, Layout, plain
from torchtd.offline.log import Log
from torchtd.offline.sources import Rows, Source, load

_NOTHING = {"none", "nan", "null", "na", "n/a", "<na>"}  # as a next state that no row starts from
_ABBREVIATIONS = {"term": "terminated", "trunc": "truncated"}


def read_log(source: Source, layout: Layout, skipped: Iterable[str], needs_order: bool) -> Log:
    """Roles in `skipped` are not read. `needs_order` demands unbroken episodes."""
    for keyword, choices in {"ends": ("terminated", "truncated"), "decimal": (".", ",")}.items():
        if layout.get(keyword) not in (None, *choices):
            raise unknown(keyword, layout.get(keyword), choices)
    columns = Columns(layout, skipped)
    rows = _without_blanks(_with_abbreviations(load(source, columns, layout), columns))
    frame, found = rows.frame, rows.found
    bandit, episode = bool(layout.get("bandit")), None
    if not bandit:
        episode = _episodes(rows, columns)
    order = ordering.by_time(rows, episode) if "time" in columns.named else None
    if order is None and episode is not None and (np.diff(episode) < 0).any():
        order = np.argsort(episode, kind="stable")
    if order is not None:
        frame, episode = frame.iloc[order], None if episode is None else episode[order]
        rows = rows._replace(frame=frame)

    def flags(role: str) -> np.ndarray:
        if role not in found:
            return np.full(len(frame), bandit and role == "terminated")
        if role in columns.marks:
            return cells.marked(frame[found[role][0]], *columns.marks[role].values())
        return cells.flags(frame[found[role][0]])

    def read(role: str, good: Any, expected: str) -> np.ndarray:
        values = cells.numbers(column := frame[found[role][0]], layout.get("decimal"), rows.decimal)
        cells.require(good(values), column, expected)
        return values

    reward, propensity = read("reward", np.isfinite, "a finite number, such as -1.5"), None
    if "propensity" in found:
        propensity = read("propensity", lambda p: (p > 0) & (p <= 1 + 1e-6), "above 0, up to 1")
    terminated, truncated = flags("terminated"), flags("truncated")
    if endings.is_done(rows):
        terminated = terminated & ~truncated
    (state, next_state), states = _number(rows, "state", "next_state")
    if "state" not in found:
        states = pd.DataFrame({"state": [ONLY_STATE]})
    (action, _), actions = _number(rows, "action")

    ended = terminated | truncated
    if "episode" in columns.marks:
        last = np.roll(flags("episode"), -1)
    elif episode is None:
        last = ended | ((next_state != NONE) & (next_state != np.roll(state, -1)))
    else:
        last = episode != np.roll(episode, -1)
    first = np.flatnonzero(np.concatenate([[True], last[:-1], [True]]))
    log = Log(
        first, state, action, reward, next_state, terminated.copy(), propensity, states, actions
    )
    ordered = bool(((last | ended)[:-1] | (next_state[:-1] == state[1:])).all())
    if "time" in found and "time" not in columns.named:
        ordered = ordering.require_order(rows, first, ordered)
    unused.require_harmless(rows, columns, layout, log, ended, ordered)
    endings.settle(log, rows, ended, layout)
    _link(log, ended, frame.index, needs_order)
    log.columns = {role: [*map(str, names)] for role, names in found.items()}
    others = [name for name in rows.header if name not in frame and name != ""]
    log.ignored = [*map(str, [*others, *rows.not_columns])]
    return log


def _with_abbreviations(rows: Rows, columns: Columns) -> Rows:
    """`term` and `trunc` are the flags if they hold flags. A loan or a school has terms too."""
    for at, name in enumerate(rows.header):
        role = _ABBREVIATIONS.get(plain(name).removesuffix("s"))
        if role not in columns.roles or role in columns.named:
            continue
        is_taken = role in rows.found and not (role == "terminated" and endings.is_done(rows))
        if is_taken or name in columns.dismissed(rows.header) + _used(rows):
            continue
        (column,) = rows.fetch([at], None)
        with suppress(UsageError):
            if cells.flags(column).any() or column.notna().all():
                frame = rows.frame[_used(rows)].assign(**{name: column})
                rows = rows._replace(frame=frame, found=rows.found | {role: [name]})
    return rows


def _used(rows: Rows) -> list[Any]:
    return list(dict.fromkeys(name for names in rows.found.values() for name in names))


def _without_blanks(rows: Rows) -> Rows:
    """Only the columns that are used, and the rows that have something in them."""
    frame = rows.frame[used := _used(rows)]
    leading = frame[rows.found.get("state", used)[0]]
    empty = leading.isna() if leading.dtype.kind in "iuf" else cells.distinct(leading)[0] == NONE
    blank = frame.iloc[np.flatnonzero(empty)]
    for name in used:
        blank = blank[cells.distinct(blank[name])[0] == NONE]
    if len(blank) == len(frame):
        raise UsageError("The log has no rows. Give it one for each step.")
    return rows._replace(frame=frame.drop(blank.index) if len(blank) else frame)


def _episodes(rows: Rows, columns: Columns) -> np.ndarray | None:
    """Each row's episode, int32 [N], or None if flags or next states must tell them apart."""
    found = rows.found
    if "episode" in found and "episode" not in columns.marks:
        (episode, _), labels = _number(rows._replace(typed=False), "episode")
        return np.argsort(in_order(labels))[episode] if columns.named.get("time") else episode
    if "episode" in columns.named or "next_state" in found:
        return None
    if not {"terminated", "truncated"} & found.keys():
        raise UsageError(
            "The log has no column for the episode, for its end or for the next state; its columns "
            f"are {', '.join(map(repr, rows.header))}. Name one with episode=, terminated=, "
            "truncated= or next_state=. Or give bandit=True (--bandit) if each row is an episode "
            "(a bandit log), or episode=() (--episode alone) if it is one long episode."
        )
    return None


def _link(log: Log, ended: np.ndarray, index: pd.Index, needs_order: bool) -> None:
    """Fill in next states from the rows that follow, and check those that were given."""
    goes_on = np.ones(len(ended), bool)
    goes_on[log.first[1:] - 1] = False
    following, unnamed = np.roll(log.state, -1), (log.next_state == NONE) & ~log.terminated
    needs_order = needs_order or bool((unnamed & goes_on).any())
    if (late := goes_on & ended).any() and needs_order:
        raise UsageError(
            f"The episode that ends in row {index[late.argmax()] + 1} goes on in row "
            f"{index[late.argmax() + 1] + 1}. Give each episode its own label, and keep rows in "
            "order."
        )
    goes_on &= ~ended
    np.copyto(log.next_state, following, where=goes_on & unnamed)
    broken = goes_on & (log.next_state != following)
    log.unbroken = not broken.any()
    if log.unbroken and late.any():  # a label that is used again, such as a user's
        log.first = np.union1d(log.first, np.flatnonzero(late) + 1)
    if not needs_order:
        # A gap does no harm, but a next state that no row starts from is probably misspelled.
        broken &= log.next_state > log.state.max()
    if broken.any():
        at = broken.argmax()
        raise UsageError(
            f"Row {index[at] + 1} leads to state {log.name(log.next_state[at])}, but its episode "
            f"goes on in row {index[at + 1] + 1} from {log.name(following[at])}. "
            "Spell each state one way, keep rows in order, and start a new episode after a gap."
        )


def _number(rows: Rows, role: str, later_role: str = "") -> tuple[list[np.ndarray], pd.DataFrame]:
    """Number a role's labels, and then a later one's, by first appearance.

    Returns int32 [N] for each role, with NONE where the later one is empty, and the labels.
    """
    size, later = len(rows.frame), rows.found.get(later_role, [])
    numbers: Any = np.zeros(size, np.int32)
    parts: dict[Any, pd.Index] = {}
    for at, name in enumerate(rows.found.get(role, [])):
        codes, labels = cells.distinct(rows.frame[name])
        cells.require(codes != NONE, rows.frame[name], "a label")
        if later:
            more, new = cells.distinct(rows.frame[later[at]])
            # Empty cells turn a column of whole numbers into floats.
            if labels.dtype.kind in "iu" and new.dtype.kind == "f" and (new % 1 == 0).all():
                new = new.astype(labels.dtype)
            nothing = ~new.isin(labels) & new.astype(str).str.lower().isin(_NOTHING)
            merged, labels = labels.append(new).factorize() if len(new) else (more[:0], labels)
            merged = np.where(nothing, NONE, merged[len(merged) - len(new) :])
            codes = np.append(codes, np.append(merged, NONE).astype(np.int32)[more])
        if rows.typed:
            same, labels = cells.unify(labels, name)
            codes = np.append(same, NONE).astype(np.int32)[codes]
        if at:
            given = (numbers != NONE) & (codes != NONE)
            codes[given], pairs = pd.factorize((numbers * np.int64(len(labels)) + codes)[given])
            codes[~given] = NONE
            parts = {key: part[pairs // len(labels)] for key, part in parts.items()}
            labels = labels[pairs % len(labels)]
        numbers, parts[name] = codes, labels
    following = numbers[size:] if later else np.full(size, NONE, np.int32)
    return [numbers[:size], following], pd.DataFrame(parts).infer_objects()
