"""Finding out, from a recorded target, whether it changes the reward.

A step's own reward is what the target gives when the values that it bootstraps from are 0. Credit
that adds up or averages rewards uses that. Where it is just `t.reward`, the work is left out.
"""

import math

from torchtd.ops import Program, Table
from torchtd.ops.program import walk
from torchtd.ops.tape import Node, Op

_KEEP_ZERO = (
    *(Op.ADD, Op.SUB, Op.MAX, Op.MIN, Op.CAST, Op.STACK, Op.ROW_MAX, Op.ROW_SUM, Op.CUMSUM),
    Op.COLUMN,
)


def is_just(reward: Node, own_reward: Node, nodes: list[Node]) -> bool:
    """Whether `own_reward`, recorded in `nodes`, is surely `reward` plus terms that are 0."""
    zero: set[Node] = set()
    same = {reward}
    for node in walk(nodes):
        if _is_zero(node, zero):
            zero.add(node)
        elif node.op is Op.WHERE and same.issuperset(node.args[1:]):
            same.add(node)
        elif node.op in (Op.ADD, Op.SUB):
            a, b = node.args
            if (a in same and b in zero) or (node.op is Op.ADD and a in zero and b in same):
                same.add(node)
    return own_reward in same


def _is_zero(node: Node, zero: set[Node]) -> bool:
    """Constant folding, given the earlier nodes that are `zero`."""
    match node.op:
        case Op.CONSTANT:
            return not any(node.detail)
        case Op.MUL:
            return not zero.isdisjoint(node.args)
        case Op.DIV | Op.PICK:
            return node.args[0] in zero
        case Op.WHERE:
            return zero.issuperset(node.args[1:])
        case Op.ROW_MAX if node.args[0].op is Op.WHERE:  # over the legal actions
            _, legal, illegal = node.args[0].args
            masked = illegal.op is Op.CONSTANT and illegal.detail == (-math.inf,)
            return legal in zero and (masked or illegal in zero)
    return node.op in _KEEP_ZERO and zero.issuperset(node.args)


def copies_of(q: Table, step: Program) -> set[Table]:
    """The tables into which `step` writes numbers that come from `q`, by taint analysis."""
    tainted: set[object] = {q}
    before = 0
    while before < len(tainted):
        before = len(tainted)
        for node in (node for node in walk(step.nodes) if node.dtype.is_floating_point):
            if node.op in (Op.STORE, Op.SET):
                if node.args[0] in tainted:
                    tainted.add(node.detail)
            elif not tainted.isdisjoint(
                [node.detail] if node.op in (Op.LOAD, Op.GET) else node.args
            ):
                tainted.add(node)
    return {table for table in step.tables if table in tainted}


def read_only_at(state: Node, nodes: list[Node]) -> set[Table]:
    """The tables that `nodes` read in the row of `state`, and in no other."""
    loads = [node for node in walk(nodes) if node.op is Op.LOAD]
    return {n.detail for n in loads} - {n.detail for n in loads if n.args[0] is not state}
