"""What a run measures of each learner's table: its greedy actions and its errors."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numba import uint64

from torchtd.exact.chunks import in_chunks
from torchtd.exact.jit import compiled

if TYPE_CHECKING:
    from torchtd.exact.solution import Solution

DEVICE_CHUNK = 2**24  # table entries reduced at a time on a GPU
UNROLLED_ACTIONS = 16


class Scores(NamedTuple):
    """On the host, wherever the tables are. With no truth, the two floats are NaN."""

    actions: np.ndarray  # the smallest signed integers that hold them, [n, rows]
    rms_error: np.ndarray  # float64 [n]
    start_value: np.ndarray  # float64 [n]


def score_tables(
    q: torch.Tensor, legal: torch.Tensor | np.ndarray | None, truth: "Solution | None"
) -> Scores:
    """Score the tables `q` [n, rows, A], where A = 1 stands for state values.

    `legal` (bool [rows, A] or [n, rows, A]) limits the greedy choice, which is the lowest index
    among ties. The error is over the truth's scored rows and its legal actions.
    """
    n, n_rows, n_actions = q.shape
    if legal is None or n_actions == 1:
        legal = np.ones((n_rows, n_actions), bool)
    if isinstance(legal, np.ndarray):
        legal = torch.from_numpy(np.require(legal, requirements="W"))
    target, counted, start = _reference(truth, n_rows, n_actions)
    actions = np.empty((n, n_rows), np.min_scalar_type(-n_actions))
    squares, start_value = np.empty(n), np.empty(n)
    reduce = _reduce_on_host if q.device.type == "cpu" else _reduce_on_device
    reduce(
        q.detach(),
        legal.to(q.device).reshape(-1, n_rows, n_actions),
        (target, counted, start),
        (actions, squares, start_value),
    )
    if truth is None:
        return Scores(actions, np.full(n, np.nan), np.full(n, np.nan))
    return Scores(actions, np.sqrt(squares / max(1, counted.sum())), start_value)


def _reference(
    truth: "Solution | None", n_rows: int, n_actions: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The true values [rows, A], which of them count [rows, A], and the starts [rows]."""
    if truth is None:
        return np.zeros((n_rows, n_actions)), np.zeros((n_rows, n_actions), bool), np.zeros(n_rows)
    target, counted = truth.v.numpy().reshape(-1, 1), truth.scored.numpy().reshape(-1, 1)
    if n_actions > 1:
        target, counted = truth.q.numpy(), counted & truth.legal.numpy()
    if target.shape != (n_rows, n_actions):
        raise ValueError(f"Tables of shape {(n_rows, n_actions)} do not fit {truth}.")
    return target, counted, truth.start.numpy()


def _reduce_on_host(q: torch.Tensor, legal: torch.Tensor, reference: tuple, out: tuple) -> None:
    tables, masks = q.numpy(), legal.numpy()
    flat = [array.ravel() for array in reference]
    # A tuple's length is part of its type, so the loop over actions is unrolled and vectorised.
    width = (0,) * q.shape[2] if q.shape[2] <= UNROLLED_ACTIONS else ()

    def work(begin: int, end: int) -> None:
        mask = masks if len(masks) == 1 else masks[begin:end]
        chunk, mask = np.ascontiguousarray(tables[begin:end]), np.ascontiguousarray(mask)
        _reduce(chunk, mask, width, *flat, *(array[begin:end] for array in out))

    size = q.shape[1] * q.shape[2]
    in_chunks(work, len(q), size, size)


@compiled
def _reduce(
    q: np.ndarray,
    legal: np.ndarray,
    width: tuple,
    target: np.ndarray,
    counted: np.ndarray,
    start: np.ndarray,
    actions: np.ndarray,
    squares: np.ndarray,
    start_value: np.ndarray,
) -> None:
    """On a CPU, tensor operations take several times as long as these loops."""
    n, n_rows = actions.shape
    n_actions = len(width) if len(width) else q.shape[2]
    for learner in range(n):
        table, mask = q[learner].ravel(), legal[learner if len(legal) > 1 else 0].ravel()
        chosen = actions[learner]
        for row in range(n_rows):
            best, choice = np.float32(0), -1
            for action in range(n_actions):
                i = uint64(row * n_actions + action)
                entry = table[i]
                entry = entry if entry == entry else np.float32(-np.inf)
                better = mask[i] & ((choice < 0) | (entry > best))
                best = entry if better else best
                choice = action if better else choice
            chosen[row] = max(choice, 0)
        value = 0.0
        for row in range(n_rows):
            i = uint64(row * n_actions + chosen[row])
            if start[row] > 0 and mask[i]:
                value += start[row] * table[i]
        start_value[learner] = value
        squares[learner] = _errors(table, target, counted)


@partial(compiled, fastmath={"reassoc"})  # so that the sum is vectorised
def _errors(table: np.ndarray, target: np.ndarray, counted: np.ndarray) -> float:
    """The sum of a flat table's squared errors."""
    total = 0.0
    for i in range(len(table)):
        error = table[i] - target[i]
        total += error * error if counted[i] else 0.0
    return total


def _reduce_on_device(q: torch.Tensor, legal: torch.Tensor, reference: tuple, out: tuple) -> None:
    target, counted, start = (torch.from_numpy(array).to(q.device) for array in reference)
    chunk = max(1, DEVICE_CHUNK // target.numel())
    for begin in range(0, len(q), chunk):
        tables, mask = (t[begin : begin + chunk] for t in (q, legal.expand_as(q)))
        # Above −inf, so that even a diverged learner's choice is legal.
        lowest = torch.finfo(q.dtype).min
        choice = tables.nan_to_num(lowest).masked_fill_(~mask, -torch.inf).argmax(2)
        best = tables.gather(2, choice[..., None])[..., 0]
        results = (
            choice.to(torch.from_numpy(out[0]).dtype),
            _ordered_sum(torch.where(counted, tables - target, 0.0).square_().flatten(1)),
            _ordered_sum(torch.where((start > 0) & mask.any(2), start * best, 0.0)),
        )
        for array, result in zip(out, results, strict=True):
            array[begin : begin + chunk] = result.cpu().numpy()


def _ordered_sum(terms: torch.Tensor) -> torch.Tensor:
    """Sum [n, m] over m by folding it in place. The order of `torch.sum` would depend on n."""
    width = terms.shape[1]
    while width > 1:
        half = width // 2
        terms[:, :half] += terms[:, width - half : width]
        width -= half
    return terms[:, 0]
