"""Reading true transitions out of a vector env's steps, whatever its autoreset mode."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from torchtd.checks import to_numpy
from torchtd.envs.gym.masks import KEY, NO_MASK, no_legal_action, read_masks
from torchtd.envs.spaces import Codec
from torchtd.errors import UsageError


class Step(NamedTuple):
    """One step of n envs, in table rows."""

    real: np.ndarray | None  # bool [n]: False where the env only reset; None if all are real
    next_state: np.ndarray  # int64 [n]: the true successor, also at an episode's end
    reward: np.ndarray  # float64 [n]
    terminated: np.ndarray  # bool [n]
    truncated: np.ndarray  # bool [n]
    next_legal: np.ndarray | None  # bool [n, A], at next_state
    state: np.ndarray  # int64 [n]: where the next action is chosen
    legal: np.ndarray | None  # bool [n, A], at state


def autoreset_mode(envs: VectorEnv) -> AutoresetMode:
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError as error:
        raise UsageError(
            f"{envs} does not say how it resets, so the ends of its episodes cannot be read. Set "
            'its metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode.'
        ) from error


def not_flags(terminated: Any, truncated: Any) -> UsageError:
    return UsageError(
        f"terminated and truncated must each be one True or False for an env; got {terminated!r} "
        f"and {truncated!r}. After comparing arrays, use .all() or .any()."
    )


def by_key(info: Any) -> Any:
    """A vector env's info, even where `DictInfoToList` has given each env its own."""
    if isinstance(info, Mapping):
        return info
    own = [each or {} for each in info]
    return {
        key: np.fromiter((each.get(key) for each in own), object, len(own))
        for key in (KEY, "final_obs", "final_info")
        if any(key in each for each in own)
    }


class Transitions:
    """Turns what `envs.reset` and `envs.step` return into rows and masks.

    Masks are never empty: where an episode has terminated without one, every action is legal.
    """

    def __init__(self, envs: VectorEnv, observations: Codec, masked: bool) -> None:
        self.mode = autoreset_mode(envs)
        self._observations, self._masked = observations, masked
        self._actions = Codec(envs.single_action_space)
        self._shape = envs.num_envs, self._actions.size
        self._resetting: np.ndarray | None = None

    def start(
        self, observation: Any, info: dict[str, Any], reset_mask: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """(state [n], legal [n, A]) after a reset; under `reset_mask`, only those masks hold."""
        if reset_mask is None:
            self._resetting = None
        elif self._resetting is not None:
            self._resetting = self._resetting & ~reset_mask
        if self._masked and KEY not in by_key(info):
            raise UsageError(NO_MASK)
        skipped = False if reset_mask is None else ~reset_mask
        return self._observations.encode(observation), self._legal(info, skipped)

    def observe(
        self, observation: Any, info: dict[str, Any]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """(state [n], legal [n, A]) where the next actions will be chosen."""
        if self._masked and KEY not in by_key(info):
            raise UsageError(NO_MASK)
        # `read` has checked these masks, and a partial reset leaves the others' masks out.
        return self._observations.encode(observation), self._legal(info, True)

    @property
    def acting(self) -> np.ndarray | None:
        """bool [n] of the envs whose next step is real and not a reset; None if all are."""
        return None if self._resetting is None else ~self._resetting

    def read(
        self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: dict[str, Any]
    ) -> Step:
        """After an episode's end, `state` is the new start only under SAME_STEP."""
        # astype copies, so an env that reuses its buffers cannot change a Step afterwards.
        reward = to_numpy(reward).astype(np.float64).ravel()
        terminated, truncated = to_numpy(terminated).astype(bool), to_numpy(truncated).astype(bool)
        if terminated.ndim > 1 or truncated.ndim > 1:
            raise not_flags(terminated[0], truncated[0])
        if not math.isfinite(np.add.reduce(reward)):
            i = np.abs(reward).argmax()
            raise UsageError(f"Env {i} gave a reward of {reward[i]}; rewards must be finite.")
        next_state = state = self._observations.encode(observation)
        ended = terminated | truncated
        any_ended = np.count_nonzero(ended)
        real = self.acting

        if any_ended and self.mode is AutoresetMode.SAME_STEP:
            next_state, info = state.copy(), by_key(info)
            next_state[ended] = self._final_rows(info, ended)
            next_legal = legal = self._legal(info, False)
            if legal is not None:
                final = self._legal(info.get("final_info", {}), terminated | ~ended)
                next_legal = np.where(ended[:, None], final, legal)  # type: ignore[arg-type]
        else:
            next_legal = legal = self._legal(info, terminated)
        if self.mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended if any_ended else None
        return Step(real, next_state, reward, terminated, truncated, next_legal, state, legal)

    def _final_rows(self, info: dict[str, Any], ended: np.ndarray) -> np.ndarray:
        final = info.get("final_obs")
        if final is None:
            raise UsageError('A SAME_STEP vector env must give info["final_obs"] when it resets.')
        if isinstance(final, np.ndarray) and final.dtype == object:
            return self._observations.encode_each(final[ended])
        return self._observations.encode(final, ended)

    def _legal(self, info: dict[str, Any], unneeded: np.ndarray | bool) -> np.ndarray | None:
        """bool [n, A]; only the `unneeded` envs may have no legal action."""
        if not self._masked:
            return None
        given = by_key(info).get(KEY)
        legal = np.zeros(self._shape, bool) if given is None else read_masks(given, self._actions)
        if legal.shape != self._shape:
            raise UsageError(f"Expected {self._shape[0]} action masks, not {len(legal)}.")
        usable = legal.any(axis=1)
        if not usable.all():
            if not (fine := usable | unneeded).all():
                raise no_legal_action(int(fine.argmin()))
            legal[~usable] = True
        return legal
