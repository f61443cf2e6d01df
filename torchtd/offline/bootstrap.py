"""Resampling whole episodes, and percentile intervals that keep only the resamples' tails."""

import numpy as np

from torchtd.offline.estimates import Resampled

TAIL = 0.025  # on each side of a 95% interval
_BLOCK = 2**15  # episodes whose counts fit in a processor's cache


def draw_copies(n_episodes: int, seed: int, resamples: range) -> np.ndarray:
    """How often each of the `resamples` holds each episode, float64 [E, L]."""
    starts = np.arange(0, n_episodes, _BLOCK)
    sizes = np.diff(starts, append=n_episodes)
    generators = [np.random.default_rng([resample, seed]) for resample in resamples]
    draws = np.array([each.multinomial(n_episodes, sizes / n_episodes) for each in generators])
    copies = np.empty((n_episodes, len(resamples)))
    for start, size, counts in zip(starts, sizes, draws.T, strict=True):
        picks = (each.integers(size, size=n) for each, n in zip(generators, counts, strict=True))
        block = [np.bincount(picked, minlength=size) for picked in picks]
        copies[start : start + size] = np.array(block, np.int16).T
    return copies


class Tally:
    """What the resamples so far say about each of S states."""

    def __init__(self, n_states: int, n_resamples: int) -> None:
        self.present, self.agreeing = np.zeros((2, n_states), np.int32)
        self.unconverged = 0
        # The lowest lows, and the highest highs negated, each in rising order.
        self._tails = np.full((2, n_states, int(_rank(np.array(n_resamples))) + 1), np.inf)

    def add(self, resampled: Resampled, lanes: int) -> None:
        """Count the first `lanes` resamples."""
        present, low, high = (each[:, :lanes] for each in resampled[:3] if each is not None)
        self.present += present.sum(1)
        self.unconverged += int(np.isinf(low).any(0).sum())
        if resampled.agrees is not None:
            self.agreeing += resampled.agrees[:, :lanes].sum(1)
        for tail, values in zip(self._tails, (low, -high), strict=True):
            values = np.where(present, values, np.inf)
            changed = np.flatnonzero(values.min(1) < tail[:, -1])
            for part in np.array_split(changed, len(changed) // _BLOCK + 1):
                tail[part] = np.sort(np.hstack([tail[part], values[part]]))[:, : tail.shape[1]]

    def interval(self) -> tuple[np.ndarray, np.ndarray]:
        """(low, high), float64 [S] each; NaN for a state that no resample had."""
        ends = self._tails[:, np.arange(len(self.present)), _rank(self.present)]
        ends[:, self.present == 0] = np.nan
        return ends[0], -ends[1]

    def agreement(self) -> np.ndarray:
        """float64 [S]: the share, of the resamples with the state, that back its action."""
        return self.agreeing / np.where(self.present > 0, self.present, np.nan)


def _rank(count: np.ndarray) -> np.ndarray:
    """The place, from 0, of an interval's end among `count` sorted resamples."""
    return np.maximum((TAIL * (count + 1)).astype(np.int64) - 1, 0)
