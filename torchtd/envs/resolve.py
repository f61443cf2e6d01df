"""From whatever a user calls an env to one description of the task, with its model if known."""

import copy
import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from torchtd.envs import ways
from torchtd.envs.finite import textbook
from torchtd.envs.finite.mdp import MDP
from torchtd.envs.given import with_rows_for
from torchtd.envs.gym import makers, outside, trust
from torchtd.envs.gym.copying import copier
from torchtd.envs.gym.makers import LIMIT, check_keywords, digest, maker
from torchtd.envs.met import MOST_LAID_OUT
from torchtd.envs.resolved import ResolvedEnv
from torchtd.envs.ways import Wishes
from torchtd.errors import UsageError
from torchtd.settings import SETTINGS
from torchtd.settings.values import Settings, as_json

__all__ = ["ResolvedEnv", "env_id_of", "env_of", "resolve"]

CACHE_SIZE = 16
_built_in: dict[str, ResolvedEnv] = {}


def resolve(
    env: Any,
    env_kwargs: Mapping[str, Any] | None = None,
    *,
    bins: Any = None,
    action_mask: bool = False,
    trust_model: bool = False,
    model: str = "auto",
    start: Any = None,
    progress: bool = False,
    most_rows: int = MOST_LAID_OUT,
    tabular: bool = True,
) -> ResolvedEnv:
    """`env` is anything that `train` takes. A space of up to `most_rows` values is laid out.

    Unless `tabular`, a simulator needs no bins, and its `observations` stand for nothing.
    """
    if not isinstance(env_kwargs, Mapping | None):
        raise UsageError(f"env_kwargs must map keywords to values; got {env_kwargs!r}.")
    model = SETTINGS["model"].checked(model)
    wishes = Wishes(bins, action_mask, trust_model, model, most_rows, tabular, progress)
    found = _find(env, dict(env_kwargs or {}), wishes)
    if model == "required" and not found.in_kernel:
        raise UsageError(f"{found.name} has no exact model, because {found.reason}.")
    if start is not None:
        if found.mdp is None:
            raise UsageError(
                f"start needs a finite model, and {found.name} runs {found.path}. Choose the "
                "start in the env's own reset."
            )
        mdp = found.mdp.with_start(start)
        found = replace(found, mdp=mdp, make_env=mdp.fresh)
    return found


def env_of(settings: Settings, progress: bool = False) -> ResolvedEnv:
    # A table that the user gives has a row for every value, however many there are.
    tables = {name: vars(settings).get(name) for name in ("init", "policy", "behavior")}
    shapes = [
        [len(each)] if type(each) is list else getattr(each, "shape", ())
        for each in tables.values()
    ]
    found = resolve(
        settings.env,
        settings.env_kwargs,
        bins=settings.bins,
        action_mask=settings.action_mask,
        trust_model=settings.trust_model,
        model=settings.model,
        start=settings.start,
        progress=progress,
        most_rows=max([MOST_LAID_OUT, *itertools.chain(*shapes)]),
    )
    observations = found.observations
    for name, table in tables.items():
        observations = with_rows_for(observations, table, found.actions, name != "init")
    return (
        found if observations is found.observations else replace(found, observations=observations)
    )


def env_id_of(given: Settings, env: ResolvedEnv) -> str | None:
    """The id that makes the env again from what can be saved, if there is one."""
    if not isinstance(given.env, str) or env.name not in gymnasium.registry:
        return None
    if repr(as_json(given.env_kwargs)) != repr(given.env_kwargs):
        return None
    return given.env if ":" in given.env else env.name


