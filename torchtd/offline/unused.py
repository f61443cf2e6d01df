"""Refusing to ignore a column that could change a fit, judged by what the column holds.

Each check looks for one kind of column, and returns the question to ask about it or None. It runs
only where the columns in use leave that question open. A column is screened on the log's first
rows, and read in full only if it is suspect there or hardly varies.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from torchtd.envs.labels import NONE
from torchtd.errors import UsageError
from torchtd.offline import cells
from torchtd.offline.columns import Columns, Layout, is_usual, plain
from torchtd.offline.endings import is_done
from torchtd.offline.log import Log
from torchtd.offline.sources import Rows

_SCREENED_ROWS = 10_000
_FEWEST_CHANGES = 50  # from row to row, for the screened rows to speak for the rest
_MOST_STATUSES = 20  # distinct values, in a flag or a status
_NEARLY_ALL = 0.9
_BY_CHANCE = 1e-3  # a coincidence that is less likely than this is taken for a pattern
_ID = "(user|visitor|customer|client|session|patient|subject|player|game|trial|run|env).*|.*id"
_PROBABILITY = "(action)?(log)?(p|pi|mu|prob|probs|probabilit(y|ies)|chance)"
_DATE = r"\d:\d\d|\d[-/.]\d\d?[-/.]\d|\d{4}[-/]\d|\d\W*[^\W\d]{3,}\W+\d"
_WEIGHT = "n|(sample)?weights?|counts?|freq(uency)?"


@dataclass
class _Steps:
    """What the columns in use say about all of a log's steps, or about its first rows' steps."""

    rows: Rows
    log: Log
    flagged: np.ndarray  # bool [N]: where `terminated` or `truncated` is set
    action_places: list[int]  # in the header, of action columns that the log has not read
    size: int | None  # how many of the source's rows count, or None for all

    @cached_property
    def at(self) -> np.ndarray:
        """int64 [n]: the steps' numbers in the log. The properties below are [n] too."""
        return np.flatnonzero(self.rows.frame.index < (self.size or np.inf))

    @cached_property
    def row(self) -> np.ndarray:
        return self.rows.frame.index[self.at].to_numpy()

    @cached_property
    def episode(self) -> np.ndarray:
        return np.searchsorted(self.log.first, self.at, "right") - 1

    @cached_property
    def length(self) -> np.ndarray:
        return np.diff(self.log.first)[self.episode]

    @cached_property
    def ended(self) -> np.ndarray:
        return self.flagged[self.at]

    @cached_property
    def last(self) -> np.ndarray:
        return self.ended | (self.log.first[self.episode + 1] == self.at + 1)

    @cached_property
    def followed(self) -> np.ndarray:
        """Whether the episode goes on, with the step that comes next here."""
        return ~self.last & (np.roll(self.at, -1) == self.at + 1)

    @cached_property
    def flags_come_last(self) -> bool:
        """Whether there are flags, and they are where they would be if the rows were in order."""
        if "episode" not in self.rows.found:
            return bool(self.flagged.any() and self.flagged[-1] >= self.flagged[0])
        return bool(0 < self.flagged.sum() == self.flagged[self.log.first[1:] - 1].sum())

    @cached_property
    def state(self) -> np.ndarray:
        return self.log.state[self.at]

    @cached_property
    def action(self) -> np.ndarray:
        unread = self.rows.fetch(self.action_places, self.size) if self.action_places else []
        return _groups(self.log.action[self.at], *(cells.distinct(c)[0][self.row] for c in unread))

    @cached_property
    def pair(self) -> np.ndarray:
        """Numbers each state and action."""
        return _groups(self.state, self.action)

    @cached_property
    def transition(self) -> np.ndarray:
        """Numbers each state, action and next state."""
        return _groups(self.pair, self.log.next_state[self.at])

    @cached_property
    def restarts(self) -> np.ndarray:
        """Whether the next row's state is one in which some episode is known to begin."""
        log = self.log
        return np.isin(log.state.take(self.at + 1, mode="wrap"), log.state[log.first[:-1]])


