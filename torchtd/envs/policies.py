"""Policies on the host: the greedy rule, drawing an action, and exporting a table."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchtd.checks import to_numpy
from torchtd.envs.spaces import Codec

if TYPE_CHECKING:
    import pandas as pd

SUM_TOLERANCE = 1e-5  # wide enough for probabilities that were computed in float32


class Quota(NamedTuple):
    """Each of n policies plays whole episodes until it has ended `episodes` and taken `steps`."""

    episodes: np.ndarray  # int [n]; one with 0 does not play
    steps: int
    cap: np.ndarray  # int [n]: with no time limit, the steps after which an episode is given up


class Played(NamedTuple):
    """What each of n policies did in its scoring episodes, [n] each."""

    reward: np.ndarray  # float64: all that it received, in an episode that was given up too
    steps: np.ndarray  # int64
    episodes: np.ndarray  # int64: those that ended
    terminated: np.ndarray  # int64: those of them that terminated
    gave_up: np.ndarray  # bool


def greedy(values: Any, legal: Any = None) -> np.ndarray:
    """The best legal action, int64 [...], from values [..., A] and `legal`, bool [..., A].

    NaN ranks lowest, and the lowest index wins a tie. Where nothing is legal the action is 0.
    """
    values = to_numpy(values)
    allowed = values == values if legal is None else (values == values) & to_numpy(legal)
    best = np.where(allowed, values, -np.inf).max(-1, keepdims=True)
    winners = allowed & (values == best)
    if legal is not None:
        winners |= to_numpy(legal) & ~winners.any(-1, keepdims=True)
    return winners.argmax(-1)


def normalised(chances: Any, legal: np.ndarray | None) -> np.ndarray:
    """Probabilities, float64 [..., A], in proportion to the `chances` of the `legal` actions.

    Where no legal action has any chance, all the legal ones have the same.
    """
    chances = to_numpy(chances).astype(np.float64)
    allowed = True if legal is None else legal | ~legal.any(-1, keepdims=True)
    weights = np.where(allowed & (chances > 0), np.minimum(chances, 1e30), 0.0)
    weights = np.where(weights.any(-1, keepdims=True), weights, allowed)
    return weights / weights.sum(-1, keepdims=True)


def sample(chances: np.ndarray, legal: np.ndarray | None, uniform: np.ndarray) -> np.ndarray:
    """int64 [n], drawn by `uniform` [n] from `chances` [n, A] among the legal actions."""
    running = normalised(chances, legal).cumsum(1)
    return (running <= uniform[:, None] * running[:, -1:]).sum(1)


def policy_rows(
    observations: Codec, actions: Codec, chosen: Any, rows: Any = None
) -> "pd.DataFrame":
    """The actions `chosen`, [S] or [steps, S], as a table of the env's observations and actions.

    `rows` selects among the S rows, by number or by a mask.
    """
    import pandas as pd

    listed = np.arange(observations.size)[slice(None) if rows is None else to_numpy(rows)]
    listed = listed[listed < observations.n_known]
    taken = to_numpy(chosen)[..., listed].astype(np.int64)
    steps = {"step": np.arange(len(taken)).repeat(len(listed))} if taken.ndim > 1 else {}
    seen = observations.columns("observation", np.broadcast_to(listed, taken.shape).ravel())
    return pd.DataFrame(steps | seen | actions.columns("action", taken.ravel()))
