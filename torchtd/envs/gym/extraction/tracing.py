"""Watching the env's code as it runs, wherever it could tell a stand-in from the real value.

A stand-in reports each use that calls one of its methods. It cannot see `is`, or compiled code that
rejects it with an error which the env then catches. Python's trace function sees both. It also sees
a `while` loop come round, so that one which draws until the result fits can be summed.
"""

import builtins
import enum
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torchtd.envs.gym.extraction.freezing import FORGETTABLE, FORGETTABLE_CONTAINERS
from torchtd.envs.gym.extraction.reading import Reading, nested, read
from torchtd.envs.gym.extraction.script import SIMULATE, Failure, Needed, Refusal, Repeat, script
from torchtd.envs.gym.extraction.slots import ABSENT, Slot
from torchtd.envs.gym.extraction.survey import Survey
from torchtd.envs.gym.extraction.unknown import Question, terms

Trace = Callable[[types.FrameType, str, Any], Any]
Snapshot = Callable[[list[tuple[str, Any]]], Hashable | None]
_MAY_BE_FORGOTTEN: Any = (*FORGETTABLE, *FORGETTABLE_CONTAINERS, Question)
MOST_IDLE_CALLS = 100
_STAND_INS = re.compile(r"\b(Continuous|Scripted|StandIn)\b")


