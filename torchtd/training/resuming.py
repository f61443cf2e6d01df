"""Reading a saved run's settings back, so that it can go on."""

from dataclasses import replace
from typing import Any

from torchtd.description import Description
from torchtd.envs.problem import Problem, resolve
from torchtd.errors import UsageError
from torchtd.settings import MOVABLE, Settings, settings_from
from torchtd.training.plan import Plan, make_plan, problem_of


def resumed_plan(saved: Description, given: dict[str, Any]) -> Plan:
    """The saved plan. `given` may repeat its settings, and may move it to another device."""
    plan = make_plan(*_settings_and_problem(saved, given))
    _require_same(saved, plan.description)
    return replace(plan, description=replace(saved, settings=plan.settings))


def _settings_and_problem(saved: Description, given: dict[str, Any]) -> tuple[Settings, Problem]:
    """Code is never loaded on a file's word."""
    settings = settings_from(vars(saved.settings) | given)
    if "algo" not in given and ":" in saved.settings.algo:
        raise UsageError(
            f"This run uses a rule of your own, {saved.settings.algo!r}, and a saved run never "
            "loads code. Give it as algo again."
        )
    if "env" in given:
        return settings, problem_of(settings)
    if saved.mdp:
        problem = replace(resolve(saved.mdp), name=saved.settings.env)
    elif saved.env_id and ":" not in saved.env_id:
        problem = problem_of(replace(settings, env=saved.env_id))
    else:
        raise UsageError(
            f"This run's env, {saved.env_id or saved.settings.env!r}, is code, which a saved run "
            "never loads. Give it as env again."
        )
    return settings, problem


def _require_same(saved: Description, now: Description) -> None:
    before, after = (
        {**record["settings"], "env's model or a table": record["arrays"]}
        | {"env's spaces": [record["observations"], record["actions"]]}
        for record, _ in (saved.encode(), now.encode())
    )
    for name in before:
        if name not in MOVABLE and before[name] != after[name]:
            change = f"from {before[name]} to {after[name]} " if name in vars(now.settings) else ""
            raise UsageError(
                f"A resumed run keeps its settings, but {name} would change {change}"
                f"(only {', '.join(MOVABLE)} may)."
            )
