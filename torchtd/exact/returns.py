"""What each of a batch of policies earns from the start, exactly."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchtd.checks import to_numpy
from torchtd.envs.policies import normalised
from torchtd.errors import UsageError
from torchtd.exact.chains import Chains, Union
from torchtd.exact.chunks import in_chunks
from torchtd.exact.elimination import GAIN, GAIN_SIZE, TRAPPED, VALUE, eliminate
from torchtd.exact.iteration import stuck
from torchtd.exact.lanes import LANES
from torchtd.exact.long_run import LongRun, endless_total, without_rounding
from torchtd.exact.model import Model
from torchtd.exact.optimal import optimal_values
from torchtd.exact.ordering import Pattern, pattern_of
from torchtd.exact.paths import score_paths
from torchtd.exact.stepping import stepped_sums, sums_within
from torchtd.exact.task import Task, remembered, task_of

if TYPE_CHECKING:
    from torchtd.envs.finite.mdp import MDP

MIXING_STEPS = 500  # a chain that has not settled by then is solved instead
LONG_RUN = 2.0**60  # steps
RARE = 1e-9  # stepping could overlook a move with a smaller chance, which may decide the gain
WORTH_SHARING = 30  # nanoseconds a row; above this it pays to look for identical policies
MOST_SHARED_STATES = 150_000  # beyond this, a bundle of chains takes too much memory


class PolicyScores(NamedTuple):
    """[n] each, and all from the start."""

    returns: np.ndarray  # undiscounted, in the time limit; NaN with none, unless it finishes
    finishes: np.ndarray  # bool: it is sure to terminate, given unlimited time
    start_value: np.ndarray  # discounted, with no time limit; ±inf or NaN if it has no total
    reward_per_step: np.ndarray  # in the long run; NaN unless the task never ends


class _Method(NamedTuple):
    score: Callable[..., np.ndarray]  # (task, actions [n, S], γ [n]) → PolicyScores as [4, n]
    cost: float  # nanoseconds for a policy
    size: int  # numbers held for a policy
    together: int = 1  # policies that cost no more than one


def score_policies(
    mdp: "MDP", policies: Any, gamma: Any, progress: Callable[[int], Any] | None = None
) -> PolicyScores:
    """Score policies. A policy's figures do not depend on the rest of the batch.

    Args:
        mdp: The model to score them in.
        policies: The action in each row, int [n, rows], or numbers in proportion to each legal
            action's chance, [n, rows, A].
        gamma: The discount of `start_value`, one number or [n].
        progress: Called with how many more policies are done.

    Returns:
        `returns`, `finishes`, `start_value` and `reward_per_step`, [n] each.
    """
    task, policies = task_of(mdp), _checked(mdp, policies)
    n, drawn = len(policies), policies.ndim == 3
    method = _method_for(task, drawn)
    gamma = np.broadcast_to(to_numpy(gamma).astype(float), n)
    worth_sharing = not drawn and method.cost > WORTH_SHARING * (100 + mdp.n_rows)
    alike = _first_alike(policies, gamma) if worth_sharing else None
    distinct = np.arange(n) if alike is None else np.flatnonzero(alike == np.arange(n))
    scores, reported = np.empty((4, n)), 0

    def work(begin: int, end: int) -> None:
        part = distinct[begin * method.together : end * method.together]
        actions = policies[part].take(task.rows, 1) if task.hidden else policies[part]
        if drawn:
            actions = normalised(actions, task.legal)
        elif mdp.restricted:
            _refuse_illegal(task, actions, part)
        scores[:, part] = method.score(task, actions, gamma[part])

    def report(share: float) -> None:
        nonlocal reported
        if progress:
            progress(round(share * n) - reported)
        reported = round(share * n)

    groups = -(-len(distinct) // method.together)
    in_chunks(work, groups, method.cost * method.together, method.size * method.together, report)
    returns, finishes, start_value, gain = scores if alike is None else scores[:, alike]
    return PolicyScores(
        returns if task.limit else np.where(finishes, returns, math.nan),
        finishes > 0,
        start_value,
        gain if task.never_ends else np.full(n, math.nan),
    )


def greedy_returns(mdp: "MDP", policies: Any) -> tuple[np.ndarray, np.ndarray]:
    """The `returns` and `finishes` of `score_policies`, which need no discount."""
    return score_policies(mdp, policies, 0.0)[:2]


def scoring_cost(mdp: "MDP") -> float:
    """Roughly the nanoseconds that one core takes to score a table and its greedy policy."""
    return _method_for(task_of(mdp), False).cost + mdp.n_rows * mdp.n_actions


def score_chain(task: Task, chain: Model, gamma: float) -> tuple[float, bool, float, float]:
    """One policy's `PolicyScores`, from its chain."""
    distance = chain.steps_from(task.start > 0)
    if not (reached := distance >= 0).all():
        chain = chain.renumbered(np.flatnonzero(reached))
    start, finishes = task.start[reached], task.can_stop and not stuck(chain).any()
    asked = {
        "return": (1.0, task.limit or (math.inf if finishes else 0)),
        "value": (gamma, math.inf if finishes or gamma < 1 else 0),
        "gain": (1.0, LONG_RUN if task.never_ends else 0),
    }
    patience = MIXING_STEPS if distance.max() < MIXING_STEPS / 8 else 0
    sums = stepped_sums(Chains.of(chain), start, list(asked.values()), patience)
    total, value, gain = sums.ravel() / [1, 1, LONG_RUN]
    if math.isnan(total) and task.limit:
        total = sums_within(Chains.of(chain), start, task.limit).item()
    elif not task.limit and (math.isnan(total) or not finishes):
        # Episodes too long for float64 to add up are as good as endless.
        total = _start_value(chain, start, 1.0) if finishes else math.nan
        finishes = math.isfinite(total)
    endless = gamma == 1 and not finishes
    # Stepping's gain is in doubt if it is near 0, where its sign decides the total.
    sure = chain.chance.min(initial=1) > RARE and abs(gain) > RARE * np.abs(chain.reward).max()
    pays_for_ever = sure
    if (task.never_ends or endless) and not sure:
        gain, pays_for_ever = _start_gain(chain, start)
    if endless and pays_for_ever:
        value = endless_total(gain)
    elif endless or math.isnan(value):
        value = _start_value(chain, start, gamma)
    return float(total), finishes, float(value), float(gain) if task.never_ends else math.nan


