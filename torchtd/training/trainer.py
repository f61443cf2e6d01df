"""Learners, their envs and their logs: all that training moves on, and must save to resume."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from torchtd.checks import MOST
from torchtd.errors import UsageError
from torchtd.ops.tape import Op
from torchtd.results.curves import CURVES, EVAL, Curve, marks, named
from torchtd.results.record import Execution, RunRecord
from torchtd.results.run import Run
from torchtd.results.scoring import Scorer
from torchtd.training.fused import FusedLoop
from torchtd.training.metrics import OnlineMetrics
from torchtd.training.plan import RunPlan
from torchtd.training.population import Population
from torchtd.training.stepped import SteppedLoop, with_rows

_LAUNCH_SECONDS = 0.2  # how long the progress bar and a checkpoint may have to wait
# Before any has been timed, a launch is this many steps in all, shared as if by 20 learners or
# more, since a lone learner's steps are the slowest. A step with a loop in it may cost anything,
# so there the first launch is one step.
_FIRST_LAUNCH_STEPS, _FEWEST_SHARES = 2_000_000, 20


class Trainer:
    """Learners on their way through one budget."""

    def __init__(self, plans: list[RunPlan]) -> None:
        self.plan = plan = plans[0]
        settings = plan.settings
        self.population = population = Population(plans, modelled=plan.env.mdp is not None)
        self.memory = memory = population.memory
        self.scorer = scorer_for(plans)
        self.metrics = OnlineMetrics(population)
        # The last evaluation is left to the run, which does it when it is first asked.
        points = marks(plan.budget, settings.evaluations or 1)[:-1].tolist()
        self.evaluation_points = {point: column for column, point in enumerate(points)}
        self.stops = sorted({*self.evaluation_points, *settings.snapshots, plan.budget})
        shape = memory.n_envs, len(self.evaluation_points)
        self.evaluations = {
            name: torch.full(shape, torch.nan, dtype=torch.float64, device="cpu")
            for name in (plan.record.scores("table") if self.evaluation_points else ())
        }
        self.snapshots: dict[int, torch.Tensor] = {}
        self.stops_done, self.seconds, self.evaluation_seconds = 0, 0.0, math.inf
        self._stepped = (
            None if plan.env.in_kernel else SteppedLoop(population, self.metrics, self.stops)
        )
        self.envs = self._stepped or FusedLoop(population, self.metrics)
        fused = plan.env.in_kernel and plan.engine != "torch"
        cheap = fused and not self.envs.kernel.program.uses(Op.WHILE)
        shares = max(memory.n_envs, _FEWEST_SHARES)
        self._launch_steps = max(1, _FIRST_LAUNCH_STEPS // shares) if cheap else 1
        self._cut_short = False

    @property
    def whole(self) -> bool:
        """False once an interrupt has left the state half updated, and so unfit to resume from."""
        return not (self._cut_short or self.envs.kernel.abandoned)

    @property
    def reading_may_hang(self) -> bool:
        """Whether `run` would call code of the algorithm's that may be what had to be abandoned."""
        readers = self.population.readers.values()
        return any(reader.kernel.abandoned or not self.whole for reader in readers)

    @property
    def finished(self) -> bool:
        return self.stops_done == len(self.stops)

    @property
    def reached(self) -> int:
        """The point in the budget up to which everything is logged."""
        if self.finished:
            return self.plan.budget
        return max(0, min(int(self.population.positions().min()), self.stops[self.stops_done] - 1))

    @property
    def total_steps(self) -> int:
        return int(self._steps().sum())

    @property
    def at_stop(self) -> bool:
        """Whether every learner has come to the next point at which the tables are looked at."""
        return bool(self.population.positions().min() >= self.stops[self.stops_done])

    def compile(self) -> None:
        """Before any launch, since a signal must not wait for this as it does for a step."""
        began = time.perf_counter()
        methods = "estimate", "result", *["chances"] * self.plan.record.stochastic
        for method in filter(self.plan.algorithm.overrides, methods):
            self.population.reader(method).kernel.bound()
        self.envs.kernel.bound()
        self.seconds += time.perf_counter() - began

    def launch(self) -> None:
        """Train for about a fifth of a second, or up to the next stop."""
        stop, usual = self.stops[self.stops_done], self._launch_steps
        # Where few learners are left, each can go further in the same time.
        crowding = (self.population.positions() < stop).mean()
        before, began = self._steps().copy(), time.perf_counter()
        try:
            self.envs.advance(stop, min(int(usual / max(crowding, 1 / 8)), MOST))
        except KeyboardInterrupt:
            self._cut_short = not self.envs.interruptible
            raise
        finally:
            self.envs.interruptible = False
        taken = (self._steps() - before).mean()
        seconds = time.perf_counter() - began
        self.seconds += seconds
        self._launch_steps = max(1, int(taken * min(_LAUNCH_SECONDS / seconds, 64)), usual // 8)

    def look_at_tables(self) -> None:
        """Take the snapshot or evaluation that is due. If interrupted, it can be done again."""
        stop = self.stops[self.stops_done]
        if stop in self.plan.settings.snapshots:
            self.snapshots[stop] = self._tables_at(stop)["q"].clone()
        if stop in self.evaluation_points:
            began = time.perf_counter()
            results = self._tables_at(stop) | self.metrics.experience()
            scores = self._scorer(training_goes_on=True).evaluate(results)
            self.evaluation_seconds = time.perf_counter() - began
            for name, curve in self.evaluations.items():
                curve[:, self.evaluation_points[stop]] = scores[name]
        self.stops_done += 1

    def _scorer(self, training_goes_on: bool) -> Scorer:
        if not self._stepped or self.plan.record.policy is not None:
            return self.scorer
        env = self._stepped.env_to_score(training_goes_on)
        return replace(self.scorer, record=self._record(), env=env)

    @property
    def must_be_scored_now(self) -> bool:
        """Whether its envs can no longer be played in once they are closed."""
        return bool(self._stepped and self._stepped.holds_resources)

    def _tables_at(self, stop: int) -> dict[str, torch.Tensor]:
        return self._stepped.tables_at(stop) if self._stepped else self.population.for_scoring()

    def _record(self) -> RunRecord:
        """With the observations met so far, where only those have rows."""
        if self._stepped and self._stepped.observations.grows:
            return replace(self.plan.record, observations=self._stepped.observations.frozen())
        return self.plan.record

    def _steps(self) -> np.ndarray:
        return self.population.clock.now["steps"].cpu().numpy()

    def curves(self, after: int, upto: int) -> dict[str, Curve]:
        """By tag, the curves between two points of the budget."""
        return self.plan.record.curves(
            self.metrics.curves_so_far() | self._evaluated(), after, upto
        )

    def _evaluated(self) -> dict[str, torch.Tensor]:
        return {CURVES + EVAL + name: curve for name, curve in self.evaluations.items()}

    def _snapshots(self) -> dict[str, torch.Tensor]:
        rows = self.population.tables.shape[1]
        return {f"snapshot{stop}": with_rows(q, rows) for stop, q in self.snapshots.items()}

    def run(self) -> Run:
        """What has been learned so far, not yet scored. It shares the trainer's tensors."""
        if self.envs.kernel.running:
            raise UsageError("The GPU is still in a step, which cannot be stopped.")
        population, metrics = self.population, self.metrics
        results = metrics.totals() | metrics.curves_so_far() | self._evaluated()
        results |= {"q": population.estimates()} | population.exports()
        if metrics.returns and metrics.lengths:
            everyone = int(population.positions().min())
            results["returns"] = metrics.returns.tensor[:, :everyone, 0]
            results["lengths"] = metrics.lengths.tensor[:, :everyone, 0]
        results |= self._snapshots()
        execution = Execution(str(self.plan.device), self.plan.engine, self.seconds, self.reached)
        return Run(self._record(), execution, results, self._scorer(training_goes_on=False))

    def state(self) -> dict[str, torch.Tensor]:
        self.population.context.check()  # what follows a bad index must not replace a checkpoint
        return {
            **self.metrics.to_save(self.memory.state()),
            **self._evaluated(),
            **self._snapshots(),
            **(self._stepped.state() if self._stepped else {}),
            "stops_done": torch.tensor([self.stops_done], device="cpu"),
            "seconds": torch.tensor([self.seconds], device="cpu"),
        }

    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        if self._stepped:
            self._stepped.restore(state)
        self.memory.restore(self.metrics.from_saved(self.population.context.completed(state)))
        self.evaluations |= {
            name: each.clone()
            for name, each in named(CURVES + EVAL, state).items()
            if name in self.evaluations
        }
        self.stops_done, self.seconds = int(state["stops_done"]), float(state["seconds"])
        for stop in set(self.plan.settings.snapshots) & set(self.stops[: self.stops_done]):
            self.snapshots[stop] = state[f"snapshot{stop}"].to(self.plan.device)


def scorer_for(plans: list[RunPlan]) -> Scorer:
    """For the learners of these plans, which differ only in numbers."""
    gamma = np.concatenate([plan.gamma for plan in plans])
    learners = np.concatenate([plan.first_learner + np.arange(plan.n_envs) for plan in plans])
    return Scorer(plans[0].record, gamma, learners, plans[0].env)
