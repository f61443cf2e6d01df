"""Where each learner keeps one name of a simulator's state."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from torchtd.engines.rolling import LONGEST_UNROLLED
from torchtd.errors import UsageError
from torchtd.ops import Memory, Operand, Value, constant, stack
from torchtd.ops.faults import Faults
from torchtd.ops.value import as_value

_DTYPES = {
    **dict.fromkeys((bool, np.bool_), torch.bool),
    **dict.fromkeys((int, np.int64), torch.int64),
    np.int32: torch.int32,
    np.float32: torch.float32,
    np.float64: torch.float64,
}


class StateVariable:
    """A number or a row. A short row is in registers, and a long one in a table to loop over."""

    def __init__(self, name: str, declared: Any, memory: Memory, faults: Faults) -> None:
        self.name, self.faults, self.is_row = name, faults, isinstance(declared, list)
        kinds, dtypes = declared if self.is_row else [declared], {float: memory.real, **_DTYPES}
        if not kinds or any(each is not kinds[0] for each in kinds) or kinds[0] not in [*dtypes]:
            raise UsageError(
                f"{faults.name}.state gives {name} the type {declared!r}. Use float, int or bool, "
                "np.float32 or np.int32, or for a row a list such as [int] * 9."
            )
        self.dtype, self.width = dtypes[kinds[0]], len(kinds)
        self.table, self.cells = None, []
        if self.width > LONGEST_UNROLLED:
            self.table = memory.table(f"state/{name}", 1, self.width, self.dtype)
        else:
            scopes = (memory.scope(f"state/{name}/{i}") for i in range(self.width))
            self.cells = [scope.registers(value=self.dtype) for scope in scopes]

    def read(self) -> Value:
        """In a kernel: [n_envs, width]."""
        return self.table[0] if self.table else stack(cell.value for cell in self.cells)

    def write(self, given: Any) -> None:
        """In a kernel: set each entry, or all of them to one number."""
        numbers: list[Any] = [given] if isinstance(given, Value) else list(flat(given))
        count = given.width if isinstance(given, Value) else len(numbers)
        if count not in (1, self.width):
            raise ValueError(f"{self.name} holds {self.width} number(s), not {count}")
        held = [self._held(number) for number in numbers]
        if not any(isinstance(number, Value) for number in numbers):
            row = constant(numbers, self.dtype)  # which is copied in a loop, however long it is
        else:
            row = stack(held) if held[1:] else held[0]
        if self.table:
            self.table[0] = row
        for i, cell in enumerate(self.cells):
            cell.value = row[i % count]

    def _held(self, number: Operand) -> Value:
        if self.dtype in (torch.int32, torch.int64):
            return self.faults.whole(number, self.name, self.dtype)
        return as_value(number, self.dtype)

    def arrays(self) -> list[np.ndarray]:
        """On the host: views of the memory, each [n_envs, columns], which together are the row."""
        if self.table:
            return [self.table.tensor.numpy()[:, 0]]
        return [cell["value"].numpy()[:, None] for cell in self.cells]


def flat(numbers: Any) -> Iterator[Any]:
    """The single numbers in rows and sequences, however nested."""
    if isinstance(numbers, Value):
        yield from numbers
    elif np.iterable(numbers) and not isinstance(numbers, str | Mapping):
        for part in numbers:
            yield from flat(part)
    else:
        yield numbers