def _start_value(chain: Model, start: np.ndarray, gamma: float) -> float:
    """NaN if float64 cannot find it."""
    try:  # with one action, the best policy is the only one
        return start[start > 0] @ optimal_values(chain, gamma)[0][start > 0]
    except UsageError:
        return math.nan


def _start_gain(chain: Model, start: np.ndarray) -> tuple[Any, bool]:
    """The gain, or NaN if float64 cannot find it, and whether rewards go on for ever."""
    try:
        own = LongRun(chain)
    except UsageError:
        return math.nan, True
    return without_rounding(start @ own.gain, size := start @ own.size), size > 0


@remembered
def _method_for(task: Task, drawn: bool) -> _Method:
    """The quickest way to score policies: those with one action in each row, or `drawn` ones."""
    model, n = task.model, task.model.n_states
    if model.deterministic and not drawn:
        successor = np.full(model.reward.size, n, np.uint32)
        successor[model.pair] = model.successor
        reached = min(n, len(task.starts) * 100)
        return _Method(partial(score_paths, successor), 50 + n + 12 * reached, n)
    size = n + len(model.chance) * (1 if drawn else n / model.legal.sum())
    alone = 3e5 + 100 * size
    if n <= MOST_SHARED_STATES and len((union := Union(model)).successor) < 1e4 + LANES * size:
        pattern = pattern_of(union.first, union.successor, LANES * 3 * alone)
        if pattern is not None:
            links = n + len(union.successor)
            work = 2 * pattern.work + 30 * (links + len(pattern.later))
            work += links * min(task.limit or 0, 5000)
            score = partial(_score_bundles, union, pattern)
            return _Method(score, 3 * size + work / LANES, links + 10 * n, LANES)
    return _Method(_score_each, alone, n)


