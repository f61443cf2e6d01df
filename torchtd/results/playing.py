"""Scores of policies that have no model to be scored in, and so are played."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from torchtd.envs.gym.rollouts import play_tables
from torchtd.envs.policies import Played, Quota
from torchtd.envs.resolve import ResolvedEnv
from torchtd.envs.simulated.rollouts import SimulatedRollouts
from torchtd.ops.rng import learner_keys
from torchtd.results.record import RunRecord

Progress = Callable[[float], None]  # is told what share is done

_SHORT_CAP, _LONG_CAP = 1_000, 10_000  # steps after which an episode with no limit is given up
# A chosen policy is measured again in rounds, whose spread gives its interval (batch means).
# More rounds make that surer, and take longer.
_FEWEST_ROUNDS, _MOST_ROUNDS, _ROUND_SHARE = 5, 20, 1 / 100
_ODD_MULTIPLIER = 0x9E3779B97F4A7C15  # spreads a round's number over all 64 bits of a key


class Measurement(NamedTuple):
    """One policy's score on episodes that had no part in choosing it."""

    score: str  # its name
    value: float
    low: float  # the 95% interval
    high: float
    episodes: int
    steps: int


@dataclass
class Player:
    """Plays each learner's table [n, rows, A] in its own env, with numbers that training left."""

    env: ResolvedEnv
    record: RunRecord
    learners: np.ndarray  # int64 [n], counted from learner 0
    longest_episodes: np.ndarray  # int64 [n]: the longest that ended in training, or 0
    kernels: dict[bool, SimulatedRollouts]  # that have been built, by whether they draw actions

    def scores(
        self, tables: torch.Tensor, share: float, progress: Progress | None, drawn: bool = False
    ) -> dict[str, np.ndarray]:
        """Play for a `share` of the budget: greedily, or with actions `drawn` from the tables."""
        played = self._play(tables, self._quota(share), 0, drawn, progress)
        return {
            "greedy_return": played.reward / np.where(played.gave_up, np.nan, played.episodes),
            "reward_per_step": played.reward / played.steps,
            "never_finishes": 1.0 * (played.gave_up | (played.terminated == 0)),
            "episodes_played": 1.0 * played.episodes,
        }

    def measure(self, tables: torch.Tensor, chosen: list[int], score: str) -> list[Measurement]:
        """The greedy return or reward per step of the `chosen` learners, on fresh episodes."""
        if len(chosen) < len(tables) and (copies := self.env.own_copies):
            env = replace(self.env, copies=[copies[row] for row in chosen])  # the rest can be idle
            few = Player(env, self.record, self.learners[chosen], self.longest_episodes[chosen], {})
            return few.measure(tables[chosen], list(range(len(chosen))), score)
        quota, rounds = self._quota(_ROUND_SHARE), list[Any]()
        wanted = np.isin(np.arange(len(tables)), chosen)
        spent = np.zeros(len(tables), np.int64)
        while wanted.any() and len(rounds) < _MOST_ROUNDS:
            own = quota._replace(episodes=quota.episodes * wanted)
            rounds.append(self._play(tables, own, len(rounds) + 1, False, None))
            spent += getattr(rounds[-1], self.record.unit)
            if len(rounds) >= _FEWEST_ROUNDS:  # long episodes must not cost more than training did
                wanted &= spent < self.record.budget
        together = Played(*map(np.array, zip(*rounds, strict=True)))
        return [_estimate(Played(*(each[:, row] for each in together)), score) for row in chosen]

    def _quota(self, share: float) -> Quota:
        record, longest = self.record, self.longest_episodes
        amount = max(1, round(share * record.budget))
        episodes, steps = (amount, 0) if record.unit == "episodes" else (1, amount)
        # An episode is given up after about a step for each row, unless training saw longer ones.
        usual = min(max(record.observations.size, _SHORT_CAP), _LONG_CAP)
        cap = np.maximum(usual, np.where(longest > 0, 2 * longest, steps))
        return Quota(np.full(len(cap), episodes), steps, cap)

    def _play(
        self, tables: torch.Tensor, quota: Quota, turn: int, drawn: bool, progress: Any
    ) -> Played:
        keys = self._keys + np.uint64(turn * _ODD_MULTIPLIER % 2**64)
        if not self.env.in_kernel:
            env = replace(self.env, observations=self.record.observations)
            return play_tables(env, tables, keys, quota, drawn, progress)
        if drawn not in self.kernels:
            self.kernels[drawn] = SimulatedRollouts(self.env, tables, self.learners, drawn)
        return self.kernels[drawn](tables, keys, quota, progress)

    @cached_property
    def _keys(self) -> np.ndarray:
        """The learners' keys, inverted so as to give numbers that training did not use."""
        first, last = int(self.learners.min()), int(self.learners.max())
        keys = learner_keys(self.record.settings.seed, first, last - first + 1)
        return ~keys[self.learners - first]


def _estimate(rounds: Played, score: str) -> Measurement:
    """A ratio of totals over one learner's rounds, with Student's interval by the delta method."""
    from scipy.special import stdtrit  # slow to import

    rounds = Played(*(each[rounds.steps > 0] for each in rounds))
    n, per_step = len(rounds.steps), score == "reward_per_step"
    counts = rounds.steps if per_step else np.where(rounds.gave_up, np.nan, rounds.episodes)
    value = rounds.reward.sum() / counts.sum()
    error = (rounds.reward - value * counts).std(ddof=1) / counts.mean() / np.sqrt(n)
    margin = stdtrit(n - 1, 0.975) * error
    value, low, high = float(value), float(value - margin), float(value + margin)
    return Measurement(score, value, low, high, int(rounds.episodes.sum()), int(rounds.steps.sum()))
