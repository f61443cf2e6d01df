"""Markov chains in bundles that share one graph, each chain in a SIMD lane of its own."""

from typing import NamedTuple

import numpy as np

from torchtd.exact.lanes import LANES, aligned_zeros
from torchtd.exact.model import Model
from torchtd.jit import compiled

DENSE_STATES = 1024  # the most for which a step matrix is made


class Chains(NamedTuple):
    first: np.ndarray  # uint64 [S + 1]: where each state's links begin
    successor: np.ndarray  # uint32 [links]
    chance: np.ndarray  # float64 [bundles, links, lanes], 0 where a chain lacks the link
    reward: np.ndarray  # float64 [bundles, S, lanes]
    ending: np.ndarray  # float64 [bundles, S, lanes]

    @property
    def source(self) -> np.ndarray:
        """The state that each link leaves, uint32 [links]."""
        counts = np.diff(self.first).astype(np.int64)
        return np.arange(len(counts), dtype=np.uint32).repeat(counts)

    def step_matrix(self, bundle: int = 0, lane: int = 0) -> np.ndarray:
        """v → r + P v as a product with (v, 1), [S + 1, S + 1]. Its powers take many steps."""
        step = np.zeros((len(self.first), len(self.first)))
        step[:, -1] = np.append(self.reward[bundle, :, lane], 1.0)
        np.add.at(step, (self.source, self.successor), self.chance[bundle, :, lane])
        return step

    @classmethod
    def of(cls, chain: Model) -> "Chains":
        """One chain, in one lane."""
        numbers = (chain.chance, chain.reward, chain.ending)
        return cls(*chain.moves[:2], *(array.reshape(1, -1, 1) for array in numbers))


class Union:
    """The graph of every link that some action has, which all of a model's policies fit."""

    def __init__(self, model: Model) -> None:
        self.model, self.link = model, np.empty(len(model.successor), np.uint32)  # of each move
        self.first = np.zeros(model.n_states + 1, np.uint64)
        successor = np.empty_like(self.link)
        _merge(*model.moves[:2], model.n_actions, self.link, self.first, successor)
        self.successor = successor[: self.first[-1]].copy()
        self.first.flags.writeable = self.successor.flags.writeable = False  # as a model's are

    def follow(self, policies: np.ndarray) -> Chains:
        """The chains of actions, int [bundles, LANES, S], or of probabilities, […, S, A]."""
        sizes = len(self.successor), self.model.n_states, self.model.n_states
        chance, reward, ending = (aligned_zeros(len(policies), size, LANES) for size in sizes)
        model = (*self.model.moves, self.model.reward, self.model.ending, self.link)
        if policies.ndim == 3:
            _follow(model, policies.astype(np.uint32, order="C"), chance, reward, ending)
        else:
            _mix(model, np.ascontiguousarray(policies), chance, reward, ending)
        return Chains(self.first, self.successor, chance, reward, ending)


@compiled
def _merge(
    first: np.ndarray,
    successor: np.ndarray,
    n_actions: int,
    link: np.ndarray,
    first_link: np.ndarray,
    linked: np.ndarray,
) -> None:
    latest, count = np.full(len(first_link), -1), 0  # the last link made to each state
    for state in range(len(first_link) - 1):
        begin = count
        for move in range(first[state * n_actions], first[(state + 1) * n_actions]):
            if latest[successor[move]] < begin:
                latest[successor[move]], linked[count] = count, successor[move]
                count += 1
            link[move] = latest[successor[move]]
        first_link[state + 1] = count


@compiled
def _follow(
    model: tuple, actions: np.ndarray, chances: np.ndarray, rewards: np.ndarray, endings: np.ndarray
) -> None:
    first, _, chance, reward, ending, link = model
    for bundle in range(len(actions)):
        for state in range(len(reward)):
            for lane in range(LANES):
                action = actions[bundle, lane, state]
                rewards[bundle, state, lane] = reward[state, action]
                endings[bundle, state, lane] = ending[state, action]
                pair = state * reward.shape[1] + action
                for move in range(first[pair], first[pair + 1]):
                    chances[bundle, link[move], lane] += chance[move]


@compiled
def _mix(
    model: tuple, shares: np.ndarray, chances: np.ndarray, rewards: np.ndarray, endings: np.ndarray
) -> None:
    first, _, chance, reward, ending, link = model
    for bundle, lane, state, action in np.ndindex(shares.shape):
        share, pair = shares[bundle, lane, state, action], state * reward.shape[1] + action
        rewards[bundle, state, lane] += share * reward[state, action]
        endings[bundle, state, lane] += share * ending[state, action]
        for move in range(first[pair], first[pair + 1]):
            chances[bundle, link[move], lane] += share * chance[move]
