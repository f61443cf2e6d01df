"""Integer arithmetic for users' code, which gives Python's answer or else reports a fault.

Each value's static range says whether 32 bits will do, or 64. Only a result that may pass 64 bits
is checked as it runs. Its fault is deferred: it travels with the values computed from it, and is
reported when one is stored or decides a branch, so the side of a `where` that is not chosen may
overflow harmlessly.
"""

import functools
import inspect
import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchtd.ops import maths, memory, value
from torchtd.ops.memory import Index, Registers, Table
from torchtd.ops.ranges import FULL_RANGES, Range, exact_range, hull
from torchtd.ops.tape import Node, Op, current_tape, intercepted_by
from torchtd.ops.value import Operand, Value, as_value, common_dtype, maximum, stack, where

if TYPE_CHECKING:
    from torchtd.ops.faults import Faults

_LEAST, _MOST = FULL_RANGES[torch.int64]
_OVERFLOW = "a whole number passes 64 bits; use a float for it, as in 1.0 * x"
_EFFECTS = (Op.SET, Op.STORE, Op.WHEN, Op.WHILE, Op.AGAIN, Op.EACH)


class CheckedIntegers:
    """On one tape, stands in for the operations that could wrap."""

    def __init__(self, faults: "Faults") -> None:
        self.faults = faults
        # For a node that may be wrong, the number of its fault: int32, and 0 where it is right.
        self._deferred: dict[Node, Value] = {}
        self._following = False

    def __call__(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if function in _STAND_INS:
            return _STAND_INS[function](self, *args, **kwargs)
        return function(*args, **kwargs)

    def _binary(self, op: Op, a: Operand, b: Operand) -> Value:
        if op not in (Op.ADD, Op.SUB, Op.MUL) or not _are_whole(a, b):
            return value.binary(op, a, b)
        exact = exact_range(op, [_range_of(a), _range_of(b)])
        assert exact
        dtype = _dtype_for(exact, _range_of(a), _range_of(b))
        a, b = as_value(a, dtype), as_value(b, dtype)
        result = value.binary(op, a, b)
        return result if exact.fits(dtype) else self._unless(result, _is_exact(op, a, b, result))

    def _negative(self, x: Value) -> Value:
        return self._binary(Op.MUL, x, -1)

    def _abs(self, x: Value) -> Value:
        if not _are_whole(x):
            return abs(x)
        size = maximum(x, self._negative(x))
        return size.within(0, size.range.high) if x.range.low > _LEAST else size

    def _shifted(self, x: Value, places: int) -> Value:
        if not (_are_whole(x) and 0 <= places < 63):
            return x >> places
        return self._quotient(x, 2**places)

    def _summed(self, row: Value, op: Op) -> Value:
        total = Value.sum if op is Op.ROW_SUM else Value.cumsum
        if not _are_whole(row):
            return total(row)
        exact = exact_range(op, [row.range], row.width)
        assert exact
        result = total(row.to(_dtype_for(exact)))
        if exact.fits(torch.int64):
            return result
        # The sum of the upper halves cannot wrap, and is near the upper half of the true sum.
        return self._unless(result, abs(total(_upper_half(row)) - _upper_half(result)) < 2**31)

    def _quotient(self, a: Operand, b: Operand) -> Value:
        if not _are_whole(a, b):
            return maths.quotient(a, b)
        top, bottom = _range_of(a), _range_of(b)
        if bottom.low > 0:
            exact = hull(*(x // y for x in top for y in bottom))
        else:
            exact = hull(*top, -top.low, -top.high)
        dtype = _dtype_for(exact, top, bottom)
        a, b = as_value(a, dtype), as_value(b, dtype)
        if exact.fits(dtype):
            return maths.quotient(a, b).within(*exact)
        return self._unless(maths.quotient(a, b), (a != _LEAST) | (b != -1))

    def _remainder(self, a: Operand, b: Operand) -> Value:
        if not _are_whole(a, b):
            return maths.remainder(a, b)
        low, high = _range_of(b)
        rest = maths.remainder(as_value(a, _dtype_for(_range_of(a))), b)
        return rest.within(min(low + 1, 0), max(high - 1, 0))

    def _raised(self, x: Operand, exponent: Operand) -> Value:
        if not _are_whole(x, exponent) or _range_of(exponent).high < 0:
            return maths.raised(x, exponent)
        whole = self._by_squaring(as_value(x, common_dtype(x, 0)), maximum(exponent, 0))
        if _range_of(exponent).low >= 0:
            return whole
        # A negative exponent gives a fraction, so the result has to be a float for all of them.
        real = whole.to(torch.float64)
        real = self._unless(
            real,
            real.to(torch.int64) == whole,
            "a power has more digits than a float holds; for a whole number write "
            "x ** maximum(n, 0), and for a float (1.0 * x) ** n",
        )
        return where(exponent < 0, maths.raised(x, exponent), real).to(current_tape().real)

    def _by_squaring(self, x: Value, exponent: Value) -> Value:
        """`x ** exponent`, for an exponent that is not negative."""
        if exponent.range.high > 65:  # only -1, 0 and 1 get that far, so only parity counts
            exponent = where(exponent > 65, 64 + (exponent & 1), exponent).within(0, 65)
        low, high = exponent.range
        result = value.constant([1] * x.width, torch.int32)
        for bit in range(high.bit_length()):
            x = self._binary(Op.MUL, x, x) if bit else x
            if low < high:
                result = where((exponent & 1 << bit) != 0, self._binary(Op.MUL, result, x), result)
            elif high & 1 << bit:
                result = self._binary(Op.MUL, result, x)
        return result

    def _constant(self, number: Any, dtype: torch.dtype) -> Value:
        if dtype in (torch.int32, torch.int64):
            exact = hull(*map(int, [number] if isinstance(number, numbers.Real) else number))  # type: ignore[arg-type]
            self.faults.require(exact.fits(dtype), f"{number} does not fit in {dtype}")
        return value.constant(number, dtype)

    def _to(self, x: Value, dtype: torch.dtype, fits: bool = False) -> Value:
        converted = x.to(dtype, fits)
        if fits or dtype != torch.int32 or not _are_whole(x) or x.range.fits(dtype):
            return converted
        return self._unless(converted, converted == x, "a whole number does not fit in 32 bits")

    def _variables(self, **initial: Operand) -> Registers:
        for name, start in initial.items():
            if _are_whole(start) and common_dtype(start) != torch.bool:
                initial[name] = as_value(start, torch.int64)
        return memory.variables(**initial)

    def _set(self, registers: Registers, name: str, new: Operand) -> None:
        register = registers._registers[name]
        if register.tensor is not None or register.dtype.is_floating_point:
            new = self._storable(new, register.dtype)
        else:
            given, new = new, as_value(new, register.dtype)
            if not (_are_whole(given) and _range_of(given).fits(register.dtype)):
                self.faults.require(new == given, memory.cannot_hold(register))
        setattr(registers, name, new)

    def _store(self, table: Table, index: Index, new: Operand) -> None:
        table[index] = self._storable(new, table.dtype)

    def _storable(self, number: Operand, dtype: torch.dtype) -> Operand:
        if dtype != torch.int32:
            return number
        return self._to(as_value(number, common_dtype(number, 0)).to(torch.int64), dtype)

    def _unless(self, result: Value, holds: Value, otherwise: str = _OVERFLOW) -> Value:
        """`result`, with a deferred fault for the learners where `holds` does not."""

        def mark() -> Value:
            fault = where(holds, 0, self.faults.number_of(otherwise))
            self._deferred.pop(fault.node, None)  # a fault's number has no fault of its own
            marked = where(holds, result, result)  # a node of its own, which compiles to nothing
            earlier = self._deferred.get(marked.node)
            self._deferred[marked.node] = fault if earlier is None else maximum(earlier, fault)
            return marked

        return current_tape().once((self, result.node, holds.node), mark)

    def before_append(self, node: Node) -> None:
        """Hand `node` its arguments' deferred faults, or report them if it has an effect."""
        if self._following or not self._deferred:
            return
        if not (faults := [each for each in map(self._pending, node.args) if each is not None]):
            return
        self._following = True
        with intercepted_by(None):
            if node.op in _EFFECTS:
                for arg in node.args:
                    self.report(arg)
            else:
                self._deferred[node] = self._inherited(node, faults)
        self._following = False

    def _inherited(self, node: Node, faults: list[Value]) -> Value:
        each = [0 if fault is None else fault for fault in map(self._pending, node.args)]
        if node.op is Op.STACK:
            return stack(each)
        if node.op is Op.WHERE and each[1] is not each[2]:
            faults = [each[0], where(Value(node.args[0]), each[1], each[2])]  # type: ignore[list-item]
        elif node.op in (Op.COLUMN, Op.PICK) and getattr(each[0], "width", 1) > 1:
            picked = replace(node, args=(faults[0].node, *node.args[1:]), dtype=torch.int32)
            faults = [Value(current_tape().compute(picked)), *faults[1:]]
        elif node.op in (Op.ROW_MAX, Op.ROW_SUM, Op.CUMSUM):
            return faults[0].max()
        distinct = {fault.node: fault for fault in faults if isinstance(fault, Value)}
        return functools.reduce(maximum, distinct.values())

    def _pending(self, node: Node) -> Value | None:
        fault = self._deferred.get(node)
        return None if fault is None or current_tape().knows((self, fault.node)) else fault

    def report(self, node: Node) -> None:
        """Note the deferred fault of `node`, if it has one."""
        if (fault := self._pending(node)) is not None:
            current_tape().once((self, fault.node), lambda: self.faults.note(fault.max()))


_STAND_INS: dict[Callable, Any] = {
    inspect.unwrap(operation): stand_in  # type: ignore[arg-type]
    for operation, stand_in in {
        value.binary: CheckedIntegers._binary,
        value.constant: CheckedIntegers._constant,
        Value.to: CheckedIntegers._to,
        Value.__abs__: CheckedIntegers._abs,
        Value.__neg__: CheckedIntegers._negative,
        Value.__rshift__: CheckedIntegers._shifted,
        Value.sum: functools.partial(CheckedIntegers._summed, op=Op.ROW_SUM),
        Value.cumsum: functools.partial(CheckedIntegers._summed, op=Op.CUMSUM),
        maths.quotient: CheckedIntegers._quotient,
        maths.remainder: CheckedIntegers._remainder,
        maths.raised: CheckedIntegers._raised,
        memory.variables: CheckedIntegers._variables,
        Registers.__setattr__: CheckedIntegers._set,
        Table.__setitem__: CheckedIntegers._store,
    }.items()
}


def _is_exact(op: Op, a: Value, b: Value, result: Value) -> Value:
    """Whether the int64 `result` of a sum, a difference or a product has not wrapped."""
    if op is not Op.MUL:
        if b.range.low >= 0:
            return result >= a if op is Op.ADD else result <= a
        # Overflow shows in the sign bits.
        return ((a ^ result) & (b ^ (result if op is Op.ADD else a))) >= 0
    for x, (factor, high) in (a, b.range), (b, a.range):
        if factor == high:
            low, high = (_LEAST, _MOST) if factor > 0 else (_MOST, _LEAST)
            return (x >= -(-low // factor)) & (x <= min(high // factor, _MOST))
    # A product that has wrapped is off by 2⁶⁴ or more, which floats can tell.
    estimate = a.to(torch.float64) * b.to(torch.float64)
    return abs(estimate - result.to(torch.float64)) < 2.0**62


def _upper_half(x: Value) -> Value:
    """`x // 2**32` of an int64."""
    return ((x ^ _LEAST) >> 32) - 2**31


def _are_whole(*operands: Operand) -> bool:
    return all(
        not each.dtype.is_floating_point
        if isinstance(each, Value)
        else isinstance(each, numbers.Integral | np.bool_)
        for each in operands
    )


def _range_of(number: Operand) -> Range:
    if isinstance(number, Value):
        return number.range
    if not (exact := hull(int(number))).fits(torch.int64):
        raise OverflowError(_OVERFLOW)
    return exact


def _dtype_for(*ranges: Range) -> torch.dtype:
    return torch.int32 if all(each.fits(torch.int32) for each in ranges) else torch.int64
