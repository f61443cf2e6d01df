"""Telling simulators apart by what they compute, so that a run resumes only in its own."""

import hashlib
import time
from collections.abc import Iterable
from inspect import isfunction

import numpy as np
import torch

from torchtd.engines.waiting import noticing_if_slow
from torchtd.envs.gym.variation import Reach
from torchtd.envs.simulated.dynamics import SimulatedDynamics, parameters_of
from torchtd.envs.simulator import Simulator
from torchtd.errors import UsageError
from torchtd.ops import Memory, record
from torchtd.ops.rng import Streams
from torchtd.ops.transcript import Transcript
from torchtd.user_code import is_built_in

# Ends the saved signature of a user's simulator. Without it, the signature is an older kind, a
# hash of torchtd's own recording, which cannot be worked out again.
TRANSCRIBED = "-transcript"


def signature_of(simulator: Simulator) -> str:
    """A hash of its code, arrays and parameters. Finding it brings out any mistake in the code."""
    # A built-in one is known by its name, which also holds from one release to the next.
    code = f"{type(simulator).__module__}:{type(simulator).__name__}"
    if not is_built_in(simulator):
        with noticing_if_slow(f"Compiling {type(simulator).__name__}, which is large."):
            code = _recorded(simulator)  # the first time, it may rightly fill a cache
            before, again = _reach(simulator), _recorded(simulator)
        if code != again or (_reach(simulator) != before and _is_quiet(simulator)):
            raise UsageError(
                f"{type(simulator).__name__} does something else each time that it is called. Its "
                "methods run only once, to be compiled, so draw only with self.random and keep "
                "all that changes in `state`."
            )
    return _hash(code, parameters_of(simulator).values())


def are_alike(one: Simulator, other: Simulator) -> bool:
    """Whether two simulators have the same class and data, which spares recording both."""
    return (data := _reach(one)) is not None and data == _reach(other)


def _reach(simulator: Simulator) -> bytes | None:
    """The generators and data within its methods' reach, if they can be read."""
    kinds = type(simulator).__mro__
    members = [each for kind in kinds[: kinds.index(Simulator)] for each in vars(kind).values()]
    plain = [each for each in members if isfunction(each) or not hasattr(each, "__get__")]
    try:
        return Reach([simulator, plain]).contents
    except Exception:
        return None


def _is_quiet(simulator: Simulator) -> bool:
    """Whether those stay as they are when left alone, as they do unless another thread is busy."""
    before = _reach(simulator)
    time.sleep(0.1)
    return _reach(simulator) == before


def _recorded(simulator: Simulator) -> str:
    """A hash of its types and of the operations that its methods call."""
    memory = Memory(1, torch.device("cpu"), torch.float64)
    dynamics, streams = SimulatedDynamics(simulator, memory), Streams(memory, np.zeros(1, "u8"))
    my = memory.registers(step=torch.int64, action=torch.int32)
    dynamics.transcript = transcript = Transcript()

    def everything() -> None:
        types = {name: (each.dtype, each.width) for name, each in dynamics.state.items()}
        transcript.note(simulator.float_dtype, sorted(types.items()))
        dynamics.start(streams.at(my.step))
        dynamics.step(my.action, streams.at(my.step))
        dynamics.observe()

    record(everything, memory.real)
    return transcript.hash.hexdigest()


def _hash(text: str, arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]
