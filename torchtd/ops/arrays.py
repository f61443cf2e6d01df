"""A user's own arrays, which each learner can index by its own state."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchtd.ops import Memory, Table, Value, constant, where
from torchtd.ops.faults import Faults
from torchtd.ops.ranges import Range, hull
from torchtd.ops.tape import operation


class Readable(np.ndarray):
    """Behaves as the array that it views, until an index is a `Value`."""

    read: Callable[[np.ndarray, tuple], Value]

    def __array_finalize__(self, parent: Any) -> None:
        vars(self).update(getattr(parent, "__dict__", {}))

    def __array_wrap__(self, array: Any, *args: Any) -> Any:
        return super().__array_wrap__(array, *args) if array.ndim else array.item()

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, Value) for part in parts):
            return self.read(np.asarray(self), parts)
        return super().__getitem__(index)


class Arrays:
    """Puts arrays on the device as they are read, each once."""

    def __init__(self, memory: Memory, faults: Faults) -> None:
        self.memory, self.faults = memory, faults
        self.tables: dict[tuple, tuple[np.ndarray, Table, Range]] = {}

    def readable(self, name: str, array: np.ndarray) -> Readable:
        view = array.view(Readable)
        view.flags.writeable = False
        view.read = lambda array, index: self._read(name, array, index)
        return view

    @operation
    def _read(self, name: str, array: np.ndarray, index: tuple) -> Value:
        """One entry, or a row if the last axis has no index."""
        left = array.shape[len(index) :]
        fits = len(index) <= array.ndim and len(left) <= 1
        if not fits or any(isinstance(i, slice) or getattr(i, "width", 1) > 1 for i in index):
            raise IndexError(
                f"{name} has shape {list(array.shape)}. Give one number for each axis; the last "
                "may be left out, for a row"
            )
        place: Any = 0
        for axis, (part, size) in enumerate(zip(index, array.shape, strict=False)):
            if isinstance(part, Value):
                part = self.faults.index(part, 0, size, f"the index of {name}'s axis {axis}")
            else:
                part = range(size)[part]
            place = place * size + part
        table, entries = self._table(name, array, sum(left) or 1)
        return table[place].within(*entries)

    def _table(self, name: str, array: np.ndarray, width: int) -> tuple[Table, Range]:
        """Its copy on the device, and the range of its entries if they are whole."""
        key = array.ctypes.data, array.shape, array.strides, array.dtype, width
        if key not in self.tables:
            dtype, entries = torch.bool if array.dtype == bool else self.memory.real, Range(0, 1)
            if array.dtype.kind in "iu":
                entries = hull(int(array.min()), int(array.max()))
                if not entries.fits(torch.int64):
                    raise OverflowError(f"{name} has a number past 64 bits; make it a float array")
                dtype = torch.int32 if entries.fits(torch.int32) else torch.int64
            # The array is kept so that no other can take its address.
            self.tables[key] = array, self.memory.shared(array.reshape(-1, width), dtype), entries
        return self.tables[key][1:]


class Ladder:
    """Rising numbers that all learners share, to search among. No point may pass the last."""

    def __init__(self, memory: Memory, rungs: np.ndarray, dtype: torch.dtype) -> None:
        spare = (1 << (len(rungs) - 1).bit_length()) - len(rungs)
        self.rungs = memory.shared(np.pad(rungs, (0, spare), "edge"), dtype)

    def passed(self, point: Value) -> Value:
        """How many are below `point`, by a search of fixed depth that learners make together."""
        found, size = constant(0, torch.int32), self.rungs.rows
        for stride in (size >> k for k in range(1, size.bit_length())):
            found += where(point > self.rungs[found + (stride - 1)], stride, 0)
        return found
