"""The best policy of a log's model, taken at its word."""

import numpy as np

from torchtd.offline.chains import Chain, NotConverged, scales
from torchtd.offline.empirical import Model

_TIE = 1e-11  # actions this close, for the size of their values, are equal
_FINE_ROUNDS = 30  # for gains that the rounding of the largest values may be mistaken for


def optimum(logged: Chain, worst: float, floor: float) -> tuple[np.ndarray, float]:
    """(the best pairs [S], the value given to a state that the log never leaves)

    That value is `worst`, lowered as far as `floor` until giving up is worse than any way to an
    end: at γ = 1, loops can cost more than any one episode did.
    """
    model = logged.model
    pairs, values = _iterate(logged, worst)
    if floor < worst and (model.successor == model.n_states).any():
        can_end = _iterate(logged, floor)[1] > floor
        while worst > floor and not (values > worst)[can_end].all():
            pairs, values = _iterate(logged, worst := max(2 * worst, floor))
    return pairs, worst


def _iterate(logged: Chain, unknown: float) -> tuple[np.ndarray, np.ndarray]:
    """Policy iteration from the logged behaviour: (pairs [S], values [S])."""
    model, values = logged.model, logged.values(unknown)
    bands, fine_rounds = scales(abs(model.means.reward)), 0
    finest = bands[0] / bands[-1] if bands else 1
    for _ in range(model.task.max_sweeps):
        q = model.means.reward + model.means.onward @ values
        best = np.maximum.reduceat(q, model.first_pair[:-1])
        tie = _TIE * abs(best)
        pairs = _preferred(model, q >= (best - tie)[model.pair_state])
        gain, rounding = (best - values[:-2] - tie).max(), _TIE / 100 * abs(best).max()
        fine_rounds += gain <= rounding
        if gain <= finest * rounding or fine_rounds > _FINE_ROUNDS:
            return pairs, best
        chain = Chain(model, model.means, model.taking(pairs))
        chain.require_limit("the log has a loop that earns reward")
        values = chain.values(unknown)
    raise NotConverged("The best policy was still changing. Raise max_sweeps.")


def _preferred(model: Model, is_best: np.ndarray) -> np.ndarray:
    """Of equal actions, the one seen most; at γ = 1, first one that gets on to an end."""
    if model.task.gamma < 1:
        return model.best(is_best, model.visits)
    nearness = Chain(model, model.means, model.shares(1.0 * is_best)).nearness(model.means)
    return model.best(is_best, nearness, model.visits)
