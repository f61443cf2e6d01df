"""Translate a program to LLVM IR in which each lane of a SIMD vector is one learner.

Where learners go separate ways, in loops and in branches that few take, the code is scalar.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from llvmlite import ir

from torchtd.engines import llvm_memory
from torchtd.engines.llvm_memory import I32, I64, POINTER, TYPES, splat
from torchtd.engines.llvm_signals import SignalPolling, work_of
from torchtd.engines.unroll import Unroller
from torchtd.ops.memory import Register, Row, Table
from torchtd.ops.program import Program, touched, walk
from torchtd.ops.tape import Node, Op

_COMPARISONS = {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.MAX: ">", Op.MIN: "<"}
_INSTRUCTIONS = {Op.AND: "and_", Op.OR: "or_", Op.SHIFT: "lshr", Op.DIV: "sdiv"}


def translate(program: Program, lanes: int, offset_bits: int) -> ir.Module:
    """The function `run(int64 *arguments)`, which any number of threads may call together.

    The arguments are: a counter that hands out blocks of `lanes` learners, the most steps to
    take, whether the launch is abandoned, how many blocks in a row a thread claims, a stride
    through the blocks, the address of each of the program's homes, each table's entries per
    learner, and the number of learners. Call it with the GIL held.
    """
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER]), "run")
    _Emitter(function, lanes, ir.IntType(offset_bits)).kernel(program)
    return module


class _Emitter(Unroller):
    def __init__(self, function: ir.Function, lanes: int, offset_type: ir.IntType) -> None:
        super().__init__()
        self.code = ir.IRBuilder(function.append_basic_block())
        self.signals = SignalPolling(self.code)
        self.lanes, self.offset_type = lanes, offset_type
        self.scalar = lanes == 1
        self.lane: Any = I32(0)  # the lane that scalar code works on
        self.mask: Any = None  # the lanes that vector code works on
        self.slots: dict[Register, Any] = {}
        self.tables: dict[Table, tuple[Any, Any]] = {}  # the block's address, and its stride

    def kernel(self, program: Program) -> None:
        code, counter = self.code, self.code.function.args[0]
        count = 3 + len(program.homes) + len(program.tables)
        arguments = (
            code.load(code.gep(counter, [I64(3 + i)], source_etype=I64), typ=I64)
            for i in range(count)
        )
        span, stride, *memory, n_envs = arguments
        n_blocks = code.udiv(code.add(n_envs, I64(self.lanes - 1)), I64(self.lanes))
        self.slots = {each: self._slot(self._type(each.dtype)) for each in program.registers}

        def claim() -> Any:
            return code.atomic_rmw("add", counter, span, "monotonic")

        with self._loop(claim(), lambda ticket: code.icmp_signed("<", ticket, n_blocks)) as ticket:
            first = code.urem(code.mul(code.load(ticket), stride), n_blocks)
            end = self.binary(Op.MIN, torch.int64, code.add(first, span), n_blocks)
            with self._loop(first, lambda block: code.icmp_signed("<", block, end)) as block:
                learner = code.mul(code.load(block), I64(self.lanes))
                self._step_block(program, learner, n_envs, memory)
                code.store(code.add(code.load(block), I64(1)), block)
            code.store(claim(), ticket)
        self.signals.finish()

    def _step_block(self, program: Program, first: Any, n_envs: Any, memory: list) -> None:
        """Step the `lanes` learners from `first`. `memory` is addresses, and then sizes."""
        code, addresses = self.code, dict(zip(program.homes, memory, strict=False))
        for table, size in zip(program.tables, memory[len(addresses) :], strict=True):
            start = self._element(addresses[table], code.mul(first, size), table.dtype)
            self.tables[table] = start, size
        backed = (register for register in program.registers if register in addresses)
        homes = {each: self._element(addresses[each], first, each.dtype) for each in backed}
        if not self.scalar:
            left = splat(code, code.trunc(code.sub(n_envs, first), I32), self.lanes)
            self.mask = code.icmp_signed("<", llvm_memory.count_up(I32, self.lanes), left)
        for register, home in homes.items():
            value = llvm_memory.load_lanes(code, home, register.dtype, self.mask)
            code.store(value, self.slots[register])
        self._repeat(program)
        for register in (each for each in homes if each in program.written):
            llvm_memory.store_lanes(code, homes[register], self.get(register), self.mask)

    def _repeat(self, program: Program) -> None:
        code, most = self.code, self.signals.most_steps()
        with self._loop(most, lambda left: code.icmp_signed(">", left, I64(0))) as left:
            self.signals.steps_left = left
            self.emit(program.nodes)
            remaining = code.sub(code.load(left), I64(1))
            if program.active:
                anyone = self._any(self._masked(self.result(program.active)[0]))
                remaining = code.select(anyone, remaining, I64(0))
            code.store(remaining, left)
            self._end_turn(program.nodes)

    def _end_turn(self, body: list[Node]) -> None:
        """Any loop that could run long must let Ctrl-C through."""
        self.signals.count(work_of(body, 1 if self.scalar else self.lanes))
        self.signals.poll_if_due()

    def block(self, node: Node, argument: Any) -> None:
        code = self.code
        if not self.scalar:
            self._vector_block(node, argument)
        elif node.op is Op.WHEN:
            with code.if_then(argument):
                self.emit(node.body)
        elif node.op is Op.WHILE:
            with self._loop(argument, lambda again: again) as again:
                self.emit(node.body)
                code.store(self.result(node.body[-1].args[0])[0], again)
                self._end_turn(node.body)
        else:
            self.signals.count(code.mul(code.sext(argument, I64), work_of(node.body, 1)))
            with self._loop(I32(0), lambda turn: code.icmp_signed("<", turn, argument)) as turn:
                self.results[node.body[0]] = [code.load(turn)]
                self.emit(node.body)
                code.store(code.add(code.load(turn), I32(1)), turn)

    def _vector_block(self, node: Node, argument: Any) -> None:
        code = self.code
        if node.op is Op.EACH:
            argument = code.icmp_signed(">", argument, self.constant(0, torch.int32))
        lanes = self._masked(argument)
        if node.op is Op.WHEN and not node.detail:
            self._together(lanes, node)
        elif node.op is Op.WHILE and node.detail:
            with self._loop(lanes, self._any) as going:
                lanes = code.load(going)
                self._together(lanes, node)
                code.store(code.and_(lanes, self.result(node.body[-1].args[0])[0]), going)
                self._end_turn(node.body)
        elif node.op is Op.WHEN and not any(map(_parts_lanes, walk(node.body))):
            count = code.ctpop(self._as_bits(lanes))
            crowded = code.icmp_unsigned(">", count, count.type(self.lanes // 4))
            with code.if_else(crowded, likely=False) as (many, few):
                with many:
                    self._together(lanes, node)
                with few:
                    self._lane_by_lane(lanes, node)
        else:
            self._lane_by_lane(lanes, node)

    def _together(self, lanes: Any, node: Node) -> None:
        outside, self.mask = self.mask, lanes
        self.emit(node.body)
        self.mask = outside

    def _lane_by_lane(self, lanes: Any, node: Node) -> None:
        code, bits = self.code, self._as_bits(lanes)
        with self._loop(bits, lambda left: code.icmp_unsigned("!=", left, bits.type(0))) as left:
            waiting = code.load(left)
            code.store(code.and_(waiting, code.sub(waiting, bits.type(1))), left)
            self.lane = code.zext(code.cttz(waiting, ir.IntType(1)(1)), I32)
            vectors, self.scalar = self.slots, True
            self.slots = {}
            for register in touched(node.body, Op.GET, Op.SET):
                self.slots[register] = self._slot(TYPES[register.dtype])
                self.set(register, code.extract_element(code.load(vectors[register]), self.lane))
            self.block(node, self.result(node.args[0])[0])
            this_lane = code.icmp_signed(
                "==", llvm_memory.count_up(I32, self.lanes), splat(code, self.lane, self.lanes)
            )
            for register in touched(node.body, Op.SET):
                changed = splat(code, self.get(register), self.lanes)
                merged = code.select(this_lane, changed, code.load(vectors[register]))
                code.store(merged, vectors[register])
            self.slots, self.scalar = vectors, False

    @contextmanager
    def _loop(self, initial: Any, goes_on: Callable[[Any], Any]) -> Iterator[Any]:
        """Repeat while `goes_on(variable)`. Yields the variable's slot, for the body to change."""
        code = self.code
        slot = self._slot(initial.type)
        code.store(initial, slot)
        test, body, end = (code.append_basic_block() for _ in range(3))
        code.branch(test)
        code.position_at_end(test)
        code.cbranch(goes_on(code.load(slot)), body, end)
        code.position_at_end(body)
        yield slot
        code.branch(test)
        code.position_at_end(end)

    def result(self, node: Node) -> list:
        return [
            self.code.extract_element(entry, self.lane)
            if self.scalar and isinstance(entry.type, ir.VectorType)
            else entry
            for entry in self.results[node]
        ]

    def constant(self, number: float, dtype: torch.dtype) -> Any:
        single = TYPES[dtype](number)
        return single if self.scalar else ir.Constant(self._type(dtype), [single] * self.lanes)

    def binary(self, op: Op, dtype: torch.dtype, a: Any, b: Any) -> Any:
        code, real = self.code, dtype.is_floating_point
        if op in _COMPARISONS:
            holds = (code.fcmp_ordered if real else code.icmp_signed)(_COMPARISONS[op], a, b)
            return code.select(holds, a, b) if op in (Op.MAX, Op.MIN) else holds
        return getattr(code, f"f{op}" if real else _INSTRUCTIONS.get(op, op))(a, b)

    def sqrt(self, x: Any, dtype: torch.dtype) -> Any:
        return llvm_memory.intrinsic(self.code, "llvm.sqrt.{}", x.type, x.type, x)

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return self.code.select(condition, a, b)

    def cast(self, x: Any, source: torch.dtype, target: torch.dtype) -> Any:
        code, widens = self.code, target.itemsize > source.itemsize
        if source.is_floating_point and target.is_floating_point:
            convert = code.fpext if widens else code.fptrunc
        elif source.is_floating_point:
            convert = code.fptosi
        elif source == torch.bool:
            convert = code.uitofp if target.is_floating_point else code.zext
        elif target.is_floating_point:
            convert = code.sitofp
        else:
            convert = code.sext if widens else code.trunc
        return convert(x, self._type(target))

    def view(self, x: Any, target: torch.dtype) -> Any:
        return self.code.bitcast(x, self._type(target))

    def load(self, table: Table, offset: Any, count: int) -> list:
        start, offset = self._locate(table, offset)
        return llvm_memory.gather(self.code, start, offset, table.dtype, count)

    def store(self, table: Table, offset: Any, entries: list) -> None:
        start, offset = self._locate(table, offset)
        mask, abutting = (
            None if self.scalar else self.mask,
            isinstance(table, Row) and len(entries) == table.width,
        )
        llvm_memory.scatter(self.code, start, offset, entries, mask, abutting)

    def _locate(self, table: Table, offset: Any) -> tuple[Any, Any]:
        code, (start, size) = self.code, self.tables[table]
        if self.scalar:
            before = code.mul(code.zext(self.lane, I64), size)
            start = code.gep(start, [before], source_etype=llvm_memory.stored(TYPES[table.dtype]))
            return start, offset
        if not table.shared:
            sizes = splat(code, code.trunc(size, self.offset_type), self.lanes)
            before = code.mul(sizes, llvm_memory.count_up(self.offset_type, self.lanes))
            offset = code.add(before, code.zext(offset, before.type))
        return start, code.select(self.mask, offset, offset.type(None))

    def get(self, register: Register) -> Any:
        return self.code.load(self.slots[register])

    def set(self, register: Register, value: Any) -> None:
        if not self.scalar:
            value = self.code.select(self.mask, value, self.get(register))
        self.code.store(value, self.slots[register])

    def _type(self, dtype: torch.dtype) -> ir.Type:
        return TYPES[dtype] if self.scalar else ir.VectorType(TYPES[dtype], self.lanes)

    def _slot(self, kind: ir.Type) -> Any:
        with self.code.goto_entry_block():
            slot = self.code.alloca(kind)
            self.code.store(kind(None), slot)
        return slot

    def _element(self, address: Any, index: Any, dtype: torch.dtype) -> Any:
        start = self.code.inttoptr(address, POINTER)
        return self.code.gep(start, [index], source_etype=llvm_memory.stored(TYPES[dtype]))

    def _masked(self, condition: Any) -> Any:
        return condition if self.scalar else self.code.and_(self.mask, condition)

    def _any(self, lanes: Any) -> Any:
        bits = self._as_bits(lanes)
        return self.code.icmp_unsigned("!=", bits, bits.type(0))

    def _as_bits(self, lanes: Any) -> Any:
        return self.code.bitcast(lanes, ir.IntType(self.lanes))


def _parts_lanes(node: Node) -> bool:
    """Whether it is a loop that each learner takes by itself."""
    return node.op is Op.EACH or (node.op is Op.WHILE and not node.detail)
