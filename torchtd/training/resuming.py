"""From saved records back to plans, so that their runs can go on."""

from dataclasses import replace
from typing import Any

import torch

from torchtd.algorithms.catalog import ALGORITHMS
from torchtd.envs.resolve import ResolvedEnv, env_of, resolve
from torchtd.envs.simulated.signature import TRANSCRIBED
from torchtd.errors import UsageError, notice
from torchtd.results.record import RunRecord
from torchtd.settings import Settings
from torchtd.training.plan import RunPlan, make_plan, settings_from

_STATE = "env/state/"


def resumed_plans(saved: list[RunRecord], given: list[dict[str, Any]]) -> list[RunPlan]:
    """For each record, `given` may repeat its settings, and may move it to another device."""
    plans, envs = [], {}
    for record, keywords in zip(saved, given, strict=True):
        require_algorithms([record.settings.algo], keywords)
        settings = settings_from(vars(record.settings) | keywords)
        kwargs = repr(record.settings.env_kwargs), id(keywords.get("env_kwargs"))
        if (key := (record.settings.env, kwargs)) not in envs:
            envs[key] = _env_as_it_began(record, settings, "env" in keywords)
            if _has_older_signature(record, envs[key].signature):
                notice(
                    f"An earlier torchtd saved this run, so {record.settings.env}'s code and "
                    "parameters cannot be checked against it. They are taken to be unchanged."
                )
        plan = make_plan(settings, envs[key])
        _require_same(record, plan.record, keywords)
        plans.append(replace(plan, record=replace(record, settings=plan.settings)))
    return plans


def with_state_rows(
    saved: dict[str, torch.Tensor], fresh: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """A checkpoint in which a simulator's long rows are tables, [n_envs, 1, width], as in `fresh`.

    Older checkpoints have a register, [n_envs], for each entry of such a row.
    """
    saved = dict(saved)
    for name, table in fresh.items():
        if name.startswith(_STATE) and table.ndim == 3:
            cells = [f"{name}/{column}/value" for column in range(table.shape[2])]
            if all(cell in saved for cell in cells):
                saved[name] = torch.stack([saved.pop(cell) for cell in cells], 1)[:, None]
    if any(name.startswith(_STATE) for name in saved.keys() ^ fresh.keys()):
        raise UsageError("A resumed run keeps its env, but the simulator's state has changed.")
    return saved


def require_algorithms(names: list[str], given: dict[str, Any]) -> None:
    """Code is never loaded on a file's word."""
    if "algo" not in given and (own := [name for name in names if name not in ALGORITHMS]):
        raise UsageError(
            f"This run uses a rule of your own, {own[0]!r}, and a saved run never loads code. "
            "Give it as algo again."
        )


def _env_as_it_began(saved: RunRecord, settings: Settings, given: bool) -> ResolvedEnv:
    """What was stepped is stepped still, and what was extracted is not extracted again."""
    name = saved.settings.env
    if saved.mdp and not given:
        return replace(resolve(saved.mdp), name=name)
    if not given:
        if saved.env_id is None or ":" in saved.env_id:
            raise UsageError(
                f"This run's env, {saved.env_id or name!r}, is code, which a saved run never "
                "loads. Give it as env again."
            )
        settings = settings.replace(env=saved.env_id)
    if saved.source in ("stepped", "extracted"):
        settings = settings.replace(model="never", start=None)
    env = env_of(settings)
    if saved.source == "extracted":
        notice(f"The saved model of {name} is used. Any change to its code since has no effect.")
        env = replace(resolve(saved.mdp), name=env.name)
    elif env.observations.grows:  # it may have begun with a policy's rows, or laid out in full
        env = replace(env, observations=saved.observations)
    # A sweep numbers the envs that share a name.
    return replace(env, name=name) if name.partition("#")[0] == env.name else env


def _require_same(saved: RunRecord, now: RunRecord, given: dict[str, Any]) -> None:
    before, after = saved.encode()[0], now.encode()[0]
    movable = now.settings.names("machine")
    for name, value in before["settings"].items():
        unknown = value is None and name not in given  # its release may not have had the setting
        if value != after["settings"][name] and not (unknown or name in movable):
            raise UsageError(
                f"A resumed run keeps its settings, but {name} would change from {value} to "
                f"{after['settings'][name]} (only {', '.join(movable)} may)."
            )
    # Formats 1 and 2 did not tell traps from ends. Only reward per step differs between them.
    if "mdp/trapped" not in before["arrays"] and not saved.average_reward:
        after["arrays"] = {k: v for k, v in after["arrays"].items() if not k.endswith("/trapped")}
    if any(before[part] != after[part] for part in ("arrays", "observations", "actions")):
        raise UsageError(
            "A resumed run keeps its settings, but its env's model, its spaces or a table would "
            "change. Leave out what has changed, and the saved one is used."
        )
    unchecked = _has_older_signature(saved, now.env_signature)
    same_code = unchecked or saved.env_signature == now.env_signature
    if saved.source == "simulator" and not (same_code and saved.time_limit == now.time_limit):
        raise UsageError(
            "A resumed run keeps its env, but the simulator's code, arrays, parameters or time "
            "limit have changed."
        )


def _has_older_signature(saved: RunRecord, signature: str) -> bool:
    is_older = saved.source == "simulator" and not saved.env_signature.endswith(TRANSCRIBED)
    return is_older and signature.endswith(TRANSCRIBED)
