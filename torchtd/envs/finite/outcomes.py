"""The outcomes of every state and action in compressed rows, read from users' arrays and tables."""

from collections.abc import Mapping
from numbers import Real
from operator import index
from typing import Any, NamedTuple

import numpy as np

from torchtd.checks import MOST, to_numpy, whole
from torchtd.errors import UsageError

# Wide enough for probabilities that were computed in float32.
TOLERANCE = 1e-5


class Outcomes(NamedTuple):
    """Pair `state * n_actions + action` owns outcomes `first[pair]` up to `first[pair + 1]`."""

    n_states: int
    n_actions: int
    first: np.ndarray  # int64 [S * A + 1]
    probability: np.ndarray  # float64 [O]
    next_state: np.ndarray  # int32 [O]
    reward: np.ndarray  # float64 [O]
    terminated: np.ndarray  # bool [O]
    reward_std: np.ndarray | None  # float64 [O]


def numbers(values: Any, name: str) -> np.ndarray:
    """A list, array or tensor as a numeric array."""
    try:
        array = to_numpy(values)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{name} must hold numbers only, not {array.dtype}.")
    return array


def from_flat(
    state: Any,
    action: Any,
    probability: Any,
    next_state: Any,
    reward: Any,
    terminated: Any,
    reward_std: Any = None,
    n_states: int | None = None,
    n_actions: int | None = None,
) -> Outcomes:
    """Check and group arrays [O] of outcomes. A single number stands for all of them.

    An action that can pay -inf is illegal, and its probabilities are not read.
    """
    columns = {
        "state": state,
        "action": action,
        "probability": probability,
        "next_state": next_state,
        "reward": reward,
        "terminated": terminated,
        "reward_std": 0.0 if reward_std is None else reward_std,
    }
    columns = {name: numbers(values, name) for name, values in columns.items()}
    shapes = {name: values.shape for name, values in columns.items() if values.ndim}
    if len(set(shapes.values())) > 1 or not all(values.size for values in columns.values()):
        raise UsageError(f"Give one or more outcomes, in arrays of one shape; got {shapes}.")
    state, action, probability, next_state, reward, terminated, std = (
        values.reshape(-1) for values in np.broadcast_arrays(*columns.values())
    )

    def require(good: np.ndarray, name: str, values: np.ndarray, rule: str) -> None:
        if not good.all():
            i = np.argmin(good)
            raise UsageError(
                f"State {state[i]}, action {action[i]}: {name} is {values[i]}, but must be {rule}."
            )

    indices = {"the state": state, "the action": action, "a next state": next_state}
    for name, values in indices.items():
        integral = np.isfinite(values) & (values == np.trunc(values))
        require(integral & (values >= 0), name, values, "a whole number, 0 or more")
    if n_states is None:
        n_states = int(max(state.max(), next_state.max())) + 1
    if n_actions is None:
        n_actions = int(action.max()) + 1
    n_states, n_actions = whole("n_states", n_states, 1, 2**63), whole("n_actions", n_actions, 1)
    if n_states * n_actions > MOST:
        raise UsageError(
            f"{n_states:,} states × {n_actions:,} actions is over the limit of {MOST:,} "
            "pairs. Number states and actions from 0, without gaps."
        )
    for (name, values), size in zip(indices.items(), (n_states, n_actions, n_states), strict=True):
        require(values < size, name, values, f"below {size}")
    pair = state.astype(np.int32, copy=False) * n_actions + action.astype(np.int32, copy=False)
    infeasible = (reward == -np.inf) & (probability != 0)
    if infeasible.any():
        infeasible = np.isin(pair, pair[infeasible])
        probability = np.where(infeasible, 0, probability)
    if infeasible.all():
        raise UsageError("Every action pays -inf, which makes it illegal. Allow at least one.")
    possible = (probability >= 0) & (probability <= 1 + TOLERANCE)
    require(possible, "a probability", probability, "between 0 and 1")
    happens = probability > 0
    require(np.isfinite(reward) | ~happens, "a reward", reward, "finite")
    require((terminated == 0) | (terminated == 1), "terminated", terminated, "true or false")
    require(np.isfinite(std) & (std >= 0), "reward_std", std, "finite, and 0 or more")

    total = np.bincount(pair, probability)
    total[pair[infeasible]] = 1
    # Sums that are right to rounding stay as given, so that draws match the source env's.
    if (inexact := (abs(total - 1) > 1e-12)[pair]).any():
        total = total[pair]
        require(abs(total - 1) <= TOLERANCE, "the sum of the probabilities", total, "1")
        probability = np.where(inexact, probability / total, probability)

    first = np.zeros(n_states * n_actions + 1, np.int64)
    np.cumsum(np.bincount(pair[happens], minlength=n_states * n_actions), out=first[1:])
    kept = happens
    if (pair[1:] < pair[:-1]).any():
        kept = np.argsort(pair, kind="stable")
        kept = kept[happens[kept]]
    return Outcomes(
        n_states,
        n_actions,
        first,
        probability[kept].astype(np.float64, copy=False),
        next_state[kept].astype(np.int32, copy=False),
        reward[kept].astype(np.float64, copy=False),
        terminated[kept].astype(bool, copy=False),
        std[kept].astype(np.float64) if std.any() else None,
    )


