"""The values of a Markov chain: v = r + γ P v."""

import numpy as np

from torchtd.errors import UsageError
from torchtd.exact.chains import DENSE_STATES, eliminate
from torchtd.exact.model import Model

LAST_RESORT_STATES = 10_000  # dense elimination never loses digits, and takes 800 MB here


def chain_values(chain: Model, gamma: float, guess: np.ndarray | None = None) -> np.ndarray:
    """The values [S] of a chain. At γ = 1 every state must be sure to terminate."""
    values: np.ndarray | None
    if chain.n_states <= DENSE_STATES:
        values = _dense_values(chain, gamma)
    else:
        from torchtd.exact.sparse import interruptibly, sparse_values  # SciPy is slow to import

        values = sparse_values(chain, gamma, guess)
        if values is None and chain.n_states <= LAST_RESORT_STATES:
            values = interruptibly(_dense_values, chain, gamma)
    if values is None or not np.isfinite(values).all():
        raise UsageError(
            f"The values at gamma={gamma} cannot be computed in float64, because episodes last "
            "too long or rewards are too large. Use a smaller gamma, or scale the rewards down."
        )
    return values


def _dense_values(chain: Model, gamma: float) -> np.ndarray:
    values, ending = chain.reward.flatten(), (1 - gamma) + gamma * chain.ending.ravel()
    source, target = chain.pair.astype(np.uint32), chain.successor.view(np.uint32)
    eliminate(source, target, gamma * chain.chance, ending, values)
    return values
