"""Sums of the rewards along the paths of a deterministic model."""

import numpy as np
from numba import uint64

from torchtd.exact.long_run import SAME_GAIN
from torchtd.exact.task import Task
from torchtd.jit import compiled

FORGOTTEN = 1e-18  # a discount after which nothing counts


def score_paths(
    successor: np.ndarray, task: Task, actions: np.ndarray, gamma: np.ndarray
) -> np.ndarray:
    """`PolicyScores` as [4, n]. `successor` [S * A] is S where a pair terminates."""
    model = successor, task.model.reward, task.starts.astype(np.uint32), task.start[task.starts]
    room, limit = task.model.n_states + 2, min(task.limit or 0, 1 << 61)
    scratch = *np.zeros((6, room), np.uint32), *np.empty((5, room))
    scores, actions = np.empty((4, len(gamma))), actions.astype(np.uint32, order="C")
    _score(actions, gamma, model, limit, task.never_ends, scratch, scores)
    return scores


@compiled
def _score(
    policies: np.ndarray,
    gammas: np.ndarray,
    model: tuple,
    limit: int,
    never_ends: bool,
    scratch: tuple,
    scores: np.ndarray,
) -> None:
    """Doubling turns each state's jump of k steps into one of 2k, with no branch to mispredict.

    Places number the states as they are met, and place 0 is the end. `limit` is 0 for none.
    """
    successor, reward, starts, chance = model
    place, met, step, jump, longer, at, paid, earned, more, worth, dearer = scratch
    n_actions, end = reward.shape[1], len(reward)
    for learner, gamma in enumerate(gammas):
        place[end], step[0], paid[0] = 1, 0, 0.0  # `place` holds 1 more, and 0 for not met
        for i in range(len(starts)):
            met[i + 1], place[starts[i]], at[i] = starts[i], i + 2, i + 1
        n, i = len(starts) + 1, 1
        while i < n:
            state = met[i]
            action = policies[learner, state]
            following = successor[uint64(state * n_actions + action)]
            new = place[following] == 0
            met[n] = following
            n += new
            place[following] += n * new
            step[i], paid[i] = place[following] - 1, reward[state, action]
            i += 1
        for i in range(uint64(n)):
            place[met[i]], jump[i], earned[i], worth[i] = 0, step[i], paid[i], paid[i]

        total, span, going = 0.0, 1, 1
        left = limit if limit else 1 << 62
        while True:
            if left & 1 or (left and not going):
                for i in range(uint64(len(starts))):
                    total += chance[i] * earned[at[i]]
                    at[i] = jump[at[i]]
            left, discount = left >> 1, gamma ** float(span)
            if not going or (span >= n and not (limit and left) and not FORGOTTEN < discount < 1):
                break
            going = 0
            for i in range(uint64(n)):
                there = jump[i]
                longer[i], more[i] = jump[there], earned[i] + earned[there]
                dearer[i] = worth[i] + discount * worth[there]
                going |= longer[i]
            jump, longer, earned, more, worth, dearer = longer, jump, more, earned, dearer, worth
            span *= 2

        value, gain, size = 0.0, 0.0, 0.0
        for i in range(uint64(len(starts))):
            value += chance[i] * worth[i + uint64(1)]
        if going and (never_ends or gamma == 1):
            gain = _loop_mean(step, paid, jump[1:], chance, longer[:n], more)
            size = _loop_mean(step, np.abs(paid[:n]), jump[1:], chance, longer[:n], more)
            gain = gain if abs(gain) > SAME_GAIN * size else 0.0
        if size and gamma == 1:
            value = gain * np.inf  # NaN where the rewards cancel
        scores[0, learner], scores[1, learner] = total, not going
        scores[2, learner], scores[3, learner] = value, gain


@compiled
def _loop_mean(
    step: np.ndarray,
    paid: np.ndarray,
    entries: np.ndarray,
    chance: np.ndarray,
    loop: np.ndarray,
    gains: np.ndarray,
) -> float:
    """The mean of `paid` round the loops that `entries` lie on, each weighted by its `chance`."""
    for place in range(len(loop)):
        loop[place] = 0  # or else the entry from which its loop was walked
    gains[0], gain = 0.0, 0.0
    for i in range(len(chance)):
        place, total, length = entries[i], 0.0, 0
        while place and not loop[place]:
            total, length = total + paid[place], length + 1
            loop[place], gains[entries[i]], place = entries[i], total / length, step[place]
        gain += chance[i] * gains[loop[place]]
    return gain
