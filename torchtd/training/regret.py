"""What each step of training gives up against optimal play, where the model is known."""

import numpy as np
import torch

from torchtd import exact
from torchtd.algorithms.agent import Experience
from torchtd.envs.finite.mdp import MDP
from torchtd.envs.finite.restarts import restarting
from torchtd.errors import UsageError
from torchtd.ops import Value, where
from torchtd.ops.memory import require_memory
from torchtd.training.population import Population


class Regret:
    """By the measure that suits the task.

    - For an average-reward learner, the optimal gain less each reward.
    - Under a time limit, the most that an episode could expect from its start, less its return.
    - Otherwise V*(s) − Q*(s, a). At γ = 1 its sum over an episode is, on average, the same.
    """

    def __init__(self, population: Population) -> None:
        record, memory, learners = population.plan.record, population.memory, population.learners
        mdp = record.mdp
        if mdp is None or record.policy is not None:
            why = "needs the env's model" if mdp is None else "is for methods that learn a policy"
            raise UsageError(f"Regret {why}. Leave it out of keep.")
        self.clock, self.per_step = population.clock, record.average_reward
        self.changes, self.episodic = mdp.changes, record.has_episodic_regret
        # Learners differ in their MDP and their γ, and the MDP may change along the way.
        tasks: dict[tuple[MDP, float], int] = {}
        numbers = np.zeros((1 + len(mdp.changes), len(learners)), int)
        for phase, step in enumerate((0, *mdp.changes)):
            for model, which in mdp.in_force(learners, step):
                gammas, codes = np.unique(population.gamma[which], return_inverse=True)
                own = [tasks.setdefault((model, gamma), len(tasks)) for gamma in gammas.tolist()]
                numbers[phase, which] = np.array(own)[codes]
        self.task = [memory.given(torch.int32, number=phase) for phase in numbers]
        self.n_rows = mdp.n_rows
        if self.per_step:
            self.table = memory.shared(
                [exact.optimal_gain(restarting(each)) for each, _ in tasks], torch.float64
            )
        elif self.episodic:
            best = {each: exact.optimal_returns_by_row(each) for each in dict(tasks.keys())}
            self.table = memory.shared(np.hstack([best[each] for each, _ in tasks]), torch.float64)
            self.my = memory.scope("regret").registers(best_return=torch.float64)
        else:
            require_memory(24 * len(tasks) * mdp.n_rows * mdp.n_actions, memory.device, "Regret")
            self.table = memory.shared(np.vstack([_losses(*each) for each in tasks]), torch.float64)

    def of(self, step: Experience, age: Value, episode_return: Value) -> Value:
        """Call this once the clock, the episode's `age` and its return have counted `step`."""
        task = self.task[0].number
        for at, later in zip(self.changes, self.task[1:], strict=True):
            task = where(self.clock.now.steps > at, later.number, task)
        if self.per_step:
            return self.table[task] - step.reward
        row = task * self.n_rows + step.state
        if not self.episodic:
            return self.table[row, step.action]
        self.my.best_return = where(age == 1, self.table[row], self.my.best_return)
        return where(step.terminated | step.truncated, self.my.best_return - episode_return, 0)


def _losses(mdp: MDP, gamma: float) -> np.ndarray:
    """float64 [rows, A]"""
    truth = exact.Truth(mdp, gamma)
    if not (np.isfinite(truth.start_value).all() and np.isfinite(truth.v).any()):
        raise UsageError(
            f"Regret needs optimal values of the observations, and at gamma={gamma:g} this env has "
            "none. Leave it out of keep."
        )
    losses = truth.v[0, :, None] - np.nan_to_num(truth.q[0], nan=-np.inf)
    return np.fmax(losses, 0)
