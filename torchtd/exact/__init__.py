"""Exact answers from a known model: optimal values, a policy's values, and learners' scores."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchtd.exact.optima import (
        never_ends,
        optimal_gain,
        optimal_return,
        optimal_returns_by_row,
    )
    from torchtd.exact.returns import PolicyScores, greedy_returns, score_policies, scoring_cost
    from torchtd.exact.scores import score_tables
    from torchtd.exact.solution import Solution, solve, solve_mdp
    from torchtd.exact.task import terminal_rows
    from torchtd.exact.truth import Truth, gain_gap

__all__ = [
    "PolicyScores",
    "Solution",
    "Truth",
    "gain_gap",
    "greedy_returns",
    "never_ends",
    "optimal_gain",
    "optimal_return",
    "optimal_returns_by_row",
    "score_policies",
    "score_tables",
    "scoring_cost",
    "solve",
    "solve_mdp",
    "terminal_rows",
]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that a run that is never scored does not load the solvers."""
    modules = ("task", "scores", "optima", "returns", "truth", "solution")
    for module in modules if name in __all__ else ():
        if name in (names := vars(importlib.import_module(f"{__name__}.{module}"))):
            return globals().setdefault(name, names[name])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
