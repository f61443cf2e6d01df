"""The tape on which operations are recorded."""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(eq=False)
class Node:
    """One recorded operation. Its result has shape [n_envs, width]."""

    op: str
    args: tuple["Node", ...] = ()
    dtype: torch.dtype = torch.bool
    width: int = 1
    detail: Any = None  # a constant's numbers, a column, or the table or register touched
    body: list["Node"] = field(default_factory=list)  # what a `when`, `while` or `each` governs


class Tape:
    """Operations in order, with each repeated computation recorded once."""

    def __init__(self, real: torch.dtype) -> None:
        self.real = real  # the dtype of fractions that have no other to go by
        self.nodes: list[Node] = []
        self._known: ChainMap[tuple, Node] = ChainMap()
        self._clock = 0
        self._loop_began = 0
        self._last_written: dict[object, int] = {}

    def compute(self, node: Node) -> Node:
        """Record a node that has no effect, or return its equal from earlier on the tape."""
        found = self._known.setdefault(self._key(node), node)
        if found is node:
            self.nodes.append(node)
        return found

    def recall(self, node: Node) -> Node | None:
        return self._known.get(self._key(node))

    def write(self, node: Node) -> None:
        """Record a node that changes the table or register in its `detail`."""
        self._clock += 1
        self._last_written[node.detail] = self._clock
        self.nodes.append(node)

    @contextmanager
    def inside(self, block: Node) -> Iterator[None]:
        outside = self.nodes, self._known, self._loop_began
        self.nodes.append(block)
        self.nodes, self._known = block.body, self._known.new_child()
        if block.op == "while":
            # A later turn of the loop may see writes that are not on the tape yet.
            self._clock += 1
            self._loop_began = self._clock
        yield
        self.nodes, self._known, self._loop_began = outside

    def _key(self, node: Node) -> tuple:
        reads_memory = node.op in ("load", "get")
        version = reads_memory and max(self._last_written.get(node.detail, 0), self._loop_began)
        # repr tells 0.0 from -0.0.
        detail = repr(node.detail) if node.op == "constant" else node.detail
        return node.op, node.args, node.dtype, node.width, detail, version


current_tape: ContextVar[Tape] = ContextVar("tape")
