"""What the env's code meets in place of the outside world. Other threads get the real thing."""

import builtins
import logging
import operator
import sys
import time
import warnings
from collections.abc import Callable, Container
from functools import partial
from types import CodeType, ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import seeding
from numpy.random import Generator

from torchtd.envs.gym.extraction.continuous import Continuous
from torchtd.envs.gym.extraction.draws import KINDS, SCRIPTED, is_random
from torchtd.envs.gym.extraction.script import SIMULATE, Unnamed, script
from torchtd.envs.gym.extraction.thawing import Bag
from torchtd.envs.gym.extraction.unknown import (
    SEED,
    TIME,
    Question,
    Unknown,
    terms,
    unknown_attribute,
)

TWINS = "two of its generators have one seed, so they draw alike; use one generator for all draws"
RECORDED_SEED = unknown_attribute(SEED)  # what Gymnasium keeps beside a generator
_ROUNDERS = "floor", "ceil", "trunc", "rint", "round", "around", "clip", "maximum", "minimum"
_LOGGERS = frozenset({"debug", "info", "warn", "warning", "error", "exception", "critical", "log"})


class StandIn:
    """Refuses every use by the env, unless `call` says what calling it does."""

    def __init__(self, real: Any, name: str, call: Callable[..., Any] | None = None) -> None:
        vars(self).update(_real=real, _name=name, _call=call)

    def _use(self, action: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if script.inside() and not script.sampling:
            _refuse_to_follow(self._name)
        return action(self._real, *args, **options)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._real.__class__

    def __call__(self, *args: Any, **options: Any) -> Any:
        if self._call and script.inside():
            return self._call(*args, **options)
        return self._use(operator.call, *args, **options)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        if not script.inside() or (script.sampling and value is not time.sleep):
            return value
        if type(self._real) is not ModuleType:
            return self._use(getattr, name)
        is_error = isinstance(value, type) and issubclass(value, BaseException)
        if is_error or type(value) in (int, float, str):
            return value
        return _harmless(value, f"{self._real.__name__}.{name}")

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self._real)

    def __mro_entries__(self, _: Any) -> tuple[Any]:
        return (self._real,)


def _refuse_to_follow(name: str) -> None:
    script.refuse(
        f"it uses {name} as it runs, which cannot be followed exactly; work that out in __init__, "
        f"do it with plain Python or NumPy, or {SIMULATE}"
    )


def _forward(name: str) -> Callable[..., Any]:
    def method(stand_in: StandIn, *args: Any) -> Any:
        if name == "__bool__":  # which the real one need not define
            return stand_in._use(bool)
        return stand_in._use(operator.methodcaller(name, *args))

    return method


_USES = """bool len iter next contains getitem setitem delitem setattr enter exit index int float
    add radd sub rsub mul rmul truediv lt le gt ge eq or format str reduce_ex"""
for _name in _USES.split():
    setattr(StandIn, f"__{_name}__", _forward(f"__{_name}__"))


class Quiet(StandIn):
    """A logger. Steps taken out of order are not worth reporting."""

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        if script.inside() and name == "getLogger":
            return lambda *names: Quiet(value(*names), self._name)
        return _nothing if script.inside() and name in _LOGGERS else value


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _print(*values: Any, file: Any = None, **options: Any) -> None:
    if file is None or real_behind(file) in (sys.stdout, sys.stderr):
        return
    if not script.sampling:
        script.refuse("it prints to a file; take that out, or print only in render")
    print(*values, file=file, **options)


def _generator(kind: type, seed: Any = None) -> Any:
    """A generator with a fixed seed is no source of chance, so it stays real."""
    return SCRIPTED[kind] if is_random(seed) else KINDS[kind][1](seed)


def _own_generator(kind: type, seed: Any = None) -> Any:
    if type(seed) is Unknown and seed._shift == 0:
        if kind in script.seeded:
            script.refuse(TWINS)
        script.seeded += (kind,)
    return _generator(kind, seed)


def _gymnasium_generator(seed: Any = None) -> tuple[Any, Any]:
    return _generator(Generator, seed), RECORDED_SEED


_CLOCKS = time.time, time.perf_counter, time.monotonic, time.process_time, time.time_ns
_CALLS: list[tuple[Any, Callable[..., Any]]] = [
    *((make, partial(_own_generator, kind)) for kind, (_, make) in KINDS.items()),
    *((clock, partial(unknown_attribute, TIME)) for clock in _CLOCKS),
    (seeding.np_random, _gymnasium_generator),
    (print, _print),
    (warnings.warn, _nothing),
    (time.sleep, _nothing),
]
_KNOWN = {id(real): StandIn(real, real.__name__, call) for real, call in _CALLS}
_KNOWN |= {id(real): Quiet(real, "a logger") for real in (logging, gymnasium.logger)}


