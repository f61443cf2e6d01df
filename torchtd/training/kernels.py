"""A `Learner`'s kernels. Arguments are read in launches apart, so bad ones change nothing."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from torchtd.algorithms.agent import Experience
from torchtd.engines import Kernel, build_kernel
from torchtd.envs.alarm import Alarm
from torchtd.envs.batches import Batch, Port, Unfit
from torchtd.envs.gym.masks import KEY, mask_shape
from torchtd.envs.spaces import Codec
from torchtd.errors import UsageError
from torchtd.ops import Value, when, where
from torchtd.training.population import Population

_NO_STATE = -1
_INVALID = "an observation outside the space, or a mask that is not all 0s and 1s"


class ActLearnKernels:
    """`take_…` reads tensors on the device, and raises `Unfit` for the host to `send` instead."""

    def __init__(self, population: Population, mode: AutoresetMode) -> None:
        self.population, self.mode, self.env = population, mode, population.plan.env
        self.memory = memory = population.memory.scope("exchange")
        self.my = memory.registers(
            **dict.fromkeys(("state", "action", "next_state"), torch.int32),
            **dict.fromkeys(("terminated", "truncated", "resting"), torch.bool),
            reward=memory.real,
        )
        self.acted_on: Any = None  # the observation that the register `state` was read from
        self.mask = None
        if population.legal and not population.legal.shared:
            self.mask = memory.table("mask", 1, population.legal.width, torch.bool)
        self.alarm = Alarm(memory, population.context.faults)
        self.actions = Batch(memory, self.env.actions.space)
        self._outputs = [port.like for port in self.actions.ports]
        self._kernels = {
            "act": self._build(self._act, self.actions.ports),
            "learn": self._build(self._learn, []),
        }
        # Rows that are given out as observations are met can be found only on the host.
        self.takes_tensors = type(self.env.observations) is Codec
        if self.takes_tensors:
            self.seen, self.final = (_Seen(self) for _ in range(2))
            self.reward = Port(memory, memory.real)
            self.terminated, self.truncated = Port(memory, torch.bool), Port(memory, torch.bool)
            ports = [*self.actions.ports, self.reward, self.terminated, self.truncated]
            ports += self.seen.ports + (self.final.ports if mode is AutoresetMode.SAME_STEP else [])
            self._kernels["observation"] = self._build(self._read_observation, self.seen.ports)
            self._kernels["outcome"] = self._build(self._read_outcome, ports)
        self._launches = _Launches(self._kernels)
        self._q, self._address, self._room = population.agent.q.table, 0, 0

    def _build(self, step: Callable[[], None], ports: Sequence[Port]) -> Kernel:
        return build_kernel(step, self.memory, self.population.plan.engine, [p.home for p in ports])

    def take_observation(self, observation: Any, info: Any) -> None:
        if not self.takes_tensors:
            raise Unfit
        self._launches["observation"](1, *self.seen.fitted(observation, info))
        if self.alarm.rang():
            raise Unfit

    def take_outcome(
        self, action: Any, reward: Any, observation: Any, terminated: Any, truncated: Any, info: Any
    ) -> None:
        if not self.takes_tensors or not isinstance(info, dict):
            raise Unfit
        tensors = self.actions.fitted(action)
        tensors += (
            self.reward.fitted(reward, True),
            self.terminated.fitted(terminated, True),
            self.truncated.fitted(truncated, True),
            *self.seen.fitted(observation, info),
        )
        if self.mode is AutoresetMode.SAME_STEP:
            tensors += self.final.fitted(info.get("final_obs"), info.get("final_info"))
        self._launches["outcome"](1, *tensors)
        if self.alarm.rang():
            raise Unfit

    def send(self, legal: np.ndarray | None = None, **registers: np.ndarray) -> None:
        """Arrays [n_envs] of rows, indices and outcomes, and the legal actions [n_envs, A]."""
        for name, values in registers.items():
            _send(self.my[name], values)
        if self.mask and legal is not None:
            _send(self.mask.tensor, legal[:, None])

    def act(self) -> Any:
        """The actions, as tensors, for the observations last taken or sent."""
        if self._q.flat.data_ptr() != self._address:
            self.rebind()
        made = list(map(torch.empty_like, self._outputs))
        self._launches["act"](1, *made)
        return self.actions.assembled(iter(made))

    def learn(self) -> None:
        if self._room < 1:
            if self._kernels["learn"].abandoned:
                raise UsageError(
                    "An update was interrupted midway, so this Learner cannot go on. Make another, "
                    "with init=learner.q to start from its values."
                )
            self._room = self.population.make_room()
            self.rebind()
        elif self._q.flat.data_ptr() != self._address:
            self.rebind()
        self._room -= 1
        try:
            self._launches["learn"]()
        except BaseException:
            self._room = 0  # so that the next call checks what the interrupt left
            raise
        if self.population.context.faults.messages:
            self.alarm.rang()

    def discard_next_action(self) -> None:
        """Make the next `act` choose anew, where the algorithm has already drawn A′."""
        self.my["next_state"].fill_(_NO_STATE)

    def rebind(self) -> None:
        """Call after a table has grown. Only Q can move otherwise, since users see no other."""
        self._launches.clear()
        self._address = self._q.flat.data_ptr()

    def _read_observation(self) -> None:
        self.my.state, valid, legal = self.seen.read()
        self.alarm.unless(valid, _INVALID)
        if self.mask:
            self.mask[0] = legal | ~legal.max()

    def _read_outcome(self) -> None:
        my, alarm, reward = self.my, self.alarm, self.reward.read()
        my.action, allowed = self.actions.read_row(self.env.actions)
        my.reward = reward
        my.terminated, my.truncated = self.terminated.read(), self.truncated.read()
        my.next_state, valid, legal = self.seen.read()
        if self.mode is AutoresetMode.SAME_STEP:
            ended, before = my.terminated | my.truncated, (my.next_state, valid, legal)
            my.next_state, valid, legal = (
                where(ended, *pair) for pair in zip(self.final.read(), before, strict=True)
            )
        alarm.unless(allowed, "an action outside the space")
        alarm.unless(reward - reward == 0, "a reward that is not finite")
        alarm.unless(valid, _INVALID)
        if self.mask:
            alarm.unless(legal.max() | my.terminated, "a mask with no legal action")
            self.mask[0] = legal

    def _act(self) -> None:
        my, population = self.my, self.population
        with self.alarm.while_quiet():
            with self._unless_resting():
                population.allow(my.state, self.mask[0] if self.mask else None)
            # An A′ that was drawn in the last update holds only for the state that it was drawn in.
            elsewhere = my.state != my.next_state
            my.action = population.agent.act(my.state, afresh=elsewhere)
            my.next_state = where(elsewhere, _NO_STATE, my.next_state)
        self.actions.write_row(self.env.actions, my.action)
        self.alarm.watch_faults()

    def _learn(self) -> None:
        my = self.my
        with self.alarm.while_quiet():
            with self._unless_resting():
                step = Experience(*(getattr(my, name) for name in Experience._fields))
                self.population.learn(step, self.mask[0] if self.mask else None)
            if self.mode is AutoresetMode.NEXT_STEP:
                my.resting = my.terminated | my.truncated
        self.alarm.watch_faults()

    def _unless_resting(self) -> Any:
        """Under NEXT_STEP, the step after an episode's last only resets the env."""
        return when(~self.my.resting) if self.mode is AutoresetMode.NEXT_STEP else nullcontext()


