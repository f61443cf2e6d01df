"""Rock a weak car up out of a valley (Moore, 1990)."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from torchtd.envs.simulator import Simulator
from torchtd.rules import Value, clip, cos, where


class MountainCar(Simulator):
    observation_space = Box(*np.array([[-1.2, -0.07], [0.6, 0.07]], np.float32))
    action_space = Discrete(3)
    state = {"position": float, "velocity": float}
    parameters = {
        "force": 0.001,
        "gravity": 0.0025,
        "min_position": -1.2,
        "max_position": 0.6,
        "max_speed": 0.07,
        "goal_position": 0.5,
        "goal_velocity": 0.0,
    }
    float_dtype = "run"
    time_limit = 200
    bins = 48
    defaults = {"alpha": "linear:0.5:0.01", "steps": 6_000_000, "n_envs": 64}

    def reset(self) -> None:
        self.position = self.random.uniform(-0.6, -0.4)
        self.velocity: Value | float = 0

    def step(self, action: Value) -> tuple[float, Value]:
        push = (action - 1) * self.force - self.gravity * cos(3 * self.position)
        velocity = clip(self.velocity + push, -self.max_speed, self.max_speed)
        self.position = clip(self.position + velocity, self.min_position, self.max_position)
        self.velocity = where((self.position == self.min_position) & (velocity < 0), 0, velocity)
        return -1, (self.position >= self.goal_position) & (self.velocity >= self.goal_velocity)
