"""Elementary functions from + - × ÷ alone, because every platform's own round differently."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchtd.ops.tape import current_tape
from torchtd.ops.value import Operand, Value, as_value, constant, minimum, where


class _Format(NamedTuple):
    integer: torch.dtype
    fraction_bits: int
    bias: int
    terms: int  # of a series, to reach this precision


_FORMATS = {
    torch.float32: _Format(torch.int32, 23, 127, 8),
    torch.float64: _Format(torch.int64, 52, 1023, 14),
}
# ln 2 in two parts. The first is short, so that whole multiples of it are exact.
_LN2_HEAD, _LN2_TAIL = 0.693359375, -2.1219444005469058e-4


def exp(x: Operand) -> Value:
    """eˣ. It is 0 where it would be subnormal, and stops growing just before it would overflow."""
    x = _real(x)
    form = _FORMATS[x.dtype]
    reach = (form.bias - 2) * math.log(2)
    vanishes = x < -reach
    x = minimum(where(vanishes, 0, x), reach + 1)
    # Adding this rounds to a whole number, and leaves it in the low bits.
    rounder = 1.5 * 2**form.fraction_bits
    shifted = x * (1 / math.log(2)) + rounder
    twos = shifted - rounder
    rest = x - twos * _LN2_HEAD - twos * _LN2_TAIL
    scale = ((shifted.view(form.integer) + form.bias) * 2**form.fraction_bits).view(x.dtype)
    series = polynomial(rest, [1 / math.factorial(k) for k in range(form.terms)])
    return where(vanishes, 0, series * scale)


def log(x: Operand) -> Value:
    """ln x, for x above 0."""
    x = _real(x)
    form = _FORMATS[x.dtype]
    bits = x.view(form.integer)
    # Split x into 2^twos × a fraction between √½ and √2.
    centring = round((2 - math.sqrt(2)) * 2**form.fraction_bits)
    twos = ((bits + centring) >> form.fraction_bits) - form.bias
    fraction = (bits - twos * 2**form.fraction_bits).view(x.dtype)
    z = (fraction - 1) / (fraction + 1)
    series = z * polynomial(z * z, [2 / (2 * k + 1) for k in range(form.terms - 3)])
    result = twos.to(x.dtype) * _LN2_HEAD + (twos.to(x.dtype) * _LN2_TAIL + series)
    return where(x > 0, result, where(x == 0, constant(-math.inf, x.dtype), math.nan))


def power(x: Operand, exponent: Operand) -> Value:
    """x to the power `exponent`, for x above 0."""
    return exp(exponent * log(x))


def sin(x: Value) -> Value:
    """sin x, for x between -π/2 and π/2."""
    terms = range(_FORMATS[x.dtype].terms - 2)
    return x * polynomial(x * x, [(-1) ** k / math.factorial(2 * k + 1) for k in terms])


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Σ coefficients[k] xᵏ."""
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _real(x: Operand) -> Value:
    if isinstance(x, Value) and x.dtype.is_floating_point:
        return x
    return as_value(x, current_tape.get().real)
