"""Playing episodes in the real env."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from torchtd.checks import MOST, to_numpy
from torchtd.envs.gym.generators import GlobalGenerators
from torchtd.envs.gym.transitions import Step
from torchtd.envs.policies import Played, Quota, greedy, sample
from torchtd.envs.resolve import ResolvedEnv

# From states int [n] and legal actions, bool [n, A] or None, to actions int [n].
Choose = Callable[[np.ndarray, np.ndarray | None], np.ndarray]


class Move(NamedTuple):
    """One step of n envs. Its arrays hold only until the next."""

    playing: np.ndarray  # bool [n]: whose step counts
    state: np.ndarray  # int [n]
    action: np.ndarray  # int [n]
    step: Step


def rollout(
    env: ResolvedEnv, choose: Choose, seeds: list[int], left: np.ndarray
) -> Generator[Move, None, None]:
    """Play `left[i]` episodes in a copy of the env seeded with `seeds[i]`.

    `left` is counted down in place. A caller that sets an entry to 0 stops that copy.
    """
    with GlobalGenerators(seeds), closing(env.open(len(seeds))) as envs:
        state, legal = envs.reset(seeds)
        while np.count_nonzero(playing := left > 0):
            state, action = state.copy(), np.where(playing, choose(state, legal), -1)
            step = envs.step(action)
            if step.real is not None:
                playing &= step.real
            left -= playing & (step.terminated | step.truncated)
            yield Move(playing, state, action, step)
            state, legal = step.state, step.legal


def play_tables(
    env: ResolvedEnv,
    tables: Any,
    keys: np.ndarray,
    quota: Quota,
    drawn: bool = False,
    progress: Callable[[float], None] | None = None,
) -> Played:
    """Play the greedy policies of `tables` [n, rows, A], with random numbers from `keys` [n].

    If `drawn`, the tables hold each action's chance, and actions are drawn from them.
    """
    table, (episodes, steps, cap) = to_numpy(tables), quota
    n, learner = len(table), np.arange(len(table))
    best = None if env.masked or drawn else table.argmax(2)
    if best is not None:  # argmax puts NaN first, and needs no copy of the tables
        spoilt = np.isnan(np.take_along_axis(table, best[..., None], 2)[..., 0])
        best[spoilt] = greedy(table[spoilt])
    uniforms = _uniforms(keys)

    def choose(state: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
        if drawn:
            return sample(table[learner, state], legal, next(uniforms))
        return greedy(table[learner, state], legal) if best is None else best[learner, state]

    cap = np.full(n, np.inf) if env.time_limit else np.minimum(cap, env.episode_cap)
    left, deadline = np.where(episodes > 0, MOST, 0), np.zeros(n) + cap
    taken, ends, terminations = np.zeros((3, n), np.int64)
    total, gave_up = np.zeros(n), np.zeros(n, bool)
    for count, (playing, _, _, step) in enumerate(rollout(env, choose, (keys >> 1).tolist(), left)):
        np.add(total, step.reward, total, where=playing)
        taken += playing
        ended, overdue = step.terminated | step.truncated, taken >= deadline
        if np.count_nonzero(playing & (ended | overdue)):
            gave_up |= playing & overdue & ~step.terminated
            ended &= playing & ~gave_up
            ends += ended
            terminations += ended & step.terminated
            np.add(taken, cap, deadline, where=ended)
            left[gave_up | (ended & (ends >= episodes) & (taken >= steps))] = 0
        if progress and count % 1024 == 0:
            share = np.minimum((ends + 1) / (episodes + 1), (taken + 1) / (steps + 1))
            progress(float(np.where(left > 0, share.clip(0, 1), 1).mean()))
    return Played(total, taken, ends, terminations, gave_up)


def _uniforms(keys: np.ndarray) -> Iterator[np.ndarray]:
    """Numbers in [0, 1), [n] at a time. Each entry has a generator of its own."""
    generators = [np.random.default_rng(key) for key in keys]
    while True:
        yield from np.transpose([each.random(256) for each in generators])
