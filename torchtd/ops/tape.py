"""The tape on which operations are recorded."""

import enum
import functools
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


class Op(enum.StrEnum):
    """All that an engine has to know. The rest of the vocabulary is made of these."""

    # Entry by entry, on arguments of one dtype. Fractions follow IEEE 754, and integers wrap.
    ADD = enum.auto()
    SUB = enum.auto()
    MUL = enum.auto()
    DIV = enum.auto()  # of integers: toward zero, and never by 0 or -1
    SQRT = enum.auto()
    MAX = enum.auto()  # a if a > b else b
    MIN = enum.auto()  # a if a < b else b
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    SHIFT = enum.auto()  # right by `detail` places, bringing in zeros
    LT = enum.auto()
    LE = enum.auto()
    EQ = enum.auto()
    WHERE = enum.auto()
    CAST = enum.auto()  # a fraction that does not fit its integer gives any number
    VIEW = enum.auto()
    # Making rows, and taking them apart.
    CONSTANT = enum.auto()  # the numbers in `detail`
    STACK = enum.auto()
    COLUMN = enum.auto()  # the entry at `detail`
    PICK = enum.auto()  # the entry at each learner's own index
    ROW_MAX = enum.auto()
    ROW_SUM = enum.auto()
    CUMSUM = enum.auto()
    # The table or register in `detail`.
    LOAD = enum.auto()
    STORE = enum.auto()
    GET = enum.auto()
    SET = enum.auto()
    # Blocks, which govern a `body`.
    WHEN = enum.auto()  # `detail` says whether it is rare
    WHILE = enum.auto()  # `detail` says whether learners keep together
    AGAIN = enum.auto()  # ends the body of a WHILE, with its condition for another turn
    EACH = enum.auto()
    TURN = enum.auto()  # begins the body of an EACH, and numbers its turns


@dataclass(eq=False)
class Node:
    """One recorded operation. Its result has shape [n_envs, width]."""

    op: Op
    args: tuple["Node", ...] = ()
    dtype: torch.dtype = torch.bool
    width: int = 1
    detail: Any = None
    body: list["Node"] = field(default_factory=list)


class Tape:
    """Operations in order, with each repeated computation recorded once."""

    def __init__(self, real: torch.dtype) -> None:
        self.real = real  # the dtype of fractions that have no other to go by
        self.nodes: list[Node] = []
        self._known: ChainMap[tuple, Any] = ChainMap()
        self._in_reach: set[Node] = set()
        self.refusal: Exception | None = None  # one that a library may have swallowed
        self.interceptor: Callable[..., Any] | None = None  # see `operation`
        self.observers: dict[object, Any] = {}  # by owner; each has `before_append(node)`
        self._clock = 0
        self._loop_began = 0
        self._last_written: dict[object, int] = {}

    @property
    def depth(self) -> int:
        """How many blocks are open."""
        return len(self._known.maps) - 1

    def append(self, node: Node) -> Node:
        self.require_in_reach(*node.args)
        for observer in self.observers.values():
            observer.before_append(node)
        self.nodes.append(node)
        self._in_reach.add(node)
        return node

    def require_in_reach(self, *nodes: Node) -> None:
        if not self._in_reach.issuperset(nodes):
            raise TypeError(
                "this uses a value from a block or a call that has ended; choose with "
                "where(condition, a, b), or keep the value in the state"
            )

    def compute(self, node: Node) -> Node:
        """Record a node that has no effect, or return its equal from earlier on the tape."""
        if self.refusal:
            raise self.refusal
        return self.once(self._key(node), lambda: self.append(node))

    def once(self, key: tuple, make: Callable[[], T]) -> T:
        """What `make` records, unless that is still in reach under the same `key`."""
        for known in self._known.maps:
            if key in known:
                return known[key]
        made = self._known[key] = make()
        return made

    def knows(self, key: tuple) -> bool:
        return key in self._known

    def recall(self, node: Node) -> Node | None:
        return self._known.get(self._key(node))

    def write(self, node: Node) -> None:
        """Record a node that changes the table or register in its `detail`."""
        self.append(node)
        self._clock += 1
        self._last_written[node.detail] = self._clock

    @contextmanager
    def inside(self, block: Node) -> Iterator[None]:
        outside = self.nodes, self._known, self._loop_began
        self.append(block)
        self.nodes, self._known = block.body, self._known.new_child()
        if block.op is Op.WHILE:
            # A later turn of the loop may see writes that are not on the tape yet.
            self._clock += 1
            self._loop_began = self._clock
        yield
        self._in_reach.difference_update(block.body)
        self.nodes, self._known, self._loop_began = outside

    def _key(self, node: Node) -> tuple:
        reads_memory = node.op in (Op.LOAD, Op.GET)
        version = reads_memory and max(self._last_written.get(node.detail, 0), self._loop_began)
        # repr tells 0.0 from -0.0.
        detail = repr(node.detail) if node.op is Op.CONSTANT else node.detail
        return node.op, node.args, node.dtype, node.width, detail, version


recording: ContextVar[Tape] = ContextVar("tape")


def current_tape() -> Tape:
    if (tape := recording.get(None)) is None:
        raise TypeError(
            "per-learner values exist only while torchtd is calling a rule or a simulator; "
            "elsewhere, use math or NumPy"
        )
    return tape


def operation(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a function that users' code can call, so that the tape's interceptor gets the call.

    What the function itself calls is not intercepted, so its own integers wrap as they always do.
    A simulator's signature has the function's name in it: renaming one refuses saved runs.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        interceptor = getattr(recording.get(None), "interceptor", None)
        if interceptor is None:
            return function(*args, **kwargs)
        with intercepted_by(None):
            return interceptor(function, *args, **kwargs)

    return call


@contextmanager
def intercepted_by(interceptor: Callable[..., Any] | None) -> Iterator[None]:
    """In this block an operation is `interceptor(function, *args)`, or with None just itself."""
    tape = current_tape()
    outside, tape.interceptor = tape.interceptor, interceptor
    try:
        yield
    finally:
        tape.interceptor = outside
