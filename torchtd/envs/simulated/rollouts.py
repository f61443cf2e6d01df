"""Scoring policies by playing them in the kernel."""

import math
from collections.abc import Callable

import numpy as np
import torch

from torchtd import engines
from torchtd.algorithms.clock import Clock
from torchtd.algorithms.tables import draw
from torchtd.checks import MOST
from torchtd.envs.episodes import Episodes
from torchtd.envs.policies import Played, Quota
from torchtd.envs.resolve import ResolvedEnv
from torchtd.ops import Memory, Value, when, where
from torchtd.ops.rng import Purpose

_STEPS_PER_LAUNCH = 20_000_000  # of all the learners together, so that Ctrl-C is heard


class SimulatedRollouts:
    """Plays the same learners' tables whenever it is called, with a kernel that it builds once."""

    def __init__(
        self, env: ResolvedEnv, like: torch.Tensor, learners: np.ndarray, drawn: bool
    ) -> None:
        """The tables are `like` [n, rows, A], and `learners` [n] says whose they are.

        If `drawn`, they hold each action's chance. Otherwise their greedy policies are played.
        """
        n, rows, n_actions = like.shape
        device, engine = engines.choose(like.device, "auto")
        memory = Memory(n, device, like.dtype)
        self.clock = Clock(memory, np.zeros(n, np.uint64), "episodes")
        self.loop, self.drawn = Episodes(env, memory, learners), drawn
        self.env, self.table = env, memory.table("preferences", rows, n_actions, memory.real)
        self.given = memory.given(torch.int32, episodes=0, steps=0, cap=0)
        self.my = memory.registers(
            reward=torch.float64, terminated=torch.int32, gave_up=torch.bool, done=torch.bool
        )
        self.registers = [each for each in memory.state().values() if each.ndim == 1]
        self.kernel = engines.build_kernel(self._step, memory, engine)

    def __call__(
        self,
        tables: torch.Tensor,
        keys: np.ndarray,
        quota: Quota,
        progress: Callable[[float], None] | None = None,
    ) -> Played:
        """As `play_tables` does in a real env."""
        my, now = self.my, self.clock.now
        self.table.tensor.copy_(tables)
        for register in self.registers:
            register.zero_()
        self.clock.streams.rekey(keys)
        cap = (
            MOST if self.env.time_limit else np.minimum(quota.cap, min(self.env.episode_cap, MOST))
        )
        for name, amount in (quota._asdict() | {"cap": cap}).items():
            self.given[name].copy_(torch.from_numpy(np.array(amount)))
        my["done"].copy_(self.given["episodes"] == 0)
        while not my["done"].all():
            self.kernel(max(1, _STEPS_PER_LAUNCH // max(len(tables), 20)))
            self.loop.dynamics.check()
            if progress:
                progress(my["done"].double().mean().item())
        counts = now["steps"], now["episodes"].long(), my["terminated"].long()
        results = my["reward"], *counts, my["gave_up"]
        return Played(*(each.cpu().numpy().copy() for each in results))

    def _step(self) -> Value:
        my, now, given, loop = self.my, self.clock.now, self.given, self.loop
        with when(~my.done):
            step = loop.play(self.clock, self._act)
            my.gave_up = (now.age + 1 >= given.cap) & ~step.terminated
            ended = (step.terminated | step.truncated) & ~my.gave_up
            my.reward += step.reward
            my.terminated += step.terminated
            self.clock.tick(ended)
            enough = (now.episodes >= given.episodes) & (now.steps >= given.steps)
            my.done = my.gave_up | (ended & enough)
        return ~my.done

    def _act(self, row: Value) -> Value:
        own, legal = self.table[row], self.loop.dynamics.legal()
        if not self.drawn:
            return _greedy(own, legal)
        allowed = True if legal is None else legal
        weights = where(allowed & (own > 0), own, 0)
        uniform = self.clock.draws.uniform(Purpose.CHOOSE)
        return draw(where(weights.max() > 0, weights, allowed), uniform)


def _greedy(values: Value, legal: Value | None) -> Value:
    """The rule of `policies.greedy`, for one row."""
    allowed = values == values if legal is None else (values == values) & legal
    best = allowed & (values == where(allowed, values, -math.inf).max())
    winners = where(best.sum() > 0, best, True if legal is None else legal)
    return (winners.cumsum() == 0).sum() % values.width
