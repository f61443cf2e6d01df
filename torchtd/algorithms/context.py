"""What the parts of one learner share: its memory, its clock and its settings."""

import copy
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from torchtd.algorithms.buffer import Buffer
from torchtd.algorithms.clock import Clock
from torchtd.algorithms.schedules import Rate
from torchtd.algorithms.tables import Estimates, Usage
from torchtd.ops import Memory, Registers, Table, Value, constant, variables
from torchtd.ops.arrays import Arrays
from torchtd.ops.distributions import Random
from torchtd.ops.faults import Faults
from torchtd.ops.tape import intercepted_by
from torchtd.settings.tuning import Tuning
from torchtd.user_code import is_built_in


class StateTable(NamedTuple):
    """A table whose size follows the number of states."""

    table: Table
    rows_per_state: int


class AddedTable(NamedTuple):
    """A table that older checkpoints lack. It has the rows of `like`, which they have."""

    like: Table
    fill: float
    width: int


class Context:
    def __init__(
        self, memory: Memory, clock: Clock, tuning: Tuning, shape: tuple[int, int], reads: Set[str]
    ) -> None:
        """`shape` is the env's (S, A), and `reads` the costly things that the rule asks for."""
        self.memory, self.clock, self.tuning, self.reads = memory, clock, tuning, reads
        self.n_states, self.n_actions = shape
        self.size = memory.given(torch.int32, states=self.n_states)  # which grows with the tables
        self.usage = Usage()
        self.faults = Faults("the algorithm", memory)
        self.arrays = Arrays(memory, self.faults)
        self.legal: Table | None = None
        self.state_tables: list[StateTable] = []
        self.buffers: list[Buffer] = []
        self.added: dict[str, AddedTable] = {}  # by name
        self.rates: dict[str, Rate] = {}
        self.exports: dict[str, Any] = {}  # tables and registers' tensors that a run returns
        self.metrics: list[str] = []
        self.now = _Moment()

    def scope(self, name: str) -> "Context":
        scoped = copy.copy(self)
        scoped.memory = self.memory.scope(name)
        return scoped

    def table(
        self, name: str, width: int, dtype: torch.dtype, fill: float = 0, rows_per_state: int = 1
    ) -> Table:
        """For each learner, with rows for every state."""
        table = self.memory.table(name, self.n_states * rows_per_state, width, dtype)
        if fill:
            table.tensor.fill_(fill)
        self.state_tables.append(StateTable(table, rows_per_state))
        return table

    def estimates(self, table: Table, **rest: Any) -> Estimates:
        """`table` as rules see it."""
        legal = self.legal if table.width == self.n_actions else None
        return Estimates(table, legal, usage=self.usage, n_states=self.n_states, **rest)

    def rate(self, setting: str, name: str = "", width: int = 1, rows_per_state: int = 1) -> Rate:
        """A setting's schedule as it runs. Its visits, if it counts any, are kept under `name`."""
        schedule, visits = self.tuning[setting], None
        if schedule.kind == "visits":
            visits = self.table(f"{name or setting}_visits", width, torch.int32, 0, rows_per_state)
        return Rate(schedule, self.memory, self.clock, visits)

    def begin(self, state: Value, phase: int) -> None:
        """Start to record a `phase` of a step in `state`. Each has its own random numbers."""
        self.now.state = state
        if "draws" in self.reads:
            bits = partial(_bits, self.clock, self.usage, phase << 28)
            self.now.random = Random(bits, self.memory, self.faults)
        self.now.metrics = variables(**dict.fromkeys(self.metrics, constant(0, self.memory.real)))

    def recording(self, *code: Callable) -> AbstractContextManager:
        """If any of `code` is a user's, whole numbers never wrap. torchtd's may, as hashes must."""
        if all(map(is_built_in, code)):
            return intercepted_by(None)
        return self.faults.checking_integers()

    @contextmanager
    def reading(self, method: str) -> Iterator[None]:
        before, self.usage.read_only_in = self.usage.read_only_in, method
        yield
        self.usage.read_only_in = before

    def beside(self, name: str, like: Table, width: int = 1, fill: float = 0) -> Table:
        """A table that grows with `like`, and is all `fill` after an older checkpoint."""
        if buffer := next((each for each in self.buffers if like in each.tables), None):
            table = self.memory.table(f"buffer_{name}", like.rows, width, self.memory.real)
            buffer.tables.append(table)
        else:
            table = self.table(name, width, self.memory.real)
        self.added[table.name] = AddedTable(like, fill, width)
        return table

    def completed(self, saved: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """A checkpoint, with the tables that have been added since it was written."""
        missing = {
            name: torch.full_like(saved[like.name], fill, dtype=self.memory.real)[..., :width]
            for name, (like, fill, width) in self.added.items()
            if name not in saved
        }
        return {**missing, **saved}

    def check(self) -> None:
        """Raise a mistake that showed only as the rule ran, such as an index outside an array."""
        if self.faults.messages:
            self.faults.check()


def _bits(clock: Clock, usage: Usage, first: int, number: Value) -> Value:
    usage.reads.add("draws")
    return clock.draws.for_learner(first + number).bits()


class _Moment:
    """What is being recorded just now."""

    state: Value
    random: Any = None
    metrics: Registers
