"""Learners, their envs and their logs: all that training moves on, and must save to resume."""

import math
import time
from functools import partial

import numpy as np
import torch

from torchtd.curves import EVALUATED, marks
from torchtd.description import Execution
from torchtd.envs.rollouts import greedy_rollouts
from torchtd.evaluation import Judge
from torchtd.run import Run
from torchtd.training.checks import MOST
from torchtd.training.learners import Learners
from torchtd.training.modelled import ModelledEnvs
from torchtd.training.outside import OutsideEnvs
from torchtd.training.plan import Plan
from torchtd.training.scorebook import Scorebook

_LAUNCH_SECONDS = 0.2  # how long Ctrl-C and the progress bar may have to wait
# Before any has been timed, a launch is this many steps in all, shared as if by 20 learners or
# more, since a lone learner's steps are the slowest.
_FIRST_LAUNCH_STEPS, _FEWEST_SHARES = 2_000_000, 20


class Batch:
    """Learners on their way through one budget."""

    def __init__(self, plans: list[Plan]) -> None:
        self.plan = plan = plans[0]
        settings, problem = plan.settings, plan.problem
        self.learners = learners = Learners(plans, modelled=problem.mdp is not None)
        self.memory = memory = learners.memory
        per_episode = plan.budget if plan.bytes_per_learner["returns"] else 0
        self.scorebook = Scorebook(
            memory, learners.clock, marks(plan.budget, settings.curve_points or 1), per_episode
        )
        self.judge = judge_for(plan, learners.tuning.gamma, learners.keys)
        # The last evaluation is left to the run, which does it when it is first asked.
        self.evaluation_points = marks(plan.budget, settings.evaluations or 1)[:-1].tolist()
        self.stops = sorted({*self.evaluation_points, *settings.snapshots, plan.budget})
        self.evaluations = torch.full(
            (memory.n_envs, len(self.evaluation_points), len(EVALUATED)), torch.nan
        ).double()
        self.snapshots = {
            at: memory.table(f"snapshot{at}", *plan.shape, plan.real) for at in settings.snapshots
        }
        self.stops_done, self.seconds, self.evaluation_seconds = 0, 0.0, math.inf
        fused = problem.mdp and plan.engine != "torch"
        shares = max(memory.n_envs, _FEWEST_SHARES)
        self._launch_steps = max(1, _FIRST_LAUNCH_STEPS // shares) if fused else 1
        self.envs: ModelledEnvs | OutsideEnvs
        if problem.mdp:
            self.envs = ModelledEnvs(learners, self.scorebook)
        else:
            self.envs = OutsideEnvs(learners, self.scorebook, self.stops)

    @property
    def finished(self) -> bool:
        return self.stops_done == len(self.stops)

    @property
    def reached(self) -> int:
        """The point in the budget up to which everything is logged."""
        if self.finished:
            return self.plan.budget
        return max(0, min(int(self.learners.positions().min()), self.stops[self.stops_done] - 1))

    @property
    def total_steps(self) -> int:
        return int(self._steps().sum())

    @property
    def at_stop(self) -> bool:
        """Whether every learner has come to the next point at which the tables are looked at."""
        return bool(self.learners.positions().min() >= self.stops[self.stops_done])

    def launch(self) -> None:
        """Train for about a fifth of a second, or up to the next stop."""
        stop, usual = self.stops[self.stops_done], self._launch_steps
        # Where few learners are left, each can go further in the same time.
        crowding = (self.learners.positions() < stop).mean()
        before, began = self._steps().copy(), time.perf_counter()
        self.envs.advance(stop, min(int(usual / max(crowding, 1 / 8)), MOST))
        taken = (self._steps() - before).mean()
        seconds = time.perf_counter() - began
        self.seconds += seconds
        self._launch_steps = max(1, int(taken * min(_LAUNCH_SECONDS / seconds, 64)), usual // 8)

    def look_at_tables(self) -> None:
        """Take the snapshot or evaluation that is due. If interrupted, it can be done again."""
        stop = self.stops[self.stops_done]
        if stop in self.snapshots:
            self.snapshots[stop].tensor.copy_(self.envs.estimates_at(stop))
        if stop in self.evaluation_points:
            began = time.perf_counter()
            scores = self.judge.score(self.envs.estimates_at(stop))
            self.evaluation_seconds = time.perf_counter() - began
            columns = torch.stack([scores[name] for name in EVALUATED.values()], 1)
            self.evaluations[:, self.evaluation_points.index(stop)] = columns
        self.stops_done += 1

    def _steps(self) -> np.ndarray:
        return self.learners.clock.now["steps"].cpu().numpy()

    @property
    def logs(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The scorebook's curves and the evaluations, each [n_envs, points, columns]."""
        return self.scorebook.curves.tensor, self.evaluations

    def run(self) -> Run:
        """What has been learned so far. It shares the batch's tensors."""
        learners, book = self.learners, self.scorebook
        results = book.totals(learners.tuning.gamma, learners.largest_init)
        results["curves"], results["evaluations"] = book.written()["curves"], self.evaluations
        results["q"] = learners.estimates()
        if learners.legal and not learners.legal.shared:
            results["legal"] = learners.legal.tensor
        if book.returns and book.lengths:
            everyone = int(learners.positions().min())
            results["returns"] = book.returns.tensor[:, :everyone, 0]
            results["lengths"] = book.lengths.tensor[:, :everyone, 0]
        for stop in self.snapshots.keys() & self.stops[: self.stops_done]:
            results[f"snapshot{stop}"] = self.snapshots[stop].tensor
        execution = Execution(str(self.plan.device), self.plan.engine, self.seconds, self.reached)
        return Run(self.plan.description, execution, results, self.judge)

    def state(self) -> dict[str, torch.Tensor]:
        copies = self.envs.copies if isinstance(self.envs, OutsideEnvs) else {}
        return {
            **self.memory.state(),
            **self.scorebook.written(),
            **{f"passing{stop}": tables for stop, tables in copies.items()},
            "evaluations": self.evaluations,
            "stops_done": torch.tensor([self.stops_done]),
            "seconds": torch.tensor([self.seconds]),
        }

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        self.memory.restore(state)
        self.evaluations.copy_(state["evaluations"])
        self.stops_done, self.seconds = int(state["stops_done"]), float(state["seconds"])
        if isinstance(self.envs, OutsideEnvs):
            saved = {stop: state.get(f"passing{stop}") for stop in self.stops}
            self.envs.copies = {
                stop: tables.to(self.plan.device)
                for stop, tables in saved.items()
                if tables is not None
            }


def judge_for(plan: Plan, gamma: np.ndarray, keys: np.ndarray) -> Judge:
    """For learners with these discounts and keys, [n_envs] each."""
    problem = plan.problem
    if problem.mdp:
        return Judge(problem.mdp, plan.description.policy, gamma)
    # Rollouts take about a twentieth as long as the training, from seeds that it did not use.
    trained = plan.budget // (1 if plan.unit == "episodes" else problem.time_limit or 100)
    episodes, seeds = min(max(trained // 20, 1), 100), (~keys >> 1).tolist()
    play = partial(greedy_rollouts, problem, seeds=seeds, episodes=episodes)
    return Judge(None, plan.description.policy, gamma, play)
