"""Finding which of a log's columns plays each role."""

import functools
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import pandas as pd

from torchtd.errors import UsageError, unknown

Names = str | Sequence[str]
Marks = Mapping[str, Any]  # a column, and the value or values in it that mark a row
Found = dict[str, list[Any]]  # each role's columns, by the log's own names


class Layout(TypedDict, total=False):
    """The keywords of `fit` that say how to read a log."""

    episode: Names | Marks | None
    state: Names
    action: Names
    reward: str
    next_state: Names | None
    terminated: Names | Marks | None
    truncated: Names | Marks | None
    time: Names | None
    propensity: Names | None
    ignore: Names | None
    bandit: bool
    ends: Literal["terminated", "truncated"] | None
    time_limit: int | None
    decimal: Literal[".", ","] | None
    encoding: str | None
    sheet: str | None


_STATE = "(states?|observations?|obs)(id)?|s"
# The names that a role goes by, as `plain` writes them.
_USUAL = {
    "episode": "(episode|ep|eps|trajectory|traj)(s|id|ids|idx|index|number|num|no)?",
    "state": f"(current)?({_STATE})",
    "action": "actions?(id|taken)?|acts?|a",
    "reward": "rewards?|rews?|r",
    "next_state": f"(next|new)({_STATE})|({_STATE})(next|prime)|sp",
    "terminated": "(is)?(terminateds?|terminals?|terminations?|dones?|finished|ended|gameover)",
    "truncated": "(is|timelimit)?(truncateds?|truncations?|timeouts?)",
    "time": "t|ts|time(stamps?|steps?)?|step(id|idx|index|number)?|date(time)?|createdat|eventtime",
    "propensity": (
        "propensit(y|ies)|(propensity|p)scores?|(action|behaviou?r|logging)prob(s|abilit(y|ies))?"
    ),
}
_REQUIRED, _SINGLE = (
    ("state", "action", "reward"),
    ("reward", "terminated", "truncated", "propensity"),
)
_SEQUENTIAL = "episode", "next_state", "terminated", "truncated", "time"  # a bandit log has none


@functools.lru_cache(4096)
def plain(name: Hashable) -> str:
    """`NextState`, `Next State` and `next_state` are one name, and `s'` is `s_prime`."""
    return re.sub(r"[\W_]", "", str(name).casefold().replace("'", "prime"))


def is_usual(role: str, name: Hashable) -> bool:
    return bool(re.fullmatch(_USUAL[role], plain(name)))


def _as_list(names: Any) -> list[Any]:
    return list(names) if pd.api.types.is_list_like(names) else [names]


