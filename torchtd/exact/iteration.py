"""Policy iteration, and value iteration for models in which news has far to travel."""

import math
from typing import NamedTuple

import numpy as np

from torchtd.errors import UsageError
from torchtd.exact.backups import Improver, hold, improve, sweep
from torchtd.exact.linear import SMALL, Evaluator
from torchtd.exact.model import Model

ROUNDING = 1e-14  # a relative advantage below this is not acted on
ACCURACY = 1e-12  # of the largest value
MOST_ROUNDS = 1000
FEW_MOVES = 20_000  # sweeping these costs less than calling a solver
PLAIN_ROUNDS = 12  # in a larger model, sweeps take over once this many have not sufficed
WINDOW = 64  # levels of distance that value iteration sweeps at first
HELD_SWEEPS = 3  # that keep the actions, after each that chooses them
LONGEST_HORIZON = 1e4  # steps; over more, value iteration's rounding would add up too far


class Solved(NamedTuple):
    values: np.ndarray  # [S]
    actions: np.ndarray  # [S]
    rough: bool  # errors are relative to the largest value, and not to each state's own


def noise(values: np.ndarray) -> float:
    """The size that errors in `values` are relative to: the iterative solvers' are not local."""
    return float(np.abs(values).max()) if len(values) > SMALL else 0.0


def stuck(chain: Model) -> np.ndarray:
    """The states from which a chain cannot terminate, bool [S]."""
    return chain.steps_to(chain.ending.ravel() > 0, chain.legal) < 0


def policy_iteration(
    model: Model,
    gamma: float,
    allowed: np.ndarray,
    actions: np.ndarray,
    guess: np.ndarray | None = None,
    deep: bool = False,
) -> Solved:
    """The best `allowed` [S, A] actions and their values, starting from `actions` [S].

    At γ = 1 `actions` must be sure to terminate or rest, and no loop may gain reward. Below it,
    a policy that is about to change is evaluated only roughly.
    """
    evaluate, chain = Evaluator(gamma, model.shared_pattern), model.follow(actions)
    improver = None if deep or len(model.chance) <= FEW_MOVES else Improver(model, gamma, allowed)
    residual = 0.0 if gamma == 1 or model.n_actions == 1 else np.abs(chain.reward).max() / 20
    values = evaluate(chain, guess, residual)
    for turn in range(MOST_ROUNDS):
        if improver and turn < PLAIN_ROUNDS:
            better, guess = improver(actions, chain, values, ROUNDING, noise(values))
        else:
            better, guess = improve(model, gamma, allowed, actions, values, ROUNDING, noise(values))
        exact, changed = evaluate.exact, (better != actions).any()
        if gamma < 1 and evaluate.iterated:
            residual = np.abs(guess - values).max() * 0.1 / (1 + turn)
        if changed and gamma == 1:
            # Only rounding can make an endless loop look better than leaving it.
            better = np.where(stuck(model.follow(better)), actions, better)
            changed = (better != actions).any()
        if exact and not changed:
            break
        if changed:
            chain = model.refollow(chain, better, np.flatnonzero(better != actions))
        actions, before = better, values
        values = evaluate(chain, guess, residual * changed)
        gains = exact and (values - before > 10 * ROUNDING * (np.abs(values) + noise(values))).any()
        if exact and evaluate.exact and not gains:
            break
    else:
        raise unsettled(gamma)
    if evaluate.iterated and gamma < 1 and not deep:
        # Iteration leaves its errors in states that are worth nothing too, and would untie them.
        values[np.abs(values) < ACCURACY * np.abs(values).max()] = 0.0
    return Solved(values, actions, evaluate.iterated or model.n_states > SMALL)


def settles(model: Model, gamma: float, actions: np.ndarray, values: np.ndarray) -> bool:
    """Sweep a small model in place, for a good start. Returns whether its values came to rest."""
    actions[:], values[:] = improve(model, gamma, model.legal, actions, values, ROUNDING)
    still = sweep(model, gamma, model.legal, actions, values, range(len(values)))
    return still == len(values) and (1 - gamma) * LONGEST_HORIZON >= 1


def unsettled(gamma: float) -> UsageError:
    return UsageError(
        f"Policy iteration did not converge in {MOST_ROUNDS} rounds at gamma={gamma}. "
        "Use a smaller gamma."
    )


def spread(
    model: Model,
    gamma: float,
    allowed: np.ndarray,
    actions: np.ndarray,
    values: np.ndarray,
    depth: int,
) -> bool:
    """Value iteration in place, on states that are numbered outward from where values come from.

    A state depends little on those far beyond it. So a window is swept, and moves outward as the
    values behind it settle: the work for each state does not grow with the model. Returns whether
    the values are proved to be within ACCURACY.
    """
    n, before = model.n_states, math.inf
    level = max(32, n // depth)
    for window in (WINDOW << doubled for doubled in range(6)):
        steady = max(ACCURACY / 10 / _horizon(model, gamma, allowed, values), 2**-52)
        low, turn = 0, 0
        while low < n:
            states = range(low, min(low + window * level, n))
            low += sweep(model, gamma, allowed, actions, values, states, steady)
            hold(model, gamma, actions, values, range(low, states.stop), HELD_SWEEPS)
            # Values that will not settle are left behind, to bound the work.
            low, turn = max(low, (turn - window) * level), turn + 2
        # The changes that one more sweep makes bound what a further one could.
        former, horizon = values.copy(), _horizon(model, gamma, allowed, values)
        sweep(model, gamma, allowed, actions, values, range(n))
        residual = np.abs(values - former).max()
        if horizon > LONGEST_HORIZON:
            break
        if residual <= max(ACCURACY / horizon, ROUNDING / 10) * np.abs(values).max():
            return True
        if residual > before / 100:
            break
        before = residual
    return False


def _horizon(model: Model, gamma: float, allowed: np.ndarray, values: np.ndarray) -> float:
    """A bound on the discounted steps that a policy worth `values` [S] takes, or inf.

    Where every step costs something, a policy cannot take many and be worth much.
    """
    longest = 1 / (1 - gamma) if gamma < 1 else math.inf
    exits = allowed & model.exits
    cost = -model.reward.max(where=allowed & ~exits, initial=-math.inf)
    if not 0 < cost < math.inf:
        return longest
    prize = ((model.reward[exits] + cost) / model.ending[exits]).max(initial=0.0)
    return min(longest, max(1.0, (prize - values.min()) / cost))
