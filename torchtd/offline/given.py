"""Every way of giving `fit` a policy, turned into the chance of each pair in the log."""

from typing import Any

import numpy as np
import pandas as pd

from torchtd.checks import array
from torchtd.envs.given import (
    by_step_error,
    codecs_of,
    from_file,
    is_labelled,
    is_uniform,
    steady_answer,
)
from torchtd.envs.labelled_tables import Entries, entries_of
from torchtd.envs.labels import NONE, Places, listed, meaning, numbers_in, tupled
from torchtd.envs.policies import SUM_TOLERANCE
from torchtd.errors import UsageError, notice
from torchtd.offline.empirical import Model
from torchtd.offline.log import Log
from torchtd.offline.result import Fit


def chances_of(policy: Any, log: Log, model: Model) -> np.ndarray:
    """[P]. In a state that the policy leaves out, the logged behaviour goes on."""
    states, actions = listed(log.states)[: model.n_states], listed(log.actions)
    if is_uniform(policy):
        return model.shares(np.ones(model.n_pairs))
    named, taken, chance, steps = _entries(from_file(policy, "policy"), states)
    if steps is not None and steps.any():
        raise by_step_error("fit")
    chance = np.nan_to_num(chance)  # a blank among a state's probabilities
    state, action = Places(states).find_all(named), Places(actions).find_all(taken)
    in_log = state != NONE
    if not in_log.any():
        raise UsageError(
            f"The policy names none of the log's states, which include {states[:5]}; its own "
            f"include {list(named[:5])}."
        )
    totals = np.bincount(state[in_log], np.where(chance >= 0, chance, np.nan)[in_log], len(states))
    covered = np.bincount(state[in_log], minlength=len(states)) > 0
    if (wrong := covered & ~(abs(totals - 1) <= SUM_TOLERANCE)).any():
        raise UsageError(
            f"In state {states[wrong.argmax()]!r} the policy must take one action, or have "
            "probabilities from 0 to 1 that sum to 1."
        )
    if not covered.all():
        notice(
            f"The policy leaves out {(~covered).sum():,} of the log's states, such as "
            f"{states[covered.argmin()]!r}. The logged behaviour goes on there."
        )
    if (foreign := in_log & (action == NONE) & (chance > 0)).any():
        label = tupled(taken[foreign.argmax()])
        notice(
            f"The log never takes the policy's action {label!r}; its own include {actions[:10]}."
        )
    seen = pd.Index(model.pair_state * len(actions) + model.pair_action)
    pair = seen.get_indexer(np.where(in_log & (action != NONE), state * len(actions) + action, -1))
    given = np.bincount(pair[pair >= 0], (chance / totals[state].clip(0.5))[pair >= 0], len(seen))
    return np.where(covered[model.pair_state], given, model.shares(model.means.weight))


def _entries(policy: Any, states: list[Any]) -> Entries:
    if isinstance(policy, Fit):
        policy = policy.recommended
    elif codecs := codecs_of(policy):  # a run or a solution
        if getattr(policy, "horizon", None) and (policy.policies != policy.policy).any():
            raise by_step_error("fit")
        rows = numbers_in(codecs[0], states, "The log's state")
        taken = codecs[1].labels(np.asarray(policy.greedy_actions)[rows])
        policy = {s: a for s, a, row in zip(states, taken, rows, strict=True) if row != NONE}
    elif callable(policy):
        policy = _called(policy, states)
    elif not is_labelled(policy):
        table = array("policy", policy)
        if table.ndim not in (1, 2):
            raise UsageError("policy must be a function, a table, a run, a solution or a fit.")
        by_state = [dict(enumerate(row)) if table.ndim == 2 else row for row in table.tolist()]
        policy = pd.Series(by_state, dtype=object)
    return entries_of(policy, is_policy=True)


def _called(function: Any, states: list[Any]) -> dict[Any, Any]:
    """Its action in each state. Text that spells a number or a tuple is given as that."""
    return {state: steady_answer(function, meaning(state), len(states)) for state in states}
