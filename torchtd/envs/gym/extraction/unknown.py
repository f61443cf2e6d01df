"""Values left out of the state. An Unknown stands for every value at once, and tells if it matters.

It is not a subclass of int or list, which C code would read unseen.
"""

import math
import operator
from collections.abc import Callable, Container, Iterator
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Any, NoReturn

import numpy as np

from torchtd.envs.gym.extraction.continuous import NUMBERS, Continuous
from torchtd.envs.gym.extraction.script import Needed, script

# Labels of what is unknown without being an attribute.
SEED, TIME = "the seed given to reset", "the time of day"
MOST_QUESTIONS = 5
NEVER = 2**62
_OPERANDS = NUMBERS | {bool, np.bool_, str, np.ndarray, Continuous}
_WRITERS = frozenset({"append", "appendleft", "add", "extend", "update", "clear", "fill"})
_ARITHMETIC = frozenset({"add", "subtract", "multiply", "divide", "maximum", "minimum", "sqrt"})
_SUMMARIES = frozenset({np.mean, np.sum, np.std, np.max, np.min, np.round, np.copy})


class Terms:
    """What Unknowns may take for granted, in the env being walked."""

    def __init__(self) -> None:
        self.eager = False  # it may test `is True`, which only a real bool passes
        self.named: Container[str] | None = None  # the attributes that it may read, unless any
        self.forgotten: set[str] = set()  # the labels of those that have held an Unknown
        self.kept: set[str] = set()  # and of those that do not in this call
        self.clocks: dict[str, tuple[int, int]] = {}  # each one's first value and stride
        self.indexed: set[str] = set()  # the labels of the containers whose entries are read
        self.mixed: set[str] = set()  # and of those that hold more than numbers

    begin = __init__  # on another env

    def note(self, labels: set[str], label: str) -> None:
        """An entry that is not a number may be None, or be shared with the state."""
        labels.add(label)
        if label in self.indexed and label in self.mixed:
            script.stop(Needed({label}))


terms = Terms()


class Unknown:
    """Made from the attributes in `_labels`; if `_shift` is set, it is one of them plus that.

    No two values share an Unknown, since Python takes entries that are identical to be equal.
    """

    __slots__ = ("_labels", "_shift")

    def __init__(self, labels: frozenset[str], shift: int | None = None) -> None:
        self._labels, self._shift = labels, shift

    def _need(self, *_: Any, **__: Any) -> NoReturn:
        script.stop(Needed(self._labels))

    __class__ = property(_need)  # type: ignore[assignment]

    def _derive(self, *others: Any) -> "Unknown":
        labels = self._labels
        for other in others:
            if type(other) is Unknown:
                labels |= other._labels
            elif type(other) not in _OPERANDS:  # `a_list += unknown` would change the list
                self._need()
        return Unknown(labels)

    def _derive_or_fail(self, *others: Any) -> "Unknown":
        return self._need() if script.catches else self._derive(*others)

    def __add__(self, other: Any) -> "Unknown":
        if type(other) is int and self._shift is not None:
            return Unknown(self._labels, self._shift + other)
        if type(other) is list:  # a longer copy of a log
            self._write(*other)
            return self._derive()
        return self._derive(other)

    def __sub__(self, other: Any) -> "Unknown":
        return self + -other if type(other) is int else self._derive(other)

    def __iadd__(self, other: Any) -> "Unknown":
        if type(other) is not list:
            return self + other
        self._write(other)
        return self

    def __radd__(self, other: Any) -> "Unknown":
        return self + other if type(other) is int else self._derive(other)

    def __deepcopy__(self, _: Any = None) -> "Unknown":
        return self._derive()

    __copy__ = __deepcopy__

    def __bool__(self) -> bool:
        return bool(self != 0)

    def _label(self) -> str:
        """The attribute that this is, untouched."""
        return next(iter(self._labels)) if self._shift == 0 else self._need()

    def __getitem__(self, key: Any) -> "Unknown":
        if type(key) is not slice:  # which gives a copy, and no entry
            terms.note(terms.indexed, self._label())
        return self._derive_or_fail()

    def __setitem__(self, _: Any, value: Any) -> None:
        self._derive_or_fail()
        self._write(value)

    def _write(self, *values: Any, **named: Any) -> None:
        label = self._label()
        for value in (*values, *named.values()):
            kind = type(value)
            if kind not in NUMBERS and not (kind is Unknown and value._shift is None):
                terms.note(terms.mixed, label)
                if issubclass(kind, Iterator):  # running it may draw
                    self._need()

    def __getattr__(self, name: str) -> Any:
        if name in _WRITERS:
            return self._write
        if name == "get":
            return lambda key, default=None: self[key] if type(default) in NUMBERS else self._need()
        return self._derive if name == "copy" else self._need()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        is_sum = method == "__call__" and not options and ufunc.__name__ in _ARITHMETIC
        return self._derive_or_fail(*inputs) if is_sum else self._need()

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        return self._derive(*args) if function in _SUMMARIES and not options else self._need()


