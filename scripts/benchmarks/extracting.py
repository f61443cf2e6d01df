"""Extracting the model of a plain Python env, and training on it beside a plain Python loop."""

import random
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import gymnasium
import numpy as np
from gymnasium import spaces
from kraken_crossing.envs import KrakenCrossingEnv

import torchtd
from benchmarks.measure import Bench, Rows, millions, times
from benchmarks.stepping import Corridor, Room, plain_loop
from torchtd.envs.gym import extraction


class Inventory(gymnasium.Env):
    """Lost sales, with a lead time of two periods. It keeps a clock, a total and a history."""

    observation_space, action_space = spaces.MultiDiscrete([26, 11]), spaces.Discrete(11)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.stock, self.coming, self.t, self.spent, self.demands = 10, deque([4]), 0, 0.0, []
        return np.array([self.stock, *self.coming]), {}

    def step(self, order: int) -> tuple[Any, float, bool, bool, dict]:
        self.coming.append(int(order))
        demand = self.np_random.poisson(5)
        cost = max(self.stock - demand, 0) + 4 * max(demand - self.stock, 0)
        self.stock = min(max(self.stock - demand, 0) + self.coming.popleft(), 25)
        self.t, self.spent = self.t + 1, self.spent + cost
        self.demands.append(demand)
        shown = np.array([self.stock, *self.coming])
        return shown, -float(cost), False, self.t >= 200, {"spent": self.spent}


ENVS: dict[str, Callable[[], gymnasium.Env]] = {
    "corridor": Corridor,
    "room": Room,
    "inventory": Inventory,
    "kraken-crossing": KrakenCrossingEnv,
    "fickle Taxi": partial(gymnasium.make, "Taxi-v4", fickle_passenger=True),
}


def extracting(bench: Bench) -> Rows:
    """Extracting a model, beside the env's own step"""
    for name, make in ENVS.items():

        def afresh(make: Callable[[], gymnasium.Env] = make) -> None:
            extraction._walked.clear()
            torchtd.MDP.from_env(make)

        n_outcomes = len(torchtd.MDP.from_env(make).probability)
        first, again = (
            bench.time(call).seconds for call in (afresh, partial(torchtd.MDP.from_env, make))
        )
        with patch.object(extraction, "check_model"):
            unchecked = bench.time(afresh).seconds
        extraction._walked.clear()
        yield {
            "env": name,
            "outcomes": f"{n_outcomes:,}",
            "seconds": f"{first:.3f}",
            "without the check": f"{unchecked:.3f}",
            "µs an outcome": f"{first / n_outcomes * 1e6:.0f}",
            "µs a real step": f"{_step_seconds(make()) * 1e6:.1f}",
            "seconds if remembered": f"{again:.3f}",
        }


def _step_seconds(env: Any, steps: int = 20_000) -> float:
    actions = random.choices(range(env.action_space.n), k=steps)
    env.reset(seed=0)
    spent = 0.0
    for action in actions:
        began = time.perf_counter()
        _, _, terminated, truncated, _ = env.step(action)
        spent += time.perf_counter() - began
        if terminated or truncated:
            env.reset()
    return spent / steps


def extracted_training(bench: Bench) -> Rows:
    """A warm `train` on an extracted env beside a plain loop, in millions of steps a second"""
    plain_steps = 50_000
    for name, make in ENVS.items():
        ours, _ = bench.train("q_learning", make, n_envs=1024, steps=100_000)
        plain = plain_steps / bench.time(partial(plain_loop, make(), plain_steps)).seconds
        yield {
            "env": name,
            "torchtd": millions(ours),
            "plain loop": millions(plain),
            "ratio": times(ours / plain),
        }
