"""How far a job has got: its finished pieces, and the waves of pieces that were under way.

A sweep has many pieces. A call of `train` is a job of one.
"""

import uuid
from collections import defaultdict
from dataclasses import asdict
from typing import NamedTuple

import torch

from torchtd.files import sync_names
from torchtd.results import format_1, format_2
from torchtd.results.reading import run_from
from torchtd.results.run import Run
from torchtd.results.storage import CHECKPOINT, FORMAT, Folder
from torchtd.training.plan import RunPlan
from torchtd.training.resuming import with_state_rows
from torchtd.training.trainer import Trainer

Wave = tuple[int, ...]  # the numbers of the pieces that run together
_DONE, _UNDER_WAY = "done-*.safetensors", "checkpoint*.safetensors"


class _Saved(NamedTuple):
    state: dict[str, torch.Tensor]
    format: int


class Checkpoints:
    """What `folder` holds of `pieces`, and all that has been done since."""

    def __init__(self, pieces: list[RunPlan], folder: Folder | None, rank: int | None = None):
        """`rank` is this process's place among those that share a sweep."""
        self.pieces, self.folder = pieces, folder
        self.done: dict[int, Run] = {}
        self.under_way: dict[Wave, _Saved] = {}
        self.current: tuple[Wave, Trainer] | None = None
        self.cleared = False
        self._name = CHECKPOINT if rank is None else _UNDER_WAY.replace("*", f"-{rank}")
        if folder:
            for path in folder.path.glob(_DONE):
                self.unpack(*folder.read_tensors(path.name), folder.formats[path.name])
            for path in sorted(folder.path.glob(_UNDER_WAY)):
                state, wave = folder.read_tensors(path.name)
                if self.begun.isdisjoint(wave := tuple(wave or [0])):
                    self.under_way[wave] = _Saved(state, folder.formats[path.name])
        self._written = set(self.done)

    @property
    def begun(self) -> set[int]:
        """The pieces that are done, or that have a checkpoint to go on from."""
        return set(self.done).union(*self.under_way)

    @property
    def has_learned(self) -> bool:
        return bool(self.cleared or self.done or (self.current and self.current[1].total_steps))

    def start(self, wave: Wave) -> Trainer:
        """The wave's trainer, as it was saved or else new. It becomes the current one."""
        trainer = Trainer([self.pieces[number] for number in wave])
        if wave in self.under_way:
            state, format = self.under_way.pop(wave)
            if format == 1:
                added = trainer.population.context.added  # which `restore` fills in
                fresh = {name: each for name, each in trainer.state().items() if name not in added}
                state = format_1.checkpoint(state, trainer.plan.record, fresh)
            if format == 2:
                state = format_2.checkpoint(state, trainer.plan.record, trainer.population.learners)
            trainer.restore(with_state_rows(state, trainer.memory.state()))
        self.current = wave, trainer
        return trainer

    def finish(self, runs: list[Run]) -> None:
        """The current wave has ended in `runs`, one for each of its pieces."""
        assert self.current
        self.done |= zip(self.current[0], runs, strict=True)
        self.current = None

    def save(self) -> None:
        """Write what has finished since the last time, and the current wave if it is whole."""
        if not self.folder:
            return
        if fresh := sorted(self.done.keys() - self._written):
            self.folder.write_tensors(_DONE.replace("*", uuid.uuid4().hex), *self.pack(fresh))
            self._written.update(fresh)
        if self.current and self.current[1].whole:
            wave, trainer = self.current
            self.folder.write_tensors(self._name, trainer.state(), wave)
        sync_names(self.folder.path)

    def clear(self) -> None:
        """Call this once the job's results are saved, so that nothing is left to resume."""
        self.cleared = True
        if self.folder:
            spent = [*self.folder.path.glob(_DONE), *self.folder.path.glob(_UNDER_WAY)]
            if spent:
                sync_names(self.folder.path)  # the results must be on the disk before these go
            for path in spent:
                path.unlink()

    def pack(self, numbers: list[int]) -> tuple[dict[str, torch.Tensor], dict[str, dict]]:
        """Finished pieces, as tensors and JSON."""
        runs = {str(number): self.done[number] for number in numbers}
        tensors = {
            f"{number}/{name}": tensor
            for number, run in runs.items()
            for name, tensor in run.tensors().items()
        }
        return tensors, {number: asdict(run.execution) for number, run in runs.items()}

    def unpack(
        self, tensors: dict[str, torch.Tensor], executions: dict[str, dict], format: int = FORMAT
    ) -> None:
        by_piece: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            number, _, name = key.partition("/")
            by_piece[number][name] = tensor
        for number, execution in executions.items():
            record = self.pieces[int(number)].record
            self.done[int(number)] = run_from(record, by_piece[number], execution, format)
