"""How learners choose actions. `values` is the row they act on, [n_envs, A]."""

import abc

from torchtd.algorithms.schedules import Rate
from torchtd.algorithms.tables import Estimates, best_of, draw, largest, legal, only_legal
from torchtd.ops import Table, Value, exp, where


class Policy(abc.ABC):
    rate: Rate | None = None  # how much it explores

    @abc.abstractmethod
    def weights(self, q: Estimates, state: Value, values: Value) -> Value:
        """Numbers in proportion to π(· | state), [n_envs, A]."""

    def probabilities(self, q: Estimates, state: Value, values: Value) -> Value:
        weights = self.weights(q, state, values)
        return weights * (1 / weights.sum())

    def choose(self, q: Estimates, state: Value, values: Value, coin: Value, dice: Value) -> Value:
        """An action, from two uniform numbers."""
        return draw(self.weights(q, state, values), dice)


class EpsilonGreedy(Policy):
    """Any legal action with chance ε, and otherwise a best one."""

    rate: Rate

    def __init__(self, epsilon: Rate) -> None:
        self.rate = epsilon

    def weights(self, q: Estimates, state: Value, values: Value) -> Value:
        epsilon, best = self.rate.at(state, uncounted=1), best_of(q, state, values)
        by_chance = epsilon / legal(q, state).sum()
        return only_legal(
            q, state, where(best, by_chance + (1 - epsilon) / best.sum(), by_chance), 0
        )

    def probabilities(self, q: Estimates, state: Value, values: Value) -> Value:
        return self.weights(q, state, values)

    def choose(self, q: Estimates, state: Value, values: Value, coin: Value, dice: Value) -> Value:
        explores = coin < self.rate.at(state, uncounted=1)
        return draw(best_of(q, state, values) | only_legal(q, state, explores, False), dice)


class Softmax(Policy):
    """Each legal action in proportion to exp(value / temperature)."""

    rate: Rate

    def __init__(self, temperature: Rate) -> None:
        self.rate = temperature

    def weights(self, q: Estimates, state: Value, values: Value) -> Value:
        # Measured from the best action, no weight is above 1, so none can overflow.
        behind = (values - largest(q, state, values)) / self.rate.at(state, uncounted=1)
        return only_legal(q, state, where(behind < 0, exp(behind), 1), 0)


class Fixed(Policy):
    """The policy that prediction evaluates: probabilities [S, A], within the legal actions."""

    def __init__(self, probabilities: Table, allowed: Table | None) -> None:
        self.table, self.allowed = probabilities, allowed

    def weights(self, q: Estimates, state: Value, values: Value) -> Value:
        if self.allowed is None:
            return self.table[state]
        allowed = self.allowed[state]
        weights = where(allowed, self.table[state], 0)
        return where(weights.max() > 0, weights, allowed)
