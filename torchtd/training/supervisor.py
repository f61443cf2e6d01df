"""What surrounds the loop: signals, the progress bar, when to checkpoint, and the rescue."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any, Protocol, Self

from tqdm import tqdm

from torchtd.errors import notice
from torchtd.results.storage import CannotSave, Folder
from torchtd.training.checkpoints import Checkpoints
from torchtd.training.trainer import Trainer

_PATIENCE_SECONDS = 3  # before which a repeated signal is taken for impatience, and ignored
_GRACE_SECONDS = 0.5  # in which a step may finish after a signal
_QUICK_SECONDS = 0.2


class Interrupted(KeyboardInterrupt):
    """Training was stopped by Ctrl-C or SIGTERM.

    Attributes:
        run: The run or the study so far.
        signal_number: Which signal it was.
    """

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
        self.run: Any = None


class Job(Protocol):
    """A call of `train` or `sweep`."""

    checkpoints: Checkpoints

    def so_far(self) -> Any:
        """What has been learned, without scoring any more of it."""

    def write_so_far(self, folder: Folder) -> None:
        """Save that where `load` finds it."""


class Supervisor:
    """Whatever ends its block early, what was learned is saved, and is on the error's `.run`.

    Within it, SIGINT and SIGTERM raise `Interrupted`.
    """

    def __init__(self, job: Job, total: int, progress: bool) -> None:
        """`total` is the budget summed over all the learners."""
        self._job, self._checkpoints = job, job.checkpoints
        self._checkpoint_seconds = job.checkpoints.pieces[0].settings.checkpoint_seconds
        self._next_checkpoint = time.monotonic() + self._checkpoint_seconds
        self._handlers: dict[int, Any] = {}
        self._signal, self._signalled_at, self._deferring = 0, 0.0, False
        self._training: Trainer | None = None  # while it is in a launch
        self._watchdog: threading.Thread | None = None
        self._watch_over, self._reminded = threading.Event(), False
        shape = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        # With disable=None, tqdm draws only on a terminal.
        self._bar = (
            tqdm(total=total, bar_format=shape, leave=False, disable=None) if progress else None
        )

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:  # one set from C could not be put back
                    self._handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """After a signal any error counts as the interrupt, which libraries may have mangled."""
        self._deferring = True
        try:
            self._end_watch()
            if self._bar is not None:
                self._bar.close()
            if self._signal:
                self._rescue(interrupt := Interrupted(self._signal))
                raise interrupt from None
            if error is not None and self._checkpoints.has_learned:
                self._rescue(error)
        finally:
            while self._handlers:
                signal.signal(*self._handlers.popitem())

    def _rescue(self, error: BaseException) -> None:
        """The checkpoint comes first, because it needs the least memory."""
        folder = self._checkpoints.folder
        place = folder.path if folder else "the error's .run"
        notice(f"Stopping, and keeping what was learned in {place}.")
        folder = None if self._checkpoints.cleared else folder
        trainer = self._checkpoints.current and self._checkpoints.current[1]
        if trainer and not trainer.whole:
            resuming = " Resuming goes on from the last checkpoint, or else from the start."
            notice("A step did not end in time, and was abandoned." + resuming * bool(folder))
        if folder:
            with _noting(Exception, "No checkpoint was taken"):
                self._checkpoints.save()
        with _noting(Exception, "The results so far were not saved"):
            with self._briefly() if trainer and trainer.reading_may_hang else nullcontext():
                vars(error)["run"] = self._job.so_far()
            if folder:
                self._job.write_so_far(folder)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._signal:
            self._signal, self._signalled_at = number, time.monotonic()
            if not self._deferring:
                raise Interrupted(number)
            if self._training:
                self._training.envs.pause()
                self._begin_watch()
        elif self._reminded:
            self._reminded = False
            if not self._watch_over.is_set() and self._may_abandon():
                self._watch_over.set()
                raise Interrupted(self._signal)
        elif time.monotonic() > self._signalled_at + _PATIENCE_SECONDS:
            raise KeyboardInterrupt

    def _may_abandon(self) -> bool:
        return self._training is None or self._training.envs.interruptible

    def _begin_watch(self) -> None:
        """After the grace period a watchdog thread repeats the signal, which then raises."""
        deadline, training = time.monotonic() + _GRACE_SECONDS, self._training

        def watch() -> None:
            while not self._watch_over.wait(_GRACE_SECONDS / 5):
                if training:
                    training.envs.pause()  # again, in case the launch had not begun
                if time.monotonic() >= deadline and self._may_abandon():
                    self._reminded = True
                    _signal_main_thread(self._signal)

        self._watch_over.clear()
        self._watchdog = threading.Thread(target=watch, name="torchtd-watchdog", daemon=True)
        self._watchdog.start()

    def _end_watch(self) -> None:
        self._watch_over.set()
        if self._watchdog:
            self._watchdog.join()
        self._training = self._watchdog = None

    @contextmanager
    def _briefly(self) -> Iterator[None]:
        """After a signal, this block has one grace period."""
        if self._signal:
            self._begin_watch()
        try:
            yield
        except Interrupted:
            raise TimeoutError("The algorithm's estimate or result did not end.") from None
        finally:
            self._end_watch()

    def _launch(self, trainer: Trainer) -> None:
        """A signal pauses this between two steps, or abandons a step that will not end."""
        self._training = trainer
        try:
            if self._signal and not self._watchdog:  # it came just before this call
                return
            trainer.launch()
        finally:
            self._end_watch()

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """A signal waits for the end of this block."""
        self._deferring = True
        yield
        self._deferring = False
        if self._signal:
            raise Interrupted(self._signal)

    def drive(self, trainer: Trainer, after_launch: Callable[[], None] = lambda: None) -> None:
        """The training loop. Wherever this stops, the trainer is whole or knows that it is not."""
        counted = 0
        trainer.compile()
        while not trainer.finished:
            if trainer.at_stop:
                trainer.look_at_tables()
                continue
            with self.undisturbed():
                self._launch(trainer)
                after_launch()
            if self._bar is not None:
                spent = int(trainer.population.positions().sum(dtype=int))
                speed = tqdm.format_sizeof(trainer.total_steps / trainer.seconds)
                self._bar.set_postfix_str(f"{speed} steps/s", refresh=False)
                self._bar.update(spent - counted)
                counted = spent
            if time.monotonic() >= self._next_checkpoint:
                self.checkpoint()

    def checkpoint(self) -> None:
        began = time.monotonic()
        with _noting(CannotSave, "No checkpoint was taken"):
            self._checkpoints.save()
        # However large the tables, saving takes at most a tenth of the time.
        wait = max(self._checkpoint_seconds, 10 * (time.monotonic() - began))
        self._next_checkpoint = time.monotonic() + wait


def _signal_main_thread(number: int) -> None:
    """Only a signal aimed at that thread wakes it from a sleep or a read."""
    if sys.platform == "win32":
        signal.raise_signal(number)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, number)


def scoring_is_slow(trainer: Trainer) -> bool:
    """Whether its tables should be saved before they are scored. Untimed scoring counts as slow."""
    return trainer.evaluation_seconds > _QUICK_SECONDS


@contextmanager
def _noting(kind: type[Exception], outcome: str) -> Iterator[None]:
    """A failure to save must neither end the run nor hide what did."""
    try:
        yield
    except kind as error:
        notice(f"{outcome}. {str(error) or type(error).__name__}")