class _Column:
    """An unused column's cells at n steps."""

    def __init__(self, name: Any, column: pd.Series, steps: _Steps) -> None:
        self.name, self.cells, self.decimal = name, column.iloc[steps.row], steps.rows.decimal
        try:
            self.codes, self.values = cells.distinct(self.cells)
        except TypeError:  # cells that cannot be hashed, such as sets
            self.cells = self.cells.astype(str)
            self.codes, self.values = cells.distinct(self.cells)
        self.is_status = len(self.values) <= _MOST_STATUSES
        self.sample = pd.Series(self.values[:_MOST_STATUSES])
        has_comma = self.sample.astype(str).str.contains(",").any()
        self._mark = "," if has_comma and self.decimal != "." else "."
        self.is_text = not np.isfinite(cells.numbers(self.sample, self._mark)).any()

    @cached_property
    def numbers(self) -> np.ndarray:
        """float64 [n], NaN where a cell is no finite number."""
        numbers = cells.numbers(self.cells, self._mark)
        return np.where(np.isfinite(numbers), numbers, np.nan)

    def shown(self, codes: Any) -> list[Any]:
        return [None if code == NONE else self.values[[code]].tolist()[0] for code in codes]


Check = Callable[[_Steps, _Column], str | None]


def require_harmless(
    rows: Rows, columns: Columns, layout: Layout, log: Log, ended: np.ndarray, ordered: bool
) -> None:
    """Raise if an unused column could change the answer. `ended` [N] is what the flags say.

    Rows are `ordered` if their next states or times show that they are in order.
    """
    actions = [] if "action" in columns.roles else columns.meant_for("action", rows.header)
    # A column that has the name of a part that is not needed, or is said to be absent, is known.
    idle = [role for role in ("action", "propensity") if role not in columns.roles]
    known = {c for role in idle for c in columns.meant_for(role, rows.header)}
    absent = [role for role, names in columns.named.items() if not names]
    known |= {c for role in absent for c in rows.header if is_usual(role, c)}
    known |= {*rows.frame, *columns.dismissed(rows.header)}
    places = [at for at, name in enumerate(rows.header) if name not in known]
    if not places or not (checks := _open_questions(rows, columns, layout, log, ordered)):
        return
    facts = rows, log, ended, [*map(rows.header.index, actions)]
    whole = _Steps(*facts, None)
    head = _Steps(*facts, _SCREENED_ROWS) if len(ended) > _SCREENED_ROWS else whole
    for at, first_rows in zip(places, rows.fetch(places, head.size), strict=True):
        name = rows.header[at]
        steps, column, suspicions = head, _Column(name, first_rows, head), checks
        if head is not whole:
            if np.count_nonzero(np.diff(column.codes)) >= _FEWEST_CHANGES:
                suspicions = [check for check in checks if check(head, column)]
            if not suspicions:
                continue
            steps, column = whole, _Column(name, rows.fetch([at], None)[0], whole)
        for check in suspicions:
            if question := check(steps, column):
                raise UsageError(
                    f"Column {name!r} {question} If it means no such thing, give "
                    f"ignore={[*columns.ignored, name]!r} (--ignore)."
                )


def _open_questions(
    rows: Rows, columns: Columns, layout: Layout, log: Log, ordered: bool
) -> list[Check]:
    """The checks for what neither the columns in use nor the user's keywords have settled."""
    found, named, bandit = rows.found, columns.named, layout.get("bandit")
    has_flags = {"terminated", "truncated"} <= found.keys()
    sequential = len(log.first) - 1 < len(log.state)
    told = bandit or has_flags or layout.get("ends") or layout.get("time_limit")
    is_sure = "terminated" in named or ("terminated" in found and not is_done(rows))
    splits = not (bandit or has_flags or "episode" in found)
    one_long = "episode" in named and not {"terminated", "truncated"} & found.keys()
    needed: dict[Check, Any] = {
        _probabilities: not sequential or "episode" not in found,
        _counts: not sequential or "episode" not in found,
        _propensities: "propensity" in columns.roles and "propensity" not in named | found,
        _kinds_of_end: not (told or is_sure),
        _time_outs: not told and "truncated" not in found | named,
        _ends_of_samples: not (told or "terminated" in found | named) and "next_state" in found,
        _ids: not (bandit or {"episode", "next_state"} & (found | named).keys()),
        _more_ends: splits or not (told or is_sure),
        _restarts: splits,
        _time_limit: splits and not one_long and "next_state" not in found,
        _any_flag: not {"episode", "terminated", "next_state"} & (found | named).keys()
        and not bandit,
        _another_order: not ordered and "time" not in named,
    }
    return [check for check in needed if needed[check]]


