"""Branches and loops that each learner takes on its own.

A value computed inside a block stays there; results leave through registers and tables.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from torchtd.ops.memory import variables
from torchtd.ops.tape import Node, current_tape
from torchtd.ops.value import Value, constant


def when(condition: Value, rare: bool = False) -> AbstractContextManager[None]:
    """Only learners that meet `condition` read and write in this block.

    `rare` is a hint that jumping over the block usually beats masking it.
    """
    return current_tape.get().inside(Node("when", (condition.node,), detail=rare))


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    """Each learner repeats this block for as long as its `condition()` holds."""
    tape = current_tape.get()
    loop = Node("while", (condition().node,))
    with tape.inside(loop):
        yield
        tape.nodes.append(Node("again", (condition().node,)))


@contextmanager
def counting(count: Value) -> Iterator[Value]:
    """Run this block for 0, 1, … `count` - 1, in order."""
    loop = variables(turn=constant(0, torch.int32))
    with repeat_while(lambda: loop.turn < count):
        yield loop.turn
        loop.turn += 1


@contextmanager
def each(count: Value) -> Iterator[Value]:
    """Run this block for 0, 1, … `count` - 1 at once. No two turns may touch the same entry."""
    tape = current_tape.get()
    with tape.inside(Node("each", (count.node,))):
        turn = Node("turn", dtype=torch.int32)
        tape.nodes.append(turn)
        yield Value(turn)
