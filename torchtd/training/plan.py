"""Settings, checked and made concrete before any training."""

import json
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torchtd import checks, engines
from torchtd.algorithms.algorithm import Algorithm
from torchtd.algorithms.lookup import find
from torchtd.algorithms.needs import Needs, needs_of
from torchtd.envs.given import is_uniform, read_policy, read_values
from torchtd.envs.resolve import ResolvedEnv, env_id_of
from torchtd.errors import UsageError
from torchtd.ops.memory import free_memory, require_memory
from torchtd.results.curves import curve_bytes
from torchtd.results.record import RunRecord
from torchtd.settings import Settings
from torchtd.settings.tuning import Tuning
from torchtd.settings.values import as_json
from torchtd.training.defaults import complete, tempered

_SMALLER_BATCHES = 256, 64, 16


@dataclass(frozen=True)
class RunPlan:
    """All that is needed to start some of a run's learners."""

    record: RunRecord
    algorithm: Algorithm
    needs: Needs
    env: ResolvedEnv
    tuning: Tuning
    init: np.ndarray  # float64 [n_envs, S, tables, A], in which any size may be 1
    policies: dict[str, np.ndarray]  # under prediction, "policy" and any "behavior", [S, A]
    first_learner: int
    n_envs: int
    budget: int
    real: torch.dtype
    device: torch.device
    engine: str

    @property
    def settings(self) -> Settings:
        return self.record.settings

    @property
    def unit(self) -> str:
        return self.record.unit

    @property
    def gamma(self) -> np.ndarray:
        """float64 [n_envs]"""
        return self.tuning["gamma"].start

    @property
    def kernel_key(self) -> tuple:
        """Plans with one key can run as one batch. Every setting counts but per-learner ones."""
        varying = (*self.tuning, "init")
        fixed = tuple(
            (name, value if isinstance(value, Hashable) else json.dumps(as_json(value)))
            for name, value in vars(self.settings).items()
            if name not in varying and name not in self.policies
        )
        return (
            id(self.env),
            self.tuning.structure,
            fixed,
            *(hash(p.tobytes()) for p in self.policies.values()),
        )

    def part(self, begin: int, end: int) -> "RunPlan":
        """The plan of learners `begin` up to `end` alone."""
        return replace(
            self,
            tuning=self.tuning.part(slice(begin, end)),
            init=self.init if len(self.init) == 1 else self.init[begin:end],
            first_learner=self.first_learner + begin,
            n_envs=end - begin,
        )

    @property
    def shape(self) -> tuple[int, int]:
        """Of one learner's table."""
        return self.env.observations.size, 1 if self.algorithm.learns_v else self.env.actions.size

    @property
    def bytes_per_learner(self) -> dict[str, int]:
        """Memory by kind of result, and under "work" the rest."""
        table = self.shape[0] * self.shape[1] * self.real.itemsize
        rows, needs, settings = self.shape[0], self.needs, self.settings
        per_episode = self.unit == "episodes" and "returns" in settings.keep
        worked_out = needs.n_tables > 1 or self.algorithm.overrides("estimate")
        masks = 5 * self.env.actions.size if self.env.masked and not self.env.mdp else 0
        visits = 4 * rows * self.env.actions.size * ("visits" in settings.keep)
        kept = table + rows * (needs.exported_bytes + masks)
        return {
            "tables": kept,
            "snapshots": table * len(settings.snapshots),
            "returns": per_episode * self.budget * (self.real.itemsize + 4),
            "curves": curve_bytes(settings) + 4 * len(needs.metrics) * settings.curve_points,
            "visits": visits,
            "regret": 0,
            # Its other tables, a policy, its registers and its first lists.
            "work": rows * (needs.state_bytes + masks + 1)
            + table * worked_out
            - kept
            - visits
            + 300
            + 1000 * needs.step_bytes,
        }

    @property
    def longest_buffer_bytes(self) -> int:
        """The most that a learner could need for the steps that it remembers."""
        steps = min(self.env.episode_cap, self.settings.steps or checks.MOST)
        if "n_step" in self.tuning:
            steps = min(steps, int(self.tuning["n_step"].start.max()))
        return self.needs.step_bytes * steps

    def require_memory(self, parts: Iterable[str]) -> None:
        needed = self.n_envs * sum(self.bytes_per_learner[part] for part in parts)
        require_memory(needed, self.device, f"Training {self.n_envs:,} learners")


def settings_from(keywords: dict[str, Any]) -> Settings:
    """The user's keywords, which may include the algorithm's own settings."""
    return Settings(find(keywords.get("algo", Settings().algo))[1].settings, **keywords)


def make_plan(
    given: Settings, env: ResolvedEnv, *, logged: bool = False, endless: bool = False
) -> RunPlan:
    """`logged` runs are evaluated a little more often, and `endless` ones need no budget."""
    if given.n_envs is None and env.n_envs is None:
        given = given.replace(n_envs=_learners_implied(given, env))
    plan = _plan(given, env, logged, endless)
    if given.n_envs is None and env.source in ("extracted", "simulator") and not env.n_envs:
        # The default batch gives way to a smaller one where it would crowd the memory.
        room = free_memory(plan.device) / 2 / sum(plan.bytes_per_learner.values())
        smaller = [n for n in _SMALLER_BATCHES if n < plan.n_envs]
        if smaller and plan.n_envs >= room:
            n_envs = next((n for n in smaller if n < room), smaller[-1])
            return _plan(given.replace(n_envs=n_envs), env, logged, endless)
    return plan


