"""Compiled sums of the rewards along small Markov chains.

Indices are unsigned in the inner loops, which spares numba's check for negative ones.
"""

import numpy as np
from numba import uint64

from torchtd.exact.jit import compiled

DENSE_STATES = 1024  # up to here a dense elimination beats setting up a sparse solver
STEPPING_WORK = 4_000_000  # moves followed for one policy before it is handed back
NEGLIGIBLE = 1e-10  # of the largest reward: the most that stopping early may change a return


@compiled
def _arrivals(target: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The moves into each state as linked lists, (latest [n], earlier [moves]), ending in -1."""
    latest, earlier = np.empty(n, np.int64), np.empty(len(target), np.int64)
    for state in range(n):
        latest[state] = -1
    for move in range(len(target)):
        earlier[move], latest[target[move]] = latest[target[move]], move
    return latest, earlier


@compiled
def eliminate(
    source: np.ndarray,
    target: np.ndarray,
    chance: np.ndarray,
    ending: np.ndarray,
    value: np.ndarray,
) -> None:
    """Solve v = r + P v, with r given in `value` [n] and v left there; `ending` is overwritten.

    P's entries are listed in `source`, `target` and `chance`, and `ending` [n] is what its rows
    lack of 1. Each pivot is the chance of leaving a state, not 1 minus that of staying (Grassmann,
    Taksar and Heyman). With no subtraction, a chain that lasts 10²⁰ steps loses no digits.
    """
    n = len(value)
    # States that lead to no loop are settled in linear time, each after its successors.
    latest, earlier = _arrivals(target, n)
    waiting, queue = np.zeros(n, np.int64), np.empty(n, np.int64)
    done = queued = 0
    for move in range(len(source)):
        waiting[source[move]] += 1
    for i in range(n):
        queue[queued] = i
        queued += waiting[i] == 0
    while done < queued:
        k = queue[done]
        move, ending[k], done = latest[k], 1.0, done + 1
        while move >= 0:
            i = source[move]
            value[i] += chance[move] * value[k]
            ending[i] += chance[move]
            waiting[i] -= 1
            if not waiting[i]:
                queue[queued] = i
                queued += 1
            move = earlier[move]
    if queued == n:
        return

    matrix = np.zeros((n, n))
    reach = np.empty(n, np.int64)  # the end of each finished row's nonzeros
    for move in range(len(source)):
        if waiting[target[move]]:
            matrix[source[move], target[move]] += chance[move]
    for i in range(n):
        for k in range(i):
            share = matrix[i, k]
            if share != 0:
                for j in range(uint64(k + 1), uint64(reach[k])):
                    matrix[i, j] += share * matrix[k, j]
                ending[i] += share * ending[k]
                value[i] += share * value[k]
        leaving, reach[i] = ending[i], i + 1
        for j in range(uint64(i + 1), uint64(n)):
            if matrix[i, j] != 0:
                leaving += matrix[i, j]
                reach[i] = j + 1
        for j in range(uint64(i + 1), uint64(reach[i])):
            matrix[i, j] /= leaving
        ending[i] /= leaving
        value[i] /= leaving
    for i in range(n - 1, -1, -1):
        for j in range(uint64(i + 1), uint64(reach[i])):
            value[i] += matrix[i, j] * value[j]


@compiled
def _all_finish(source: np.ndarray, target: np.ndarray, ending: np.ndarray) -> bool:
    """Whether the end can be reached from every state, by a search back from it."""
    n = len(ending)
    latest, earlier = _arrivals(target, n)
    queue, found = np.empty(n, np.int64), np.empty(n, np.int64)
    done = queued = 0
    for state in range(n):
        found[state], queue[queued] = ending[state] > 0, state
        queued += found[state]
    while done < queued:
        move = latest[queue[done]]
        done += 1
        while move >= 0:
            if not found[source[move]]:
                found[source[move]], queue[queued] = 1, source[move]
                queued += 1
            move = earlier[move]
    return queued == n


@compiled
def _step_through(
    source: np.ndarray, target: np.ndarray, chance: np.ndarray, value: np.ndarray, limit: int
) -> bool:
    """Turn the rewards in `value` [n] into their sums over `limit` steps, unless that is slow."""
    n = len(value)
    due, later = np.empty(n), np.empty(n)  # each state's expected reward so many steps ahead
    largest = 0.0
    for i in range(n):
        due[i], later[i], largest = value[i], 0.0, max(largest, abs(value[i]))
    for step in range(1, limit):
        if step * (n + len(source)) > STEPPING_WORK:
            return False
        for move in range(len(source)):
            later[source[move]] += chance[move] * due[target[move]]
        # Averaging never widens a change, so holding the rewards fixed errs by change × left².
        left = float(limit - step)
        allowance, changing = NEGLIGIBLE * largest / (left * left), 0
        for i in range(n):
            changing += abs(later[i] - due[i]) > allowance
            value[i] += later[i]
            due[i] = 0.0
        due, later = later, due
        if not changing:
            for i in range(n):
                value[i] += (left - 1) * due[i]
            break
    return True


@compiled
def stochastic_returns(
    policies: np.ndarray,
    model: tuple,
    limit: int,
    scratch: tuple,
    returns: np.ndarray,
    flags: np.ndarray,
) -> None:
    """Each policy's return, from its chain over the states it can reach; `limit` is 0 for none."""
    first, successor, chance, reward, ending, legal, row, starts, start_chance = model
    place, met, source, target, weight, value, ends = scratch
    for learner in range(len(policies)):
        for i in range(len(starts)):
            met[i], place[starts[i]] = starts[i], i + 1  # `place` holds 1 more, and 0 for not met
        n, i, moves, lawful = len(starts), 0, 0, True
        while i < n:
            state = met[i]
            action = policies[learner, row[state]]
            lawful &= legal[state, action]
            value[i], ends[i] = reward[state, action], ending[state, action]
            pair = state * reward.shape[1] + action
            for move in range(first[pair], first[pair + 1]):
                following = successor[move]
                new = place[following] == 0
                met[n] = following
                n += new
                place[following] += n * new
                source[moves], target[moves] = i, place[following] - 1
                weight[moves] = chance[move]
                moves += 1
            i += 1
        for i in range(n):
            place[met[i]] = 0

        finishes, solved = _all_finish(source[:moves], target[:moves], ends[:n]), True
        if limit:
            solved = _step_through(source[:moves], target[:moves], weight, value[:n], limit)
        elif finishes and n <= DENSE_STATES:
            eliminate(source[:moves], target[:moves], weight, ends, value[:n])
        elif finishes:
            solved = False
        total = 0.0 if limit or finishes else np.nan
        for i in range(len(starts)):
            total += start_chance[i] * value[i]
        returns[learner] = total
        flags[learner, 0], flags[learner, 1], flags[learner, 2] = finishes, lawful, solved
