"""An order in which to eliminate a graph's states, and the links that doing so adds."""

from typing import NamedTuple

import numpy as np

from torchtd.exact import graph
from torchtd.jit import compiled

SMALLEST_PIECE = 8  # states; cutting less saves nothing
HUB = 20  # times the mean number of links
PLACED = 1 << 62  # in place of the last search that met a state, which keeps later ones out


class Pattern(NamedTuple):
    """The state of turn t is linked to the turns `later[later_first[t]:later_first[t + 1]]`.

    Each strongly connected component has consecutive turns, after the components that it leads to.
    """

    order: np.ndarray  # uint32 [S]: the state of each turn
    turn: np.ndarray  # uint32 [S]: the turn of each state
    later_first: np.ndarray  # uint64 [S + 1]
    later: np.ndarray  # uint32 [entries], ascending for each turn
    earlier_first: np.ndarray  # the same links, seen from their other end
    earlier: np.ndarray
    work: float  # multiplications


def pattern_of(first: np.ndarray, successor: np.ndarray, most_work: float) -> Pattern | None:
    """The pattern of a graph (first [S + 1], successor [links]), unless it takes `most_work`."""
    n, first = len(first) - 1, first.view(np.int64)
    component = graph.strong_components(first, successor)
    source = np.arange(n, dtype=np.uint32).repeat(np.diff(first))
    inner = component[source] == component[successor]
    ends = source[inner], successor[inner]
    links = graph.grouped(np.concatenate(ends), np.concatenate(ends[::-1]), n)
    # A hub, such as the start that a cliff leads back to, would hide every narrow cut.
    hubs = np.diff(links[0]) > HUB * max(1, len(links[1]) / n)
    order = _dissect(*links, hubs)
    order = order[np.argsort(component[order], kind="stable")]
    turn = np.empty_like(order)
    turn[order] = np.arange(n)

    later_first, later = np.zeros(n + 1, np.int64), np.empty(0, np.uint32)
    work = _fill(*links, order, turn, most_work, later_first[1:], later)
    if work > most_work:
        return None
    owner = np.arange(n, dtype=np.uint32).repeat(later_first[1:])
    later, later_first = np.empty_like(owner), later_first.cumsum()
    _fill(*links, order, turn, most_work, later_first.copy(), later)
    earlier_first, earlier = graph.grouped(later, owner, n)
    lists = later_first.view(np.uint64), later, earlier_first.view(np.uint64), earlier
    return Pattern(order, turn, *lists, work)


@compiled
def _dissect(first: np.ndarray, linked: np.ndarray, hubs: np.ndarray) -> np.ndarray:
    """Nested dissection: cut each piece at the middle level of a search, and put the cut last."""
    n = len(hubs)
    order, queue, level = np.empty(n, np.uint32), np.full(n, -1), np.full(n, -1)
    searched, left, search = np.full(n, -1), n, 0
    for state in range(n):
        if hubs[state]:
            left -= 1
            order[left], searched[state] = state, PLACED
    seeds = list(range(n))
    while seeds:
        queue[0], size = seeds.pop(), 1
        if searched[queue[0]] > search:
            continue
        for _ in range(2):  # the second search starts from the far end of the first
            queue[0], size, done, search = queue[size - 1], 1, 0, search + 1
            level[queue[0]], searched[queue[0]] = 0, search
            while done < size:
                for link in range(first[queue[done]], first[queue[done] + 1]):
                    if searched[linked[link]] < search:
                        searched[linked[link]], queue[size] = search, linked[link]
                        level[linked[link]], size = level[queue[done]] + 1, size + 1
                done += 1
        middle, depth = level[queue[size // 2]], level[queue[size - 1]]
        # A long thin piece is best eliminated from one end to the other, and a dense one anyhow.
        whole = size <= SMALLEST_PIECE or depth * depth > 16 * size or depth < 2
        for state in queue[:size]:
            if whole or level[state] == middle:
                left -= 1
                order[left], searched[state] = state, PLACED
            elif abs(level[state] - middle) == 1:
                seeds.append(state)
    return order


@compiled
def _fill(
    first: np.ndarray,
    linked: np.ndarray,
    order: np.ndarray,
    turn: np.ndarray,
    most_work: float,
    cursor: np.ndarray,
    later: np.ndarray,
) -> float:
    """Count each turn's later links in `cursor`, and list them if `later` has room.

    A state gains a link from everything between its neighbours and it in the elimination tree.
    """
    parent, seen, work = np.full(len(order), -1), np.full(len(order), -1), 0.0
    for own, state in enumerate(order):
        seen[own] = own
        for link in range(first[state], first[state + 1]):
            other = np.int64(turn[linked[link]])
            while other < own and seen[other] != own:
                if len(later):
                    later[cursor[other]] = own
                else:
                    work += 2 * cursor[other] + 1
                cursor[other] += 1
                if parent[other] < 0:
                    parent[other] = own
                seen[other], other = own, parent[other]
        if work > most_work:
            break
    return work
