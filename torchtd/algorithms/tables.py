"""Reading and writing estimates: the words that targets are written in."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from torchtd.ops import Operand, Table, Value, constant, maximum, where


@dataclass(frozen=True)
class Estimates:
    """Each learner's Q, [n_envs, S, A]. V is the case of one action.

    Double learning keeps a state's two rows next to each other, and `side` says which is meant.
    """

    table: Table
    legal: Table | None = None  # bool [S, A], or [n_envs, S, A]
    side: Value | None = None

    @property
    def other(self) -> "Estimates":
        """The table that this step does not update. Using it makes a rule a double learner."""
        if self.side is None:
            raise SecondTableNeeded
        return replace(self, side=1 - self.side)

    def row_of(self, state: Value) -> Value:
        _check_index(state, self.table.rows // (1 if self.side is None else 2), "state")
        return state if self.side is None else 2 * state + self.side


class SecondTableNeeded(Exception):
    """A target asked a single table for its `other`."""


@dataclass(frozen=True)
class Transition:
    """S, A, R, S′ and A′, each [n_envs]."""

    state: Value
    action: Value
    reward: Value
    next_state: Value
    next_action: Value  # drawn before the update, and then taken, if the rule uses it
    discount: Value  # γ, or 0 where the episode terminated
    ended: Value  # terminated or truncated
    tie_break: Value  # uniform in [0, 1)
    policy: Callable[[Estimates, Value], Value]  # π(· | state) of the acting policy, [n_envs, A]


Target = Callable[[Estimates, Transition], Value]


def row(q: Estimates, state: Value) -> Value:
    """Q(state, ·), [n_envs, A]."""
    return q.table[q.row_of(state)]


def gather(q: Estimates, state: Value, action: Value | int | None = None) -> Value:
    """Q(state, action), or V(state)."""
    if action is None:
        if q.table.width > 1:
            raise TypeError("Q needs an action; to learn V, use Algorithm(target, predicts=True)")
        action = 0
    _check_index(action, q.table.width, "action")
    return q.table[q.row_of(state), action]


def scatter_add(q: Estimates, state: Value, action: Value, amount: Value) -> None:
    """Q(state, action) += amount."""
    q.table[q.row_of(state), action] += amount


def legal(q: Estimates, state: Value) -> Value:
    """Which actions `state` allows, bool [n_envs, A]."""
    q.row_of(state)  # refuses what is not a state
    return constant([True] * q.table.width, torch.bool) if q.legal is None else q.legal[state]


def row_max(q: Estimates, state: Value) -> Value:
    """The largest Q(state, a) over the legal actions."""
    return largest(q, state, row(q, state))


def argmax(q: Estimates, state: Value, tie_break: Value) -> Value:
    """A best legal action, each of them equally often."""
    uniform = maximum(
        where(constant(1, q.table.dtype) > tie_break, tie_break, 1 - 2**-24), 0
    )  # whatever a rule passes
    return draw(best_of(q, state, row(q, state)), uniform)


def expectation(probabilities: Value, values: Value) -> Value:
    """Σ probabilities × values, over the actions."""
    return (probabilities * values).sum()


def largest(q: Estimates, state: Value, values: Value) -> Value:
    return only_legal(q, state, values, -math.inf).max()


def best_of(q: Estimates, state: Value, values: Value) -> Value:
    """Which legal actions have the largest of `values`, bool [n_envs, A]."""
    # "Not less" holds for NaN too, so a learner that has diverged still has an action to take.
    return only_legal(q, state, ~(values < largest(q, state, values)), False)


def only_legal(q: Estimates, state: Value, values: Value, otherwise: Operand) -> Value:
    return values if q.legal is None else where(q.legal[state], values, otherwise)


def draw(weights: Value, uniform: Value) -> Value:
    """An action, with chances in proportion to `weights`, [n_envs, A]."""
    running = weights.cumsum()
    point = (uniform * running[-1]).to(running.dtype)
    return (running <= point).sum().below(weights.width)


def _check_index(index: Value | int, size: int, kind: str) -> None:
    """Compiled code checks no bounds, so only indices known to fit may reach it."""
    if isinstance(index, Value):
        fits = index.bound == size
    else:
        fits = kind == "action" and isinstance(index, int) and 0 <= index < size
    if not fits:
        sources = f"t.{kind} or t.next_{kind}"
        if kind == "action":
            sources += f", from argmax, or a number below {size}"
        raise TypeError(f"the {kind} must be {sources}")
