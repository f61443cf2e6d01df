"""The env as it is walked: without the wrappers that only look on or count its steps."""

import io
import socket
import subprocess
import threading
from multiprocessing.process import BaseProcess
from typing import Any

import gymnasium
from gymnasium import wrappers

from torchtd.envs.gym import trust
from torchtd.envs.gym.extraction.reading import read
from torchtd.envs.gym.extraction.script import Refusal
from torchtd.envs.gym.extraction.survey import Survey
from torchtd.envs.gym.extraction.unknown import NEVER

_BYSTANDERS = wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.RecordEpisodeStatistics
_RESOURCES = io.IOBase, socket.socket, subprocess.Popen, BaseProcess, threading.Thread


def unwrapped(env: Any, indirect: bool = False) -> tuple[gymnasium.Env, int, Survey]:
    """Takes wrappers off a newly made env. Returns it, their time limit, and a survey of it."""
    before = trust.layers(env)
    limit, outer, is_unseen = NEVER, None, True
    for layer in before:
        for name, value in vars(layer).items():
            if issubclass(type(value), _RESOURCES):
                raise Refusal(
                    f"{type(layer).__name__}.{name} holds a {type(value).__name__}, so it may "
                    "depend on the outside world; if it does not, keep that out of the env"
                )
        is_idle = type(layer) is wrappers.PassiveEnvChecker or (
            is_unseen and type(layer) in _BYSTANDERS
        )
        if is_idle and not {"step", "reset"} & vars(layer).keys():
            limit = min(limit, getattr(layer, "_max_episode_steps", NEVER))
            env = layer.env if outer is None else env
            if outer is not None:
                outer.env = layer.env
        else:  # a user's wrapper may act on a truncation, so the limits within it are walked
            outer, is_unseen = layer, is_unseen and type(layer).__module__.startswith("torchtd.")
    _swap_blackjack(env)
    survey, after = Survey(env, indirect), trust.layers(env)
    for layer in before[:-1]:
        if id(layer) in survey.objects and not any(layer is each for each in after):
            raise Refusal(
                f"it looks at its own wrapper {type(layer).__name__}; count what it needs in "
                "attributes of its own"
            )
    return env, limit, survey


def _swap_blackjack(env: gymnasium.Env) -> None:
    """Its hands are too many to walk, so its model stands in, unless a wrapper looks at them."""
    *outer, base = trust.layers(env)
    if outer and f"{type(base).__module__}:{type(base).__name__}" == trust.BLACKJACK:
        model: Any = trust.model_of(base, vouched=False)[0]
        if model:
            outer[-1].env = model.fresh()
            survey = Survey(env)
            lost = {*dir(base)} - {*dir(model)}
            if survey.indirect or any(lost & read(code).names for code in survey.own_code):
                outer[-1].env = base
