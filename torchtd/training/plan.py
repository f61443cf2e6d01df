"""Settings, checked and made concrete before any training."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import gymnasium
import numpy as np
import torch

from torchtd import engines
from torchtd import settings as defaults
from torchtd.algorithms.catalog import Algorithm
from torchtd.algorithms.credit import Tuning
from torchtd.algorithms.lookup import Needs, find, needs
from torchtd.curves import COLUMNS, CURVE_POINTS
from torchtd.description import Description, as_json
from torchtd.envs.dynamics import legal_rows
from torchtd.envs.problem import Problem, resolve
from torchtd.errors import UsageError, unknown
from torchtd.exact import policy_table
from torchtd.ops.memory import require_memory
from torchtd.settings import KEEPABLE, OPTIONAL, Settings
from torchtd.training import checks

_DTYPES = {"float32": torch.float32, "float64": torch.float64}
_WORTH_COMPILING = 64  # learners in Python envs; the torch engine would take a third of the time
_TRACES = ("accumulating", "replacing")


@dataclass(frozen=True)
class Plan:
    description: Description
    algorithm: Algorithm
    needs: Needs
    problem: Problem
    tuning: Tuning
    init: np.ndarray  # float64 [1 or n_envs, 1 or S, 1 or A]
    first_learner: int
    n_envs: int
    budget: int
    real: torch.dtype
    device: torch.device
    engine: str

    @property
    def settings(self) -> Settings:
        return self.description.settings

    @property
    def unit(self) -> str:
        return self.description.unit

    def part(self, begin: int, end: int) -> "Plan":
        """The plan of learners `begin` up to `end` alone."""
        return replace(
            self,
            tuning=_map_arrays(lambda values: values[begin:end], self.tuning),
            init=self.init if len(self.init) == 1 else self.init[begin:end],
            first_learner=self.first_learner + begin,
            n_envs=end - begin,
        )

    @property
    def shape(self) -> tuple[int, int]:
        """Of one learner's table."""
        width = 1 if self.algorithm.predicts else self.problem.actions.size
        return self.problem.observations.size, width

    @property
    def bytes_per_learner(self) -> dict[str, int]:
        """Memory by what `keep` can drop, and under "work" the rest."""
        table = self.shape[0] * self.shape[1] * self.real.itemsize
        counts = self.tuning.alpha.kind == "visits" or self.algorithm.credit.marks_states
        points = len(COLUMNS) * (self.settings.curve_points or 0)
        per_episode = self.unit == "episodes" and "returns" in self.settings.keep
        return {
            "tables": table * (1 + len(self.settings.snapshots)),
            "returns": per_episode * self.budget * (self.real.itemsize + 4),
            "curves": 4 * points + 32 * (self.settings.evaluations or 0),
            "work": table * (2 * self.needs.second_table + counts)
            + self.shape[0]
            + 300
            + self.algorithm.credit.buffer_bytes,
        }

    def require_memory(self, parts: Iterable[str]) -> None:
        needed = self.n_envs * sum(self.bytes_per_learner[part] for part in parts)
        require_memory(needed, self.device, f"Training {self.n_envs:,} learners")


def joint_tuning(plans: list[Plan]) -> Tuning:
    return _map_arrays(lambda *parts: np.concatenate(parts), *(plan.tuning for plan in plans))


def problem_of(settings: Settings) -> Problem:
    return resolve(
        settings.env,
        settings.env_kwargs,
        bins=settings.bins,
        action_mask=settings.action_mask,
        trust_model=settings.trust_model,
    )