# Columns that tell how episodes stopped


def _kinds_of_end(steps: _Steps, column: _Column) -> str | None:
    """A flag or a status with values that only last steps have, where those are taken for ends."""
    codes, found = column.codes, steps.rows.found
    stops = steps.ended if "terminated" in found else steps.last
    assumed = stops if "terminated" in found else stops & ~steps.ended
    if not column.is_status or stops.all():
        return None
    inside = np.unique(codes[~stops])
    marked, at_stops = assumed & ~np.isin(codes, inside), np.unique(codes[assumed])
    # Flags and status codes are small whole numbers, unlike a price or a final score.
    numbers = np.zeros(0) if column.is_text else column.numbers[marked]
    if ((abs(numbers) > 9) | (numbers % 1 > 0)).any():
        return None
    if np.count_nonzero(inside != NONE) > 1:  # several statuses of an episode that goes on
        recurs = len(column.values) <= len(codes) / 2
        is_mark = recurs and len(at_stops) > 1 and marked.sum() == assumed.sum()
    else:
        # A rare flag may fall on last steps by chance. And beside a `truncated` column, one that
        # is set at every other stop only confirms what is assumed.
        count = marked.sum()
        is_mark = count >= max(assumed.sum() / 10, 1) or stops.mean() ** count < 0.01
        is_mark &= len(at_stops) > 1 or "truncated" not in found
    if not is_mark:
        return None
    return (
        f"holds {' or '.join(map(repr, column.shown(np.unique(codes[marked]))))} only at the last "
        "steps of episodes, so it may tell those that ended from those that were cut short. "
        f"{_say_how(column)}"
    )


def _time_outs(steps: _Steps, column: _Column) -> str | None:
    """A value that picks out the longest episodes, at their last steps or at all of their steps."""
    ends = steps.log.terminated[steps.at] if "terminated" in steps.rows.found else steps.last
    if not column.is_status or not ends.any():
        return None
    limit = steps.length.max()
    longest, codes = steps.length[ends] == limit, column.codes
    # A count of the steps also has a value that only the longest episodes reach.
    is_flag = len(np.unique(codes[~steps.last])) <= 2
    for code in np.unique(codes[ends][longest]):
        marked = codes == code
        at_ends = is_flag and not marked[~steps.last].any()
        throughout = (marked == np.roll(marked, -1))[steps.followed].all()
        if (at_ends or throughout) and _goes_with(marked[ends], longest):
            return (
                f"holds {column.shown([code])[0]!r} in the longest episodes alone, so it may say "
                f"that they were cut short. If so, give time_limit={limit} (--time-limit)."
            )
    return None


def _ends_of_samples(steps: _Steps, column: _Column) -> str | None:
    """Among separate samples, a flag that depends on where a step leads, as `terminated` does."""
    if len(column.values) > 2 or steps.last.mean() < 0.5:
        return None
    codes, never_left = column.codes, steps.log.next_state[steps.at] > steps.log.state.max()
    # A feature of the state or of the action is no news, nor are ends that are inferred anyway.
    is_known = any(_determines(key, codes) for key in (steps.state, steps.action, never_left))
    if is_known or not _determines(steps.transition, codes):
        return None
    return f"depends on where each step leads, so it may mark ends of episodes. {_say_how(column)}"


