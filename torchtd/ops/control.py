"""Branches and loops that each learner takes on its own.

A value computed inside a block stays there; results leave through registers and tables.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from torchtd.ops.memory import variables
from torchtd.ops.tape import Node, Op, current_tape, intercepted_by, operation
from torchtd.ops.value import Operand, Value, single


def when(condition: Operand, rare: bool = False) -> AbstractContextManager[None]:
    """Only learners that meet `condition` read and write in this block.

    `rare` is a hint that jumping over the block usually beats masking it.
    """
    return current_tape().inside(_conditional(Op.WHEN, condition, bool(rare)))


@contextmanager
def repeat_while(condition: Callable[[], Value], together: bool = False) -> Iterator[None]:
    """Each learner repeats this block for as long as its `condition()` holds.

    `together` is a hint that learners take about as many turns, so that masking beats parting.
    """
    tape = current_tape()
    with tape.inside(_conditional(Op.WHILE, condition(), together)):
        yield
        tape.append(_conditional(Op.AGAIN, condition()))


@operation
def _conditional(op: Op, condition: Operand, hint: bool | None = None) -> Node:
    return Node(op, (single(condition, torch.bool).node,), detail=hint)


@contextmanager
def counting(count: Operand, together: bool = False) -> Iterator[Value]:
    """Run this block for 0, 1, … `count` - 1, in order."""
    with intercepted_by(None):  # the counter needs neither 64 bits nor a check
        loop = variables(turn=0)
    with repeat_while(lambda: loop.turn < count, together):
        yield loop.turn
        with intercepted_by(None):
            loop.turn += 1


@contextmanager
def each(count: Value) -> Iterator[Value]:
    """Run this block for 0, 1, … `count` - 1 at once. No two turns may touch the same entry."""
    tape = current_tape()
    with tape.inside(Node(Op.EACH, (count.node,))):
        yield Value(tape.append(Node(Op.TURN, dtype=torch.int32)))
