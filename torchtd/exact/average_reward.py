"""The highest reward per step from each state, and a policy that earns it, in any finite model.

Every policy comes to stay in an *end component*: a set of states that it need never leave, and
within which it can go from any state to any other. So there are two questions: the best gain in
each maximal end component, and which component to head for (de Alfaro, 1997). Termination counts as
staying for ever with no reward.
"""

import contextlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchtd.errors import UsageError
from torchtd.exact import graph, iteration
from torchtd.exact.backups import improve
from torchtd.exact.long_run import SAME_GAIN, LongRun, endless_total
from torchtd.exact.model import REST, Model, some
from torchtd.exact.optimal import BALANCED, TIE, NoValue, optimal_values, sure_ways, tied_actions

FIRST_GUESS_GAMMA = 0.999  # only where the search starts; nearer 1 it takes longer to find


class GainOptimum(NamedTuple):
    gain: np.ndarray  # [S]
    actions: np.ndarray  # [S]; REST in a state with no legal action


def optimal_gains(model: Model) -> GainOptimum:
    """Each state's optimal gain, and one policy that earns them all."""
    component, inside = _end_components(model)
    if not (inside & (model.reward > 0)).any():
        stopping = sure_ways(model, model.legal, model.actionless)[1]
        if ((stopping != REST) | model.actionless).all():  # no loop pays, and none is forced
            return GainOptimum(np.zeros(model.n_states), stopping)
    staying, bias = _best_inside(replace(model, legal=inside), component)
    if (inside == model.legal).all():
        return staying
    # Where the highest gain of all can be reached for sure, the graph alone shows the way.
    highest = staying.gain.max(where=some(inside), initial=0.0 if model.exits.any() else -np.inf)
    top = some(inside) & (staying.gain >= highest - SAME_GAIN * abs(highest))
    toward_top = sure_ways(model, model.legal & (model.ending == 0), top)[1]
    sure = top | (toward_top != REST)
    undecided = replace(model, legal=model.legal & ~sure[:, None])
    worth = np.where(sure, highest, np.where(some(inside), staying.gain, np.nan))
    gain, leaving = _best_destinations(undecided, component, inside, worth)
    actions = np.where(sure, toward_top, leaving)
    settled = some(inside) & (actions == REST)
    best = GainOptimum(gain, np.where(settled, staying.actions, actions))
    return GainOptimum(gain, _with_best_transients(model, best, settled, bias))


def total_rewards(model: Model, best: GainOptimum) -> tuple[np.ndarray, np.ndarray]:
    """The optimal values [S] and actions [S] at γ = 1. Only a gain of 0 leaves a finite total."""
    values, actions = endless_total(best.gain), best.actions.copy()
    even = model.closed(model.legal & (best.gain == 0)[:, None], model.actionless)
    with contextlib.suppress(NoValue):
        totals, own = optimal_values(replace(model, legal=even), 1.0)
        finite = np.isfinite(totals) & (some(even) | model.actionless)
        values[finite], actions[finite] = totals[finite], own[finite]
    return values, actions


def _end_components(model: Model) -> tuple[np.ndarray, np.ndarray]:
    """Each state's maximal end component [S], and the pairs that stay in theirs, bool [S, A].

    A state with no such pair is alone in its component.
    """
    endless, no_havens = model.legal & (model.ending == 0), np.zeros(model.n_states, bool)
    # Self-loops join no states. With them set aside, one pruning does the work of many rounds.
    inside = endless & ~model.self_loops
    while True:
        inside = model.closed(inside, no_havens)
        links = model.under(inside)
        component = graph.strong_components(links.first, links.moves[1])
        if not (leaving := inside & model.crossing(component)).any():
            return component, inside | model.self_loops
        inside &= ~leaving


def _best_inside(model: Model, component: np.ndarray) -> tuple[GainOptimum, np.ndarray]:
    """The optimum and its bias [S], in a model whose actions all stay in their end component.

    This is policy iteration for communicating models (Haviv and Puterman, 1991). Whenever a policy
    has several recurrent classes in one component, all its states are sent to the best of them.
    """
    actions = optimal_values(model, FIRST_GUESS_GAMMA)[1]
    gain = bias = np.full(model.n_states, -np.inf)
    for _ in range(iteration.MOST_ROUNDS):
        own = LongRun(model.follow(actions))
        worse = own.gain < _largest_in(component, own.gain - SAME_GAIN * own.size)
        if worse.any():
            actions = np.where(worse, sure_ways(model, model.legal, ~worse)[1], actions)
            own = LongRun(model.follow(actions))
        gained = own.gain > gain + SAME_GAIN * own.size
        if not (gained | (own.bias > bias + SAME_GAIN * (np.abs(own.bias) + own.size))).any():
            break  # only rounding made the last change look better
        # At one gain the bias is never lowered, so that tied classes cannot take turns for ever.
        gain, bias = own.gain, np.where(gained, own.bias, np.maximum(own.bias, bias))
        centred = replace(model, reward=model.reward - gain[:, None])
        better = improve(centred, 1.0, model.legal, actions, bias, iteration.ROUNDING)[0]
        if (better == actions).all():
            break
        actions = better
    else:
        raise iteration.unsettled(1.0)
    return GainOptimum(_largest_in(component, own.gain), actions), own.bias