# Columns that tell where episodes stop


def _ids(steps: _Steps, column: _Column) -> str | None:
    """A label such as `user_id` that recurs, and changes inside what is taken for an episode."""
    changes = (column.codes != np.roll(column.codes, -1))[steps.followed].any()
    recurs = len(column.values) < len(column.codes)
    if changes and recurs and re.fullmatch(_ID, plain(column.name)):
        return (
            f"may tell the episodes apart. Give episode={column.name!r} (--episode) if so, or "
            "episode=() (--episode alone) if each row follows the one above."
        )
    return None


def _more_ends(steps: _Steps, column: _Column) -> str | None:
    """A mark that goes with the known ends of episodes, and is also found inside them."""
    # The mark may be at every known stop, or only at those that have no flag.
    known = [steps.last, steps.last & ~steps.ended]
    return _splitting(
        steps, column, lambda marked: any(_goes_with(k[:-1], marked[:-1]) for k in known)
    )


def _restarts(steps: _Steps, column: _Column) -> str | None:
    """A mark after which the log is nearly always back in a state where episodes begin."""

    inside = steps.followed
    return _splitting(
        steps, column, lambda marks: _goes_with(marks[inside], steps.restarts[inside])
    )


def _time_limit(steps: _Steps, column: _Column) -> str | None:
    """A mark that always comes the same number of steps after the previous stop."""

    def is_periodic(marked: np.ndarray) -> bool:
        stops = np.flatnonzero(marked | steps.last)
        lengths = np.diff(stops, prepend=-1)
        cut = lengths[steps.followed[stops]]
        return len(cut) > 2 and cut.min() == lengths.max() > 2

    return _splitting(steps, column, is_periodic)


def _any_flag(steps: _Steps, column: _Column) -> str | None:
    """Where only time-outs are marked, any flag that is set at single steps may be `terminated`."""
    # If episodes ended between the time-outs, those would not be evenly spaced.
    spacing = steps.length[steps.ended]
    if len(column.values) > 2 or (len(spacing) > 1 and not np.ptp(spacing)):
        return None
    marked = column.codes != np.bincount(column.codes + 1).argmax() - 1
    if marked.any() and (marked & np.roll(marked, -1)).sum() < marked.sum() / 2:
        return f"is a flag, and no other column says where episodes end. {_say_how(column)}"
    return None


def _splitting(steps: _Steps, column: _Column, ends: Callable[[np.ndarray], bool]) -> str | None:
    """Try each way to read stops from a column: `ends` says whether its marks [n] convince."""
    codes, name, followed = column.codes, column.name, steps.followed
    if not followed.any():
        return None
    changes = codes != np.roll(codes, -1)
    readings: list[tuple[np.ndarray, str]] = []
    begins = "Give episode={!r} (--episode COLUMN=VALUE) if episodes begin at that value."
    if len(column.values) <= 5:
        usual = np.bincount(codes + 1).argmax() - 1
        rare = [code for code in np.unique(codes) if code != usual]
        readings.append((codes != usual, _say_how(column)))
        for code in rare:
            readings.append((codes == code, _say_how(column)))
            readings.append(
                (np.roll(codes == code, -1), begins.format({name: column.shown([code])[0]}))
            )
    if not column.is_text and (np.diff(column.numbers) == 1).mean() > 0.5:  # it counts steps
        least = np.nanargmin(column.numbers)
        advice = begins.format({name: column.shown([codes[least]])[0]})
        readings.append((np.roll(codes == codes[least], -1), advice))
    elif changes[followed].any():  # it labels episodes
        final = ~pd.Series(codes).duplicated(keep="last").to_numpy()
        readings.append((final, f"Give episode={name!r} (--episode) if it labels them."))
    for marked, advice in readings:
        if marked[followed].any() and ends(marked):
            row = steps.row[(marked & followed).argmax()] + 1
            return f"may say where episodes stop, such as in row {row}. {advice}"
    return None


