"""Backward induction: the best values with a given number of steps to go."""

import numpy as np

from torchtd.errors import UsageError
from torchtd.exact.chains import DENSE_STATES, Chains
from torchtd.exact.model import Model
from torchtd.jit import compiled

LONGEST_CALL = 2e7  # moves followed between two chances for Ctrl-C
MOST_WORK = 1e12  # moves followed, which would take about half an hour
TRIAL_WORK = 2e9  # what a longer job may spend on looking for a leap, before it is refused
ROUNDING = 1e-14  # relative
STRAIGHT = 1e-10  # of a leap's length: how far its landing may be from the true values
LOOK_AHEAD = 32  # steps over which to look for the numbers that a value is rounded beside


def values_within(
    model: Model, gamma: float, horizon: int, last: np.ndarray | None = None
) -> np.ndarray:
    """The optimal values [S] with `horizon` steps to go, after which states are worth `last` [S].

    Where the values settle into a pattern, it leaps over many steps at once.
    """
    n, size = model.n_states, len(model.chance) + model.reward.size
    values, left, stride, work = np.zeros(n) if last is None else last, horizon, 64, 0
    while left:
        values, left = _stepped(model, gamma, values, min(stride, left)), max(0, left - stride)
        if left > 2 * stride:
            values, left = _leap_straight(model, gamma, values, left, stride)
        if left > 2 * stride > 10_000 and n <= DENSE_STATES and stride * len(model.chance) > n**3:
            values, left = _leap_by_policy(model, gamma, values, left)
        if (work := work + stride * size) > TRIAL_WORK:
            require_time(gamma, left, size)
        stride += stride // 4
    return values


def require_time(gamma: float, horizon: int, step_work: float) -> None:
    """Refuse to take a horizon step by step if that would never be done."""
    steps = min(horizon, 50 / (1 - gamma)) if gamma < 1 else horizon  # γ^t is then negligible
    if steps * step_work > MOST_WORK:
        raise UsageError(
            "This horizon is too long to work through step by step. Give one of at most "
            f"{MOST_WORK / step_work:,.0f} steps, or leave horizon out."
        )


def _leap_straight(
    model: Model, gamma: float, values: np.ndarray, left: int, stride: int
) -> tuple[np.ndarray, int]:
    """Sooner or later the values rise by the same amounts over and over.

    The backup is convex, so a leap that still fits at its far end is right all the way.
    """
    chain = _greedy_chain(model, gamma, values)
    rounding = ROUNDING * _local_size(chain, np.abs(values) + np.abs(chain.reward.ravel()))
    if not (period := _period(model, gamma, values, stride, rounding)):
        return values, left
    rise, leap = _stepped(model, gamma, values, period) - values, left // period
    rise[np.abs(rise) <= ROUNDING / 10 * np.abs(values)] = 0
    slope = _local_size(chain, np.abs(rise))
    while leap:
        landing = values + leap * rise
        error = np.abs(_stepped(model, gamma, landing, period) - landing - rise)
        if (error <= rounding + STRAIGHT * leap * slope).all():
            return landing, left - leap * period
        leap //= 4
    return values, left


def _leap_by_policy(
    model: Model, gamma: float, values: np.ndarray, left: int
) -> tuple[np.ndarray, int]:
    """Follow the best actions for 1, 2, 4, … more steps, for as long as they are still the best."""
    step = Chains.of(_greedy_chain(model, gamma, values)).step_matrix()
    step[:-1, :-1] *= gamma
    power, leap = step, 1
    while leap <= left:
        landing = power @ np.append(values, 1.0)
        regret = _stepped(model, gamma, landing[:-1], 1) - (step @ landing)[:-1]
        if (regret > ROUNDING * (np.abs(step) @ np.abs(landing))[:-1]).any():
            break
        values, left, power, leap = landing[:-1], left - leap, power @ power, 2 * leap
    return values, left


def _greedy_chain(model: Model, gamma: float, values: np.ndarray) -> Model:
    return model.follow(model.action_values(gamma, values).argmax(1))


def _local_size(chain: Model, sizes: np.ndarray) -> np.ndarray:
    """For each state, the largest that `sizes` [S] is expected to be in its next few steps.

    Tolerances follow this, so that a huge value elsewhere loosens none of them.
    """
    for _ in range(LOOK_AHEAD):
        sizes = np.maximum(sizes, chain.expect(sizes).ravel())
    return sizes


def _period(model: Model, gamma: float, values: np.ndarray, most: int, slack: np.ndarray) -> int:
    """The steps until the values rise as they do now, or 0 if that takes more than `most`."""
    later = _stepped(model, gamma, values, 1)
    rise = later - values
    # Each try costs more than a step does, and few tasks have long periods.
    for period in range(1, most // 16):
        values, later = later, _stepped(model, gamma, later, 1)
        if (np.abs(later - values - rise) <= slack).all():
            return period
    return 0


def _stepped(model: Model, gamma: float, values: np.ndarray, steps: int) -> np.ndarray:
    both, rest = np.stack([values, values]), (model.reward, model.legal, gamma)
    size = len(model.chance) + model.reward.size
    together = int(LONGEST_CALL / size) // 2 * 2
    if together > 100:
        for done in range(0, steps, together):
            _back_up(*model.moves, *rest, both, 0, min(together, steps - done), 0, len(values))
    else:  # one step is long enough to share between threads
        for step in range(steps):
            model.across_states(_back_up, *rest, both, step, step + 1)
    return both[steps % 2]


@compiled
def _back_up(
    first: np.ndarray,
    successor: np.ndarray,
    chance: np.ndarray,
    reward: np.ndarray,
    legal: np.ndarray,
    gamma: float,
    both: np.ndarray,
    first_step: int,
    last_step: int,
    begin: int,
    end: int,
) -> None:
    """Each step reads one row of `both` [2, S] and writes the other."""
    n_actions = reward.shape[1]
    for step in range(first_step, last_step):
        values, earlier = both[step % 2], both[1 - step % 2]
        for state in range(begin, end):
            best = -np.inf
            for action in range(n_actions):
                pair, future = np.uint64(state * n_actions + action), 0.0
                for move in range(first[pair], first[pair + np.uint64(1)]):
                    future += chance[move] * values[successor[move]]
                if legal[state, action]:
                    best = max(best, reward[state, action] + gamma * future)
            earlier[state] = best if best > -np.inf else 0.0
