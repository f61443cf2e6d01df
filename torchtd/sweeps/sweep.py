"""`sweep`: a grid of algorithms, envs and settings, laid along the learner axis."""

import itertools
from contextlib import ExitStack, closing
from typing import Any, Unpack

from torchtd.errors import notice
from torchtd.files import PathLike
from torchtd.results.run import Run
from torchtd.results.storage import SETTINGS, SUMMARY, Folder
from torchtd.settings import Keywords
from torchtd.sweeps import waves
from torchtd.sweeps.folders import log_cell, read_study, write_cells
from torchtd.sweeps.planning import SweepPlan, new_sweep, resumed_sweep
from torchtd.sweeps.shards import Shards
from torchtd.sweeps.study import Study
from torchtd.training.checkpoints import Checkpoints, Wave
from torchtd.training.supervisor import Supervisor, scoring_is_slow
from torchtd.training.train import announce, given_settings, report_trouble


def sweep(
    algo: Any = None,
    env: Any = None,
    *,
    out: PathLike | None = None,
    resume: PathLike | None = None,
    progress: bool = False,
    **settings: Unpack[Keywords],
) -> Study:
    """Train `n_envs` learners for each combination of the settings that are given as lists.

    Each combination, or cell, equals that call of `train`. Learner i has the same random numbers
    in all of them, so comparisons are paired. Once `torch.distributed` is initialised its
    processes share the work, and rank 0 alone gets and writes the runs.

    Args:
        algo: An algorithm as `train` takes it, or a list of them.
        env: An env as `train` takes it, or a list of them.
        out: A folder in which to save the sweep. Nothing is written without one.
        resume: The folder of a sweep that was stopped, which then goes on.
        progress: Whether to say what will run, and to draw a bar on a terminal.
        **settings: Those of `train`. `env_kwargs` and the settings of learning, such as `alpha` or
            an algorithm's own, can be lists.

    Returns:
        The study, with one run for each cell.

    Raises:
        UsageError: A setting or an env cannot be used. No cell has run.
        Interrupted: After Ctrl-C or SIGTERM. This, like any error once learning has begun, holds
            the study so far as `.run`.
    """
    given, shards = given_settings(algo, env, out, resume, settings), Shards()
    path = resume if out is None else out
    folder = None if path is None else Folder(shards.agree(str(Folder(path).path)))
    if folder and resume is not None:
        plan = resumed_sweep(folder, given)
        if SUMMARY in folder:
            notice(f"The sweep in {folder.path} has already finished.")
            return read_study(folder)
    else:
        plan = new_sweep(given, shards, out is not None, progress)
    plan.require_memory()

    with ExitStack() as stack:
        if shards.rank == 0:
            if folder:
                stack.enter_context(folder.writing(new=resume is None))
            if folder and resume is None:
                plan.write(folder)
            for cell in {id(cell.env): cell for cell in plan.cells}.values():
                announce(cell, sum(c.n_envs for c in plan.cells if c.env is cell.env), progress)
        shards.wait_for_all()
        if folder and shards.rank:
            # A machine that does not share the folder works without checkpoints.
            folder = folder if SETTINGS in folder and folder.read_record() else None
        job = _Sweeping(plan, folder, shards)
        shards.wait_for_all()
        study = job.finish(progress and shards.rank == 0)
    if isinstance(env, list | tuple):
        study.know_envs(env)
    report_trouble(study.runs)
    return study


class _Sweeping:
    """This process's share of a sweep."""

    def __init__(self, plan: SweepPlan, folder: Folder | None, shards: Shards) -> None:
        self.plan, self.folder, self.shards = plan, folder, shards
        by_cell = list(map(waves.cut, plan.cells, plan.piece_sizes))
        self.pieces, numbers = list(itertools.chain(*by_cell)), itertools.count()
        self.numbers = [[next(numbers) for _ in own] for own in by_cell]  # of each cell's pieces
        self.checkpoints = Checkpoints(self.pieces, folder, shards.rank)
        self.runs: dict[int, Run] = {}  # by the cell's place in the grid
        self.study = Study(plan.axes, [])

    def finish(self, progress: bool) -> Study:
        resumed, fresh = self._share()
        numbers = [*itertools.chain(*resumed), *fresh]
        total = sum(self.pieces[n].n_envs * self.pieces[n].budget for n in numbers)
        with Supervisor(self, total, progress) as supervisor:
            new = waves.waves({number: self.pieces[number] for number in fresh})
            for wave in itertools.chain(resumed, new):
                self._train(wave, supervisor)
            self._bring_together(numbers)
            with supervisor.undisturbed():
                study = self.so_far() if self.shards.rank == 0 else self.study
                if self.folder and self.shards.rank == 0:
                    write_cells(self.folder, study, sorted(self.runs), scored=True)
                    self.folder.write_json(SUMMARY, study.summary)
                    self.checkpoints.clear()
                    for run in study:
                        log_cell(run)
        return study

    def _share(self) -> tuple[list[Wave], list[int]]:
        """This shard's waves to resume, and pieces to begin. It lets go of the others' waves."""
        mine, begun = slice(self.shards.rank, None, self.shards.count), self.checkpoints.begun
        self.checkpoints.under_way = dict(list(self.checkpoints.under_way.items())[mine])
        waiting = [number for number in range(len(self.pieces)) if number not in begun]
        return list(self.checkpoints.under_way), waiting[mine]

    def _train(self, wave: Wave, supervisor: Supervisor) -> None:
        trainer = self.checkpoints.start(wave)
        plans, keep = [self.pieces[n] for n in wave], trainer.plan.settings.keep
        with closing(trainer.envs):
            supervisor.drive(trainer)
            whole = trainer.run()
            # Scores are taken where the tables and envs are, unless they can wait to be asked for.
            waits = trainer.plan.env.in_kernel and not (self.folder or self.shards.count > 1)
            if not (waits and {"tables", "curves"} <= set(keep)):
                if scoring_is_slow(trainer):
                    supervisor.checkpoint()
                whole.score_in_groups([plan.n_envs for plan in plans])
        runs = [run.keeping(keep) for run in waves.split(whole, plans)]
        for run in runs:
            run.results = {name: each.cpu() for name, each in run.results.items()}
        self.checkpoints.finish(runs)

    def _bring_together(self, numbers: list[int]) -> None:
        """Rank 0 gets the pieces that the others have finished."""
        if self.shards.count > 1:
            self.checkpoints.save()  # the wait for the others may be long
        if self.shards.rank:
            self.shards.hand_in(*self.checkpoints.pack(numbers))
        else:
            for rank in range(1, self.shards.count):
                self.checkpoints.unpack(*self.shards.collect(rank))

    def so_far(self) -> Study:
        """A cell that has not ended has its first learners, as far as they have got."""
        under_way = {}
        if self.checkpoints.current:
            wave, trainer = self.checkpoints.current
            parts = waves.split(trainer.run(), [self.pieces[number] for number in wave])
            under_way = dict(zip(wave, parts, strict=True))
        for pieces in (self.checkpoints.done, under_way):
            for index, numbers in enumerate(self.numbers):
                if index not in self.runs and numbers[0] in pieces:
                    first = [pieces.pop(n) for n in itertools.takewhile(pieces.get, numbers)]
                    self.runs[index] = waves.join(self.plan.cells[index], first)
        self.study.runs = [self.runs[index] for index in sorted(self.runs)]
        return self.study

    def write_so_far(self, folder: Folder) -> None:
        if self.shards.rank == 0:
            write_cells(folder, self.study, sorted(self.runs), scored=False)