def _find(env: Any, kwargs: dict[str, Any], wishes: Wishes) -> ResolvedEnv:
    if _is_map(env):
        check_keywords("map", MDP.from_map, kwargs)
        limit = {LIMIT: kwargs.pop(LIMIT)} if LIMIT in kwargs else {}
        found = _from_instance(MDP.from_map(env, **kwargs), limit, wishes)
        reason = "it is a text map" if found.mdp else found.reason
        return replace(found, name=os.fspath(env), reason=reason)
    if isinstance(env, str):
        env = makers.find(env, kwargs)
    makers.require_gymnasiums(type(getattr(env, "unwrapped", env)).__name__, env)
    if isinstance(env, EnvSpec):
        return _from_spec(env, kwargs, wishes)
    if isinstance(env, VectorEnv):
        if kwargs or wishes.trust_model:
            setting = "env_kwargs" if kwargs else "trust_model"
            raise UsageError(f"{setting} does not apply to a VectorEnv, which is stepped as it is.")
        return ways.of_vector_env(env, wishes)
    if isinstance(env, gymnasium.Env):
        return _from_instance(env, kwargs, wishes)
    if callable(env):
        check_keywords(makers.name_of(env), env, kwargs)
        found = ways.of_maker(None, maker(makers.name_of(env), env, kwargs), wishes)
        # A simulator is known by what it computes, however it was made.
        return (
            found if found.simulator else replace(found, signature=digest([found.signature, env]))
        )
    if isinstance(mdp := getattr(getattr(env, "record", env), "mdp", None), MDP):
        return _from_instance(mdp, kwargs, wishes)
    raise UsageError(
        "env must be a Gymnasium id, a map's path, an env or a function that makes one, a "
        f"VectorEnv, a torchtd.MDP or a fit; got {type(env).__name__}."
    )


def _is_map(env: Any) -> bool:
    if not isinstance(env, str):
        return isinstance(env, os.PathLike)
    if env.endswith(".py"):
        raise UsageError(f"Name the env in that file too, as in {env}:MyEnv.")
    return env not in gymnasium.registry and (env.lower().endswith(".txt") or os.path.isfile(env))


def _from_spec(spec: EnvSpec, kwargs: dict[str, Any], wishes: Wishes) -> ResolvedEnv:
    key = _cache_key(spec, kwargs, wishes)
    if key in _built_in:
        return _built_in[key]
    check_keywords(spec.id, spec.entry_point, kwargs)
    if key is None:
        repeatable = spec.entry_point in trust.CLASSIC and not spec.additional_wrappers
        return ways.of_maker(spec.id, maker(spec.id, spec, kwargs), wishes, repeatable)
    make_env = maker(spec.id, *copy.deepcopy((spec, kwargs)))
    if len(_built_in) >= CACHE_SIZE:
        _built_in.clear()
    found = ways.of_maker(spec.id, make_env, wishes, repeatable=True)
    return _built_in.setdefault(key, found) if found.source == "model" else found


def _cache_key(spec: EnvSpec, kwargs: dict[str, Any], wishes: Wishes) -> str | None:
    """All that decides a built-in env's model, or None where something else might."""
    merged, entry = spec.kwargs | kwargs, str(spec.entry_point)
    if entry in trust.TOY_TEXT:
        known = not trust.patch_in(load_env_creator(entry), entry)
    else:
        known = entry.startswith(f"{textbook.__name__}:")
    unfixed_map = merged.get("desc") is None and merged.get("map_name", "4x4") not in ("4x4", "8x8")
    if not known or unfixed_map or spec.additional_wrappers:
        return None
    try:
        return json.dumps([spec.id, entry, spec.max_episode_steps, merged, wishes])
    except TypeError:
        return None


def _from_instance(env: gymnasium.Env, kwargs: dict[str, Any], wishes: Wishes) -> ResolvedEnv:
    if extra := sorted(kwargs.keys() - {LIMIT}):
        raise UsageError(f"This env is already made, so it cannot take {extra}; leave them out.")
    name = outside.name_of(env)
    known, reason = trust.model_of(env, wishes.trust_model, wishes.action_mask)
    is_sure = reason != trust.VOUCHED and (known is env or isinstance(known, MDP))
    if known and is_sure and wishes.allow(known):
        known = known.with_limit(kwargs[LIMIT]) if LIMIT in kwargs else known
        return ways.of_known(name, known, known.fresh, reason, wishes)
    return ways.of_maker(name, maker(name, copier(env), kwargs), wishes, repeatable=True)