def _largest_in(component: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """For each state, the largest of `numbers` [S] in its component."""
    largest = np.full(len(numbers), -np.inf)
    np.maximum.at(largest, component, numbers)
    return largest[component]


def _best_destinations(
    model: Model, component: np.ndarray, inside: np.ndarray, worth: np.ndarray
) -> GainOptimum:
    """The optimal gains, given the `worth` [S] of staying in each component, NaN where none can.

    The actions leave a component, or are REST in one that is best kept to. They maximise the total
    reward in a model where staying pays its worth once. There each component is entered at one
    state, the root of a binary tree that leads to all its others. So it acts as a single state
    with all their actions, and no policy can go on for ever.
    """
    n, n_actions = model.legal.shape
    to_child, stay = n_actions, n_actions + 2  # the added actions: two children, and staying
    first, members = graph.grouped(component, np.arange(n), n)
    root, place = members[first[component]], np.argsort(members) - first[component]
    children = np.flatnonzero(place)
    parents = members[first[component[children]] + (place[children] - 1) // 2]
    child_of = np.zeros((n, 2), int)
    child_of[parents, (place[children] - 1) % 2] = children

    # A try that falls back into its own component can be repeated, so only its exits count.
    state, action = np.divmod(model.pair.astype(np.int64), n_actions)
    exits = model.legal[state, action] & (root[state] != root[model.successor])
    pair = np.append(
        state[exits] * (stay + 1) + action[exits],
        parents * (stay + 1) + to_child + (place[children] - 1) % 2,
    )
    successor = np.append(root[model.successor[exits]], children).astype(np.int32)
    chance = np.append(model.chance[exits], np.ones(len(children)))
    reward, ending = np.zeros((2, n, stay + 1))
    reward[:, stay], ending[:, stay] = np.nan_to_num(worth), ~np.isnan(worth)
    ending[:, :n_actions] = model.ending * model.legal
    total = ending + np.bincount(pair, chance, ending.size).reshape(ending.shape)
    order = np.argsort(pair, kind="stable")
    merged = Model(
        graph.offsets(np.bincount(pair, minlength=ending.size)),
        successor[order],
        (chance / total.ravel()[pair])[order],
        reward,
        ending / np.where(total > 0, total, 1),
        total > 0,
    )
    gain, chosen = _patient_optimum(merged)

    door = root.copy()  # the state from which each component is left, or in which it is kept
    while len(descending := np.flatnonzero(np.isin(chosen[door], (to_child, to_child + 1)))):
        door[descending] = child_of[door[descending], chosen[door[descending]] - to_child]
    at_door = door == np.arange(n)
    leaving = np.where(at_door, chosen, sure_ways(model, inside, at_door)[1])
    return GainOptimum(gain[root], np.where(chosen[door] == stay, REST, leaving))


def _patient_optimum(model: Model) -> tuple[np.ndarray, np.ndarray]:
    """The best total rewards [S] and actions [S], in a model that is sure to terminate.

    A try that succeeds once in 10²⁰ looks like a tie, but pays in full if it is always repeated.
    So the slowest way through the ties is valued too, and kept where it is better.
    """
    values, actions = optimal_values(model, 1.0)
    while True:
        tied = tied_actions(model, model.action_values(1.0, values), values, actions)
        clock = replace(model, reward=np.ones_like(model.reward), legal=tied)
        slowest = optimal_values(clock, 1.0)[1]
        totals = optimal_values(model.follow(slowest), 1.0)[0]
        if not (better := totals > values + BALANCED * np.abs(values)).any():
            return values, actions
        switched = np.where(better, slowest, actions)
        values, actions, _ = iteration.policy_iteration(model, 1.0, model.legal, switched)


def _with_best_transients(
    model: Model, best: GainOptimum, settled: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """Actions [S] with the same gains, that earn most on the way to the `settled` [S] states."""
    passing, gain = np.flatnonzero(~settled & (best.actions != REST)), best.gain[:, None]
    if not len(passing):
        return best.actions
    keeping = model.legal & (model.expect(best.gain) >= gain - TIE * np.abs(gain))
    keeping[passing, best.actions[passing]] = True
    on_the_way = replace(model, reward=model.reward - gain, legal=keeping).restricted(passing, bias)
    with contextlib.suppress(UsageError):  # a way may take too long for float64 to add up
        actions = best.actions.copy()
        actions[passing] = optimal_values(on_the_way, 1.0)[1]
        own = LongRun(model.follow(actions))
        # An action that loses gain only very rarely passes for one that keeps it.
        if (actions[passing] != REST).all() and (own.gain >= best.gain - BALANCED * own.size).all():
            return actions
    return best.actions
