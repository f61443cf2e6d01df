"""Giving a program to an engine. Each loads on demand: Triton may be absent, and LLVM is slow."""

from collections.abc import Callable, Sequence

import torch

from torchtd.engines.kernel import Kernel
from torchtd.engines.rolling import rolled
from torchtd.engines.unroll import is_bulky
from torchtd.ops import Memory, Program, Value, record
from torchtd.ops.memory import Home


def build_kernel(
    step: Callable[[], Value | None], memory: Memory, engine: str, ports: Sequence[Home] = ()
) -> Kernel:
    """Record one learner's `step`, and prepare it to run on `engine` for all of `memory`'s."""
    program, place = record(step, memory.real, ports), (memory.n_envs, memory.device)
    if engine == "numba":
        from torchtd.engines.numba_engine import NumbaKernel

        return NumbaKernel(rolled(program, *place), *place)
    if engine == "triton":
        from torchtd.engines.triton_engine import TritonKernel

        return TritonKernel(rolled(program, *place), *place)
    from torchtd.engines.torch_engine import TorchKernel

    return TorchKernel(program, *place)


def code_for(program: Program, n_envs: int, engine: str) -> str:
    """What `engine` makes of `program`: LLVM IR for numba, and Python for the others."""
    short = rolled(program, n_envs, torch.device("cpu"))
    if engine == "numba":
        from torchtd.engines import llvm_code, numba_engine

        lanes = 1 if is_bulky(short) else numba_engine.lanes_for(n_envs)
        return str(llvm_code.translate(short, lanes, 32))
    from torchtd.engines import torch_engine, triton_code

    if engine == "triton":
        return triton_code.translate(short)
    return torch_engine.translate(program, n_envs)
