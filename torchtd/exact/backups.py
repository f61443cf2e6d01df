"""Bellman backups that choose better actions: in place along an order, or all at once."""

from functools import partial

import numpy as np

from torchtd.exact.chunks import interruptibly
from torchtd.exact.model import REST, Model
from torchtd.jit import compiled

ROUNDING_OF_BOUNDS = 2e-15  # relative
MOST_SWEEPS = 30  # up and back, between two evaluations


def sweep(
    model: Model,
    gamma: float,
    allowed: np.ndarray,
    actions: np.ndarray,
    values: np.ndarray,
    states: range,
    steady: float = 0.0,
) -> int:
    """Back up `states` in turn, changing `actions` and `values` [S] in place.

    Returns how many came before the first whose value moved by more than `steady` of itself.
    """
    given = *model.moves, model.reward, allowed, gamma, 0.0, 0.0, steady, actions, values
    return _sweep(*given, states.start, 1, len(states))[1]


def improve(
    model: Model,
    gamma: float,
    allowed: np.ndarray,
    actions: np.ndarray,
    values: np.ndarray,
    margin: float,
    floor: float = 0.0,
    most_sweeps: int = MOST_SWEEPS,
) -> tuple[np.ndarray, np.ndarray]:
    """Better actions [S] and values [S], given `values` that `actions` achieve or beat.

    An action must be better by `margin` times the size of its value plus `floor`. Sweeps go on
    while they change actions: a single one would pass good news on by a single step.
    """
    actions, values = actions.copy(), values.copy()
    given = *model.moves, model.reward, allowed, gamma, margin, floor, 0.0, actions, values
    cost = 2 * most_sweeps * len(model.chance)
    interruptibly(partial(_sweep_to_and_fro, given, len(values), most_sweeps), cost)
    return actions, values


def hold(
    model: Model, gamma: float, actions: np.ndarray, values: np.ndarray, states: range, times: int
) -> None:
    """Sweep up `states` several times under the given actions, which is much cheaper."""
    _hold(*model.moves, model.reward, gamma, actions, values, states.start, states.stop, times)


class Improver:
    """Backs up all states at once, on threads, and skips the actions that cannot have caught up.

    Since a pair was last backed up, its value has risen by no more than any state's has.
    """

    def __init__(self, model: Model, gamma: float, allowed: np.ndarray) -> None:
        self.model, self.gamma, self.ends = model, gamma, bool(model.ending.any())
        self.bounds = np.where(allowed, model.reward, -np.inf)  # less `risen`
        # Each state's highest bound but for one action's, and that action.
        self.rivals = np.full(model.n_states, np.inf), np.full(model.n_states, REST)
        self.values, self.risen, self.most_risen = np.zeros(model.n_states), 0.0, 0.0

    def __call__(
        self, actions: np.ndarray, chain: Model, values: np.ndarray, margin: float, floor: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions [S] that beat those of `chain` as in `improve`, and their values [S]."""
        rise = (values - self.values).max()
        self.risen += self.gamma * (max(rise, 0.0) if self.ends else rise)
        self.values, better = values, actions.copy()
        backed_up = (chain.reward + self.gamma * chain.expect(values)).ravel()
        # The bounds are rounded in proportion to `risen`, which may dwarf a state's own value.
        self.most_risen = max(self.most_risen, abs(self.risen))
        slack = ROUNDING_OF_BOUNDS * self.most_risen
        rule = self.gamma, margin, floor, self.risen, slack
        tables = self.model.reward, self.bounds, *self.rivals, values, better, backed_up
        self.model.across_states(_improve, *rule, *tables)
        return better, backed_up


@partial(compiled, inline="always")
def _future(
    first: np.ndarray, successor: np.ndarray, chance: np.ndarray, pair: int, values: np.ndarray
) -> float:
    total = 0.0
    for move in range(first[np.uint64(pair)], first[np.uint64(pair + 1)]):
        total += chance[move] * values[successor[move]]
    return total


@partial(compiled, inline="always")
def _worth_changing(best: float, held: float, paid: float, margin: float, floor: float) -> bool:
    return best > held + margin * (abs(paid) + abs(best - paid) + floor)


@compiled
def _sweep(
    first: np.ndarray,
    successor: np.ndarray,
    chance: np.ndarray,
    reward: np.ndarray,
    allowed: np.ndarray,
    gamma: float,
    margin: float,
    floor: float,
    steady: float,
    actions: np.ndarray,
    values: np.ndarray,
    begin: int,
    step: int,
    count: int,
) -> tuple[int, int]:
    n_actions, changes, settled = reward.shape[1], 0, 0
    for turn in range(count):
        state = np.uint64(begin + step * turn)
        held, best, choice = 0.0, -np.inf, REST
        for action in range(n_actions):
            if allowed[state, action]:
                future = _future(first, successor, chance, int(state) * n_actions + action, values)
                q = reward[state, action] + gamma * future
                held = q if action == actions[state] else held
                best, choice = (q, action) if q > best else (best, choice)
        if best > held and _worth_changing(best, held, reward[state, choice], margin, floor):
            actions[state], held, changes = choice, best, changes + 1
        settled += (settled == turn) & (abs(held - values[state]) <= steady * abs(held))
        values[state] = held
    return changes, settled


@compiled
def _sweep_to_and_fro(given: tuple, n: int, most_sweeps: int) -> None:
    for _ in range(most_sweeps):
        changes = 0
        for begin, step in ((0, 1), (n - 1, -1)):
            changes += _sweep(*given, np.int64(begin), np.int64(step), n)[0]
        if not changes:
            break


@compiled
def _hold(
    first: np.ndarray,
    successor: np.ndarray,
    chance: np.ndarray,
    reward: np.ndarray,
    gamma: float,
    actions: np.ndarray,
    values: np.ndarray,
    begin: int,
    end: int,
    times: int,
) -> None:
    paid = reward.ravel()
    for _ in range(times):
        for state in range(np.uint64(begin), np.uint64(end)):
            if actions[state] != REST:
                pair = np.int64(state) * reward.shape[1] + actions[state]
                future = _future(first, successor, chance, pair, values)
                values[state] = paid[np.uint64(pair)] + gamma * future


@compiled
def _improve(
    first: np.ndarray,
    successor: np.ndarray,
    chance: np.ndarray,
    gamma: float,
    margin: float,
    floor: float,
    risen: float,
    slack: float,
    reward: np.ndarray,
    bounds: np.ndarray,
    rival: np.ndarray,
    favourite: np.ndarray,
    values: np.ndarray,
    actions: np.ndarray,
    backed_up: np.ndarray,
    begin: int,
    end: int,
) -> None:
    n_actions = reward.shape[1]
    for state in range(begin, end):
        held, bar = backed_up[state], backed_up[state] - risen - slack
        if rival[state] <= bar and favourite[state] == actions[state]:
            continue
        best, choice = held, actions[state]
        for action in range(n_actions):
            if action == actions[state]:
                bounds[state, action] = held - risen
            elif bounds[state, action] > bar:
                future = _future(first, successor, chance, state * n_actions + action, values)
                q = reward[state, action] + gamma * future
                bounds[state, action] = q - risen
                best, choice = (q, action) if q > best else (best, choice)
        if best > held and _worth_changing(best, held, reward[state, choice], margin, floor):
            actions[state], backed_up[state] = choice, best
        highest = -np.inf
        for action in range(n_actions):
            highest = max(highest, -np.inf if action == actions[state] else bounds[state, action])
        rival[state], favourite[state] = highest, actions[state]
