"""Settings, checked and made concrete before any training."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import gymnasium
import numpy as np
import torch

from torchtd import engines
from torchtd.algorithms.catalog import Algorithm
from torchtd.algorithms.credit import Tuning
from torchtd.algorithms.lookup import Needs, find, needs
from torchtd.curves import COLUMNS
from torchtd.description import Description, as_json
from torchtd.envs.dynamics import legal_rows
from torchtd.envs.problem import Problem, resolve
from torchtd.exact import policy_table
from torchtd.ops.memory import require_memory
from torchtd.settings import Settings
from torchtd.training import checks
from torchtd.training.completion import complete

_WORTH_COMPILING = 64  # learners in Python envs; the torch engine would take a third of the time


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
        """Memory by kind of result, and under "work" the rest."""
        table = self.shape[0] * self.shape[1] * self.real.itemsize
        counts = self.tuning.alpha.kind == "visits" or self.algorithm.credit.marks_states
        points = len(COLUMNS) * (self.settings.curve_points or 0)
        per_episode = self.unit == "episodes" and "returns" in self.settings.keep
        registers = 300 + self.algorithm.credit.buffer_bytes + self.shape[0]  # and a policy
        return {
            "tables": table,
            "snapshots": table * len(self.settings.snapshots),
            "returns": per_episode * self.budget * (self.real.itemsize + 4),
            "curves": 4 * points + 40 * (self.settings.evaluations or 0),
            "work": table * (2 * self.needs.second_table + counts) + registers,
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
    named = replace(given, algo=name, env=problem.name)
    settings = complete(named, algorithm, problem, logged, endless)
    n_envs, budget, real = (
        settings.n_envs,
        settings.steps or settings.episodes,
        getattr(torch, settings.dtype),
    )
    assert n_envs
    n_states, n_actions = problem.observations.size, problem.actions.size
    policy = None
    if algorithm.predicts:
        legal = legal_rows(problem.mdp) if problem.mdp else None
        policy = policy_table(settings.policy, n_states, n_actions, legal)
        if not isinstance(settings.policy, str):
            settings = replace(settings, policy=policy)
    how = "with the env's model" if problem.mdp else "stepping Gymnasium's vector env"
    description = Description(
        settings=settings,
        env_id=_env_id(given, problem),
        env_signature=problem.signature,
        path=f"{how}, because {problem.reason}",
        time_limit=problem.time_limit,
        episode_cap=problem.episode_cap,
        observations=problem.observations,
        actions=problem.actions,
        mdp=problem.mdp,
        policy=policy,
    )
    shape = n_envs, n_states, 1 if algorithm.predicts else n_actions
    tuning, init = (
        _tuning(settings, n_envs, budget),
        checks.initial_table(settings.init, *shape, real),
    )
    device, engine = _placement(settings, n_envs, problem, endless)
    return Plan(
        description=description,
        algorithm=algorithm,
        needs=needs(algorithm, n_actions, real),
        problem=problem,
        tuning=tuning,
        init=init,
        first_learner=settings.first_learner,
        n_envs=n_envs,
        budget=budget or checks.MOST,
        real=real,
        device=device,
        engine=engine,
    )


def _env_id(given: Settings, problem: Problem) -> str | None:
    """The id that makes the env again from what can be saved, if there is one."""
    if not isinstance(given.env, str) or problem.name not in gymnasium.registry:
        return None
    if repr(as_json(given.env_kwargs)) != repr(given.env_kwargs):
        return None
    return given.env if ":" in given.env else problem.name


def _tuning(given: Settings, n_envs: int, budget: int | None) -> Tuning:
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