def from_table(table: Any, states: range | None = None, actions: range | None = None) -> Outcomes:
    """Read `table[state][action] = [(probability, next_state, reward, terminated), ...]`.

    `states` and `actions` are the table's own numbers, where an env's spaces say what they are.
    """

    def items(level: Any) -> Any:
        return level.items() if isinstance(level, Mapping) else enumerate(level)

    pairs, rows, where = [], [], "The table"
    try:
        for state, choices in items(table):
            where = f"State {state!r}"
            for action, listed in items(choices):
                where = f"State {state!r}, action {action!r}"
                for probability, successor, reward, terminated in listed:
                    pairs.append((index(state), index(action), index(successor)))
                    rows.append((float(probability), float(reward), float(terminated)))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{where}: P[state][action] must be a list of (probability, next_state, reward, "
            f"terminated), with integers for states and actions ({error})."
        ) from error
    state, action, next_state = np.array(pairs).reshape(-1, 3).T
    probability, reward, terminated = np.array(rows).reshape(-1, 3).T
    sizes = (None, None) if states is None or actions is None else (len(states), len(actions))
    if states and actions:
        state, next_state = state - states.start, next_state - states.start
        action = action - actions.start
    return from_flat(state, action, probability, next_state, reward, terminated, None, *sizes)


