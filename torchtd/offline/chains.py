"""Following a policy in a log's model: the values of the Markov chain that results."""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array
from scipy.sparse.csgraph import breadth_first_order
from scipy.sparse.linalg import LinearOperator, SuperLU, bicgstab, splu

from torchtd.errors import UsageError
from torchtd.jit import compiled
from torchtd.offline.empirical import Means, Model

EXACT, ROUGH = 1e-14, 1e-4  # tolerances: for values, and for what only sizes an interval
_PLAIN_SWEEPS, _KRYLOV_STEPS = 4, 100
_GAP_BITS, _BAND_BITS = 8, 20  # a band of sizes ends at a gap this wide, or once it is this wide


class NotConverged(UsageError):
    """The values of a log have no limit, or did not reach it."""


class Chain:
    """A policy that takes each pair with `chances` [P]. What they leave of 1 is *unsupported*."""

    def __init__(self, model: Model, means: Means, chances: np.ndarray) -> None:
        self.model, size = model, model.n_states
        taken = np.flatnonzero(chances)
        mixture = csr_array(
            (chances[taken], taken, np.searchsorted(taken, model.first_pair)), (size, model.n_pairs)
        )
        self.onward, self.reward = mixture @ means.onward, mixture @ means.reward
        self.unsupported = (1 - model.per_state(chances)).round(12)
        # [S]: the discounted chance that one step leads to something of unknown value.
        self.open = self.onward @ (np.arange(size + 2) == size) + self.unsupported
        # States near an end go first, so that one sweep carries news all the way back.
        leaves = mixture @ means.leaves + self.unsupported > 0
        self.order = nearest_first(self.onward, leaves)
        self.endless = self.idle = ~among(self.order, size)
        if model.task.gamma < 1:
            self.order = np.append(self.order, np.flatnonzero(self.endless)[::-1])
            self.endless = self.idle = np.zeros(size, bool)
        elif self.endless.any():
            # A loop that never ends is as good as an end if it pays nothing.
            self.idle = self.endless & ~among(nearest_first(self.onward, self.reward != 0), size)
            order = nearest_first(self.onward, leaves | self.idle)
            self.order, self.endless = order[~self.idle[order]], ~among(order, size)
        self._swept = among(self.order, size)  # the others are worth 0

    def require_limit(self, cause: str) -> None:
        if self.endless.any():
            raise NotConverged(
                f"The values do not converge: from state "
                f"{self.model.name(self.endless.argmax())} {cause}, so rewards add up for "
                "ever. Use a gamma below 1, or mark the ends of episodes as terminated."
            )

    def nearness(self, means: Means) -> np.ndarray:
        """[P]: higher for pairs that can lead to a state that is nearer to an end of this chain."""
        rank = np.append(np.where(self.idle, 0, -np.inf), [0, 0])
        rank[self.order] = -1 - np.arange(len(self.order))
        ranks = np.where(means.onward.data > 0, rank[self.model.successor], -np.inf)
        return np.where(means.leaves, 0, np.maximum.reduceat(ranks, self.model.first_link[:-1]))

    def values(self, unknown: float, tolerance: float = EXACT) -> np.ndarray:
        """[S + 2]: the value of each place, if the `unknown` one has that value."""
        return np.append(self.total(self.reward + self.open * unknown, tolerance), [unknown, 0])

    def total(self, rewards: np.ndarray, tolerance: float = EXACT) -> np.ndarray:
        """The expected discounted sum of `rewards`, [S] or [S, L], from each state.

        Rewards of very different sizes are summed apart, so that a huge one hides no small one.
        """
        sizes = abs(rewards).reshape(len(rewards), -1).max(1)
        if len(tops := scales(sizes)) < 2:
            return self._total(rewards, tolerance)
        band = np.searchsorted(tops, sizes)
        parts = (np.where(band == k, rewards.T, 0).T for k in range(len(tops)))
        return np.sum([self._total(part, tolerance) for part in parts], 0)

    def _total(self, rewards: np.ndarray, tolerance: float) -> np.ndarray:
        """The same, to within `tolerance` of the largest reward.

        Sweeps solve a chain without loops exactly, and BiCGSTAB one that mixes quickly. What is
        left is long and thin, as a maze is, and so is cheap to factorise.
        """
        task, sweeps = self.model.task, 0
        columns = np.ascontiguousarray(rewards.reshape(len(rewards), -1), float)
        links = self.onward.indptr, self.onward.indices, self.onward.data

        def swept(flat: np.ndarray, paid: np.ndarray = columns[:0]) -> np.ndarray:
            nonlocal sweeps
            sweeps += 1
            return _sweep(self.order, *links, paid, flat.reshape(columns.shape).copy()).ravel()

        system = LinearOperator((columns.size,) * 2, lambda flat: flat - swept(flat), dtype=float)
        values, allowed = np.zeros(columns.size), tolerance * abs(columns).max()
        while True:
            for _ in range(_PLAIN_SWEEPS):
                before, values = values, swept(values, columns)
                change = abs(values - before)
                if change.max() <= allowed + EXACT * abs(values).max() < np.inf:
                    task.sweeps = max(task.sweeps, sweeps)
                    return values.reshape(rewards.shape)
                if sweeps >= task.max_sweeps or not np.isfinite(change.max()):
                    state = self.model.name(change.argmax() // columns.shape[1])
                    raise NotConverged(
                        f"The values did not converge: after {sweeps:,} sweeps, state {state} was "
                        "still changing. Raise max_sweeps, lower gamma, or scale huge rewards down."
                    )
            if "_factors" in vars(self) or sweeps > 2 * _KRYLOV_STEPS:
                values = self._factors.solve(columns * self._swept[:, None]).ravel()
                continue
            residual, goal = (
                (values - before) / change.max(),
                max(allowed / change.max() / 4, 1e-12),
            )
            most = min(_KRYLOV_STEPS, (task.max_sweeps - sweeps) // 2)
            leap = bicgstab(system, residual, rtol=goal, maxiter=most)[0]
            if np.linalg.norm(residual - system @ leap) < np.linalg.norm(residual):
                values = before + leap * change.max()

    @cached_property
    def _factors(self) -> SuperLU:
        onward = diags_array(1.0 * self._swept) @ self.onward[:, :-2]
        return splu((eye_array(len(self._swept)) - onward).tocsc())


def scales(sizes: np.ndarray) -> list[float]:
    """Ascending bounds that sort `sizes` [n] into bands, each of about one size."""
    if not np.isfinite(sizes).all():
        return [np.inf]
    tops, above = list[int](), np.inf
    for exponent in np.unique(np.frexp(sizes[sizes > 0])[1])[::-1].tolist():
        if above - exponent > _GAP_BITS or tops[-1] - exponent > _BAND_BITS:
            tops.append(exponent)
        above = exponent
    return np.ldexp(1.0, tops[::-1]).tolist() if tops else []


def among(states: np.ndarray, size: int) -> np.ndarray:
    """bool [size]: which are listed in `states`."""
    return np.bincount(states, minlength=size) > 0


def nearest_first(onward: csr_array, leaves: np.ndarray) -> np.ndarray:
    """The states with a way along `onward` [S, S + 2] to one that `leaves` [S], nearest first."""
    size, backward = len(leaves), onward.tocsc()
    first = backward.indptr[: size + 1]
    sources = np.append(backward.indices[: first[-1]], np.flatnonzero(leaves))
    graph = np.ones(len(sources)), sources, np.append(first, len(sources))
    return breadth_first_order(csr_array(graph, (size + 1, size + 1)), size, True, False)[1:]


@compiled
def _sweep(
    order: np.ndarray,
    first: np.ndarray,
    successor: np.ndarray,
    chance: np.ndarray,
    rewards: np.ndarray,
    values: np.ndarray,
) -> np.ndarray:
    """Update `values` [S, L] in place, state by state. Empty `rewards` are all zero."""
    n_states, lanes = values.shape
    total = np.empty(lanes)
    for state in order:
        for lane in range(lanes):
            total[lane] = rewards[state, lane] if len(rewards) else 0.0
        staying = 0.0
        for link in range(first[state], first[state + 1]):
            to, share = successor[link], chance[link]
            if to == state:
                staying += share
            elif to < n_states:
                for lane in range(lanes):
                    total[lane] += share * values[to, lane]
        for lane in range(lanes):
            values[state, lane] = total[lane] / (1 - staying)
    return values
