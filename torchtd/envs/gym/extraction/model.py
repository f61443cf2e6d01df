"""From a finished walk to an MDP, whose states are the observations wherever that is exact."""

from typing import Any, NamedTuple

import numpy as np

from torchtd.envs.finite import outcomes
from torchtd.envs.finite.mdp import MDP
from torchtd.envs.gym.extraction.draws import TAIL
from torchtd.envs.gym.extraction.nodes import CUT_OFF
from torchtd.envs.gym.extraction.script import SIMULATE, Refusal, script
from torchtd.envs.gym.extraction.unknown import NEVER
from torchtd.envs.gym.extraction.walk import Walk
from torchtd.envs.spaces import Codec
from torchtd.errors import UsageError

# With no reward larger, a cut tail moves a step's expected reward by less than a millionth.
LARGEST_REWARD_IF_CUT = 1e9
NEGLIGIBLE = 1e-30
MOST_UNROLLED = 3_000_000  # outcomes, unless the model is required
HIDDEN = (
    "its observations hide some of its state, so its optimum is that of an agent that sees the "
    "state: an upper bound"
)


class Graph(NamedTuple):
    """What a walk found: N nodes and O outcomes, before observations have rows."""

    observations: list[Any]
    shown: np.ndarray  # int [N], among `observations`
    starts: list[dict[int, float]]
    doubt: str  # why there is no model, if the starts differ
    time_limit: int
    notes: tuple[str, ...]
    node: np.ndarray  # int [O], as are the rest
    action: np.ndarray
    probability: np.ndarray
    successor: np.ndarray
    reward: np.ndarray
    reward_std: np.ndarray
    terminated: np.ndarray


def graph_of(walk: Walk) -> Graph:
    state, shown = np.array([node[:2] for node in walk.nodes]).T
    order = np.argsort(walk.columns[0], kind="stable")
    columns = [np.asarray(column)[order] for column in walk.columns]
    starts, limit = walk.starts, walk.time_limit
    if not walk.is_whole or CUT_OFF in state[columns[3]]:
        origin, starts, limit, columns = _unrolled(walk, state == CUT_OFF, columns)
        shown = shown[origin]
    notes: tuple[str, ...] = ()
    if script.cut:
        draws = " and ".join(sorted(script.cut))
        if np.abs(columns[4]).max() > LARGEST_REWARD_IF_CUT:
            raise Refusal(
                f"its rewards are so large that the far tail of {draws} may matter; cap that draw "
                "with min"
            )
        notes = (f"its unbounded draws ({draws}) are cut where less than {TAIL:g} is left",)
        columns = [column[columns[2] > NEGLIGIBLE] for column in columns]
    return Graph(walk.nodes.observations, shown, starts, walk.doubt, limit, notes, *columns)


def _unrolled(walk: Walk, is_cut_off: np.ndarray, columns: list[np.ndarray]) -> tuple[Any, ...]:
    """A copy of each node for each step at which it can be reached, up to the time limit.

    Returns the node that each copy is of, and the copies' starts, time limit and columns.
    """
    first = columns[0].searchsorted(np.arange(len(is_cut_off) + 1))
    layers = [np.unique([node for start in walk.starts for node in start])]
    parts: list[list[np.ndarray]] = []  # the columns of each layer
    live, n_before, n_outcomes = np.ones(len(layers[0]), bool), 0, 0
    while len(parts) < walk.time_limit and live.any() and not is_cut_off[layers[-1]].any():
        layer = layers[-1]
        own = _ranges(first[layer], first[layer + 1])
        following, successor = np.unique(columns[3][own], return_inverse=True)
        node = n_before + np.arange(len(layer)).repeat(first[layer + 1] - first[layer])
        n_before, n_outcomes = n_before + len(layer), n_outcomes + len(own)
        action, probability, _, *paid = (column[own] for column in columns[1:])
        parts.append([node, action, probability, n_before + successor, *paid])
        layers.append(following)
        live = np.bincount(successor, paid[-1] == 0) > 0
        if n_outcomes > MOST_UNROLLED and not walk.job.effort.required:
            raise Refusal(
                "only its time limit bounds its states, and they are too many to list for each "
                f'step; keep them within a range, pass model="required", or {SIMULATE}'
            )
    # Where the state itself decides on truncation, it must do so at one step and no other.
    if len(parts) < walk.time_limit and not is_cut_off[layers[-1]][live].all():
        raise Refusal(
            "it truncates episodes by something other than their length; return terminated for "
            "an end that belongs to the task"
        )
    # Time is up in the last layer. No learner acts there, and nothing more is earned.
    n_actions = len(walk.job.actions)
    masks = b"".join(walk.nodes[node][2] or b"\1" * n_actions for node in layers[-1])
    node, action = np.nonzero(np.frombuffer(masks, bool).reshape(-1, n_actions) & live[:, None])
    node, zero = n_before + node, np.zeros(len(node))
    parts.append([node, action, zero + 1, node, zero, zero, zero == 0])
    starts = [
        dict(zip(layers[0].searchsorted([*start]).tolist(), start.values(), strict=True))
        for start in walk.starts
    ]
    limit = len(parts) - 1 if live.any() else walk.time_limit
    return np.concatenate(layers), starts, limit, [*map(np.concatenate, zip(*parts, strict=True))]


