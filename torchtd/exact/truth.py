"""What a batch of learners is scored against: the exact values at each one's own γ."""

import math
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from torchtd.errors import UsageError
from torchtd.exact import optima
from torchtd.exact.optimal import optimal_values
from torchtd.exact.returns import PolicyScores, score_chain
from torchtd.exact.task import Task, remembered, task_of
from torchtd.exact.values import Values

if TYPE_CHECKING:
    from torchtd.envs.finite.mdp import MDP

NO_GAP = 1e-9  # relative; a smaller shortfall is rounding
CANCELLED = 1e-10  # of the usual reward: what rounding may leave of a sum that should be 0


class Truth:
    """The optimal values at `gamma` [n], or those of the policy with `probabilities` [rows, A].

    Tables have an entry for each of the G distinct discounts, and NaN wherever no error counts.
    """

    def __init__(self, mdp: "MDP", gamma: Any, probabilities: np.ndarray | None = None) -> None:
        self.task, self.probabilities = task_of(mdp), probabilities
        gammas, self.which = np.unique(np.asarray(gamma, float).ravel(), return_inverse=True)
        self.refusal: str | None = None  # why some discount has no values
        self.markov = True  # or else hidden state matters, and the optima are upper bounds
        self.q = np.full((len(gammas), mdp.n_rows, mdp.n_actions), math.nan)
        self.v, self.v_on_course = np.full((2, len(gammas), mdp.n_rows), math.nan)
        self.start = np.bincount(self.task.rows, self.task.start, mdp.n_rows)
        start_value, values = np.full(len(gammas), math.nan), None
        for i, discount in enumerate(gammas.tolist()):
            try:
                values = self._solved(discount, values)
            except UsageError as error:  # learning still makes sense, under a time limit say
                self.refusal = str(error)
                continue
            start_value[i], self.markov = values.start_value, self.markov and values.markov
            if values.markov or probabilities is not None or _attained(values):
                counted = values.scored[:, None] & self.task.legal_rows & np.isfinite(values.q)
                np.copyto(self.q[i], values.q, where=counted)
                np.copyto(self.v[i], values.v, where=values.scored & np.isfinite(values.v))
                np.copyto(self.v_on_course[i], self.v[i], where=values.on_course)
        self.start_value = start_value[self.which]  # [n]

    def gap(self, scores: PolicyScores) -> np.ndarray:
        """V*(start) − V^π(start), [n], and exactly 0 for an optimal policy.

        Where V* is not a finite number, returns within the time limit stand in for the values,
        and with no limit rewards per step do.
        """
        best, task = self.start_value, self.task
        # A policy whose total has no value falls short of any that has one.
        own = np.where(np.isnan(scores.start_value), -np.inf, scores.start_value)
        if not (finite := np.isfinite(best)).all():
            other = optima.best_return(task, task.limit) if task.limit else optima.best_gain(task)
            own = np.where(finite, own, scores.returns if task.limit else scores.reward_per_step)
            best = np.where(finite, best, other)
        return _shortfall(task, best, own)

    @property
    def expected_return(self) -> float:
        """The evaluated policy's."""
        return self._earnings[0]

    @property
    def reward_per_step(self) -> float:
        """The evaluated policy's, if the task never ends."""
        return self._earnings[3]

    @cached_property
    def _earnings(self) -> tuple[float, bool, float, float]:
        if self.probabilities is None:
            return math.nan, False, math.nan, math.nan
        chain = self.task.model.under(self.probabilities[self.task.rows])
        return score_chain(self.task, chain, 0.0)

    def _solved(self, gamma: float, nearby: Values | None) -> Values:
        if nearby is None or gamma == 1 or self.probabilities is not None:
            return Values.of(self.task, gamma, self.probabilities)
        solved = optimal_values(self.task.model, gamma, nearby.optimal_actions)
        return Values(self.task, gamma, None, None, *solved)


def gain_gap(mdp: "MDP", gains: np.ndarray) -> np.ndarray:
    """The optimal reward per step less `gains` [n], and exactly 0 for an optimal policy."""
    task = task_of(mdp)
    return _shortfall(task, np.float64(optima.best_gain(task)), gains)


def _shortfall(task: Task, best: np.ndarray | np.float64, own: np.ndarray) -> np.ndarray:
    """`best` − `own`, with 0 where that is only rounding."""
    gap = np.where(best - own <= NO_GAP * np.abs(best), 0.0, best - own)
    reward = task.model.reward
    # Where rewards cancel, rounding is relative to them and not to their sum.
    if reward.min() < 0 and ((gap > 0) & (gap <= CANCELLED * np.abs(reward).max())).any():
        gap[gap <= CANCELLED * _usual_reward(task)] = 0.0
    return gap


@remembered
def _usual_reward(task: Task) -> float:
    """The mean size of the rewards that good play meets, which no avoidable penalty affects."""
    gamma = 0.99
    chain = task.model.follow(optima.best_values(task, gamma)[1])
    sizes = optimal_values(replace(chain, reward=np.abs(chain.reward)), gamma)[0]
    return (1 - gamma) * task.from_start(sizes)


def _attained(values: Values) -> bool:
    """Whether a table can be optimal although state is hidden, as in Blackjack."""
    task = values.task
    own = score_chain(task, task.model.follow(values.greedy[task.rows]), values.gamma)[2]
    return math.isclose(own, values.start_value, rel_tol=NO_GAP)
