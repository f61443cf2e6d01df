"""Arithmetic built from IEEE's exact operations, because platforms' own functions round apart."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from torchtd.ops.control import repeat_while
from torchtd.ops.memory import variables
from torchtd.ops.tape import Op, current_tape, operation
from torchtd.ops.value import (
    Operand,
    Value,
    as_value,
    common_dtype,
    constant,
    maximum,
    minimum,
    primitive,
    stack,
    where,
)


class Format(NamedTuple):
    integer: torch.dtype
    fraction_bits: int
    bias: int
    terms: int  # of a series, to reach this precision


FORMATS = {
    torch.float32: Format(torch.int32, 23, 127, 8),
    torch.float64: Format(torch.int64, 52, 1023, 14),
}
# ln 2 in two parts. The first is short, so that whole multiples of it are exact.
_LN2_HEAD, _LN2_TAIL = 0.693359375, -2.1219444005469058e-4
_MOST_MULTIPLIED = 64


@operation
def sqrt(x: Operand) -> Value:
    """√x, and NaN below 0."""
    return primitive(Op.SQRT, as_real(x))


@operation
def floor(x: Operand) -> Value:
    """The largest whole number that is not above `x`, in the dtype of `x`."""
    x = as_value(x, common_dtype(x))
    if not x.dtype.is_floating_point:
        return x
    # From here up there are no fractions, so adding it rounds.
    whole = constant(2.0 ** FORMATS[x.dtype].fraction_bits, x.dtype)
    rounder = where(x < 0, -whole, whole)
    nearest = x + rounder - rounder
    return where(abs(x) < whole, where(nearest > x, nearest - 1, nearest), x)


@operation
def exp(x: Operand) -> Value:
    """eˣ."""
    x = as_real(x)
    form = FORMATS[x.dtype]
    reach = (form.bias + form.fraction_bits + 2) * math.log(2)
    x = minimum(reach, maximum(-reach, x))
    twos, bits = nearest_whole(x * (1 / math.log(2)))
    rest = x - twos * _LN2_HEAD - twos * _LN2_TAIL
    result = polynomial(rest, [1 / math.factorial(k) for k in range(form.terms)])
    # 2^twos comes as two factors, since it may not exist where the result does.
    biased = bits + 2 * form.bias
    for exponent in (biased >> 1, biased - (biased >> 1)):
        result *= (exponent * 2**form.fraction_bits).view(x.dtype)
    return result


@operation
def flushed_exp(x: Value) -> Value:
    """eˣ, but 0 where that is nearly subnormal, since processors are slow on such numbers."""
    vanishes = x < -(FORMATS[x.dtype].bias - 2) * math.log(2)
    return where(vanishes, 0, exp(where(vanishes, 0, x)))


@operation
def log(x: Operand) -> Value:
    """ln x: −inf at 0, and NaN below it."""
    x = as_real(x)
    form = FORMATS[x.dtype]
    subnormal = x < torch.finfo(x.dtype).tiny
    bits = where(subnormal, x * 2.0**form.fraction_bits, x).view(form.integer)
    # Split x into 2^twos × a fraction between √½ and √2.
    centring = round((2 - math.sqrt(2)) * 2**form.fraction_bits)
    twos = ((bits + centring) >> form.fraction_bits) - form.bias
    fraction = (bits - twos * 2**form.fraction_bits).view(x.dtype)
    twos = (twos - where(subnormal, form.fraction_bits, 0)).to(x.dtype)
    z = (fraction - 1) / (fraction + 1)
    series = z * polynomial(z * z, [2 / (2 * k + 1) for k in range(form.terms - 3)])
    result = where(x < math.inf, twos * _LN2_HEAD + (twos * _LN2_TAIL + series), x)
    return where(x > 0, result, where(x == 0, constant(-math.inf, x.dtype), math.nan))


@operation
def power(x: Operand, exponent: Operand) -> Value:
    """`x` to the power `exponent`, and NaN for a negative `x` unless the exponent is whole."""
    x = as_real(x)
    exponent = as_value(exponent, common_dtype(x, exponent))
    size = where((exponent == 0) | (abs(x) == 1), 1, exp(exponent * log(abs(x))))
    signed = where(floor(exponent * 0.5) == exponent * 0.5, size, -size)
    return where(x < 0, where(floor(exponent) == exponent, signed, math.nan), size)


@operation
def raised(x: Operand, exponent: Operand) -> Value:
    """`x ** exponent`: by multiplying where that will do, and otherwise by `power` in float64."""
    if isinstance(x, Value) and not isinstance(exponent, Value):
        if exponent == 0.5:
            return sqrt(x)
        if exponent in range(-_MOST_MULTIPLIED, _MOST_MULTIPLIED + 1):
            x = x if exponent >= 0 and common_dtype(x, exponent) == x.dtype else as_real(x)
            factors = [x] * abs(int(exponent)) or [constant([1] * x.width, x.dtype)]
            product = functools.reduce(operator.mul, factors)
            return product if exponent >= 0 else 1 / product
    dtype = common_dtype(x, exponent)
    result = power(as_value(x, torch.float64), as_value(exponent, torch.float64))
    if dtype.is_floating_point:
        return result.to(dtype)
    return where(exponent < 0, result, floor(result + 0.5)).to(current_tape().real)


@operation
def tanh(x: Operand) -> Value:
    """The hyperbolic tangent."""
    x = as_real(x)
    twice = minimum(40, 2 * abs(x))
    series = [1 / math.factorial(k + 1) for k in range(FORMATS[x.dtype].terms)]
    grown = where(twice < 0.5, twice * polynomial(twice, series), exp(twice) - 1)
    return with_sign_of(x, grown / (grown + 2))


@operation
def quotient(a: Operand, b: Operand) -> Value:
    """`a // b`, as in NumPy: rounded down, and 0 for a whole number over 0."""
    return _divmod(a, b)[0]


@operation
def remainder(a: Operand, b: Operand) -> Value:
    """`a % b`, as in NumPy: exact, with the sign of `b`, and 0 for a whole number over 0."""
    rest = _divmod(a, b)[1]
    if isinstance(b, Value) or rest.dtype.is_floating_point or b <= 0:
        return rest
    return rest.below(int(b))


def _divmod(a: Operand, b: Operand) -> tuple[Value, Value]:
    dtype = common_dtype(a, b, 0)
    a, b = as_value(a, dtype), as_value(b, dtype)
    if dtype.is_floating_point:
        rest = with_sign_of(a, entry_by_entry(_exact_rest, abs(a), abs(b)))
        nearly = (a - rest) / b
        times = where(b == 0, a / b, floor(nearly) + (nearly - floor(nearly) > 0.5))
    else:
        traps = (b == 0) | (b == -1)  # processors stop on these
        times = where(traps, a * b, primitive(Op.DIV, a, where(traps, 1, b)))
        rest = where(traps, 0, a - times * b)
    overshot = (rest != 0) & ((rest < 0) ^ (b < 0))
    return times - overshot, where(overshot, rest + b, rest)


def _exact_rest(a: Value, b: Value) -> Value:
    """`a % b` for numbers that are not negative, by long division with one large digit a turn."""
    digit = 2.0 ** (FORMATS[a.dtype].fraction_bits // 2 - 1)

    def reduced(rest: Value, step: Value) -> Value:
        times, (head, tail) = floor(rest / step), halves(step)
        left = rest - times * head - times * tail
        return where(rest < step, rest, where(left < 0, left + step, left))

    my = variables(rest=a, step=b)
    with repeat_while(lambda: (my.rest >= b * digit) & (my.rest < math.inf) & (b > 0)):
        fits = my.rest < my.step * digit
        my.rest = where(fits, reduced(my.rest, my.step), my.rest)
        my.step = where(fits, my.step / digit, my.step * digit)
    return reduced(my.rest, b)


def entry_by_entry(function: Callable[..., Value], *rows: Value) -> Value:
    """Apply a function that has a loop, which cannot hold a row. Each use is recorded once."""

    def apply(column: int) -> Value:
        return function(*(row[column if row.width > 1 else 0] for row in rows))

    key, width = (function, *(row.node for row in rows)), max(row.width for row in rows)
    return current_tape().once(key, lambda: stack(map(apply, range(width))))


def nearest_whole(x: Value) -> tuple[Value, Value]:
    """A small `x` rounded, and an integer whose low bits are that number."""
    form = FORMATS[x.dtype]
    rounder = 1.5 * 2**form.fraction_bits
    return x + rounder - rounder, (x + rounder).view(form.integer)


def halves(x: Value) -> tuple[Value, Value]:
    """Two short numbers that add up to `x`, so that their products with another are exact."""
    form = FORMATS[x.dtype]
    head = (x.view(form.integer) & -(2 ** ((form.fraction_bits + 1) // 2))).view(x.dtype)
    return head, x - head


def is_signed(x: Value) -> Value:
    """Whether `x` is negative, or −0."""
    return x.view(FORMATS[x.dtype].integer) < 0


def with_sign_of(x: Value, size: Value) -> Value:
    return where(is_signed(x), -size, size)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Σ coefficients[k] xᵏ."""
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def as_real(x: Operand) -> Value:
    if isinstance(x, Value) and x.dtype.is_floating_point:
        return x
    return as_value(x, current_tape().real)
