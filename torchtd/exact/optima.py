"""The most that any policy can earn from the start, by each measure."""

import contextlib
import math
from typing import TYPE_CHECKING

import numpy as np

from torchtd.errors import UsageError
from torchtd.exact.average_reward import GainOptimum, optimal_gains, total_rewards
from torchtd.exact.horizon import values_within
from torchtd.exact.optimal import NoValue, optimal_values
from torchtd.exact.task import Task, remembered, task_of

if TYPE_CHECKING:
    from torchtd.envs.finite.mdp import MDP


def optimal_return(mdp: "MDP") -> float:
    """The highest expected undiscounted return within the time limit that any policy has.

    With no limit it is the best total reward: inf or −inf if that grows or falls for ever, and
    NaN if it has no value.
    """
    task = task_of(mdp)
    return best_return(task, task.limit)


def optimal_returns_by_row(mdp: "MDP") -> np.ndarray:
    """The `optimal_return` of an episode that starts in each row, [rows]. It needs a time limit."""
    task = task_of(mdp)
    assert task.limit
    starts = np.bincount(task.rows, task.start, task.n_rows)
    weights = np.where(starts[task.rows] > 0, task.start, 1.0)
    totals = np.bincount(
        task.rows, weights * values_within(task.model, 1.0, task.limit), len(starts)
    )
    return totals / np.maximum(np.bincount(task.rows, weights, len(starts)), 1e-300)


def optimal_gain(mdp: "MDP") -> float:
    """The highest long-run reward per step from the start, or NaN if episodes can terminate."""
    return best_gain(task_of(mdp))


def never_ends(mdp: "MDP") -> bool:
    """Whether reward per step is what matters, because no episode can terminate.

    A time limit does not count. A trap counts as an end if nothing earns more in the long run.
    """
    return is_endless(task_of(mdp))


def is_endless(task: Task) -> bool:
    return task.never_ends and not (task.can_stop and best_gain(task) == 0)


@remembered
def best_values(task: Task, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """The optimal values [S] and actions [S], which the caller must not change."""
    if gamma == 1 and task.never_ends:
        return total_rewards(task.model, gain_optimum(task))
    return optimal_values(task.model, gamma)


@remembered
def gain_optimum(task: Task) -> GainOptimum:
    return optimal_gains(task.model)


@remembered
def best_return(task: Task, limit: int | None) -> float:
    model, start = task.model, task.start
    if not task.live.all():  # a loop out of reach must not count
        model, start = model.renumbered(np.flatnonzero(task.live)), start[task.live]
    try:
        if task.never_ends and not limit:
            return task.from_start(best_values(task, 1.0)[0])
        values = values_within(model, 1.0, limit) if limit else optimal_values(model, 1.0)[0]
    except UsageError as error:
        return error.value if isinstance(error, NoValue) else math.nan
    return float(start[start > 0] @ values[start > 0])


@remembered
def best_gain(task: Task) -> float:
    """NaN if episodes can terminate, or if float64 cannot find it."""
    with contextlib.suppress(UsageError):
        if task.never_ends:
            return task.from_start(gain_optimum(task).gain)
    return math.nan
