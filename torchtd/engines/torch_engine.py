"""The `torch` engine: each operation is one batched torch call, on any device.

A value is a tensor [1, n_envs] and a row is [width, 1, n_envs], so that they broadcast. Within
an `each`, the axis of length 1 holds the turns.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from torchtd.engines.kernel import Kernel, Launch
from torchtd.engines.source import Source
from torchtd.ops import Program, Table
from torchtd.ops.program import walk
from torchtd.ops.tape import Node, Op

_METHODS = {
    Op.AND: "bitwise_and",
    Op.OR: "bitwise_or",
    Op.XOR: "bitwise_xor",
    Op.MAX: "maximum",
    Op.MIN: "minimum",
}
_STEPS_BETWEEN_CHECKS = 16  # asking a GPU whether anyone is still active stalls it


class TorchKernel(Kernel):
    def _bind(self) -> Launch:
        program = self.program
        # A CUDA graph cannot hold a loop whose length depends on the data, or a sorted scatter.
        graphed = self.device.type == "cuda" and not program.uses(Op.WHILE)
        graphed &= not torch.are_deterministic_algorithms_enabled()
        with torch.inference_mode():
            writer = _Writer(self.n_envs, self.device, graphed)
            exec(writer.source(program), writer.scope)
            step = _replayed(writer.scope["step"], self.device) if graphed else writer.scope["step"]
        ports = list(zip(program.ports, program.tensors(), strict=False))

        @torch.inference_mode()
        def launch(steps: int = 1, /, *tensors: torch.Tensor) -> None:
            for (_, own), given in zip(ports, tensors, strict=True):
                own.copy_(given.view_as(own))
            self._paused = False
            for done in range(1, steps + 1):
                self._abandoned = True  # which stands if the step raises
                active = step()
                self._abandoned = False
                if self._paused:
                    break
                if active is not None and done % _STEPS_BETWEEN_CHECKS == 0 and not active.any():
                    break
            for (port, own), given in zip(ports, tensors, strict=True):
                if port in program.written:
                    given.copy_(own.view_as(given))

        return launch


def translate(program: Program, n_envs: int) -> str:
    """The Python function that takes one step."""
    return _Writer(n_envs, torch.device("cpu"), graphed=False).source(program)


Step = Callable[[], torch.Tensor | None]


def _replayed(step: Step, device: torch.device) -> Step:
    """`step` as a CUDA graph: one launch in place of hundreds."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        active = step()

    def replay(keeps_constants_alive: Step = step) -> torch.Tensor | None:
        graph.replay()
        return active

    return replay


