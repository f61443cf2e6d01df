"""What learners remember between steps: tables and registers, both held in torch tensors."""

import copy
import mmap
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from torchtd.errors import UsageError
from torchtd.ops.limits import free_host_memory
from torchtd.ops.tape import Node, Op, current_tape, operation
from torchtd.ops.value import Operand, Value, as_value, common_dtype, single

MAX_ENTRIES = 2**31 - 1  # in one learner's table, so that 32 bits can index it
_SHORT_ROW = 8  # up to here, picking from a row at hand beats reading the entry again
Index = Value | int | tuple[Value | int, Value | int]


class Table:
    """Rows of numbers, [n_envs, rows, width], or [1, rows, width] where all learners share them.

    `table[row]` gathers a row for each learner and `table[row, column]` one entry. Assigning to
    either is a scatter.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, int, int],
        dtype: torch.dtype,
        device: torch.device,
        shared: bool,
    ) -> None:
        self.name, self.kind = name, "shared table" if shared else "table"
        self.dtype, self.width, self.device, self.shared = dtype, shape[2], device, shared
        self.allocate(shape[0], shape[1])

    def allocate(self, copies: int, rows: int, sparse: bool = False) -> None:
        """Start again from zeros. On the CPU a `sparse` table costs only the pages it touches."""
        if rows * self.width > MAX_ENTRIES:
            raise UsageError(
                f"A learner's table would have {rows * self.width:,} entries; "
                f"the limit is {MAX_ENTRIES:,}."
            )
        self.rows = rows
        # One spare row at the end takes the writes of learners that are masked off.
        self.flat = zeros((copies * rows + 1) * self.width, self.dtype, self.device, sparse)
        self.tensor = self.flat[: -self.width].view(copies, rows, self.width)

    def grow(self, rows: int, fill: float | torch.Tensor = 0) -> None:
        """Have `rows` rows, and keep the contents. `fill` is broadcast over the new ones."""
        old = self.tensor
        require_memory(old.nbytes // self.rows * rows, self.device, f"A table of {rows:,} rows")
        self.allocate(len(old), rows)
        self.tensor[:, : old.shape[1]] = old
        if isinstance(fill, torch.Tensor) or fill:
            self.tensor[:, old.shape[1] :] = fill

    @operation
    def __getitem__(self, index: Index) -> Value:
        tape = current_tape()
        row, *column = self._index(index)
        whole_row = Node(Op.LOAD, (row.node,), self.dtype, self.width, self)
        if not column or (self.width <= _SHORT_ROW and tape.recall(whole_row)):
            found = Value(tape.compute(whole_row))
            return found[column[0].below(self.width)] if column else found
        return Value(tape.compute(Node(Op.LOAD, (row.node, column[0].node), self.dtype, 1, self)))

    @operation
    def __setitem__(self, index: Index, value: Operand) -> None:
        place = self._index(index)
        width, value = self.width if len(place) == 1 else 1, as_value(value, self.dtype)
        if value.width not in (1, width):
            raise TypeError(f"a row of {value.width} does not fit in a place for {width}")
        args = tuple(arg.node for arg in (value, *place))
        current_tape().write(Node(Op.STORE, args, self.dtype, width, self))

    def _index(self, index: Index) -> list[Value]:
        parts = index if isinstance(index, tuple) else (index,)
        return [single(part, torch.int32) for part in parts[: 1 if self.width == 1 else 2]]


class Row(Table):
    """A table with one row for good, so that neighbouring learners' rows are written together."""

    def __init__(self, name: str, memory: "Memory", width: int, dtype: torch.dtype) -> None:
        super().__init__(name, (memory.n_envs, 1, width), dtype, memory.device, shared=False)
        self.kind = "row"


@dataclass(eq=False)
class Register:
    """One number for each learner. Without a tensor, [n_envs], it lasts only for one step."""

    name: str
    dtype: torch.dtype
    tensor: torch.Tensor | None = None
    width = 1

    @property
    def kind(self) -> str:
        return "variable" if self.tensor is None else "register"


Home = Table | Register


class Registers:
    """Named registers. Reading an attribute gives its value now, and assigning changes it."""

    _registers: dict[str, Register]

    def __init__(self, registers: dict[str, Register]) -> None:
        object.__setattr__(self, "_registers", registers)

    @operation
    def __getattr__(self, name: str) -> Value:
        if name not in vars(self).get("_registers", ()):  # a copy asks before it has any
            raise AttributeError(name)
        register = self._registers[name]
        return Value(current_tape().compute(Node(Op.GET, (), register.dtype, 1, register)))

    @operation
    def __setattr__(self, name: str, value: Operand) -> None:
        register = self._registers[name]
        is_whole = register.tensor is None and not register.dtype.is_floating_point
        if is_whole and common_dtype(value).is_floating_point:
            raise TypeError(cannot_hold(register))
        args = (single(value, register.dtype).node,)
        current_tape().write(Node(Op.SET, args, register.dtype, 1, register))

    def __getitem__(self, name: str) -> torch.Tensor:
        """The tensor behind a register, [n_envs], for use between steps."""
        tensor = self._registers[name].tensor
        assert tensor is not None
        return tensor

    def __iter__(self) -> Iterator[Register]:
        return iter(self._registers.values())