def unknown_attribute(label: str) -> Unknown:
    return Unknown(frozenset({label}), 0)


class Question:
    """A comparison of an Unknown. It is answered both ways, once something depends on it."""

    __slots__ = ("_answer", "_clock", "_labels")

    def __init__(self, value: Unknown, op: Callable[[Any, Any], Any], other: Any) -> None:
        self._labels = value._labels
        self._answer: bool | None = None
        self._clock: tuple[int, int, Callable[[Any, Any], Any], float] | None = None
        if type(other) is Unknown:
            self._labels |= other._labels
        elif type(other) in NUMBERS and value._shift is not None:
            (label,) = value._labels
            if clock := terms.clocks.get(label):
                self._clock = clock[0] + value._shift, clock[1], op, float(other)

    def _spans(self) -> tuple[tuple[tuple[int, int], bool], ...]:
        """Each answer, with the steps of an episode at which it can be the right one."""
        if self._answer is not None:
            return ((script.steps, self._answer),)
        if self._clock is None:
            return (script.steps, False), (script.steps, True)
        return _clock_spans(*self._clock, *script.steps)

    def _truncation(self) -> tuple[int, bool]:
        """The first step at which it is true, and whether at some step it is false."""
        return _truncation(self._spans())

    def __bool__(self) -> bool:
        if self._answer is None:
            if len(script.asked) >= MOST_QUESTIONS:
                script.stop(Needed(self._labels))
            spans = self._spans()
            script.steps, self._answer = spans[script.answer(self, len(spans))]
        return self._answer

    def _need(self, *_: Any, **__: Any) -> NoReturn:
        script.stop(Needed(self._labels))

    __class__ = property(_need)  # type: ignore[assignment]
    __getattr__ = _need


@lru_cache(256)
def _truncation(spans: tuple[tuple[tuple[int, int], bool], ...]) -> tuple[int, bool]:
    first = min((steps[0] for steps, answer in spans if answer), default=NEVER)
    return first, not all(answer for _, answer in spans)


@lru_cache(256)
def _clock_spans(
    start: int, stride: int, op: Callable[[Any, Any], bool], bound: float, first: int, last: int
) -> tuple[tuple[tuple[int, int], bool], ...]:
    crossing = (bound - start) / stride + 1
    near = range(int(crossing) - 1, int(crossing) + 3) if math.isfinite(crossing) else ()
    edges = [first, *(step for step in near if first < step <= last), last + 1]
    spans = []
    for answer, run in groupby(
        pairwise(edges), lambda span: op(start + (span[0] - 1) * stride, bound)
    ):
        pieces = list(run)
        spans.append(((pieces[0][0], pieces[-1][1] - 1), answer))
    return tuple(spans)


def _comparison(op: Callable[[Any, Any], Any]) -> Callable[[Unknown, Any], Any]:
    def compare(value: Unknown, other: Any) -> Any:
        if script.thread is None:  # the state is being compared with what it was
            return op is operator.ne
        if type(other) is np.ndarray:
            value._need()
        question = Question(value, op, other)
        return bool(question) if terms.eager else question

    return compare


def _answered(name: str) -> Callable[..., Any]:
    def method(question: Question, *others: Any) -> Any:
        result = getattr(bool(question), name)(*others)
        return question._need() if result is NotImplemented else result

    return method


def _define(kind: type, names: str, method_for: Callable[[str], Any]) -> None:
    for name in names.split():
        setattr(kind, f"__{name}__", method_for(f"__{name}__"))


_COMPARISONS = "lt le gt ge eq ne"
_SAFE = "rsub mul rmul neg pos abs round and rand or ror xor rxor"
_RISKY = "truediv rtruediv floordiv rfloordiv mod rmod pow rpow"
_OPAQUE = (
    "index int float complex floor ceil trunc hash repr format len iter reversed contains delitem "
    "invert lshift rlshift rshift rrshift divmod rdivmod matmul rmatmul array reduce_ex"
)
_define(Unknown, _COMPARISONS, lambda name: _comparison(getattr(operator, name)))
_define(Unknown, _SAFE, lambda _: Unknown._derive)
_define(Unknown, _RISKY, lambda _: Unknown._derive_or_fail)
_define(Unknown, _OPAQUE, lambda _: Unknown._need)
_define(Question, f"{_RISKY} {_OPAQUE} getitem", lambda _: Question._need)
_define(Question, f"{_COMPARISONS} {_SAFE} add radd sub int index", _answered)
