"""The policies and the tables of values that users give, laid out over an env's rows and actions.

Labelled forms need pandas, which is slow to import, so it is loaded only for them.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchtd import checks
from torchtd.envs.finite.mdp import MDP, legal_rows
from torchtd.envs.met import MetCodec
from torchtd.envs.policies import SUM_TOLERANCE
from torchtd.envs.spaces import Codec, Codecs
from torchtd.errors import UsageError, notice, unknown
from torchtd.user_code import explain

_FEWEST_CALLS = 2000  # of a policy function, in all: enough to notice if it draws at random


@dataclass(frozen=True)
class Policy:
    """The probability of each action in each row, perhaps for each step of an episode."""

    by_step: np.ndarray  # float64 [steps, rows, A]; one step stands for all, with no horizon
    horizon: int | None = None

    def at(self, steps: Any, rows: np.ndarray) -> np.ndarray:
        """[n, A]. An observation that was met after the policy was made has its last row."""
        last_step, last_row = np.subtract(self.by_step.shape[:2], 1)
        return self.by_step[np.minimum(steps, last_step), np.minimum(rows, last_row)]

    def stationary(self, purpose: str) -> np.ndarray:
        """[rows, A], for a `purpose` that has no place for the step."""
        if (self.by_step != self.by_step[0]).any():
            raise by_step_error(purpose)
        return self.by_step[0]


def by_step_error(purpose: str) -> UsageError:
    return UsageError(
        f"This policy depends on the step, and {purpose} takes one that does not. Solve without "
        "a horizon, or score it with solve(env, policy=...)."
    )


def read_policy(given: Any, codecs: Codecs, mdp: MDP | None = None) -> Policy:
    """From any form that users may give. With an `mdp`, it is checked against the model."""
    allowed = legal_rows(mdp) if mdp else None
    if allowed is None:
        allowed = np.ones((codecs[0].size, codecs[1].size), bool)
    # A row with no legal action is not checked.
    acting = mdp.rows_of(mdp.legal.sum(1) > 0) if mdp else np.ones(len(allowed), bool)
    given, failures = from_file(given, "policy"), dict[int, str]()
    horizon = getattr(given, "horizon", None)
    if is_uniform(given):
        table = np.full((1, *allowed.shape), np.nan)
    elif hasattr(given, "policy_over"):
        table = given.policy_over(*codecs, allowed)[None]
    elif own := codecs_of(given):
        chosen = checks.to_numpy(given.policies if horizon else given.greedy_actions[None])
        table = _moved(1.0 * (chosen[..., None] == np.arange(own[1].size)), own, codecs, "policy")
    elif is_labelled(given):
        from torchtd.envs.labelled_tables import entries_of, laid_out

        entries = entries_of(given, True, codecs)
        table = laid_out(entries, codecs, "The policy")
        horizon = None if entries.step is None else len(table)
    elif callable(given):
        table = _called(given, codecs, allowed, failures)[None]
    else:
        table = _from_array(given, allowed.shape, acting)[None]
    missing = np.isnan(table).all(2) | ~acting
    table = np.where(missing[..., None], allowed, np.nan_to_num(table))
    table[missing] /= table[missing].sum(1, keepdims=True)
    _require_valid(table, allowed, codecs)
    if missing.any() and not is_uniform(given):
        _require_unmet(missing.any(0), table, codecs[0], mdp, failures)
    return Policy(table / table.sum(2, keepdims=True), horizon)


def read_values(given: Any, codecs: Codecs, of_states: bool) -> Any:
    """`init` as a number or an array. A labelled form gives Q [rows, A], or V `of_states`."""
    given = from_file(given, "init")
    if hasattr(given, "q_over"):
        table = given.q_over(codecs[0], None if of_states else codecs[1])
    elif own := codecs_of(given):
        table = checks.to_numpy(given.v[..., None] if of_states else given.q).astype(float)
        table = table[given.best_learner] if table.ndim == 3 else table
        table = _moved(np.broadcast_to(table, (1, own[0].size, own[1].size)), own, codecs, "init")[
            0
        ]
    elif is_labelled(given):
        from torchtd.envs.labelled_tables import entries_of, laid_out

        table = laid_out(entries_of(given, False, codecs), codecs, "init")[0]
    elif type(given) in (int, float):
        return given
    else:
        numbers = checks.array("init", given)
        return numbers if numbers.ndim else numbers.item()
    table = np.where(np.isnan(table), 0.0, table)
    # An illegal action is worth −inf, which no table of estimates can hold.
    table[table == -np.inf] = table.min(where=np.isfinite(table), initial=0) - 1
    if of_states and (table != table[:, :1]).any():
        raise UsageError("This algorithm learns V, so init must have one number for each state.")
    return table[:, 0] if of_states or table.shape[1] == 1 else table


def with_rows_for(observations: Codec, given: Any, actions: Codec, is_policy: bool) -> Codec:
    """Where observations get rows as they are met, give those of a policy or a table theirs now."""
    if not observations.grows:
        return observations
    own = codecs_of(given)
    if own and isinstance(own[0], MetCodec) and own[0].same_space(observations):
        wider = observations.admitting()
        wider.encode(own[0].decode(np.arange(own[0].n_known)))
        return wider.frozen()
    if is_labelled(given := from_file(given, "table")):
        from torchtd.envs.labelled_tables import entries_of
        from torchtd.envs.labels import numbers_in

        wider = observations.admitting()
        numbers_in(wider, entries_of(given, is_policy, (wider, actions)).state, "The table's state")
        return wider.frozen()
    return observations


def codecs_of(given: Any) -> Codecs | None:
    """Those of a run or a solution."""
    owner = getattr(given, "record", given)
    observations = getattr(owner, "observations", None)
    return (observations, owner.actions) if isinstance(observations, Codec) else None


def is_uniform(given: Any) -> bool:
    return given is None or (isinstance(given, str) and given == "uniform")


def is_labelled(given: Any) -> bool:
    """Whether it is a mapping or a pandas object."""
    return isinstance(given, Mapping) or hasattr(given, "iloc")


def from_file(given: Any, name: str) -> Any:
    """What a path's file holds. Anything else stays as it is."""
    if not isinstance(given, str | os.PathLike) or (is_uniform(given) and name != "init"):
        return given
    if name == "policy" and isinstance(given, str) and given.isalpha():
        raise unknown(name, given, ["uniform"])
    from torchtd.envs.labelled_tables import read_file

    return read_file(given)


