"""`make_vec`: a model or a simulator as a Gymnasium vector env that lives on the device."""

import sys
from typing import Any, Literal

import cloudpickle
import numpy as np
import torch
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from torchtd import checks, engines
from torchtd.envs import vector_wrappers
from torchtd.envs.batches import Unfit, as_numpy
from torchtd.envs.descriptions import is_text
from torchtd.envs.resolve import ResolvedEnv, resolve
from torchtd.envs.spaces import leaves
from torchtd.envs.vector_kernels import VectorKernels
from torchtd.errors import UsageError, unknown
from torchtd.ops import Memory
from torchtd.ops.memory import require_memory
from torchtd.ops.rng import learner_keys

LEARNER_SEEDS = "_learner_seeds"  # the attribute in which a vector env has its Learners' seeds


def make_vec(
    env: Any = "Taxi-v4",
    n_envs: int = 1024,
    *,
    env_kwargs: dict[str, Any] | None = None,
    model: Literal["auto", "required"] = "auto",
    start: Any = None,
    action_mask: bool = False,
    trust_model: bool = False,
    autoreset_mode: AutoresetMode | str = "auto",
    arrays: Literal["auto", "torch", "numpy"] = "auto",
    device: str | torch.device = "auto",
    engine: str = "auto",
) -> "TensorEnv":
    """Many copies of an env as one `gymnasium.vector.VectorEnv` that takes and gives tensors.

    Args:
        env: Anything that `train` takes and that has a model or a simulator.
        n_envs: How many copies.
        env_kwargs: The env's keywords, `max_episode_steps` among them.
        model: As in `train`. Either choice refuses an env that would have to be stepped.
        start: Where a finite model's episodes begin, as in `train`.
        action_mask: Whether to treat the env's advice on actions as its rules.
        trust_model: Whether you vouch for the env's `P`, which is then checked.
        autoreset_mode: When an ended episode restarts: "SameStep", "NextStep" or "Disabled".
            "auto" is SameStep, or NextStep under one of Gymnasium's observation wrappers.
        arrays: What it gives. "auto" is tensors, except through those of Gymnasium's wrappers that
            work only on NumPy arrays, such as `RecordEpisodeStatistics`.
        device: "auto", "cpu", "cuda" or "cuda:1".
        engine: "auto", "numba", "triton" or "torch".

    Returns:
        The vector env. Its rewards are float32.
    """
    n_envs = checks.whole("n_envs", n_envs, 1)
    modes = ["auto", *(mode.value for mode in AutoresetMode)]
    if getattr(autoreset_mode, "value", autoreset_mode) not in modes:
        raise unknown("autoreset mode", autoreset_mode, modes)
    if arrays not in (kinds := ("auto", "torch", "numpy")):
        raise unknown("kind of arrays", arrays, kinds)
    resolved = resolve(
        env,
        env_kwargs,
        model=model,
        start=start,
        action_mask=action_mask,
        trust_model=trust_model,
        tabular=False,
    )
    known, reason = resolved.mdp or resolved.simulator, resolved.reason
    if known and any(map(is_text, leaves(known.observation_space, known.observation_space))):
        known, reason = None, "its observations have text"
    if not known:
        raise UsageError(
            f"{resolved.name} cannot be put in tensors, because {reason}. Use "
            "gymnasium.make_vec, which train and Learner take too."
        )
    mode = None if autoreset_mode == "auto" else AutoresetMode(autoreset_mode)
    return TensorEnv(resolved, n_envs, mode, arrays, *engines.choose(device, engine))


