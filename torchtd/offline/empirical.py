"""The maximum-likelihood model of a log.

A *pair* is a state and an action seen in it; for prediction each state is one pair. A *link* is
all of a pair's steps that lead to one place. Besides the S states that the log leaves, a step can
lead to place S, a state of unknown value, or to place S + 1, the end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from torchtd.envs.labels import NONE
from torchtd.jit import compiled
from torchtd.offline.log import Log

_FEWEST_BLOCKS, _SHORTEST_BLOCK = 50, 100


@dataclass
class Task:
    """What all the models of one log share."""

    gamma: float
    max_sweeps: int
    sweeps: int = 0  # the most that any one set of values has needed


class Steps(NamedTuple):
    """Block b owns steps `first[b]` up to `first[b + 1]`. The other arrays are [N].

    A block is what is resampled or held out: an episode, or a piece of a very long one.
    """

    first: np.ndarray
    state: np.ndarray
    action: np.ndarray
    successor: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    weight: np.ndarray


class Means(NamedTuple):
    """What some of the steps say about each pair. Its Q is `reward + onward @ values`."""

    weight: np.ndarray  # [P]: of its steps
    reward: np.ndarray  # [P]
    onward: csr_array  # [P, S + 2]: the chance of each place, times its discount
    leaves: np.ndarray  # bool [P]: whether it can lead to place S or S + 1


class Model:
    """S states, P pairs in order of state, and K links in order of pair."""

    def __init__(
        self, steps: Steps, task: Task, name: Callable[[Any], str], overlapping: bool = False
    ) -> None:
        """`name` gives a state's label. Steps are `overlapping` if they share their rewards."""
        self.steps, self.task, self.name, self.overlapping = steps, task, name, overlapping
        self.pair, self.pair_state, self.pair_action = _merge(steps.state, steps.action)
        self.link, self.link_pair, self.successor = _merge(self.pair, steps.successor)
        self.first_pair, self.first_link = _starts(self.pair_state), _starts(self.link_pair)
        self.n_states, self.n_pairs = len(self.first_pair) - 1, len(self.pair_state)
        self.visits = np.bincount(self.pair)
        self.link_weight = np.bincount(self.link, steps.weight)
        self.link_reward = np.bincount(self.link, steps.weight * steps.reward)
        self.link_discount = np.where(self.successor > self.n_states, 0, task.gamma)
        if overlapping:
            discount = np.bincount(self.link, steps.weight * steps.discount)
            self.link_discount = ratio(discount, self.link_weight)
        self.means = self.means_of(self.link_weight, self.link_reward)

    def means_of(self, weight: np.ndarray, reward: np.ndarray) -> Means:
        """From the sums [K] of some steps' weights and weighted rewards."""
        total = self.per_pair(weight)
        chance = ratio(weight, total[self.link_pair]) * self.link_discount
        shape = self.n_pairs, self.n_states + 2
        onward = csr_array((chance, self.successor, self.first_link), shape)
        leaves = self.per_pair(weight * (self.successor >= self.n_states)) > 0
        return Means(total, ratio(self.per_pair(reward), total), onward, leaves)

    def per_pair(self, of_links: np.ndarray) -> np.ndarray:
        """Sums [P], from [K]."""
        return np.bincount(self.link_pair, of_links)

    def per_state(self, of_pairs: np.ndarray) -> np.ndarray:
        """Sums [S], from [P]."""
        return np.bincount(self.pair_state, of_pairs)

    def shares(self, weight: np.ndarray) -> np.ndarray:
        """[P]: each pair's share of its state's `weight` [P]."""
        return ratio(weight, self.per_state(weight)[self.pair_state])

    def best(self, *scores: np.ndarray) -> np.ndarray:
        """[S]: the pair with the highest of the first `scores` [P]; later ones break ties."""
        running = np.ones(self.n_pairs, bool)
        for score in scores:
            score = np.where(running, score, -np.inf)
            running &= score == np.maximum.reduceat(score, self.first_pair[:-1])[self.pair_state]
        winners = np.flatnonzero(running)
        return winners[_starts(self.pair_state[winners])[:-1]]

    def taking(self, choice: np.ndarray) -> np.ndarray:
        """The chances [P] of the policy that takes the pairs in `choice` [S]."""
        return np.bincount(choice, minlength=self.n_pairs).astype(float)

    def errors(self, values: np.ndarray, q: np.ndarray) -> np.ndarray:
        """[N]: each step's target under `values` [S + 2], less its pair's `q` [P]."""
        errors = values[self.steps.successor]
        errors *= self.steps.discount
        errors += self.steps.reward
        errors -= q[self.pair]
        errors[self.steps.weight == 0] = 0
        return errors

    def varies(self) -> bool:
        """Whether some pair was seen to have two outcomes."""
        counted, one = self.steps.weight > 0, np.zeros(len(self.link_pair))
        link, reward = self.link[counted], self.steps.reward[counted]
        one[link] = reward
        branches = np.count_nonzero(self.link_weight) > self.n_pairs
        return bool(branches or (one[link] != reward).any())


