"""One copy of a simulator, stepped from Python by the same code that training compiles."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchtd import checks, engines
from torchtd.envs.gym.masks import mask_shape
from torchtd.envs.simulated.dynamics import SimulatedDynamics, exactly
from torchtd.envs.spaces import unflatten
from torchtd.errors import UsageError
from torchtd.ops import Memory, Table, constant
from torchtd.ops.rng import Draws, Streams

if TYPE_CHECKING:
    from torchtd.envs.simulator import Simulator


class HostKernels:
    """As a run in float64 would. The state and the parameters live in the env's attributes."""

    def __init__(self, simulator: "Simulator") -> None:
        from torchtd.envs.simulated.signature import signature_of

        signature_of(simulator)  # for the mistakes that it brings out
        memory = Memory(1, torch.device("cpu"), torch.float64)
        self.dynamics = SimulatedDynamics(simulator, memory)
        self._state = {name: each.arrays() for name, each in self.dynamics.state.items()}
        self.streams = Streams(memory, np.zeros(1, np.uint64))
        self.my = memory.registers(action=torch.int32, reward=memory.real, terminated=torch.bool)
        self.memory, self._mask_shape = memory, mask_shape(self.dynamics.actions)
        self.shown: dict[str, Table] = {}
        engine = engines.choose("cpu", "auto")[1]
        self._reset = engines.build_kernel(self._record_reset, memory, engine)
        self._step = engines.build_kernel(self._record_step, memory, engine)

    def reset(self, env: "Simulator") -> tuple[Any, dict[str, Any]]:
        if env.n_learners:
            raise UsageError(
                f"This {type(env).__name__} has parameters for each of {env.n_learners:,} "
                "learners, so it is not one env that can be stepped. Give one number for each."
            )
        return self._run(env, self._reset)

    def step(self, env: "Simulator", action: Any) -> tuple[Any, float, bool, dict[str, Any]]:
        self.my["action"].numpy()[0] = self.dynamics.actions.encode_one(action)
        for name, arrays in self._state.items():
            width = self.dynamics.state[name].width
            numbers = _attribute(env, name, arrays[0].dtype, width)
            for array, part in zip(arrays, numbers.reshape(len(arrays), -1), strict=True):
                array[0] = part
        observation, info = self._run(env, self._step)
        return observation, self.my["reward"].item(), bool(self.my["terminated"]), info

    def _run(self, env: "Simulator", kernel: engines.Kernel) -> tuple[Any, dict[str, Any]]:
        for name, parameter in self.dynamics.parameters.items():
            array = parameter["value"].numpy()
            array[:] = _attribute(env, name, array.dtype, 1)
        self.streams.rekey(env.np_random.integers(2**64, size=1, dtype=np.uint64))
        self.dynamics.faults.my["fault"].zero_()
        kernel()
        self.dynamics.check()
        for name, arrays in self._state.items():
            row = np.concatenate(arrays, axis=1)[0]
            setattr(env, name, row if self.dynamics.state[name].is_row else row.item())
        info = {name: table.tensor.numpy()[0, 0].copy() for name, table in self.shown.items()}
        observation = unflatten(env.observation_space, info.pop("observation"))
        shape = self._mask_shape
        return observation, {key: mask.astype(np.int8).reshape(shape) for key, mask in info.items()}

    def _record_reset(self) -> None:
        self.dynamics.start(self._draws())
        self._show()

    def _record_step(self) -> None:
        self.my.reward, self.my.terminated = self.dynamics.step(self.my.action, self._draws())
        self._show()

    def _draws(self) -> Draws:
        return self.streams.at(constant(0, torch.int64))

    def _show(self) -> None:
        rows = {"observation": self.dynamics.observe(), "action_mask": self.dynamics.legal()}
        for name, row in rows.items():
            if row is not None:
                if name not in self.shown:
                    self.shown[name] = self.memory.table(name, 1, row.width, row.dtype)
                self.shown[name][0] = row


def _attribute(env: "Simulator", name: str, dtype: np.dtype, width: int) -> np.ndarray:
    """The state or parameter `name` as the user may have set it, [width]."""
    given = getattr(env, name)
    numbers = exactly(given, dtype) if dtype.kind in "bi" else checks.array(name, given)
    if numbers is None or numbers.size not in (1, width):
        raise UsageError(
            f"{type(env).__name__}.{name} holds {width} {dtype} number(s), not {given!r}."
        )
    return numbers.reshape(-1) if numbers.size == width else numbers.repeat(width)