def make_plan(
    given: Settings, problem: Problem, *, logged: bool = False, endless: bool = False
) -> Plan:
    """`logged` runs are evaluated a little more often, and `endless` ones need no budget."""
    name, algorithm = find(given.algo)
    env_id = _env_id(given, problem)
    given = _with_defaults(replace(given, algo=name, env=problem.name), algorithm, problem, endless)
    n_envs = checks.whole("n_envs", given.n_envs, 1)
    if problem.n_envs not in (None, n_envs):
        raise UsageError(f"n_envs is {n_envs}, but the VectorEnv has {problem.n_envs}; omit it.")
    unit = "steps" if given.episodes is None else "episodes"
    spend = getattr(given, unit)
    budget = None if spend is None else checks.whole(unit, spend, 1)
    tuning = _tuning(given, n_envs, budget)
    dtype = str(given.dtype or ("float64" if tuning.alpha.kind == "visits" else "float32"))
    dtype = dtype.removeprefix("torch.")
    if dtype not in _DTYPES:
        raise unknown("dtype", given.dtype, _DTYPES)
    if not (checks.array("checkpoint_seconds", given.checkpoint_seconds) >= 0).all():
        raise UsageError(f"checkpoint_seconds must be 0 or more, not {given.checkpoint_seconds}.")

    n_states, n_actions = problem.observations.size, problem.actions.size
    init = checks.initial_table(
        given.init, n_envs, n_states, 1 if algorithm.predicts else n_actions
    )
    if not np.abs(init).max() <= torch.finfo(_DTYPES[dtype]).max:
        raise UsageError(f"init must be finite in {dtype}, and {np.abs(init).max()} is not.")
    policy = None
    if algorithm.predicts:
        legal = legal_rows(problem.mdp) if problem.mdp else None
        policy = policy_table(given.policy, n_states, n_actions, legal)
    device, engine = _placement(given, n_envs, problem, endless)
    budget = budget or checks.MOST
    keep, points = kept(given.keep), given.curve_points
    if points is None:
        points = CURVE_POINTS if logged or "curves" in keep else 1
    settings = replace(
        given,
        n_envs=n_envs,
        dtype=dtype,
        device=str(given.device),
        policy=given.policy if isinstance(given.policy, str | None) else policy,
        seed=checks.whole("seed", given.seed, 0, 2**64 - 1),
        first_learner=checks.whole("first_learner", given.first_learner, 0, 2**62),
        keep=keep,
        curve_points=min(checks.whole("curve_points", points, 1), budget),
        snapshots=sorted(
            {checks.whole("snapshots", at, 0, budget) for at in _many(given.snapshots)}
        ),
        steps=given.steps and budget,
        episodes=given.episodes and budget,
    )
    how = "with the env's model" if problem.mdp else "stepping Gymnasium's vector env"
    description = Description(
        settings=settings,
        env_id=env_id,
        path=f"{how}, because {problem.reason}",
        time_limit=problem.time_limit,
        episode_cap=problem.episode_cap,
        observations=problem.observations,
        actions=problem.actions,
        mdp=problem.mdp,
        policy=policy,
    )
    plan = Plan(
        description=description,
        algorithm=algorithm,
        needs=needs(algorithm, n_actions, _DTYPES[dtype]),
        problem=problem,
        tuning=tuning,
        init=init,
        first_learner=settings.first_learner,
        n_envs=n_envs,
        budget=budget,
        real=_DTYPES[dtype],
        device=device,
        engine=engine,
    )
    settings = replace(settings, evaluations=1 if endless else _evaluations(plan, logged))
    return replace(plan, description=replace(description, settings=settings))


def _env_id(given: Settings, problem: Problem) -> str | None:
    """The id that makes the env again from what can be saved, if there is one."""
    if not isinstance(given.env, str) or problem.name not in gymnasium.registry:
        return None
    if repr(as_json(given.env_kwargs)) != repr(given.env_kwargs):
        return None
    return given.env if ":" in given.env else problem.name


def kept(keep: Any) -> list[str]:
    names = KEEPABLE if keep is None else _many(keep)
    for name in names:
        if name not in KEEPABLE:
            raise unknown("result to keep", name, KEEPABLE)
    return [name for name in KEEPABLE if name in names]


def _many(value: Any) -> list:
    return [] if value is None else np.ravel(value).tolist()


