"""Finding out, by one reset and one step, how an env departs from today's Gymnasium."""

import contextlib
from collections.abc import Mapping
from random import Random
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from torchtd.envs.gym.makers import keywords_of
from torchtd.envs.gym.masks import KEY, MaskInInfo, mask_source, random_legal_action
from torchtd.envs.gym.transitions import not_flags
from torchtd.envs.gym.trust import is_gymnasiums
from torchtd.envs.spaces import Codec, key_of
from torchtd.errors import UsageError
from torchtd.user_code import explain

LONG_SEEDS, SHORT_SEEDS = 2**64, 2**31
_KEYWORDS = "seed", "options"
_MOST_STEPS = 20


class Dialect(NamedTuple):
    old_api: bool = False
    mask: tuple[str, str] | None = None  # where it is, if not in info["action_mask"]
    seed_limit: int = LONG_SEEDS  # np.random.seed, for one, takes only short ones
    observation: Any = None  # one that `reset` gave

    def adapt(self, env: gymnasium.Env) -> gymnasium.Env:
        """A newly made env, wrapped so that it needs no allowances but for its seeds."""
        env = _with_old_api(env)[0] if self.old_api else env
        return MaskInInfo(env, *self.mask) if self.mask else env


class OldApi(gymnasium.Wrapper):
    """Takes a `reset` without seed, options or info, and a `step` with one flag for the end."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        parameters, takes_any = keywords_of(env.reset)
        self.keywords = tuple(key for key in _KEYWORDS if takes_any or key in parameters)
        old_way = getattr(env.unwrapped, "seed", None)
        self._has_seed_method = callable(old_way) and bool(keywords_of(old_way)[0])
        required = [key for key, each in parameters.items() if each.default is each.empty]
        self._required = {key: None for key in required if key in _KEYWORDS}
        self.was_needed = len(self.keywords) < 2 or bool(self._required)  # a probe may add to it

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and "seed" not in self.keywords:
            gymnasium.Env.reset(self.unwrapped, seed=seed)
            if self._has_seed_method:
                self.unwrapped.seed(seed)  # type: ignore[attr-defined]
        # None is not passed on, so that the env's own defaults apply as they do in a plain loop.
        both = {"seed": seed, "options": options}
        given = {key: both[key] for key in self.keywords if both[key] is not None}
        result: Any = self.env.reset(**self._required | given)
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
            return result
        self.was_needed = True
        lacks_info = isinstance(result, tuple) and len(result) == 2 and result[1] is None
        return result[0] if lacks_info else result, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result: Any = self.env.step(action)
        length = len(result) if isinstance(result, tuple | list) else 1
        if length in (4, 5) and any(map(_is_several, result[2:-1])):
            self.was_needed = True  # so that training meets this error too
            raise not_flags(result[2], result[3] if length == 5 else False)
        if length == 5 and isinstance(result[4], Mapping):
            return result
        self.was_needed = True
        if length not in (4, 5):
            raise UsageError(
                "step must return (observation, reward, terminated, truncated, info), not "
                f"{result!r}."
            )
        observation, reward, done, *rest = result
        info: Any = rest[-1] if isinstance(rest[-1], Mapping) else {}
        if length == 5:
            return observation, reward, done, rest[0], info
        truncated = bool(done and info.get("TimeLimit.truncated"))
        return observation, reward, bool(done) and not truncated, truncated, info


def dialect_of(env: gymnasium.Env, actions: Codec, masked: bool) -> Dialect:
    """This uses `env` up. If `masked`, its one step takes a legal action."""
    env, adapter = _with_old_api(env)
    try:
        seed_limit, (observation, info) = seeded(env)
    except TypeError as error:
        raise UsageError(
            "The env's reset must work when it is given only a seed. Give its other arguments "
            f"defaults, or move them to __init__ and pass env_kwargs. {explain(error)}"
        ) from error
    source = mask_source(env, observation, info, actions) if masked else None
    if source:
        info = {KEY: MaskInInfo(env, *source).mask(observation, info)}
    action = random_legal_action(info, actions, masked, Random(0))
    # The step shows the adapter what it returns. Training will meet any error, and report it.
    with contextlib.suppress(Exception):
        env.step(action)
    return Dialect(adapter.was_needed, source, seed_limit, observation)


def reuses_arrays(env: gymnasium.Env, masked: bool) -> bool:
    """Whether `reset` overwrites the observation of the step before it."""
    actions, chooser = Codec(env.action_space), Random(0)
    observation, info = env.reset()
    start = key_of(observation)
    for _ in range(_MOST_STEPS):  # until it has left the start, or an overwrite would not show
        action = random_legal_action(info, actions, masked, chooser)
        observation, _, terminated, truncated, info = env.step(action)
        if terminated or truncated or key_of(observation) != start:
            break
    shown = key_of(observation)
    env.reset()
    return key_of(observation) != shown


def seeded(env: Any) -> tuple[int, tuple[Any, Any]]:
    """The limit on the seeds that an env or a vector env takes, and what its reset returned."""
    try:
        return LONG_SEEDS, env.reset(seed=2**62)
    except Exception:
        return SHORT_SEEDS, env.reset(seed=0)


def _is_several(flag: Any) -> bool:
    """Whether what should be one flag is a collection. An array of one entry will do."""
    if isinstance(flag, np.ndarray):
        return flag.size != 1
    return isinstance(flag, list | tuple | Mapping)


def _with_old_api(env: gymnasium.Env) -> tuple[gymnasium.Env, OldApi]:
    """The adapter goes under Gymnasium's own wrappers, and over all that the user wrote."""
    if isinstance(env, gymnasium.Wrapper) and is_gymnasiums(env.step) and is_gymnasiums(env.reset):
        env.env, adapter = _with_old_api(env.env)
        return env, adapter
    adapter = OldApi(env)
    return adapter, adapter
