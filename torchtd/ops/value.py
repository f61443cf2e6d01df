"""Values, and arithmetic that gives the same bits on every engine."""

from __future__ import annotations

import numbers
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch

from torchtd.ops.ranges import FULL_RANGES, Range, exact_range
from torchtd.ops.tape import Node, Op, current_tape, operation

Operand: TypeAlias = "Value | float"
_NARROWEST_FIRST = (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)
SAME_SIZE = {torch.float32: torch.int32, torch.float64: torch.int64}
_REFLECTED = {
    **{"add": "__radd__", "subtract": "__rsub__", "multiply": "__rmul__", "power": "__rpow__"},
    **{"divide": "__rtruediv__", "floor_divide": "__rfloordiv__", "remainder": "__rmod__"},
    **{"less": "__gt__", "less_equal": "__ge__", "greater": "__lt__", "greater_equal": "__le__"},
    **{"equal": "__eq__", "not_equal": "__ne__", "bitwise_and": "__and__", "bitwise_or": "__or__"},
}


def _operator(op: Op, reflected: bool = False) -> Callable[[Value, Any], Value]:
    return lambda a, b: binary(op, b, a) if reflected else binary(op, a, b)


def _composite(name: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(a: Value, b: Any) -> Value:
        from torchtd.ops import maths  # which is written in terms of this module

        return getattr(maths, name)(*((b, a) if reflected else (a, b)))

    return method


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise TypeError(message)

    return refuse


class Value:
    """One number for each learner, [n_envs], or a row of them, [n_envs, width].

    Numbers and rows mix as they do in torch. `bound` marks an index known to be below it.
    """

    def __init__(self, node: Node, bound: int | None = None) -> None:
        self.node, self.dtype, self.width, self.bound = node, node.dtype, node.width, bound
        self.range = FULL_RANGES.get(self.dtype, FULL_RANGES[torch.int64])  # of an integer

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, reflected=True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, reflected=True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, reflected=True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, reflected=True)
    __floordiv__, __rfloordiv__ = _composite("quotient"), _composite("quotient", reflected=True)
    __mod__, __rmod__ = _composite("remainder"), _composite("remainder", reflected=True)
    __pow__, __rpow__ = _composite("raised"), _composite("raised", reflected=True)
    __and__ = __rand__ = _operator(Op.AND)
    __or__ = __ror__ = _operator(Op.OR)
    __xor__ = __rxor__ = _operator(Op.XOR)
    __lt__, __gt__ = _operator(Op.LT), _operator(Op.LT, reflected=True)
    __le__, __ge__ = _operator(Op.LE), _operator(Op.LE, reflected=True)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return binary(Op.EQ, self, other)

    @operation
    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return ~(self == other)

    @operation
    def __invert__(self) -> Value:
        return self ^ (True if self.dtype == torch.bool else -1)

    @operation
    def __neg__(self) -> Value:
        return self * -1

    def __pos__(self) -> Value:
        return self

    @operation
    def __abs__(self) -> Value:
        if not self.dtype.is_floating_point:
            return maximum(self, -self)
        bits = self.view(SAME_SIZE[self.dtype])
        return (bits & torch.iinfo(bits.dtype).max).view(self.dtype)

    @operation
    def __rshift__(self, places: int) -> Value:
        """Shift zeros in from the left, whatever the sign."""
        if self.dtype not in SAME_SIZE.values() or not 0 <= places < 8 * self.dtype.itemsize:
            raise TypeError(">> shifts a whole number by fewer places than it has bits")
        return _apply(Op.SHIFT, (self,), self.dtype, self.width, places) if places else self

    __bool__ = _refusal(
        "learners differ, so Python's if, and, or, not, max and min cannot decide for all of "
        "them; use where(condition, a, b), &, |, ~, maximum or minimum"
    )
    __float__ = __round__ = __trunc__ = _refusal(
        "this is one number per learner, not a float; in place of math, round and float, use "
        "torchtd's own functions, such as sqrt, sin and floor"
    )
    __int__ = __index__ = __hash__ = _refusal(
        "this is one number per learner, not an int, so it cannot index a list or a dict, or set "
        "a range; use floor(x) to round down, and stack(choices)[i % len(choices)] to choose"
    )
    __setitem__ = _refusal(
        "a row cannot be changed in place; make a new one, as in "
        "where(stack(range(n)) == i, entry, row)"
    )

    def __array__(self: Any, /, *_: Any, **__: Any) -> NoReturn:
        # np.array_equal catches this and answers False, so the tape raises it again.
        current_tape().refusal = error = TypeError(
            "this is one number per learner, which NumPy and torch cannot take; use torchtd's own "
            "functions, such as where, clip, sqrt and stack"
        )
        raise error

    __torch_function__ = classmethod(__array__)  # type: ignore[var-annotated]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **_: Any) -> Value:
        """NumPy calls this for `np.float32(2) * value`, and for its functions."""
        reflected = _REFLECTED.get(ufunc.__name__)
        if reflected and method == "__call__" and args[1] is self and np.ndim(args[0]) == 0:
            return getattr(self, reflected)(np.asarray(args[0]).item())
        return self.__array__()

    def __repr__(self) -> str:
        kind = str(self.dtype).removeprefix("torch.")
        held = f"one {kind}" if self.width == 1 else f"a row of {self.width} {kind}"
        return f"<{held} for each learner, not yet computed>"

    @operation
    def to(self, dtype: torch.dtype, fits: bool = False) -> Value:
        """Convert. A fraction goes toward zero, to the nearest integer there is, and NaN to 0.

        `fits` vouches that the integer exists, which saves those checks.
        """
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self != 0
        if self.dtype == torch.int64 and dtype.is_floating_point and self.range.fits(torch.int32):
            return self.to(torch.int32).to(dtype)  # for which more processors have an instruction
        cast = _apply(Op.CAST, (self,), dtype, self.width)
        if fits or dtype.is_floating_point or not self.dtype.is_floating_point:
            return cast
        most = torch.iinfo(dtype).max
        outside = where(self > 0, constant(most, dtype), where(self < 0, constant(~most, dtype), 0))
        return where(abs(self) < float(most + 1), cast, outside)

    @operation
    def view(self, dtype: torch.dtype) -> Value:
        """The same bits, read as another dtype of the same size."""
        return _apply(Op.VIEW, (self,), dtype, self.width)

    @operation
    def below(self, bound: int) -> Value:
        """Vouch that this is an index from 0 to `bound` - 1."""
        index = self.within(*self.range)
        index.bound = bound
        return index

    def within(self, low: int, high: int) -> Value:
        """Vouch that this integer is from `low` to `high`, which saves checks for overflow."""
        known = Value(self.node, self.bound)
        known.range = Range(low, high)
        return known

    @operation
    def __getitem__(self, column: Value | int) -> Value:
        """One entry of a row."""
        if isinstance(column, Value):
            if not column.bound or column.bound > self.width or column.width > 1:
                raise TypeError(
                    "a row's index must be t.action, t.next_action, from argmax, or a whole "
                    f"number kept in range, as by i % {self.width} or clip(i, 0, {self.width - 1})"
                )
            column = column.to(torch.int32)
            return self if self.width == 1 else _apply(Op.PICK, (self, column), self.dtype)
        if not -self.width <= column < self.width:
            raise IndexError(f"a row of {self.width} has no entry {column}")
        column = int(column) % self.width
        return self if self.width == 1 else _apply(Op.COLUMN, (self,), self.dtype, 1, column)

    def __iter__(self) -> Iterator[Value]:
        return (self[column] for column in range(self.width))

    @operation
    def max(self) -> Value:
        """The largest entry of a row."""
        if self.dtype == torch.bool:
            return self.sum() > 0
        return self if self.width == 1 else _apply(Op.ROW_MAX, (self,), self.dtype)

    @operation
    def sum(self) -> Value:
        """The sum of a row, from left to right."""
        row = self._countable()
        return row if self.width == 1 else _apply(Op.ROW_SUM, (row,), row.dtype)

    @operation
    def cumsum(self) -> Value:
        """The running sums of a row, from left to right."""
        row = self._countable()
        return row if self.width == 1 else _apply(Op.CUMSUM, (row,), row.dtype, self.width)

    def _countable(self) -> Value:
        return self.to(torch.int32) if self.dtype == torch.bool else self