def _say_how(column: _Column) -> str:
    name = column.name
    return (
        f"Give terminated={name!r} if it is true where an episode ended, or truncated={name!r} if "
        f"it is true where one was cut short. Other values go in as terminated={{{name!r}: "
        "[VALUE, ...]} (--terminated COLUMN=VALUE), and likewise for truncated."
    )


# Columns of probabilities


def _probabilities(steps: _Steps, column: _Column) -> str | None:
    """Numbers that add up to 1, or to 100, over each state and action."""
    if column.is_text or not (column.numbers >= 0).all():
        return None
    numbers = column.numbers / (100 if column.numbers.max() > 1 + 1e-6 else 1)
    sums, rounding = np.bincount(steps.pair, numbers), 0.005 * np.bincount(steps.pair).clip(max=4)
    # Without actions, a state's rows add up to the number of its actions.
    has_actions = steps.action_places or "action" in steps.rows.found
    excess = sums - (1 if has_actions else sums.round().clip(1))
    if steps.size:  # the other rows of a state and action may come later
        adds_up = numbers.max() <= 1 and (not has_actions or (excess <= rounding).all())
    else:
        adds_up = (abs(excess) <= rounding).all() and (has_actions or np.ptp(numbers) > 0)
    if not adds_up or not (numbers % 1).any():
        return None
    return (
        "holds probabilities that add up over each state and action, so this looks like an MDP's "
        "table of transitions. fit takes each row for one step that happened. For a table, use "
        "torchtd.MDP.from_outcomes and torchtd.solve."
    )


def _counts(steps: _Steps, column: _Column) -> str | None:
    """Weights, in a table that lists each outcome of a state and action once."""
    if column.is_text or (column.numbers < 0).any() or len(column.values) < 2:
        return None
    size, rewards = len(steps.at), pd.factorize(steps.log.reward[steps.at])[0]
    if _groups(steps.transition, rewards).max() + 1 < size:
        return None
    # Rewards that all differ make any log's rows differ. A table is also grouped by state.
    is_table = (steps.transition.max() + 1 == size or rewards.max() < size / 2) and any(
        np.count_nonzero(np.diff(key)) == len(np.unique(key)) - 1
        for key in (steps.state, steps.pair)
    )
    is_feature = _determines(steps.pair, column.codes) or (np.diff(column.numbers) == 1).all()
    is_named = re.fullmatch(_WEIGHT, plain(column.name)) and steps.last.mean() > 0.5
    if not (is_named or (is_table and not is_feature)):
        return None
    return (
        "may say how often each row happened, as no two rows are alike. fit takes each row for one "
        f"step. Repeat them with log.loc[log.index.repeat(log.pop({column.name!r}))], or give "
        "probabilities to torchtd.MDP.from_outcomes."
    )


def _propensities(steps: _Steps, column: _Column) -> str | None:
    """Probabilities of the logged actions, or their logarithms."""
    if column.is_text or not len(numbers := column.numbers[~np.isnan(column.numbers)]):
        return None
    is_log = numbers.max() <= 0
    chances = np.exp(numbers) if is_log else numbers
    if chances.min() <= 0 or chances.max() > 1 + 1e-6 or chances.min() >= 1:
        return None
    if not (re.fullmatch(_PROBABILITY, plain(column.name)) or _could_have_chosen(steps, chances)):
        return None
    if is_log:
        return (
            "may hold the logarithm of each logged action's probability. If so, add a column with "
            "its exponential, and name that with propensity= (--propensity)."
        )
    return (
        "may hold the probability with which each action was taken. If so, give "
        f"propensity={column.name!r} (--propensity)."
    )


