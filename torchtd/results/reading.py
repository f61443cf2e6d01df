"""Records and runs, read back from their folders."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torchtd.envs.finite.mdp import MDP
from torchtd.errors import UsageError
from torchtd.results import format_1, format_2
from torchtd.results.record import RunRecord
from torchtd.results.run import Run
from torchtd.results.storage import RESULTS, Folder


def read_records(folder: Folder, kind: str) -> list[RunRecord]:
    """A run's one record, or one for each cell of a sweep."""
    saved, arrays = folder.read_settings()
    if saved["kind"] != kind:
        command = "train" if saved["kind"] == "run" else "sweep"
        raise UsageError(f"{folder.path} holds a {saved['kind']}. Resume it with {command}.")
    if saved["format"] == 1:
        saved = format_1.settings(saved)
    return _decoded(saved.get("cells", [saved]), arrays)


def _decoded(cells: list[dict[str, Any]], arrays: Mapping[str, np.ndarray]) -> list[RunRecord]:
    """Cells on one env name the same `inputs`, and share one model."""
    records = []
    models: dict[str, MDP | None] = {}
    for cell in cells:
        prefix = cell.get("inputs", "")
        own = {name: arrays[prefix + name] for name in cell["arrays"]}
        records.append(RunRecord.decode(cell, own, models.get(prefix)))
        models[prefix] = records[-1].mdp
    return records


def read_run(folder: Folder, record: RunRecord) -> Run:
    if RESULTS not in folder:
        raise UsageError(f"{folder.path} has no results yet. Finish its run with resume.")
    run = run_from(record, *folder.read_tensors(RESULTS), folder.formats[RESULTS])
    run.folder = folder.path
    return run


def run_from(
    record: RunRecord, tensors: dict[str, torch.Tensor], execution: dict[str, Any], format: int
) -> Run:
    if format == 1:
        tensors = format_1.results(tensors, record)
    if format <= 2:
        tensors = format_2.results(tensors, record)
    return Run.from_tensors(record, tensors, execution)
