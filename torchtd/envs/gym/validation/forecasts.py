"""What a model expects of each real step, by Bayesian filtering of any state that is hidden."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property
from itertools import pairwise
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from torchtd.envs.finite.mdp import MDP

# A reward with normal noise is sorted into bins, at these standard deviations from its mean.
NOISE_EDGES = -5.0, -2.0, -1.0, 0.0, 1.0, 2.0, 5.0
REWARD_TOLERANCE = 2e-7  # an env may pay in float32 what its table lists in float64
FEWEST_TRIES_TO_DOUBT, MOST_DESCRIBED = 8, 3
Weights = dict[int, float]  # a probability for each state


class Mismatch(Exception):
    """The real env strayed from its model. The message is a clause that says where and how."""


class Outcome(NamedTuple):
    """What can be seen of a step."""

    row: int
    reward: Any  # a float, or the (low, high) of a bin if it has noise
    terminated: bool


class Branch(NamedTuple):
    """An outcome that the real env has produced."""

    number: int
    forecast: "Forecast"
    outcome: Outcome
    probability: float
    belief: "Belief"  # after it


class Filter:
    """Makes each belief once. If the model hides nothing, a belief is one state."""

    def __init__(self, mdp: MDP) -> None:
        self.mdp, self.n_branches, self.weighed = mdp, 0, 0  # the last counts its work, in outcomes
        self._beliefs: dict[Hashable, Belief] = {}
        self._rows = np.arange(mdp.n_states) if mdp.row is None else mdp.row
        std = np.zeros(len(mdp.reward)) if mdp.reward_std is None else mdp.reward_std
        after = mdp.next_state, self._rows[mdp.next_state], mdp.reward, std, mdp.terminated
        self._outcomes = np.rec.fromarrays([mdp.probability, *after]).view(np.ndarray)
        listed = [
            (1.0, mdp.start.item(state), state, self._rows.item(state), 0.0, 0.0, False)
            for state in np.flatnonzero(mdp.start).tolist()
        ]
        self.start = Forecast(self, None, listed)

    def belief(self, weights: Weights) -> "Belief":
        total = sum(weights.values())
        key: Hashable = tuple(weights)
        if len(weights) > 1:  # rounded, so that one belief reached in two ways is the same
            key = key, (np.array([*weights.values()]) / total).astype(np.float32).tobytes()
        if key not in self._beliefs:
            self._beliefs[key] = Belief(self, {state: w / total for state, w in weights.items()})
        return self._beliefs[key]

    def forecast(self, belief: "Belief", action: int) -> "Forecast":
        mdp, listed = self.mdp, list[tuple[Any, ...]]()
        for state, weight in belief.weights.items():
            pair = state * mdp.n_actions + action
            own = slice(mdp.first.item(pair), mdp.first.item(pair + 1))
            listed += [(weight, *outcome) for outcome in self._outcomes[own].tolist()]
        self.weighed += len(listed) + 10 * len(belief.weights)
        return Forecast(self, (int(self._rows[belief.likeliest]), action), listed)


class Belief(dict[int, "Forecast"]):
    """The probability of each state, given all that was seen. It maps an action to its forecast."""

    def __init__(self, source: Filter, weights: Weights) -> None:
        self._filter, self.weights = source, weights
        self.likeliest = max(weights, key=weights.__getitem__)

    def __missing__(self, action: int) -> "Forecast":
        return self.setdefault(action, self._filter.forecast(self, action))


class Forecast:
    """The distribution of what is seen after one action, or after a reset if `acted` is None."""

    def __init__(self, source: Filter, acted: tuple[int, int] | None, listed: list[Any]) -> None:
        """`acted` is (row, action). `listed` has the outcomes of each state believed possible."""
        self._filter, self._acted, self.tries = source, acted, 0
        self._branches: dict[tuple[Any, ...], Branch] = {}
        self._successors: dict[Any, list[tuple[int, float]]] = defaultdict(list)  # by outcome
        self._edges: dict[tuple[int, bool], list[float]] = {}  # of the bins of noisy rewards
        noisy = defaultdict(list)
        for weight, probability, state, row, reward, std, ended in listed:
            if (probability := weight * probability) and std:
                noisy[row, ended].append((state, probability, NormalDist(reward, std)))
            elif probability:
                self._successors[row, reward, ended].append((state, probability))
        for (row, ended), parts in noisy.items():
            likeliest = max(parts, key=lambda part: part[1])[2]
            inner = [likeliest.mean + likeliest.stdev * edge for edge in NOISE_EDGES]
            edges = self._edges[row, ended] = [-math.inf, *inner, math.inf]
            for low, high in pairwise(edges):
                for state, probability, noise in parts:
                    if mass := probability * (noise.cdf(high) - noise.cdf(low)):
                        self._successors[row, (low, high), ended].append((state, mass))

    def probabilities(self) -> dict[Outcome, float]:
        return {
            Outcome(*outcome): sum(probability for _, probability in successors)
            for outcome, successors in self._successors.items()
        }

    def overdue(self) -> float:
        """How many times the likeliest outcome that has not come yet should have, by now."""
        if self.tries < FEWEST_TRIES_TO_DOUBT:
            return 0.0
        unseen = self._unseen
        while unseen and unseen[-1][0] in self._branches:
            unseen.pop()
        return self.tries * unseen[-1][1] if unseen else 0.0

    @cached_property
    def _unseen(self) -> list[tuple[Outcome, float]]:
        return sorted(self.probabilities().items(), key=lambda pair: pair[1])

    @cached_property
    def below(self) -> dict[Any, float]:
        """For each outcome, the probability of those listed before it."""
        below, total = {}, 0.0
        for outcome, successors in self._successors.items():
            below[outcome] = total
            for _, probability in successors:
                total += probability
        return below

    def branch(self, seen: tuple[Any, ...]) -> Branch:
        """The branch of the Outcome that the real env gave. Raises if the model has none."""
        self.tries += 1
        if known := self._branches.get(seen):
            return known
        outcome = seen if seen in self._successors else self._listed(Outcome(*seen))
        if outcome not in self._branches:
            weights: Weights = {}
            for state, probability in self._successors[outcome]:
                weights[state] = weights.get(state, 0.0) + probability
            source = self._filter
            source.n_branches += 1
            self._branches[outcome] = Branch(
                source.n_branches,
                self,
                Outcome(*outcome),
                sum(weights.values()),
                source.belief(weights),
            )
        return self._branches[outcome]

    def _listed(self, seen: Outcome) -> Outcome:
        """The listed outcome whose reward is the one seen but for noise or rounding."""
        if edges := self._edges.get((seen.row, seen.terminated)):
            high = bisect(edges, seen.reward)
            rewards: list[Any] = [(edges[high - 1], edges[high])]
        else:
            rewards = [
                reward
                for _, reward, _ in self._successors
                if type(reward) is float
                and math.isclose(reward, seen.reward, rel_tol=REWARD_TOLERANCE)
            ]
        for reward in rewards:
            if (outcome := seen._replace(reward=reward)) in self._successors:
                return outcome
        probabilities = self.probabilities()
        ranked = sorted(probabilities, key=lambda o: (o.row != seen.row, -probabilities[o]))
        listed = " or ".join(map(self.describe, ranked[:MOST_DESCRIBED]))
        others = f" or {len(ranked) - MOST_DESCRIBED:,} others" * (len(ranked) > MOST_DESCRIBED)
        raise Mismatch(
            f"{self.place()}, the real env gave {self.describe(seen)}, but the model has "
            f"{listed}{others}"
        )

    def place(self) -> str:
        if self._acted is None:
            return "at reset"
        row, action = self._acted
        return f"in {self._state(row)}, action {_text(self._filter.mdp.actions.decode_one(action))}"

    def describe(self, outcome: Outcome) -> str:
        if self._acted is None:
            return self._state(outcome.row)
        is_binned = type(outcome.reward) is tuple
        reward = "{:g} to {:g}".format(*outcome.reward) if is_binned else f"{outcome.reward:.9g}"
        return f"{self._state(outcome.row)} (reward {reward}{', terminated' * outcome.terminated})"

    def _state(self, row: int) -> str:
        return f"state {_text(self._filter.mdp.observations.decode_one(row))}"


def _text(value: Any) -> str:
    return " ".join(str(value).split())  # an array of several lines, on one
