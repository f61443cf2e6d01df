"""Keep a pole upright by pushing its cart left or right (Barto, Sutton and Anderson, 1983)."""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete

from torchtd.envs.simulator import Simulator
from torchtd.rules import Value, cos, sin, where

_HIGH = np.array([4.8, math.inf, math.radians(24), math.inf], np.float32)


class CartPole(Simulator):
    observation_space, action_space = Box(-_HIGH, _HIGH), Discrete(2)
    state = {"position": float, "velocity": float, "angle": float, "spin": float}
    parameters = {
        "gravity": 9.8,
        "masscart": 1.0,
        "masspole": 0.1,
        "length": 0.5,  # to the middle of the pole
        "force_mag": 10.0,
        "tau": 0.02,  # seconds in a step
        "x_threshold": 2.4,
        "theta_threshold_radians": math.radians(12),
        "sutton_barto_reward": False,
    }
    float_dtype = "run"
    time_limit = 500
    bins = [[4, -2.4, 2.4], [6, -1.5, 1.5], [10, -0.15, 0.15], [10, -1.5, 1.5]]
    defaults = {"alpha": "exp:0.3:0.01", "steps": 1_000_000, "n_envs": 256}

    def reset(self) -> None:
        start = [self.random.uniform(-0.05, 0.05) for _ in range(4)]
        self.position, self.velocity, self.angle, self.spin = start

    def step(self, action: Value) -> tuple[Value, Value]:
        sine, cosine = sin(self.angle), cos(self.angle)
        mass = self.masscart + self.masspole
        share = self.masspole / mass
        force = where(action == 1, self.force_mag / mass, -self.force_mag / mass)
        push = force + share * self.length * self.spin**2 * sine
        turning = (self.gravity * sine - cosine * push) / (
            self.length * (4 / 3 - share * cosine**2)
        )
        self.position += self.tau * self.velocity
        self.velocity += self.tau * (push - share * self.length * turning * cosine)
        self.angle += self.tau * self.spin
        self.spin += self.tau * turning
        off_track = abs(self.position) > self.x_threshold
        failed = off_track | (abs(self.angle) > self.theta_threshold_radians)
        return where(self.sutton_barto_reward, where(failed, -1.0, 0.0), 1.0), failed
