"""Training where the model is known: env, agent and scorebook run as one kernel."""

import torch

from torchtd.algorithms.agent import Experience
from torchtd.engines import build_kernel
from torchtd.envs.dynamics import dynamics_of
from torchtd.ops import Value, when
from torchtd.training.checks import MOST
from torchtd.training.learners import Learners
from torchtd.training.scorebook import Scorebook


class ModelledEnvs:
    def __init__(self, learners: Learners, scorebook: Scorebook) -> None:
        problem, memory = learners.plan.problem, learners.memory
        assert problem.mdp
        self.learners, self.scorebook = learners, scorebook
        self.model = dynamics_of(problem.mdp, memory)
        self.my = memory.registers(state=torch.int32)
        self.limits = memory.given(torch.int32, stop=0, episode=min(problem.episode_cap, MOST))
        self.kernel = build_kernel(self._step, memory, learners.plan.engine)

    def _step(self) -> Value:
        agent, clock, model, my = self.learners.agent, self.learners.clock, self.model, self.my
        active = clock.position < self.limits.stop
        if agent.credit.buffer:
            active &= agent.credit.buffer.has_room()
        with when(active):
            with when(clock.now.age == 0, rare=model.start_thresholds is not None):
                my.state = model.start(clock.draws)
            state = model.observe(my.state)
            action = agent.act(state)
            my.state, reward, terminated = model.step(my.state, action, clock.draws)
            truncated = clock.now.age + 1 >= self.limits.episode
            step = Experience(state, action, reward, model.observe(my.state), terminated, truncated)
            self.scorebook.record(step, agent.learn(step))
        return active

    def advance(self, stop: int, steps: int) -> None:
        """Take up to `steps` steps. A learner waits when it has spent `stop` of its budget."""
        self.limits["stop"].fill_(stop)
        self.learners.make_room()
        self.kernel(steps)

    def estimates_at(self, stop: int) -> torch.Tensor:
        return self.learners.estimates()

    def close(self) -> None:
        pass
