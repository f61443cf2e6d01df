"""Trigonometry, in radians, with the same bits on every engine."""

import functools
import itertools
import math

import torch

from torchtd.ops.control import counting, when
from torchtd.ops.maths import (
    FORMATS,
    as_real,
    entry_by_entry,
    floor,
    halves,
    is_signed,
    nearest_whole,
    polynomial,
    with_sign_of,
)
from torchtd.ops.memory import variables
from torchtd.ops.tape import operation
from torchtd.ops.value import Operand, Value, as_value, common_dtype, constant, where

_PLACES = 1200  # binary places of π, enough for the largest float64
_DIGIT = 24  # bits of 1 / 2π that are multiplied at once


@operation
def sin(x: Operand) -> Value:
    """The sine of an angle of any size."""
    return _sine(as_real(x), 0)


@operation
def cos(x: Operand) -> Value:
    """The cosine of an angle of any size."""
    return _sine(as_real(x), 1)


@operation
def atan2(y: Operand, x: Operand) -> Value:
    """The angle of the point (x, y), from −π to π."""
    dtype = common_dtype(y, x, 0.5)
    y, x = as_value(y, dtype), as_value(x, dtype)
    steep = abs(y) > abs(x)
    slope = where(steep, abs(x), abs(y)) / where(steep, abs(y), abs(x))
    slope = where(abs(y) == abs(x), y != 0, slope)  # 0 / 0 and inf / inf
    diagonal = slope > math.tan(math.pi / 8)
    z = where(diagonal, (slope - 1) / (slope + 1), slope)
    terms = range(FORMATS[dtype].terms * 3 // 2)
    angle = z * polynomial(z * z, [(-1) ** k / (2 * k + 1) for k in terms])
    angle = where(diagonal, angle + math.pi / 4, angle)
    angle = where(steep, math.pi / 2 - angle, angle)
    return with_sign_of(y, where(is_signed(x), math.pi - angle, angle))


def _sine(x: Value, quarters_ahead: int) -> Value:
    form = FORMATS[x.dtype]
    x = entry_by_entry(_within_reach, x)
    quarters, bits = nearest_whole(x * (2 / math.pi))
    # π/2 is taken away in short parts, whose multiples are exact.
    left, short = _pi() // 2, (form.fraction_bits + 1) // 2
    for kept in (short, short, form.fraction_bits + 1):
        dropped = left.bit_length() - kept
        part = left >> dropped << dropped
        x, left = x - quarters * (part / 2**_PLACES), left - part
    terms, square = range(form.terms * 2 // 3), x * x
    sine = x * polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in terms])
    cosine = polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in terms])
    quadrant = bits + quarters_ahead
    size = where((quadrant & 1) == 0, sine, cosine)
    return where((quadrant & 2) == 0, size, -size)


def _within_reach(x: Value) -> Value:
    """`x`, less its whole turns where they are too many for `_sine` to take away exactly."""
    form, my = FORMATS[x.dtype], variables(angle=x)
    places = range(_DIGIT, form.bias + 4 * _DIGIT, _DIGIT)
    inverse = 2 ** (2 * _PLACES) // (2 * _pi())
    digits = [(inverse >> _PLACES - place) % 2**_DIGIT for place in places]
    with when((abs(x) > 2.0 ** (form.fraction_bits // 2)) & (abs(x) < math.inf), rare=True):
        # x / 2π is summed digit by digit, in an int64 whose overflow is a whole turn.
        long = variables(scaled=abs(x).to(torch.float64), turns=constant(0, torch.int64))
        with counting(len(digits)) as k:
            long.scaled *= 2.0**-_DIGIT
            digit = constant(digits, torch.float64)[k.below(len(digits))]
            for part in halves(long.scaled) if x.dtype == torch.float64 else [long.scaled]:
                fraction = part * digit - floor(part * digit)
                long.turns += (fraction * 2.0**62).to(torch.int64, fits=True) * 4
        my.angle = with_sign_of(x, long.turns.to(torch.float64) * (2 * math.pi / 2**64))
    return my.angle


@functools.cache
def _pi() -> int:
    """π × 2^_PLACES, from Euler's series 2 Σ k! / (2k + 1)!!."""
    ratios = range(1, _PLACES)
    return sum(
        itertools.accumulate(ratios, lambda t, k: t * k // (2 * k + 1), initial=2 << _PLACES)
    )
