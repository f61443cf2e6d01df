"""Filling in the settings that the user left out, and checking that they fit together."""

from dataclasses import replace
from typing import Any

import numpy as np

from torchtd import settings as defaults
from torchtd.algorithms.catalog import Algorithm
from torchtd.curves import CURVE_POINTS
from torchtd.envs.problem import Problem
from torchtd.errors import UsageError, unknown
from torchtd.settings import KEEPABLE, OPTIONAL, Settings
from torchtd.training import checks

_TRACES = ("accumulating", "replacing")
_NUMERIC = ("alpha", "epsilon", "temperature", "gamma", "lam", "n_step", "init")
_DTYPES = ("float32", "float64")


def complete(
    given: Settings, algorithm: Algorithm, problem: Problem, logged: bool, endless: bool
) -> Settings:
    """With every default filled in, and counts and names in their plain forms."""
    _refuse_conflicts(given, algorithm, problem)
    keep = _kept(given.keep)
    fallbacks = _fallbacks(given, algorithm, problem, endless)
    fallbacks["curve_points"] = CURVE_POINTS if logged or "curves" in keep else 1
    full = replace(given, **{k: v for k, v in fallbacks.items() if getattr(given, k) is None})

    unit = "steps" if full.episodes is None else "episodes"
    budget = (
        checks.MOST if getattr(full, unit) is None else checks.whole(unit, getattr(full, unit), 1)
    )
    counts_visits = isinstance(full.alpha, str) and full.alpha.startswith("visits")
    dtype = str(full.dtype or _DTYPES[counts_visits]).removeprefix("torch.")
    if dtype not in _DTYPES:
        raise unknown("dtype", full.dtype, _DTYPES)
    if full.trace not in (None, *_TRACES):
        raise unknown("trace", full.trace, _TRACES)
    seconds = checks.array("checkpoint_seconds", full.checkpoint_seconds)
    if seconds.ndim or not seconds >= 0:
        raise UsageError(f"checkpoint_seconds must be 0 or more, not {full.checkpoint_seconds}.")
    return replace(
        full,
        **{name: _own_copy(name, getattr(full, name)) for name in _NUMERIC},
        n_envs=checks.whole("n_envs", full.n_envs, 1),
        steps=full.steps and budget,
        episodes=full.episodes and budget,
        dtype=dtype,
        seed=checks.whole("seed", full.seed, 0, 2**64 - 1),
        first_learner=checks.whole("first_learner", full.first_learner, 0, 2**62),
        device=str(full.device),
        keep=keep,
        snapshots=sorted(
            {checks.whole("snapshots", at, 0, budget) for at in _many(full.snapshots)}
        ),
        evaluations=1 if endless else _evaluations(full, algorithm, problem, budget, logged),
        curve_points=min(checks.whole("curve_points", full.curve_points, 1), budget),
        checkpoint_seconds=float(seconds),
    )


def _refuse_conflicts(given: Settings, algorithm: Algorithm, problem: Problem) -> None:
    for name in OPTIONAL:
        if getattr(given, name) is not None and name not in algorithm.settings:
            raise UsageError(f"{given.algo} does not use {name}. Leave it out.")
    if given.steps is not None and given.episodes is not None:
        raise UsageError("Give one budget, steps or episodes, not both.")
    if given.epsilon is not None and given.temperature is not None:
        raise UsageError("Explore by epsilon or by temperature, not both.")
    if problem.n_envs and given.n_envs not in (None, problem.n_envs):
        raise UsageError(
            f"n_envs is {given.n_envs}, but the VectorEnv has {problem.n_envs}. Leave it out."
        )


def _fallbacks(
    given: Settings, algorithm: Algorithm, problem: Problem, endless: bool
) -> dict[str, Any]:
    has_budget = not endless or given.steps is not None or given.episodes is not None
    optional = {
        "lam": 0.9,
        "n_step": 4,
        "trace": _TRACES[not algorithm.predicts],
        "policy": "uniform",
    }
    if given.temperature is None:
        optional["epsilon"] = "linear:0.1:0" if has_budget else 0.1
    fallbacks = {name: value for name, value in optional.items() if name in algorithm.settings}
    n_envs, steps = defaults.DEFAULT_N_ENVS, defaults.DEFAULT_STEPS
    if problem.mdp is None:
        n_envs, steps = defaults.DEFAULT_OUTSIDE_N_ENVS, defaults.DEFAULT_OUTSIDE_STEPS
    if given.episodes is None and not endless:
        fallbacks["steps"] = steps
    return fallbacks | {"alpha": algorithm.alpha, "n_envs": problem.n_envs or n_envs}


def _evaluations(
    given: Settings, algorithm: Algorithm, problem: Problem, budget: int, logged: bool
) -> int:
    """As many as cost under a tenth of the training. It depends on no learner and no device."""
    if given.evaluations is not None:
        count = min(checks.whole("evaluations", given.evaluations, 1), budget)
        if count > 1 and problem.vector_env is not None:
            raise UsageError(
                "A VectorEnv that is busy training cannot also be evaluated in. Pass a function "
                "that makes an env, or leave evaluations out."
            )
        return count
    if (mdp := problem.mdp) is None:
        return 1
    # Costs are in steps of training: for reading a table, and for a share of solving the model.
    outcomes = len(mdp.probability)
    cost = mdp.n_rows * (1 if algorithm.predicts else mdp.n_actions) / 2 + outcomes / 4
    if not algorithm.predicts and outcomes > mdp.legal.sum():  # following a policy through chance
        cost += outcomes / mdp.n_actions * min(mdp.time_limit or 20, 10_000) / 8
    steps = budget * (1 if given.episodes is None else 20)
    least = 10 if logged and cost < 20_000 else 1
    return min(max(least, int(steps / (16 * cost + 2000))), CURVE_POINTS, budget)


def _own_copy(name: str, value: Any) -> Any:
    """Numbers in one form that can be saved, however they were given: a number or an array."""
    if value is None or type(value) in (str, int, float):
        return value
    numbers = checks.array(name, value)
    return numbers if numbers.ndim else numbers.item()


def _kept(keep: Any) -> list[str]:
    names = KEEPABLE if keep is None else _many(keep)
    for name in names:
        if name not in KEEPABLE:
            raise unknown("result to keep", name, KEEPABLE)
    return [name for name in KEEPABLE if name in names]


def _many(value: Any) -> list:
    return (
        [] if value is None else np.ravel(list(value) if isinstance(value, set) else value).tolist()
    )
