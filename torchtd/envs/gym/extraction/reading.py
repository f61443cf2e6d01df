"""What a function's bytecode mentions, and where in it something may need watching.

Nothing here shows a function to be harmless. What it does at those places is seen as it runs.
"""

import dis
import re
from collections.abc import Iterator, Mapping, Set
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

# Python keeps a function's or a class's annotations in these, and does not run them with it.
ANNOTATIONS = "__annotate__", "__annotate_func__"
_STORES = [
    f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("ATTR", "GLOBAL", "DEREF")
]
_VARIABLES = "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "STORE_FAST_LOAD_FAST"


class Reading(NamedTuple):
    """Of one code object. Places in it are the offsets of its instructions."""

    names: Set[str]  # attributes and globals, and text that could name one
    stored: Set[str]  # those that it assigns or deletes
    loaded: Set[str]  # those that it may read
    globals: Set[str]
    imports: Set[str]
    handles_errors: bool  # with `try` or `with`
    matches_containers: bool  # with a sequence or mapping pattern
    # For each `is`, but for `is None`: its right side, as ("self", "goal"), or () if not so simple.
    identities: Mapping[int, tuple[str, ...]]
    # Where a `while` goes round again: its first place, and the lines of the `for`s around it.
    rounds: Mapping[int, tuple[int, Set[int]]]


def nested(code: CodeType) -> Iterator[CodeType]:
    """It, and the functions and comprehensions defined in it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and inner.co_name not in ANNOTATIONS:
            yield from nested(inner)


@lru_cache(4096)
def read(code: CodeType) -> Reading:
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]

    def named(*opnames: str) -> set[Any]:
        return {each.argval for each in steps if each.opname in opnames}

    parts = [part for each in code.co_consts for part in (each if type(each) is tuple else [each])]
    texts = {part for part in parts if type(part) is str}
    texts |= {name for text in texts if "{" in text for name in re.findall(r"\.(\w+)", text)}
    mentions = [each for each in steps if each.opcode in dis.hasname]
    return Reading(
        names={*code.co_names, *texts},
        stored=named(*_STORES),
        loaded=texts | {each.argval for each in mentions if each.opname not in _STORES},
        globals=named("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"),
        imports=named("IMPORT_NAME"),
        handles_errors=bool(named("PUSH_EXC_INFO")),
        matches_containers=bool(named("MATCH_SEQUENCE", "MATCH_MAPPING")),
        identities={
            step.offset: operand
            for at, step in enumerate(steps)
            if step.opname == "IS_OP" and (operand := _last_operand(steps, at)) != ("None",)
        },
        rounds=_rounds(steps),
    )


def _last_operand(steps: list[dis.Instruction], at: int) -> tuple[str, ...]:
    """The variable and attributes that were loaded just before steps[at], by the only way there."""
    load = steps[at - 1]
    if steps[at].is_jump_target:
        return ()
    if load.opname == "LOAD_COMMON_CONSTANT":  # the compiler asks whether `any` is the builtin
        return ("None",)
    if load.opname == "LOAD_CONST" and type(load.argval) in (bool, type(None)):
        return (str(load.argval),)
    if load.opname == "LOAD_ATTR":
        return (*owner, load.argval) if (owner := _last_operand(steps, at - 1)) else ()
    if load.opname.startswith(_VARIABLES):  # one instruction may load two
        return load.argval[-1:] if type(load.argval) is tuple else (load.argval,)
    return ()


def _rounds(steps: list[dis.Instruction]) -> dict[int, tuple[int, set[int]]]:
    fors = [step for step in steps if step.opname == "FOR_ITER"]
    # The compiler may move `except` blocks to the end, out of the loops that they belong to.
    moved = min((step.offset for step in steps if step.opname == "PUSH_EXC_INFO"), default=2**62)
    rounds = {}
    for jump in steps:
        if "JUMP_BACKWARD" in jump.opname and "NO_INTERRUPT" not in jump.opname:
            head = next(step for step in steps if step.offset >= jump.argval)
            if head.opname != "FOR_ITER":
                rounds[jump.argval] = (
                    head.offset,
                    {
                        _line(loop)
                        for loop in fors
                        if loop.offset < head.offset < loop.argval
                        or (head.offset > moved and _line(loop) < _line(head))
                    },
                )
                if (
                    jump.opname == "JUMP_BACKWARD"
                ):  # within one line, a trace may be told this place
                    rounds[jump.offset] = rounds[jump.argval]
    return rounds


def _line(step: dis.Instruction) -> Any:
    return (step.positions and step.positions.lineno) or 0
