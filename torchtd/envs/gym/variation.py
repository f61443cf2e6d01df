"""Sampling the copies of an env, to find those that its constructor makes differently."""

import contextlib
import inspect
import io
import os
import pickle
import random
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np

from torchtd.envs.gym.makers import MakeEnv, captured, spare
from torchtd.user_code import is_built_in

MOST_GIVEN = 64
# By whether the maker may vary: how many copies to give even if they hold the same, since it may
# keep what it draws in a global; the most to make; and the most seconds to spend on making them.
LIMITS = {False: (1, 8, 0.25), True: (8, 200, 1.5)}
_LIBRARIES = tuple(each.__path__[0] + os.sep for each in (gymnasium, np))
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_OPENED = FunctionType, ModuleType, type, gymnasium.Env


def sample_copies(make_env: MakeEnv, fewest: int, most: int = 2**62) -> Iterator[gymnasium.Env]:
    """The `fewest` new copies, then each that is unlike all before it. It closes them."""
    always, most_copies, seconds = LIMITS[may_vary(make_env)]
    seen, given = set[bytes | None](), 0
    for _ in range(min(most, most_copies)):
        began = time.perf_counter()
        with spare(_made_quietly(make_env)) as env:
            contents = _contents(env, own_data=True)
            seconds -= time.perf_counter() - began
            if given < max(always, fewest) or contents is None or contents not in seen:
                seen.add(contents)
                given += 1
                yield env
        if given == MOST_GIVEN or (seconds < 0 and given >= min(fewest, 2)):
            return


def may_vary(make_env: MakeEnv) -> bool:
    """Whether making a copy draws, takes entropy from the system, or changes what it can reach."""
    took_entropy = False

    def watch(frame: FrameType, *_: Any) -> None:
        """NumPy, too, gets its entropy through the `random` module."""
        nonlocal took_entropy
        took_entropy |= frame.f_globals is vars(random) or "urandom" in frame.f_code.co_names

    before, tracer = _contents(make_env), sys.gettrace()
    sys.settrace(watch)
    try:
        env = _made_quietly(make_env)
    finally:
        sys.settrace(tracer)
    with spare(env):
        return took_entropy or before is None or _contents(make_env) != before


def _made_quietly(make_env: MakeEnv) -> gymnasium.Env:
    with contextlib.redirect_stdout(_MutedThread(sys.stdout)):  # type: ignore[type-var]
        return make_env()


class _MutedThread:
    """A stream that drops what this thread writes while it is in place, and passes on the rest."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        is_muted = sys.stdout is self and threading.get_ident() == self._thread
        return len(text) if is_muted else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _contents(root: Any, own_data: bool = False) -> bytes | None:
    try:
        return Reach(root, own_data).contents
    except Exception:  # what cannot be pickled cannot be compared
        return None


class Reach(pickle.Pickler):
    """All the data that a function or an object refers to.

    That includes the state of the global generators. With `own_data` it includes no generator's,
    and nothing that is reached through a class.
    """

    def __init__(self, root: Any, own_data: bool = False) -> None:
        super().__init__(file := io.BytesIO())
        self._own_data = own_data
        self._waiting: list[Any] = [root]
        if not own_data:
            self._waiting += random.getstate(), np.random.get_state(legacy=False)
            if torch := sys.modules.get("torch"):
                self._waiting.append(torch.get_rng_state().numpy())
        while self._waiting:
            self.dump(self._waiting.pop())
        self.contents = file.getvalue()

    def reducer_override(self, thing: Any) -> Any:
        """Code is pickled as its id, and then what it refers to. So is an env, by its class, since
        one may pickle only its constructor's arguments."""
        if self._own_data and isinstance(thing, _GENERATORS):
            return int, (0,)
        if thing is int or not isinstance(thing, _OPENED):
            return NotImplemented
        self._waiting += self._referents(thing)  # once, as the pickler remembers what it has seen
        code = type(thing) if isinstance(thing, gymnasium.Env) else thing
        return int, (id(code.__code__ if inspect.isfunction(code) else code),)

    def _referents(self, thing: Any) -> list[Any]:
        if isinstance(thing, gymnasium.Env):
            unseeded = {"_np_random_seed": None} if self._own_data else {}
            return [type(thing), vars(thing) | unseeded]
        if inspect.isclass(thing):
            if self._own_data:
                return []
            making = [getattr(thing, name) for name in ("__init__", "__call__")]
            counts = [each for each in vars(thing).values() if isinstance(each, int | list)]
            return [*filter(inspect.isfunction, making), *counts]
        if inspect.ismodule(thing) or thing.__code__.co_filename.startswith(_LIBRARIES):
            return []
        if is_built_in(thing):
            return captured(thing)
        named = map(thing.__globals__.get, thing.__code__.co_names)
        return [*named, *captured(thing), thing.__defaults__]
