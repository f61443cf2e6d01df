"""Where an MDP's episodes begin, from the forms in which users say it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from torchtd.envs.finite.outcomes import TOLERANCE, numbers
from torchtd.errors import UsageError

if TYPE_CHECKING:
    from torchtd.envs.finite.mdp import MDP


def checked_start(start: Any, can_act: np.ndarray) -> np.ndarray:
    """float64 [S], from one state or from probabilities."""
    given, n_states = numbers(start, "start"), len(can_act)
    chances = (given if given.ndim else np.arange(n_states) == given).astype(np.float64)
    total = chances.sum()
    if chances.shape != (n_states,) or (chances < 0).any() or not abs(total - 1) <= TOLERANCE:
        raise UsageError(
            f"start must be a state from 0 to {n_states - 1}, or {n_states} probabilities that "
            f"sum to 1; got {given}."
        )
    if (stuck := (chances > 0) & ~can_act).any():
        raise UsageError(f"State {stuck.argmax()} is a start, but has no legal action.")
    return chances / total if abs(total - 1) > 1e-12 else chances


def observed_start(mdp: "MDP", start: Any) -> np.ndarray:
    """float64 [S]. States that look alike share a chance as they do at the MDP's own start."""
    try:
        start = mdp.observations.encode_one(start)
    except UsageError:
        if isinstance(start, Mapping) or hasattr(start, "iloc"):
            from torchtd.envs.labelled_tables import entries_of, laid_out

            codecs = mdp.observations, mdp.actions
            start = np.nan_to_num(laid_out(entries_of(start, False), codecs, "start")[0, :, 0])
        if not (np.iterable(start) and len(list(start)) == mdp.n_rows):
            raise UsageError(
                f"start must be an observation of {mdp.observation_space}, or {mdp.n_rows:,} "
                f"probabilities; got {start!r}."
            ) from None
    acts = np.count_nonzero(mdp.legal, axis=1) > 0
    if mdp.row is None:
        return checked_start(start, acts)
    usual, count = (np.bincount(mdp.row, each, mdp.n_rows) for each in (mdp.start, acts))
    chances = checked_start(start, count > 0)
    if (unclear := (chances > 0) & (usual == 0) & (count > 1)).any():
        raise UsageError(
            f"No episode can start at {mdp.observations.decode_one(unclear.argmax())}: several "
            "states look like that, and the env starts in none of them."
        )
    shares = np.divide(mdp.start, usual[mdp.row], acts.astype(float), where=usual[mdp.row] > 0)
    return chances[mdp.row] * shares
