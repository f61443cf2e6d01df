"""An MDP's reset and step, on the device and in the engines' vocabulary.

Each draw takes the first outcome whose running sum exceeds a uniform number, as Gymnasium's own
envs do. The number is 32 random bits, read as a signed integer.
"""

import weakref
from typing import NamedTuple

import numpy as np
import torch

from torchtd.envs.mdp import MDP
from torchtd.ops import Memory, Value, constant, repeat_while, variables, where
from torchtd.ops.rng import Draws, Purpose

_NEVER = 2**31 - 1  # a threshold that no draw exceeds
_MOST_PADDED = 16


class Outcome(NamedTuple):
    next_state: Value
    reward: Value
    terminated: Value


class Lottery:
    """Draws an entry from one of many groups. Group g owns `first[g]` up to `first[g + 1]`."""

    def __init__(self, memory: Memory, first: np.ndarray, probability: np.ndarray) -> None:
        counts = np.diff(first)
        self.widest = int(counts.max())
        affordable = max(2 * len(probability), 2**16)
        # Short groups are padded to one length and compared at once; others are searched.
        self.padded = self.widest <= _MOST_PADDED and len(counts) * self.widest <= affordable
        self.entries: np.ndarray | slice = slice(None)  # the entry that each result stands for
        thresholds = _thresholds(first, probability)
        if not self.padded:
            self.thresholds = memory.shared(thresholds, torch.int32)
            self.bounds = memory.shared(np.stack([first[:-1], first[1:] - 1], 1), torch.int32)
            return
        entries = np.minimum(first[:-1, None] + np.arange(self.widest), first[1:, None] - 1)
        self.entries = entries.ravel()
        if self.widest > 1:
            self.thresholds = memory.shared(thresholds[entries[:, :-1]], torch.int32)

    def draw(self, group: Value, bits: Value) -> Value:
        if self.padded:
            passed = (bits > self.thresholds[group]).sum() if self.widest > 1 else 0
            return group * self.widest + passed
        bounds = self.bounds[group]
        search = variables(low=bounds[0], high=bounds[1])
        with repeat_while(lambda: search.low < search.high):
            middle = (search.low + search.high) >> 1
            passed = bits > self.thresholds[middle]
            search.low = where(passed, middle + 1, search.low)
            search.high = where(passed, search.high, middle)
        return search.low


def _thresholds(first: np.ndarray, probability: np.ndarray) -> np.ndarray:
    """int32 [O]: the largest draw that each entry, or one before it in its group, takes."""
    # In whole numbers one long running sum is exact, and its overflows cancel.
    sums = np.append(np.uint64(0), np.rint(probability * 2.0**52).astype(np.uint64).cumsum())
    within = (sums[1:] - sums[first[:-1]].repeat(np.diff(first))).astype(np.int64)
    thresholds = (((within - 1) >> 20) - 2**31).clip(-(2**31), _NEVER)
    thresholds[first[1:] - 1] = _NEVER
    return thresholds.astype(np.int32)


class Dynamics:
    def __init__(self, mdp: MDP, memory: Memory) -> None:
        self.n_actions, self.real = mdp.n_actions, memory.real
        starts = np.flatnonzero(mdp.start)
        chances = mdp.start[starts]
        self.start_thresholds = None
        if not np.allclose(chances, chances[0], rtol=1e-12, atol=0):
            padded = np.full(1 << (len(starts) - 1).bit_length(), _NEVER)
            padded[: len(starts)] = _thresholds(np.array([0, len(starts)]), chances)
            self.start_thresholds = memory.shared(padded, torch.int32)
        self.starts = memory.shared(starts, torch.int32)

        self.lottery = Lottery(memory, mdp.first, mdp.probability)
        entries = self.lottery.entries
        # One read gives the successor, inverted if terminal, and the reward's bits.
        rewards = torch.from_numpy(mdp.reward[entries].copy()).to(self.real)
        whole = torch.int32 if self.real == torch.float32 else torch.int64
        successors = np.where(mdp.terminated, ~mdp.next_state, mdp.next_state)[entries]
        self.outcomes = memory.shared(np.stack([successors, rewards.view(whole).numpy()], 1), whole)
        self.noise = self.rows = self.legal = None
        if mdp.reward_std is not None:
            self.noise = memory.shared(mdp.reward_std[entries], self.real)
        if mdp.row is not None:
            self.rows = memory.shared(mdp.row, torch.int32)
        if (allowed := legal_rows(mdp)) is not None:
            self.legal = memory.shared(allowed, torch.bool)

    def start(self, draws: Draws) -> Value:
        bits = draws.bits(Purpose.START)
        if not (thresholds := self.start_thresholds):
            return self.starts[((bits.to(torch.int64) + 2**31) * self.starts.rows) >> 32]
        # A binary search of fixed depth, which all learners can make together.
        found = constant(0, torch.int32)
        for stride in (thresholds.rows >> k for k in range(1, thresholds.rows.bit_length())):
            found += where(bits > thresholds[found + (stride - 1)], stride, 0)
        return self.starts[found]

    def step(self, state: Value, action: Value, draws: Draws) -> Outcome:
        index = self.lottery.draw(state * self.n_actions + action, draws.bits(Purpose.OUTCOME))
        outcome = self.outcomes[index]
        successor, reward = outcome[0].to(torch.int32), outcome[1].view(self.real)
        if self.noise:
            reward += self.noise[index] * draws.normal()
        return Outcome(where(successor < 0, ~successor, successor), reward, successor < 0)

    def observe(self, state: Value) -> Value:
        """The table row that a state shows."""
        return self.rows[state] if self.rows else state


_built: weakref.WeakKeyDictionary[MDP, dict[tuple, Dynamics]] = weakref.WeakKeyDictionary()


def dynamics_of(mdp: MDP, memory: Memory) -> Dynamics:
    """Built once for each MDP, device and dtype, since the tables never change."""
    versions, key = _built.setdefault(mdp, {}), (memory.device, memory.real)
    if key not in versions:
        versions[key] = Dynamics(mdp, memory)
    return versions[key]


def legal_rows(mdp: MDP) -> np.ndarray | None:
    """bool [rows, A], or None if every action is always legal. A dead end allows them all."""
    if not mdp.restricted:
        return None
    allowed = np.ones((mdp.n_rows, mdp.n_actions), bool)
    allowed[slice(None) if mdp.row is None else mdp.row] = mdp.legal | ~mdp.legal.any(
        1, keepdims=True
    )
    return allowed
