"""The `numba` engine: machine code from Numba's LLVM, on all the CPU's cores."""

import contextlib
import ctypes
import functools
import hashlib
import math
import struct
import threading
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import platformdirs
import torch

from torchtd import ops
from torchtd.engines.kernel import Kernel, Launch
from torchtd.engines.llvm_code import translate
from torchtd.engines.llvm_compiler import compile_interruptibly, this_machine
from torchtd.engines.llvm_signals import ABANDONED, MOST_STEPS, PYTHON_API
from torchtd.engines.unroll import is_bulky
from torchtd.engines.waiting import noticing_if_slow
from torchtd.files import write_atomically
from torchtd.ops import Program
from torchtd.parallel import hold_across_forks, on_threads

MOST_NARROW_OFFSET = 2**32 - 1
_LONGEST_SPAN = 16
_STEPS_WORTH_A_THREAD = 20_000
_SOURCES = Path(__file__).parent, Path(ops.__file__).parent
_compiled: dict[str, tuple[llvm.ExecutionEngine, Callable[..., None]]] = {}
_compiling = threading.Lock()  # LLVM's global context serves one thread at a time
hold_across_forks(_compiling)


class NumbaKernel(Kernel):
    _arguments: Any = None  # until it is bound

    @property
    def abandoned(self) -> bool:
        return bool(self._arguments and self._arguments[ABANDONED])

    def pause(self) -> None:
        if self._arguments:
            self._arguments[MOST_STEPS] = 0

    def _bind(self) -> Launch:
        """Find the machine code, and lay out its arguments as `translate` describes."""
        program, n_envs = self.program, self.n_envs
        sizes = [0 if table.shared else table.rows * table.width for table in program.tables]
        with _compiling:
            lanes = 1 if is_bulky(program) else lanes_for(n_envs)
            offset_bits = 32 if max(sizes, default=0) * lanes <= MOST_NARROW_OFFSET else 64
            key = f"{program.fingerprint()}-{lanes}-{offset_bits}"
            if key not in _compiled:
                _compiled[key] = _load(key, program, lanes, offset_bits)
        run, tensors, address = _compiled[key][1], program.tensors(), torch.Tensor.data_ptr
        numbers = 0, 0, 0, 0, 0, *map(address, tensors), *sizes, n_envs
        self._arguments = arguments = (ctypes.c_int64 * len(numbers))(*numbers)
        fill = functools.partial(
            struct.Struct(f"{5 + len(program.ports)}q").pack_into, arguments, 0
        )
        n_blocks = math.ceil(n_envs / lanes)
        order = _order(n_blocks)
        shared_from = 2 * _STEPS_WORTH_A_THREAD / n_envs if n_blocks > 1 else math.inf

        def abandon() -> None:
            arguments[ABANDONED] = 1

        def launch(steps: int = 1, /, *ports: torch.Tensor, _kept_alive: list = tensors) -> None:
            if steps < shared_from:
                fill(0, steps, 0, n_blocks, 1, *map(address, ports))
                run(arguments)
            else:
                fill(0, steps, 0, *order, *map(address, ports))
                threads = min(n_blocks, n_envs * steps // _STEPS_WORTH_A_THREAD)
                on_threads(lambda *_: run(arguments), threads, abandon)

        return launch


def _order(n_blocks: int) -> tuple[int, int]:
    """How many blocks in a row a thread claims, and the stride from one block to the next."""
    # A page that the system has just cleared is still in the cache when the next block needs it.
    if (span := min(_LONGEST_SPAN, n_blocks // (32 * torch.get_num_threads()))) > 1:
        return span, 1
    # Otherwise threads take blocks that are far apart, so that no two write to one cache line.
    return 1, next(s for s in count(int(0.618 * n_blocks) + 1) if math.gcd(s, n_blocks) == 1)


def check() -> None:
    """Raise an error if this system forbids running code that was compiled on the spot."""
    with _compiling:
        llvm.check_jit_execution()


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
        with noticing_if_slow("Compiling a large program. Later runs will find it in the cache."):
            source = source_for(program, lanes, offset_bits, this_machine())
            machine_code = compile_interruptibly(source)
        with contextlib.suppress(OSError):  # without a cache, the next process compiles again
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, hashlib.sha256(machine_code).digest() + machine_code)
    for symbol in PYTHON_API:
        llvm.add_symbol(symbol, ctypes.cast(ctypes.pythonapi[symbol], ctypes.c_void_p).value)
    owner = llvm.create_mcjit_compiler(llvm.parse_assembly(""), this_machine())
    owner.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    owner.finalize_object()
    return owner, ctypes.PYFUNCTYPE(None)(owner.get_function_address("run"))


def source_for(program: Program, lanes: int, offset_bits: int, machine: llvm.TargetMachine) -> str:
    module = translate(program, lanes, offset_bits)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return str(module)


@functools.cache
def _widest_vector() -> int:
    return 16 if llvm.get_host_cpu_features().get("avx512f") else 8


@functools.cache
def _toolchain() -> bytes:
    """All that the machine code depends on, besides the program."""
    sources = [path for folder in _SOURCES for path in sorted(folder.rglob("*.py"))]
    host = (
        llvmlite.__version__,
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
    )
    return repr(host).encode() + b"".join(source.read_bytes() for source in sources)
