"""Testing whether outcomes came as often as their probabilities say.

The test is a likelihood ratio: that of a forecaster who learns from the outcomes so far, by a Pólya
urn, to that of the model. If the model is right the ratio is a martingale, however the actions were
chosen, so by Ville's inequality it passes e^x with a probability below e^-x.
"""

from collections import Counter

import numpy as np

from torchtd.envs.gym.validation.forecasts import Branch, Mismatch

# With 24 tests on each of 16 copies, a right model fails less than once in 10⁸ checks.
LOG_RATIO_LIMIT = 25.0
# The urn starts with so many draws' worth of the model. Few suit a gross error, and many a slight.
PRIOR_DRAWS = 1.0, 30.0, 1000.0
SPARSE = 1e-5  # the prior probability that a group is wrong, where only a few are
QUANTILES = 4


def require_expected_frequencies(trace: list[Branch]) -> None:
    """`trace` is all that one copy did, resets included."""
    numbers = np.array([branch.number for branch in trace])
    _, firsts, outcome = np.unique(numbers, return_index=True, return_inverse=True)
    branches = [trace[first] for first in firsts]
    probability = np.array([branch.probability for branch in branches])[outcome]
    forecast = np.unique([id(each.forecast) for each in branches], return_inverse=True)[1][outcome]
    step = np.arange(len(trace))
    age = step - np.maximum.accumulate(np.where(forecast == forecast[0], step, 0))
    if not len(by_chance := np.flatnonzero(probability < 1 - 1e-12)):
        return
    # An env that reseeds repeats itself at one step of each episode. Generators that share a seed,
    # and state that the model lacks, make an outcome depend on the one before it.
    groupings = {
        "": forecast,
        " at step {age:,} of an episode": forecast * len(trace) + age,
        " after one same step": forecast * len(trace) + np.roll(outcome, 1),
    }
    suspects = []
    for when, groups in groupings.items():
        ratio, worst = _log_ratio(groups[by_chance], outcome[by_chance], probability[by_chance])
        members = by_chance[groups[by_chance] == worst]
        suspects.append(([trace[at] for at in members], when.format(age=age[members[0]])))
        if ratio > LOG_RATIO_LIMIT:
            raise _mismatch(*suspects[-1])
    # A slight error in every state shows only in all of them together. The probability integral
    # transform puts their outcomes on one scale, on which they must be uniform.
    random = np.random.default_rng(0).random(len(trace))
    below = np.array([branch.forecast.below[branch.outcome] for branch in branches])[outcome]
    quantile = ((below + probability * random) * QUANTILES).astype(int).clip(0, QUANTILES - 1)
    equal = np.full(len(by_chance), 1 / QUANTILES)
    if _log_ratio(0 * by_chance, quantile[by_chance], equal)[0] > LOG_RATIO_LIMIT:
        raise _mismatch(suspects[0][0], ", and other states stray alike")


def _log_ratio(
    groups: np.ndarray, outcomes: np.ndarray, probability: np.ndarray
) -> tuple[float, int]:
    """With an urn for each group; all three are [steps]. Returns the worst group too."""
    labels, group = np.unique(groups, return_inverse=True)
    tried, seen = _counts_before(group), _counts_before(group * (outcomes.max() + 1) + outcomes)
    ratios = np.array(  # [priors, groups]
        [
            np.bincount(group, np.log((prior + seen / probability) / (prior + tried)))
            for prior in PRIOR_DRAWS
        ]
    )
    if_few_are_wrong = np.logaddexp(np.log1p(-SPARSE), np.log(SPARSE) + ratios)
    largest = max(ratios.sum(1).max(), if_few_are_wrong.sum(1).max())
    return largest, labels[ratios.max(0).argmax()]


def _counts_before(keys: np.ndarray) -> np.ndarray:
    """int [n]: how many earlier entries equal each of keys [n]."""
    order, counts = keys.argsort(kind="stable"), np.empty_like(keys)
    counts[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
    return counts


def _mismatch(group: list[Branch], when: str) -> Mismatch:
    """Names the outcome that came most in excess, and the one that fell most short."""
    forecast, counts, n = group[0].forecast, Counter(each.outcome for each in group), len(group)
    probabilities = forecast.probabilities()
    ranked = sorted(probabilities, key=lambda outcome: counts[outcome] - n * probabilities[outcome])
    over, under = ranked[-1], ranked[0]
    return Mismatch(
        f"{forecast.place()}, the real env gave {forecast.describe(over)} {counts[over]:,} times "
        f"in {n:,} and {forecast.describe(under)} {counts[under]:,} times{when}, but the model's "
        f"probabilities are {probabilities[over]:.3g} and {probabilities[under]:.3g}"
    )
