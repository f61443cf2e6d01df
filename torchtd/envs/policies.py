"""Policies on the host: the forms that users give, the greedy rule, and exporting one."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchtd.checks import to_numpy
from torchtd.envs.met import MetCodec
from torchtd.envs.spaces import Codec
from torchtd.errors import UsageError, unknown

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


def policy_table(
    policy: Any,
    n_rows: int,
    n_actions: int,
    legal: Any = None,
    codecs: tuple[Codec, Codec] | None = None,
) -> np.ndarray:
    """The probability of each action in each state, float64 [rows, A].

    `policy` is None or "uniform", actions [rows], probabilities [rows, A], or anything with
    `greedy_actions` [rows], such as a run or a solution. `legal` is bool [rows, A]; a state with
    no legal action is not checked, and its probabilities are uniform. A fit's labels are read
    by `codecs`, those of the observations and the actions.
    """
    allowed = np.ones((n_rows, n_actions), bool) if legal is None else _numbers(legal) != 0
    acting = allowed.sum(1) > 0
    if isinstance(policy, str) and policy != "uniform":
        raise unknown("policy", policy, ["uniform"])
    if policy is None or isinstance(policy, str):
        table = allowed.astype(np.float64)
    elif codecs and hasattr(policy, "policy_over"):
        table = policy.policy_over(*codecs, None if legal is None else allowed)
    else:
        given = _numbers(getattr(policy, "greedy_actions", policy))
        if codecs and (own := met_by(policy)):
            given = _renumbered(given, own, codecs[0])
        if given.shape == (n_rows,):
            table = _from_actions(given, n_actions, acting)
        elif given.shape == (n_rows, n_actions):
            table = _from_probabilities(given, acting)
        else:
            raise UsageError(
                f"The policy has shape {list(given.shape)}. Give an action for each state, "
                f"[{n_rows}], or each action's probability in each state, [{n_rows}, {n_actions}]."
            )
    table[~acting] = 1.0
    illegal = (table > 0) & ~allowed & acting[:, None]
    if illegal.any():
        state, action = np.argwhere(illegal)[0]
        raise UsageError(
            f"The policy takes action {action} in state {state}, where it is not legal. "
            f"The legal actions there are {np.flatnonzero(allowed[state]).tolist()}."
        )
    return table / table.sum(1, keepdims=True)


def met_by(policy: Any) -> MetCodec | None:
    """A run's or a solution's codec, if its rows are in the order in which it met them."""
    codec = getattr(getattr(policy, "record", policy), "observations", None)
    return codec if isinstance(codec, MetCodec) else None


def _renumbered(actions: np.ndarray, own: MetCodec, wanted: Codec) -> np.ndarray:
    """`actions`, by the rows of `own`, for the same observations in the rows of `wanted`."""
    if wanted.grows and wanted.n_known < own.n_known:
        raise UsageError("This policy knows observations for which the stepped env has no rows.")
    rows = own.encode(wanted.decode(np.arange(wanted.n_known)))
    return actions[np.pad(rows, (0, wanted.size - len(rows)), constant_values=-1)]


def _numbers(values: Any) -> np.ndarray:
    """A float64 copy of a list, an array or a tensor."""
    try:
        return np.array(to_numpy(values), np.float64)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The policy, a {type(values).__name__}, is not a rectangular table of numbers. "
            'Give "uniform", a table of actions or of probabilities, a run or a solution.'
        ) from error


def _from_actions(actions: np.ndarray, n_actions: int, acting: np.ndarray) -> np.ndarray:
    chosen = actions[:, None] == np.arange(n_actions)
    wrong = acting & ~chosen.any(1)
    if wrong.any():
        state = wrong.argmax()
        raise UsageError(
            f"The policy takes action {actions[state]:g} in state {state}. "
            f"Actions are whole numbers from 0 to {n_actions - 1}."
        )
    return chosen.astype(np.float64)


def _from_probabilities(table: np.ndarray, acting: np.ndarray) -> np.ndarray:
    wrong = acting[:, None] & ~(table >= 0)
    if wrong.any():
        state, action = np.argwhere(wrong)[0]
        raise UsageError(
            f"The policy gives action {action} in state {state} the probability "
            f"{table[state, action]:g}. Probabilities are numbers from 0 to 1."
        )
    totals = table.sum(1)
    wrong = acting & (np.abs(totals - 1) > SUM_TOLERANCE)
    if wrong.any():
        state = wrong.argmax()
        raise UsageError(
            f"The policy's probabilities in state {state} sum to {totals[state]:.7g}. "
            "Each state's must sum to 1."
        )
    return table
