"""Stepping one copy of an env for each learner, with as little as possible between the steps."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from torchtd.checks import to_numpy
from torchtd.envs.gym.masks import KEY, mask_in, no_legal_action
from torchtd.envs.gym.transitions import Step, not_flags
from torchtd.envs.spaces import Codec, key_of
from torchtd.errors import UsageError, notice
from torchtd.user_code import explain

_MOST_REMEMBERED = 2**22  # entries, in all the masks that have been read


class Copies:
    """Steps `envs` as `Bridge` steps a vector env, always into the same arrays, `self.into`."""

    def __init__(
        self,
        envs: list[gymnasium.Env],
        observations: Codec,
        actions: Codec,
        *,
        masked: bool = False,
        cap: int | None = None,
        owned: bool = False,
        seed_limit: int | None,
    ) -> None:
        """Seeds are kept below `seed_limit`. With None, the envs' `reset` is given no seed."""
        require_distinct(envs)
        self.envs, self._observations, self._actions = envs, observations, actions
        self._cap, self._owned, self._seed_limit = cap or math.inf, owned, seed_limit
        self._steppers = _steppers(envs, actions)
        self._masks: dict[Any, bytes] = {}
        self._ended: list[int] = []
        self._clock, self._deadlines, self._next_deadline = 0, [self._cap] * len(envs), self._cap
        n = len(envs)
        rows, flags = np.zeros((2, n), np.int32), np.zeros((2, n), bool)
        masks: Any = np.ones((2, n, actions.size), bool) if masked else (None, None)
        self.write_to(
            Step(None, rows[0], np.zeros(n), flags[0], flags[1], masks[0], rows[1], masks[1])
        )

    def write_to(self, into: Step) -> None:
        """Use these contiguous arrays from now on."""
        self.into = into
        # An entry is set several times faster through a memoryview than through NumPy.
        self._views: Any = into.next_state.data, into.state.data, into.reward.data
        self._terminations, self._truncations = into.terminated.data, into.truncated.data
        masks = into.next_legal, into.legal
        self._legal = [each.data.cast("B") for each in masks if each is not None]

    def reset(self, seeds: list[int]) -> tuple[np.ndarray, np.ndarray | None]:
        """(state int [n], legal bool [n, A] | None)"""
        seeds = [int(seed) % (self._seed_limit or 2**64) for seed in seeds]
        # Many an env ignores its seed, or samples its spaces, which copies may share.
        spaces = {}
        for env, seed in zip(self.envs, seeds, strict=True):
            gymnasium.Env.reset(base := env.unwrapped, seed=seed)
            for offset, space in enumerate((base.action_space, base.observation_space), 1):
                spaces[id(space)] = space, (seed + offset) % 2**31
        for space, seed in spaces.values():
            space.seed(seed)
        for i, seed in enumerate(seeds):
            seeded: dict[str, Any] = {"seed": seed} if self._seed_limit else {}
            self._begin(i, *self.envs[i].reset(**seeded))
        return self.into.state, self.into.legal

    def step(self, actions: np.ndarray) -> Step:
        """Take actions int [n]. An env whose action is -1 is left alone."""
        next_states, states, rewards = self._views
        steppers, rows, masked = self._steppers, self._observations.remembered, self._legal
        array, least, most = np.ndarray, -math.inf, math.inf
        self._clock += 1
        while self._ended:
            i = self._ended.pop()
            self._terminations[i] = self._truncations[i] = False
        for i, action in enumerate(actions.tolist()):
            if action < 0:
                continue
            seen, reward, terminated, truncated, info = steppers[i](action)
            try:
                # This is `key_of`, without the cost of a call.
                key = (seen.tobytes(), seen.dtype, seen.shape) if type(seen) is array else seen
                next_states[i] = states[i] = rows[key]
                rewards[i] = reward
            except (KeyError, TypeError, ValueError):
                next_states[i] = states[i] = self._observations.encode_one(seen)
                rewards[i] = reward = reward if type(reward) is float else _number(reward)
            if not least < reward < most:
                raise UsageError(f"Env {i} gave a reward of {reward}; rewards must be finite.")
            if masked:
                self._write_mask(masked, i, info, terminated)
            try:
                if not (terminated or truncated):
                    continue
            except (RuntimeError, ValueError):  # of a tensor or an array
                raise not_flags(terminated, truncated) from None
            self._end(i, terminated, truncated)
        if self._clock >= self._next_deadline:
            self._cut_short(actions)
        return self.into

    def _cut_short(self, actions: np.ndarray) -> None:
        for i, deadline in enumerate(self._deadlines):
            if actions[i] < 0:
                self._deadlines[i] = math.inf
            elif self._clock >= deadline:
                self._end(i, False, True)
        self._next_deadline = min(self._deadlines)

    def _end(self, i: int, terminated: bool, truncated: bool) -> None:
        self._terminations[i], self._truncations[i] = terminated, truncated
        self._ended.append(i)
        self.restart(i)

    def restart(self, i: int) -> None:
        """Begin env i's next episode."""
        self._begin(i, *self.envs[i].reset())

    def _begin(self, i: int, observation: Any, info: dict[str, Any]) -> None:
        self._views[1][i] = self._observations.encode_one(observation)
        self._deadlines[i] = self._clock + self._cap
        if self._legal:
            self._write_mask(self._legal[1:], i, info, False)

    def _write_mask(self, views: list[Any], i: int, info: dict[str, Any], terminated: bool) -> None:
        mask = self._mask(i, info, terminated)
        for view in views:
            view[i * len(mask) : (i + 1) * len(mask)] = mask

    def _mask(self, i: int, info: dict[str, Any], terminated: bool) -> bytes:
        key, n_actions = key_of(info.get(KEY)), self._actions.size
        if (mask := self._masks.get(key)) is None:
            mask = mask_in(info, self._actions).tobytes()
            if not any(mask):
                if not terminated:
                    raise no_legal_action(i)
                return b"\1" * n_actions
            if key is not None and len(self._masks) * n_actions < _MOST_REMEMBERED:
                self._masks[key] = mask
        return mask

    def close(self) -> None:
        """Close the envs, unless they are the user's."""
        failure = None
        for env in self.envs if self._owned else ():
            try:
                env.close()
            except Exception as error:  # what was learned must not be lost for it
                failure = error
        if failure:
            notice(f"The env's close failed, which changes no result. {explain(failure)}")


def _steppers(envs: list[gymnasium.Env], actions: Codec) -> list[Callable[[int], Any]]:
    """Each env's `step`, for an action's index."""
    if isinstance(actions.space, gymnasium.spaces.Discrete) and actions.space.start == 0:
        return [env.step for env in envs]
    decode = functools.lru_cache(2**16)(actions.decode_one)
    own = np.copy if type(decode(0)) is np.ndarray else copy.deepcopy  # an env may write to it

    def stepper(step: Callable[[Any], Any]) -> Callable[[int], Any]:
        return lambda index: step(own(decode(index)))

    return [stepper(env.step) for env in envs]


def _number(reward: Any) -> float:
    try:
        return float(to_numpy(reward).item())
    except (TypeError, ValueError):
        raise UsageError(f"The env gave a reward of {reward!r}, which is not a number.") from None


def require_distinct(envs: list[gymnasium.Env]) -> None:
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise UsageError(
            "Several learners would share one env object. Make a new env on every call, as in "
            "`lambda: gymnasium.make(...)`."
        )
