"""Optimal values and an optimal policy that finishes, for any γ from 0 to 1.

At γ = 1 a state is worth the best of the ways that are sure to terminate or to *rest*, which is
to go on for ever with no reward. Where there is no such way, costs accrue for ever: −inf.
"""

import math
from dataclasses import replace

import numpy as np

from torchtd.errors import UsageError
from torchtd.exact import graph, iteration
from torchtd.exact.backups import MOST_SWEEPS, improve
from torchtd.exact.iteration import Solved
from torchtd.exact.linear import SMALL, Evaluator
from torchtd.exact.model import REST, Model, some
from torchtd.jit import compiled

TIE = 1e-13  # relative; actions this close to the best count as optimal
BALANCED = 1e-9  # relative; a loop that gains or loses less than this does neither
SAME_SCALE = 1e-3  # of the largest value; a lower one saves work, and costs digits
DEEP = 30  # steps; where values travel further than this, the order of the states matters


class NoValue(UsageError):
    """At γ = 1, a loop's rewards add up to no number."""

    value = math.nan


class Unbounded(NoValue):
    value = math.inf


def optimal_values(
    model: Model, gamma: float, nearby: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The optimal values [S] and actions [S] that achieve them, REST where none is better.

    `nearby` is the optimal actions at a similar γ, to start from.
    """
    states = np.arange(model.n_states)
    values, actions, rough = _solved(model, gamma, states, nearby)
    part, part_values = model, values
    # Iterative methods leave errors in proportion to the largest value. So the states with far
    # smaller values are solved again on their own, with the others' values held fixed.
    while rough and len(small := _far_below_largest(part_values)):
        part, states = part.restricted(small, gamma * part_values), states[small]
        if _satisfies_bellman(part, gamma, values[states], actions[states]):
            break
        former = actions.copy()
        part_values, actions[states], rough = _solved(part, gamma, states)
        values[states] = part_values
        if gamma == 1:  # a tie must not close an endless loop through the larger states
            actions = np.where(iteration.stuck(model.follow(actions)), former, actions)
    return values, actions


def _far_below_largest(values: np.ndarray) -> np.ndarray:
    sizes = np.abs(values)
    return np.flatnonzero(sizes < SAME_SCALE * sizes.max(where=sizes < np.inf, initial=0))


def _satisfies_bellman(model: Model, gamma: float, values: np.ndarray, actions: np.ndarray) -> bool:
    """Whether each state's Bellman error is small beside its own value, all [S]."""
    q = model.action_values(gamma, values)
    own = np.where(actions == REST, 0.0, q[np.arange(len(q)), actions])
    slack = TIE * np.abs(values)
    return bool((np.abs(own - values) <= slack).all() and (q <= (values + slack)[:, None]).all())


def _solved(
    model: Model, gamma: float, names: np.ndarray, nearby: np.ndarray | None = None
) -> Solved:
    """Solve `model` once, in order of distance if it is deep. Errors call state i `names[i]`."""
    if nearby is not None and gamma < 1:
        return iteration.policy_iteration(model, gamma, model.legal, nearby)
    distance = _distance_from_prizes(model)
    if distance is None:
        return _optimal(model, gamma, names, 0)
    order = graph.grouped(distance + 1, np.arange(model.n_states), distance.max() + 2)[1]
    values, actions = np.empty(model.n_states), np.empty_like(order)
    found = _optimal(model.renumbered(order), gamma, names[order], distance.max())
    values[order], actions[order], rough = found
    return Solved(values, actions, rough)


def tied_actions(
    model: Model, q: np.ndarray, values: np.ndarray, actions: np.ndarray
) -> np.ndarray:
    """The actions that are as good as the optimal `actions` [S], bool [S, A]."""
    finite = np.isfinite(values)
    sizes = np.where(finite, np.abs(values), 0.0)
    # Rounding is relative to the terms of a sum, which exceed the sum where they cancel.
    cancels = model.reward.min() < 0 < model.reward.max()
    size = np.abs(model.reward) + model.expect(sizes) if cancels else sizes[:, None]
    tied = q >= np.where(finite, values, np.nan)[:, None] - TIE * size
    tied[actions != REST, actions[actions != REST]] = True
    return tied & model.legal


def finishing_policy(
    model: Model, gamma: float, tied: np.ndarray, actions: np.ndarray
) -> np.ndarray:
    """Optimal `actions` [S], changed among the `tied` [S, A] so as to terminate where possible."""
    if np.count_nonzero(tied) <= np.count_nonzero(some(tied) & (actions != REST)):
        return actions  # there is no choice
    tied, direct = sure_ways(model, tied, model.actionless)
    if gamma == 1 and (tied & (model.reward >= 0) & ~model.exits).any():
        # With no discount a policy can dawdle at no cost, so take the ties that finish soonest.
        clock = replace(model, reward=np.full_like(model.reward, -1.0), legal=tied)
        direct = np.where(direct == REST, REST, optimal_values(clock, 1.0)[1])
    if gamma == 1:
        idle = _idle_pairs(model)
        actions = np.where((actions == REST) & some(idle), idle.argmax(1), actions)
    return np.where(direct == REST, actions, direct)


def _distance_from_prizes(model: Model) -> np.ndarray | None:
    """The steps [S] to a reward, or else to the best exit; None where none is far away."""
    if model.n_states <= SMALL:
        return None
    prizes, exits = model.legal & (model.reward > 0), model.exits
    if not prizes.any():
        prizes = exits & (model.reward == model.reward.max(where=exits, initial=-np.inf))
    # A search forward needs no table of arrivals, and most models end it early.
    ends = np.zeros(model.n_states, bool)
    ends[[0, model.n_states // 2, -1]] = True
    if not 0 < (sources := some(prizes)).mean() < 0.1 or model.steps_from(ends).max() < DEEP / 3:
        return None
    distance = model.steps_to(sources, model.legal)
    return distance if distance.max() > DEEP else None


def _optimal(model: Model, gamma: float, names: np.ndarray, depth: int) -> Solved:
    """With a `depth`, states are in order of distance. Errors call state i `names[i]`."""
    allowed, doomed = model.legal, np.zeros(model.n_states, bool)
    if gamma < 1:
        paid = model.reward if allowed.all() else np.where(allowed, model.reward, -np.inf)
        actions = np.where(model.actionless, REST, paid.argmax(1))
    else:
        resting = some(_idle_pairs(model)) | model.actionless
        allowed, actions = sure_ways(model, allowed, resting)
        doomed = ~resting & ~some(allowed)
        _refuse_gainful_loops(model, doomed, names)
    values, proved, lowest = None, False, min(0.0, model.reward.min())
    if depth:
        worst = lowest * min(1 / max(1 - gamma, 1e-9), 10 * depth)
        safe, values = actions.copy(), np.where(actions == REST, 0.0, worst)
        proved = iteration.spread(model, gamma, allowed, actions, values, depth)
        if gamma == 1 and not proved:
            if worst < 0:  # it may not have been low enough, and a rest is never taken up again
                actions[safe == REST] = REST
            actions = np.where(iteration.stuck(model.follow(actions)), safe, actions)
    elif gamma < 1 and len(model.chance) <= iteration.FEW_MOVES:
        values = np.full(model.n_states, lowest / (1 - gamma))
        proved = iteration.settles(model, gamma, actions, values)
    rough = depth > 0
    if values is None or not proved:
        values, actions, rough = iteration.policy_iteration(
            model, gamma, allowed, actions, values, depth > 0
        )
    return Solved(np.where(doomed, -np.inf, values), actions, rough)


def _endless(model: Model, allowed: np.ndarray) -> np.ndarray:
    """The `allowed` [S, A] pairs with which an episode can be kept going for ever."""
    return model.closed(allowed & (model.ending == 0), np.zeros(model.n_states, bool))


def _idle_pairs(model: Model) -> np.ndarray:
    return _endless(model, model.legal & (model.reward == 0))


def sure_ways(
    model: Model, allowed: np.ndarray, havens: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The `allowed` pairs after which termination or one of `havens` [S] can be made certain.

    Also a policy [S] that heads straight there, with REST in havens and where there is no way.
    """
    while True:
        allowed = model.closed(allowed, havens)
        exits = allowed & (model.ending > 0)
        steps = model.steps_to(havens | some(exits), allowed)
        cut_off = (steps < 0) & some(allowed)
        if not cut_off.any():
            break
        allowed[cut_off] = False
        allowed &= ~model.self_loops  # or each round of pruning would stop at the next of them
    actions = np.full(model.n_states, REST)
    model.across_states(_head_for_the_end, allowed, exits, np.where(havens, 0, steps + 1), actions)
    return allowed, np.where(havens, REST, actions)


@compiled
def _head_for_the_end(
    first: np.ndarray,
    successor: np.ndarray,
    chance: np.ndarray,
    allowed: np.ndarray,
    exits: np.ndarray,
    steps: np.ndarray,
    actions: np.ndarray,
    begin: int,
    end: int,
) -> None:
    """Of the actions that can lessen `steps` [S], take the one that leaves fewest on average."""
    for state in range(begin, end):
        fewest = np.inf
        for action in range(allowed.shape[1]):
            pair, mean, advances = state * allowed.shape[1] + action, 0.0, exits[state, action]
            for move in range(first[pair], first[pair + allowed[state, action]]):
                mean += chance[move] * steps[successor[move]]
                advances |= steps[successor[move]] < steps[state]
            if advances and mean < fewest:
                fewest, actions[state] = mean, action


def _refuse_gainful_loops(model: Model, doomed: np.ndarray, names: np.ndarray) -> None:
    """Raise if a loop gains reward, or if one that `doomed` [S] states can keep to breaks even.

    A player who may rest anywhere prefers to go on for ever only where that gains reward.
    """
    gainful = model.legal & (model.reward > 0) & ~model.exits
    if not gainful.any() or not ((endless := _endless(model, model.legal)) & gainful).any():
        return
    actions, values = np.full(model.n_states, REST), np.zeros(model.n_states)
    for turn in range(iteration.MOST_ROUNDS):
        sweeps = min(2**turn, MOST_SWEEPS)  # one is often enough to find a loop
        floor = iteration.noise(values)
        better, guess = improve(model, 1.0, endless, actions, values, BALANCED, floor, sweeps)
        if (better == actions).all():
            break
        actions, chain = better, model.follow(better)
        if (looping := iteration.stuck(chain)).any():
            raise Unbounded(
                f"At gamma=1 the value of state {names[looping].min()} is unbounded: from there a "
                "loop that never terminates gains reward for ever. Use a gamma below 1, or a "
                "horizon."
            )
        values = Evaluator(1.0)(chain, guess)
    else:
        raise iteration.unsettled(1.0)
    slack = BALANCED * (np.abs(model.reward) + values[:, None])
    even = model.reward + model.expect(values) >= values[:, None] - slack
    if (swinging := _endless(model, endless & even & doomed[:, None]).any(1)).any():
        raise NoValue(
            f"At gamma=1 the value of state {names[swinging].min()} is undefined: from there a "
            "loop never terminates, and its gains and losses cancel. Use a gamma below 1."
        )
