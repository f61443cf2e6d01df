"""The values of a large Markov chain, refined until a further correction changes nothing.

Krylov iteration suits chains that mix quickly, whose LU factors would be dense. LU suits those
that mix slowly, such as grids, since that goes with narrow cuts and so with sparse factors.
"""

import functools
from collections.abc import Callable
from multiprocessing.pool import ThreadPool

import numpy as np
from scipy.sparse import csgraph, csr_array, diags_array
from scipy.sparse.linalg import LinearOperator, bicgstab, gcrotmk, splu

from torchtd.exact.jit import compiled
from torchtd.exact.model import Model

SETTLED = 1e-12  # a correction this small beside the largest value is the last
REDUCTION = 1e-6  # of the residual, by each Krylov solve
WIDEST_CUT = 4000  # states; LU's factors hold a dense block of this side


def sparse_values(chain: Model, gamma: float, guess: np.ndarray | None) -> np.ndarray | None:
    """The values [S], or None if they do not converge."""
    system = _System(chain, gamma)
    start = np.zeros(chain.n_states) if guess is None else guess
    with np.errstate(all="ignore"):
        values = system.refine(start, system.krylov(bicgstab, 50))
        if values is None and system.widest_cut() <= WIDEST_CUT:
            values = interruptibly(system.by_factors, start)
        elif values is None:
            values = system.refine(start, system.krylov(gcrotmk, 100))
    return values


def interruptibly(function: Callable, *arguments: object) -> np.ndarray | None:
    """Make a long compiled call on a daemon thread, so that Ctrl-C need not wait for it."""
    with ThreadPool(1) as pool:
        return pool.apply(function, arguments)


class _System:
    """(I − γP) v = r, kept as the chances of ending and of moving, so that nothing cancels."""

    def __init__(self, chain: Model, gamma: float) -> None:
        self.shape = (chain.n_states, chain.n_states)
        self.reward = chain.reward.ravel()
        self.ending = (1 - gamma) + gamma * chain.ending.ravel()
        chance = gamma * chain.chance * (chain.successor != chain.pair)
        self.leaving = self.ending + chain.total(chance).ravel()
        self.moves = (chain.first.view(np.uint64), chain.successor.view(np.uint32), chance)

    def apply(self, values: np.ndarray) -> np.ndarray:
        out = self.ending * values
        _add_differences(*self.moves, values, out)
        return out

    def relax(self, residual: np.ndarray) -> np.ndarray:
        out = np.zeros(len(residual))
        _relax(*self.moves, self.leaving, residual, out)
        return out

    def refine(self, values: np.ndarray, solve: Callable) -> np.ndarray | None:
        """Correct `values` with an approximate solver, which returns None when it fails."""
        for _ in range(20):
            residual = self.reward - self.apply(values)
            size = np.abs(residual).max()
            if size == 0:
                return values
            correction = solve(residual / size)  # the solvers' breakdown tests are absolute
            if correction is None or not np.isfinite(correction).all():
                return None
            values = values + size * correction
            if size * np.abs(correction).max() <= SETTLED * np.abs(values).max():
                return values
        return None

    def krylov(self, method: Callable, iterations: int) -> Callable:
        operator = LinearOperator(self.shape, self.apply, dtype=float)
        preconditioner = LinearOperator(self.shape, self.relax, dtype=float)

        def solve(residual: np.ndarray) -> np.ndarray | None:
            x, _ = method(operator, residual, rtol=REDUCTION, maxiter=iterations, M=preconditioner)
            # The method's own residual drifts from the true one, so its verdict is not trusted.
            left = np.linalg.norm(residual - self.apply(x)) / np.linalg.norm(residual)
            return x if left <= 100 * REDUCTION else None

        return solve

    @functools.cached_property
    def matrix(self) -> csr_array:
        first, successor, chance = self.moves
        moves = csr_array((chance, successor.view(np.int32), first.view(np.int64)), self.shape)
        return diags_array(self.leaving).tocsr() - moves

    def widest_cut(self) -> int:
        """The most states with a link across any one point of a breadth-first order."""
        links = self.matrix + self.matrix.T
        # A few hubs, such as the start that a cliff leads back to, cost LU little.
        degree = np.diff(links.indptr)
        hubs = degree > 20 * degree.mean()
        links = links[~hubs][:, ~hubs]
        order = csgraph.reverse_cuthill_mckee(links, symmetric_mode=True)
        rank = np.argsort(order)
        earliest = np.minimum.reduceat(rank[links.indices], links.indptr[:-1])
        return int((np.bincount(earliest, minlength=len(rank)) - 1).cumsum().max() + hubs.sum())

    def by_factors(self, values: np.ndarray) -> np.ndarray | None:
        try:
            # The matrix is diagonally dominant, so it needs no pivoting.
            factors = splu(self.matrix.tocsc(), diag_pivot_thresh=0)
        except RuntimeError:  # singular in float64
            return None
        return self.refine(values, factors.solve)


@compiled
def _add_differences(
    first: np.ndarray, successor: np.ndarray, chance: np.ndarray, x: np.ndarray, out: np.ndarray
) -> None:
    for state in range(len(x)):
        total = out[state]
        for move in range(first[state], first[state + 1]):
            total += chance[move] * (x[state] - x[successor[move]])
        out[state] = total


@compiled
def _relax(
    first: np.ndarray,
    successor: np.ndarray,
    chance: np.ndarray,
    leaving: np.ndarray,
    residual: np.ndarray,
    x: np.ndarray,
) -> None:
    """A Gauss–Seidel sweep up the states and one back down."""
    n = len(x)
    for turn in range(2 * n):
        state = turn if turn < n else 2 * n - 1 - turn
        total = residual[state]
        for move in range(first[state], first[state + 1]):
            total += chance[move] * x[successor[move]]
        x[state] = total / leaving[state]
