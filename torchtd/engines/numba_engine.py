"""The `numba` engine: machine code from Numba's LLVM, on all the CPU's cores."""

import contextlib
import ctypes
import functools
import hashlib
import math
import threading
from collections.abc import Callable
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs
import torch

from torchtd.engines.llvm_code import translate
from torchtd.files import write_atomically
from torchtd.ops import Program
from torchtd.parallel import on_threads

MOST_NARROW_OFFSET = 2**32 - 1
_STEPS_WORTH_A_THREAD = 20_000
_compiled: dict[str, tuple[llvm.ExecutionEngine, Callable[..., None]]] = {}
_compiling = threading.Lock()  # LLVM's global context serves one thread at a time


class NumbaKernel:
    def __init__(self, program: Program, n_envs: int) -> None:
        self.program, self.n_envs = program, n_envs
        self.layout: list[int] | None = None
        self.lanes = lanes_for(n_envs)
        self.n_blocks = math.ceil(n_envs / self.lanes)
        # Threads take blocks that are far apart, so that no two write to one cache line.
        self.stride = int(0.618 * self.n_blocks) + 1
        while math.gcd(self.stride, self.n_blocks) > 1:
            self.stride += 1

    def __call__(self, steps: int = 1) -> None:
        if (layout := self.program.layout()) != self.layout:
            self._bind()
            self.layout = layout
        self.arguments[0], self.arguments[2] = 0, steps
        threads = min(self.n_blocks, self.n_envs * steps // _STEPS_WORTH_A_THREAD)
        if threads > 1:
            on_threads(lambda *_: self.run(self.arguments), threads)
        else:
            self.run(self.arguments)

    def _bind(self) -> None:
        """Find the machine code, and lay out its arguments as `translate` describes."""
        program, arguments, largest = self.program, [0, self.n_envs, 0, self.stride], 0
        for table in program.tables:
            size = 0 if table.shared else table.rows * table.width
            arguments += table.flat.data_ptr(), size
            largest = max(largest, size)
        arguments += [
            each.tensor.data_ptr() for each in program.registers if each.tensor is not None
        ]
        self.arguments = (ctypes.c_int64 * len(arguments))(*arguments)
        offset_bits = 32 if largest * self.lanes <= MOST_NARROW_OFFSET else 64
        key = f"{program.fingerprint()}-{self.lanes}-{offset_bits}"
        with _compiling:
            if key not in _compiled:
                _compiled[key] = _load(key, program, self.lanes, offset_bits)
        self.run = _compiled[key][1]


def lanes_for(n_envs: int) -> int:
    """How many learners step together."""
    if n_envs < 6:
        return 1
    # A step is a chain of waits, which a second vector's work fills, if every thread gets two.
    vector = _widest_vector()
    return 2 * vector if n_envs >= 2 * vector * torch.get_num_threads() else vector


def _load(
    key: str, program: Program, lanes: int, offset_bits: int
) -> tuple[llvm.ExecutionEngine, Callable[..., None]]:
    """The compiled function, from the disk if it is there, and the object that keeps it alive."""
    name = hashlib.sha256(key.encode() + _toolchain()).hexdigest()
    path = platformdirs.user_cache_path("torchtd") / f"{name}.o"
    machine_code = b""
    with contextlib.suppress(OSError):
        saved = path.read_bytes()
        if saved[:32] == hashlib.sha256(saved[32:]).digest():
            machine_code = saved[32:]
    if not machine_code:
        machine_code = compile_program(program, lanes, offset_bits, _this_machine())
        with contextlib.suppress(OSError):  # without a cache, the next process compiles again
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, hashlib.sha256(machine_code).digest() + machine_code)
    owner = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _this_machine())
    owner.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    owner.finalize_object()
    return owner, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(owner.get_function_address("run"))


def compile_program(
    program: Program, lanes: int, offset_bits: int, machine: llvm.TargetMachine
) -> bytes:
    source = translate(program, lanes, offset_bits)
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    module = llvm.parse_assembly(str(source))
    module.verify()
    options = llvm.PipelineTuningOptions(speed_level=2)
    options.loop_vectorization = options.loop_unrolling = False
    options.slp_vectorization = True  # joins the entries of a row in scalar code
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _this_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=2, jit=True
    )


@functools.cache
def _widest_vector() -> int:
    return 16 if llvm.get_host_cpu_features().get("avx512f") else 8


@functools.cache
def _toolchain() -> bytes:
    """All that the machine code depends on, besides the program."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    host = llvmlite.__version__, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return repr(host).encode() + b"".join(source.read_bytes() for source in sources)