class _Writer:
    """Writes a program as a Python function, which spares each step the cost of interpreting it."""

    def __init__(self, n_envs: int, device: torch.device, graphed: bool) -> None:
        self.n_envs, self.device, self.graphed = n_envs, device, graphed
        self.scope: dict[str, Any] = {
            "put": _put,
            "torch": torch,
            "ordered_sums": _ordered_sums,
            "rounded_sqrt": _rounded_sqrt,
        }
        self.code = Source()
        self.names: dict[object, str] = {}
        self.mask: str | None = None

    def source(self, program: Program) -> str:
        for register in program.registers:
            home = register.tensor
            if home is None:
                home = torch.zeros(self.n_envs, dtype=register.dtype, device=self.device)
            self.names[register, "home"] = self._bind(home[None])
            # The copy keeps a register's old value apart from the tensor that gets its new one.
            copied = ".clone()" if _is_copied(register, program) else ""
            self.names[register] = self.code.assign(self.names[register, "home"] + copied)
        self._emit(program.nodes)
        for register in program.registers:
            if register in program.written and register.tensor is not None:
                self.code.line(f"{self.names[register, 'home']}.copy_({self.names[register]})")
        self.code.line(f"return {self.names.get(program.active)}")
        return self.code.function("step()")

    def _emit(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            args = [self.names[arg] for arg in node.args]
            match node.op:
                case Op.CONSTANT:
                    self.names[node] = self._constant(node.detail, node.dtype)
                case Op.SET:
                    register = self.names[node.detail]
                    self.code.line(f"{register} = {self._where_masked(args[0], register)}")
                case Op.STORE:
                    index = self._index(node, args[1:])
                    flat = self._bind(node.detail.flat)
                    self.code.line(f"put({flat}, {index}, {args[0]}.expand_as({index}))")
                case Op.WHEN | Op.WHILE | Op.EACH:
                    self._block(node, args[0])
                case Op.AGAIN:
                    self.code.line(f"{self.mask} = {self.mask} & {args[0]}")
                case Op.TURN:
                    pass
                case _:
                    self.names[node] = self.code.assign(self._expression(node, args))

    def _expression(self, node: Node, args: list[str]) -> str:
        x, real = args[0] if args else "", node.dtype.is_floating_point
        match node.op:
            case Op.GET:
                return self.names[node.detail]
            case Op.LOAD:
                return f"{self._bind(node.detail.flat)}.take({self._index(node, args)})"
            case Op.CAST:
                return f"{x}.type({node.dtype})"
            case Op.VIEW:
                return f"{x}.view({node.dtype})"
            case Op.SHIFT:
                places = self._constant([node.detail], node.dtype)
                kept = self._constant(
                    [2 ** (8 * node.dtype.itemsize - node.detail) - 1], node.dtype
                )
                return f"{x}.bitwise_right_shift({places}).bitwise_and_({kept})"
            case Op.DIV if not real:
                return f"{x}.div({args[1]}, rounding_mode='trunc')"
            case Op.MAX | Op.MIN if real:  # torch's own treat NaN and -0.0 differently
                order = ">" if node.op is Op.MAX else "<"
                return f"torch.where({x} {order} {args[1]}, {x}, {args[1]})"
            case Op.SQRT:
                return f"rounded_sqrt({x})"
            case Op.STACK:
                return f"torch.stack(torch.broadcast_tensors({', '.join(args)}))"
            case Op.COLUMN:
                return f"{x}[{node.detail}]"
            case Op.PICK:
                # Learners that are masked off may hold any number.
                column = self._where_masked(args[1], self._constant([0], torch.int64))
                return f"{x}.gather(0, {column}.long()[None])[0]"
            case Op.ROW_MAX:
                return f"{x}.amax(0)"
            case Op.ROW_SUM:
                return f"ordered_sums({x})[-1]" if real else f"{x}.sum(0, dtype={node.dtype})"
            case Op.CUMSUM if real:
                return f"torch.stack(ordered_sums({x}))"
            case Op.CUMSUM:
                return f"{x}.cumsum(0, dtype={node.dtype})"
            case Op.WHERE:
                return f"torch.where({', '.join(args)})"
        return f"{x}.{_METHODS.get(node.op, node.op)}({args[1]})"

    def _block(self, node: Node, argument: str) -> None:
        outside = self.mask
        if node.op is Op.EACH:
            # A graph cannot ask how many turns there are, so it takes all that the tables hold.
            rows = [
                inner.detail.rows
                for inner in walk(node.body)
                if inner.op is Op.LOAD and inner.args[0] is node.body[0]
            ]
            count = min(rows) if self.graphed else f"int({argument}.max())"
            device = self._bind(self.device)
            turn = self.code.assign(
                f"torch.arange({count}, dtype=torch.int32, device={device})[:, None]"
            )
            self.names[node.body[0]] = turn
            argument = f"({turn} < {argument})"
        self.mask = self.code.assign(f"{outside} & {argument}" if outside else argument)
        skips = node.op is Op.WHEN and node.detail and self.device.type == "cpu"
        keyword = "while" if node.op is Op.WHILE else "if" if skips else None
        with self.code.under(f"{keyword} {self.mask}.any()") if keyword else nullcontext():
            self._emit(node.body)
        self.mask = outside

    def _index(self, node: Node, place: list[str]) -> str:
        """Offsets into the flat table. Learners that are masked off get its spare row."""
        table: Table = node.detail
        size = 0 if table.shared else table.rows * table.width
        starts = torch.arange(self.n_envs, device=self.device)[None] * size
        index = f"torch.add({self._bind(starts)}, {place[0]}, alpha={table.width})"
        if place[1:]:
            index = f"torch.add({index}, {place[1]})"
        index = self._where_masked(index, self._constant([table.tensor.numel()], torch.int64))
        if node.width > 1:
            index = f"torch.add({index}, {self._constant(range(node.width), torch.int64)})"
        return self.code.assign(index)

    def _where_masked(self, chosen: str, other: str) -> str:
        return f"torch.where({self.mask}, {chosen}, {other})" if self.mask else chosen

    def _constant(self, numbers: Sequence[float], dtype: torch.dtype) -> str:
        """Full-sized, because torch is quickest on tensors of one shape."""
        row = torch.tensor(numbers, dtype=dtype, device=self.device)[:, None, None]
        key = repr(tuple(numbers)), dtype
        if key not in self.names:
            self.names[key] = self._bind(row.repeat(1, 1, self.n_envs).squeeze(0))
        return self.names[key]

    def _bind(self, thing: object) -> str:
        name = f"bound{len(self.scope)}"
        self.scope[name] = thing
        return name


def _is_copied(register: object, program: Program) -> bool:
    """Whether a register that changes is also assigned, as it stands, to another."""
    return register in program.written and any(
        node.op is Op.SET and node.args[0].op is Op.GET and node.args[0].detail is register
        for node in walk(program.nodes)
    )


def _put(flat: torch.Tensor, index: torch.Tensor, values: torch.Tensor) -> None:
    if torch.are_deterministic_algorithms_enabled():  # which refuses the quicker way
        flat.index_put_((index,), values)
    else:
        flat.put_(index, values)


def _rounded_sqrt(x: torch.Tensor) -> torch.Tensor:
    """On the CPU, torch's own can be off in the last bit."""
    if not x.is_cpu:
        return x.sqrt()
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(np.sqrt(x.numpy()))


def _ordered_sums(row: torch.Tensor) -> list[torch.Tensor]:
    """Running sums in the row's own dtype and order, which torch's own do not promise."""
    return list(itertools.accumulate(row))
