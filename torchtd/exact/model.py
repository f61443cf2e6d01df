"""An MDP reduced to what expectations need, and the chain that a policy makes of it."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from torchtd.exact import graph
from torchtd.exact.chunks import in_chunks
from torchtd.exact.ordering import Pattern, pattern_of
from torchtd.jit import compiled

if TYPE_CHECKING:
    from torchtd.envs.finite.mdp import MDP

REST = -1  # in a table of actions: collect nothing from here on
TINY_MOVES = 4000
CACHED_MOVES = 1_000_000
FAIR = 1e-15  # relative; a smaller mean reward is 0, as at γ = 1 its rounding would add up for ever


@dataclass(frozen=True, eq=False)
class Model:
    """Mean rewards and the moves that do not terminate. With one action it is a Markov chain."""

    first: np.ndarray  # int64 [S * A + 1]: where each pair's moves begin
    successor: np.ndarray  # int32 [moves]
    chance: np.ndarray  # float64 [moves], all positive
    reward: np.ndarray  # float64 [S, A]
    ending: np.ndarray  # float64 [S, A]: the probability of terminating
    legal: np.ndarray  # bool [S, A]

    def __post_init__(self) -> None:
        # Some are the MDP's own, and a mix of writable and not would compile each kernel twice.
        for array in (self.first, self.successor, self.chance):
            array.flags.writeable = False

    @classmethod
    def of(cls, mdp: "MDP") -> "Model":
        """An illegal action ends the episode with no reward."""
        reward, ending = np.empty((2, *mdp.legal.shape))
        counts = np.empty(reward.size, np.int64)
        outcomes = mdp.first.view(np.uint64), mdp.probability, mdp.reward, mdp.terminated
        reduce = partial(_reduce, *outcomes, reward.ravel(), ending.ravel(), counts)
        in_chunks(reduce, reward.size, 1 + len(mdp.reward) / reward.size)
        moves = mdp.first.view(), mdp.next_state.view(), mdp.probability.view()
        if counts.sum() < len(mdp.reward):
            moving = (mdp.probability > 0) & ~mdp.terminated
            moves = graph.offsets(counts), mdp.next_state[moving], mdp.probability[moving]
        return cls(*moves, reward, ending, np.array(mdp.legal))

    @property
    def n_states(self) -> int:
        return self.reward.shape[0]

    @property
    def n_actions(self) -> int:
        return self.reward.shape[1]

    @cached_property
    def moves(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`first`, `successor` and `chance` as kernels take them."""
        return self.first.view(np.uint64), self.successor.view(np.uint32), self.chance

    @cached_property
    def actionless(self) -> np.ndarray:
        """The states with no legal action, which are worth 0: bool [S]."""
        return ~some(self.legal)

    @cached_property
    def exits(self) -> np.ndarray:
        """The legal pairs that can terminate, bool [S, A]."""
        return self.legal & (self.ending > 0)

    @property
    def pair(self) -> np.ndarray:
        """The pair that each move belongs to, uint32 [moves]."""
        return np.arange(self.reward.size, dtype=np.uint32).repeat(np.diff(self.first))

    @cached_property
    def deterministic(self) -> bool:
        """Whether every pair is sure either to terminate or to make its one move."""
        return bool((np.diff(self.first) + (self.ending.ravel() > 0) == 1).all())

    @cached_property
    def self_loops(self) -> np.ndarray:
        """The legal pairs that are sure to stay where they are, bool [S, A]."""
        return self.legal & (self.ending == 0) & ~self.crossing(np.arange(self.n_states))

    def crossing(self, labels: np.ndarray) -> np.ndarray:
        """The pairs that can lead to a state with another of `labels` [S], bool [S, A]."""
        pair, crosses = self.pair, np.zeros(self.legal.shape, bool)
        crosses.ravel()[pair[labels[pair // self.n_actions] != labels[self.successor]]] = True
        return crosses

    @cached_property
    def arrivals(self) -> tuple[np.ndarray, np.ndarray]:
        """The pairs that can lead to each state, as (first [S + 1], pair [moves])."""
        return graph.grouped(self.moves[1], self.pair, self.n_states)

    @cached_property
    def shared_pattern(self) -> Pattern | None:
        """A way to eliminate any policy's chain, where that costs less than finding its own."""
        if len(self.chance) > TINY_MOVES:
            return None
        first = self.moves[0][:: self.n_actions].copy()
        first.flags.writeable = False
        return pattern_of(first, self.moves[1], 10 * TINY_MOVES)

    def across_states(self, kernel: Callable[..., None], *arguments: Any) -> None:
        """Call `kernel(*moves, *arguments, begin, end)` on threads, for all the states."""
        cost = (len(self.successor) + 2 * self.reward.size) / self.n_states
        in_chunks(partial(kernel, *self.moves, *arguments), self.n_states, cost)

    def expect(self, values: np.ndarray) -> np.ndarray:
        """The mean of `values` [S] at the next state, with 0 for termination: [S, A]."""
        means = np.empty(self.reward.shape)
        self.across_states(_expect, np.asarray(values, np.float64), means)
        return means

    def action_values(self, gamma: float, values: np.ndarray) -> np.ndarray:
        """r + γ P v for `values` [S], and −inf for an illegal action: [S, A]."""
        q = self.expect(values)
        q *= gamma
        q += self.reward
        if not self.legal.all():
            q[~self.legal] = -np.inf
        return q

    def steps_from(self, sources: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
        """The fewest `allowed` [S, A] steps from `sources` [S] to each state, or -1: [S]."""
        allowed = self.legal if allowed is None else allowed
        return graph.steps_along(*self.moves[:2], allowed, np.where(sources, 0, -1))

    def steps_to(self, targets: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """The fewest `allowed` [S, A] steps in which `targets` [S] can be reached, or -1: [S]."""
        return graph.steps_against(*self.arrivals, allowed, np.where(targets, 0, -1))

    def closed(self, allowed: np.ndarray, havens: np.ndarray) -> np.ndarray:
        """The largest part of `allowed` [S, A] that leads only to itself and to `havens` [S]."""
        kept = allowed.copy()
        choices = np.einsum("sa->s", kept, dtype=np.int64) + havens
        if kept.any() and not choices.all():
            graph.prune(*self.arrivals, kept.ravel(), self.n_actions, choices)
        return kept

    def follow(self, actions: np.ndarray) -> "Model":
        """The chain of a deterministic policy, int [S]."""
        pairs = np.arange(0, self.reward.size, self.n_actions) + actions
        return self._selected(np.where(actions == REST, REST, pairs)[:, None])

    def refollow(self, chain: "Model", actions: np.ndarray, changed: np.ndarray) -> "Model":
        """`follow(actions)`, given the `chain` of a policy that differs in `changed` states [n].

        Reading a large model from memory takes longer than copying a chain.
        """
        if len(self.chance) < CACHED_MOVES or len(changed) > self.n_states / 8:
            return self.follow(actions)
        new = self._selected((changed * self.n_actions + actions[changed])[:, None])
        rest = (
            np.concatenate([getattr(each, f.name) for each in (chain, new)])
            for f in fields(self)[1:]
        )
        both = Model(np.append(chain.first, chain.first[-1] + new.first[1:]), *rest)
        states = np.arange(self.n_states)
        states[changed] = self.n_states + np.arange(len(changed))
        return both._selected(states[:, None])

    def under(self, probabilities: np.ndarray) -> "Model":
        """The chain of a stochastic policy, [S, A]. A state with no legal action ends."""
        shares = probabilities * self.legal
        chance = self.chance * shares.ravel().repeat(np.diff(self.first))
        counts = (np.diff(self.first).reshape(shares.shape) * (shares > 0)).sum(1)
        taken, rewards = (shares > 0).ravel().repeat(np.diff(self.first)), shares * self.reward
        reward = rewards.sum(1) * (np.abs(rewards.sum(1)) > FAIR * np.abs(rewards).sum(1))
        ending = np.where(shares.any(1), (shares * self.ending).sum(1), 1.0)
        per_state = reward[:, None], ending[:, None], np.ones((self.n_states, 1), bool)
        return Model(graph.offsets(counts), self.successor[taken], chance[taken], *per_state)

    def renumbered(self, order: np.ndarray) -> "Model":
        """The states in `order`, which lead to no others, with `order[i]` called i."""
        names = np.empty(self.n_states, np.int32)
        names[order] = np.arange(len(order))
        return self._selected(order[:, None] * self.n_actions + np.arange(self.n_actions), names)

    def restricted(self, states: np.ndarray, worth: np.ndarray) -> "Model":
        """The model on `states` [n] alone. A move to any other state terminates, and pays that
        state's `worth` [S]. A pair that can reach a worth of −inf becomes illegal.
        """
        part = self._selected(states[:, None] * self.n_actions + np.arange(self.n_actions))
        names = np.full(self.n_states, -1, np.int32)
        names[states] = np.arange(len(states))
        stays, pair, shape = names[part.successor] >= 0, part.pair, part.reward.shape

        def over_leaving_moves(terms: np.ndarray) -> np.ndarray:
            return np.bincount(pair[~stays], terms[~stays], part.reward.size).reshape(shape)

        reward = part.reward + over_leaving_moves(part.chance * worth[part.successor])
        ending = part.ending + over_leaving_moves(part.chance)
        legal = self.legal[states] & (reward > -np.inf)
        first = graph.offsets(np.bincount(pair[stays], minlength=part.reward.size))
        moves = first, names[part.successor[stays]], part.chance[stays]
        return Model(*moves, np.where(legal, reward, 0.0), ending, legal)

    def _selected(self, pairs: np.ndarray, names: np.ndarray | None = None) -> "Model":
        """The model whose pairs are `pairs` [S, A] of this one, and whose states have `names`."""
        first, (reward, ending) = np.zeros(pairs.size + 1, np.int64), np.empty((2, *pairs.shape))
        per_pair = (array.ravel() for array in (pairs, self.reward, self.ending, reward, ending))
        _select_pairs(self.first, *per_pair, first)
        successor, chance = np.empty(first[-1], np.int32), np.empty(first[-1])
        copy = partial(_copy_moves, *self.moves, pairs.ravel(), first, names, successor, chance)
        in_chunks(copy, pairs.size, 5 + 2 * first[-1] / pairs.size)
        legal = np.ones(pairs.shape, bool) if names is None else self.legal.ravel()[pairs]
        return Model(first, successor, chance, reward, ending, legal)


def some(table: np.ndarray) -> np.ndarray:
    """`table.any(1)` for bool [S, A], which NumPy does ten times slower on short rows."""
    return np.einsum("sa->s", table)


@partial(compiled, fastmath={"reassoc"})  # so that long sums are vectorised
def _reduce(
    first: np.ndarray,
    probability: np.ndarray,
    paid: np.ndarray,
    terminated: np.ndarray,
    reward: np.ndarray,
    ending: np.ndarray,
    counts: np.ndarray,
    begin: int,
    end: int,
) -> None:
    for pair in range(begin, end):
        mean, size, ends, count = 0.0, 0.0, 0.0, 0
        for outcome in range(first[pair], first[pair + 1]):
            mean += probability[outcome] * paid[outcome]
            size += abs(probability[outcome] * paid[outcome])
            ends += probability[outcome] * terminated[outcome]
            count += (probability[outcome] > 0) & (not terminated[outcome])
        reward[pair], counts[pair] = mean if abs(mean) > FAIR * size else 0.0, count
        ending[pair] = ends if count else 1.0


@compiled
def _expect(
    first: np.ndarray,
    successor: np.ndarray,
    chance: np.ndarray,
    values: np.ndarray,
    means: np.ndarray,
    begin: int,
    end: int,
) -> None:
    flat = means.ravel()
    for pair in range(begin * means.shape[1], end * means.shape[1]):
        mean = 0.0
        for move in range(first[pair], first[pair + 1]):
            mean += chance[move] * values[successor[move]]
        flat[pair] = mean


@compiled
def _select_pairs(
    first: np.ndarray,
    pairs: np.ndarray,
    reward: np.ndarray,
    ending: np.ndarray,
    new_reward: np.ndarray,
    new_ending: np.ndarray,
    new_first: np.ndarray,
) -> None:
    for i, pair in enumerate(pairs):
        new_reward[i], new_ending[i], new_first[i + 1] = 0.0, 1.0, new_first[i]
        if pair != REST:
            new_reward[i], new_ending[i] = reward[pair], ending[pair]
            new_first[i + 1] += first[pair + 1] - first[pair]


@compiled
def _copy_moves(
    first: np.ndarray,
    successor: np.ndarray,
    chance: np.ndarray,
    pairs: np.ndarray,
    new_first: np.ndarray,
    names: np.ndarray | None,
    new_successor: np.ndarray,
    new_chance: np.ndarray,
    begin: int,
    end: int,
) -> None:
    for i in range(begin, end):
        move = first[pairs[i]]
        for new in range(np.uint64(new_first[i]), np.uint64(new_first[i + 1])):
            new_successor[new] = successor[move] if names is None else names[successor[move]]
            new_chance[new] = chance[move]
            move += np.uint64(1)
