"""Engines run a recorded program for every learner. They know no algorithm and hold no formula."""

import importlib.util
import os
import re
from collections.abc import Callable
from typing import Protocol

import torch

from torchtd.errors import UsageError, notice, unknown
from torchtd.ops import Memory, Value, record

ENGINES = ("auto", "torch", "numba", "triton")
# The compiling engines write out each action's arithmetic, which past this takes too long.
MOST_COMPILED_ACTIONS = 512


class Kernel(Protocol):
    def __call__(self, steps: int = 1) -> None:
        """Take `steps` steps of each learner, or fewer once none is active."""


def build_kernel(step: Callable[[], Value | None], memory: Memory, engine: str) -> Kernel:
    """Record one learner's `step`, and prepare it to run on `engine` for all of `memory`'s."""
    program = record(step, memory.real)
    # Each engine is imported on demand: Triton may be absent, and LLVM takes time to load.
    if engine == "numba":
        from torchtd.engines.numba_engine import NumbaKernel

        return NumbaKernel(program, memory.n_envs)
    if engine == "triton":
        from torchtd.engines.triton_engine import TritonKernel

        return TritonKernel(program, memory.n_envs, memory.device)
    from torchtd.engines.torch_engine import TorchKernel

    return TorchKernel(program, memory.n_envs, memory.device)


def choose(device: str | torch.device, engine: str, n_actions: int) -> tuple[torch.device, str]:
    """The device and engine to use for the ones asked for."""
    if engine not in ENGINES:
        raise unknown("engine", engine, ENGINES)
    place = _device("cpu" if (device, engine) == ("auto", "numba") else str(device))
    has_triton = importlib.util.find_spec("triton") is not None
    if engine == "auto":
        if n_actions > MOST_COMPILED_ACTIONS:
            return place, "torch"
        return place, "numba" if place.type == "cpu" else "triton" if has_triton else "torch"
    if engine != "torch" and n_actions > MOST_COMPILED_ACTIONS:
        raise UsageError(
            f"The {engine} engine takes up to {MOST_COMPILED_ACTIONS} actions, and this env has "
            f"{n_actions}. Use engine 'torch'."
        )
    if engine == "numba" and place.type != "cpu":
        raise UsageError("The numba engine runs on the CPU. Use device 'cpu', or engine 'auto'.")
    if engine == "triton" and not has_triton:
        raise UsageError("The triton engine needs Triton, which comes with torch's CUDA build.")
    if engine == "triton" and place.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise UsageError(
            "The triton engine needs a CUDA device, or TRITON_INTERPRET=1 to debug it on the CPU. "
            "Use engine 'auto'."
        )
    return place, engine


def _device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise unknown("device", name, ("auto", "cpu", "cuda", "cuda:0"))
    if name == "cpu" or not torch.cuda.is_available():
        if name.startswith("cuda"):
            notice("CUDA is not available here, so this runs on the CPU.")
        return torch.device("cpu")
    index = int(name[5:]) if ":" in name else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise UsageError(f"There is no {name}: CUDA sees {torch.cuda.device_count()} device(s).")
    return torch.device("cuda", index)