class _Seen:
    """The ports for an observation and, where the learners need it, its action mask."""

    def __init__(self, kernels: ActLearnKernels) -> None:
        memory, self.codec = kernels.memory, kernels.env.observations
        self.observation = Batch(memory, self.codec.space)
        shape = mask_shape(kernels.env.actions)
        # Read as numbers, so that entries other than 0 and 1 can be refused.
        self.mask = Port(memory, torch.float32, shape) if kernels.mask else None
        self.ports = self.observation.ports + ([self.mask] if self.mask else [])

    def fitted(self, observation: Any, info: Any) -> list[torch.Tensor]:
        tensors = self.observation.fitted(observation)
        if self.mask:
            mask = info.get(KEY) if isinstance(info, dict) else None
            tensors.append(self.mask.fitted(mask, rounding=True))
        return tensors

    def read(self) -> tuple[Value, Value, Any]:
        """The row, whether the observation and the mask are valid, and the legal actions."""
        row, valid = self.observation.read_row(self.codec)
        if not self.mask:
            return row, valid, True
        mask = self.mask.read()
        return row, valid & ~((mask != 0) & (mask != 1)).max(), mask != 0


class _Launches(dict):
    """Binds each kernel, and so compiles it, only once it is used."""

    def __init__(self, kernels: dict[str, Kernel]) -> None:
        self.kernels = kernels

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self.kernels[name].bound())


def _send(tensor: torch.Tensor, values: np.ndarray) -> None:
    if tensor.is_cpu:
        tensor.numpy()[...] = values  # a fifth of the time of copy_
    else:
        tensor.copy_(torch.from_numpy(values))
