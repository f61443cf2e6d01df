"""Training in one kernel, which runs the env, the agent and the metrics."""

from dataclasses import replace

import numpy as np
import torch

from torchtd.algorithms.tables import draw
from torchtd.engines import build_kernel
from torchtd.envs.episodes import Episodes
from torchtd.envs.finite.mdp import MDP
from torchtd.errors import UsageError
from torchtd.ops import Value, when
from torchtd.training.metrics import OnlineMetrics
from torchtd.training.population import Population

_DEEP, _FEWEST_IN_TURN = 2048, 1024  # the steps that repay a launch, and the learners


class FusedLoop:
    def __init__(self, population: Population, metrics: OnlineMetrics) -> None:
        plan, memory = population.plan, population.memory
        self.population, self.metrics = population, metrics
        self.exploring = plan.settings.exploring_starts
        start = _anywhere(plan.env.mdp) if self.exploring and plan.settings.start is None else None
        env = plan.env
        if env.mdp and plan.record.average_reward:
            env = replace(env, mdp=env.mdp.staying_in_traps())
        self.episodes = Episodes(env, memory, population.learners, start=start)
        self.limits = memory.given(torch.int32, stop=0)
        self._next_in_turn = 0
        self.interruptible = False  # true only in the kernel, which knows if it was cut short
        self.kernel = build_kernel(self._step, memory, plan.engine)

    def _step(self) -> Value:
        population = self.population
        active = population.clock.position < self.limits.stop
        if (room := population.agent.has_room()) is not None:
            active &= room
        with when(active):
            step = self.episodes.play(population.clock, self._act)
            self.metrics.record(step, population.learn(step, self.episodes.dynamics.legal()))
        return active

    def _act(self, row: Value) -> Value:
        population, legal = self.population, self.episodes.dynamics.legal()
        if self.exploring:
            clock, n_actions = population.clock, population.plan.env.actions.size
            with when(clock.now.age == 0):
                dice = clock.draws.for_env(0)
                first = dice.integer(n_actions) if legal is None else draw(legal, dice.uniform())
                population.agent.begin_with(first)
        return population.act(row, legal)

    def advance(self, stop: int, steps: int) -> None:
        """Take about `steps` steps a learner. One waits when it has spent `stop` of its budget."""
        population, stops = self.population, self.limits["stop"].fill_(stop)
        crowded = population.plan.engine == "numba" and len(stops) > _FEWEST_IN_TURN
        if crowded and steps < (depth := min(_DEEP, stop - int(population.positions().min()))):
            # A few steps do not repay bringing a table into the cache, so learners take turns.
            waiting = np.flatnonzero(population.positions() < stop)
            work = len(waiting) * steps
            queue = np.roll(waiting, -np.searchsorted(waiting, self._next_in_turn))
            if len(turn := queue[: max(work // depth, _FEWEST_IN_TURN)]):
                self._next_in_turn, steps = turn[-1] + 1, work // len(turn)
                stops.zero_()[torch.from_numpy(turn)] = stop
        population.make_room()
        self.interruptible = True
        self.kernel(steps)
        self.interruptible = False
        self.episodes.dynamics.check()

    def pause(self) -> None:
        """Make `advance` return early, between two steps."""
        self.kernel.pause()

    def close(self) -> None:
        pass


def _anywhere(mdp: MDP | None) -> np.ndarray:
    """float64 [S]: the same chance for each state that is not terminal."""
    from torchtd.exact import terminal_rows

    if mdp is None or mdp.timelines:
        raise UsageError("exploring_starts needs one finite model, to choose the states from.")
    ended = terminal_rows(mdp)[slice(None) if mdp.row is None else mdp.row]
    live = (mdp.unfinished() > 0) & ~ended
    return live / live.sum()
