"""The `triton` engine: one GPU kernel that takes many steps of every learner."""

import functools
import hashlib
import linecache
import math
from typing import Any

import torch
import triton
import triton.language as tl

from torchtd.engines.kernel import Kernel, Launch
from torchtd.engines.triton_code import WARP, translate
from torchtd.ops import Program
from torchtd.ops.tape import Op
from torchtd.parallel import interruptibly

# Fusing a multiply with an add would round differently from the other engines.
OPTIONS = {"num_warps": 1, "enable_fp_fusion": False}


class TritonKernel(Kernel):
    @functools.cached_property
    def function(self) -> Any:
        return _jit(translate(self.program))

    @property
    def running(self) -> bool:
        return self._abandoned and self.device.type == "cuda"

    def _bind(self) -> Launch:
        program, n_envs = self.program, self.n_envs
        per_warp = _learners_per_warp(program, n_envs, self.device)
        run = self.function[(math.ceil(n_envs / per_warp),)]
        fixed = program.tensors()[len(program.ports) :]
        sizes = [table.rows * table.width for table in program.tables]
        on_gpu = self.device.type == "cuda"
        device = self.device if on_gpu else -1

        def launch(steps: int = 1, /, *ports: torch.Tensor) -> None:
            # These marks stand if the interpreter, or the wait for the GPU, is interrupted.
            self._abandoned = not on_gpu
            with torch.cuda.device(device):
                run(n_envs, per_warp, steps, *ports, *fixed, *sizes, **OPTIONS)
            if on_gpu and program.active:  # the host would next wait in a read, deaf to Ctrl-C
                self._abandoned = True
                interruptibly(functools.partial(torch.cuda.synchronize, device))
            self._abandoned = False

        return launch


def _learners_per_warp(program: Program, n_envs: int, device: torch.device) -> int:
    """As few as still lets all warps run at once, since learners in one wait for each other."""
    if program.uses(Op.EACH):
        return 1
    if device.type != "cuda":
        return WARP
    warps = 8 * torch.cuda.get_device_properties(device).multi_processor_count
    return min(WARP, max(2, triton.next_power_of_2(math.ceil(n_envs / warps))))


@functools.cache
def _jit(source: str) -> Any:
    # Triton reads a function's source back through `inspect`, which looks in linecache.
    filename = f"<torchtd {hashlib.sha256(source.encode()).hexdigest()}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    scope = {"tl": tl, "__name__": __name__}
    exec(compile(source, filename, "exec"), scope)
    kernel: Any = scope["kernel"]
    names = kernel.__code__.co_varnames[: kernel.__code__.co_argcount]
    numbers = [name for name in names if not name.startswith("home")]
    return triton.jit(kernel, do_not_specialize=numbers)
