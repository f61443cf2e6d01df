"""Mistakes that show only as code runs. A kernel cannot raise, so it notes the first."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from torchtd.errors import UsageError
from torchtd.ops import Memory, Operand, Value, clip, where
from torchtd.ops.integers import CheckedIntegers
from torchtd.ops.ranges import hull
from torchtd.ops.tape import current_tape, intercepted_by
from torchtd.ops.transcript import Transcript
from torchtd.ops.value import as_value
from torchtd.user_code import users_line

# The most calls between a user's line and the check that it causes.
_DEPTH, _DEPTH_IN_ARITHMETIC = 8, 24


class Faults:
    def __init__(self, name: str, memory: Memory) -> None:
        self.name, self.my = name, memory.registers(fault=torch.int32)
        self.messages: dict[str, int] = {}
        self.function: Callable | None = None  # of the user's, that is being recorded
        self._depth = _DEPTH

    @contextmanager
    def checking_integers(self, transcript: Transcript | None = None) -> Iterator[None]:
        """For a user's code, whose integers then give Python's answer or a fault."""
        checked = self._integers()
        outside, self._depth = self._depth, _DEPTH_IN_ARITHMETIC
        try:
            with intercepted_by(partial(transcript.call, checked) if transcript else checked):
                yield
        finally:
            self._depth = outside

    def require(self, holds: Value | bool, otherwise: str) -> None:
        if not isinstance(holds, Value):
            if not holds:
                raise ValueError(otherwise)
            return
        self._integers().report(holds.node)  # an overflow comes before what it leads to
        self.note(where(holds, 0, self.number_of(otherwise)).max())

    def number_of(self, message: str) -> int:
        """The number of the fault that has this message, at the user's current line."""
        message += users_line(traceback.extract_stack(limit=self._depth), self.function)
        return self.messages.setdefault(message, len(self.messages) + 1)

    def note(self, number: Value) -> None:
        """Keep each learner's `number`, which is 0 for no fault, unless it has a fault already."""
        self.my.fault = where(self.my.fault == 0, number, self.my.fault)

    def whole(self, number: Operand, what: str, dtype: torch.dtype = torch.int32) -> Value:
        """`number` as an integer of `dtype`, which it must equal."""
        complaint = f"{what} is not a {8 * dtype.itemsize}-bit integer"
        if not isinstance(number, Value):
            self.require(number % 1 == 0 and hull(int(number)).fits(dtype), complaint)
            return as_value(number, dtype)
        converted = number.to(dtype)
        if number.dtype.is_floating_point:
            exact = (converted == number) & (number < 2.0 ** (8 * dtype.itemsize - 1))
            self.require(exact, f"{complaint}; use floor")
        elif not number.range.fits(dtype):
            self.require(converted == number, complaint)
        return converted

    def index(self, number: Operand, low: int, count: int, what: str) -> Value:
        """How far `number` is above `low`. Even after a fault, it is from 0 to `count` - 1."""
        if not isinstance(number, Value) or number.dtype.is_floating_point:
            number = self.whole(number, what)
        high = low + count - 1
        inside = clip(number, low, high)
        self.require(inside == number, f"{what} is outside {low} to {high}; use clip")
        return (inside - low).to(torch.int32).below(count)

    def _integers(self) -> CheckedIntegers:
        observers = current_tape().observers
        if self not in observers:
            observers[self] = CheckedIntegers(self)
        return observers[self]

    def check(self) -> None:
        if number := int(self.my["fault"].max()):
            raise UsageError(f"In {self.name}, {list(self.messages)[number - 1]}")
