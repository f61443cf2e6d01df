"""`train`: one algorithm, one env, many learners."""

from contextlib import closing
from dataclasses import asdict
from typing import Any, Unpack

from torchtd.algorithms.catalog import ALGORITHMS
from torchtd.envs.resolve import env_of
from torchtd.errors import UsageError, notice
from torchtd.files import PathLike
from torchtd.results import format_1
from torchtd.results.reading import read_records, read_run
from torchtd.results.run import Run
from torchtd.results.storage import CHECKPOINT, RESULTS, SUMMARY, Folder
from torchtd.settings import Keywords
from torchtd.training.checkpoints import Checkpoints
from torchtd.training.footprint import require_room
from torchtd.training.plan import RunPlan, make_plan, settings_from
from torchtd.training.resuming import resumed_plans
from torchtd.training.supervisor import Supervisor, scoring_is_slow
from torchtd.training.trainer import Trainer


def train(
    algo: Any = None,
    env: Any = None,
    *,
    out: PathLike | None = None,
    resume: PathLike | None = None,
    progress: bool = False,
    **settings: Unpack[Keywords],
) -> Run:
    """Train `n_envs` independent learners of one algorithm on one env.

    Args:
        algo: An algorithm's name, or a rule or an `Algorithm` of your own. Q-learning by default.
        env: A Gymnasium id, an env or its class, a function that makes one, a `VectorEnv`, an
            `MDP`, a simulator, or the path of a text map. Taxi by default.
        out: A folder in which to save the run. Nothing is written without one.
        resume: The folder of a run that was stopped. It goes on to the same result as if it had
            never been.
        progress: Whether to say what will run, and to draw a bar on a terminal.
        **settings: Any others, such as `n_envs`, `steps` or `alpha`, and the algorithm's own.

    Returns:
        The run: its tables, curves and scores, with one row for each learner.

    Raises:
        UsageError: A setting or the env cannot be used.
        Interrupted: After Ctrl-C or SIGTERM. This, like any error once learning has begun, holds
            the run so far as `.run`.
    """
    given = given_settings(algo, env, out, resume, settings)
    if resume is not None:
        return _resume(Folder(resume), given, progress)
    chosen = settings_from(given)
    plan = make_plan(chosen, env_of(chosen, progress), logged=out is not None)
    training = _Training(plan, None, progress)  # first, so that a refusal leaves no folder
    if out is None:
        return training.finish()
    with Folder(out).writing(new=True) as folder:
        folder.write_settings("run", *plan.record.encode())
        training.checkpoints.folder = folder
        return training.finish()


def given_settings(
    algo: Any, env: Any, out: PathLike | None, resume: PathLike | None, settings: Keywords
) -> dict[str, Any]:
    if out is not None and resume is not None:
        raise UsageError("A resumed run stays in its own folder. Leave out `out`.")
    named = {"algo": algo, "env": env}
    return {name: value for name, value in named.items() if value is not None} | dict(settings)


def _resume(folder: Folder, given: dict[str, Any], progress: bool) -> Run:
    (saved,) = read_records(folder, "run")
    (plan,) = resumed_plans([saved], [given])
    with folder.writing(new=False):
        ended = SUMMARY in folder and CHECKPOINT not in folder
        if ended and (run := read_run(folder, saved)).finished:
            notice(f"The run in {folder.path} has already finished.")
            return run
        format_1.remove_events(folder.path)
        return _Training(plan, folder, progress).finish()


class _Training:
    """The job of one piece."""

    def __init__(self, plan: RunPlan, folder: Folder | None, progress: bool) -> None:
        require_room(plan)
        announce(plan, plan.n_envs, progress)
        self.plan, self.progress = plan, progress
        self.checkpoints = Checkpoints([plan], folder)
        self.trainer = self.checkpoints.start((0,))
        self._run: Run | None = None

    def so_far(self) -> Run:
        self._run = self._run or self.trainer.run()
        return self._run

    def write_so_far(self, folder: Folder) -> None:
        self.so_far().write(folder, scored=False)

    def finish(self) -> Run:
        plan, folder = self.plan, self.checkpoints.folder
        with (
            Supervisor(self, plan.n_envs * plan.budget, self.progress) as supervisor,
            closing(self.trainer.envs),
        ):
            if folder:
                run = self._finish_in(folder, supervisor)
            else:
                supervisor.drive(self.trainer)
                if self.trainer.must_be_scored_now:
                    self.so_far().score(self.progress)
                run = self.so_far().keeping(plan.settings.keep)
        report_trouble([run])
        return run

    def _finish_in(self, folder: Folder, supervisor: Supervisor) -> Run:
        log = _LiveLog(self.trainer, folder)
        supervisor.drive(self.trainer, log.update)
        whole = self.so_far()
        if scoring_is_slow(self.trainer):
            folder.write_tensors(RESULTS, whole.tensors(), asdict(whole.execution))
        whole.score(self.progress)
        run = whole.keeping(self.plan.settings.keep)
        with supervisor.undisturbed():
            run.write(folder)
            self.checkpoints.clear()
            log.finish(whole)
        return run


def announce(plan: RunPlan, n_envs: int, progress: bool) -> None:
    """Say what will run. A quiet call hears only of a slow path that it did not ask for."""
    if progress or not (plan.env.in_kernel or plan.env.vector_env):
        notice(
            f"{plan.env.name}: {n_envs:,} learners of {plan.budget:,} {plan.unit} each, on "
            f"the {plan.engine} engine ({plan.device}), {plan.record.path}."
        )


def report_trouble(runs: list[Run]) -> None:
    n_envs = sum(run.n_envs for run in runs)
    if count := sum(int((~run.results["rewarded"]).sum()) for run in runs):
        notice(
            f"{count:,} of {n_envs:,} learners never saw a reward. Give them a larger budget, more "
            "exploration, or an optimistic init."
        )
    if count := sum(int(run.results["diverged"].sum()) for run in runs):
        own = any(run.settings.algo not in ALGORITHMS for run in runs)
        other = ", or the rule's targets lie far beyond what the env pays" * own
        notice(f"{count:,} of {n_envs:,} learners diverged: their alpha is too large{other}.")


class _LiveLog:
    """Sends TensorBoard each point of the budget once every learner has passed it."""

    def __init__(self, trainer: Trainer, folder: Folder) -> None:
        from torchtd.results.board import Board

        self.trainer, self.logged = trainer, 0
        self.board = Board(folder.path, trainer.plan.record)

    def update(self) -> None:
        trainer, reached = self.trainer, self.trainer.reached
        if reached > self.logged:
            self.board.add_curves(trainer.curves(self.logged, reached))
            self.board.add_scalar("charts/SPS", reached, trainer.total_steps / trainer.seconds)
            self.logged = reached
            self.board.flush()

    def finish(self, run: Run) -> None:
        self.update()
        self.board.add_last_scores(run)
        self.board.add_outcome(run)
        self.board.flush()