def known(value: Any) -> StandIn | None:
    """The stand-in that does a harmless version of what `value` does, if there is one."""
    is_logger = issubclass(type(value), logging.Logger)
    return Quiet(value, "a logger") if is_logger else _KNOWN.get(id(value))


def is_silencer(stand_in: Any) -> bool:
    """Whether it only keeps the env from printing, logging or sleeping."""
    kind = type(stand_in)
    return kind is Quiet or (
        kind is StandIn and (stand_in._real is time or stand_in._call in (_print, _nothing))
    )


def _harmless(value: Any, name: str) -> StandIn:
    stand_in = known(value)
    return StandIn(value, name) if stand_in is None else stand_in


def importer(foreign: Container[str], callers: Container[CodeType]) -> Callable[..., Any]:
    """An `__import__` that gives the `callers` stand-ins for the `foreign` modules."""
    real = builtins.__import__

    def import_(name: str, *args: Any, **options: Any) -> Any:
        if not (name in foreign and script.inside() and sys._getframe(1).f_code in callers):
            return real(name, *args, **options)
        if name not in sys.modules and not script.sampling:
            _refuse_to_follow(name)
        return _harmless(real(name, *args, **options), name)

    return import_


class _Builtin(type):
    """Passes for a builtin type, but lets through the values that are being followed."""

    real: type

    def __call__(cls, /, *args: Any, **options: Any) -> Any:
        if len(args) == 1 and not options:
            real, kind = cls.real, type(args[0])
            if real is type:
                return args[0].__class__
            if kind is Unknown and real is not bool:
                return args[0]._derive_or_fail()
            if kind is Continuous and real is float:
                return args[0].item()
            if kind is Bag and real is set:  # whose order is as unknown as the original's
                return args[0].copy()
            if kind is Question and real is bool:
                return args[0]
        return cls.real(*args, **options)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.real)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind.real if type(kind) is _Builtin else kind, cls.real)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return hash(cls.real)


def _summary(real: Callable[..., Any]) -> Callable[..., Any]:
    def summarise(*args: Any, **options: Any) -> Any:
        if args and type(args[0]) is Unknown and options.keys() <= {"dtype"}:
            return args[0]._derive_or_fail(*args[1:])
        return real(*args, **options)

    return summarise


def _by_name(real: Callable[..., Any]) -> Callable[..., Any]:
    def look_up(owner: Any, name: str, *default: Any) -> Any:
        if type(owner) in (Unknown, Question):
            owner._need()
        if script.inside() and terms.named is not None and name not in terms.named:
            script.stop(Unnamed())
        return real(owner, name, *default)

    return look_up


class _Entrywise:
    """Applies a NumPy function to each draw in an array, so that it gives NumPy's numbers."""

    def __init__(self, real: Callable[..., Any]) -> None:
        self._real = real

    def __call__(self, *args: Any, **options: Any) -> Any:
        arrays = [each for each in args if type(each) is np.ndarray and each.dtype.hasobject]
        if not (arrays and any(Continuous in map(type, array.flat) for array in arrays)):
            return self._real(*args, **options)
        result = np.frompyfunc(partial(self._real, **options), len(args), 1)(*args)
        return result if Continuous in map(type, result.flat) else result.astype(float)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _NumPy:
    """NumPy, with a few functions that take stand-ins as the real ones take values."""

    array, asarray = (staticmethod(_summary(real)) for real in (np.array, np.asarray))

    def __getattr__(self, name: str) -> Any:
        real = getattr(np, name)
        return vars(self).setdefault(name, _Entrywise(real) if name in _ROUNDERS else real)


def numpy_cast(value: Any) -> Any:
    """What takes the place of a global that is NumPy or one of those functions; else None."""
    if value is np:
        return _NumPy()
    return _summary(value) if value is np.array or value is np.asarray else None


def _cast(real: type) -> _Builtin:
    bases = () if real in (bool, type) else (real,)
    return _Builtin(real.__name__, bases, {"real": real, "dtype": np.dtype(real)})


# Put among a module's globals, these hide the builtins of the same names.
CASTS: dict[str, Any] = {
    **{real.__name__: _cast(real) for real in (int, float, bool, type, list, tuple, dict, set)},
    **{real.__name__: _summary(real) for real in (len, sum, sorted)},
    **{real.__name__: _by_name(real) for real in (getattr, hasattr)},
}


def real_behind(value: Any) -> Any:
    """What a stand-in stands for. Anything else is itself."""
    if issubclass(type(value), StandIn):
        return value._real
    return value.real if type(value) is _Builtin else np if type(value) is _NumPy else value
