"""Compiled sums of the rewards along the paths of a deterministic model."""

import numpy as np
from numba import uint64

from torchtd.exact.jit import compiled


@compiled
def deterministic_returns(
    policies: np.ndarray,
    model: tuple,
    limit: int,
    scratch: tuple,
    returns: np.ndarray,
    flags: np.ndarray,
) -> None:
    """Each policy's return where every pair has one outcome; `limit` is 0 for none.

    Doubling turns each state's jump of k steps into one of 2k, with no branch to mispredict.
    Places number the states as they are met, and place 0 is the end of the episode.
    """
    successor, reward, legal, row, starts, start_chance = model
    place, met, jump, longer, at, gain, more = scratch
    n_actions, end = reward.shape[1], len(row)
    for learner in range(len(policies)):
        place[end], jump[0], gain[0] = 1, 0, 0.0  # `place` holds 1 more, and 0 for not met
        for i in range(len(starts)):
            met[i + 1], place[starts[i]], at[i] = starts[i], i + 2, i + 1
        n, i, lawful = len(starts) + 1, 1, True
        while i < n:
            state = met[i]
            action = policies[learner, row[state]]
            lawful &= legal[state, action]
            following = successor[uint64(state * n_actions + action)]
            new = place[following] == 0
            met[n] = following
            n += new
            place[following] += n * new
            jump[i], gain[i] = place[following] - 1, reward[state, action]
            i += 1
        for i in range(uint64(n)):
            place[met[i]] = 0

        total, span, going = 0.0, 1, 1
        left = limit if limit else 1 << 62
        while True:
            if left & 1 or (left and not going):
                for i in range(uint64(len(starts))):
                    total += start_chance[i] * gain[at[i]]
                    at[i] = jump[at[i]]
            left >>= 1
            if not going or (span >= n and not (limit and left)):
                break
            going = 0
            for i in range(uint64(n)):
                longer[i], more[i] = jump[jump[i]], gain[i] + gain[jump[i]]
                going |= longer[i]
            jump, longer, gain, more, span = longer, jump, more, gain, span * 2
        returns[learner] = total if limit or not going else np.nan
        flags[learner, 0], flags[learner, 1], flags[learner, 2] = not going, lawful, True