@operation
def variables(**initial: Operand) -> Registers:
    """Registers for the length of one step, which is how a loop carries a result out.

    Each keeps the type that it starts with: `x=0.0` holds floats, and `n=0` whole numbers.
    """
    local = Registers({name: Register(name, common_dtype(x)) for name, x in initial.items()})
    for name, value in initial.items():
        setattr(local, name, value)
    return local


def cannot_hold(variable: Register) -> str:
    held = "true or false" if variable.dtype == torch.bool else "whole numbers"
    return f"the variable {variable.name} holds only {held}; start it at 0.0 to hold any number"


class Memory:
    """Makes the tables and registers of a batch of learners, and knows them all by name."""

    def __init__(self, n_envs: int, device: torch.device, real: torch.dtype) -> None:
        self.n_envs, self.device, self.real = n_envs, device, real
        self._tables: dict[str, Table] = {}
        self._registers: dict[str, torch.Tensor] = {}
        self._prefix = ""

    def scope(self, name: str) -> "Memory":
        """The same memory for one part to use, in which what it makes is called `name/…`."""
        scoped = copy.copy(self)
        scoped._prefix = f"{self._prefix}{name}/"
        return scoped

    def _claim(self, name: str) -> str:
        name = self._prefix + name
        if name in self._tables or name in self._registers:
            raise ValueError(f"Two tables or registers are called {name}.")
        return name

    def table(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Table:
        """A table of zeros for each learner."""
        name = self._claim(name)
        self._tables[name] = Table(
            name, (self.n_envs, rows, width), dtype, self.device, shared=False
        )
        return self._tables[name]

    def shared(self, rows: ArrayLike, dtype: torch.dtype) -> Table:
        """A table that all learners read, from an array [rows] or [rows, width]."""
        source = torch.tensor(np.ascontiguousarray(rows), device="cpu")
        source = source.reshape(1, len(source), -1)
        table = Table(
            self._prefix + "data",
            (1, source.shape[1], source.shape[2]),
            dtype,
            self.device,
            shared=True,
        )
        table.tensor.copy_(source)
        return table

    def registers(self, **dtypes: torch.dtype) -> Registers:
        """Registers that start at zero."""
        made = {name: zeros(self.n_envs, dtype, self.device) for name, dtype in dtypes.items()}
        self._registers.update({self._claim(name): tensor for name, tensor in made.items()})
        return Registers(
            {
                name: Register(self._prefix + name, tensor.dtype, tensor)
                for name, tensor in made.items()
            }
        )

    def given(self, dtype: torch.dtype, **values: Any) -> Registers:
        """Registers that the host fills in, from a number or an array [n_envs] each.

        Programs read them at run time, so a new value needs no new compilation.
        """
        made = {}
        for name, value in values.items():
            tensor = torch.from_numpy(np.full(self.n_envs, value))
            made[name] = Register(self._prefix + name, dtype, tensor.to(self.device, dtype))
        return Registers(made)

    def state(self) -> dict[str, torch.Tensor]:
        """Everything that the learners can change, each [n_envs, ...]."""
        return {name: table.tensor for name, table in self._tables.items()} | self._registers

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        """Into new memory. A saved table may lack rows that were never used, or have grown."""
        for name, table in self._tables.items():
            rows = state[name].shape[1]
            if rows > table.rows:
                table.allocate(self.n_envs, rows)
            table.tensor[:, :rows] = state[name]
        for name, tensor in self._registers.items():
            tensor.copy_(state[name])


def zeros(
    size: int, dtype: torch.dtype, device: torch.device, sparse: bool = False
) -> torch.Tensor:
    if device.type != "cpu":
        return torch.zeros(size, dtype=dtype, device=device)
    # NumPy asks for huge pages and leaves them untouched, so the learners' threads clear them.
    size *= dtype.itemsize
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY) if sparse else np.zeros(size, np.uint8)
    tensor = (
        torch.frombuffer(pages, dtype=dtype) if size else torch.empty(0, dtype=dtype, device=device)
    )
    # Another thread may move the storage, as a queue does, while a kernel still writes here.
    weakref.finalize(tensor.untyped_storage(), id, pages).atexit = False
    return tensor


def free_memory(device: torch.device) -> int:
    """Bytes that can still be allocated on `device`."""
    if device.type != "cuda":
        return free_host_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def require_memory(needed: int, device: torch.device, purpose: str) -> None:
    free = free_memory(device)
    if needed > free:
        raise UsageError(
            f"{purpose} needs {needed / 1e9:,.1f} GB of memory, and {device} has "
            f"{free / 1e9:,.1f} GB free. Use fewer learners (n_envs)."
        )
