"""Searches over a model's moves, each linear in their number."""

import numpy as np

from torchtd.jit import compiled


def offsets(counts: np.ndarray) -> np.ndarray:
    """Where each of several runs begins, given their lengths [n]: int64 [n + 1]."""
    first = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=first[1:])
    return first


def grouped(keys: np.ndarray, items: np.ndarray, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
    """A counting sort of `items` by `keys`, as (first [n_keys + 1], items)."""
    first, out = np.zeros(n_keys + 2, np.int64), np.empty_like(items)
    _group(keys, items, first, out)
    return first[:-1], out


@compiled
def _group(keys: np.ndarray, items: np.ndarray, first: np.ndarray, out: np.ndarray) -> None:
    for key in keys:
        first[key + 2] += 1
    for key in range(2, len(first)):
        first[key] += first[key - 1]
    for i, key in enumerate(keys):
        out[first[key + 1]] = items[i]
        first[key + 1] += 1


@compiled
def steps_along(
    first: np.ndarray, successor: np.ndarray, allowed: np.ndarray, distance: np.ndarray
) -> np.ndarray:
    """Fill in `distance` [S], 0 at the sources and else -1, along the `allowed` [S, A] pairs."""
    (queue, queued), done, n_actions = _sources(distance), 0, allowed.shape[1]
    while done < queued < len(distance):
        state, done = queue[done], done + 1
        for action in range(n_actions):
            pair = state * n_actions + action
            for move in range(first[pair], first[pair + allowed[state, action]]):
                if distance[successor[move]] < 0:
                    distance[successor[move]], queue[queued] = distance[state] + 1, successor[move]
                    queued += 1
    return distance


@compiled
def steps_against(
    first: np.ndarray, arriving: np.ndarray, allowed: np.ndarray, distance: np.ndarray
) -> np.ndarray:
    """The same backwards, where the pairs `arriving[first[s]:first[s + 1]]` can lead to s."""
    (queue, queued), done, usable = _sources(distance), 0, allowed.ravel()
    while done < queued < len(distance):
        state, done = queue[done], done + 1
        for i in range(np.uint64(first[state]), np.uint64(first[state + 1])):
            other = arriving[i] // np.uint32(allowed.shape[1])
            if distance[other] < 0 and usable[arriving[i]]:
                distance[other], queue[queued] = distance[state] + 1, other
                queued += 1
    return distance


@compiled
def _sources(distance: np.ndarray) -> tuple[np.ndarray, int]:
    queue, queued = np.empty(len(distance), np.uint32), 0
    for state in range(len(distance)):
        queue[queued] = state
        queued += distance[state] == 0
    return queue, queued


@compiled
def prune(
    first: np.ndarray,
    arriving: np.ndarray,
    kept: np.ndarray,
    n_actions: int,
    choices: np.ndarray,
) -> None:
    """Drop from `kept` [S * A] every pair that can lead to a state with no `choices` [S] left."""
    height, stack = 0, np.empty_like(choices)
    for state in range(len(choices)):
        stack[height] = state
        height += choices[state] == 0
    while height:
        height -= 1
        state = stack[height]
        for i in range(first[state], first[state + 1]):
            if kept[arriving[i]]:
                kept[arriving[i]] = False
                other = arriving[i] // n_actions
                choices[other] -= 1
                if choices[other] == 0:
                    stack[height] = other
                    height += 1


@compiled
def strong_components(first: np.ndarray, successor: np.ndarray) -> np.ndarray:
    """Each state's strongly connected component, numbered after those it leads to (Tarjan)."""
    n = len(first) - 1
    component, met, low = np.full(n, -1), np.full(n, -1), np.full(n, -1)
    path, waiting, cursor = np.full(n, -1), np.full(n, -1), first.copy()
    n_met = n_waiting = n_components = 0
    for root in range(n):
        path[0], depth = root, int(met[root] < 0)
        while depth:
            state = path[depth - 1]
            if met[state] < 0:
                met[state], low[state], waiting[n_waiting] = n_met, n_met, state
                n_met, n_waiting = n_met + 1, n_waiting + 1
            if cursor[state] < first[state + 1]:
                other = np.int64(successor[cursor[state]])
                if met[other] < 0:  # the link is looked at again on the way back
                    path[depth], depth = other, depth + 1
                    continue
                if component[other] < 0:
                    low[state] = min(low[state], low[other])
                cursor[state] += 1
                continue
            depth -= 1
            if low[state] == met[state]:
                while component[state] < 0:
                    n_waiting -= 1
                    component[waiting[n_waiting]] = n_components
                n_components += 1
    return component