def one_step(log: Log, task: Task) -> Model:
    """The model in which each step bootstraps from the next state, as TD's do."""
    n_states = int(log.state.max()) + 1
    successor = np.where(log.next_state == NONE, n_states, np.minimum(log.next_state, n_states))
    successor[log.terminated] = n_states + 1
    discount = np.where(log.terminated, 0.0, task.gamma)
    first = _blocks(log.first, _SHORTEST_BLOCK)
    steps = Steps(first, log.state, log.action, successor, log.reward, discount, _weights(log))
    return Model(steps, task, log.name)


def whole_returns(log: Log, model: Model) -> Model:
    """The model in which each step runs to its episode's end, and bootstraps if that was cut.

    A last step that gave up its weight is known not to have terminated. So what follows is worth
    not its state's value but that of a *twin*, fitted to the state's steps that went on.
    """
    _, state, action, successor, reward, discount, weight = model.steps
    cut, n_states, gamma = weight == 0, model.n_states, model.task.gamma
    twinned = np.unique(state[cut])
    twin = np.full(n_states, NONE, np.int32)
    twin[twinned] = n_states + np.arange(len(twinned))
    successor = np.where(successor < n_states, successor, successor + len(twinned))
    last = log.first[1:] - 1
    successor = np.where(cut[last], twin[state[last]], successor[last]).repeat(np.diff(log.first))
    reward, discount = np.where(cut, 0, reward), np.where(cut, 1, discount)
    _accumulate(log.first, reward, discount)

    rest = [action, successor, reward, discount, weight]
    if len(copied := np.flatnonzero((log.next_state != NONE) & (twin[state] != NONE))):
        rest = [np.insert(each, copied, each[copied]) for each in rest]
        state = np.insert(state, copied, twin[state[copied]])
    first = log.first if gamma == 1 else _blocks(log.first, _SHORTEST_BLOCK + 10 / (1 - gamma))
    steps = Steps(first + np.searchsorted(copied, first), state, *rest)
    named = np.append(np.arange(n_states), twinned)
    return Model(steps, model.task, lambda at: log.name(named[at]), overlapping=True)


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """The quotient, and 0 where `bottom` is 0."""
    return np.divide(top, bottom, out=np.zeros(np.shape(top)), where=bottom != 0)


def _merge(major: np.ndarray, minor: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Number the distinct (major, minor) in order: (each step's number, majors, minors)."""
    width = int(minor.max()) + 1
    numbers, keys = pd.factorize(major * np.int64(width) + minor, sort=True)
    return numbers.astype(np.int32), keys // width, keys % width


def _starts(owners: np.ndarray) -> np.ndarray:
    return np.append(np.flatnonzero(np.diff(owners, prepend=-1)), len(owners))


def _blocks(first: np.ndarray, shortest: float) -> np.ndarray:
    """Episodes, cut where they are so long that too few would be left to resample."""
    length = int(max(first[-1] / _FEWEST_BLOCKS, shortest))
    long = np.flatnonzero(np.diff(first) > length)
    cuts = (np.arange(first[e] + length, first[e + 1], length) for e in long)
    return np.sort(np.concatenate([first, *cuts]), kind="stable")


def _weights(log: Log) -> np.ndarray:
    """float64 [N]. A step with no next state hands its weight to those of its pair that have one.

    Dropping it would count the episodes that ended at that step and not those that went on.
    """
    seen = log.next_state != NONE
    lost = ~seen & ~log.terminated
    if not lost.any():
        return np.broadcast_to(1.0, seen.shape)
    pair = _merge(log.state, log.action)[0]
    donors, gifts = np.bincount(pair, seen), np.bincount(pair, lost)
    weight = np.where(seen, (1 + gifts / np.maximum(donors, 1))[pair], 1.0)
    weight[lost & (donors > 0)[pair]] = 0
    return weight


@compiled
def _accumulate(first: np.ndarray, reward: np.ndarray, discount: np.ndarray) -> None:
    """Turn each step's reward and discount into those of the rest of its episode."""
    for episode in range(len(first) - 1):
        for step in range(first[episode + 1] - 2, first[episode] - 1, -1):
            reward[step] += discount[step] * reward[step + 1]
            discount[step] *= discount[step + 1]
