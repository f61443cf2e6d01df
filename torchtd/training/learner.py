"""`Learner`: the same algorithms, for a loop of your own."""

import itertools
import operator
from dataclasses import replace
from typing import Any, Unpack

import cloudpickle
import numpy as np
import torch
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from torchtd.checks import array, to_numpy
from torchtd.envs.batches import Unfit, as_numpy
from torchtd.envs.gym.bridge import to_torch, torch_device
from torchtd.envs.gym.outside import require_final_observations
from torchtd.envs.gym.transitions import Transitions
from torchtd.envs.resolve import env_of
from torchtd.envs.spaces import Codec, leaves
from torchtd.envs.vector import LEARNER_SEEDS
from torchtd.errors import UsageError, unknown
from torchtd.settings import Keywords
from torchtd.settings.tuning import Schedule
from torchtd.training.guarded import guarded
from torchtd.training.kernels import ActLearnKernels
from torchtd.training.plan import RunPlan, make_plan, settings_from
from torchtd.training.population import Population

_ONLY_FOR_RUNS = (
    *("keep", "snapshots", "evaluations", "curve_points", "checkpoint_seconds"),
    *("start", "exploring_starts"),
)
_FURTHER_SEEDS = 0xD1B5_4A32_D192_ED03  # they count up from here, far from any that users choose
_ASSIGN_Q = "Assign the whole table, as in: q = learner.q.clone(); q[...] = 1; learner.q = q"
_OWN_ESTIMATE = "q is computed by this algorithm's estimate. Give starting values in init."


