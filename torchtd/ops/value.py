"""Values, and arithmetic that gives the same bits on every engine."""

from __future__ import annotations

import functools
import numbers
import operator
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch

from torchtd.ops.tape import Node, current_tape

Operand: TypeAlias = "Value | float"
_NARROWEST_FIRST = (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    return lambda a, b: _binary(op, b, a) if reflected else _binary(op, a, b)


class Value:
    """One number for each learner, [n_envs], or a row of them, [n_envs, width].

    Numbers and rows mix as they do in torch. `bound` marks an index known to be below it.
    """

    __array_ufunc__ = None  # makes NumPy's scalars defer to the operators below

    def __init__(self, node: Node, bound: int | None = None) -> None:
        self.node, self.dtype, self.width, self.bound = node, node.dtype, node.width, bound

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return _binary("eq", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return ~(self == other)

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype == torch.bool else -1)

    def __neg__(self) -> Value:
        return self * -1

    def __abs__(self) -> Value:
        return maximum(self, -self)

    def __pow__(self, exponent: int) -> Value:
        if not isinstance(exponent, int) or exponent < 1:
            raise TypeError("** takes a whole exponent from 1; use power(x, exponent)")
        return functools.reduce(operator.mul, [self] * exponent)

    def __rshift__(self, places: int) -> Value:
        """Shift zeros in from the left, whatever the sign."""
        return _apply("shift", (self,), self.dtype, self.width, places)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "learners differ, so Python's if, and, or, max and min cannot decide for all of them; "
            "use where(condition, a, b), &, |, maximum or minimum"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("this is one number per learner, not a float; use torchtd.rules functions")

    def to(self, dtype: torch.dtype) -> Value:
        """Convert. Fractions lose their fractional part on the way to integers."""
        if dtype == self.dtype:
            return self
        return self != 0 if dtype == torch.bool else _apply("cast", (self,), dtype, self.width)

    def view(self, dtype: torch.dtype) -> Value:
        """The same bits, read as another dtype of the same size."""
        return _apply("view", (self,), dtype, self.width)

    def below(self, bound: int) -> Value:
        """Vouch that this is an index from 0 to `bound` - 1."""
        return Value(self.node, bound)

    def __getitem__(self, column: Value | int) -> Value:
        """One entry of a row."""
        if isinstance(column, Value):
            if column.bound != self.width:
                raise TypeError("a row's index must be t.action, t.next_action or from argmax")
            return self if self.width == 1 else _apply("pick", (self, column), self.dtype)
        column = range(self.width)[column]
        return self if self.width == 1 else _apply("column", (self,), self.dtype, 1, column)

    def max(self) -> Value:
        """The largest entry of a row."""
        return self if self.width == 1 else _apply("row_max", (self,), self.dtype)

    def sum(self) -> Value:
        """The sum of a row, from left to right."""
        row = self._countable()
        return row if self.width == 1 else _apply("row_sum", (row,), row.dtype)

    def cumsum(self) -> Value:
        """The running sums of a row, from left to right."""
        row = self._countable()
        return row if self.width == 1 else _apply("cumsum", (row,), row.dtype, self.width)

    def _countable(self) -> Value:
        return self.to(torch.int32) if self.dtype == torch.bool else self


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
    return _apply("constant", (), dtype, len(exact), tuple(exact))


def as_value(operand: Operand, dtype: torch.dtype) -> Value:
    return operand.to(dtype) if isinstance(operand, Value) else constant(operand, dtype)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    """`a` for the learners where `condition` holds, and `b` for the others."""
    dtype = _common_dtype(a, b)
    args = as_value(condition, torch.bool), as_value(a, dtype), as_value(b, dtype)
    chosen = _apply("where", args, dtype, _common_width(args))
    if isinstance(a, Value) and isinstance(b, Value) and a.bound and b.bound:
        return chosen.below(max(a.bound, b.bound))
    return chosen


def maximum(a: Operand, b: Operand) -> Value:
    return _binary("max", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return _binary("min", a, b)


def _binary(op: str, a: Operand, b: Operand) -> Value:
    dtype = _common_dtype(a, b)
    if op == "div" and not dtype.is_floating_point:
        dtype = current_tape.get().real
    elif op in ("and", "or", "xor"):
        if dtype.is_floating_point:
            raise TypeError("&, | and ~ take conditions; put each comparison in brackets")
    elif dtype == torch.bool:
        dtype = torch.int32
    args = as_value(a, dtype), as_value(b, dtype)
    return _apply(op, args, torch.bool if op in ("lt", "le", "eq") else dtype, _common_width(args))


def _apply(
    op: str, args: tuple[Value, ...], dtype: torch.dtype, width: int = 1, detail: Any = None
) -> Value:
    node = Node(op, tuple(arg.node for arg in args), dtype, width, detail)
    return Value(current_tape.get().compute(node))


def _common_dtype(*operands: Operand) -> torch.dtype:
    """The widest of the values' dtypes. A Python number never widens a value of its own kind."""
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Value)]
    for number in (operand for operand in operands if not isinstance(operand, Value)):
        if not isinstance(number, numbers.Real):
            raise TypeError(f"expected a number or a per-learner value, not {type(number)}")
        if isinstance(number, bool):
            dtypes.append(torch.bool)
        elif isinstance(number, numbers.Integral) and abs(int(number)) < 2**63:
            dtypes.append(torch.int32 if abs(int(number)) < 2**31 else torch.int64)
        elif not any(dtype.is_floating_point for dtype in dtypes):
            dtypes.append(current_tape.get().real)
    return max(dtypes, key=_NARROWEST_FIRST.index)


def _common_width(values: Sequence[Value]) -> int:
    widths = {value.width for value in values} - {1}
    if len(widths) > 1:
        raise TypeError(f"rows of different lengths do not mix: {sorted(widths)}")
    return max(widths, default=1)