def _moved(table: np.ndarray, own: Codecs, wanted: Codecs, name: str) -> np.ndarray:
    """A table [steps, rows, A] of a run or a solution, from its `own` rows to the `wanted` ones."""
    if any(hasattr(codec.space, "labels") for codec in (own[0], wanted[0])):  # a log's model
        from torchtd.envs.labelled_tables import Entries, laid_out

        step, row, column = np.indices((len(table), own[0].n_known, own[1].size)).reshape(3, -1)
        labels = own[0].labels(row).tolist(), own[1].labels(column).tolist()
        return laid_out(Entries(*labels, table[step, row, column], step), wanted, name)
    if isinstance(own[0], MetCodec) or isinstance(wanted[0], MetCodec):
        rows = own[0].encode(wanted[0].decode(np.arange(wanted[0].n_known)))
        table = table[:, np.pad(rows, (0, wanted[0].size - len(rows)), constant_values=-1)]
    if own[0].bins != wanted[0].bins or table.shape[1:] != (wanted[0].size, wanted[1].size):
        raise UsageError(
            f"{name} comes from an env with other observations, bins or actions: a table of "
            f"{own[0].size:,} x {own[1].size}, not {wanted[0].size:,} x {wanted[1].size}."
        )
    return table


def _called(
    function: Callable[[Any], Any], codecs: Codecs, allowed: np.ndarray, failures: dict[int, str]
) -> np.ndarray:
    """[rows, A], by asking in every row. It may fail in one that never occurs, which is NaN."""
    observations, actions = codecs
    if observations.grows:
        raise UsageError(
            "This env's observations cannot be listed, so a function cannot be made into a table "
            "of them. Give a mapping from observations to actions."
        )
    if observations.bins:
        notice("The policy is asked about the centre of each bin, and acts alike throughout it.")
    table = np.full((observations.size, actions.size), np.nan)
    labelled = hasattr(observations.space, "labels")
    for row in range(observations.size):
        seen = observations.labels([row])[0] if labelled else observations.decode_one(row)
        try:
            column = _column(actions, steady_answer(function, seen, observations.size))
        except _Unsteady:
            raise
        except Exception as error:
            failures[row] = explain(error, function)
            continue
        if allowed[row, column]:
            table[row] = np.arange(actions.size) == column
        else:
            failures[row] = f"its action, {actions.labels([column])[0]}, is not legal there."
    return table


