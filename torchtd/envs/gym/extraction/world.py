"""An env and all that it can reach, as a state that can be captured and restored.

Slots are taken for constants until they are seen to change, and are checked after every call.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from operator import call, is_
from typing import Any

from torchtd.envs.gym.extraction.freezing import Freezer
from torchtd.envs.gym.extraction.guards import Guards
from torchtd.envs.gym.extraction.libraries import Origin
from torchtd.envs.gym.extraction.script import Changed, Signal, script
from torchtd.envs.gym.extraction.slots import ABSENT, Slot, equal
from torchtd.envs.gym.extraction.survey import Survey
from torchtd.envs.gym.extraction.thawing import is_immutable, thaw

State = tuple[Any, ...]  # a frozen value for each moving slot


@contextlib.contextmanager
def patched(patches: Iterable[tuple[Slot, Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for slot, value in patches:
            undo.callback(slot.write, slot.read())
            slot.write(value)
        yield


class World:
    """`changing` labels the slots that are known to move. `undo` puts back all that does."""

    def __init__(
        self, survey: Survey, changing: Container[str], undo: contextlib.ExitStack
    ) -> None:
        self._survey, self._undo = survey, undo
        pinned = dict(survey.objects)
        self.freezer = Freezer(pinned, survey)
        self.guards = Guards(survey, pinned, undo)
        self.moving: list[Slot] = []
        self._attributes: list[Slot] = []  # constant so far, as are the contents
        self._contents: list[Slot] = []

        groups, casts = defaultdict(list), {slot for slot, _ in survey.casts}
        for slot in survey.slots:
            if slot.fixed or slot in casts:
                continue
            if slot.name is None:
                groups[slot.label].append(slot)
            elif slot.label in changing:
                self.moving.append(slot)
            elif survey.may_assign(slot):
                self._attributes.append(slot)
        for label, group in groups.items():
            if label not in changing:
                self._contents += self.guards.unguarded(group)
            elif all(survey.mentions[id(slot.owner)] == 1 for slot in group):
                for slot in group:  # nothing else refers to them, so copies do as well
                    del pinned[id(slot.owner)]
            elif any(type(slot.owner) is set for slot in group):
                script.refuse(f"{label} is a set that changes and is shared; assign it a .copy()")
            else:
                self.moving += group
        for slot in *self.moving, *self._attributes, *self._contents:
            undo.callback(slot.put_back, slot.read())

        self._reads = [slot.read for slot in self._attributes]
        self._content_reads = [slot.read for slot in self._contents]
        self._values, self._held = (
            list(map(call, self._reads)),
            list(map(call, self._content_reads)),
        )
        self._spaces = [
            (space, set(space.names))
            for space in survey.namespaces
            if space.origin is Origin.USER or not (space.is_class or space.is_module)
        ]
        self._dicts = [space.names for space, _ in self._spaces]
        self._sizes: list[int] = []
        self._restoring: State | None = None
        self._immutable: list[tuple[Callable[[Any], None], Any]] = []  # with their values
        self._mutable: list[tuple[Callable[[Any], None], Any]] = []  # still frozen
        # In proportion to the time that a check takes.
        self.size = len(self._reads) + len(self._dicts) + 3 * len(self._contents)
        self.size += sum(len(held) // (500 if type(held) is bytes else 10) for held in self._held)

    def capture(self, kept: Container[str] | None) -> State:
        """The moving slots, with those that are not `kept` forgotten. None keeps them all."""
        freezer = self.freezer
        freezer.begin(kept)
        return tuple(
            [
                freezer.attribute(slot.read(), slot.label)
                if slot.name
                else freezer.contents(slot.read(), slot.label)
                for slot in self.moving
            ]
        )

    def snapshot(self, held: list[tuple[str, Any]] | None = None) -> tuple[State, Hashable] | None:
        """The whole state, with the locals `held` by a call under way, if they can be frozen."""
        freezer, signal = self.freezer, script.signal
        freezer.midway = held is not None
        try:
            state = self.capture(None)
            return state, tuple((name, freezer.freeze(value, name)) for name, value in held or ())
        except Signal:
            script.signal = signal
            return None
        finally:
            freezer.midway = False

    def restore(self, state: State) -> None:
        if state is not self._restoring:
            self._restoring, self._immutable, self._mutable = state, [], []
            for slot, frozen in zip(self.moving, state, strict=True):
                if is_immutable(frozen):
                    self._immutable.append((slot.write, thaw(frozen, [])))
                else:
                    self._mutable.append((slot.write, frozen))
        for write, value in self._immutable:
            write(value)
        made: list[Any] = []
        for write, frozen in self._mutable:
            write(frozen[0](made, *frozen[1:]))

    def check(self) -> None:
        """Stop if something that is taken for a constant has changed."""
        if (
            all(map(is_, map(call, self._reads), self._values))
            and (not self._held or equal(list(map(call, self._content_reads)), self._held))
            and list(map(len, self._dicts)) == self._sizes
        ):
            return
        watched = zip(self._attributes + self._contents, self._values + self._held, strict=True)
        labels = {slot.label for slot, was in watched if slot.differs_from(was)}
        self._sizes = list(map(len, self._dicts))
        for space, names in self._spaces:
            for name in [name for name in space.names if name not in names]:
                is_the_envs = self._survey.may_assign_to(name) or not space.is_module
                if is_the_envs and name[:2] != "__" and (slot := self._survey.slot_in(space, name)):
                    self._undo.callback(slot.write, ABSENT)
                    labels.add(slot.label)
        if labels:
            script.stop(Changed(labels))
