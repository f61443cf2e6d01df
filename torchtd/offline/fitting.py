"""`fit`: from a log of episodes to values, intervals and a policy."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from torchtd.checks import to_numpy, whole
from torchtd.envs.given import from_file
from torchtd.envs.labels import ONLY_STATE, listed
from torchtd.errors import UsageError, unknown
from torchtd.files import PathLike, require_room
from torchtd.offline.columns import Layout
from torchtd.offline.empirical import Model, Task, one_step, whole_returns
from torchtd.offline.given import chances_of
from torchtd.offline.importance import earned, estimate, reweighted
from torchtd.offline.log import Log
from torchtd.offline.reading import read_log
from torchtd.offline.result import Fit
from torchtd.offline.saving import FILES
from torchtd.offline.sources import Source
from torchtd.offline.tables import Tables
from torchtd.offline.valuation import Valuer
from torchtd.settings import SETTINGS

_ALGOS = {
    "td0": Valuer.behaviour,
    "mc": Valuer.behaviour,
    "q_learning": Valuer.recommendation,
    "model_optimum": Valuer.plain_optimum,
}


def fit(
    log: Source,
    algo: str = "td0",
    *,
    policy: Any = None,
    gamma: float = 0.99,
    n_envs: int = 200,
    seed: int = 0,
    max_sweeps: int = 100_000,
    out: PathLike | None = None,
    **layout: Unpack[Layout],
) -> Fit:
    """Value the logged behaviour, recommend a policy, or evaluate one, from a log of steps.

    Args:
        log: A DataFrame, a mapping of columns, or a CSV, Parquet, Excel, JSON Lines or .npz file.
        algo: `td0` and `mc` value the logged behaviour. `q_learning` recommends the policy that
            the evidence supports. `model_optimum` takes the log's model at its word.
        policy: A policy to evaluate: a mapping from states to actions or to `{action: chance}`,
            a table, "uniform", a run, a solution or a fit.
        gamma: The discount.
        n_envs: The resamples from which the intervals come.
        seed: Sets the resamples and the held-out folds.
        max_sweeps: The sweeps after which a set of values is given up.
        out: A folder to save in.
        **layout: The log's own names for `episode`, `state`, `action`, `reward`, `next_state`,
            `terminated`, `truncated`, `time` and `propensity`, with `()` for a column that it
            lacks; `ignore`, for columns that mean nothing; `bandit=True` if each row is an
            episode; and `ends`, `time_limit`, `decimal`, `encoding` and `sheet`, which say how to
            read a log that could mean two things.

    Returns:
        The values with their intervals, the start value, and any policy, Q and model.

    Raises:
        NotConverged: If the values have no limit, or did not reach it.
    """
    if not isinstance(algo, str) or algo not in _ALGOS:
        raise unknown("batch algorithm", algo, _ALGOS)
    if policy is not None and algo != "td0":
        raise UsageError(f"policy= evaluates a policy, which {algo} does not do. Leave algo out.")
    gamma = replace(SETTINGS["gamma"], form="constant").checked(gamma)
    n_envs, seed = whole("n_envs", n_envs, 1), whole("seed", seed, 0, 2**64 - 1)
    max_sweeps = whole("max_sweeps", max_sweeps, 1)
    if dropped := sorted({"device", "engine"} & layout.keys()):
        raise UsageError(f"fit has no {dropped[0]}=, as it always runs on the CPU. Leave it out.")
    if out is not None:
        require_room(Path(out).expanduser(), FILES)

    acts = policy is not None or _ALGOS[algo] is not Valuer.behaviour
    skipped = [] if policy is not None else ["propensity"] if acts else ["propensity", "action"]
    steps = read_log(log, layout, skipped, needs_order=algo == "mc")
    with np.errstate(all="ignore"):  # values that overflow have not converged
        model = one_step(steps, Task(gamma, max_sweeps))
        valuer = Valuer(steps, model, model.varies(), n_envs, seed)
        figures: dict[str, Any] = {}
        if algo == "mc":
            returns = whole_returns(steps, model)
            valued = Valuer(steps, returns, valuer.varies, n_envs, seed).behaviour()
        elif policy is None:
            valued = _ALGOS[algo](valuer)
        else:
            if "state" not in steps.columns:
                policy = _in_the_only_state(policy, listed(steps.actions))
            chances = chances_of(policy, steps, model)
            valued, figures["unsupported_share"] = valuer.given(chances)
            figures["behavior"] = "estimated" if steps.propensity is None else "logged"
            figures |= reweighted(valuer, chances, valued)
        figures = earned(valuer, valued.unknown) | figures
        tables = Tables(steps, model, valued)
        outcomes = tables.outcomes()

    summary = {"algo": algo, "gamma": gamma, "n_envs": n_envs, "seed": seed}
    summary |= estimate("start_value", [each[-1] for each in valued[:3]]) | figures
    summary |= _counts(steps, model) | {"unknown_value_bounds": list(valued.bounds)}
    summary |= {"columns": steps.columns, "ignored_columns": steps.ignored}
    summary["state_columns"] = list(tables.states)
    if acts:
        summary |= {"action_columns": list(tables.actions), "actions": len(tables.actions)}
        summary["pairs_seen"] = model.n_pairs
    result = Fit(tables.values(), tables.policy(), summary, tables.q(), outcomes)
    if out is not None:
        result.save(out)
    return result


def _in_the_only_state(policy: Any, actions: list[Any]) -> Any:
    """For a log without states, an action or the actions' probabilities are a whole policy."""
    if isinstance(policy, str) and policy not in actions and not Path(policy).suffix:
        if policy == "uniform":
            return policy
        raise unknown("action", policy, [*map(str, actions), "uniform"])
    if isinstance(policy, Integral) or (isinstance(policy, str) and policy in actions):
        return {ONLY_STATE: policy}
    policy = from_file(policy, "policy")
    if hasattr(policy, "detach") or isinstance(policy, list | tuple | np.ndarray):
        row = to_numpy(policy)
        return row[None] if row.ndim == 1 and len(row) > 1 else policy
    if isinstance(policy, Mapping | pd.Series) and list(policy.keys()) != [ONLY_STATE]:
        return {ONLY_STATE: dict(policy)}
    return policy


def _counts(log: Log, model: Model) -> dict[str, Any]:
    unknown_steps = (model.steps.successor == model.n_states) & (model.steps.weight > 0)
    return {
        "sweeps": model.task.sweeps,
        "transitions": len(log.state),
        "episodes": len(log.first) - 1,
        "truncated_episodes": int((~np.logical_or.reduceat(log.terminated, log.first[:-1])).sum()),
        "states": model.n_states,
        "states_never_left": len(log.states) - model.n_states,
        "coverage": 1 - int(unknown_steps.sum()) / len(log.state),
    }
