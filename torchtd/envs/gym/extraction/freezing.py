"""Turning what an env holds into a hashable value, of the kind that `thawing` describes."""

import enum
import sys
import types
from collections import defaultdict, deque
from collections.abc import Container
from functools import cache
from typing import Any

import numpy as np

from torchtd.envs.gym.extraction import thawing
from torchtd.envs.gym.extraction.continuous import NUMBERS, Continuous
from torchtd.envs.gym.extraction.draws import KINDS, SCRIPTED, Scripted
from torchtd.envs.gym.extraction.libraries import is_plain_object, members_of
from torchtd.envs.gym.extraction.script import Needed, script
from torchtd.envs.gym.extraction.slots import ATOMS, CONTAINERS, MAPPINGS, entries, in_cell
from torchtd.envs.gym.extraction.standins import real_behind
from torchtd.envs.gym.extraction.survey import Survey
from torchtd.envs.gym.extraction.thawing import Bag, Reference, Sparse
from torchtd.envs.gym.extraction.unknown import Question, Unknown, terms

MOST_FIELDS = 12
_BARE = frozenset({int, str, type(None)})
# Not None, a bool, an Enum or an object, which code tests with `is`.
FORGETTABLE = NUMBERS | {Unknown, Continuous}
FORGETTABLE_CONTAINERS = CONTAINERS | {Bag, np.ndarray, str, tuple}


