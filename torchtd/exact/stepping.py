"""Sums of a chain's rewards, by moving the distribution of its state forward a step at a time."""

import math

import numpy as np

from torchtd.exact.chains import DENSE_STATES, Chains
from torchtd.exact.lanes import aligned_zeros, get, packed, put
from torchtd.jit import compiled

STEADY = 1e-9  # a distribution whose shape changes by less than this only decays
GROWING = 1e-6  # relative; a state whose chance rises by more in a step is still filling
AGREED = 1e-12  # relative; two estimates of a sum that are this close are right
LONGEST_CALL = 2e7  # links followed between two chances for Ctrl-C


def stepped_sums(
    chains: Chains, start: np.ndarray, asked: list[tuple[float, float]], most_steps: float
) -> np.ndarray:
    """From `start` [S], the sum for each (γ, horizon) that is `asked`: [asked, bundles, lanes].

    Once the distribution keeps its shape, the rest is a geometric series. A sum is NaN if
    `most_steps` reach neither that point nor its horizon.
    """
    bundles, n, lanes = chains.reward.shape
    gamma, horizon = np.array(asked, float).T[..., None, None]
    present, before = aligned_zeros(2, bundles, n, lanes)
    present[:] = start[:, None]
    sums, largest_reward = np.zeros((len(asked), bundles, lanes)), np.abs(chains.reward).max(1)
    answers, estimates, done = sums * math.nan, sums * math.nan, 0
    while done < most_steps and np.isnan(answers).any():
        stretch = min(max(32 * lanes, done // 4), LONGEST_CALL / (n + len(chains.successor)))
        earned = aligned_zeros(bundles, math.ceil(min(stretch, horizon.max() - done)), lanes)
        _advance(
            chains.source,
            chains.successor,
            *packed(chains.chance, chains.reward, present, before, earned),
        )
        steps = done + np.arange(earned.shape[1])
        sums += [_weighted(earned, each[..., None]) for each in gamma**steps * (steps < horizon)]
        done += len(steps)
        if done >= horizon.max():
            return np.where(np.isnan(answers), sums, answers)

        with np.errstate(all="ignore"):
            hazard = _weighted(before, chains.ending) / (_weighted(before) + 1e-300)
            steady = _weighted(np.abs(present - before * (1 - hazard[:, None]))) <= STEADY
            decay, left = (
                np.log(gamma) + np.log1p(-np.minimum(hazard, 1)),
                np.maximum(horizon - done, 0),
            )
            series = np.where(decay * left < 0, np.expm1(decay * left) / np.expm1(decay), left)
            tail = (rate := gamma**done * _weighted(present, chains.reward)) * series
            former, estimates = estimates, sums + np.where(rate == 0, 0, tail)
            # A trickle too small to change the shape may still be on its way to a huge reward.
            trickle = _weighted(np.maximum(present - before * (1 + GROWING), 0))
            unseen = np.where(trickle > 0, trickle * largest_reward * gamma**done * series, 0)
            doubt = np.maximum(np.abs(estimates - former), unseen)
            agreed = doubt - AGREED * (np.abs(sums) + np.abs(tail)) <= 0
        answers = np.where(np.isnan(answers) & (steady & agreed | (left == 0)), estimates, answers)
    return answers


def _weighted(*factors: np.ndarray) -> np.ndarray:
    """The sum over m of a product of arrays [bundles, m, lanes]."""
    return np.einsum(",".join(["bml"] * len(factors)) + "->bl", *factors)


def sums_within(chains: Chains, start: np.ndarray, limit: int) -> np.ndarray:
    """The undiscounted sums over `limit` steps from `start` [S]: [bundles, lanes]."""
    n, links = len(start), len(chains.successor)
    patience = max(1000, 20 * n**3 / (n + links)) if n <= DENSE_STATES else limit
    sums = stepped_sums(chains, start, [(1, limit)], patience)[0]
    for bundle, lane in np.argwhere(np.isnan(sums)):
        power = np.linalg.matrix_power(chains.step_matrix(bundle, lane), limit)
        sums[bundle, lane] = start @ power[:n, n]
    return sums


@compiled
def _advance(
    source: np.ndarray,
    successor: np.ndarray,
    chances: np.ndarray,
    rewards: np.ndarray,
    presents: np.ndarray,
    befores: np.ndarray,
    earnings: np.ndarray,
) -> None:
    """Take one step for each of `earnings`, and leave the last two distributions."""
    for bundle in range(len(chances)):
        chance, reward, earned = chances[bundle], rewards[bundle], earnings[bundle]
        present, before = presents[bundle], befores[bundle]
        for step in range(len(earned)):
            total = get(earned, step)
            for state in range(len(reward)):
                total += get(present, state) * get(reward, state)
                put(before, state, get(present, state))
                put(present, state, 0.0)
            put(earned, step, total)
            for link, other in enumerate(successor):
                moved = get(before, source[link]) * get(chance, link)
                put(present, other, get(present, other) + moved)
