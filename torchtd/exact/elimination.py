"""Solving v = r + γ P v by sparse elimination with no subtraction.

Each pivot is the chance of leaving a state, not 1 minus that of staying (Grassmann, Taksar and
Heyman), so a chain that lasts 10²⁰ steps loses no digits. A pivot of 0 marks the last state of a
trap, a set that is never left. What has been summed there is one round of the trap.
"""

from functools import partial
from typing import Any

import numpy as np

from torchtd.exact.chains import Chains
from torchtd.exact.lanes import aligned_zeros, get, packed, put
from torchtd.exact.ordering import Pattern
from torchtd.jit import compiled

# What is summed from each state, until the episode ends or comes to the last state of a trap.
ENDING, VALUE, STEPS, SIZE = 0, 1, 2, 3  # SIZE sums |reward|
# The chance of a trap, and the long-run means of |reward| and of the reward.
TRAPPED, GAIN_SIZE, GAIN = 4, 5, 6
SUMS = 7
FOR_EVER = 1e280  # steps; staying longer would overflow, and counts as a trap


def eliminate(chains: Chains, pattern: Pattern, gamma: np.ndarray, states: Any) -> np.ndarray:
    """The sums [bundles, states, SUMS, lanes], at the discounts `gamma` [bundles, 1, lanes]."""
    bundles, n, lanes = chains.reward.shape
    sums = aligned_zeros(bundles, n * SUMS, lanes)
    room = aligned_zeros(len(pattern.later), lanes), aligned_zeros(n, lanes)
    _eliminate(*chains[:2], tuple(pattern), *packed(*chains[2:], gamma.copy(), sums, *room))
    return sums.reshape(bundles, n, SUMS, lanes).take(pattern.turn[states], 1)


@compiled
def _eliminate(
    first: np.ndarray,
    successor: np.ndarray,
    pattern: tuple,
    chances: np.ndarray,
    rewards: np.ndarray,
    endings: np.ndarray,
    gammas: np.ndarray,
    all_sums: np.ndarray,
    onward: np.ndarray,
    row: np.ndarray,
) -> None:
    """`onward` [entries] gets each state's chances of going on to its later links."""
    order, turn_of, later_first, later, earlier_first, earlier, _ = pattern
    for bundle in range(len(chances)):
        chance, sums, gamma = chances[bundle], all_sums[bundle], get(gammas[bundle], 0)
        rewarded, ending, solved = rewards[bundle], endings[bundle], 0
        for turn, state in enumerate(order):
            own, reward = turn * SUMS, get(rewarded, state)
            put(sums, own + ENDING, (1.0 - gamma) + gamma * get(ending, state))
            put(sums, own + VALUE, reward)
            put(sums, own + STEPS, 1.0)
            put(sums, own + SIZE, reward * (1.0 - 2.0 * (reward < 0.0)))
            for link in range(first[state], first[state + 1]):
                other, share = turn_of[successor[link]], gamma * get(chance, link)
                if other < solved:
                    _add(sums, turn, share, other)
                else:
                    put(row, other, get(row, other) + share)
            for link in range(earlier_first[turn], earlier_first[turn + 1]):
                other = earlier[link]
                share = get(row, other)
                put(row, other, 0.0)
                for entry in range(later_first[other], later_first[other + 1]):
                    put(row, later[entry], get(row, later[entry]) + share * get(onward, entry))
                _add(sums, turn, share, other)
            put(row, turn, 0.0)

            leaving, steps = get(sums, own + ENDING), get(sums, own + STEPS)
            for entry in range(later_first[turn], later_first[turn + 1]):
                leaving += get(row, later[entry])
            trap = leaving * FOR_EVER < steps
            gain, size = get(sums, own + VALUE) / steps, get(sums, own + SIZE) / steps
            scale = (1.0 - trap) / (leaving + trap)
            for entry in range(later_first[turn], later_first[turn + 1]):
                put(onward, entry, scale * get(row, later[entry]))
                put(row, later[entry], 0.0)
            for kind in range(SUMS):
                put(sums, own + kind, scale * get(sums, own + kind))
            for kind, value in ((ENDING, trap), (TRAPPED, trap), (GAIN_SIZE, size), (GAIN, gain)):
                put(sums, own + kind, get(sums, own + kind) + trap * value)

            if later_first[turn] == later_first[turn + 1]:  # the last of its component
                for back in range(turn - 1, solved - 1, -1):
                    for entry in range(later_first[back], later_first[back + 1]):
                        _add(sums, back, get(onward, entry), later[entry])
                solved = turn + 1


@partial(compiled, inline="always")
def _add(sums: np.ndarray, turn: int, share: Any, other: int) -> None:
    for kind in range(SUMS):
        own = turn * SUMS + kind
        put(sums, own, get(sums, own) + share * get(sums, other * SUMS + kind))
