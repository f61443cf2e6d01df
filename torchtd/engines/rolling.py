"""Rewrite a program's long rows as loops over short pieces.

The compiling engines write out every entry of a row, which for hundreds of actions would take them
minutes. Here a long row is never held: each piece is worked out again where it is needed.
"""

import itertools
import math
from collections import ChainMap, defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch

from torchtd.ops import (
    Memory,
    Program,
    Table,
    Value,
    clip,
    constant,
    counting,
    maximum,
    record,
    stack,
    where,
)
from torchtd.ops.memory import Registers, variables
from torchtd.ops.program import touched, walk
from torchtd.ops.tape import Node, Op, current_tape

LONGEST_UNROLLED = 48
_PIECE = 8
_MOST_READ_PARTS = 8


def rolled(program: Program, n_envs: int, device: torch.device) -> Program:
    """The same computation, with no row longer than `LONGEST_UNROLLED`."""
    if not any(map(_is_long, walk(program.nodes))):
        return program
    roller = _Roller(program, Memory(n_envs, device, torch.float32))

    def step() -> Value | None:
        roller.copy(program.nodes)
        return roller.copies[program.active] if program.active else None

    return record(step, torch.float32, program.ports)


class _Roller:
    def __init__(self, program: Program, memory: Memory) -> None:
        self.memory, (self.parts, cuts) = memory, _long_parts(program)
        self.to_keep = cuts | _overwritten(program, self.parts, cuts)
        self.copies: dict[Node, Value] = {}  # of all but the long rows
        self.kept: dict[Node, Table] = {}  # the long rows that cannot be worked out again

    def copy(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node.body:
                self._copy_block(node)
            elif node.op is Op.STORE and _is_long(node):
                self._store(node.args[0], node.detail, self.copies[node.args[1]])
            elif _is_long(node):
                self._keep(node)
            elif node.args and _is_long(node.args[0]):
                self.copies[node] = self._reduced(node)
            elif node.op in (Op.STORE, Op.SET):
                current_tape().write(self._twin(node))
            else:
                self.copies[node] = Value(current_tape().append(self._twin(node)))

    def _twin(self, node: Node) -> Node:
        return replace(node, args=tuple(self.copies[arg].node for arg in node.args), body=[])

    def _copy_block(self, node: Node) -> None:
        if node.op is Op.EACH and any(map(_is_long, walk(node.body))):
            with counting(self.copies[node.args[0]]) as self.copies[node.body[0]]:
                self.copy(node.body[1:])
        else:
            with current_tape().inside(self._twin(node)):
                self.copy(node.body)

    def _keep(self, row: Node) -> None:
        if row.op is Op.CONSTANT and len(set(map(repr, row.detail))) > 1:
            numbers = torch.tensor([row.detail], dtype=row.dtype, device="cpu")
            self.kept[row] = self.memory.shared(numbers.numpy(), row.dtype)
        elif row.op is Op.STACK or row in self.to_keep:
            table = self.memory.table(f"row{len(self.kept)}", 1, row.width, row.dtype)
            if row.op is Op.STACK:
                for column, entry in enumerate(row.args):
                    table[0, column] = self.copies[entry]
            else:
                self._store(row, table, constant(0, torch.int32))
            self.kept[row], self.parts[row] = table, [row]

    def _store(self, row: Node, table: Table, index: Value) -> None:
        def store(piece: Value, first: Value, width: int) -> None:
            args = piece.node, index.node, first.node
            current_tape().write(Node(Op.STORE, args, table.dtype, width, table))

        self._for_pieces(row, table.width, store)

    def _reduced(self, node: Node) -> Value:
        row, op = node.args[0], node.op
        if op is Op.COLUMN and row in self._running_sums(row) and node.detail == row.width - 1:
            row, op = row.args[0], Op.ROW_SUM
        elif op in (Op.COLUMN, Op.PICK):
            index = self.copies[node.args[1]] if node.args[1:] else _whole(node.detail)
            if not self._running_sums(row):
                return self._piece(row, clip(index, 0, row.width - 1), 1, {})
        real = node.dtype.is_floating_point
        lowest = op is Op.ROW_MAX and (-math.inf if real else torch.iinfo(node.dtype).min)
        my = variables(result=constant(lowest or -0.0, node.dtype))

        def fold(piece: Value, first: Value, width: int) -> None:
            if op is Op.ROW_MAX:
                my.result = maximum(my.result, piece.max())
            elif op is Op.ROW_SUM:
                my.result = sum(_entries(piece, width), my.result)
            else:
                for column, entry in enumerate(_entries(piece, width)):
                    my.result = where(first + column == index, entry, my.result)

        self._for_pieces(row, row.width, fold)
        return my.result

    def _for_pieces(self, row: Node, width: int, use: Callable[[Value, Value, int], None]) -> None:
        """Call `use(piece, its first column, its width)` from left to right."""
        # Adding to −0 changes no number.
        totals = {
            node: variables(sum=constant(-0.0, node.dtype)) for node in self._running_sums(row)
        }
        with counting(width // _PIECE, together=True) as turn:
            use(self._piece(row, turn * _PIECE, _PIECE, totals), turn * _PIECE, _PIECE)
        if rest := width % _PIECE:
            use(self._piece(row, _whole(width - rest), rest, totals), _whole(width - rest), rest)

    def _piece(self, row: Node, first: Value, width: int, totals: dict[Node, Registers]) -> Value:
        """`width` entries of `row` from column `first`, or one number where all are the same."""
        pieces = ChainMap({}, self.copies)
        for node in self.parts.get(row, []):
            if node in self.kept or node.op is Op.LOAD:
                table = self.kept.get(node, node.detail)
                index = _whole(0) if node in self.kept else pieces[node.args[0]]
                load = Node(Op.LOAD, (index.node, first.node), node.dtype, width, table)
                pieces[node] = Value(current_tape().compute(load))
            elif node.op is Op.CONSTANT:
                pieces[node] = constant(node.detail[0], node.dtype)
            elif node.op is Op.CUMSUM:
                entries = _entries(pieces[node.args[0]], width)
                sums = list(itertools.accumulate(entries, initial=totals[node].sum))
                pieces[node], totals[node].sum = stack(sums[1:]), sums[-1]
            else:
                args = tuple(pieces[arg].node for arg in node.args)
                piece = replace(node, args=args, width=max(arg.width for arg in args))
                pieces[node] = Value(current_tape().compute(piece))
        return pieces[row]

    def _running_sums(self, row: Node) -> list[Node]:
        return [
            node
            for node in self.parts.get(row, [])
            if node.op is Op.CUMSUM and node not in self.kept
        ]


def _long_parts(program: Program) -> tuple[dict[Node, list[Node]], set[Node]]:
    """For each long row, those that it is made of, in order, and last itself.

    Also the rows to keep in a table, at which later rows' parts begin. Reading one entry works out
    all of a row's parts, so a chain of rows that are each read would otherwise take quadratic code.
    """
    read = {node.args[0] for node in walk(program.nodes) if node.op in (Op.COLUMN, Op.PICK)}
    parts: dict[Node, list[Node]] = {}
    cuts: set[Node] = set()
    for node in filter(_is_long, walk(program.nodes)):
        earlier = (p for arg in node.args for p in ([arg] if arg in cuts else parts.get(arg, [])))
        parts[node] = [*dict.fromkeys(earlier), node]
        if node.op is not Op.STORE and len(read.intersection(parts[node])) > _MOST_READ_PARTS:
            cuts.add(node)
    return parts, cuts


def _overwritten(program: Program, parts: dict[Node, list[Node]], cuts: set[Node]) -> set[Node]:
    """The long loads whose table may change before their last use."""
    loaded: dict[Table, list[Node]] = defaultdict(list)
    changed: set[Node] = set()
    found: set[Node] = set()
    for node in walk(program.nodes):
        if not _is_long(node) or node.op is Op.STORE or node in cuts:
            found.update(*(changed.intersection(parts.get(arg, [])) for arg in node.args))
        # A loop's later turns follow all of its stores.
        for table in [] if node.op is Op.WHEN else touched([node], Op.STORE):
            changed.update(loaded.pop(table, []))
        if node.op is Op.LOAD and _is_long(node):
            loaded[node.detail].append(node)
    return found


def _is_long(node: Node) -> bool:
    return node.width > LONGEST_UNROLLED


def _entries(piece: Value, width: int) -> list[Value]:
    return [piece[column % piece.width] for column in range(width)]


def _whole(number: int) -> Value:
    return constant(number, torch.int32)