def _score_bundles(
    union: Union, pattern: Pattern, task: Task, actions: np.ndarray, gamma: np.ndarray
) -> np.ndarray:
    """Policies whose chains share the union's graph are solved side by side, in lanes."""
    padded = np.minimum(np.arange(len(gamma) + -len(gamma) % LANES), len(gamma) - 1)
    chains = union.follow(actions[padded].reshape(-1, LANES, *actions.shape[1:]))

    def from_start(discounts: np.ndarray) -> np.ndarray:
        sums = eliminate(chains, pattern, discounts.reshape(-1, 1, LANES), task.starts)
        means = np.einsum("bskl,s->kbl", sums, task.start[task.starts])
        return means.reshape(-1, len(padded))[:, : len(gamma)]

    plain = from_start(np.ones(len(padded)))
    gain = without_rounding(plain[GAIN], plain[GAIN_SIZE])
    total = np.where(plain[GAIN_SIZE] > 0, endless_total(gain), plain[VALUE])
    value = np.where(gamma < 1, from_start(gamma[padded])[VALUE], total)
    if task.limit:
        total = sums_within(chains, task.start, task.limit).ravel()[: len(gamma)]
    return np.stack([total, plain[TRAPPED] == 0, value, gain])


def _score_each(task: Task, actions: np.ndarray, gamma: np.ndarray) -> np.ndarray:
    if actions.ndim == 3:
        chains = map(task.model.under, actions)
    else:
        chains = map(task.model.follow, actions.astype(np.int64))
    return np.transpose([score_chain(task, *each) for each in zip(chains, gamma, strict=True)])


def _first_alike(policies: np.ndarray, gamma: np.ndarray) -> np.ndarray:
    """For each policy, the first one with the same actions and discount: int [n]."""
    seen: dict[tuple[bytes, float], int] = {}
    rows = np.ascontiguousarray(policies).view(f"V{policies.shape[1] * policies.itemsize}")
    keys = zip(rows.ravel().tolist(), gamma.tolist(), strict=True)
    return np.fromiter(map(seen.setdefault, keys, range(len(gamma))), int)


def _checked(mdp: "MDP", policies: Any) -> np.ndarray:
    policies = to_numpy(policies)
    if policies.shape[1:] == (mdp.n_rows, mdp.n_actions):
        return policies
    if policies.ndim != 2 or policies.shape[1] != mdp.n_rows or policies.dtype.kind not in "iu":
        raise UsageError(
            f"Policies must be whole numbers of shape [n, {mdp.n_rows}], or chances of shape "
            f"[n, {mdp.n_rows}, {mdp.n_actions}], not {policies.dtype} "
            f"of shape {list(policies.shape)}."
        )
    if policies.size and not 0 <= policies.min() <= policies.max() < mdp.n_actions:
        raise UsageError(f"Policies' actions must be from 0 to {mdp.n_actions - 1}.")
    return policies


def _refuse_illegal(task: Task, actions: np.ndarray, numbers: np.ndarray) -> None:
    pairs = actions + np.arange(0, task.legal.size, task.model.n_actions)
    illegal = ~task.legal.take(pairs.astype(np.int64, copy=False)) & task.live
    for i in np.flatnonzero(illegal.any(1)):
        reached = task.model.follow(actions[i].astype(np.int64)).steps_from(task.start > 0) >= 0
        if illegal[i, reached].any():
            raise UsageError(f"Policy {numbers[i]} reaches a state where its action is illegal.")
