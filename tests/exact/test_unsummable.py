import math

import numpy as np

import torchtd
from torchtd.exact import greedy_returns


def test_a_policy_too_slow_for_float64_counts_as_never_finishing():
    # Against a drift of nine to one, the far end of 12,000 states is some 9^12000 steps away.
    state = np.arange(12_000)[:, None]
    target = (state + np.array([-1, 1])).clip(0)
    ends = target == len(state)
    state, chance = np.broadcast_arrays(state, np.array([0.9, 0.1]))
    mdp = torchtd.MDP.from_outcomes(state, 0, chance, target.clip(max=11_999), -1, ends, start=0)
    returns, finishes = greedy_returns(mdp, np.zeros((1, 12_000), int))
    assert math.isnan(returns[0]) and not finishes[0]
