"""All that an env's code can reach: each slot that may hold state, and each way out of Python.

Only the attributes that some reachable code names are followed, unless the survey is `indirect`,
as it is for an env that can reach them without naming them.
"""

import builtins
import contextlib
import dataclasses
import enum
import importlib
import inspect
import operator
import sys
import types
from collections import Counter, defaultdict, deque
from functools import cached_property, partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import seeding
from numpy.random import Generator

from torchtd.envs.gym.extraction import libraries, slots, standins
from torchtd.envs.gym.extraction.continuous import Continuous
from torchtd.envs.gym.extraction.draws import KINDS, SCRIPTED, Scripted
from torchtd.envs.gym.extraction.libraries import Origin, origin_of_class, origin_of_module
from torchtd.envs.gym.extraction.reading import ANNOTATIONS, Reading, nested, read
from torchtd.envs.gym.extraction.script import script
from torchtd.envs.gym.extraction.slots import ABSENT, ATOMS, CONTAINERS, Namespace, Slot
from torchtd.envs.gym.extraction.standins import StandIn
from torchtd.envs.gym.extraction.unknown import Question, Unknown
from torchtd.envs.gym.trust import layers
from torchtd.envs.spaces import Codec

MOST_SLOTS, MOST_FUNCTIONS = 200_000, 1500
# Gymnasium fills these when an env or a space first draws.
_SEEDING = {"_np_random": SCRIPTED[Generator], "_np_random_seed": standins.RECORDED_SEED}
_GLOBAL_NUMPY = np.random.mtrand._rand
_UNBOUND_DRAWS = np.random.seed, np.random.sample, np.random.ranf
# Ways to read or to assign an attribute without naming it, as values and as names in the code.
_READERS = getattr, hasattr, vars, dir, operator.attrgetter, operator.methodcaller
_READERS += dataclasses.asdict, dataclasses.astuple  # type: ignore[assignment]
_READER_NAMES = frozenset({"vars", "dir", "__dict__", "__getattribute__", "__getstate__"})
_WRITER_NAMES = frozenset({"setattr", "delattr", "__setattr__", "__delattr__"})
_TYPE_TESTS = type, hasattr, operator.is_, operator.is_not  # which no stand-in can see
_PLAIN_FACTORIES = bool, int, float, str, tuple, list, dict, set, defaultdict
_FILLERS = "zeros", "ones", "full"
_METHODS = types.MethodType, types.BuiltinMethodType, types.MethodWrapperType


