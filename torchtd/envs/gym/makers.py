"""From an id or a function, with its keywords, to a function that makes the env."""

import contextlib
import functools
import hashlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CellType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.wrappers import TimeLimit

from torchtd import user_code
from torchtd.envs.finite.mdp import checked_limit
from torchtd.envs.gym.trust import is_own, layers
from torchtd.errors import UsageError, notice, unknown

LIMIT = "max_episode_steps"
_MAKES_OWN = LIMIT, "disable_env_checker"  # the keywords of `gymnasium.make` itself
_SPACES = "observation_space", "action_space"
_FROM_GYM = (
    "In its code, change `import gym` to `import gymnasium as gym`, and `from gym import` to `from "
    "gymnasium import`. Its older reset and step can stay."
)
MakeEnv = Callable[..., gymnasium.Env]


def find(reference: str, kwargs: dict[str, Any]) -> Any:
    """The registration that an id stands for, or what `module:name` or `file.py:name` does."""
    module, _, name = reference.rpartition(":")
    defined = user_code.names_in(module, f"the env {reference}", afresh=False) if module else {}
    registry = gymnasium.registry
    if name in registry:
        return registry[name]
    if name == "Taxi-v3":
        if kwargs.keys() - {*_MAKES_OWN, "render_mode"}:
            raise UsageError(
                "Gymnasium has retired Taxi-v3, and Taxi-v4 is the same only with default "
                "keywords. Ask for Taxi-v4 to use yours."
            )
        notice("Gymnasium has retired Taxi-v3; using Taxi-v4, which is the same MDP.")
        return registry["Taxi-v4"]
    versions = [spec for spec in registry.values() if spec.id == f"{name}-v{spec.version}"]
    if versions and not (module.endswith(".py") and name in defined):
        return max(versions, key=lambda spec: spec.version or 0)
    if name not in defined:
        if name in getattr(sys.modules.get("gym.envs.registration"), "registry", ()):
            raise UsageError(f"{name} is registered with the old gym package. {_FROM_GYM}")
        own = [
            key
            for key, value in defined.items()
            if getattr(value, "__module__", 0) == defined["__name__"]
        ]
        raise unknown("env", name, own or registry)
    return defined[name]


def keywords_of(creator: Any) -> tuple[Mapping[str, inspect.Parameter], bool]:
    """The parameters of a function or an entry point, and whether it may take others."""
    try:
        creator = load_env_creator(creator) if isinstance(creator, str) else creator
        parameters = inspect.signature(creator).parameters
    except (AttributeError, ImportError, TypeError, ValueError, gymnasium.error.Error):
        return {}, True  # Calling it will say what is wrong.
    return parameters, any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def check_keywords(name: str, creator: Any, kwargs: dict[str, Any]) -> None:
    """Refuse keywords that `creator` lacks, and text where it wants a switch."""
    parameters, takes_any = keywords_of(creator)
    for keyword, value in kwargs.items():
        if keyword not in parameters:
            if keyword not in _MAKES_OWN and not takes_any:
                raise unknown(f"{name} keyword", keyword, [*parameters, LIMIT])
        elif isinstance(parameters[keyword].default, bool) and isinstance(value, str):
            raise UsageError(f"{keyword} must be true or false without quotes, not {value!r}.")


def maker(name: str, source: EnvSpec | Callable[..., Any], kwargs: dict[str, Any]) -> MakeEnv:
    """A function of `render_mode` that makes one env under the time limit in `kwargs`."""
    own = {key: value for key, value in kwargs.items() if key not in _MAKES_OWN}
    limit, relimit = checked_limit(kwargs.get(LIMIT)), LIMIT in kwargs
    if limit and not isinstance(source, EnvSpec) and LIMIT in keywords_of(source)[0]:
        own[LIMIT] = limit  # or its default would still cut episodes short

    def make_env(render_mode: str | None = None) -> gymnasium.Env:
        rendering: dict[str, Any] = {}
        if render_mode and isinstance(source, EnvSpec):
            parameters, takes_any = keywords_of(source.entry_point)
            if takes_any or "render_mode" in parameters:
                rendering["render_mode"] = render_mode
        try:
            if isinstance(source, EnvSpec):
                env = gymnasium.make(source, disable_env_checker=True, **own | rendering)
            else:
                env = source(**own)
        except UsageError:
            raise
        except Exception as error:
            given = f" with {own}" if own else ""
            raise UsageError(f"Cannot make {name}{given}: {user_code.explain(error)}") from error
        for part in env, *(getattr(env, space, None) for space in _SPACES):
            require_gymnasiums(type(getattr(env, "unwrapped", env)).__name__, part)
        if not isinstance(env, gymnasium.Env):
            raise UsageError(
                f"{name} must return one gymnasium.Env, not {type(env).__name__}. A class of your "
                "own needs only to derive from that; its older reset and step can stay."
            )
        for space in _SPACES:
            if not isinstance(getattr(env, space, None), gymnasium.Space):
                raise UsageError(f"{name} needs an {space}, which is one of gymnasium.spaces.")
        if render_mode and not rendering:
            env.unwrapped.render_mode = render_mode
        return _with_limit(env, limit) if relimit else env

    return make_env


@contextlib.contextmanager
def spare(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    """Closes a copy that was made only to be looked at. Many a `close` fails before a `render`."""
    try:
        yield env
    finally:
        with contextlib.suppress(Exception):
            env.close()


def require_gymnasiums(name: str, thing: Any) -> None:
    """Refuse an env or a space of the old `gym` package."""
    if any(kind.__module__.partition(".")[0] == "gym" for kind in type(thing).__mro__):
        raise UsageError(f"{name} is written for the old gym package. {_FROM_GYM}")


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _with_limit(env: Any, limit: int | None) -> gymnasium.Env:
    """A newly made env, with `limit` in place of every time limit it came with."""
    *outer, env = layers(env)
    if is_own(env):
        env = env.with_limit(None)
    for wrapper in reversed(outer):
        if type(wrapper) is not TimeLimit:
            wrapper.env, env = env, wrapper
    return env if limit is None else TimeLimit(env, limit)


def digest(description: Any) -> str:
    """A short hash of plain data, in which a function counts by its code and what it captures."""

    def plain(thing: Any) -> Any:
        if inspect.iscode(thing):
            return [thing.co_code.hex(), thing.co_consts, thing.co_names]
        if inspect.isfunction(thing):
            data = [each for each in captured(thing) if not callable(each)]
            return [thing.__code__, thing.__defaults__, data]
        if isinstance(thing, functools.partial):
            return [thing.func, thing.args, thing.keywords]
        is_array = hasattr(type(thing), "tolist")
        return thing.tolist() if is_array else type(thing).__name__

    try:
        text = json.dumps(description, default=plain, skipkeys=True)
    except (RecursionError, ValueError):  # it holds something that holds itself
        text = json.dumps(description, default=name_of, skipkeys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def captured(function: Any) -> list[Any]:
    """What a function holds from the scopes around it, but for names that are not yet set."""
    return [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
