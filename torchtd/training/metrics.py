"""What each learner writes down as it goes, on its own device and at its own pace."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from torchtd.algorithms.agent import Experience, StepStats
from torchtd.algorithms.catalog import ALGORITHMS
from torchtd.ops import maximum, when, where
from torchtd.ops.value import Operand
from torchtd.results.curves import CURVES, marks, named
from torchtd.training.population import Population
from torchtd.training.regret import Regret

_TABLE = "metrics/curves"
_ROOM_FOR_BONUSES = 1e12  # a user's rule may add rewards of its own, far beyond the env's


class OnlineMetrics:
    """A row of means at each point of the curves, each episode's return, and a few totals."""

    def __init__(self, population: Population) -> None:
        plan, memory = population.plan, population.memory.scope("metrics")
        self.population, self.clock = population, population.clock
        self.regret = Regret(population) if "regret" in plan.settings.keep else None
        self.my = memory.registers(
            episode_return=memory.real,
            largest_reward=memory.real,
            largest_return=memory.real,
            largest_error=memory.real,
            longest_episode=torch.int32,
            truncations=torch.int32,
            total_return=torch.float64,
            total_reward=torch.float64,
            total_regret=torch.float64,
            point=torch.int32,
            next_point=torch.int32,
        )
        self.lately = memory.registers(
            return_before=torch.float64,
            reward_before=torch.float64,
            recent_error=torch.float64,
            recent_length=torch.float64,
            steps_before=torch.int64,
            episodes_before=torch.int32,
        )
        self.own = memory.scope("own").registers(
            **dict.fromkeys(population.agent.metrics, torch.float64)
        )
        # A glance at the model will do: whether its ends can be reached is for the solvers.
        mdp = None if plan.record.average_reward else plan.env.mdp
        self.per_step = not mdp.real_ends().any() if mdp else plan.record.may_not_end
        self.columns = self._columns()
        points = marks(plan.budget, plan.settings.curve_points or 1)
        self.my["next_point"].fill_(int(points[0]))
        self.points = memory.shared(np.append(points, 0), torch.int32)
        # One table, because a kernel pays for each that it holds.
        self.curves = memory.table("curves", len(points), len(self.columns), torch.float32)
        self.returns = self.lengths = None
        if plan.bytes_per_learner["returns"]:
            self.returns = memory.table("returns", plan.budget, 1, memory.real)
            self.lengths = memory.table("lengths", plan.budget, 1, torch.int32)

    def _columns(self) -> dict[str, Callable[[StepStats], Operand]]:
        """Each curve's tag, and its value at a point."""
        # None of them refers to `self`, as a cycle would keep the tables after their run has gone.
        my, lately, own, now = self.my, self.lately, self.own, self.clock.now
        settings = self.population.plan.settings

        def per_episode(total: Operand) -> Operand:
            return total / (now.episodes - lately.episodes_before)  # NaN if none has ended

        def per_step(total: Operand) -> Operand:
            return total / (now.steps - lately.steps_before)

        def own_mean(name: str, _: StepStats) -> Operand:
            return per_step(getattr(own, name))

        columns: dict[str, Callable[[StepStats], Operand]] = {
            "charts/episodic_return": lambda _: per_episode(my.total_return - lately.return_before),
            "charts/episodic_length": lambda _: per_episode(lately.recent_length),
            "losses/td_error": lambda _: per_step(lately.recent_error),
            "charts/learning_rate": lambda stats: stats.alpha,
            "progress/steps": lambda _: now.steps,
            "progress/episodes": lambda _: now.episodes,
        }
        for name in ("epsilon", "temperature"):
            if getattr(settings, name) is not None:
                columns[f"charts/{name}"] = lambda stats: stats.exploration
        if self.per_step:
            columns["charts/reward_per_step"] = lambda _: per_step(
                my.total_reward - lately.reward_before
            )
        if self.regret:
            columns["charts/regret"] = lambda _: my.total_regret
        for name in self.population.agent.metrics:
            columns[f"algorithm/{name}"] = partial(own_mean, name)
        return columns

    def record(self, step: Experience, stats: StepStats) -> None:
        """Call this just after the agent has learned from `step`."""
        my, lately, ended = self.my, self.lately, step.terminated | step.truncated
        env, error = self.population.plan.env, abs(stats.error)
        my.episode_return += step.reward
        my.largest_reward = maximum(my.largest_reward, abs(step.reward))
        my.largest_return = maximum(my.largest_return, abs(my.episode_return))
        my.largest_error = maximum(my.largest_error, where(error == error, error, math.inf))
        lately.recent_error += error
        for name, value in stats.own.items():
            setattr(self.own, name, getattr(self.own, name) + value)
        if self.per_step:
            my.total_reward += step.reward
        if self.regret:
            my.total_regret += self.regret.of(step, stats.age, my.episode_return)
        with when(ended):
            my.total_return += my.episode_return
            lately.recent_length += stats.age
            my.truncations += ~step.terminated
            if not (env.mdp or env.time_limit):  # for rollouts to go by
                natural = step.terminated | (stats.age < env.episode_cap)
                my.longest_episode = maximum(my.longest_episode, where(natural, stats.age, 0))
            if self.returns and self.lengths:
                self.returns[self.clock.now.episodes - 1] = my.episode_return
                self.lengths[self.clock.now.episodes - 1] = stats.age
            my.episode_return = 0
        with when(self.clock.position == my.next_point, rare=True):
            self._write_point(stats)

    def _write_point(self, stats: StepStats) -> None:
        my, lately, now = self.my, self.lately, self.clock.now
        for column, value in enumerate(self.columns.values()):
            self.curves[my.point, column] = value(stats)
        lately.return_before = my.total_return
        if self.per_step:
            lately.reward_before = my.total_reward
        lately.recent_error = lately.recent_length = 0
        for name in stats.own:
            setattr(self.own, name, 0)
        lately.steps_before, lately.episodes_before = now.steps, now.episodes
        my.point += 1
        my.next_point = self.points[my.point]

    def curves_so_far(self) -> dict[str, torch.Tensor]:
        """By their names in results, [n_envs, points], up to where the fastest learner is."""
        columns = self.curves.tensor[:, : int(self.my["point"].max())].unbind(2)
        return {CURVES + tag: column for tag, column in zip(self.columns, columns, strict=True)}

    def to_save(self, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The memory's state with each curve under its own name, and without unused rows."""
        saved = {name: each for name, each in state.items() if name != _TABLE}
        episodes = int(self.clock.now["episodes"].max())
        for name in saved.keys() & {"metrics/returns", "metrics/lengths"}:
            saved[name] = saved[name][:, :episodes]
        return saved | self.curves_so_far()

    def from_saved(self, saved: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The reverse of `to_save`. A curve that was not saved has had no value so far."""
        table = torch.full_like(self.curves.tensor, torch.nan)
        curves = named(CURVES, saved)
        for column, tag in enumerate(self.columns):
            if tag in curves:
                table[:, : curves[tag].shape[1], column] = curves[tag]
        return {**saved, _TABLE: table}

    def experience(self) -> dict[str, torch.Tensor]:
        """What scoring needs to know of each learner's training, [n_envs] each, on the CPU."""
        known = {"steps": self.clock.now["steps"].cpu()}
        if not self.population.plan.env.mdp:
            known["longest_episode"] = self.my["longest_episode"].cpu()
        return known

    def totals(self) -> dict[str, torch.Tensor]:
        """Each learner's whole run in a few numbers, [n_envs] each, on the CPU."""
        my, now, population = self.my, self.clock.now, self.population
        steps, episodes = now["steps"].cpu(), now["episodes"].cpu()
        reward, error = my["largest_reward"].cpu().double(), my["largest_error"].cpu()
        truncations = my["truncations"].cpu()
        # Rewards cannot add up to more than either of these, so a far larger error is a blow-up.
        horizon = 1 / (1 - torch.from_numpy(np.array(population.gamma)))
        by_steps = (reward + 1) * torch.minimum(steps, horizon)
        by_episodes = (2 * my["largest_return"].cpu().double() + 1) * (truncations + 1)
        possible = torch.from_numpy(population.largest_init) + torch.minimum(by_steps, by_episodes)
        if population.plan.settings.algo not in ALGORITHMS:
            possible *= _ROOM_FOR_BONUSES
        if population.plan.settings.weighting == "ordinary":  # whose estimates have no such bound
            possible = torch.full_like(possible, math.inf)
        earned = my["total_reward"] if self.per_step else my["total_return"] + my["episode_return"]
        totals = self.experience() | {
            "episodes": episodes,
            "truncations": truncations,
            "online_return": my["total_return"].cpu() / episodes,
            "online_reward_per_step": earned.cpu() / steps,
            "rewarded": reward > 0,
            "diverged": error.isinf() | (error > 20 * possible),
        }
        if self.regret:
            totals["regret"] = my["total_regret"].cpu()
        return totals
