"""The settings of a run: the library's keywords, the command's flags and the saved record.

This file imports nothing heavy, so that `--help` is instant.
"""

from dataclasses import dataclass, field, fields
from typing import Any

from torchtd.errors import unknown

DEFAULT_STEPS, DEFAULT_N_ENVS = 500_000, 1024
# Stepping Python envs is a thousand times slower, so they get a smaller job.
DEFAULT_OUTSIDE_STEPS, DEFAULT_OUTSIDE_N_ENVS = 50_000, 16
KEEPABLE = ("tables", "returns", "curves")


def _setting(default: Any, form: str, help: str) -> Any:
    """`form` tells the command line how to read the flag: see torchtd.cli.flags."""
    return field(default=default, metadata={"form": form, "help": help})


@dataclass(frozen=True)
class Settings:
    algo: Any = _setting(
        "q_learning",
        "names",
        "control: q_learning, sarsa, expected_sarsa, double_q, double_expected_sarsa, "
        "n_step_sarsa, tree_backup, sarsa_lambda, q_lambda, mc_control; prediction: td0, mc, "
        "mc_first_visit, n_step_td, lambda_return, td_lambda, true_online_td_lambda; or "
        "module:function for a rule of your own",
    )
    env: Any = _setting("Taxi-v4", "name", "a Gymnasium id, module:Id, or the path of a text map")
    env_kwargs: dict[str, Any] | None = _setting(
        None, "json", "the env's keywords as JSON, max_episode_steps among them"
    )
    n_envs: int | None = _setting(
        None,
        "number",
        f"independent learners (default: {DEFAULT_N_ENVS}, or {DEFAULT_OUTSIDE_N_ENVS} for an env "
        "without a known model)",
    )
    steps: int | None = _setting(
        None,
        "number",
        f"each learner's budget in steps (default: {DEFAULT_STEPS}, or {DEFAULT_OUTSIDE_STEPS} for "
        "an env without a known model)",
    )
    episodes: int | None = _setting(None, "number", "each learner's budget in episodes, instead")
    alpha: Any = _setting(
        None,
        "numbers",
        "step size: a number, one for each learner, linear:START:END[:FRACTION], "
        "exp:START:END[:FRACTION] or visits:POWER (default: 0.1; visits:1 for mc and "
        "mc_first_visit)",
    )
    epsilon: Any = _setting(
        None, "numbers", "chance of a random action, in alpha's forms (default: linear:0.1:0)"
    )
    temperature: Any = _setting(None, "numbers", "explore by softmax instead, in alpha's forms")
    gamma: Any = _setting(0.99, "numbers", "discount")
    lam: Any = _setting(None, "numbers", "λ, for traces and the λ-return (default: 0.9)")
    n_step: Any = _setting(None, "numbers", "n, for the n-step methods (default: 4)")
    trace: Any = _setting(
        None, "names", "accumulating or replacing (default: replacing, but for td_lambda)"
    )
    init: Any = _setting(
        0.0, "numbers", "what tables start at: a number, or a table in JSON or .npy"
    )
    policy: Any = _setting(
        None,
        "number",
        "the policy to predict for: uniform (the default), a run's folder, or a table of actions "
        "or probabilities in JSON or .npy",
    )
    action_mask: bool = _setting(False, "switch", 'obey info["action_mask"]')
    bins: Any = _setting(
        None,
        "numbers",
        "bins for a Box: a count, or for each dimension a count or [count,low,high]",
    )
    trust_model: bool = _setting(False, "switch", "vouch for your env's P, which is then checked")
    dtype: Any = _setting(
        None, "name", "float32 or float64 (default: float64 under a visits step size)"
    )
    seed: int = _setting(0, "number", "selects all the random numbers")
    first_learner: int = _setting(0, "number", "index of the first learner, to replay one alone")
    device: Any = _setting("auto", "name", "auto, cpu, cuda or cuda:N")
    engine: str = _setting("auto", "name", "auto, torch, numba or triton")
    keep: Any = _setting(
        None, "list", "per-learner results to keep, of tables, returns and curves (default: all)"
    )
    snapshots: Any = _setting((), "numbers", "points in the budget at which to copy the tables")
    evaluations: int | None = _setting(
        None, "number", "how many times to score the tables (default: as often as is cheap)"
    )
    curve_points: int | None = _setting(
        None,
        "number",
        "how many points each curve has (default: 200, if curves are kept or logged)",
    )
    checkpoint_seconds: float = _setting(60.0, "number", "time between checkpoints")


NAMES = tuple(each.name for each in fields(Settings))
# Settings that do not change what is learned, and so may differ when a run is resumed.
MOVABLE = ("device", "engine", "checkpoint_seconds")
# Settings that only some algorithms use.
OPTIONAL = ("epsilon", "temperature", "lam", "n_step", "trace", "policy")


def settings_from(keywords: dict[str, Any]) -> Settings:
    for name in keywords:
        if name not in NAMES:
            raise unknown("setting", name, NAMES)
    return Settings(**keywords)
