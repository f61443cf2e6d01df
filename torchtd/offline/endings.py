"""Which of a log's episodes terminated, and which were cut short, where its flags do not say."""

import re

import numpy as np

from torchtd.checks import whole
from torchtd.envs.labels import NONE
from torchtd.errors import UsageError, notice
from torchtd.offline.columns import Layout, is_usual, plain
from torchtd.offline.log import Log
from torchtd.offline.sources import Rows

_SHORTEST_LIMIT = 20  # steps, below which episodes of one length are not taken for a time limit
_SAY_WHICH = "Say which with ends='terminated' or ends='truncated' (--ends)."


def is_done(rows: Rows) -> bool:
    """Whether the flag is like Gym's old `done`, which is also set at a time limit."""
    return bool(re.search("done|finished|ended", plain(rows.found.get("terminated", [""])[0])))


def settle(log: Log, rows: Rows, ended: np.ndarray, layout: Layout) -> None:
    """Set `log.terminated` at the episodes' last steps. `ended` [N] is what the flags say."""
    last, lengths = log.first[1:] - 1, np.diff(log.first)
    if (limit := layout.get("time_limit")) is not None:
        cut = lengths == whole("time_limit", limit, 1)
        log.terminated[last[cut]], last = False, last[~cut]
    elif is_done(rows) and not layout.get("terminated") and "truncated" not in rows.found:
        ending = f"terminated={rows.found['terminated'][0]!r} (--terminated)"
        _require_no_limit(lengths, log.terminated[last], ending)
    elif not (ended.any() or layout.get("ends") or "terminated" in rows.found) and np.ptp(lengths):
        _require_no_limit(
            lengths, np.full(len(last), "episode" in rows.found), "ends='terminated' (--ends)"
        )
    if len(stops := last[~ended[last]]):
        ends = layout.get("ends")
        log.terminated[stops] = ends == "terminated" if ends else _terminate(log, rows, stops)

    # A label that only ends episodes is no state.
    log.next_state[log.terminated] = NONE
    beyond = log.next_state > log.state.max()
    entered = np.union1d(np.arange(log.state.max() + 1), log.next_state[beyond])
    log.next_state[beyond] = np.searchsorted(entered, log.next_state[beyond])
    log.states = log.states.iloc[entered].reset_index(drop=True).infer_objects()


def _terminate(log: Log, rows: Rows, stops: np.ndarray) -> np.ndarray | bool:
    """Whether each of the steps at which an episode `stops`, with no flag set, terminated."""
    found, successor, row = rows.found, log.next_state[stops], rows.frame.index[stops] + 1
    if "terminated" in found:
        flag = found["terminated"][0]
        # A flag such as `bought` may mark only the journeys that ended well.
        alone = "episode" in found and not {"truncated", "next_state"} & found.keys()
        if alone and not is_usual("terminated", flag):
            raise UsageError(
                f"Some episodes stop without {flag!r}, the first in row {row[0]}. Either they "
                f"ended there too, or the log was cut and they would have gone on. {_SAY_WHICH}"
            )
        return False
    never_left = successor > log.state.max()
    if "episode" in found:
        if (leads_on := (successor != NONE) & ~never_left).any():
            raise UsageError(
                f"The episode that stops in row {row[leads_on.argmax()]} leads to state "
                f"{log.name(successor[leads_on.argmax()])}, from which others go on. Either "
                f"episodes end where they stop, or the log was cut there. {_SAY_WHICH}"
            )
        return True
    if never_left.any():
        notice(
            "The log has no terminated column, so a step ends its episode where it leads to a "
            f"state that no row starts from, such as {log.name(successor[never_left.argmax()])}. "
            "Give ends='truncated' if such states are of unknown value."
        )
    return never_left | ((successor == NONE) & ("next_state" in found))


def _require_no_limit(lengths: np.ndarray, done: np.ndarray, ending: str) -> None:
    """Refuse to take it that episodes ended, where too many of those `done` [E] are the longest."""
    longest = lengths.max()
    counts = np.bincount(lengths[done], minlength=longest + 1)
    if longest >= _SHORTEST_LIMIT and counts[-1] > 2 + counts[-4:-1].sum():
        raise UsageError(
            f"{counts[-1]:,} episodes are done after {longest:,} steps, and none is longer. Give "
            f"time_limit={longest} (--time-limit) if they were cut short, or {ending} if they "
            "ended."
        )
