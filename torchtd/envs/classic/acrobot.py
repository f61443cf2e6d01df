"""Swing the tip of two hanging links above a line, by a torque between them (Sutton, 1996)."""

from math import pi

import numpy as np
from gymnasium.spaces import Box, Discrete

from torchtd.envs.simulator import Simulator
from torchtd.rules import Value, clip, cos, floor, sin, stack, where

_HIGH = np.array([1, 1, 1, 1, 4 * pi, 9 * pi], np.float32)
_GRAVITY = 9.8


class Acrobot(Simulator):
    observation_space, action_space = Box(-_HIGH, _HIGH), Discrete(3)
    state = {"shoulder": float, "elbow": float, "shoulder_spin": float, "elbow_spin": float}
    parameters = {
        "dt": 0.2,
        "link_length_1": 1.0,
        "link_mass_1": 1.0,
        "link_mass_2": 1.0,
        "link_com_pos_1": 0.5,  # how far along the link its centre of mass is
        "link_com_pos_2": 0.5,
        "link_moi": 1.0,  # each link's moment of inertia
        "max_vel_1": 4 * pi,
        "max_vel_2": 9 * pi,
    }
    float_dtype = "run"
    time_limit = 500
    bins = [3, 4, 3, 4, [8, -6, 6], [8, -12, 12]]
    defaults = {"alpha": "linear:0.5:0.01", "steps": 4_000_000, "n_envs": 64}

    def reset(self) -> None:
        start = [self.random.uniform(-0.1, 0.1) for _ in range(4)]
        self.shoulder, self.elbow, self.shoulder_spin, self.elbow_spin = start

    def step(self, action: Value) -> tuple[Value, Value]:
        # One step of the fourth-order Runge-Kutta method.
        now = stack([self.shoulder, self.elbow, self.shoulder_spin, self.elbow_spin])
        k1 = self._rates(now, action - 1)
        k2 = self._rates(now + self.dt / 2 * k1, action - 1)
        k3 = self._rates(now + self.dt / 2 * k2, action - 1)
        k4 = self._rates(now + self.dt * k3, action - 1)
        then = now + self.dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        wrapped = then - 2 * pi * floor(then / (2 * pi) + 0.5)
        self.shoulder, self.elbow = wrapped[0], wrapped[1]
        self.shoulder_spin = clip(then[2], -self.max_vel_1, self.max_vel_1)
        self.elbow_spin = clip(then[3], -self.max_vel_2, self.max_vel_2)
        above = -cos(self.shoulder) - cos(self.shoulder + self.elbow) > 1
        return where(above, 0.0, -1.0), above

    def observe(self) -> list[Value]:
        angles = [each(angle) for angle in (self.shoulder, self.elbow) for each in (cos, sin)]
        return [*angles, self.shoulder_spin, self.elbow_spin]

    def _rates(self, state: Value, torque: Value) -> Value:
        """How fast each of the four numbers of `state` changes."""
        shoulder, elbow, shoulder_spin, elbow_spin = (state[i] for i in range(4))
        upper, lower, length = self.link_mass_1, self.link_mass_2, self.link_length_1
        coupling = lower * length * self.link_com_pos_2
        lower_inertia = lower * self.link_com_pos_2**2 + self.link_moi
        upper_inertia = upper * self.link_com_pos_1**2 + lower * length**2 + self.link_moi
        shared = lower_inertia + coupling * cos(elbow)
        inertia = upper_inertia + lower_inertia + 2 * coupling * cos(elbow)
        swing = coupling * sin(elbow)
        lower_pull = lower * self.link_com_pos_2 * _GRAVITY * sin(shoulder + elbow)
        upper_pull = (upper * self.link_com_pos_1 + lower * length) * _GRAVITY * sin(shoulder)
        pull = upper_pull + lower_pull - swing * elbow_spin * (elbow_spin + 2 * shoulder_spin)
        ratio = shared / inertia
        bending = torque + ratio * pull - swing * shoulder_spin**2 - lower_pull
        bending /= lower_inertia - ratio * shared
        return stack([shoulder_spin, elbow_spin, -(shared * bending + pull) / inertia, bending])
