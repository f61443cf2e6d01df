"""Searches over a model's moves, each linear in their number."""

import numpy as np

from torchtd.exact.jit import compiled


@compiled
def group(keys: np.ndarray, items: np.ndarray, cursor: np.ndarray, out: np.ndarray) -> None:
    """A counting sort of `items` by `keys`; `cursor` starts as each key's offset in `out`."""
    for i in range(len(keys)):
        out[cursor[keys[i]]] = items[i]
        cursor[keys[i]] += 1


def distances(
    first: np.ndarray, edges: np.ndarray, usable: np.ndarray, per_state: int, sources: np.ndarray
) -> np.ndarray:
    """Breadth-first distances from `sources` (bool [S]), with -1 where there is no way.

    State s has `edges[first[s]:first[s + 1]]`, and a `usable` edge leads to `edge // per_state`.
    """
    distance = np.where(sources, 0, -1)
    _search(first, edges, usable, per_state, distance, np.empty_like(distance))
    return distance


@compiled
def _search(
    first: np.ndarray,
    edges: np.ndarray,
    usable: np.ndarray,
    per_state: int,
    distance: np.ndarray,
    queue: np.ndarray,
) -> None:
    done = queued = 0
    for state in range(len(distance)):
        queue[queued] = state
        queued += distance[state] == 0
    while done < queued:
        state = queue[done]
        done += 1
        for i in range(first[state], first[state + 1]):
            other = edges[i] // per_state
            if distance[other] < 0 and usable[edges[i]]:
                distance[other] = distance[state] + 1
                queue[queued] = other
                queued += 1


@compiled
def prune(
    first: np.ndarray,
    arriving: np.ndarray,
    kept: np.ndarray,
    n_actions: int,
    choices: np.ndarray,
    stack: np.ndarray,
) -> None:
    """Drop from `kept` [S * A] every pair that can lead to a state with no `choices` [S] left."""
    height = 0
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
