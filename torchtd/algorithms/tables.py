"""Reading and writing estimates: the words that rules are written in."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torchtd.ops import Operand, Table, Value, constant, maximum, where

Place = Value | tuple[Value, Value | int]
# Checks that a number is a 32-bit integer, and gives it as one. What is stored through one is read
# as int64, so that a sum that passes 2³¹ reaches the check, and has not wrapped around.
IntegerCheck = Callable[[Operand], Value]


@dataclass
class Usage:
    """What a rule has turned out to read, and whether it may write just now."""

    reads: set[str] = field(default_factory=set)
    read_only_in: str | None = None
    zeroed: frozenset[str] = frozenset()  # the names of the tables that read as 0 just now

    @contextmanager
    def zeroing(self, tables: Iterable[str]) -> Iterator[None]:
        before, self.zeroed = self.zeroed, frozenset(tables)
        yield
        self.zeroed = before

    def require_writable(self) -> None:
        if self.read_only_in:
            raise TypeError(
                f"{self.read_only_in} may run several times in a step, so it only reads; change "
                "tables and numbers in learn"
            )


@dataclass(frozen=True)
class Estimates:
    """A number for each learner, state and action: Q, or with one column V.

    `q[state]` is a row, and `q[state, action]` an entry. Either can be assigned to.
    """

    table: Table
    legal: Table | None = None  # bool [S, A], or [n_envs, S, A]
    # A state's rows in several tables lie next to each other, and `side` says which is meant.
    n_tables: int = 1
    side: Value | int = 0
    counts: "Estimates | None" = None
    usage: Usage = field(default_factory=Usage)
    n_states: int = 0  # which marks a value as a state; the table may grow past it
    fit: IntegerCheck | None = None  # of a user's whole numbers

    def __getitem__(self, place: Place) -> Value:
        return gather(self, *place) if isinstance(place, tuple) else row(self, place)

    def __setitem__(self, place: Place, value: Operand) -> None:
        self.usage.require_writable()
        value = self.fit(value) if self.fit else value
        self.table[self.entry(*place) if isinstance(place, tuple) else self.row_of(place)] = value

    @property
    def tables(self) -> list["Estimates"]:
        """Each of the learner's tables, of which a step updates one."""
        return [replace(self, side=side) for side in range(self.n_tables)]

    @property
    def other(self) -> "Estimates":
        """The table that this step does not update. Using it makes a rule a double learner."""
        if self.n_tables > 2:
            raise TypeError(f"there are {self.n_tables} tables, so read q.tables and not q.other")
        self.usage.reads.add("other")
        return replace(self, side=1 - self.side) if self.n_tables == 2 else self

    @property
    def visits(self) -> "Estimates":
        """How often each action has been taken in each state, the step being learned included."""
        self.usage.reads.add("visits")
        assert self.counts
        return self.counts

    def row_of(self, state: Value) -> Value:
        if getattr(state, "bound", None) != (self.n_states or self.table.rows // self.n_tables):
            raise TypeError(
                "the state must be t.state or t.next_state, from a record, or from self.as_state"
            )
        return state if self.n_tables == 1 else self.n_tables * state + self.side

    def entry(self, state: Value, action: Value | int) -> tuple[Value, Value | int]:
        """Compiled code checks no bounds, so only indices known to fit may reach it."""
        width = self.table.width
        if isinstance(action, Value):
            fits = action.bound == width or (width == 1 and bool(action.bound))
        else:
            fits = isinstance(action, int) and 0 <= action < width
        if not fits:
            raise TypeError(
                "the action must be t.action or t.next_action, from argmax or self.as_action, or "
                f"a number below {width}"
            )
        return self.row_of(state), action


@dataclass(frozen=True)
class Transition:
    """One step. Each field is one value for each learner.

    Attributes:
        state: S.
        action: A.
        reward: R.
        next_state: S′.
        next_action: A′. Reading it makes the learner draw it before the update, and then take it.
        discount: γ, or 0 where the episode terminated.
        ended: Whether it terminated or was truncated.
        tie_break: A uniform number in [0, 1).
        policy: Called with `(q, state)`, the probabilities of the policy being learned about.
        terminated: Whether it terminated.
        alpha: The step size for an update of (S, A).
        chance: The probability with which A was chosen.
        next_chance: The probability with which A′ was chosen.
        random: Draws fresh numbers: `uniform()`, `normal()`, `integer(n)` and others.
    """

    state: Value
    action: Value
    reward: Value
    next_state: Value
    next_action: Value
    discount: Value
    ended: Value
    tie_break: Value
    policy: Callable[[Estimates, Value], Value]
    terminated: Any = None
    alpha: Any = None
    chance: Any = None
    next_chance: Any = None
    random: Any = None
    own_reward: Any = None  # of a remembered step, where the target changes the reward
    usage: Usage = field(default_factory=Usage)

    def __getattribute__(self, name: str) -> Any:
        if name in _COSTLY:
            self.usage.reads.update(_COSTLY[name])
        return super().__getattribute__(name)

    def but(self, **changes: Any) -> "Transition":
        """A copy with these fields changed."""
        return Transition(**vars(self) | changes)


# What a learner works out only if its rule reads it.
_COSTLY = {
    "next_action": {"next_action"},
    "chance": {"chance"},
    "next_chance": {"next_action", "chance"},
}
Target = Callable[[Estimates, Transition], Value]


def row(q: Estimates, state: Value) -> Value:
    """Q(state, ·), [n_envs, A]."""
    return _as_seen(q, _checked(q).table[q.row_of(state)])


def gather(q: Estimates, state: Value, action: Value | int | None = None) -> Value:
    """Q(state, action), or V(state)."""
    if _checked(q).table.width > 1 and action is None:
        raise TypeError("Q needs an action; to learn V, use Algorithm(target, predicts=True)")
    return _as_seen(q, q.table[q.entry(state, 0 if action is None else action)])


def _as_seen(q: Estimates, stored: Value) -> Value:
    if q.table.name in q.usage.zeroed:
        return constant([0] * stored.width, stored.dtype)
    return stored.to(torch.int64) if q.fit else stored


def ahead(q: Estimates, t: Transition) -> Value:
    """Q(S′, A′), or V(S′)."""
    return q[t.next_state] if q.table.width == 1 else q[t.next_state, t.next_action]


def legal(q: Estimates, state: Value) -> Value:
    """Which actions `state` allows, bool [n_envs, A]."""
    _checked(q).row_of(state)  # refuses what is not a state
    return constant([True] * q.table.width, torch.bool) if q.legal is None else q.legal[state]


def actions(q: Estimates) -> Value:
    """The row 0, 1, … A − 1. Compare it with an action to get a row that marks that one."""
    return constant(range(_checked(q).table.width), torch.int32)


def row_max(q: Estimates, state: Value, values: Value | None = None) -> Value:
    """The largest Q(state, a) over the legal actions, or the largest of the row `values`."""
    return only_legal(q, state, row(q, state) if values is None else values, -math.inf).max()


def best_of(q: Estimates, state: Value, values: Value | None = None) -> Value:
    """Which legal actions have the largest Q(state, a), or of `values`: bool [n_envs, A]."""
    values = row(q, state) if values is None else values
    # "Not less" holds for NaN too, so a learner that has diverged still has an action to take.
    return only_legal(q, state, ~(values < row_max(q, state, values)), False)


def argmax(q: Estimates, state: Value, tie_break: Value) -> Value:
    """A best legal action, each of them equally often."""
    below_one = where(constant(1, q.table.dtype) > tie_break, tie_break, 1 - 2**-24)
    return draw(best_of(q, state), maximum(below_one, 0))  # whatever a rule passes


def expectation(probabilities: Value, values: Value) -> Value:
    """Σ probabilities × values, over the actions."""
    return (probabilities * values).sum()


def only_legal(q: Estimates, state: Value, values: Value, otherwise: Operand) -> Value:
    return values if _checked(q).legal is None else where(legal(q, state), values, otherwise)


def draw(weights: Value, uniform: Value) -> Value:
    """An action, with chances in proportion to `weights`, [n_envs, A]."""
    running = weights.cumsum()
    point = (uniform * running[-1]).to(running.dtype, fits=True)
    return (running <= point).sum().below(weights.width)


def _checked(q: Any) -> Estimates:
    if not isinstance(q, Estimates):
        raise TypeError(
            "the first argument is a table, such as q, and then comes a state; a row has its own "
            ".max(), .sum() and [action]"
        )
    return q