class Columns:
    """The user's names for some roles. The others are looked for under their usual names."""

    def __init__(self, layout: Layout, skipped: Iterable[str]) -> None:
        for keyword in layout.keys() - Layout.__annotations__.keys():
            raise unknown("keyword", keyword, Layout.__annotations__)
        given = {role: layout.get(role) for role in _USUAL if layout.get(role) is not None}
        self.named = {role: _as_list(names) for role, names in given.items()}
        self.marks = {role: names for role, names in given.items() if isinstance(names, Mapping)}
        for role, marks in self.marks.items():
            if role not in ("episode", "terminated", "truncated") or len(marks) != 1:
                raise UsageError(
                    "Only episode, terminated and truncated take {column: values}, each with one "
                    f"column; got {role}={marks!r}."
                )
        self.ignored = [] if layout.get("ignore") is None else _as_list(layout["ignore"])
        if layout.get("bandit"):
            for keyword in (*_SEQUENTIAL, "ends", "time_limit"):
                if self.named.get(keyword, layout.get(keyword)):
                    raise UsageError(f"With bandit=True each row is an episode. Drop {keyword}=.")
            skipped = [*skipped, *_SEQUENTIAL]
        self.roles = [role for role in _USUAL if role not in skipped]

    def meant_for(self, role: str, header: list[Any]) -> list[Any]:
        """The columns that have a role's name, whether or not that role is read."""
        return [name for each in self._candidates(role, header) for name in each]

    def dismissed(self, header: list[Any]) -> list[Any]:
        """The columns that `ignore` names. `info` stands for `info.cut` and the like too."""
        dismissed = []
        for name in self.ignored:
            inside = [column for column in header if str(column).startswith(f"{name}.")]
            if not (meant := _matches(header, name) + inside):
                raise unknown("column to ignore", name, map(str, header))
            dismissed += meant
        return dismissed

    def recognised(self, row: Iterable[Any]) -> int:
        """How many of the roles have a column in `row`, if it is the header."""
        row = [cell for cell in row if isinstance(cell, str)]
        return sum(any(self._candidates(role, row)) for role in self.roles)

    def find(self, header: Iterable[Hashable]) -> Found:
        """The roles that have columns."""
        header = list(header)
        found: Found = {}
        taken = [
            c for role in self.named if role in self.roles for c in self.meant_for(role, header)
        ]
        dismissed = self.dismissed(header)
        for name in set(dismissed) & set(taken):
            raise UsageError(f"Column {name!r} is named both for a part and in ignore=.")
        free = [column for column in header if column not in taken + dismissed]
        for role in self.roles:
            options = self._candidates(role, header if role in self.named else free, found)
            if role == "time" and role not in self.named:  # each is only checked for its order
                found[role] = [
                    name for name in free if is_usual(role, name) and free.count(name) == 1
                ]
            elif role in self.named or role in _REQUIRED or any(options):
                own = (
                    [f"next_{name}" for name in found["state"]] if role == "next_state" else [role]
                )
                names = self.named.get(role, own)
                found[role] = [
                    _one(role, *each, header) for each in zip(names, options, strict=True)
                ]
        size_of_state = len(found["state"])
        for role, names in found.items():
            if role == "next_state" and names and not size_of_state:
                raise UsageError("A log without states has no next states. Drop next_state=.")
            size = size_of_state if role == "next_state" else 1 if role in _SINGLE else None
            if len(set(names)) < len(names):
                raise UsageError(f"{role} names a column twice: {names}.")
            if (names or role in ("action", "reward")) and len(names) != (size or len(names) or 1):
                raise UsageError(f"{role} must name {size or 1} column(s); got {names}.")
        return {role: names for role, names in found.items() if names}

    def _candidates(
        self, role: str, header: list[Any], found: Found | None = None
    ) -> list[list[Any]]:
        """For each of the role's columns, those that could be it."""
        if role in self.named:
            return [_matches(header, name) for name in self.named[role]]
        if role == "next_state" and found:
            states = found["state"]
            own = [_matches(header, f"next_{name}", f"{name}_next") for name in states]
            if len(states) != 1 or own[0]:
                return own
        usual = _matches(header, role) or _matches(header, f"{role}s")
        return [usual or [name for name in header if is_usual(role, name)]]


def _matches(header: list[Any], *names: Hashable) -> list[Any]:
    exact = [column for column in header if column in names]
    return exact or [column for column in header if plain(column) in map(plain, names)]


def _one(role: str, name: Hashable, matches: list[Any], header: list[Any]) -> Hashable:
    if len(matches) == 1:
        return matches[0]
    mend = f"Name the right one with {role}= (--{role.replace('_', '-')})."
    if len(set(matches)) > 1:
        raise UsageError(f"{role} could be column {' or '.join(map(repr, matches))}. {mend}")
    if matches:
        raise UsageError(f"The log has {len(matches)} columns named {name!r}; rename all but one.")
    if role == "state":
        mend += " If the log has no state, as a bandit's may not, give state=() (--state alone)."
    columns = ", ".join(map(repr, header))
    raise UsageError(f"The log has no column {name!r}; its columns are {columns}. {mend}")
