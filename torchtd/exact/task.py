"""An MDP as the solvers see it, with what they have worked out about it so far."""

import dataclasses
import functools
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from torchtd.errors import UsageError
from torchtd.exact.model import Model

if TYPE_CHECKING:
    from torchtd.envs.finite.mdp import MDP

REMEMBERED = 4  # answers to one question, such as the optimal values at each of several γ
Answer = TypeVar("Answer")


class Task:
    """It holds no reference to the MDP itself, so that it is forgotten along with it."""

    def __init__(self, mdp: "MDP") -> None:
        if mdp.timelines:
            raise UsageError(
                "This MDP differs between learners or changes as they learn. "
                "Solve one of its models, mdp.at(learner, step)."
            )
        self.start, self.limit, self.legal = np.array(mdp.start), mdp.time_limit, mdp.legal
        self.starts, self.hidden = np.flatnonzero(mdp.start), mdp.row is not None
        self.rows = np.arange(mdp.n_states) if mdp.row is None else mdp.row.astype(np.int64)
        self.n_rows, self.observations, self.actions = mdp.n_rows, mdp.observations, mdp.actions
        self.answers: dict[str, dict[tuple, Any]] = {}

        self.model = model = Model.of(mdp)
        self.ended = np.zeros(mdp.n_states, bool)  # the states entered only by terminating
        self.can_stop = False  # by terminating, or by entering a trap
        self.never_ends = True  # no episode can terminate, though it may enter a trap
        if model.exits.any():
            last = np.flatnonzero(mdp.terminated)
            state = (np.searchsorted(mdp.first, last, "right") - 1) // mdp.n_actions
            last = last[self.live[state] & (mdp.probability[last] > 0)]
            self.can_stop = len(last) > 0
            self.never_ends = not self.can_stop or bool(
                mdp.trapped is not None and mdp.trapped[last].all()
            )
            self.ended[mdp.next_state[last]] = True
            self.ended &= ~self.live
            # What is listed for a state that no episode continues from, a loop say, does not count.
            needed = model.steps_from(~self.ended) >= 0
            self.model = dataclasses.replace(model, legal=model.legal & needed[:, None])

    @cached_property
    def live(self) -> np.ndarray:
        """The states in which an episode can be under way, bool [S]."""
        return self.model.steps_from(self.start > 0) >= 0

    @cached_property
    def legal_rows(self) -> np.ndarray:
        """bool [rows, A]"""
        legal = np.zeros((self.n_rows, self.model.n_actions), bool)
        legal[self.rows] = self.legal
        return legal

    def from_start(self, values: np.ndarray) -> float:
        """The mean of `values` [S] over the starts."""
        with np.errstate(invalid="ignore"):  # inf and −inf have no mean
            return float((self.start[self.starts] * values[self.starts]).sum())


_tasks: "WeakKeyDictionary[MDP, Task]" = WeakKeyDictionary()


def task_of(mdp: "MDP") -> Task:
    if mdp not in _tasks:
        _tasks[mdp] = Task(mdp)
    return _tasks[mdp]


def remembered(question: Callable[..., Answer]) -> Callable[..., Answer]:
    """Keep the latest answers to `question(task, …)` for as long as the task lives."""

    @functools.wraps(question)
    def answer(task: Task, *given: Any) -> Answer:
        known = task.answers.setdefault(question.__name__, {})
        found = known[given] = known[given] if given in known else question(task, *given)
        if len(known) > REMEMBERED:
            del known[next(iter(known))]
        return found

    return answer


def terminal_rows(mdp: "MDP") -> np.ndarray:
    """The rows that episodes enter only by terminating, bool [rows]."""
    task, ended = task_of(mdp), np.zeros(mdp.n_rows, bool)
    ended[task.rows[task.ended]] = True
    ended[task.rows[task.live]] = False
    return ended
