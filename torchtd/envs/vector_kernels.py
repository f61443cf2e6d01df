"""The kernels of a `make_vec` env."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from torchtd import engines
from torchtd.envs.alarm import Alarm
from torchtd.envs.batches import Batch, Port
from torchtd.envs.episodes import Episodes
from torchtd.envs.gym.masks import mask_shape
from torchtd.envs.resolve import ResolvedEnv
from torchtd.ops import Memory, Value, when, where
from torchtd.ops.rng import Streams


class VectorKernels:
    """Actions are checked by a launch of their own, so that a bad one moves no env."""

    def __init__(self, env: ResolvedEnv, memory: Memory, mode: AutoresetMode, engine: str) -> None:
        self.env, self.memory, self.mode = env, memory, mode
        self.episodes = Episodes(env, memory)
        self.streams = Streams(memory, np.zeros(memory.n_envs, np.uint64))
        self.my = memory.registers(
            action=torch.int32,
            age=torch.int32,
            draws=torch.int64,
            ended=torch.bool,
            restart=torch.bool,
        )
        self.alarm = Alarm(memory, getattr(self.episodes.dynamics, "faults", None))
        self.actions = Batch(memory, env.actions.space)
        self.shown = _Shown(env, memory, self.episodes)
        self.final = _Shown(env, memory, self.episodes) if mode is AutoresetMode.SAME_STEP else None
        self.reward = Port(memory, torch.float32)
        self.terminated, self.truncated, self.ended = (Port(memory, torch.bool) for _ in range(3))
        outputs = [self.reward, self.terminated, self.truncated, *self.shown.ports]
        outputs += [self.ended, *self.final.ports] if self.final else []
        self.outputs = [port.like for port in outputs]
        self.take_actions, self.reset, self.step = (
            engines.build_kernel(step, memory, engine, [port.home for port in ports]).bound()
            for step, ports in (
                (self._take_actions, self.actions.ports),
                (self._reset, self.shown.ports),
                (self._step, outputs),
            )
        )

    def seed(self, keys: np.ndarray) -> None:
        # Inverted, so that a Learner with the same seed shares no numbers with its env.
        self.streams.rekey(~keys, self.my["restart"])
        self.my["draws"].masked_fill_(self.my["restart"], 0)

    def _take_actions(self) -> None:
        self.my.action, allowed = self.actions.read_row(self.env.actions)
        self.alarm.unless(allowed, "an action outside the space")
        if self.mode is AutoresetMode.DISABLED:
            self.alarm.unless(~self.my.ended, "an env to step that needed a reset")

    def _reset(self) -> None:
        self._restart(self.my.restart)
        self.my.draws += self.my.restart
        self._finish()

    def _step(self) -> None:
        my, resting = self.my, self.my.ended
        # A step that was refused has a reward of NaN, so that nothing learns from it.
        self.reward.write(where(self.alarm.is_quiet(), 0, np.nan) if self.alarm.delayed else 0)
        self.terminated.write(False)
        self.truncated.write(False)
        awake = when(~resting) if self.mode is AutoresetMode.NEXT_STEP else nullcontext()
        with self.alarm.while_quiet(), awake:
            action = self.episodes.dynamics.meant(my.action.below(self.env.actions.size))
            step = self.episodes.step(action, my.age, self.streams.at(my.draws))
            self.reward.write(step.reward)
            self.terminated.write(step.terminated)
            self.truncated.write(step.truncated)
            my.age, my.ended = my.age + 1, step.terminated | step.truncated
        if self.final:
            self.ended.write(my.ended)
            self.final.write()
        with self.alarm.while_quiet():
            if self.mode is not AutoresetMode.DISABLED:
                self._restart(my.ended if self.final else resting)
            my.draws += 1
        self._finish()

    def _restart(self, wanted: Value) -> None:
        my = self.my
        self.episodes.restart(wanted, self.streams.at(my.draws))
        my.age, my.ended = where(wanted, 0, my.age), my.ended & ~wanted

    def _finish(self) -> None:
        self.shown.write()
        self.alarm.watch_faults()


class _Shown:
    """The ports for an observation and its action mask."""

    def __init__(self, env: ResolvedEnv, memory: Memory, episodes: Episodes) -> None:
        self.env, self.dynamics = env, episodes.dynamics
        known = env.mdp or env.simulator
        assert known
        self.observation = Batch(memory, known.observation_space)
        self.advised = None
        if env.mdp and env.mdp.advised is not None and not env.mdp.restricted:
            self.advised = memory.shared(env.mdp.advised, torch.bool)
        self.mask = None
        if known.restricted or self.advised:
            self.mask = Port(memory, torch.bool, mask_shape(env.actions))
            self.mask.like = self.mask.like.view(torch.int8)  # as Gymnasium's masks are
        self.ports = self.observation.ports + ([self.mask] if self.mask else [])

    def write(self) -> None:
        if (numbers := self.dynamics.observe()) is None:
            self.observation.write_row(self.env.observations, self.dynamics.row())
        else:
            self.observation.write(numbers)
        if self.mask and self.advised:
            self.mask.write(self.advised[self.dynamics.my.state % self.advised.rows])  # type: ignore[attr-defined]
        elif self.mask:
            self.mask.write(self.dynamics.legal())  # type: ignore[arg-type]

    def assembled(
        self, tensors: Iterator[torch.Tensor], present: torch.Tensor
    ) -> tuple[Any, dict[str, Any]]:
        """The observations and the info, from the next of `tensors` for each port."""
        observation = self.observation.assembled(tensors)
        info = {"action_mask": next(tensors), "_action_mask": present} if self.mask else {}
        return observation, info
