"""Large constants, made to report a write, since checking them after every call would be slow."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from torchtd.envs.gym.extraction.script import Changed, script
from torchtd.envs.gym.extraction.slots import Slot, equal
from torchtd.envs.gym.extraction.survey import Survey

MOST_CHECKED_CONTAINERS, MOST_CHECKED_BYTES = 48, 8192
_WRITERS = """__setitem__ __delitem__ __iadd__ __imul__ __ior__ append clear extend insert pop
    popitem remove reverse setdefault sort update"""


class Guards:
    """Arrays become read-only, and tables of many lists and dicts are swapped for guarded twins."""

    def __init__(self, survey: Survey, pinned: dict[int, Any], undo: contextlib.ExitStack) -> None:
        self._survey, self._pinned, self._undo = survey, pinned, undo
        self.locked: set[str] = set()  # the labels of the arrays
        self._pairs: list[tuple[str, Callable[[], Any], Any]] = []  # label, what is, what was

    def unguarded(self, group: list[Slot]) -> list[Slot]:
        """Guard the contents that have one label, and return those that are left to check."""
        own = {id(slot.owner): slot for slot in group if self._survey.mentions[id(slot.owner)] == 1}
        guarded = {identity for identity, slot in own.items() if self._lock(slot)}
        # heapq writes to a list without calling its methods.
        has_heaps = any(name.startswith("heap") for name in self._survey.names)
        if len(own) > MOST_CHECKED_CONTAINERS and not has_heaps:
            twins = _twin_types(group[0].label)

            def twin(value: Any) -> Any:
                if type(value) not in twins or id(value) not in own:
                    return value
                guarded.add(id(value))
                if type(value) is list:
                    made = twins[list](map(twin, value))
                else:
                    made = twins[dict]({key: twin(each) for key, each in value.items()})
                return self._pinned.setdefault(id(made), made)

            for holder in {slot.holder for slot in group}:
                if holder and holder.name and not holder.fixed:
                    self._pairs.append((holder.label, holder.read, original := holder.read()))
                    self._undo.callback(holder.write, original)
                    holder.write(twin(original))
        return [slot for slot in group if id(slot.owner) not in guarded]

    def _lock(self, slot: Slot) -> bool:
        array = slot.owner
        if type(array) is not np.ndarray or array.nbytes <= MOST_CHECKED_BYTES:
            return False
        self._pairs.append((slot.label, slot.read, slot.read()))
        self._undo.callback(array.setflags, write=array.flags.writeable)
        array.setflags(write=False)
        self.locked.add(slot.label)
        return True

    def check(self) -> None:
        """For a write that went round a guard."""
        if labels := {label for label, read, was in self._pairs if not equal([read()], [was])}:
            script.stop(Changed(labels))


def _twin_types(label: str) -> dict[type, type]:
    def report(*_: Any, **__: Any) -> None:
        script.stop(Changed({label}))

    def reduce(twin: Any, _: int) -> tuple[Any, ...]:
        """A copy of a twin is a plain list or dict."""
        if isinstance(twin, list):
            return list, (), None, iter(twin)
        return dict, (), None, None, iter(twin.items())

    twins: dict[type, type] = {}
    for kind in list, dict:
        writers = {name: report for name in _WRITERS.split() if hasattr(kind, name)}
        members = {"__slots__": (), "__class__": kind, "__reduce_ex__": reduce} | writers
        twins[kind] = type(kind.__name__, (kind,), members)
    return twins