@operation
def constant(number: float | Sequence[float], dtype: torch.dtype) -> Value:
    """A number, or a row of numbers, that all learners share."""
    row = number if isinstance(number, Sequence) else [number]
    if dtype.is_floating_point:
        exact = array("f" if dtype == torch.float32 else "d", row).tolist()
    elif dtype == torch.bool:
        exact = [bool(entry) for entry in row]
    else:
        half = 1 << (8 * dtype.itemsize - 1)
        exact = [(int(entry) + half) % (2 * half) - half for entry in row]
    return _apply(Op.CONSTANT, (), dtype, len(exact), tuple(exact))


def as_value(operand: Operand, dtype: torch.dtype) -> Value:
    if isinstance(operand, Value):
        return operand.to(dtype)
    if not isinstance(operand, int | float):
        common_dtype(operand)  # refuses what is not a number
    return constant(operand, dtype)


def single(operand: Operand, dtype: torch.dtype) -> Value:
    """As `as_value`, for a place that cannot take a row."""
    value = as_value(operand, dtype)
    if value.width > 1:
        raise TypeError(f"expected one number for each learner, not a row of {value.width}")
    return value


def stack(entries: Iterable[Operand]) -> Value:
    """A row made of `entries`, each a number or one number for each learner."""
    return _stack(list(entries))  # a generator is the caller's code, so it runs out here