def from_matrices(transitions: Any, rewards: Any, terminal: Any) -> Outcomes:
    """Read `transitions` [S, A, S] or [S * A, S], and `rewards` [S, A] or shaped alike."""
    transitions, rewards = _matrix(transitions, "transitions"), _matrix(rewards, "rewards")
    shape = transitions.shape
    if not (
        all(shape)
        and (
            (len(shape) == 3 and shape[0] == shape[2])
            or (len(shape) == 2 and shape[0] % shape[1] == 0)
        )
    ):
        raise UsageError(
            f"transitions has shape {shape}, but must be [state, action, next_state], or "
            "[state * n_actions + action, next_state]. If actions come first, use "
            "MDP.from_action_matrices."
        )
    n_states = shape[-1]
    n_actions = shape[1] if len(shape) == 3 else shape[0] // n_states
    transitions = transitions.reshape(n_states * n_actions, n_states)
    if hasattr(transitions, "tocsr"):
        transitions = transitions.tocsr(copy=True)
        transitions.sum_duplicates()
    pair, next_state = (axis.astype(np.int64) for axis in transitions.nonzero())
    if not len(pair):
        raise UsageError("transitions holds only zeros; give each legal action its probabilities.")
    probability = _entries(transitions, pair, next_state)
    if rewards.shape == (n_states, n_actions):
        reward = _entries(rewards, *np.divmod(pair, n_actions))
    elif rewards.shape in (transitions.shape, (n_states, n_actions, n_states)):
        reward = _entries(rewards.reshape(transitions.shape), pair, next_state)
    else:
        raise UsageError(
            f"rewards has shape {rewards.shape}, but must be {(n_states, n_actions)} for "
            f"[state, action], or {shape} like transitions."
        )

    ends = _terminal_mask(terminal, n_states)
    live = ~ends[pair // n_actions]
    # Every action of a terminal state stays there, so that it needs no mask.
    idle = np.flatnonzero(np.repeat(ends, n_actions))
    pair = np.concatenate([pair[live], idle])
    next_state = np.concatenate([next_state[live], idle // n_actions])
    return from_flat(
        pair // n_actions,
        pair % n_actions,
        np.concatenate([probability[live], np.ones(len(idle))]),
        next_state,
        np.concatenate([reward[live], np.zeros(len(idle))]),
        ends[next_state],
        n_states=n_states,
        n_actions=n_actions,
    )


def by_state(matrices: Any, name: str) -> Any:
    """Sparse [S * A, S], from a dense or sparse matrix [S, S] for each action."""
    import scipy.sparse

    given = [_matrix(each, name) for each in matrices] if np.iterable(matrices) else []
    shapes = sorted({each.shape for each in given})
    if len(shapes) != 1 or len(shapes[0]) != 2 or shapes[0][0] != shapes[0][1]:
        raise UsageError(
            f"{name} must be one square matrix for each action, all of a size; got {shapes}."
        )
    stacked = scipy.sparse.vstack([scipy.sparse.csr_array(each) for each in given], "csr")
    return stacked[np.arange(stacked.shape[0]).reshape(len(given), -1).T.ravel()]


def at_random(
    n_states: int, n_actions: int, branching: int, termination: float, seed: int
) -> Outcomes:
    """Each action has `branching` distinct successors, and one reward from N(0, 1)."""
    n_states, n_actions = whole("n_states", n_states, 1), whole("n_actions", n_actions, 1)
    n_pairs, branching = n_states * n_actions, whole("branching", branching, 1, n_states)
    whole("The number of outcomes", n_pairs * branching, 1)
    if not (isinstance(termination, Real) and 0 <= termination <= 1):
        raise UsageError(f"termination is a probability, from 0 to 1; got {termination!r}.")
    generator = np.random.default_rng(whole("seed", seed, 0, 2**64 - 1))
    successors = np.empty((n_pairs, branching), int)
    for taken, most in enumerate(range(n_states - branching, n_states)):  # Floyd's sampling
        drawn = generator.integers(most + 1, size=n_pairs)
        successors[:, taken] = np.where(
            (successors[:, :taken] == drawn[:, None]).any(1), most, drawn
        )
    chances = generator.dirichlet(np.ones(branching), n_pairs)
    pair, branch, ends = np.indices((n_pairs, branching, 1 + (termination > 0)))
    return from_flat(
        *np.divmod(pair, n_actions),
        chances[pair, branch] * np.where(ends, termination, 1 - termination),
        successors[pair, branch],
        generator.normal(size=n_pairs)[pair],
        ends,
    )


def into_traps(table: Outcomes) -> np.ndarray | None:
    """The outcomes, bool [O], that enter a trap without terminating; None if there are none.

    A trap is a state that can only stay where it is, for no reward.
    """
    bounds = table.first[:: table.n_actions]
    # Few states' first outcome stays for nothing, and only those are looked at further.
    firsts = bounds[:-1].clip(max=len(table.reward) - 1)
    idle = (table.next_state[firsts] == np.arange(table.n_states)) & (table.reward[firsts] == 0)
    own = np.flatnonzero(idle.repeat(np.diff(bounds)))
    state = bounds.searchsorted(own, "right") - 1
    eventful = (table.next_state[own] != state) | (table.reward[own] != 0)
    if table.reward_std is not None:
        eventful |= table.reward_std[own] != 0
    absorbing = np.setdiff1d(state[~table.terminated[own]], state[eventful])
    return np.isin(table.next_state, absorbing) & ~table.terminated if len(absorbing) else None


def _matrix(values: Any, name: str) -> Any:
    if isinstance(values, list | tuple) and any(hasattr(each, "tocsr") for each in values):
        raise UsageError(f"{name} is a list of sparse matrices. Use MDP.from_action_matrices.")
    return values if hasattr(values, "tocsr") else numbers(values, name)


def _entries(matrix: Any, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`matrix[rows, columns]` of a dense or sparse matrix, as float64 [O]."""
    indexable = matrix.tocsr() if hasattr(matrix, "tocsr") else matrix
    return np.asarray(indexable[rows, columns], np.float64).reshape(-1)


def _terminal_mask(terminal: Any, n_states: int) -> np.ndarray:
    """bool [S], from such a mask or from the terminal states' numbers."""
    given = numbers(sorted(terminal) if isinstance(terminal, set) else terminal, "terminal")
    if given.dtype == bool and given.shape == (n_states,):
        return given
    mask = np.isin(np.arange(n_states), given)
    # A repeated state is most likely a mask of zeros and ones, which must not be read as states.
    if given.dtype == bool or mask.sum() != given.size or (mask.all() and n_states == 2):
        raise UsageError(
            f"terminal must list distinct states from 0 to {n_states - 1}, or be {n_states} "
            f"booleans; got {given}."
        )
    return mask