class Learner:
    """One learner for each of a vector env's envs. It can be copied and pickled.

    Its numeric settings are attributes, and assigning a number to one, as in `learner.epsilon = 0`,
    replaces its value or schedule.

    Args:
        algo: An algorithm's name, or a rule of your own, as in `train`.
        envs: A `gymnasium.vector.VectorEnv` in any autoreset mode, such as `make_vec` returns.
        **settings: Those of `train` that concern learning. `steps` or `episodes` only sets the
            length of the schedules, and without one ε is a constant 0.1. Without `seed`, each
            `Learner` on the same envs draws different random numbers.
    """

    def __init__(self, algo: Any, envs: VectorEnv, **settings: Unpack[Keywords]) -> None:
        if not isinstance(envs, VectorEnv):
            raise UsageError("A Learner takes a VectorEnv, such as torchtd.make_vec returns.")
        if unused := [name for name in _ONLY_FOR_RUNS if name in settings]:
            raise UsageError(f"A Learner does not use {unused[0]}. Leave it out.")
        place = {"device": getattr(envs.unwrapped, "device", "cpu")}
        taken: frozenset[int] = getattr(envs.unwrapped, LEARNER_SEEDS, frozenset())
        if settings.get("seed") is None:
            seeds = itertools.chain([0], itertools.count(_FURTHER_SEEDS))
            settings["seed"] = next(seed for seed in seeds if seed not in taken)
        given = settings_from({**place, **settings, "algo": algo, "env": envs})
        env = replace(env_of(given), vector_env=None, make_env=None)  # which may not be copyable
        plan = make_plan(given, env, endless=True)
        plan.require_memory(("tables", "work"))
        observations = env.observations.admitting()
        transitions = Transitions(envs, observations, env.masked and env.mdp is None)
        # Resolving leaves this one kind unchecked, because `train` steps its envs directly.
        if type(envs) is SyncVectorEnv and transitions.mode is AutoresetMode.SAME_STEP:
            require_final_observations(envs.envs[0], env.masked)
        self._begin(plan, transitions, observations)
        setattr(envs.unwrapped, LEARNER_SEEDS, taken | {self.seed})

    def _begin(self, plan: RunPlan, transitions: Transitions, observations: Codec) -> None:
        self._transitions, self._observations = transitions, observations
        self._population = Population([plan], modelled=plan.env.mdp is not None)
        self._kernels = ActLearnKernels(self._population, transitions.mode)

    def act(self, observation: Any, info: dict[str, Any] | None = None) -> Any:
        """Choose an action for each env.

        Args:
            observation: What `envs.reset` or `envs.step` last returned.
            info: The info that came with it, which is needed where the envs give action masks.

        Returns:
            The actions: tensors if the observations are, and otherwise NumPy arrays.
        """
        kernels = self._kernels
        kernels.acted_on = None
        try:
            kernels.take_observation(observation, info)
        except Unfit:
            return self._act_on_host(observation, info)
        kernels.acted_on = observation
        return kernels.act()

    def _act_on_host(self, observation: Any, info: dict[str, Any] | None) -> Any:
        if self._kernels.mask and info is None:
            raise UsageError("These envs have action masks, so act needs their info too.")
        state, legal = self._transitions.observe(observation, info or {})
        self._send(legal, state=state)
        self._kernels.acted_on, device = observation, torch_device(observation)
        actions = self._kernels.act()
        return as_numpy(actions) if device is None else to_torch(actions, device)

    def update(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any,
        info: dict[str, Any],
    ) -> None:
        """Learn from one step of every env.

        Args:
            observation: Where the step began. If `act` was last given this very object, it counts
                as it was then, even if the envs have since written over it.
            action: What was done there, which need not be what `act` chose.
            reward: From `envs.step`, as are the rest.
            next_observation: Where the step led or, under SAME_STEP, the next episode's start.
            terminated: Which episodes came to their end.
            truncated: Which episodes were cut short.
            info: It has the final observations under SAME_STEP, and any action masks.
        """
        kernels = self._kernels
        if observation is not kernels.acted_on or observation is None:
            self._take_start(observation, next_observation, info)
        try:
            kernels.take_outcome(action, reward, next_observation, terminated, truncated, info)
        except Unfit:
            outcome = (self._one_each(to_numpy(part)) for part in (reward, terminated, truncated))
            reward, terminated, truncated = outcome
            step = self._transitions.read(
                next_observation, reward, terminated, truncated, info or {}
            )
            self._send(
                step.next_legal,
                action=kernels.env.actions.encode(action),
                **{
                    name: getattr(step, name)
                    for name in ("reward", "next_state", "terminated", "truncated")
                },
            )
        kernels.learn()
        kernels.acted_on = None

    def _take_start(self, observation: Any, next_observation: Any, info: dict[str, Any]) -> None:
        space = self._observations.space
        reused = map(operator.is_, leaves(space, observation), leaves(space, next_observation))
        if all(reused) and space != Discrete(1):
            raise UsageError(
                "observation and next_observation are one array, so the envs have written over "
                "where the step began. Give it to act before the step, or keep a copy."
            )
        self._kernels.acted_on = None
        try:
            self._kernels.take_observation(observation, info)
        except Unfit:
            self._send(None, state=self._observations.encode(observation))

    def _send(self, legal: np.ndarray | None, **registers: np.ndarray) -> None:
        for values in registers.values():
            self._one_each(values)
        if self._observations.grows and self._observations.size > self._population.tables.shape[1]:
            self._population.grow(self._observations.size)
            self._kernels.rebind()
        self._kernels.send(legal, **registers)

    def _one_each(self, rows: np.ndarray) -> np.ndarray:
        if rows.shape != self._population.keys.shape:
            raise UsageError(
                f"Expected a batch of {len(self._population.keys)}, not {list(rows.shape)}."
            )
        return rows

    def reset(self) -> None:
        """Say that the envs were reset in mid-episode, so that no credit crosses into the next."""
        self._population.abandon_episodes()
        self._kernels.my["resting"].zero_()

    def rows(self, observation: Any) -> np.ndarray:
        """Where observations are in the tables.

        Args:
            observation: A batch, as the envs give it.

        Returns:
            int64 [n], each one's row of `q` and `v`.
        """
        return self._observations.frozen().encode(observation)

    @property
    def seed(self) -> int:
        """The seed in use. A `Learner` that is given it draws the same random numbers."""
        return self._population.plan.settings.seed

    @property
    def q(self) -> torch.Tensor:
        """[n_envs, S, A]: for a double learner the mean of its tables; A is 1 under prediction.

        Assigning to it sets every table. A write in place that would be lost raises a UsageError.
        """
        population, q = self._population, self._estimates()
        if population.plan.algorithm.overrides("estimate"):
            return guarded(q, _OWN_ESTIMATE)
        if q.data_ptr() != population.tables.data_ptr():
            return guarded(q, f"This learner's q is computed from its tables. {_ASSIGN_Q}")
        if self._observations.grows:
            stale = "The table has grown since this q was read. Read learner.q again."
            table, rows = population.agent.q.table, population.agent.q.table.rows
            return guarded(q, stale, lambda: table.rows == rows)
        return q

    @q.setter
    def q(self, values: Any) -> None:
        if self._population.plan.algorithm.overrides("estimate"):
            raise UsageError(_OWN_ESTIMATE)
        tables, given = self._population.tables, array("q", values)
        shape = tuple(tables[:, :, 0].shape)
        if given.shape not in ((), shape[1:], shape) or np.isnan(given).any():
            raise UsageError(
                f"q takes a number, or numbers of shape {list(shape[1:])} or {list(shape)}; got "
                f"{list(given.shape) or values}. None of them may be NaN."
            )
        tables.copy_(torch.from_numpy(given).expand(shape).unsqueeze(2))

    @property
    def v(self) -> torch.Tensor:
        """[n_envs, S]: under control, the largest value of a legal action. It is read-only."""
        q, legal = self._estimates(), self._population.agent.q.legal
        v = (q.masked_fill(~legal.tensor, -torch.inf) if legal else q).amax(2)
        return guarded(v, "v is computed from q, so change learner.q instead.")

    def _estimates(self) -> torch.Tensor:
        self._kernels.alarm.rang(wait=True)
        return self._population.estimates()

    def __getattr__(self, name: str) -> Any:
        """A numeric setting: a number, a read-only array [n_envs], or the text of its schedule."""
        if name.startswith("_") or name not in self._population.context.rates:
            raise AttributeError(f"This Learner has no attribute or numeric setting {name!r}.")
        plan = self._population.plan
        kind, values, *_ = plan.tuning[name]
        if kind != "constant":
            return getattr(plan.settings, name)
        values = values.astype(int if plan.settings.declared[name].whole else float)
        values.flags.writeable = False
        return values.item(0) if (values == values[0]).all() else values

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name == "q":
            super().__setattr__(name, value)
        elif name in self._population.context.rates:
            self._set_setting(name, value)
        elif name in self._population.plan.settings.declared:
            raise UsageError(f"{name} cannot be changed in this Learner. Give it to a new one.")
        else:
            raise unknown("setting to change", name, ["q", *self._population.context.rates])

    def _set_setting(self, name: str, value: Any) -> None:
        plan, rate = self._population.plan, self._population.context.rates[name]
        if rate.kind == "visits":
            raise UsageError(
                f"{name} follows the visit counts, which is fixed. To change it as you go, make "
                f"the Learner with a number for {name}."
            )
        given = plan.settings.declared[name].numbers(value)
        if given.shape not in ((), (plan.n_envs,)):
            raise UsageError(
                f"{name} takes one number, or one for each of the {plan.n_envs} learners; got "
                f"shape {list(given.shape)}."
            )
        values, before = np.full(plan.n_envs, given), plan.tuning[name]
        rate.set_constant(values)
        # The plan is what a copy of this learner is built from.
        plan.tuning[name] = Schedule("constant", values, values, before.span)
        if name == "epsilon" and before.start.any() and not values.any():
            self._kernels.discard_next_action()  # which may be an exploring one

    def __getstate__(self) -> bytes:
        """As bytes, or multiprocessing would have the copy share its tables with this learner."""
        parts = self._population.plan, self._transitions, self._observations
        return cloudpickle.dumps((parts, self._population.memory.state()))

    def __setstate__(self, saved: bytes) -> None:
        parts, state = cloudpickle.loads(saved)
        self._begin(*parts)
        self._population.grow(self._observations.size)
        self._population.memory.restore(state)
