"""How far back a target's news travels. The simplest case is here: one step."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from torchtd.algorithms.buffer import Buffer
from torchtd.algorithms.schedules import Rate, Schedule
from torchtd.algorithms.tables import Estimates, Target, Transition, gather, scatter_add
from torchtd.ops import Memory, Table, Value


@dataclass(frozen=True)
class Tuning:
    """The settings that shape learning, None where unused. Arrays are [n_envs]."""

    alpha: Schedule
    gamma: np.ndarray
    epsilon: Schedule | None = None
    temperature: Schedule | None = None
    lam: np.ndarray | None = None
    n_step: np.ndarray | None = None
    trace: str | None = None


class Credit:
    """The base of all ways to assign credit."""

    settings: ClassVar[tuple[str, ...]] = ()  # the optional parts of `Tuning` that it uses
    needs_next_action: ClassVar[bool] = False  # even where the target does not
    marks_states: ClassVar[bool] = False  # keeps an integer for each state or pair
    buffer_bytes: ClassVar[int] = 0  # about what a learner's buffer takes, for planning

    def __init__(
        self, target: Target, alpha: Rate, tuning: Tuning, memory: Memory, table: Table
    ) -> None:
        self.target, self.alpha = target, alpha
        self.gamma = memory.given(memory.real, value=tuning.gamma)
        self.buffer: Buffer | None = None
        self.prepare(tuning, memory, table)

    def prepare(self, tuning: Tuning, memory: Memory, table: Table) -> None:
        """Make whatever else each learner must remember."""

    def assign(self, q: Estimates, t: Transition) -> None:
        raise NotImplementedError

    def update(self, q: Estimates, t: Transition, target: Value) -> None:
        """Q(S, A) ← Q(S, A) + α [target − Q(S, A)]"""
        error = target - gather(q, t.state, t.action)
        scatter_add(q, t.state, t.action, self.visit(q, t) * error)

    def visit(self, q: Estimates, t: Transition) -> Value:
        """Count a visit to (S, A), and give its α."""
        self.alpha.count(q.row_of(t.state), t.action)
        return self.alpha.at((q.row_of(t.state), t.action))


class OneStep(Credit):
    """Only the pair just left learns from a step."""

    def assign(self, q: Estimates, t: Transition) -> None:
        self.update(q, t, self.target(q, t))
