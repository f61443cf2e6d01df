"""What the two compiling engines share: a row becomes one machine value per entry."""

import abc
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from torchtd.engines.rolling import LONGEST_UNROLLED
from torchtd.ops.memory import Register, Table
from torchtd.ops.program import Program, walk
from torchtd.ops.tape import Node, Op

_MOST_VECTOR_REGISTERS, _MOST_VECTOR_ROW_ACCESSES = 96, 48


def is_bulky(program: Program) -> bool:
    """Whether it has so much state that scalar code is better than one learner to a SIMD lane.

    Vector code would spill its registers and reach into long rows once for each lane, so it would
    run little faster and take many times as long to compile.
    """
    registers = [each for each in program.written if isinstance(each, Register)]
    tables = [node.detail for node in walk(program.nodes) if node.op in (Op.LOAD, Op.STORE)]
    return (
        sum(register.tensor is not None for register in registers) > _MOST_VECTOR_REGISTERS
        or sum(table.rows == 1 and table.width > LONGEST_UNROLLED for table in tables)
        > _MOST_VECTOR_ROW_ACCESSES
    )


class Unroller(abc.ABC):
    """Walks a program and reduces it to operations on single numbers, which a subclass emits."""

    def __init__(self) -> None:
        self.results: dict[Node, list] = {}

    def emit(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.op is not Op.TURN:  # which its `each` defines
                self.results[node] = self._entries(node, [self.result(arg) for arg in node.args])

    def result(self, node: Node) -> list:
        return self.results[node]

    def _entries(self, node: Node, args: list[list]) -> list:
        first = args[0] if args else []
        add = partial(self.binary, Op.ADD, node.dtype)
        match node.op:
            case Op.CONSTANT:
                return [self.constant(number, node.dtype) for number in node.detail]
            case Op.STACK:
                return [entries[0] for entries in args]
            case Op.COLUMN:
                return [first[node.detail]]
            case Op.PICK:
                chosen = first[0]
                for column, entry in enumerate(first[1:], start=1):
                    index = self.constant(column, torch.int32)
                    chosen = self.where(
                        self.binary(Op.EQ, torch.int32, args[1][0], index), entry, chosen
                    )
                return [chosen]
            case Op.ROW_MAX:
                while len(first) > 1:  # a tree, whose branches need not wait for each other
                    first = [*first[2:], self.binary(Op.MAX, node.dtype, first[0], first[1])]
                return first
            case Op.ROW_SUM:
                return list(itertools.accumulate(first, add))[-1:]
            case Op.CUMSUM:
                return list(itertools.accumulate(first, add))
            case Op.LOAD:
                return self.load(node.detail, self._offset(node.detail, args), node.width)
            case Op.GET:
                return [self.get(node.detail)]
            case Op.STORE:
                self.store(node.detail, self._offset(node.detail, args[1:]), _widen(first, node))
            case Op.SET:
                self.set(node.detail, first[0])
            case Op.WHEN | Op.WHILE | Op.EACH:
                self.block(node, first[0])
            case Op.AGAIN:
                pass
            case _:
                columns = zip(*(_widen(arg, node) for arg in args), strict=True)
                return [self._elementwise(node, *column) for column in columns]
        return []

    def _elementwise(self, node: Node, *args: Any) -> Any:
        source = node.args[0].dtype
        match node.op:
            case Op.WHERE:
                return self.where(*args)
            case Op.SQRT:
                return self.sqrt(args[0], source)
            case Op.CAST:
                return self.cast(args[0], source, node.dtype)
            case Op.VIEW:
                return self.view(args[0], node.dtype)
            case Op.SHIFT:
                return self.binary(Op.SHIFT, source, args[0], self.constant(node.detail, source))
        return self.binary(node.op, source, *args)

    def _offset(self, table: Table, index: list[list]) -> Any:
        """Where a row, or an entry, is within one learner's table."""
        width = self.constant(table.width, torch.int32)
        start = self.binary(Op.MUL, torch.int32, index[0][0], width)
        return self.binary(Op.ADD, torch.int32, start, index[1][0]) if index[1:] else start

    @abc.abstractmethod
    def constant(self, number: float, dtype: torch.dtype) -> Any: ...

    @abc.abstractmethod
    def binary(self, op: Op, dtype: torch.dtype, a: Any, b: Any) -> Any: ...

    @abc.abstractmethod
    def sqrt(self, x: Any, dtype: torch.dtype) -> Any: ...

    @abc.abstractmethod
    def where(self, condition: Any, a: Any, b: Any) -> Any: ...

    @abc.abstractmethod
    def cast(self, x: Any, source: torch.dtype, target: torch.dtype) -> Any: ...

    @abc.abstractmethod
    def view(self, x: Any, target: torch.dtype) -> Any: ...

    @abc.abstractmethod
    def load(self, table: Table, offset: Any, count: int) -> list: ...

    @abc.abstractmethod
    def store(self, table: Table, offset: Any, entries: list) -> None: ...

    @abc.abstractmethod
    def get(self, register: Register) -> Any: ...

    @abc.abstractmethod
    def set(self, register: Register, value: Any) -> None: ...

    @abc.abstractmethod
    def block(self, node: Node, argument: Any) -> None:
        """Emit a `when`, `while` or `each`. A `while` ends with the `again` that repeats it."""


def _widen(entries: list, node: Node) -> list:
    return entries * (node.width // len(entries))
