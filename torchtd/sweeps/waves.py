"""Cutting a sweep into pieces, and running as many at a time as memory allows.

Pieces depend on the settings alone, so results do not depend on waves, shards or resuming.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch

from torchtd.ops.memory import free_memory
from torchtd.results.curves import CURVES, MeanCurve, named
from torchtd.results.run import Run
from torchtd.training.checkpoints import Wave
from torchtd.training.plan import RunPlan
from torchtd.training.trainer import scorer_for

_WAVE_BYTES = 2**28  # on the CPU, where a larger wave is no faster
_LARGEST_PIECE, _MOST_PYTHON_ENVS = 8192, 1024


def piece_size(plan: RunPlan) -> int:
    """About eight pieces to a cell, so that even one cell can be shared out."""
    if runs_alone(plan):
        return plan.n_envs
    most = _LARGEST_PIECE if plan.env.in_kernel else _MOST_PYTHON_ENVS
    return max(1, min(32 * -(-plan.n_envs // 256), most, _WAVE_BYTES // _bytes(plan)))


def runs_alone(plan: RunPlan) -> bool:
    """A `VectorEnv` has its own size, and rows given as observations are met are one cell's."""
    env = plan.env
    return env.n_envs is not None or env.alone or (env.observations.grows and not env.mdp)


def cut(plan: RunPlan, size: int) -> list[RunPlan]:
    return [plan.part(at, min(at + size, plan.n_envs)) for at in range(0, plan.n_envs, size)]


def waves(pieces: dict[int, RunPlan]) -> Iterator[Wave]:
    """Groups of pieces that one program can run, and that fit in memory together."""
    alike: dict[tuple, list[int]] = {}
    for number, plan in pieces.items():
        alike.setdefault(plan.kernel_key, []).append(number)
    for numbers in alike.values():
        plan = pieces[numbers[0]]
        room = free_memory(plan.device) // 4
        most = room // (_bytes(plan) + max(pieces[n].longest_buffer_bytes for n in numbers))
        if plan.device.type == "cpu":
            most = min(most, _WAVE_BYTES // _bytes(plan))
        if not plan.env.in_kernel:
            most = min(most, _MOST_PYTHON_ENVS)
        largest = max(pieces[number].n_envs for number in numbers)
        count = 1 if runs_alone(plan) else max(1, most // largest)
        yield from (tuple(numbers[at : at + count]) for at in range(0, len(numbers), count))


def split(wave: Run, plans: list[RunPlan]) -> list[Run]:
    """A wave's run as one run for each of its pieces. They share its tensors."""
    runs, total_steps = [], max(1, int(wave.results["steps"].sum()))
    sizes = [plan.n_envs for plan in plans]
    for plan, first, *parts in zip(
        plans,
        np.cumsum([0, *sizes[:-1]]),
        *(each.split(sizes) for each in wave.results.values()),
        strict=True,
    ):
        results = dict(zip(wave.results, parts, strict=True))
        share = int(results["steps"].sum()) / total_steps
        seconds = share * wave.execution.train_seconds
        measured = _moved(wave.execution.measured, -first, plan.n_envs)
        execution = replace(wave.execution, train_seconds=seconds, measured=measured)
        record = replace(plan.record, observations=wave.record.observations)
        runs.append(Run(record, execution, results))
    return runs


def join(plan: RunPlan, pieces: list[Run]) -> Run:
    """A cell's run on the CPU, from its first pieces in order. They are emptied."""
    plan, first, means = plan.part(0, sum(piece.n_envs for piece in pieces)), pieces[0], None
    if not named(CURVES, first.results):
        curves = [piece.mean_curves for piece in pieces]
        means = {
            tag: MeanCurve(curve.points, reduce(np.add, (each[tag].sums for each in curves)))
            for tag, curve in curves[0].items()
            if all(tag in each for each in curves)
        }
    # Pieces that an earlier release finished have fewer results.
    names = [name for name in first.results if all(name in piece.results for piece in pieces)]
    measured: dict[str, Any] = {}
    for piece, begin in zip(
        pieces, np.cumsum([0, *(each.n_envs for each in pieces)]), strict=False
    ):
        measured |= _moved(piece.execution.measured, begin, plan.n_envs)
    results = {name: torch.cat([each.results.pop(name).cpu() for each in pieces]) for name in names}
    seconds = sum(piece.execution.train_seconds for piece in pieces)
    execution = replace(pieces[-1].execution, train_seconds=seconds, measured=measured)
    scorer = scorer_for([plan])
    if not plan.env.in_kernel:  # the copies that its learners were trained in are gone
        scorer.env = None
    return Run(first.record, execution, results, scorer, means)


def _moved(by_row: dict[str, Any], shift: int, n_rows: int) -> dict[str, Any]:
    """The entries that are among `n_rows` rows once their rows are shifted."""
    rows = {int(row) + shift: each for row, each in by_row.items()}
    return {str(row): each for row, each in rows.items() if 0 <= row < n_rows}


def _bytes(plan: RunPlan) -> int:
    return sum(plan.bytes_per_learner.values())