class _Unsteady(UsageError):
    """A policy function that draws at random, one draw of which must not be taken for all."""


def steady_answer(function: Callable[[Any], Any], observation: Any, n_observations: int) -> Any:
    """A policy function's action, if it gives the same one every time."""
    first, *others = (function(observation) for _ in range(max(2, _FEWEST_CALLS // n_observations)))
    if any(repr(other) != repr(first) for other in others):
        raise _Unsteady(
            f"The policy function gives different actions for {observation!r}. For a stochastic "
            "policy, give a mapping from each observation to {action: probability}."
        )
    return first


def _column(actions: Codec, action: Any) -> int:
    labels = getattr(actions.space, "labels", None)
    return actions.encode_one(action) if labels is None else list(labels).index(action)


def _from_array(given: Any, shape: tuple[int, ...], acting: np.ndarray) -> np.ndarray:
    """Probabilities [rows, A], from those or from actions [rows]."""
    try:
        table = np.array(checks.to_numpy(given), np.float64)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The policy, a {type(given).__name__}, is not a rectangular table of numbers. Give "
            '"uniform", a function, a mapping, a table, a run, a solution or a fit.'
        ) from error
    if table.shape == shape:
        if (wrong := acting & np.isnan(table).any(1)).any():
            raise UsageError(f"The policy has the probability nan in state {wrong.argmax()}.")
        return table
    if table.shape != shape[:1]:
        raise UsageError(
            f"The policy has shape {list(table.shape)}. Give an action for each state, "
            f"[{shape[0]}], or each action's probability in each state, {list(shape)}."
        )
    chosen = table[:, None] == np.arange(shape[1])
    if (wrong := acting & ~chosen.any(1)).any():
        raise UsageError(
            f"The policy takes action {table[wrong.argmax()]:g} in state {wrong.argmax()}. "
            f"Actions are whole numbers from 0 to {shape[1] - 1}."
        )
    return 1.0 * chosen


def _require_valid(table: np.ndarray, allowed: np.ndarray, codecs: Codecs) -> None:
    """Refuse probabilities [steps, rows, A] that are none, or that take an illegal action."""

    def first(wrong: np.ndarray) -> tuple[tuple, Any, Any]:
        place = tuple(np.argwhere(wrong)[0])
        return place, codecs[0].labels([place[1]])[0], codecs[1].labels([place[2]])[0]

    if (negative := table < 0).any():
        place, state, action = first(negative)
        raise UsageError(
            f"The policy gives action {action} in state {state} the probability "
            f"{table[place]:g}. Probabilities are numbers from 0 to 1."
        )
    totals = table.sum(2, keepdims=True)
    if (wrong := np.abs(totals - 1) > SUM_TOLERANCE).any():
        place, state, _ = first(wrong)
        raise UsageError(
            f"The policy's probabilities in state {state} sum to {totals[place]:.7g}. Each state "
            "must have one action, or probabilities that sum to 1."
        )
    if (illegal := (table > 0) & ~allowed).any():
        place, state, action = first(illegal)
        raise UsageError(
            f"The policy takes action {action} in state {state}, where it is not legal. The legal "
            f"actions there are {codecs[1].labels(np.flatnonzero(allowed[place[1]])).tolist()}."
        )


def _require_unmet(
    missing: np.ndarray, table: np.ndarray, codec: Codec, mdp: MDP | None, failures: dict[int, str]
) -> None:
    """Refuse a policy that comes to one of its `missing` rows [rows], if a model can tell."""
    missing = missing[: codec.n_known]
    if mdp:
        missing = missing & mdp.rows_reached(table.sum(0) > 0)
    if not missing.any():
        return
    state, cause = codec.labels([missing.argmax()]).item(), failures.get(int(missing.argmax()))
    if cause and (mdp or missing.all()):
        raise UsageError(f"The policy function fails for {state!r}: {cause}")
    if mdp:
        raise UsageError(f"The policy has no action for state {state!r}, which it can reach.")
    notice(
        f"The policy has no action for {missing.sum():,} observations, such as {state!r}. "
        f"It acts at random there. {cause or ''}".rstrip()
    )
