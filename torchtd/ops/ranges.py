"""Interval arithmetic: the range that an integer result must lie in, known before it runs."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchtd.ops.tape import Op

_ARITHMETIC: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.MAX: max,
    Op.MIN: min,
}


class Range(NamedTuple):
    """The integers from `low` to `high`, both included."""

    low: int
    high: int

    def fits(self, dtype: torch.dtype) -> bool:
        whole = FULL_RANGES[dtype]
        return whole.low <= self.low and self.high <= whole.high


FULL_RANGES = {
    torch.bool: Range(0, 1),
    torch.int32: Range(-(2**31), 2**31 - 1),
    torch.int64: Range(-(2**63), 2**63 - 1),
}


def exact_range(op: Op, args: Sequence[Range], detail: Any = None) -> Range | None:
    """The range of `op` on integers in `args` if nothing wraps, or None if that is unknown.

    The `detail` of a sum is the width of its row.
    """
    match op:
        case Op.ADD | Op.SUB | Op.MUL | Op.MAX | Op.MIN:
            return hull(*itertools.starmap(_ARITHMETIC[op], itertools.product(*args)))
        case Op.ROW_SUM | Op.CUMSUM:
            return hull(*args[0], *(end * detail for end in args[0]))
        case Op.CONSTANT:
            return hull(*map(int, detail))
        case Op.CAST | Op.COLUMN | Op.PICK | Op.ROW_MAX:
            return args[0]
        case Op.STACK | Op.WHERE:
            return hull(*itertools.chain(*(args[1:] if op is Op.WHERE else args)))
        case Op.AND if masks := [arg.high for arg in args if arg.low >= 0]:
            return Range(0, min(masks))
    return None


def hull(*numbers: int) -> Range:
    return Range(min(numbers), max(numbers))
