"""Choosing the actions that put a model to the hardest test."""

import enum
from collections.abc import Callable

import numpy as np

from torchtd.envs.finite.mdp import MDP

DISCOUNT = 0.995  # near 1, so that a far goal still draws the play
RANDOM_PAIR_WORTH = 4.0  # a pair with several outcomes is tried this many times as often
MOST_BACKUPS = 30_000_000  # outcomes, over all the sweeps of one value iteration
FEWEST_STEPS_BETWEEN_PLANS = 1000
# An outcome that is overdue so many times is sought, until it comes or its absence is proof.
SUSPICIOUS, CONCLUSIVE = 2.0, 60.0


class Aim(enum.Enum):
    """What an episode is for."""

    OPTIMAL = enum.auto()  # the most reward, which is where users will take the model at its word
    LONG = enum.auto()  # the most steps, up to the time limit
    SHORT = enum.auto()  # the starts, and the first draws after a reset
    LEAST_TRIED = enum.auto()


class Steering:
    """Count-based exploration, among the actions that are best for an episode's aim.

    An action's novelty is its own bonus or, if greater, the discounted novelty of where it leads.
    Each real step updates that, as in real-time dynamic programming, and now and then it is
    planned afresh from the model. The planning is plain value iteration: it need not be accurate,
    and `exact`'s solvers take longer to load than most checks take to run.
    """

    def __init__(self, mdp: MDP) -> None:
        self._mdp, n_outcomes = mdp, np.diff(mdp.first)
        # Only states that have actions are planned for, as a space may be far larger than those.
        self._states = np.flatnonzero(mdp.legal.any(1))
        self._legal = mdp.legal[self._states]
        pair = np.flatnonzero(self._legal).repeat(n_outcomes[n_outcomes > 0])
        self._pair, self._goes_on = pair, mdp.probability * ~mdp.terminated
        self._successor = self._states.searchsorted(mdp.next_state).clip(0, len(self._states) - 1)
        self._place = dict(zip(self._states.tolist(), range(len(self._states)), strict=True))
        is_random = n_outcomes > 1
        if mdp.reward_std is not None:
            is_random[n_outcomes > 0] |= mdp.reward_std[mdp.first[:-1][n_outcomes > 0]] > 0
        worth = np.where(is_random, RANDOM_PAIR_WORTH, 1.0).reshape(mdp.legal.shape)
        self._worth = worth[self._states]
        # By state, for those that have been seen.
        self._tries: dict[int, list[int]] = {}
        self._novelty: dict[int, list[float]] = _Lazy(self._planned_novelty)
        reward = self._expected(mdp.probability * mdp.reward)
        self._allowed = {
            Aim.OPTIMAL: self._best_actions(reward),
            Aim.LONG: self._best_actions(self._expected(self._goes_on)),
        }
        self._doubted: set[tuple[int, int]] = set()  # the pairs that have an outcome overdue
        self._next_plan, self._n_untried = 0, int(self._legal.sum())
        self.since_progress = 0  # steps since one of those, or an untried pair, was tried

    @property
    def has_more_to_try(self) -> bool:
        return bool(self._n_untried or self._doubted)

    def begin_episode(self, steps: int) -> None:
        """`steps` have been taken so far. Plans are made less often as that grows."""
        if steps >= self._next_plan:
            self._next_plan = steps + max(steps // 2, FEWEST_STEPS_BETWEEN_PLANS)
            tries = np.zeros(self._legal.shape)
            for state, counts in self._tries.items():
                tries[self._place[state]] = counts
            bonus = self._worth / (1 + tries)
            for state, action in self._doubted:
                bonus[self._place[state], action] = 1.0
            self._plan = self._action_values(bonus, np.maximum)
            self._novelty.clear()

    def action(self, aim: Aim, state: int) -> int:
        novelty = self._novelty[state]
        if aim is Aim.OPTIMAL or aim is Aim.LONG:
            return max(self._allowed[aim][state], key=novelty.__getitem__)
        return novelty.index(max(novelty))

    def update(self, state: int, action: int, successor: int | None, overdue: float) -> None:
        """After a real step. There is no `successor` if it ended the episode."""
        tries = self._tries[state]
        tries[action] += 1
        bonus = self._worth.item(self._place[state], action) / (1 + tries[action])
        self.since_progress = self.since_progress + 1 if tries[action] > 1 else 0
        self._n_untried -= tries[action] == 1
        if SUSPICIOUS < overdue < CONCLUSIVE:
            bonus, self.since_progress = max(bonus, 1.0), 0
            self._doubted.add((state, action))
        elif self._doubted:
            self._doubted.discard((state, action))
        self._novelty[state][action] = bonus
        if successor is not None and (ahead := DISCOUNT * max(self._novelty[successor])) > bonus:
            self._novelty[state][action] = ahead

    def is_spent(self, aim: Aim, state: int, start: int) -> bool:
        """Whether exploring had better begin again at `start`, as it had in a trap."""
        novelty = self._novelty
        return aim is Aim.LEAST_TRIED and 4 * max(novelty[state]) < max(novelty[start])

    def _planned_novelty(self, state: int) -> list[float]:
        self._tries.setdefault(state, [0] * self._mdp.n_actions)
        return self._plan[self._place[state]].tolist()

    def _best_actions(self, reward: np.ndarray) -> dict[int, list[int]]:
        """Each state's, for an expected reward [states, A]."""
        values = self._action_values(reward, np.add)
        is_best = np.isclose(values, values.max(1, keepdims=True), rtol=1e-9, atol=0)
        return _Lazy(lambda state: np.flatnonzero(is_best[self._place[state]]).tolist())

    def _action_values(self, own: np.ndarray, combine: np.ufunc) -> np.ndarray:
        """Value iteration for Q [states, A] = combine(own, the discounted value that follows)."""
        own, value = np.where(self._legal, own, -np.inf), np.zeros(len(self._states))
        illegal = np.where(self._legal, 0.0, -np.inf)
        horizon = min(self._mdp.time_limit or np.inf, 2 * len(value) + 20)
        for _ in range(int(max(min(horizon, MOST_BACKUPS // len(self._pair)), 1))):
            ahead = self._expected(self._goes_on * value[self._successor])
            q = combine(own, DISCOUNT * ahead + illegal)
            change, value = q.max(1) - value, q.max(1)
            if np.ptp(change) <= 1e-4 * np.ptp(value):
                break
        return q

    def _expected(self, weighted: np.ndarray) -> np.ndarray:
        """[states, A]: the sum over each pair's outcomes of weighted [outcomes]."""
        return np.bincount(self._pair, weighted, self._legal.size).reshape(self._legal.shape)


class _Lazy(dict):
    """Makes an entry when it is first asked for."""

    def __init__(self, make: Callable[[int], list]) -> None:
        self._make = make

    def __missing__(self, state: int) -> list:
        return self.setdefault(state, self._make(state))