def _with_defaults(
    given: Settings, algorithm: Algorithm, problem: Problem, endless: bool
) -> Settings:
    for name in OPTIONAL:
        if getattr(given, name) is not None and name not in algorithm.settings:
            raise UsageError(f"{given.algo} does not use {name}. Leave it out.")
    if given.steps is not None and given.episodes is not None:
        raise UsageError("Give one budget, steps or episodes, not both.")
    if given.epsilon is not None and given.temperature is not None:
        raise UsageError("Explore by epsilon or by temperature, not both.")
    fallbacks: dict[str, Any] = {
        "epsilon": 0.1
        if endless and given.steps is None and given.episodes is None
        else "linear:0.1:0",
        "lam": 0.9,
        "n_step": 4,
        "trace": _TRACES[not algorithm.predicts],
        "policy": "uniform",
    }
    fallbacks = {name: value for name, value in fallbacks.items() if name in algorithm.settings}
    if given.temperature is not None:
        del fallbacks["epsilon"]
    n_envs = defaults.DEFAULT_N_ENVS if problem.mdp else defaults.DEFAULT_OUTSIDE_N_ENVS
    fallbacks |= {"alpha": algorithm.alpha, "n_envs": problem.n_envs or n_envs}
    if given.episodes is None and not endless:
        steps = defaults.DEFAULT_STEPS if problem.mdp else defaults.DEFAULT_OUTSIDE_STEPS
        fallbacks["steps"] = steps
    return replace(given, **{k: v for k, v in fallbacks.items() if getattr(given, k) is None})


def _tuning(given: Settings, n_envs: int, budget: int | None) -> Tuning:
    if given.trace not in (None, *_TRACES):
        raise unknown("trace", given.trace, _TRACES)
    parts: dict[str, Any] = {"trace": given.trace}
    for name in ("alpha", "epsilon", "temperature"):
        if (value := getattr(given, name)) is not None:
            parts[name] = checks.schedule(name, value, n_envs, budget)
    for name in ("gamma", "lam", "n_step"):
        if (value := getattr(given, name)) is not None or name == "gamma":
            parts[name] = checks.per_learner(name, value, n_envs)
    return Tuning(**parts)


def _placement(
    given: Settings, n_envs: int, problem: Problem, endless: bool
) -> tuple[torch.device, str]:
    device, engine = given.device, given.engine
    if problem.mdp is None and not endless:
        # A Python env needs every action on the host, so a GPU would only add waiting.
        device = "cpu" if device == "auto" else device
        if engine == "auto" and (device != "cpu" or n_envs < _WORTH_COMPILING):
            engine = "torch"
    return engines.choose(device, engine, problem.actions.size)


def _evaluations(plan: Plan, logged: bool) -> int:
    """As many as cost about a tenth of the training. It depends on no learner and no device."""
    asked, mdp = plan.settings.evaluations, plan.problem.mdp
    if asked is not None:
        count = min(checks.whole("evaluations", asked, 1), plan.budget)
        if count > 1 and plan.problem.vector_env is not None:
            raise UsageError(
                "A VectorEnv that is busy training cannot also be evaluated in. Pass a function "
                "that makes an env, or leave evaluations out."
            )
        return count
    if mdp is None:
        return 1
    steps = plan.budget * (1 if plan.unit == "steps" else 20)
    # Costs in steps of training. The second pays for a share of solving the model.
    cost = plan.shape[0] * plan.shape[1] / 2 + len(mdp.probability) / 4
    if not plan.algorithm.predicts and len(mdp.probability) > mdp.legal.sum():
        cost += len(mdp.probability) / mdp.n_actions * min(mdp.time_limit or 20, 10_000) / 8
    least = 10 if logged and cost < 20_000 else 1
    return min(max(least, int(steps / (10 * cost + 2000))), CURVE_POINTS, plan.budget)


def _map_arrays(function: Any, *trees: Any) -> Any:
    """Apply `function` to the arrays that stand at the same place in nested dataclasses."""
    first = trees[0]
    if isinstance(first, np.ndarray):
        return function(*trees)
    if not is_dataclass(first):
        return first
    parts = {
        each.name: _map_arrays(function, *(getattr(tree, each.name) for tree in trees))
        for each in fields(first)
    }
    return replace(first, **parts)  # type: ignore[type-var]