class Freezer:
    """Objects that were there before the walk are `pinned`, and frozen as references."""

    def __init__(self, pinned: dict[int, Any], survey: Survey) -> None:
        self._pinned = pinned
        self._references: dict[int, tuple[Any, Reference]] = {}
        self._functions: dict[types.CodeType, types.FunctionType] = {}
        self._survey, self._in_place_of = survey, cache(self._forgotten_form)
        self._gives_constant = cache(survey.gives_constant)
        self.midway = False  # through a call, so that unsettled values are frozen as they are
        self.begin(None)

    def begin(self, kept: Container[str] | None) -> None:
        """Start on another state. Attributes are forgotten unless `kept`, or that is None."""
        self._kept = kept
        self._met: dict[int, int | str] = {}  # an object's number, or its label if forgotten
        self._count = 0
        self.forgotten: list[tuple[str, Any]] = []

    def _forgotten_form(self, label: str) -> tuple[Any, bool]:
        """What is frozen in the attribute's place, and whether any code names it to read it."""
        if is_read := self._survey.is_read(label):
            terms.forgotten.add(label)
        return (thawing.unknown, frozenset({label}), 0), is_read

    def attribute(self, value: Any, label: str) -> Any:
        kind = type(value)
        if self._kept is not None and label not in self._kept:
            unknown, is_read = self._in_place_of(label)
            if not is_read:
                return unknown
            self.forgotten.append((label, value))
            if kind is Unknown and terms.mixed and not terms.mixed.isdisjoint(value._labels):
                terms.note(terms.mixed, label)  # it may be a copy of such a container
            if kind in FORGETTABLE and not self._survey.sees_types:
                return unknown
            if kind in FORGETTABLE_CONTAINERS and self._may_forget(value):
                self._forget(value, label)
                return unknown
        if kind in _BARE:
            return value
        if (
            kind is dict
            and _is_record(value)
            and not (id(value) in self._pinned or id(value) in self._met)
        ):
            self._meet(value)  # its entries are attributes in their own right
            held = [self.attribute(each, f"{label}[{key!r}]") for key, each in value.items()]
            return thawing.container, dict, None, (*value, *held), False
        return self.freeze(value, label)

    def _may_forget(self, container: Any) -> bool:
        """A pattern would not take an Unknown for a list or a dict, and would not ask it."""
        survey = self._survey
        return not (survey.sees_types or survey.matches_containers or id(container) in self._pinned)

    def _forget(self, container: Any, label: str) -> None:
        if type(container) not in (str, tuple):  # a write to it must reach nothing else
            if id(container) in self._met or _shares_memory(container):
                script.stop(Needed({label}))
            self._met[id(container)] = label
        if label not in terms.mixed and not _holds_only_numbers(container):
            terms.note(terms.mixed, label)

    def contents(self, held: Any, label: str) -> Any:
        """What a slot of contents reads."""
        if type(held) is bytes:
            return thawing.same, held
        return thawing.sequence, tuple, self._all(held, label)

    def freeze(self, value: Any, label: str) -> Any:
        kind = type(value)
        if kind in _BARE:
            return value
        if kind in ATOMS:
            return thawing.same, value, repr(value) if kind is float and not value else kind
        if kind is tuple and ATOMS.issuperset(kinds := tuple(map(type, value))):
            return thawing.same, value, kinds
        if id(value) in self._pinned:
            return self._refer(value)
        if (met := self._met.get(id(value))) is not None:
            return (thawing.again, met) if type(met) is int else script.stop(Needed({met}))
        if kind is np.ndarray:
            return self._array(value, label)
        if kind is defaultdict or kind is Sparse:
            return self._defaultdict(value, label)
        if kind is list or kind is deque or kind in MAPPINGS:
            self._meet(value)
            maxlen = value.maxlen if kind is deque else None
            items = entries(value) if kind in MAPPINGS else value
            if _BARE.issuperset(map(type, items)):
                return thawing.container, kind, maxlen, tuple(items), True
            return thawing.container, kind, maxlen, self._all(items, label), False
        return self._rarer(value, label)

    def _rarer(self, value: Any, label: str) -> Any:
        kind: Any = type(value)
        if kind is types.SimpleNamespace or (
            kind in self._survey.classes and is_plain_object(kind)
        ):
            return self._instance(value, label)
        if issubclass(kind, tuple) and (kind is tuple or hasattr(kind, "_make")):
            return thawing.sequence, kind, self._all(value, label)
        if issubclass(kind, type):
            return self._refer(real_behind(value))
        if issubclass(kind, enum.Enum | np.dtype):
            return thawing.same, value, kind
        if kind in (Unknown, Question, Continuous):
            return self._unsettled(value, label)
        if kind is Scripted:
            return self._refer(SCRIPTED[value._kind])
        if kind is types.MethodType and id(value.__func__) in self._pinned:
            return thawing.method, value.__func__, self.freeze(value.__self__, label)
        if kind is types.FunctionType and not (
            value.__closure__ or value.__defaults__ or value.__kwdefaults__ or vars(value)
        ):  # all that are made from one `lambda` are alike
            return self._refer(self._functions.setdefault(value.__code__, value))
        if kind is types.FunctionType and self.midway:  # defined within the call
            self._meet(value)
            captured = [in_cell(cell, "").read() for cell in value.__closure__ or ()]
            return value.__code__, self._all([*captured, value.__defaults__], label)
        if kind in (set, frozenset, Bag):
            if kind is not frozenset:
                self._meet(value)
            members = set.__iter__(value) if kind is Bag else value
            count, items = self._count, frozenset(self._all(members, label))
            if self._count == count:  # mutable members would be numbered in no set order
                return thawing.unordered, items, label, kind is frozenset
        if kind in KINDS:
            script.refuse(
                f"{label} is seeded with a fixed number as the env runs, so its draws repeat; seed "
                "it only with reset's own seed, whose default must be None"
            )
        script.refuse(
            f"{label} holds a {kind.__name__}, which cannot be saved and restored; keep state in "
            "numbers, lists, dicts, arrays or objects of your own"
        )

    def _defaultdict(self, mapping: Any, label: str) -> Any:
        """Entries that equal a constant default are dropped, until the keys are seen to matter."""
        self._meet(mapping)
        factory = real_behind(mapping.default_factory)
        frozen_factory, keys_label = self.freeze(factory, label), f"the keys of {label}"
        is_sparse = self._kept is not None and keys_label not in self._kept
        is_sparse = is_sparse and self._gives_constant(thawing.thaw(frozen_factory, []))
        if type(mapping) is Sparse and not is_sparse and self._kept is not None:
            script.stop(Needed({mapping.label}))
        default, values, keys = object(), [], []
        if is_sparse:
            mark = self._count, len(self._met)
            default = self.freeze(factory(), label)
            self._unmeet(*mark)
        for key, value in dict.items(mapping):
            mark = self._count, len(self._met)
            if (frozen := self.freeze(value, label)) == default:
                # Another reference to it must not be thawed as a separate object.
                self._met |= dict.fromkeys(self._unmeet(*mark), keys_label)
            else:
                values.append(frozen)
                keys.append(key)
        keys_kept_as = keys_label if is_sparse else None
        return thawing.defaulting, keys_kept_as, frozen_factory, (*values,), self._all(keys, label)

    def _unmeet(self, count: int, n_met: int) -> list[int]:
        """Go back to when so many objects were numbered, and met. Returns the ids of the rest."""
        self._count = count
        return [self._met.popitem()[0] for _ in range(len(self._met) - n_met)]

    def _instance(self, value: Any, label: str) -> Any:
        kind: Any = type(value)
        if issubclass(kind, enum.Enum):
            return self._refer(value)
        held = getattr(value, "__dict__", {})
        if members := members_of(kind):
            held = held | {name: getattr(value, name) for name in members if hasattr(value, name)}
        # A frozen dataclass may be hashed, so none of it is forgotten.
        if getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
            return thawing.instance, kind, True, tuple(held), self._all(held.values(), label)
        self._meet(value)
        frozen = [self.attribute(each, f"{kind.__name__}.{name}") for name, each in held.items()]
        return thawing.instance, kind, False, tuple(held), tuple(frozen)

    def _array(self, array: np.ndarray, label: str) -> Any:
        if not _shares_memory(array):
            self._meet(array)
            data = self._all(array.flat, label) if array.dtype.hasobject else array.tobytes()
            return thawing.array, data, array.dtype, array.shape, "F" if array.flags.fnc else "C"
        base = array.base
        if type(base) is not np.ndarray or not base.flags.c_contiguous or array.dtype.hasobject:
            script.refuse(f"{label} shares its memory with another array; assign it a .copy()")
        frozen, offset = self.freeze(base, label), array.ctypes.data - base.ctypes.data
        self._meet(array)
        return thawing.view, frozen, offset, array.dtype, array.shape, array.strides

    def _unsettled(self, value: Any, label: str) -> Any:
        kind = type(value)
        if kind is Question:
            return self._refer(value) if self.midway else self.freeze(bool(value), label)
        if kind is Unknown:
            is_whole = self._kept is None
            return (thawing.unknown, value._labels, value._shift) if is_whole else value._need()
        if not self.midway:
            value.refuse(how=f"is kept in {label}")
        numbers = [self._met.setdefault(id(draw), len(self._met)) for draw in value.weights]
        draws = [(draw.normal, draw.low, draw.high, w) for draw, w in value.weights.items()]
        return value.kind, value.offset, tuple(numbers), tuple(draws)

    def _refer(self, value: Any) -> tuple[Any, Reference]:
        if id(value) not in self._references:
            self._references[id(value)] = thawing.reference, Reference(value)
        return self._references[id(value)]

    def _all(self, values: Any, label: str) -> tuple[Any, ...]:
        return tuple([each if type(each) in _BARE else self.freeze(each, label) for each in values])

    def _meet(self, value: Any) -> None:
        self._met[id(value)] = self._count
        self._count += 1


def _is_record(mapping: dict[Any, Any]) -> bool:
    return len(mapping) <= MOST_FIELDS and all(type(key) is str for key in mapping)


def _shares_memory(value: Any) -> bool:
    """Whether it is a view of an array that something else refers to as well."""
    return type(value) is np.ndarray and value.base is not None and sys.getrefcount(value.base) > 2


def _holds_only_numbers(container: Any) -> bool:
    kind = type(container)
    if kind is np.ndarray:
        return not container.dtype.hasobject
    if kind is Bag or (kind is defaultdict and container.default_factory not in (int, float)):
        return False
    return NUMBERS.issuperset(map(type, container.values() if kind in MAPPINGS else container))
