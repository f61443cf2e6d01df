"""Finding the algorithm that a user names, and what its target asks of a learner."""

import importlib.util
import os
import runpy
import sys
import traceback
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import NamedTuple

import torch

from torchtd.algorithms.catalog import ALGORITHMS, Algorithm
from torchtd.algorithms.credit import OneStep
from torchtd.algorithms.tables import Estimates, SecondTableNeeded, Target, Transition, row
from torchtd.errors import UsageError, unknown
from torchtd.ops import Memory, Value, constant, record

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


def find(algo: object) -> tuple[str, Algorithm]:
    """From a name, `module:function`, a target or an `Algorithm`; with the name to save it by."""
    if isinstance(algo, str) and ":" not in algo:
        if algo not in ALGORITHMS:
            raise unknown("algorithm", algo, ALGORITHMS)
        return algo, ALGORITHMS[algo]
    rule = _import(algo) if isinstance(algo, str) else algo
    if not isinstance(rule, Algorithm):
        if not callable(rule):
            raise UsageError(f"algo must be a name or a function of (q, t), not {rule!r}.")
        rule = Algorithm(rule)
    return algo if isinstance(algo, str) else _name(rule), rule


def _name(rule: Algorithm) -> str:
    """Such as `module:function(weight=0.5)+Traces`, so that variants of a target stay apart."""
    function = _function(rule)
    name = f"{function.__module__}:{getattr(function, '__name__', type(function).__name__)}"
    bound = getattr(rule.target, "keywords", {}).items()
    if numbers := [f"{key}={value}" for key, value in bound if isinstance(value, Real)]:
        name += f"({','.join(numbers)})"
    return name if rule.credit is OneStep else f"{name}+{rule.credit.__name__}"


def _function(algorithm: Algorithm) -> Target:
    return getattr(algorithm.target, "func", algorithm.target)  # sees through functools.partial


def _import(reference: str) -> object:
    module, _, name = reference.rpartition(":")
    try:
        contents = _run_afresh(module)
    except Exception as error:
        raise UsageError(f"Cannot load the rule {reference}: {_explain(error)}") from error
    if name not in contents:
        functions = [key for key, value in contents.items() if callable(value)]
        raise unknown(f"rule in {module}", name, functions)
    return contents[name]


def _run_afresh(module: str) -> dict[str, object]:
    """Run a file or a module from its source, so that no edit to it is ever missed."""
    is_path = module.endswith(".py")
    folder = os.path.abspath(Path(module).parent if is_path else os.curdir)
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        if is_path:
            return runpy.run_path(module, run_name=Path(module).stem)
        spec = None if module == "__main__" else importlib.util.find_spec(module)
        # A package's own file only gathers names, and a running script must not start again.
        if spec and spec.submodule_search_locations is None and str(spec.origin).endswith(".py"):
            return runpy.run_path(str(spec.origin), run_name=module)
        return vars(importlib.import_module(module))
    finally:
        sys.path.remove(folder)


class Needs(NamedTuple):
    next_action: bool
    second_table: bool


def needs(algorithm: Algorithm, n_actions: int, real: torch.dtype) -> Needs:
    """Record the target once on a stand-in, to see what it reads and that it can be recorded."""
    memory = Memory(1, torch.device("cpu"), real)
    width = 1 if algorithm.predicts else n_actions
    table = memory.table("q", 2 * (width + 1), width, real)
    my = memory.registers(index=torch.int32, next_action=torch.int32, real=real, out=real)

    def policy(q: Estimates, state: Value) -> Value:
        return row(q, state) * constant([1.0] * n_actions, real)  # as wide under prediction

    def probe(double: bool) -> None:
        q = Estimates(table, side=my.index if double else None)
        state, action = my.index.below(table.rows // (1 + double)), my.index.below(width)
        real, ended = my.real, my.real > 0
        t = Transition(state, action, real, state, action, real, ended, real, policy)
        target = algorithm.target(q, replace(t, next_action=my.next_action.below(width)))
        if not isinstance(target, Value) or target.width > 1:
            raise TypeError("a target returns one number for each learner, built from q and t")
        my.out = target

    try:
        try:
            double, program = False, record(lambda: probe(False), real)
        except SecondTableNeeded:
            double, program = True, record(lambda: probe(True), real)
    except Exception as error:
        raise UsageError(f"Cannot compile the rule: {_explain(error, algorithm)}") from error
    if double and (algorithm.credit is not OneStep or algorithm.predicts):
        raise UsageError("A target that uses q.other works only as one-step control.")
    reads_it = any(register.tensor is my["next_action"] for register in program.registers)
    return Needs(
        (reads_it or algorithm.credit.needs_next_action) and not algorithm.predicts, double
    )


def _explain(error: Exception, algorithm: Algorithm | None = None) -> str:
    """The error, and the user's own line that led to it."""
    text = f"{type(error).__name__}: {error}"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_PACKAGE, "<frozen", os.path.dirname(os.__file__)))
    ]
    code = getattr(algorithm and _function(algorithm), "__code__", None)
    # The rule's own file comes before any library that it calls.
    frames = [frame for frame in frames if code and frame.filename == code.co_filename] or frames
    if frames:
        return f"{text}\n  {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}"
    return f"{text}\n  {code.co_filename}, line {code.co_firstlineno}" if code else text
