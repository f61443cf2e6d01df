"""LLVM IR that lets Python's signal handlers run in the middle of a kernel.

As a C extension would, a kernel releases the GIL, and takes it back now and then to call
`PyErr_CheckSignals`. If a handler raises, the kernel has a grace period in which to finish, and is
then abandoned. Either way, ctypes raises the handler's exception when the kernel returns.
"""

from typing import Any

from llvmlite import ir

from torchtd.engines.llvm_memory import I32, I64, POINTER
from torchtd.ops.program import walk
from torchtd.ops.tape import Node, Op

MOST_STEPS, ABANDONED = 1, 2  # the places of the arguments that change while a kernel runs
PYTHON_API = {
    "PyEval_SaveThread": ir.FunctionType(POINTER, []),
    "PyEval_RestoreThread": ir.FunctionType(ir.VoidType(), [POINTER]),
    "PyErr_Occurred": ir.FunctionType(POINTER, []),
    "PyErr_CheckSignals": ir.FunctionType(I32, []),
}
# Work is counted in operations, since reading a clock would slow the loops.
_WORK_BETWEEN_POLLS = 2**25  # about a hundredth of a second
_WORK_IN_GRACE = 2**30


class SignalPolling:
    """Emits the polls of one kernel. Make it at the start of the kernel's function."""

    def __init__(self, code: ir.IRBuilder) -> None:
        self.code, self.arguments = code, code.function.args[0]
        self.api = {name: ir.Function(code.module, kind, name) for name, kind in PYTHON_API.items()}
        self.thread = code.call(self.api["PyEval_SaveThread"], [])
        self.work_left = code.alloca(I64)
        self.steps_left: Any = None  # the slot that the loop over steps counts down
        code.store(I64(_WORK_BETWEEN_POLLS), self.work_left)
        self.exit = code.append_basic_block("exit")
        self.poll = self._poll_function()

    def most_steps(self) -> Any:
        """The launch's number of steps, or 0 once it has been paused."""
        return _read(self.code, self.arguments, MOST_STEPS)

    def count(self, work: Any) -> None:
        """Note that `work`, an int64, has been done."""
        self.code.store(self.code.sub(self.code.load(self.work_left), work), self.work_left)

    def poll_if_due(self) -> None:
        code, before = self.code, self.code.block
        with code.if_then(code.icmp_signed("<", code.load(self.work_left), I64(0))):
            before.terminator.set_weights([1, 10**6])  # so that the loop keeps its registers
            code.store(code.call(self.poll, [self.arguments, self.thread]), self.work_left)
            paused = code.icmp_signed("==", self.most_steps(), I64(0))
            code.store(code.select(paused, I64(0), code.load(self.steps_left)), self.steps_left)
            with code.if_then(code.icmp_signed("!=", self._abandoned(), I64(0))):
                code.branch(self.exit)

    def finish(self) -> None:
        """End the kernel's function."""
        self.code.branch(self.exit)
        self.code.position_at_end(self.exit)
        self.code.call(self.api["PyEval_RestoreThread"], [self.thread])
        self.code.ret_void()

    def _abandoned(self) -> Any:
        return _read(self.code, self.arguments, ABANDONED)

    def _poll_function(self) -> ir.Function:
        """`poll(arguments, thread)`, which returns how much work may be done before the next."""
        function = ir.Function(self.code.module, ir.FunctionType(I64, [POINTER, POINTER]), "poll")
        function.linkage = "internal"
        function.attributes.add("noinline")
        function.attributes.add("cold")
        code, (arguments, thread) = ir.IRBuilder(function.append_basic_block()), function.args
        code.call(self.api["PyEval_RestoreThread"], [thread])
        earlier_error = code.call(self.api["PyErr_Occurred"], [])
        with code.if_then(code.icmp_unsigned("!=", earlier_error, POINTER(None))):
            code.atomic_rmw("xchg", _place(code, arguments, ABANDONED), I64(1), "monotonic")
            code.call(self.api["PyEval_SaveThread"], [])
            code.ret(I64(0))
        raised = code.icmp_signed("!=", code.call(self.api["PyErr_CheckSignals"], []), I32(0))
        code.call(self.api["PyEval_SaveThread"], [])
        code.ret(code.select(raised, I64(_WORK_IN_GRACE), I64(_WORK_BETWEEN_POLLS)))
        return function


def work_of(nodes: list[Node], lanes: int) -> Any:
    """An int64 estimate for one pass over `nodes`. Only tables are accessed lane by lane."""
    return I64(sum(n.width + 4 * lanes * (n.op in (Op.LOAD, Op.STORE)) for n in walk(nodes)) + 1)


def _place(code: ir.IRBuilder, arguments: Any, index: int) -> Any:
    return code.gep(arguments, [I64(index)], source_etype=I64)


def _read(code: ir.IRBuilder, arguments: Any, index: int) -> Any:
    return code.load_atomic(_place(code, arguments, index), "monotonic", 8, typ=I64)