def _ranges(begin: np.ndarray, end: np.ndarray) -> np.ndarray:
    counts = end - begin
    return (end - counts.cumsum()).repeat(counts) + np.arange(counts.sum())


def assemble(graph: Graph, observations: Codec, actions: Codec) -> tuple[MDP, tuple[str, ...]]:
    """The MDP, and notes on it."""
    # What only a dropped node shows may lie outside the space.
    in_use = np.concatenate([graph.node, graph.successor])
    rows = np.zeros(len(graph.observations), np.int64)
    for number in np.flatnonzero(np.bincount(graph.shown[in_use])).tolist():
        try:
            rows[number] = observations.encode_one(graph.observations[number])
        except UsageError as error:
            raise Refusal(
                f"one of its observations does not fit: {str(error).rstrip('.')}; keep it within "
                "observation_space, or widen that"
            ) from None
    row = rows[graph.shown]
    acting = np.unique(graph.node)
    # For each node, the first that shows its row and has actions; failing that, the first at all.
    ranked = np.concatenate([acting, np.arange(len(row))])
    distinct, firsts = np.unique(row[ranked], return_index=True)
    leads = ranked[firsts][distinct.searchsorted(row)]
    legal = np.zeros((len(row), actions.size), bool)
    legal[graph.node, graph.action] = True
    if (legal != legal[leads])[acting].any():
        raise Refusal("its legal actions depend on more than it shows; add that to its observation")

    is_markov = (leads[acting] == acting).all() or _is_markov(graph, row, leads, acting)
    if is_markov:
        state, n_states, kept = row, observations.size, leads[graph.node] == graph.node
    else:  # an end is the state of any node that shows the same
        owner = np.where(legal.any(1), np.arange(len(row)), leads)
        owners, state = np.unique(owner, return_inverse=True)
        n_states, kept = len(owners), np.ones(len(graph.node), bool)
    starts = [np.bincount(state[[*start]], [*start.values()], n_states) for start in graph.starts]
    if not all(np.allclose(start, starts[0], rtol=1e-11, atol=0) for start in starts):
        raise Refusal(graph.doubt)
    table = outcomes.from_flat(
        state[graph.node[kept]],
        graph.action[kept],
        graph.probability[kept],
        state[graph.successor[kept]],
        graph.reward[kept],
        graph.terminated[kept],
        graph.reward_std[kept],
        n_states,
        actions.size,
    )
    mdp = MDP.assemble(
        table,
        starts[0],
        None if graph.time_limit == NEVER else graph.time_limit,
        row=None if is_markov else row[owners].astype(np.int32),
        observations=observations,
        actions=actions,
    )
    return mdp, graph.notes if is_markov else (*graph.notes, HIDDEN)


def _is_markov(graph: Graph, row: np.ndarray, leads: np.ndarray, acting: np.ndarray) -> bool:
    """Whether the nodes that show one row all have the same chances of what is shown next."""
    ends = np.bincount(graph.node, graph.probability * graph.terminated, len(row))
    if not np.allclose(ends[acting], ends[leads[acting]]):  # which is quicker to see
        return False
    what_follows = row[graph.successor], graph.reward, graph.reward_std, graph.terminated
    columns = graph.node, graph.action, *what_follows
    order = np.lexsort(columns[::-1])
    keys = np.stack(columns, axis=1)[order]
    heads = np.flatnonzero(np.append(True, (keys[1:] != keys[:-1]).any(1)))
    keys, chance = keys[heads], np.add.reduceat(graph.probability[order], heads)
    first = keys[:, 0].searchsorted(np.arange(len(row) + 1))
    counts = np.diff(first)
    if (counts != counts[leads])[acting].any():
        return False
    led = _ranges(first[leads[acting]], first[leads[acting] + 1])
    return bool(
        (keys[:, 1:] == keys[led, 1:]).all()
        and np.allclose(chance, chance[led], rtol=1e-11, atol=0)
    )
