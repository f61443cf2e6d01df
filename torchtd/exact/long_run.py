"""The gain and the bias of one Markov chain, which may have several recurrent classes.

The gain g is the reward per step in the long run, and the bias h is the total of the rewards above
it: g = P g and h = r − g + P h (Puterman, Markov Decision Processes, 8.2). A chain that terminates
earns nothing afterwards.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from torchtd.exact import graph
from torchtd.exact.elimination import GAIN, GAIN_SIZE, VALUE
from torchtd.exact.linear import NARROW_WORK, chain_sums
from torchtd.exact.model import Model
from torchtd.exact.optimal import optimal_values
from torchtd.exact.ordering import pattern_of

SAME_GAIN = 1e-12  # of the mean size of the rewards; gains that differ by less are equal
# The bias's equations are singular. This discount, a few roundings below 1, makes them solvable.
ALMOST_ONE = 1 - 2**-50
MIXING_STEPS = 32  # taken to find a state that is often visited; more would find a better one


class LongRun:
    """By elimination or, if the chain is too tangled for that, by the renewal-reward theorem.

    That theorem gives a class's gain as the reward between two visits to a reference state, over
    the steps between them. Both are totals of a chain that ends, which iteration can find.
    """

    def __init__(self, chain: Model) -> None:
        self.chain, self.reward = chain, chain.reward.ravel()
        affordable = NARROW_WORK * (chain.n_states + len(chain.chance))
        self.pattern = pattern_of(*chain.moves[:2], affordable)
        if self.pattern:
            gain, size = chain_sums(chain, 1.0, self.pattern)[:, [GAIN, GAIN_SIZE]].T
        else:
            gain = self._mean(self.reward)
            cancels = self.reward.min() < 0 < self.reward.max()
            size = self._mean(np.abs(self.reward)) if cancels else np.abs(gain)
        self.gain, self.size = without_rounding(gain, size), size  # [S]; `size` is the mean |r|

    @cached_property
    def bias(self) -> np.ndarray:
        """[S], up to a constant in each recurrent class."""
        excess = self.reward - self.gain
        if self.pattern:
            centred = replace(self.chain, reward=excess[:, None])
            return chain_sums(centred, ALMOST_ONE, self.pattern)[:, VALUE]
        return self._until_reference(excess)

    def _mean(self, reward: np.ndarray) -> np.ndarray:
        """The long-run mean of `reward` [S] from each state, [S]."""
        means = np.zeros(len(reward))
        means[self._references] = self._between_visits(reward) / self._return_times
        if len(self._references) == 1 and not self.chain.ending.any():
            return np.full(len(reward), means.sum())
        return self._until_reference(np.zeros(len(reward)), means)

    @cached_property
    def _return_times(self) -> np.ndarray:
        return self._between_visits(np.ones(len(self.reward)))

    def _between_visits(self, reward: np.ndarray) -> np.ndarray:
        """The total of `reward` [S] from each reference state until it is reached again."""
        later = self.chain.expect(self._until_reference(reward)).ravel()
        return (reward + later)[self._references]

    def _until_reference(self, reward: np.ndarray, worth: np.ndarray | None = None) -> np.ndarray:
        """The total of `reward` [S] until a reference state, plus that state's `worth` [S]."""
        totals = np.zeros(len(reward)) if worth is None else worth.copy()
        others = np.delete(np.arange(len(reward)), self._references)
        stopped = replace(self.chain, reward=reward[:, None]).restricted(others, totals)
        totals[others] = optimal_values(stopped, 1.0)[0]
        return totals

    @cached_property
    def _references(self) -> np.ndarray:
        """A state of each recurrent class. A rare one would make the totals huge."""
        chain, source = self.chain, self.chain.pair
        component = graph.strong_components(chain.first, chain.moves[1])
        transient = component[(chain.crossing(component) | chain.exits).ravel()]
        visits = np.ones(chain.n_states)
        for _ in range(MIXING_STEPS):
            visits += np.bincount(chain.successor, chain.chance * visits[source], len(visits))
        by_visits = np.argsort(-visits)
        labels, most_visited = np.unique(component[by_visits], return_index=True)
        return by_visits[most_visited[~np.isin(labels, transient)]]


def without_rounding(gain: np.ndarray, size: np.ndarray) -> np.ndarray:
    """`gain`, with 0 where rewards whose mean `size` is given cancel but for rounding."""
    return np.where(np.abs(gain) <= SAME_GAIN * size, 0.0, gain)


def endless_total(gain: np.ndarray) -> np.ndarray:
    """The total of rewards that never stop: ±inf by the sign of `gain`, or NaN if they cancel."""
    return np.select([gain > 0, gain < 0], [np.inf, -np.inf], np.nan)