def _could_have_chosen(steps: _Steps, chances: np.ndarray) -> bool:
    """Whether 1 / `chances` averages to the number of actions, as each action adds p × 1 / p."""
    # Random numbers and percentiles can pass for propensities, but are spread evenly.
    if abs(np.sort(chances) - np.linspace(0, 1, len(chances))).max() < min(
        2 / len(chances) ** 0.5, 0.1
    ):
        return False
    # A state has at least the actions that were logged in it, and at most all the log's actions.
    logged = np.bincount(steps.state[np.unique(steps.pair, return_index=True)[1]])[steps.state]
    capped = 1 / chances.clip(0.01)  # so that a few tiny chances do not swamp the mean
    margin = 3 * capped.std() / len(chances) ** 0.5 + 0.05 * capped.mean()
    enough = (1 / chances).mean() >= logged.mean() - margin
    return bool(enough and capped.mean() <= len(steps.log.actions) + margin)


# Columns of times


def _another_order(steps: _Steps, column: _Column) -> str | None:
    """Dates, a count of steps or a clock that would put an episode's rows in another order."""
    if column.is_text:
        is_date = column.sample.astype(str).str.contains(_DATE).any()
        readings = cells.partial_times(column.cells, column.decimal) if is_date else []
    else:
        readings, seconds = [column.numbers], np.nanmedian(column.numbers) / 1000.0 ** np.arange(4)
        is_date = ((seconds > 1e9) & (seconds < 2.5e9)).any()  # since 1970, or in finer units
    gaps = [np.diff(times, append=np.nan)[steps.followed] for times in readings]
    falls = [gap[~np.isnan(gap)] < 0 for gap in gaps]
    falls = [each for each in falls if len(each) == len(falls[0])]
    if not falls or not all(each.any() for each in falls):
        return None
    is_time, falling = is_date or _counts_steps(steps, column.numbers), falls[0].mean()
    if "episode" not in steps.rows.found:
        # Such a log may be reversed. Dates that go up as often as down are of something else.
        is_reversed = (is_date and falling > 0.75) or (falling == 1 and not steps.flags_come_last)
        is_suspect = is_reversed or (is_time and falling < 0.25)
    elif steps.flags_come_last:  # so the rows are neither reversed nor shuffled, but for a few
        is_suspect = is_time and falling < 0.25
    else:
        is_suspect = is_time or falling == 1
    if not is_suspect:
        return None
    return (
        f"may be a time, and the rows are not in its order. Give time={column.name!r} (--time) to "
        "order them by it, or time=() (--time alone) to take them as they stand."
    )


def _counts_steps(steps: _Steps, numbers: np.ndarray) -> bool:
    """Whether each episode's `numbers` [n] are consecutive whole numbers, in some order."""
    gaps = np.diff(numbers, append=np.nan)[steps.followed]
    # An hour or a weekday goes up by one, and falls only to begin again.
    wraps = (gaps > 0).any() and np.isin(gaps, (1, np.nanmin(numbers) - np.nanmax(numbers))).all()
    if wraps or (numbers % 1 > 0).any():
        return False
    episodes = pd.Series(numbers).groupby(steps.episode)
    if (episodes.nunique() < episodes.count()).any():
        return False
    # The screened rows may hold only a part of each episode.
    spans = episodes.max() - episodes.min() + 1
    lengths = np.diff(steps.log.first)[spans.index]
    return bool((spans <= lengths)[lengths > 1].mean() >= _NEARLY_ALL)


def _groups(*keys: np.ndarray) -> np.ndarray:
    """[n]: numbers the distinct combinations of `keys`, each [n] from NONE up, from 0."""
    groups = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        groups = pd.factorize(groups * (int(key.max()) + 2) + key + 1)[0]
    return groups


def _determines(key: np.ndarray, codes: np.ndarray) -> bool:
    """Whether steps with the same `key` [n] have the same `codes` [n]."""
    return bool(_groups(key, codes).max() == _groups(key).max())


def _goes_with(cause: np.ndarray, effect: np.ndarray) -> bool:
    """Whether nearly every `cause` [n] has the `effect` [n], beyond chance by a binomial test."""
    count, hits = int(cause.sum()), int((cause & effect).sum())
    return hits >= _NEARLY_ALL * count > 0 and bdtrc(hits - 1, count, effect.mean()) < _BY_CHANCE
