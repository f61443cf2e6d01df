"""Random numbers as a hash of (seed, learner, step, purpose).

With no generator to advance, a learner's numbers cannot depend on the batch it is in, on the
engine, or on where a run was paused.
"""

import enum
import math
from collections.abc import Sequence

import numpy as np
import torch

from torchtd.ops.maths import FORMATS, exp, log, polynomial
from torchtd.ops.memory import Memory
from torchtd.ops.tape import current_tape, operation
from torchtd.ops.value import Operand, Value, as_value, constant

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
            own = self.key[name]
            own[which] = torch.from_numpy(half.astype(np.int32)).to(own)[which]

    @operation
    def at(self, step: Value) -> "Draws":
        """The numbers of each learner's own `step`, an int64."""
        return current_tape().once((self, step.node), lambda: self._draws(step))

    def _draws(self, step: Value) -> "Draws":
        moment = _mix(step.to(torch.int32) + self.key.low) + (step >> 32).to(torch.int32)
        return Draws(moment, self.key.high, self.real)


class Draw:
    """One random number, to be read in one of these forms. Reading it again gives the same."""

    def __init__(self, moment: Value, key: Value, real: torch.dtype) -> None:
        self._moment, self._key, self._real = moment, key, real

    @operation
    def bits(self) -> Value:
        """An int32 that is equally likely to be any."""
        return _mix(self._moment ^ self._key)

    @operation
    def uniform(self) -> Value:
        """A multiple of 2⁻²⁴ in [0, 1)."""
        return _uniform(self.bits(), self._real)

    @operation
    def integer(self, count: Operand) -> Value:
        """An int32 from 0 to `count` - 1, for a `count` from 1 to 2³¹ - 1."""
        scaled = (self.bits().to(torch.int64) + 2**31) * as_value(count, torch.int64)
        drawn = (scaled >> 32).to(torch.int32)
        return drawn.below(count) if isinstance(count, int) and 0 < count < 2**31 else drawn

    @operation
    def normal(self) -> Value:
        """A standard normal number."""
        return _box_muller(self.uniform(), self.beside(1).uniform())

    @operation
    def extra(self, index: Operand) -> "Draw":
        """A further, independent number for each whole `index`, such as the turn of a loop."""
        key = _mix(self._key + (as_value(index, torch.int32) + 1) * 0x7F4A7C15)
        return Draw(self.bits(), key, self._real)

    @operation
    def beside(self, places: int | Sequence[int]) -> "Draw":
        """The number some `places` further on, or a row of them."""
        row = [places] if isinstance(places, int) else places
        offsets = constant([place * (_GOLDEN >> 32) for place in row], torch.int32)
        return Draw(self._moment, self._key + offsets, self._real)


class Draws:
    """One step's random numbers: one for each purpose, and any more. Unused ones cost nothing."""

    def __init__(self, moment: Value, key: Value, real: torch.dtype) -> None:
        self._first, self._real = Draw(moment, key, real), real
        self._bits = self._first.beside(list(Purpose)).bits()

    @operation
    def bits(self, purpose: Purpose) -> Value:
        """An int32 that is equally likely to be any."""
        return self._bits[purpose]

    @operation
    def uniform(self, purpose: Purpose) -> Value:
        """A multiple of 2⁻²⁴ in [0, 1)."""
        return _uniform(self._bits, self._real)[purpose]

    @operation
    def normal(self) -> Value:
        """A standard normal number."""
        return _box_muller(self.uniform(Purpose.NOISE_SIZE), self.uniform(Purpose.NOISE_ANGLE))

    @operation
    def for_env(self, index: Operand) -> Draw:
        """The env's own number `index`, which may differ by learner."""
        return self._first.beside(-1).extra(index)

    @operation
    def for_learner(self, index: Operand) -> Draw:
        """The algorithm's own number `index`, which may differ by learner."""
        return self._first.beside(-2).extra(index)


def _uniform(bits: Value, real: torch.dtype) -> Value:
    return (bits >> 8).to(real) * 2.0**-24


def _box_muller(size: Value, angle: Value) -> Value:
    radius, x = exp(0.5 * log(-2 * log(1 - size))), math.pi * (angle - 0.5)
    terms = range(FORMATS[x.dtype].terms - 2)  # of the sine, within a quarter turn of 0
    return radius * (x * polynomial(x * x, [(-1) ** k / math.factorial(2 * k + 1) for k in terms]))


def _mix(x: Value) -> Value:
    """A bijection of int32 in which each bit in flips half the bits out (lowbias32's constants)."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * constant(0x846CA68B, torch.int32)
    return x ^ (x >> 16)