class Tracer:
    """Runs the env's calls, with a trace function if they need one.

    Tracing slows every call, and so does turning it on or off. So it begins when the env first
    needs it, and ends when the env has not needed it for a while.
    """

    snapshot: Snapshot  # the env's whole state, with the locals of a call that is under way

    def __init__(self, survey: Survey) -> None:
        self._survey, self._trace, self._users_trace = survey, self._enter, sys.gettrace()
        self._count: Trace | None = None
        self._loops = {code for code, reading in survey.readings.items() if reading.rounds}
        self._handlers = {code for code in survey.own_code if read(code).handles_errors}
        self._doubted: set[types.CodeType] = set()  # its `is` must be judged each time it runs
        terms.eager = False
        for function in survey.own_functions:
            for code in nested(function.__code__):
                self._judge_identities(code, function.__globals__)
        self._watched = self._loops | self._doubted | self._handlers
        self._is_on = self._is_always_on = self.has_watched = False
        self._idle_calls = 0
        script.has_loops, script.sums_loops = bool(self._loops), False
        if self._doubted:  # Python 3.12 traces instructions only if some frame has asked before
            sys._getframe().f_trace_opcodes = True

    def _judge_identities(self, code: types.CodeType, names: dict[str, Any]) -> None:
        """An `is` whose right side is a constant can be judged once and for all."""
        survey, variables = self._survey, {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        for operand in read(code).identities.values():
            may_change = any(name in variables or survey.may_assign_to(name) for name in operand)
            value = ABSENT if may_change else _value_of(operand, names)
            terms.eager |= value is ABSENT or type(value) is bool
            if not _is_never_forgotten(value):
                self._doubted.add(code)

    def tripwires(self) -> list[tuple[Slot, Any]]:
        """For each function that must be traced, one to put in its place that turns tracing on."""
        survey, patches, risky = self._survey, [], self._doubted | self._handlers
        holders = {id(slot.read()): slot for slot in survey.slots if slot.name and not slot.fixed}
        for function in survey.own_functions:
            if not risky.isdisjoint(nested(function.__code__)):
                is_replaceable = survey.mentions[id(function)] == 1
                # What it defines or yields may run after it has returned.
                lingers = inspect.isgeneratorfunction(function) or not risky.isdisjoint(
                    [*nested(function.__code__)][1:]
                )
                if is_replaceable and id(function) in holders:
                    patches.append((holders[id(function)], self._tripwire(function, lingers)))
                else:
                    self._is_on = self._is_always_on = True
        return patches

    def _tripwire(self, function: Callable[..., Any], lingers: bool) -> Callable[..., Any]:
        @functools.wraps(function)
        def tripwire(*args: Any, **options: Any) -> Any:
            if script.inside():
                self._is_on, self._is_always_on = True, self._is_always_on or lingers
                self._switch(True)
            return function(*args, **options)

        tripwire.__dict__ = function.__dict__  # which is watched, in case state is kept there
        return self._survey.objects.setdefault(id(tripwire), tripwire)

    def run(self, count: Trace | None, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function`, with `count` as a further trace function if it is given."""
        self._count, self._idle_calls = count, self._idle_calls + 1
        self._switch(count or self._is_on or script.sums_loops)
        try:
            return function(*args)
        finally:
            self._count = None

    def rest(self) -> None:
        """Between two distributions."""
        if self._idle_calls > MOST_IDLE_CALLS:
            self._is_on, script.sums_loops = self._is_always_on, False

    def close(self) -> None:
        self._switch(False)

    def _switch(self, is_on: Any) -> None:
        if sys.gettrace() is not (trace := self._trace if is_on else self._users_trace):
            sys.settrace(trace)

    def _enter(self, frame: types.FrameType, event: str, _: Any) -> Trace | None:
        count, code = self._count and self._count(frame, event, None), frame.f_code
        if code not in self._watched:
            return count
        self._idle_calls = 0
        self.has_watched |= self._is_on or script.sums_loops
        script.catches |= code in self._handlers
        frame.f_trace = watcher = _FrameWatcher(self, read(code), count)
        frame.f_trace_lines = bool(count or code in self._loops)
        frame.f_trace_opcodes = code in self._doubted
        return watcher


class _FrameWatcher:
    def __init__(self, tracer: Tracer, reading: Reading, count: Trace | None) -> None:
        self._tracer, self._reading, self._count = tracer, reading, count
        # How many choices the script had made: at the call, after each line, and at each round.
        self._called = script.at
        self._after_line: dict[int, int] = {}
        self._at_round: dict[int, int] = {}
        self._line = 0

    def __call__(self, frame: types.FrameType, event: str, detail: Any) -> Trace:
        if event == "line":
            if self._count:
                self._count(frame, event, None)
            self._after_line[self._line], self._line = script.at, frame.f_lineno
            if frame.f_lasti in self._reading.rounds:
                self._begin_round(frame)
        elif event == "opcode" and frame.f_lasti in self._reading.identities:
            operand = self._reading.identities[frame.f_lasti]
            if not _is_never_forgotten(_value_of(operand, frame.f_locals, frame.f_globals)):
                _need_all_forgotten()
        elif event == "exception" and self._reading.handles_errors:
            _judge(detail[1])
        return self

    def _begin_round(self, frame: types.FrameType) -> None:
        """If the last round drew, stop the call with all that decides the rest of it.

        Python does not show the iterators of `for` loops, or the callers' unfinished expressions.
        Those are settled by the choices made before the call, or before this turn of each `for`.
        """
        if script.signal:  # the env has caught it, and might go round for ever
            raise script.signal
        head, for_lines = self._reading.rounds[frame.f_lasti]
        last, self._at_round[head] = self._at_round.get(head, -1), script.at
        turns = [self._after_line.get(line, 0) for line in for_lines]
        settled = max([self._called, *turns])
        is_new = script.sums_loops and script.at == len(script.path) > script.since
        if is_new and settled <= last < script.at:
            held, caller = list[tuple[str, Any]](), frame
            while caller.f_back and caller.f_code is not Tracer.run.__code__:
                if caller.f_globals.get("__package__") != __package__:  # a stand-in has no state
                    held += [pair for pair in caller.f_locals.items() if pair[0] != ".0"]
                caller = caller.f_back
            if state := self._tracer.snapshot(held):
                answers = tuple(script.path[at] for at, _ in script.asked)
                script.signal = Repeat((script.path[:settled], frame.f_code, head, answers, state))


def _judge(error: BaseException) -> None:
    """An error that the env may catch must be its own, and not the doing of a stand-in."""
    if isinstance(error, ValueError) and "read-only" in str(error):
        script.signal = script.signal or Failure(error)
    elif isinstance(error, TypeError):
        _need_all_forgotten()
        if _STAND_INS.search(str(error)):
            script.signal = script.signal or Refusal(
                "it passes a continuous draw, a generator or a library's object to code that "
                f"cannot be followed; round the draw first, or {SIMULATE}"
            )


def _need_all_forgotten() -> None:
    # It is not raised here, as an error in a trace function ends the tracing.
    if labels := terms.forgotten - terms.kept:
        script.signal = script.signal or Needed(labels)


def _value_of(operand: tuple[str, ...], *scopes: Mapping[str, Any]) -> Any:
    """Without running any code. ABSENT if that cannot be told."""
    name, *attributes = operand or [""]
    scopes = *scopes, vars(builtins)
    value = next((scope[name] for scope in scopes if name in scope), ABSENT)
    for name in attributes:
        if name == "__class__":
            return object
        if type(value) is enum.EnumType and name in value.__members__:
            value = value[name]
        else:
            value = inspect.getattr_static(value, name, ABSENT)
            value = ABSENT if hasattr(type(value), "__get__") else value
    return value


def _is_never_forgotten(value: Any) -> bool:
    """If so, a forgotten attribute truly is not `value`, and `is` gives the right answer."""
    if isinstance(type(value), enum.EnumType) or type(value) is bool:
        return True
    return value is not ABSENT and not issubclass(type(value), _MAY_BE_FORGOTTEN)
