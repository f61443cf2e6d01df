"""Training in a Gymnasium vector env, which steps every learner whether it is ready or not."""

import numpy as np
import torch

from torchtd.errors import notice
from torchtd.training.driver import Driver
from torchtd.training.learners import Learners
from torchtd.training.scorebook import Scorebook


class OutsideEnvs:
    """No learner can wait at one of `stops`, so each leaves a copy of its table as it passes."""

    def __init__(self, learners: Learners, scorebook: Scorebook, stops: list[int]) -> None:
        self.learners, self.scorebook = learners, scorebook
        self.driver = Driver(learners, scorebook)
        self.stops = np.array([stop for stop in stops if 0 < stop < learners.plan.budget] + [-1])
        self.passed = learners.memory.registers(stops_passed=torch.int32)["stops_passed"]
        self.copies: dict[int, torch.Tensor] = {}
        self.bridge = learners.plan.problem.open(len(learners.keys))
        self.state: np.ndarray | None = None

    def _start(self) -> None:
        """Begin new episodes, as a resumed run must too, since an env cannot be saved."""
        steps = self.learners.clock.now["steps"].cpu().numpy().astype(np.uint64)
        if steps.any():
            notice("This env's state could not be saved, so each learner starts a new episode.")
        self.state, self.legal = self.bridge.reset(((self.learners.keys >> 1) ^ steps).tolist())
        self.learners.abandon_episodes()
        self.scorebook.my["episode_return"].zero_()

    def advance(self, stop: int, steps: int) -> None:
        """Take up to `steps` steps, or fewer if that brings every learner to `stop`."""
        if self.state is None:
            self._start()
        budget, positions = self.learners.plan.budget, self.learners.positions()
        for _ in range(steps):
            if positions.min() >= stop:
                break
            who = None if positions.max() < budget else positions < budget
            assert self.state is not None
            step = self.bridge.step(self.driver.act(self.state, self.legal, who))
            if step.real is not None:
                who = step.real if who is None else who & step.real
            self.driver.learn(step, who)
            self.state, self.legal, positions = step.state, step.legal, self.learners.positions()
            if len(self.stops) > 1:
                self._copy_tables(positions)

    def _copy_tables(self, positions: np.ndarray) -> None:
        arrived = positions == self.stops[self.passed.cpu().numpy()]
        for stop in np.unique(positions[arrived]).tolist():
            which = torch.from_numpy(np.flatnonzero(arrived & (positions == stop)))
            if stop not in self.copies:
                self.copies[stop] = torch.zeros_like(self.learners.agent.tables[:, :, 0])
            self.copies[stop][which] = self.learners.estimates(which)
            self.passed[which] += 1

    def estimates_at(self, stop: int) -> torch.Tensor:
        self.copies = {at: tables for at, tables in self.copies.items() if at >= stop}
        return self.copies[stop] if stop in self.copies else self.learners.estimates()

    def close(self) -> None:
        self.bridge.close()