class Survey:
    """From `reset` and `step`. It only looks: `patches` and `casts` say what to put where."""

    def __init__(self, env: gymnasium.Env, indirect: bool = False) -> None:
        # In use; foreign ones too.
        self.names = {*_SEEDING, "reset", "step", "env", "spaces", "feature_space"}
        self.stored: set[str] = set()
        self.loaded: set[str] = set()
        self.readings: dict[types.CodeType, Reading] = {}
        self.own_functions: list[types.FunctionType] = []  # the user's, as is the next
        self.own_code: set[types.CodeType] = set()
        # Whether that code can read, or assign to, attributes that it does not name.
        self.indirect = self.assigns_any = indirect
        self.sees_types = self.matches_containers = False
        self.slots: list[Slot] = []
        self.namespaces: list[Namespace] = []
        self.patches: list[tuple[Slot, Any]] = []
        self.casts: list[tuple[Slot, Any]] = []
        self.objects: dict[int, Any] = {}  # all that can be told apart by identity
        self.mentions: Counter[int] = Counter()  # how many references each has
        self.classes: set[type] = set()
        self.generators: dict[int, Scripted] = {}
        self.record: dict[str, list[Any]] = defaultdict(list)  # all that was seen, by label
        self._layers = {kind for layer in layers(env) for kind in type(layer).__mro__}
        self._fences: dict[int, StandIn] = {}
        self._foreign_imports: set[str] = set()
        self._known: set[tuple[int, str]] = set()
        self._first_seen: dict[int, tuple[str, int]] = {}
        self._queue: deque[Slot] = deque()

        self._visit((env,), slots.fixed("the env", None))
        self.slot_in(Namespace(seeding, vars(seeding), "seeding.", None, Origin.PURE), "np_random")
        while self._queue:
            while self._queue:
                self._scan(self._queue.popleft())
            for space in self.namespaces:
                for name in [name for name in space.names if self._is_reached(space, name)]:
                    self.slot_in(space, name)
        # `is int` must find the real one.
        readings = [self.readings[code] for code in self.own_code]
        compared = {name for each in readings if each.identities for name in each.names} - {"type"}
        self.casts = [
            (slot, cast)
            for slot, cast in self.casts
            if not (slot.name in compared and isinstance(cast, type))
        ]
        if self._foreign_imports:
            hook = standins.importer(self._foreign_imports, self.readings)
            space = Namespace(builtins, vars(builtins), "", None, Origin.PURE)
            self.patches.append((space.slot("__import__"), hook))

    def differences(self, record: dict[str, list[Any]]) -> set[str]:
        """The labels of the slots that hold something else in the `record` of another copy."""
        return {label for label, seen in self.record.items() if record.get(label) != seen}

    def may_assign(self, slot: Slot) -> bool:
        return not slot.fixed and self.may_assign_to(slot.name)

    def may_assign_to(self, name: str | None) -> bool:
        return name in self.stored or self.assigns_any or self.indirect

    def is_read(self, label: str) -> bool:
        """False for an attribute that is only ever assigned."""
        owner, _, name = label.partition("[")[0].rpartition(".")
        return self.indirect or owner in ("", "SimpleNamespace") or name in self.loaded

    def gives_constant(self, factory: Any) -> bool:
        """Whether a defaultdict's factory surely makes the same thing at each call."""
        if type(factory) is not types.FunctionType:
            return any(factory is kind for kind in _PLAIN_FACTORIES)
        code = factory.__code__
        cells = [slots.in_cell(cell, "").read() for cell in factory.__closure__ or ()]
        names = {name for own in nested(code) for name in own.co_names}
        # Each name is a global, or an attribute of the env or of NumPy.
        envs = [each for each in cells if isinstance(each, gymnasium.Env)]
        scopes = [factory.__globals__, vars(builtins), dict.fromkeys(_FILLERS, np.zeros)]
        values = [each for each in cells if not isinstance(each, gymnasium.Env)]
        for name in names:
            found = [scope[name] for scope in scopes if name in scope]
            found += [inspect.getattr_static(env, name) for env in envs if name in dir(env)]
            values += found or [ABSENT]
        return not any(map(self.may_assign_to, (*names, *code.co_freevars))) and all(
            (type(value) in ATOMS and value is not ABSENT)
            or any(value is kind for kind in (*_PLAIN_FACTORIES, np, np.zeros))
            for value in map(standins.real_behind, (*values, *(factory.__defaults__ or ())))
        )

    def slot_in(self, space: Namespace, name: str) -> Slot | None:
        """The slot, if it is new."""
        if (id(space.owner), name) in self._known:
            return None
        self._known.add((id(space.owner), name))
        return self._add(space.slot(name))

    def _add(self, slot: Slot) -> Slot:
        if len(self.slots) > MOST_SLOTS or len(self.readings) > MOST_FUNCTIONS:
            script.refuse(
                f"it reaches too much code or data to follow, as in {slot.label}; keep large "
                "tables in NumPy arrays"
            )
        self.slots.append(slot)
        self._queue.append(slot)
        return slot

    def _is_reached(self, space: Namespace, name: str) -> bool:
        if (id(space.owner), name) in self._known or type(name) is not str:
            return False
        value = space.names[name]
        if name.startswith("__") and name.endswith("__"):
            if name == "__match_args__":  # a class pattern reads these
                self.names.update(value)
                self.loaded.update(value)
            is_method = space.is_class and isinstance(value, types.FunctionType | staticmethod)
            if not is_method or name in ANNOTATIONS:
                return False
            if name == "__init__":
                return space.owner not in self._layers
            return space.origin is Origin.USER or name in ("__call__", "__getattr__")
        if space.is_module and space.origin is Origin.PURE and type(value) is types.ModuleType:
            # Not what a library itself imports.
            is_part = value.__name__.startswith(space.prefix)
            return is_part and name in self.names
        is_open = space.origin is Origin.USER or space.prefix in ("random.", "numpy.random.")
        is_instance = not (space.is_class or space.is_module)
        return name in self.names or (self.indirect and (is_open or is_instance))

    def _scan(self, slot: Slot) -> None:
        value = slot.read()
        is_unset = type(value) in (int, type(None), Unknown, Scripted)
        if slot.name in _SEEDING and is_unset and not isinstance(slot.owner, type):
            self.record[slot.label].append(Generator)
            replaced = _SEEDING[slot.name]
        elif slot.name is None and type(value) is list:
            replaced = self._visit_all(value, slot)
        else:
            if type(value) is str:  # as for get_wrapper_attr(self.name)
                self.names.add(value)
                self.loaded.add(value)
            replaced = self._visit(value, slot)
        if replaced is not value:
            self.patches.append((slot, replaced))

    def _visit_all(self, values: Any, slot: Slot) -> Any:
        kinds = tuple(map(type, values))
        if ATOMS.issuperset(kinds):
            self.record[slot.label].append((kinds, tuple(values)))
            return values
        self.record[slot.label].append(len(kinds))
        replaced = [self._visit(value, slot) for value in values]
        return values if all(map(operator.is_, values, replaced)) else replaced

    def _visit(self, value: Any, slot: Slot) -> Any:
        """Record the value and queue its slots. Returns what the env is to meet in its place."""
        kind, record = type(value), self.record[slot.label]
        if kind in CONTAINERS or kind is np.ndarray:
            if self._is_new(value, slot, kind):
                self._visit_container(value, slot)
            return value
        if kind in (tuple, frozenset) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            record.append(kind.__name__)
            self._visit_class(kind, slot)
            replaced = self._visit_all(value, slot)
            return value if replaced is value else getattr(kind, "_make", kind)(replaced)
        if kind in ATOMS or issubclass(kind, np.dtype):
            record.append((kind, value))
            return value
        if kind in (slice, Continuous, Unknown, Question):
            record.append(repr(value) if kind is slice else object())
            return value
        if kind is Scripted or kind in KINDS:
            record.append(value.__class__)
            return self._scripted(value)
        if (stand_in := standins.known(value)) is not None:
            record.append(stand_in._name)
            return self._pin(stand_in)
        if any(value is draw for draw in _UNBOUND_DRAWS):
            return self._visit(getattr(_GLOBAL_NUMPY, value.__name__, _GLOBAL_NUMPY.random), slot)
        if kind in _METHODS and not isinstance(value.__self__, types.ModuleType | None):
            return self._visit_method(value, slot)
        if libraries.is_foreign(value):
            return self._fence(value, slot)
        self.sees_types |= any(value is test for test in _TYPE_TESTS)
        self.indirect |= any(value is reader or kind is reader for reader in _READERS)
        self.assigns_any |= value is setattr or value is delattr
        if isinstance(value, type):
            record.append(value.__qualname__)
            self._visit_class(value, slot)
        elif self._is_new(value, slot, _mark(value)):
            self._visit_object(value, slot)
        return value

    def _visit_fixed(self, value: Any, slot: Slot) -> None:
        """For what is held where it can be neither replaced nor swapped for a copy."""
        if self._visit(value, slots.fixed(slot.label, slot)) is not value:
            script.refuse(
                f"{slot.label} holds {value!r} where it cannot be followed; call that from a "
                "method instead"
            )

    def _is_new(self, value: Any, slot: Slot, mark: Any) -> bool:
        identity, record = id(value), self.record[slot.label]
        self.mentions[identity] += 2 if slot.fixed else 1
        if identity in self._first_seen:
            record.append(self._first_seen[identity])
            return False
        self._first_seen[identity] = slot.label, len(record)
        self.objects[identity] = value
        record.append(mark)
        return True

    def _pin(self, value: Any) -> Any:
        return self.objects.setdefault(id(value), value)

    def _scripted(self, generator: Any) -> Scripted:
        if type(generator) is Scripted:
            return generator
        return self.generators.setdefault(id(generator), Scripted(type(generator), generator))

    def _fence(self, value: Any, slot: Slot) -> Any:
        is_named = callable(value) or type(value) is types.ModuleType
        name = is_named and getattr(value, "__name__", None)
        name = name or f"{slot.label} (a {type(value).__name__})"
        self.record[slot.label].append(name)
        return self._pin(self._fences.setdefault(id(value), StandIn(value, name)))

    def _visit_container(self, value: Any, slot: Slot) -> None:
        record = self.record[slot.label]
        if type(value) is np.ndarray:
            record.append((value.dtype, value.shape, value.strides))
            if type(value.base) is np.ndarray:
                record.append(value.ctypes.data - value.base.ctypes.data)
                self._visit_fixed(value.base, slot)
                return
        elif type(value) is defaultdict:
            self._visit_fixed(value.default_factory, slot)
        elif type(value) is deque:
            record.append(value.maxlen)
        self._add(slots.contents_of(slot, value)).fixed = slot.name == "__kwdefaults__"

    def _visit_method(self, method: Any, slot: Slot) -> Any:
        owner, name = method.__self__, method.__name__
        self.record[slot.label].append(name)
        if type(owner) in KINDS and self._scripted(owner).follows(name):
            return self._pin(getattr(self._scripted(owner), name))
        is_data = type(owner) in ATOMS | CONTAINERS | {tuple, np.ndarray}
        if type(owner) in KINDS or (not is_data and libraries.is_foreign(owner)):
            return self._fence(method, slot)
        self._visit_fixed((owner, getattr(method, "__func__", None)), slot)
        return self._pin(method)

    def _visit_class(self, kind: type, slot: Slot) -> None:
        for base in () if kind in self.classes else kind.__mro__:
            origin = origin_of_class(base)
            if base not in self.classes and origin in (Origin.USER, Origin.FRAMEWORK):
                self.record[slot.label].append(base.__qualname__)
                self._open(base, f"{base.__name__}.", None, origin)
                self._visit_class(type(base), slot)
                self.names.update(getattr(base, "__members__", ()))
            self.classes.add(base)

    def _visit_object(self, value: Any, slot: Slot) -> None:
        kind: Any = type(value)
        if kind is types.FunctionType:
            self._visit_function(value, slot)
        elif kind is types.ModuleType:
            self._open(value, f"{value.__name__}.", None, origin_of_module(vars(value)))
        elif kind is partial:
            self._add(slots.parts_of(slot, value))
        elif kind in libraries.WRAPPERS:
            self.stored.add(value.attrname if kind is cached_property else "")
            self._visit_fixed(operator.attrgetter(*libraries.WRAPPERS[kind])(value), slot)
        elif libraries.is_plain_object(kind) or isinstance(value, gymnasium.Space | enum.Enum):
            self._visit_class(kind, slot)
            if isinstance(value, gymnasium.Env) and not isinstance(value, gymnasium.Wrapper):
                vars(value).update(dict.fromkeys(_SEEDING) | vars(value))
            if hasattr(value, "__dict__"):
                self._open(value, f"{kind.__name__}.", slot, origin_of_class(kind))
            for member in libraries.members_of(kind):
                self._add(slots.in_member(f"{kind.__name__}.{member}", slot, value, member))
        else:  # a pure library's function
            self.names.add(getattr(value, "__name__", ""))

    def _open(self, owner: Any, prefix: str, holder: Slot | None, origin: Origin) -> None:
        self.namespaces.append(Namespace(owner, vars(owner), prefix, holder, origin))

    def _visit_function(self, function: types.FunctionType, slot: Slot) -> None:
        origin, code = origin_of_module(function.__globals__), function.__code__
        if origin is not Origin.FRAMEWORK:
            self._open(function, f"{code.co_name}.", None, origin)
        if origin is Origin.PURE:  # a decorator's wrapper may hold the user's functions
            held = (
                getattr(function, "__wrapped__", None),
                *getattr(function, "registry", {}).values(),
            )
            self._visit_fixed(held, slot)
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and id(cell) not in self.objects:
                self._add(slots.in_cell(self._pin(cell), name))
        for member in "__defaults__", "__kwdefaults__":
            if getattr(function, member):
                label = f"a default argument of {code.co_name}"
                self._add(slots.in_member(label, None, function, member, fixed=True))
        self.own_functions += [function] * (origin is Origin.USER)
        for own in nested(code):
            reading = self.readings[own] = read(own)
            self.names |= reading.names
            self.stored |= reading.stored
            self.loaded |= reading.loaded
            if origin is Origin.USER:
                self.own_code.add(own)
                self.indirect |= not _READER_NAMES.isdisjoint(own.co_names)
                self.assigns_any |= not _WRITER_NAMES.isdisjoint(own.co_names)
                self.matches_containers |= reading.matches_containers
            self._visit_globals(function.__globals__, reading, origin)
            for imported in sorted(reading.imports):
                self._visit_import(imported, function.__globals__.get("__package__"), slot)

    def _visit_globals(self, names: dict[str, Any], reading: Reading, origin: Origin) -> None:
        module = sys.modules.get(names.get("__name__", ""))
        owner = module if getattr(module, "__dict__", None) is names else names
        space = Namespace(owner, names, "the global ", None, origin)
        for name in sorted(reading.globals):
            if not (slot := self.slot_in(space, name)):
                continue
            if name in names:
                if origin is Origin.USER and (cast := standins.numpy_cast(names[name])):
                    self.casts.append((slot, cast))
            else:  # a global of a builtin's name hides it
                if name in standins.CASTS:
                    self.casts.append((slot, standins.CASTS[name]))
                elif name in vars(builtins) and (name in libraries.IMPURE or name == "print"):
                    self.patches.append((slot, self._visit(vars(builtins)[name], slot)))

    def _visit_import(self, name: str, package: str | None, slot: Slot) -> None:
        """An import within a function finds the module, whose members are then surveyed."""
        self.names.update(name.split("."))
        if libraries.origin_of_name(name) is not Origin.FOREIGN:
            for spelling in name, f".{name}":
                with contextlib.suppress(Exception):
                    module = importlib.import_module(spelling, package)
                    if not libraries.is_foreign(module):
                        self._visit((module, sys.modules[module.__name__.partition(".")[0]]), slot)
                        return
        self._foreign_imports.add(name)


def _mark(value: Any) -> Any:
    """What the record says of an object, beside its slots."""
    kind: Any = type(value)
    if kind is types.FunctionType:
        return value.__code__
    if isinstance(value, Codec):
        return repr(value.space)
    is_library = kind not in libraries.WRAPPERS and origin_of_class(kind) is Origin.PURE
    return repr(value) if is_library or isinstance(value, enum.Enum) else kind.__qualname__
