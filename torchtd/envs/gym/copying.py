"""Copying an env that is already made, so that no copy reads or changes the original."""

import copy
import gc
import io
import pickle
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, CellType, FunctionType, ModuleType
from typing import Any

import gymnasium

from torchtd.envs.gym.makers import captured
from torchtd.envs.gym.trust import layers
from torchtd.errors import UsageError

_MEMBERS = "__defaults__", "__kwdefaults__", "__dict__"


def copier(env: gymnasium.Env) -> Callable[[], gymnasium.Env]:
    """A function that gives copies of a made env, as it now is.

    `copy.deepcopy` shares functions with the original, such as a lambda that uses `self`. Those
    that lead back to the env are made again, around the copy.
    """
    try:
        memo: dict[int, Any] = {}
        pattern = copy.deepcopy(env, memo)
        tied = _tied_functions(env, memo[id(memo)])
        if tied:
            pattern, tied = _copy_with(env, tied)
            _require_apart(env, tied)
    except Exception as error:
        raise UsageError(
            f"Each learner needs its own copy of this env, and it cannot be copied: {error}. Pass "
            "a function that makes one, such as `lambda: gymnasium.make(...)`, in its place."
        ) from error
    return lambda: _copy_with(pattern, tied)[0]


def _tied_functions(env: gymnasium.Env, parts: list[Any]) -> list[Any]:
    """Those that the env's `parts` hold, and that refer to one of them or keep state for it."""
    own = {*map(id, parts)}
    classes = [kind for layer in layers(env) for kind in type(layer).__mro__]
    methods = tuple(f"{kind.__qualname__}." for kind in classes)
    waiting, seen, tied = gc.get_referents(*parts), set[int](), []
    while waiting:
        held = waiting.pop()
        if type(held) not in (FunctionType, BuiltinMethodType) or id(held) in seen:
            continue
        seen.add(id(held))
        # What a method's inner function captures belongs to this one env.
        is_inner = getattr(held, "__closure__", None) and held.__qualname__.startswith(methods)
        if is_inner or not own.isdisjoint(map(id, reached := [*_reached(held)])):
            tied.append(held)
            waiting += _reached(held) if is_inner else reached
    return tied


def _reached(function: Any) -> Iterator[Any]:
    """All the data that it refers to, however indirectly."""
    waiting, seen = [function], {id(function)}
    while waiting:
        yield (thing := waiting.pop())
        if type(thing) is FunctionType:
            named = map(thing.__globals__.get, thing.__code__.co_names)
            referents = [*named, *captured(thing), thing.__defaults__, thing.__kwdefaults__]
        else:
            referents = [] if isinstance(thing, type | ModuleType) else gc.get_referents(thing)
        waiting += {id(each): each for each in referents if id(each) not in seen}.values()
        seen.update(map(id, referents))


def _copy_with(env: gymnasium.Env, tied: list[Any]) -> tuple[gymnasium.Env, list[Any]]:
    """A deep copy in which the `tied` functions are copied too, and their copies.

    It goes through a pickle, because `copy.deepcopy` cannot be told to replace a function.
    """
    if not tied:
        return copy.deepcopy(env), []
    functions = [each for each in tied if type(each) is FunctionType]
    cells = {id(cell): (cell, CellType()) for each in functions for cell in each.__closure__ or ()}
    code: dict[int, Any] = {}  # what takes the place of each function, class and module
    for each in functions:
        closure = tuple(cells[id(cell)][1] for cell in each.__closure__ or ())
        code[id(each)] = FunctionType(each.__code__, each.__globals__, closure=closure)

    class Saver(pickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            if not isinstance(thing, FunctionType | type | ModuleType):
                return None
            code.setdefault(id(thing), thing)
            return id(thing)

    class Loader(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return code[number]

    filled = [pair for pair in cells.values() if pair[0] != CellType()]
    members = [(each, name, getattr(each, name)) for each in functions for name in _MEMBERS]
    Saver(file := io.BytesIO()).dump((env, tied, members, [old.cell_contents for old, _ in filled]))
    env, tied, members, contents = Loader(io.BytesIO(file.getvalue())).load()
    for member in members:
        setattr(*member)
    for (_, cell), value in zip(filled, contents, strict=True):
        cell.cell_contents = value
    return env, tied


def _require_apart(env: gymnasium.Env, copied: list[Any]) -> None:
    """A function may still reach the original, through a global."""
    originals = {*map(id, layers(env))}
    for function in copied:
        if not originals.isdisjoint(map(id, _reached(function))):
            raise ValueError(f"{function.__name__} refers to the env itself")
