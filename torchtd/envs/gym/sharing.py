"""Whether the copies of an env share their state, as they do if it is in a global or the class."""

import itertools
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from random import Random

import gymnasium

from torchtd.envs.gym.generators import GlobalGenerators
from torchtd.envs.gym.makers import spare
from torchtd.envs.gym.masks import random_legal_action
from torchtd.envs.gym.trust import is_gymnasiums
from torchtd.envs.resolved import ResolvedEnv
from torchtd.envs.spaces import key_of

# The steps in each of a copy's turns. They lengthen because a change of turn is slow.
_TURNS: tuple[int, ...] = 1, 1, 1, 1, 4, 8, 16, 32, 64
_TRIAL_SECONDS = 0.3  # costly steps leave out the longer turns
# The trials in which the other copy plays too. Neither chance nor a cycle follows this pattern.
_OTHER_PLAYS = [digit == "1" for digit in "0100110101110010000111101"]


def copies_share_state(task: ResolvedEnv) -> bool:
    """Whether what one copy shows depends, trial after trial, on whether another is stepped."""
    assert task.make_env
    shared = False
    # Only making a copy can raise here, and training will meet that error too.
    with suppress(Exception), spare(task.make_env()) as env, spare(task.make_env()) as other:
        shared = not is_gymnasiums(type(env.unwrapped).step) and _interferes(task, env, other)
    return shared


def _interferes(task: ResolvedEnv, env: gymnasium.Env, other: gymnasium.Env) -> bool:
    shown: dict[bool, list[Hashable]] = {}
    turns, deadline = _TURNS, time.thread_time() + _TRIAL_SECONDS
    for other_plays in _OTHER_PLAYS:
        results: list[Hashable] = []
        own_steps, own_generators = _play(task, env, 0), GlobalGenerators([0])
        other_steps, other_generators = _play(task, other, 1), GlobalGenerators([0])
        for turn, length in enumerate(turns, 1):
            with own_generators:
                results += itertools.islice(own_steps, length)
            if other_plays:
                with other_generators:
                    list(itertools.islice(other_steps, length + 1))  # to get out of step
            if not shown and time.thread_time() > deadline:
                turns = turns[:turn]
                break
        if shown.setdefault(other_plays, results) != results or shown.get(True) == shown[False]:
            return False
    return True


def _play(task: ResolvedEnv, env: gymnasium.Env, seed: int) -> Iterator[Hashable]:
    """Each step's result, under legal actions that `seed` chooses.

    An error is a result too, because shared state is a common cause of one.
    """
    chooser, ended = Random(seed), True
    while True:
        try:
            if ended:
                info = env.reset(seed=0)[1]
            *result, info = env.step(random_legal_action(info, task.actions, task.masked, chooser))
            ended = bool(result[2] or result[3])
        except Exception as error:
            result, ended = [type(error)], True
        yield key_of(result) or repr(result)
