"""Random numbers as a hash of (seed, learner, step, purpose).

With no generator to advance, a learner's numbers cannot depend on the batch it is in, on the
engine, or on where a run was paused.
"""

import enum
import math

import numpy as np
import torch

from torchtd.ops.maths import log, power, sin
from torchtd.ops.memory import Memory
from torchtd.ops.value import Value, constant

_GOLDEN = 0x9E3779B97F4A7C15


class Purpose(enum.IntEnum):
    EXPLORE = 0
    CHOOSE = 1
    EXPLORE_NEXT = 2
    CHOOSE_NEXT = 3
    COIN = 4
    TIE = 5
    START = 6
    OUTCOME = 7
    NOISE_SIZE = 8
    NOISE_ANGLE = 9


def learner_keys(seed: int, first_learner: int, n_envs: int) -> np.ndarray:
    """Each learner's key, uint64 [n_envs]: its entry in a SplitMix64 sequence set by `seed`."""
    origin = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    learners = np.arange(first_learner, first_learner + n_envs, dtype=np.uint64)
    key = origin + learners * np.uint64(_GOLDEN)
    key = (key ^ (key >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    key = (key ^ (key >> 27)) * np.uint64(0x94D049BB133111EB)
    return key ^ (key >> 31)


class Streams:
    """One stream of random numbers for each of `keys`, uint64 [n_envs]."""

    def __init__(self, memory: Memory, keys: np.ndarray) -> None:
        self.real = memory.real
        self.key = memory.given(torch.int32, low=0, high=0)
        self.rekey(keys)

    def rekey(self, keys: np.ndarray, which: torch.Tensor | slice = slice(None)) -> None:
        for name, half in (("low", keys), ("high", keys >> 32)):
            self.key[name][which] = torch.from_numpy(half.astype(np.int32)).to(self.key[name])[
                which
            ]

    def at(self, step: Value) -> "Draws":
        """The numbers of each learner's own `step`, an int64."""
        purposes = constant([purpose * (_GOLDEN >> 32) for purpose in Purpose], torch.int32)
        moment = _mix(step.to(torch.int32) + self.key.low) + (step >> 32).to(torch.int32)
        return Draws(_mix(moment ^ (self.key.high + purposes)), self.real)


class Draws:
    """One step's random numbers: 32 bits for each purpose. Unused ones cost nothing."""

    def __init__(self, bits: Value, real: torch.dtype) -> None:
        self._bits, self._real = bits, real

    def bits(self, purpose: Purpose) -> Value:
        """An int32 that is equally likely to be any."""
        return self._bits[purpose]

    def uniform(self, purpose: Purpose) -> Value:
        """A multiple of 2⁻²⁴ in [0, 1)."""
        return ((self._bits >> 8).to(self._real) * 2.0**-24)[purpose]

    def normal(self) -> Value:
        """A standard normal number, by Box and Muller's transform."""
        radius = power(-2 * log(1 - self.uniform(Purpose.NOISE_SIZE)), 0.5)
        return radius * sin(math.pi * (self.uniform(Purpose.NOISE_ANGLE) - 0.5))


def _mix(x: Value) -> Value:
    """A bijection of int32 in which each bit in flips half the bits out (lowbias32's constants)."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * constant(0x846CA68B, torch.int32)
    return x ^ (x >> 16)
