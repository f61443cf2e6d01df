"""The limits on extraction's work.

It is counted, so that an env fares alike on every machine. Compiled code can take any time in one
call, which no count sees, so there is also a limit on time that only such an env should reach.
"""

import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
from tqdm import tqdm

from torchtd.envs.gym.extraction import thawing
from torchtd.envs.gym.extraction.script import SIMULATE, Signal, script
from torchtd.envs.gym.extraction.survey import Survey
from torchtd.envs.gym.extraction.tracing import Tracer
from torchtd.envs.gym.extraction.world import State, World
from torchtd.ops.limits import free_host_memory

BUDGET = 4_000_000  # work is in units of about a microsecond
# The seconds allowed follow the work counted, so that a slow machine seldom runs out of them.
FEWEST_SECONDS, SECONDS_PER_UNIT, MOST_SECONDS = 4.0, 4e-6, 7.5
TRACING_SLOWDOWN = 3
PER_CALL, PER_CHOICE, PER_LINE, PER_NUMPY_CALL, PER_BYTE = 5.0, 2.0, 0.1, 1.0, 1e-3
PER_WATCHED, PER_FROZEN, PER_SLOT = 0.05, 1.0, 2.0
# Counting slows a call about tenfold, so few are counted, and only until so much has been.
MEASURE_EVERY, MOST_MEASURED = 128, 100_000
MOST_FRACTIONS = 1500  # values of one attribute that are not whole numbers
BYTES_PER_CALL, SPARE_BYTES = 200, 2**29


class Exhausted(Signal):
    """The work, time or memory that is allowed has run out."""


class Effort:
    """Counts the lines that some of the env's calls run, and charges each call their mean.

    If the model is `required`, only memory sets a limit.
    """

    tracer: Tracer  # of the attempt under way

    def __init__(self, required: bool, bar: tqdm) -> None:
        self.required, self.bar = required, bar
        self.budget = float("inf") if required else BUDGET
        self._began = time.thread_time()
        self.spent, self._calls, self._next_look = 0.0, 0, 0.0
        self._measured, self._times_measured = 0.0, 0
        self.overhead = self._cost = PER_CALL
        self._make_room()

    def begin_attempt(self, survey: Survey, tracer: Tracer) -> None:
        self._survey, self.tracer = survey, tracer
        self.spent += PER_SLOT * (100 + len(survey.slots))
        self._make_room()

    def charge(self, function: Callable[..., Any], *args: Any) -> Any:
        self._calls = calls = self._calls + 1
        self.spent += self._cost + PER_CHOICE * len(script.path)
        if (now := time.perf_counter()) > self._next_look:  # which is quicker than thread_time
            self._next_look = now + 0.05
            work = self.spent * (TRACING_SLOWDOWN if self.tracer.has_watched else 1)
            allowed = min(max(SECONDS_PER_UNIT * work, FEWEST_SECONDS), MOST_SECONDS)
            if not self.required and time.thread_time() - self._began > allowed:
                script.stop(Exhausted())
        if calls % MEASURE_EVERY and calls & (calls - 1):
            return self.tracer.run(None, function, *args)
        is_counted = self._measured < MOST_MEASURED
        try:
            return self.tracer.run(self._count if is_counted else None, function, *args)
        finally:
            self._times_measured += is_counted
            self._cost = self.overhead + self._measured / self._times_measured
            self._make_room()

    def _count(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._measured > MOST_MEASURED:
            frame.f_trace_lines = frame.f_code in self._survey.readings
            return None
        if event == "call":
            module = frame.f_globals.get("__name__") or ""
            self._measured += PER_NUMPY_CALL * module.startswith("numpy.")
            return None if module.startswith(("numpy.", "torchtd.")) else self._count
        self._measured += PER_LINE
        if frame.f_code in self._survey.readings:
            # A line of the env is taken to work on the arrays that the call has made.
            arrays = [each for each in frame.f_locals.values() if type(each) is np.ndarray]
            if sizes := [each.nbytes for each in arrays if id(each) not in self._survey.objects]:
                self._measured += PER_NUMPY_CALL / 2 + PER_BYTE * max(sizes)
        return self._count

    def _make_room(self) -> None:
        script.room = (self.budget - self.spent) / self._cost
        if self.required:
            script.room = min(script.room, (free_host_memory() - SPARE_BYTES) / BYTES_PER_CALL)
        if script.room <= 0:
            script.stop(Exhausted())

    def weigh(self, world: World, state: State) -> None:
        """Set what it costs to restore, capture and check a world in such a state."""
        self.overhead = PER_CALL + PER_WATCHED * world.size + PER_FROZEN * _size(state)

    def look_at(self, world: World, states: list[State]) -> None:
        """Give up early on a state that is plainly continuous."""
        self.weigh(world, states[-1])
        if not self.required and MOST_FRACTIONS < len(states) < 8 * MOST_FRACTIONS:
            for place, slot in enumerate(world.moving):
                is_fraction = _has_fractions(states[-1][place])
                if is_fraction and len({state[place] for state in states}) > MOST_FRACTIONS:
                    script.refuse(
                        f"{slot.label} is continuous, or has too many values; round it to a few, "
                        f"or {SIMULATE}"
                    )

    def too_large(self, world: World, states: list[State]) -> str:
        reason = f"it has more than {len(states):,} states"
        if self._calls < BUDGET / 1000 and not self.required:
            reason = f"its steps take too long to try them all, and only {self._calls:,} were"
        elif len(states) < 2:
            return script.too_many_outcomes()
        elif world.moving:
            counts = [len(set(values)) for values in zip(*states[-10_000:], strict=True)]
            reason += f", and {world.moving[np.argmax(counts)].label} has the most values"
        longer = "" if self.required else 'pass model="required" to go on for longer, or '
        return f"{reason}; {longer}{SIMULATE}"


def _size(frozen: Any) -> float:
    if type(frozen) in (tuple, frozenset):
        return 0.75 + sum(map(_size, frozen))
    return len(frozen) / 500 if type(frozen) is bytes else 0.05


def _has_fractions(frozen: Any) -> bool:
    if type(frozen) is not tuple:
        return isinstance(frozen, float | np.floating) and not float(frozen).is_integer()
    if frozen[:1] == (thawing.array,) and type(frozen[1]) is bytes:
        return frozen[2].kind == "f" and bool((np.frombuffer(*frozen[1:3]) % 1).any())
    return any(map(_has_fractions, frozen))