class TensorEnv(VectorEnv):
    """What `make_vec` returns. Under SAME_STEP, `info["final_obs"]` has every env's successor."""

    def __init__(
        self,
        resolved: ResolvedEnv,
        n_envs: int,
        mode: AutoresetMode | None,
        arrays: str,
        device: torch.device,
        engine: str,
    ) -> None:
        """Without a `mode` it is SAME_STEP, unless an observation wrapper is the first to ask."""
        known = resolved.mdp or resolved.simulator
        assert known
        self.resolved, self.num_envs, self.device = resolved, n_envs, device
        self._mode, self._engine = mode, engine
        self._metadata: dict[str, Any] = {}
        self.single_observation_space = known.observation_space
        self.single_action_space = known.action_space
        require_memory((200 + 8 * resolved.actions.size) * n_envs, device, "This env")
        self.observation_space = batch_space(known.observation_space, n_envs)
        self.action_space = batch_space(known.action_space, n_envs)
        self._build_kernels(mode or AutoresetMode.SAME_STEP)
        self._arrays, self._started = arrays, False
        self._everyone = torch.ones(n_envs, dtype=torch.bool, device=device)

    def _build_kernels(self, mode: AutoresetMode) -> None:
        memory = Memory(self.num_envs, self.device, torch.float32)
        self._kernels = VectorKernels(self.resolved, memory, mode, self._engine)

    @property
    def autoreset_mode(self) -> AutoresetMode:
        """It is fixed from the first time that it is read, since the reader may rely on it."""
        if self._mode in (None, AutoresetMode.SAME_STEP) and (
            wrapper := vector_wrappers.observation_wrapper_being_made()
        ):
            if self._mode:
                raise UsageError(
                    f"{type(wrapper).__name__} cannot wrap envs that are in SameStep mode. Pass "
                    'autoreset_mode="NextStep" to torchtd.make_vec.'
                )
            self._build_kernels(AutoresetMode.NEXT_STEP)
        self._mode = self._kernels.mode
        return self._mode

    @property
    def metadata(self) -> dict[str, Any]:
        self._metadata["autoreset_mode"] = self.autoreset_mode
        return self._metadata

    @metadata.setter
    def metadata(self, metadata: dict[str, Any]) -> None:
        self._metadata = metadata

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Begin new episodes.

        Args:
            seed: One number for all the envs, or a list with one for each.
            options: May have "reset_mask", which says with a boolean each which envs to reset.

        Returns:
            The observations and the info.
        """
        others, kernels = dict(options or {}), self._kernels
        mask = others.pop("reset_mask", None)
        if others:
            raise UsageError(
                f"These envs cannot obey the option {next(iter(others))!r}, only reset_mask."
            )
        if mask is not None and (not self._started or np.shape(mask) != (self.num_envs,)):
            raise UsageError(f"reset_mask is {self.num_envs} booleans, and follows a whole reset.")
        if mask is None:
            kernels.alarm.clear()
        wanted = self._everyone if mask is None else torch.as_tensor(mask, device=self.device)
        kernels.my["restart"].copy_(wanted)
        if seed is not None or not self._started:
            kernels.seed(self._keys(checks.to_numpy(seed).tolist()))
        made = [torch.empty_like(port.like) for port in kernels.shown.ports]
        kernels.reset(1, *made)
        kernels.alarm.rang()
        self._started, self._mode = True, kernels.mode
        return self._for_caller(kernels.shown.assembled(iter(made), self._everyone), "reset")

    def _for_caller(self, result: tuple, method: str) -> Any:
        """The `result` of reset or step, in tensors or in arrays."""
        caller = sys._getframe(1).f_back
        if self._arrays != "torch" and (wrappers := vector_wrappers.numpy_callers(caller, method)):
            return vector_wrappers.adapted(as_numpy(result), wrappers, self.observation_space)
        return as_numpy(result) if self._arrays == "numpy" else result

    def _keys(self, seed: Any) -> np.ndarray:
        for each in filter(None, np.ravel(np.array(seed, object))):
            checks.whole("A seed", each, 0, 2**128)
        if np.ndim(seed) == 0:
            return learner_keys(seed, 0, self.num_envs)
        if len(seed) != self.num_envs:
            raise UsageError(f"Give one seed, or {self.num_envs}; got {len(seed)}.")
        return np.concatenate([learner_keys(each, 0, 1) for each in seed])

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Take one step in every env.

        Args:
            actions: One for each env, as tensors, arrays or lists.

        Returns:
            The observations, rewards, terminations, truncations and info. All are new.
        """
        kernels = self._kernels
        if not self._started:
            raise ResetNeeded("Call reset before step.")
        try:
            kernels.take_actions(1, *kernels.actions.fitted(actions))
            if kernels.alarm.rang():
                raise Unfit
        except Unfit:
            self._take_on_host(actions)
        reward, terminated, truncated, *rest = made = list(map(torch.empty_like, kernels.outputs))
        kernels.step(1, *made)
        if kernels.alarm.faults:
            kernels.alarm.rang()
        tensors = iter(rest)
        observation, info = kernels.shown.assembled(tensors, self._everyone)
        if kernels.final:
            info["_final_obs"] = info["_final_info"] = ended = next(tensors)
            info["final_obs"], info["final_info"] = kernels.final.assembled(tensors, ended)
        return self._for_caller((observation, reward, terminated, truncated, info), "step")

    def _take_on_host(self, actions: Any) -> None:
        my = self._kernels.my
        if self._mode is AutoresetMode.DISABLED and my["ended"].any():
            raise ResetNeeded("Call reset before step.")
        chosen = self.resolved.actions.encode([actions] if isinstance(actions, int) else actions)
        if chosen.shape != (self.num_envs,):
            raise UsageError(f"Give {self.num_envs} actions, one for each env, not {len(chosen)}.")
        my["action"].copy_(torch.from_numpy(chosen))

    def close_extras(self, **_: Any) -> None:
        self._kernels.alarm.rang(wait=True)

    def __getstate__(self) -> bytes:
        """As bytes, or multiprocessing would have the copy share its tensors with this env."""
        kernels = self._kernels
        state = kernels.memory.state(), [each.tensor for each in kernels.streams.key]
        made = self.resolved, self.num_envs, self._mode, self._arrays, self.device, self._engine
        return cloudpickle.dumps((made, *state, self._started, getattr(self, LEARNER_SEEDS, None)))

    def __setstate__(self, saved: bytes) -> None:
        arguments, state, keys, started, seeds = cloudpickle.loads(saved)
        TensorEnv.__init__(self, *arguments)
        self._started = started
        setattr(self, LEARNER_SEEDS, seeds or frozenset())
        self._kernels.memory.restore(state)
        for name, key in zip(("low", "high"), keys, strict=True):
            self._kernels.streams.key[name].copy_(key)
