"""Random draws for users' code. Each has its exact distribution, up to rounding."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from torchtd.checks import MOST
from torchtd.ops import (
    Memory,
    Operand,
    Value,
    constant,
    cos,
    exp,
    floor,
    log,
    minimum,
    repeat_while,
    sqrt,
    stack,
    variables,
    where,
)
from torchtd.ops.arrays import Ladder
from torchtd.ops.faults import Faults
from torchtd.ops.maths import as_real, polynomial
from torchtd.ops.tape import intercepted_by, operation
from torchtd.ops.value import as_value

_LARGE_MEAN = 10  # from here on, counts come from rejection and not from adding up chances
_MOST_MEAN = 2e9  # leaves every Poisson count within 32 bits
_OfCount = Callable[[Value], Value]


class Random:
    """One step's draws. Every call is a new one, and any argument can differ by learner."""

    def __init__(self, numbered: Callable[[Value], Value], memory: Memory, faults: Faults) -> None:
        """`numbered(n)` is the 32 random bits of this step's draw n."""
        self._numbered, self._memory, self._faults = numbered, memory, faults
        with intercepted_by(None):
            self._my = variables(drawn=0)

    @operation
    def uniform(self, low: Operand = 0.0, high: Operand = 1.0) -> Value:
        """A number from `low` up to `high`."""
        real = self._memory.real
        share = self._fine() if real == torch.float64 else (self._bits() >> 8).to(real) * 2.0**-24
        # The difference of two integers could wrap.
        low, high = (as_real(end) if isinstance(end, Value) else end for end in (low, high))
        return low + (high - low) * share

    @operation
    def normal(self, mean: Operand = 0.0, std: Operand = 1.0) -> Value:
        """A normal number, by Box and Muller's transform."""
        self._faults.require(std >= 0, "normal's std is negative")
        radius = sqrt(-2 * log((1 - self._fine()).to(self._memory.real)))
        return mean + std * radius * cos(self.uniform(-math.pi, math.pi))

    @operation
    def integer(self, low: Value | int, high: Value | int | None = None) -> Value:
        """A whole number from `low` to `high` - 1, or with one argument from 0 to `low` - 1."""
        ends = (0, low) if high is None else (low, high)
        first, last = (self._faults.whole(end, "integer's bound").to(torch.int64) for end in ends)
        self._faults.require(first < last, "integer has no number to choose from")
        count = last - first
        scaled = self._unsigned() * count + ((self._unsigned() * count) >> 32)
        drawn = (first + (scaled >> 32)).to(torch.int32)
        return drawn.within(first.range.low, max(last.range.high - 1, first.range.low))

    @operation
    def categorical(self, weights: Value | Sequence[Operand] | np.ndarray) -> Value:
        """An index into `weights`, with chances in proportion to them."""
        complaint = "categorical's weights must be finite, not negative, and not all zero"
        share = 1 - self._fine()  # above 0, so that a weight of 0 is always passed
        if not isinstance(weights, Value) and not any(isinstance(w, Value) for w in weights):
            fixed = np.array(weights, np.float64)
            self._faults.require(fixed.min() >= 0 and 0 < fixed.sum() < math.inf, complaint)
            sums = fixed.cumsum()
            return Ladder(self._memory, sums, torch.float64).passed(share * sums[-1])
        row = (weights if isinstance(weights, Value) else stack(list(weights))).to(torch.float64)
        running = row.cumsum()
        total = running[-1]
        self._faults.require(((-row).max() <= 0) & (total > 0) & (total < math.inf), complaint)
        return (running < share * total).sum()

    @operation
    def poisson(self, mean: Operand) -> Value:
        """A count of independent events, of which `mean` are expected."""
        rate = as_value(mean, torch.float64)
        valid = (rate >= 0) & (rate <= _MOST_MEAN)
        self._faults.require(valid, f"poisson's mean is outside 0 to {_MOST_MEAN:g}")
        large = valid & (rate >= _LARGE_MEAN)
        few = self._add_up(valid & ~large, exp(-rate), lambda k: rate / k)
        b = 0.931 + 2.53 * sqrt(rate)
        hat = 0.02483 * b - 0.059, b, rate + 0.43, 1.1239 + 1.1328 / (b - 3.4)
        many = self._reject(large, hat, MOST, lambda k: k * log(rate) - rate - _log_factorial(k))
        return where(large, many, few)

    @operation
    def binomial(self, trials: Operand, chance: Operand) -> Value:
        """How many of `trials` succeed, if each does with `chance`."""
        whole = self._faults.whole(trials, "binomial's trials")
        n, given = whole.to(torch.float64), as_value(chance, torch.float64)
        valid = (n >= 0) & (given >= 0) & (given <= 1)
        self._faults.require(valid, "binomial needs trials from 0, and a chance from 0 to 1")
        p = minimum(given, 1 - given)  # of the rarer result, which is what is counted
        q, large = 1 - p, valid & (n * p >= _LARGE_MEAN)
        # The last factor undoes the rounding of 1 - p.
        none = exp(n * where(q == 1, -p, log(q) * (p / (1 - q))))
        few = self._add_up(valid & ~large, none, lambda k: (n + 1 - k) / k * (p / q))
        spread, mode = sqrt(n * p * q), floor((n + 1) * p)
        b = 1.15 + 2.53 * spread

        def against_mode(k: Value) -> Value:
            orders = [_log_factorial(each) + _log_factorial(n - each) for each in (mode, k)]
            return orders[0] - orders[1] + (k - mode) * log(p / q)

        hat = 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5, (2.83 + 5.1 / b) * spread
        count = where(large, self._reject(large, hat, n, against_mode), minimum(few, whole))
        return where(given > 0.5, whole - count, count)

    def _add_up(self, wanted: Value, none: Value, ratio: _OfCount) -> Value:
        """The first count at which the chances sum past a uniform number.

        `none` is the chance of 0, and `ratio(k)` that of k over that of k - 1.
        """
        my = variables(count=constant(0, torch.int32), chance=none, left=self._fine())
        with repeat_while(lambda: wanted & (my.left >= my.chance) & (my.chance > 0), together=True):
            my.left -= my.chance
            my.count += 1
            my.chance *= ratio(my.count.to(torch.float64))
        return my.count

    def _reject(
        self, wanted: Value, hat: Sequence[Value], most: Operand, log_chance: _OfCount
    ) -> Value:
        """Hörmann's transformed rejection (1993), which takes about one try at any mean.

        `hat` is the proposal's two shapes, its centre, and its height on `log_chance`'s scale.
        """
        a, b, centre, height = hat
        my = variables(count=centre, wanted=wanted)
        with repeat_while(lambda: my.wanted, together=True):
            u, v = self._fine() - 0.5, self._fine()
            margin = 0.5 - abs(u)
            my.count = k = floor((2 * a / margin + b) * u + centre)
            under = log(v * height / (a / (margin * margin) + b)) <= log_chance(k)
            my.wanted = ~(under & (k >= 0) & (k <= most))
        return my.count.to(torch.int32)

    @contextmanager
    def _rewinding(self) -> Iterator[None]:
        """The draws made in this block are made again after it."""
        drawn = self._my.drawn
        yield
        self._my.drawn = drawn

    def _bits(self) -> Value:
        number = self._my.drawn
        self._my.drawn = number + 1
        return self._numbered(number)

    def _unsigned(self) -> Value:
        return self._bits().to(torch.int64) + 2**31

    def _fine(self) -> Value:
        """A float64 multiple of 2⁻⁵³ in [0, 1)."""
        head, tail = ((self._bits() >> places).to(torch.float64) for places in (6, 5))
        return (head * 2.0**27 + tail) * 2.0**-53


def _log_factorial(k: Value) -> Value:
    """ln k!, by Stirling's series for (k + 8)!, which is good to 1e-11 even at k = 0."""
    x = k + 9
    series = polynomial(1 / (x * x), [1 / 12, -1 / 360, 1 / 1260, -1 / 1680]) / x
    extra = math.prod((k + i for i in range(2, 9)), start=k + 1)
    return (x - 0.5) * log(x) - x + series - log(extra / math.sqrt(2 * math.pi))
