"""A task's values, from those of its states to those of the rows that a learner sees."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from torchtd.envs.policies import greedy
from torchtd.exact.average_reward import optimal_gains, total_rewards
from torchtd.exact.chains import Chains
from torchtd.exact.horizon import require_time, values_within
from torchtd.exact.long_run import SAME_GAIN, LongRun
from torchtd.exact.model import REST, Model, some
from torchtd.exact.optima import best_gain, best_values
from torchtd.exact.optimal import finishing_policy, optimal_values, tied_actions
from torchtd.exact.returns import score_chain
from torchtd.exact.stepping import sums_within
from torchtd.exact.task import Task

ALIKE = 1e-9  # relative; values this close are the same
MOST_VISITS = 10_000  # steps over which to count how often each hidden state is met
STAGE_WORK = 1e5  # what Python adds to each step of a horizon, in moves followed


@dataclass(frozen=True, eq=False)
class Values:
    """The optimal values, or those of the policy with `probabilities`."""

    task: Task
    gamma: float
    probabilities: np.ndarray | None  # [rows, A]; with a horizon, at the first step
    horizon: int | None
    following: np.ndarray  # [S]: what each state is worth as the next one
    optimal_actions: np.ndarray | None = None  # [S], before ties are broken
    by_step: np.ndarray | None = None  # [horizon, rows, A], if the policy depends on the step
    first_step: "Values | None" = None  # if these are the values of a later step of a horizon

    @classmethod
    def of(
        cls, task: Task, gamma: float, probabilities: np.ndarray | None, horizon: int | None = None
    ) -> "Values":
        """`probabilities` is [rows, A], or [horizon, rows, A]."""
        if probabilities is None and horizon is None:
            return cls(task, gamma, None, None, *best_values(task, gamma))
        if probabilities is not None and probabilities.ndim == 3:
            following = np.zeros(task.model.n_states)
            for own in probabilities[:0:-1]:
                following = cls(task, gamma, own, 1, following).state_v
            return cls(task, gamma, probabilities[0], horizon, following, by_step=probabilities)
        # In a policy's chain there is one action, so the best policy is the only one.
        model = task.model if probabilities is None else task.model.under(probabilities[task.rows])
        if horizon is not None:
            following = values_within(model, gamma, horizon - 1)
        elif gamma == 1 and task.never_ends:
            following = total_rewards(model, optimal_gains(model))[0]
        else:
            following = optimal_values(model, gamma)[0]
        return cls(task, gamma, probabilities, horizon, following)

    @cached_property
    def state_q(self) -> np.ndarray:
        """[S, A]"""
        q = self.task.model.action_values(self.gamma, self.following)
        q[self.task.ended] = 0.0
        return q

    @cached_property
    def state_v(self) -> np.ndarray:
        """[S]"""
        if self.horizon is None:
            return np.where(self.task.ended, 0.0, self.following)
        v = self._chain.reward + self.gamma * self._chain.expect(self.following)
        return np.where(self.task.ended, 0.0, v.ravel())

    @cached_property
    def state_greedy(self) -> np.ndarray:
        """int64 [S]"""
        task, actions = self.task, self.optimal_actions
        if actions is None:
            return greedy(self._preferences, task.legal)
        if task.model.exits.any() or self.gamma == 1:
            actions = finishing_policy(task.model, self.gamma, self._tied, actions)
        idle, actions = np.flatnonzero(task.ended | (actions == REST)), actions.copy()
        actions[idle] = task.legal[idle].argmax(1)
        return actions

    @property
    def start_value(self) -> float:
        return self.task.from_start(self.state_v)

    @cached_property
    def q(self) -> np.ndarray:
        return self._by_row(self.state_q)

    @cached_property
    def v(self) -> np.ndarray:
        return self._by_row(self.state_v)

    @cached_property
    def greedy(self) -> np.ndarray:
        """int64 [rows]"""
        if not self.task.hidden:
            return self.state_greedy
        actions = greedy(self._by_row(self._preferences), self.task.legal_rows)
        if not self._by_gain and self.markov:  # so that ties stay broken towards finishing
            actions[self.task.rows[self.task.live]] = self.state_greedy[self.task.live]
        return actions

    @cached_property
    def _by_gain(self) -> bool:
        """Whether the values are endless totals, which cannot tell one action from another."""
        return self.task.never_ends and not np.isfinite(self.following).all()

    @cached_property
    def _preferences(self) -> np.ndarray:
        """[S, A], whose largest entry in each row is the best action's."""
        model = self.task.model
        if not self._by_gain:
            return self.state_q
        if self.optimal_actions is not None:
            return 1.0 * (self.optimal_actions[:, None] == np.arange(model.n_actions))
        # Policy improvement for average reward: by the gain first, and then by the bias.
        own = LongRun(self._chain)
        gains = np.where(model.legal, model.expect(own.gain), -np.inf)
        best = gains >= (gains.max(1) - SAME_GAIN * own.size)[:, None]
        return np.where(best, model.action_values(1.0, own.bias), -np.inf)

    @property
    def start(self) -> np.ndarray:
        return np.bincount(self.task.rows, self.task.start, self.task.n_rows)

    @cached_property
    def scored(self) -> np.ndarray:
        """The rows that can be reached, by the evaluated policy if there is one."""
        if self.probabilities is None:
            return self._rows_of(self.task.live)
        return self._rows_of(self._chain.steps_from(self.task.start > 0) >= 0)

    @property
    def on_course(self) -> np.ndarray:
        """The rows that the evaluated policy, or some optimal one, can reach."""
        if self.probabilities is not None:
            return self.scored
        return self._rows_of(self.task.model.steps_from(self.task.start > 0, self._tied) >= 0)

    @cached_property
    def markov(self) -> bool:
        """Whether all the states behind each observation have the same values."""
        if not self.task.hidden:
            return True
        task, live = self.task, self.task.live
        if self._by_gain:
            return math.isclose(self.earnings[1], best_gain(task), rel_tol=ALIKE)
        sizes = np.nan_to_num(np.abs(self.following), posinf=0)
        rounding = ALIKE * (np.abs(task.model.reward) + task.model.expect(sizes))
        own, shown = self.state_q[live], self.q[task.rows[live]]
        return bool(np.isclose(own, shown, ALIKE, rounding[live]).all())

    @cached_property
    def earnings(self) -> tuple[float, float]:
        """The policy's undiscounted return, and its reward per step if the task never ends."""
        task, chain, optimal = self.task, self._acted_chain, self.probabilities is None
        if self.horizon is None or not (optimal or self.by_step is not None):
            total, _, _, gain = score_chain(task, chain, 0.0)
            if self.horizon:
                total = sums_within(Chains.of(chain), task.start, self.horizon).item()
            return total, gain
        if self.gamma == 1 and not (optimal and task.hidden):
            return self.start_value, np.nan
        totals, left = np.zeros(len(self.following)), self.horizon
        for stage in self.stages():
            totals, left = stage._acted_chain.action_values(1.0, totals).ravel(), left - 1
        return task.from_start(values_within(stage._acted_chain, 1.0, left, totals)), np.nan

    def stages(self) -> Iterator["Values"]:
        """The values with one step to go, then two, up to the horizon.

        It stops early once they have settled. All the earlier steps are then like the last given.
        """
        assert self.horizon
        model, following = self.task.model, np.zeros(len(self.following))
        require_time(self.gamma, self.horizon, STAGE_WORK + 3 * len(model.chance))
        for left in range(1, self.horizon + 1):
            own = self.probabilities if self.by_step is None else self.by_step[-left]
            stage = replace(
                self, probabilities=own, horizon=left, following=following, first_step=self
            )
            yield stage
            settled = (stage.state_v == following).all() or self.gamma**left == 0
            if settled and self.by_step is None:
                return
            following = stage.state_v

    @cached_property
    def _tied(self) -> np.ndarray:
        assert self.optimal_actions is not None
        return tied_actions(self.task.model, self.state_q, self.following, self.optimal_actions)

    @cached_property
    def _chain(self) -> Model:
        if self.probabilities is None:
            return self.task.model.follow(self.state_greedy)
        return self.task.model.under(self.probabilities[self.task.rows])

    @cached_property
    def _acted_chain(self) -> Model:
        """The chain of the policy that users get, which sees only rows."""
        if self.probabilities is None and self.task.hidden:
            return self.task.model.follow(self.greedy[self.task.rows])
        return self._chain

    @cached_property
    def _shares(self) -> np.ndarray:
        """Each state's share of the visits to its row, [S]; equal shares in a row never visited."""
        if self.first_step:
            return self.first_step._shares
        task, chain, source = self.task, self._chain, self._chain.pair
        visits, present = np.zeros(chain.n_states), task.start
        for _ in range(min(task.limit or MOST_VISITS, MOST_VISITS)):
            visits += present
            present = np.bincount(chain.successor, chain.chance * present[source], len(visits))
            if present.sum() < 1e-15:
                break
        for stand_in in (task.live, True):
            visits += stand_in & (np.bincount(task.rows, visits)[task.rows] == 0)
        return visits / np.bincount(task.rows, visits)[task.rows]

    def _by_row(self, table: np.ndarray) -> np.ndarray:
        """The mean of `table` [S, …] over each row's states, [rows, …]."""
        if not self.task.hidden:
            return table
        counted, means = self._shares > 0, np.zeros((self.task.n_rows, *table.shape[1:]))
        with np.errstate(invalid="ignore"):  # inf and −inf have no mean
            np.add.at(means, self.task.rows[counted], (table[counted].T * self._shares[counted]).T)
        return means

    def _rows_of(self, states: np.ndarray) -> np.ndarray:
        """The rows of those of `states` [S] in which there is something to do, bool [rows]."""
        rows = np.zeros(self.task.n_rows, bool)
        rows[self.task.rows[states & some(self.task.legal)]] = True
        return rows
