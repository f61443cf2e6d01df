"""Driving any Gymnasium vector env with table rows and action indices."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from torchtd.envs.gym.dialects import LONG_SEEDS
from torchtd.envs.gym.transitions import Step, Transitions
from torchtd.envs.spaces import Codec


class Bridge:
    """Steps `envs` and resets the ones that need it. `cap` truncates an episode that long."""

    def __init__(
        self,
        envs: VectorEnv,
        observations: Codec,
        actions: Codec,
        *,
        masked: bool = False,
        cap: int | None = None,
        seed_limit: int | None = LONG_SEEDS,
    ) -> None:
        # Converting to tensors and back is wasted work, and fails under SAME_STEP.
        while type(envs).__name__ == "NumpyToTorch":
            envs = envs.env  # type: ignore[attr-defined]
        self.envs, self.n_envs = envs, envs.num_envs
        self._transitions = Transitions(envs, observations, masked)
        self._mode = self._transitions.mode
        self._separable = isinstance(envs.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._actions, self._cap, self._seed_limit = actions, cap, seed_limit
        self._device: Any = None
        self._legal: np.ndarray | None = None
        self._clock = 0
        self._began = np.zeros(self.n_envs, np.int64)
        self._next_check = 0

    def reset(self, seeds: list[int]) -> tuple[np.ndarray, np.ndarray | None]:
        """(state int64 [n], legal bool [n, A] | None). A natively batched env takes seeds[0]."""
        if self._seed_limit is None:
            observation, info = self.envs.reset()
        else:
            seed: Any = [int(each) % self._seed_limit for each in seeds]
            observation, info = self.envs.reset(seed=seed if self._separable else seed[0])
        self._device = torch_device(observation)
        self._began[:] = self._clock
        state, self._legal = self._transitions.start(observation, info)
        return state, self._legal

    def step(self, actions: np.ndarray) -> Step:
        """Take actions int [n]. A vector env steps even those that are idle, with action -1."""
        spare = 0 if self._legal is None else self._legal.argmax(1)
        step = self._step(np.where(actions < 0, spare, actions))
        self._legal = step.legal
        return step

    def _step(self, actions: np.ndarray) -> Step:
        values = self._actions.decode(actions)
        if self._device is not None:
            values = to_torch(values, self._device)
        step = self._transitions.read(*self.envs.step(values))
        if self._cap is None and self._mode is not AutoresetMode.DISABLED:
            return step

        ended = step.terminated | step.truncated
        restart = ended if self._mode is AutoresetMode.DISABLED else None
        if self._cap is not None and (cut := self._overdue(step, ended, self._cap)) is not None:
            step = step._replace(truncated=step.truncated | cut)
            restart = cut if restart is None else cut | ended
            if not self._separable and self._mode is not AutoresetMode.DISABLED:
                return self._restart_all(step)
        return step if restart is None or not restart.any() else self._restart(step, restart)

    def _overdue(self, step: Step, ended: np.ndarray, cap: int) -> np.ndarray | None:
        """bool [n] of the episodes that have just reached the cap, if there are any."""
        self._clock += 1
        self._began[ended if step.real is None else ended | ~step.real] = self._clock
        if self._clock < self._next_check:
            return None
        cut = self._clock - self._began >= cap
        self._began[cut] = self._clock
        self._next_check = int(self._began.min()) + cap
        return cut if cut.any() else None

    def _restart(self, step: Step, which: np.ndarray) -> Step:
        observation, info = self.envs.reset(options={"reset_mask": which.copy()})
        state, legal = self._transitions.start(observation, info, which)
        if legal is not None and step.legal is not None:
            legal = np.where(which[:, None], legal, step.legal)
        return step._replace(state=np.where(which, state, step.state), legal=legal)

    def _restart_all(self, step: Step) -> Step:
        """A natively batched env may ignore reset_mask, so all its episodes are cut together."""
        state, legal = self._transitions.start(*self.envs.reset())
        self._began[:] = self._clock
        running = ~step.terminated if step.real is None else ~step.terminated & step.real
        return step._replace(truncated=step.truncated | running, state=state, legal=legal)

    def close(self) -> None:
        """The envs are the user's, so they stay open."""


def torch_device(batch: Any) -> Any:
    """The device of a batch of tensors, or None for any other arrays."""
    while isinstance(batch, tuple | Mapping):
        batch = batch[0] if isinstance(batch, tuple) else next(iter(batch.values()))
    return batch.device if hasattr(batch, "detach") else None


def to_torch(batch: Any, device: Any) -> Any:
    import torch

    if isinstance(batch, tuple):
        return tuple(to_torch(part, device) for part in batch)
    if isinstance(batch, dict):
        return {key: to_torch(part, device) for key, part in batch.items()}
    return torch.as_tensor(batch, device=device)