def _learners_implied(given: Settings, env: ResolvedEnv) -> int | None:
    """How many learners there are, if some setting has a value or a table for each."""
    for name, value in given.chosen.items():
        if given.declared[name].per_learner and np.iterable(value) and not isinstance(value, str):
            return len(list(value)) or None
    shape: tuple[int, ...] = getattr(given.init, "shape", ())
    tables_of_v = shape[1:] == (env.observations.size,) and find(given.algo)[1].learns_v
    return shape[0] if len(shape) > 2 or (tables_of_v and shape[1] > 1) else None


def _plan(given: Settings, env: ResolvedEnv, logged: bool, endless: bool) -> RunPlan:
    name, algorithm = find(given.algo)
    algorithm = algorithm.given(given.policy)
    if endless and algorithm.average_reward and env.mdp and env.mdp.trapped is not None:
        raise UsageError(
            f"{name} cannot learn from these envs. They end an episode in a state that can only "
            "stay where it is, which hides what that costs in reward per step. Use train, or "
            "declare the state terminal."
        )
    settings = complete(given.replace(algo=name, env=env.name), algorithm, env, logged, endless)
    n_envs, budget = settings.n_envs, settings.steps or settings.episodes
    real, n_actions = getattr(torch, settings.dtype), env.actions.size
    policies = _policies(settings, env) if algorithm.predicts else {}
    settings = tempered(settings, given, algorithm, policies)
    tables = {k: v for k, v in policies.items() if not is_uniform(getattr(settings, k))}
    tuning = Tuning.of(settings, budget)
    needs = needs_of(algorithm, tuning, n_actions, real, policies, {"visits"} & {*settings.keep})
    start = read_values(settings.init, (env.observations, env.actions), algorithm.learns_v)
    shape = n_envs, env.observations.size, needs.n_tables, 1 if algorithm.learns_v else n_actions
    init, settings = _initial_table(start, *shape, real), settings.replace(**tables, init=start)
    record = RunRecord(
        settings=settings,
        env_id=env_id_of(given, env),
        env_signature=env.signature,
        path=env.path,
        source=env.source,
        time_limit=env.time_limit,
        episode_cap=env.episode_cap,
        observations=env.observations,
        actions=env.actions,
        mdp=env.mdp,
        policy=policies.get("policy"),
        on_policy=algorithm.on_policy,
        average_reward=algorithm.average_reward,
        stochastic=algorithm.overrides("chances") and not algorithm.predicts,
    )
    # A Python env needs every action on the host, so a GPU would only add waiting.
    on_host = settings.device == "auto" and not (env.in_kernel or endless)
    device, engine = engines.choose("cpu" if on_host else settings.device, settings.engine)
    return RunPlan(
        record=record,
        algorithm=algorithm,
        needs=needs,
        env=env,
        tuning=tuning,
        init=init,
        policies=policies,
        first_learner=settings.first_learner,
        n_envs=n_envs,
        budget=budget or checks.MOST,
        real=real,
        device=device,
        engine=engine,
    )


def _policies(settings: Settings, env: ResolvedEnv) -> dict[str, np.ndarray]:
    codecs = env.observations, env.actions
    tables = {
        name: read_policy(given, codecs, env.mdp).stationary("train")
        for name in ("policy", "behavior")
        if (given := getattr(settings, name)) is not None
    }
    unmet = np.argwhere((tables["policy"] > 0) & (tables.get("behavior", tables["policy"]) == 0))
    if len(unmet):
        state, action = unmet[0]
        raise UsageError(
            f"In state {state}, behavior never takes action {action}, which policy does, so "
            "nothing can be learned of it. Give that action some chance in behavior."
        )
    return tables


def _initial_table(
    value: Any, n_envs: int, n_states: int, n_tables: int, width: int, real: torch.dtype
) -> np.ndarray:
    """float64 [n_envs, S, tables, A], in which any size may be 1."""
    given = np.asarray(value, np.float64)
    shapes: dict[tuple, tuple] = (
        {(n_envs, n_states): (n_envs, 1, n_states, 1)} if width == 1 else {}
    )
    shapes |= {
        (): (1, 1, 1, 1),
        (n_states,): (1, 1, n_states, 1),
        (n_states, width): (1, 1, n_states, width),
        (n_envs, n_states, width): (n_envs, 1, n_states, width),
        (n_envs, n_tables, n_states, width): given.shape,
    }
    if given.shape not in shapes:
        raise UsageError(
            f"init has shape {list(given.shape)}. Give a number, or a table of shape "
            f"[{n_states}], [{n_states}, {width}] or [{n_envs}, {n_states}, {width}]."
        )
    if not np.abs(given).max() <= torch.finfo(real).max:
        raise UsageError(f"init must be finite in {real}, and {np.abs(given).max()} is not.")
    return given.reshape(shapes[given.shape]).swapaxes(1, 2)
