"""Copying an env that is already made, so that each copy acts as the original would.

`copy.deepcopy` does not. Its copy's lambdas still use the original, its constants are no longer
the ones that its code compares them with, and an array's views no longer follow the array.
"""

import copy
import dis
import gc
import io
import pickle
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CellType, CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium.utils import EzPickle

from torchtd.envs.gym.makers import captured
from torchtd.envs.gym.trust import layers
from torchtd.errors import UsageError

_CODE = FunctionType, type, ModuleType
_VALUES = int, float, str, bytes, tuple, type(None)
_OF_DATA = {"builtins", "abc", "collections", "functools", "types", "typing"}
_LIBRARIES = {"gymnasium", "numpy", "pandas", "torch", "torchtd", *sys.stdlib_module_names}
_MEMBERS = "__defaults__", "__kwdefaults__", "__dict__"


def copier(env: gymnasium.Env) -> Callable[[], gymnasium.Env]:
    """A function that gives copies of a made env, as it now is."""
    try:
        parts = reachable([env])
        shared = _named_by_code(parts, layers(env))
        tied = _tied_functions(env, parts, shared)
        try:
            return _Snapshot(env, tied, shared).load
        except Exception:
            if tied:
                raise
            pattern = copy.deepcopy(env)  # one that cannot be pickled may know how to copy itself
            return lambda: copy.deepcopy(pattern)
    except Exception as error:
        raise UsageError(
            f"Each learner needs its own copy of this env, and it cannot be copied: {error}. Pass "
            "a function that makes one, such as `lambda: gymnasium.make(...)`, in its place."
        ) from error


def reachable(roots: Iterable[Any], but: Iterable[Any] = ()) -> dict[int, Any]:
    """By id, all that the `roots` hold, however indirectly. It does not look inside code."""
    found, skipped, waiting = dict[int, Any](), {*map(id, but)}, list(roots)
    while waiting:
        if id(thing := waiting.pop()) not in found and id(thing) not in skipped:
            found[id(thing)] = thing
            waiting += gc.get_referents(thing) if _holds_data(cast(Any, type(thing))) else ()
    return found


@lru_cache(4096)
def _holds_data(kind: Any) -> bool:
    """Not code, or such as a logger or a stream, which lead to everything in the process."""
    modules = {*map(_package_of, kind.__mro__)} - _OF_DATA
    is_code = issubclass(kind, (*_CODE, FrameType, GeneratorType))
    return not is_code and modules.isdisjoint(sys.stdlib_module_names)


def _named_by_code(parts: dict[int, Any], envs: list[Any]) -> dict[int, Any]:
    """By id, what the env's code reaches through globals and classes, as every copy will."""
    found: dict[int, Any] = {}
    waiting = [each for each in parts.values() if isinstance(each, _CODE)]
    seen = {*map(id, waiting)}
    while waiting:
        if _package_of(code := waiting.pop()) in _LIBRARIES or isinstance(code, ModuleType):
            continue
        if isinstance(code, type):  # its constructor will not run again
            named = [*code.__bases__, *(it for key, it in vars(code).items() if key != "__init__")]
        else:
            named = [code.__globals__.get(name) for name in _loads(code.__code__, "LOAD_GLOBAL")]
            for module in [each for each in named if isinstance(each, ModuleType)]:
                named += map(vars(module).get, _loads(code.__code__, "LOAD_ATTR", "LOAD_METHOD"))
            if id(code) in parts and not {*map(id, named)}.isdisjoint(map(id, envs)):
                raise ValueError(f"{code.__name__} refers to the env itself")
        found |= (reached := reachable(named, but=envs))
        waiting += [it for key, it in reached.items() if isinstance(it, _CODE) and key not in seen]
        seen.update(reached)
    return found


def _package_of(code: Any) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]


@lru_cache(4096)
def _loads(code: CodeType, *opnames: str) -> frozenset[str]:
    own = (step.argval for step in dis.get_instructions(code) if step.opname in opnames)
    inner = (_loads(each, *opnames) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(own).union(*inner)


def _tied_functions(env: Any, parts: dict[int, Any], shared: dict[int, Any]) -> list[Any]:
    """The functions among the env's `parts` that lead back to it, or that keep state for it."""
    own = {key for key, part in parts.items() if not isinstance(part, (*_VALUES, *_CODE))}
    own -= shared.keys()
    classes = [kind for layer in layers(env) for kind in type(layer).__mro__]
    methods = tuple(f"{kind.__qualname__}." for kind in classes)
    tied: dict[int, Any] = {}
    for function in parts.values():
        if type(function) is FunctionType and id(function) not in shared:
            family, held = [function], dict[int, Any]()  # with the functions that it captures
            for each in family:
                reached = reachable([*captured(each), each.__defaults__, each.__kwdefaults__])
                new = [it for key, it in reached.items() if key not in held and it is not function]
                family += [it for it in new if type(it) is FunctionType and id(it) not in shared]
                held |= reached
            # What a method's inner function captures belongs to this one env.
            is_inner = function.__closure__ and function.__qualname__.startswith(methods)
            if is_inner or not own.isdisjoint(held):
                tied |= {id(each): each for each in family}
    return list(tied.values())


class _Snapshot(pickle.Pickler):
    """A pickle that stays in memory, and so can refer to code and to `shared` objects as they are.

    Each copy gets new `tied` functions, which capture the copy's own parts.
    """

    def __init__(self, env: gymnasium.Env, tied: list[Any], shared: dict[int, Any]) -> None:
        super().__init__(file := io.BytesIO())
        self._tied, self._shared, self._kept = tied, shared, dict[int, Any]()
        self._cells = {id(cell): cell for each in tied for cell in each.__closure__ or ()}
        held = {key: cell.cell_contents for key, cell in self._cells.items() if cell != CellType()}
        members = [(each, name, getattr(each, name)) for each in tied for name in _MEMBERS]
        self.dump((env, members, held))
        self._saved = file.getvalue()

    def persistent_id(self, thing: Any) -> int | None:
        if not (id(thing) in self._shared or isinstance(thing, _CODE)):
            return None
        self._kept[id(thing)] = thing
        return id(thing)

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, EzPickle):  # it would be made afresh, without the user's edits
            return object.__new__, (type(thing),), vars(thing), None, None, _set_attributes
        base = thing.base if type(thing) is np.ndarray and not thing.dtype.hasobject else None
        if type(base) is np.ndarray and base.flags.c_contiguous:
            offset = thing.ctypes.data - base.ctypes.data
            return np.ndarray, (thing.shape, thing.dtype, base, offset, thing.strides)
        return NotImplemented

    def load(self) -> gymnasium.Env:
        cells, kept = {key: CellType() for key in self._cells}, dict(self._kept)
        for each in self._tied:
            closure = tuple(cells[id(cell)] for cell in each.__closure__ or ())
            kept[id(each)] = FunctionType(each.__code__, each.__globals__, closure=closure)
        loader = _Loader(io.BytesIO(self._saved))
        loader.kept = kept
        env, members, held = loader.load()
        for member in members:
            setattr(*member)
        for key, value in held.items():
            cells[key].cell_contents = value
        return env


class _Loader(pickle.Unpickler):
    kept: dict[int, Any]

    def persistent_load(self, key: int) -> Any:
        return self.kept[key]


def _set_attributes(thing: Any, attributes: dict[str, Any]) -> None:
    vars(thing).update(attributes)