@operation
def _stack(entries: list[Operand]) -> Value:
    if not entries:
        raise TypeError("a row needs at least one entry")
    dtype = common_dtype(*entries)
    if not any(isinstance(entry, Value) for entry in entries):
        return constant(entries, dtype)  # type: ignore[arg-type]
    args = tuple(single(entry, dtype) for entry in entries)
    return _apply(Op.STACK, args, dtype, len(args)) if args[1:] else args[0]


@operation
def where(condition: Operand, a: Operand, b: Operand) -> Value:
    """`a` for the learners where `condition` holds, and `b` for the others."""
    dtype = common_dtype(a, b)
    args = as_value(condition, torch.bool), as_value(a, dtype), as_value(b, dtype)
    chosen = _apply(Op.WHERE, args, dtype, _common_width(args))
    if isinstance(a, Value) and isinstance(b, Value) and a.bound and b.bound:
        return chosen.below(max(a.bound, b.bound))
    return chosen


def maximum(a: Operand, b: Operand) -> Value:
    """The larger of the two, and `b` if either is NaN."""
    return binary(Op.MAX, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller of the two, and `b` if either is NaN."""
    return binary(Op.MIN, a, b)


@operation
def clip(x: Operand, low: Operand, high: Operand) -> Value:
    """`x`, kept from `low` to `high`. NaN becomes `low`."""
    clipped = minimum(maximum(x, low), high)
    if clipped.dtype.is_floating_point or isinstance(low, Value) or isinstance(high, Value):
        return clipped
    return clipped.below(int(high) + 1) if 0 <= low <= high else clipped


def primitive(op: Op, *args: Value) -> Value:
    """`op` on values of one dtype, entry by entry, with no conversion and no guard."""
    return _apply(op, args, args[0].dtype, _common_width(args))


@operation
def binary(op: Op, a: Operand, b: Operand) -> Value:
    dtype = common_dtype(a, b)
    if op is Op.DIV and not dtype.is_floating_point:
        dtype = current_tape().real
    elif op in (Op.AND, Op.OR, Op.XOR):
        if dtype.is_floating_point:
            raise TypeError("&, | and ~ take conditions; put each comparison in brackets")
    elif dtype == torch.bool:
        dtype = torch.int32
    args = as_value(a, dtype), as_value(b, dtype)
    return _apply(
        op, args, torch.bool if op in (Op.LT, Op.LE, Op.EQ) else dtype, _common_width(args)
    )


def _apply(
    op: Op, args: tuple[Value, ...], dtype: torch.dtype, width: int = 1, detail: Any = None
) -> Value:
    node = Node(op, tuple(arg.node for arg in args), dtype, width, detail)
    result = Value(current_tape().compute(node))
    if dtype in FULL_RANGES and not any(arg.dtype.is_floating_point for arg in args):
        detail = args[0].width if op in (Op.ROW_SUM, Op.CUMSUM) else detail
        exact = exact_range(op, [arg.range for arg in args], detail)
        if exact and exact.fits(dtype):
            result.range = exact
    return result


def common_dtype(*operands: Operand) -> torch.dtype:
    """The widest of the values' dtypes. A Python number never widens a value of its own kind."""
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Value)]
    for number in (operand for operand in operands if not isinstance(operand, Value)):
        if isinstance(number, bool | np.bool_):
            dtypes.append(torch.bool)
        elif not isinstance(number, numbers.Real):
            mend = "; stack(…) makes a row of one" if isinstance(number, Iterable) else ""
            raise TypeError(
                f"expected a number or a per-learner value, not {type(number).__name__}{mend}"
            )
        elif isinstance(number, numbers.Integral) and -(2**63) <= int(number) < 2**63:
            dtypes.append(torch.int32 if abs(int(number)) < 2**31 else torch.int64)
        elif not any(dtype.is_floating_point for dtype in dtypes):
            dtypes.append(current_tape().real)
    return max(dtypes, key=_NARROWEST_FIRST.index)


def _common_width(values: Sequence[Value]) -> int:
    widths = {value.width for value in values} - {1}
    if len(widths) > 1:
        raise TypeError(f"rows of different lengths do not mix: {sorted(widths)}")
    return max(widths, default=1)
