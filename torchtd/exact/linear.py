"""The values of one Markov chain, v = r + γ P v, by whichever method suits it.

Elimination suits chains with narrow cuts, such as grids and queues. Those with none mix quickly,
which suits Krylov iteration.
"""

import math
from functools import partial

import numpy as np

from torchtd.errors import UsageError
from torchtd.exact.chains import Chains
from torchtd.exact.chunks import interruptibly
from torchtd.exact.elimination import TRAPPED, VALUE, eliminate
from torchtd.exact.krylov import iterated
from torchtd.exact.model import Model
from torchtd.exact.ordering import Pattern, pattern_of

SMALL = 1024  # states; up to here elimination is tried first
QUICK_WORK = 1e6  # multiplications
NARROW_WORK = 1e4  # multiplications for each state and move; a grid of a million states has less
MOST_WORK = 4e11


class Evaluator:
    """Evaluates one policy after another, and does not try again a method that has failed."""

    def __init__(self, gamma: float, pattern: Pattern | None = None) -> None:
        """With a `pattern` that all their chains fit, they are all eliminated."""
        self.gamma, self.pattern, self.failed = gamma, pattern, 0
        self.exact = self.iterated = False  # of the last values

    def __call__(
        self, chain: Model, guess: np.ndarray | None = None, residual: float = 0.0
    ) -> np.ndarray:
        """The values [S], or any with no larger a `residual`. At γ = 1 no state may be stuck."""
        quick = QUICK_WORK if chain.n_states <= SMALL else 0
        methods = [
            partial(_eliminated, chain, self.gamma, self.pattern or quick),
            partial(iterated, chain, self.gamma, guess, residual, patient=False),
            partial(_eliminated, chain, self.gamma, _narrow_work(chain)),
            partial(iterated, chain, self.gamma, guess, residual, patient=True),
            partial(_eliminated, chain, self.gamma, MOST_WORK),
        ]
        while (values := methods[self.failed]()) is None:
            if self.failed == len(methods) - 1:
                break
            self.failed += 1
        if values is None or not np.isfinite(values).all():
            raise UsageError(
                f"The values at gamma={self.gamma} cannot be computed in float64, because episodes "
                "last too long or rewards are too large. Use a smaller gamma, or scale the rewards."
            )
        self.iterated = methods[self.failed].func is iterated
        self.exact = not (residual and self.iterated)
        return values


def _narrow_work(chain: Model) -> float:
    return max(SMALL**3 / 2, NARROW_WORK * (chain.n_states + len(chain.chance)))


def _eliminated(chain: Model, gamma: float, how: Pattern | float) -> np.ndarray | None:
    """The values [S] by a given pattern, or within a given amount of work if that is enough."""
    pattern = (
        how if isinstance(how, Pattern) else pattern_of(*chain.moves[:2], how) if how else None
    )
    if pattern is None:
        return None
    sums = chain_sums(chain, gamma, pattern)
    return np.where(sums[:, TRAPPED] > 0, math.nan, sums[:, VALUE])


def chain_sums(chain: Model, gamma: float, pattern: Pattern) -> np.ndarray:
    """What elimination sums from each state of one chain, [S, SUMS]."""
    call = partial(eliminate, Chains.of(chain), pattern, np.full((1, 1, 1), gamma), slice(None))
    return interruptibly(call, pattern.work)[0, ..., 0]
