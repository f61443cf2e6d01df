"""Lists that grow as they are needed: of steps, of traces or of records."""

import torch

from torchtd.errors import UsageError
from torchtd.ops import Memory, Value
from torchtd.ops.memory import require_memory

_FIRST_CAPACITY = 64
_COPIED_AT_ONCE = 2**20  # entries, whose indices take several times their own room


class Buffer:
    """A ring for each learner, with one table for each of its `columns`: (width, dtype).

    A kernel cannot allocate, so a learner whose ring is full waits for the host to `make_room`.
    """

    def __init__(
        self, memory: Memory, headroom: int, episodic: bool, /, **columns: tuple[int, torch.dtype]
    ) -> None:
        """A step adds up to `headroom` entries. An `episodic` list ends with its episode."""
        self.headroom, self.episodic = headroom, episodic
        rows = max(_FIRST_CAPACITY, 1 << headroom.bit_length())
        self.tables = [
            memory.table(f"buffer_{name}", rows, *kind) for name, kind in columns.items()
        ]
        self.my = memory.registers(length=torch.int32, oldest=torch.int32)
        self.room = memory.given(torch.int32, capacity=rows)

    def has_room(self) -> Value:
        return self.my.length <= self.room.capacity - self.headroom

    def make_room(self) -> int:
        """Grow if need be, and say how many more steps are sure to fit."""
        longest, rows = int(self.my["length"].max()), self.tables[0].rows
        if longest > rows:
            raise UsageError(f"A step appended more than {self.headroom} records to one list.")
        if longest > rows - self.headroom:
            self._grow()
        self.room["capacity"].fill_(self.tables[0].rows)
        return (self.tables[0].rows - longest) // self.headroom

    def _grow(self) -> None:
        """Double every ring. Only what is in use is copied, so short ones stay cheap."""
        length, oldest, rows = self.my["length"], self.my["oldest"], self.tables[0].rows
        device, n_envs = length.device, len(length)
        entries = 2 * int(length.sum()) if device.type == "cpu" else 2 * rows * n_envs
        needed = entries * sum(table.width * table.dtype.itemsize for table in self.tables)
        require_memory(needed, device, f"Remembering over {rows:,} steps or outcomes")
        for table in self.tables:
            old = table.tensor
            table.allocate(n_envs, 2 * rows, sparse=True)
            for some in torch.arange(n_envs, device=device).split(max(1, _COPIED_AT_ONCE // rows)):
                counts = length[some].long()
                learner = some.repeat_interleave(counts)
                firsts = (counts.cumsum(0) - counts).repeat_interleave(counts)
                k = torch.arange(len(learner), device=device) - firsts
                table.tensor[learner, k] = old[learner, (oldest[learner] + k) % rows]
        oldest.zero_()
