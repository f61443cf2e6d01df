"""What surrounds the loop: signals, the progress bar, and when to checkpoint."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

from tqdm import tqdm

from torchtd.errors import notice
from torchtd.storage import CannotSave
from torchtd.training.batch import Batch


class Interrupted(KeyboardInterrupt):
    """Training was stopped by a signal. `run` has what was learned, unless it was a sweep."""

    def __init__(self, signal_number: int, run: Any = None) -> None:
        super().__init__()
        self.signal_number, self.run = signal_number, run


class Session:
    """Within it, SIGINT and SIGTERM stop training at the next pause. A second one acts at once."""

    def __init__(self, total: int, checkpoint_seconds: float, progress: bool) -> None:
        """`total` is the budget summed over all the learners."""
        self.stopped_by = 0
        self._checkpoint_seconds = checkpoint_seconds
        self._next_checkpoint = time.monotonic() + checkpoint_seconds
        self._handlers: dict[int, Any] = {}
        shape = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self._bar = tqdm(total=total, bar_format=shape, leave=False) if progress else None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        self._restore_handlers()
        if self._bar is not None:
            self._bar.close()

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.stopped_by = number
        self._restore_handlers()

    def _restore_handlers(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def drive(
        self,
        batch: Batch,
        checkpoint: Callable[[], None] | None,
        at_pause: Callable[[], None] = lambda: None,
    ) -> None:
        """Train `batch` until it finishes or a signal comes."""
        counted = 0
        with contextlib.closing(batch.envs):
            for _ in batch.launches():
                if self._bar is not None and batch.seconds:
                    spent = int(batch.learners.positions().sum(dtype=int))
                    speed = tqdm.format_sizeof(batch.total_steps / batch.seconds)
                    self._bar.set_postfix_str(f"{speed} steps/s", refresh=False)
                    self._bar.update(spent - counted)
                    counted = spent
                if checkpoint and (self.stopped_by or time.monotonic() >= self._next_checkpoint):
                    self._checkpoint(checkpoint)
                if self.stopped_by:
                    break
                at_pause()

    def _checkpoint(self, save: Callable[[], None]) -> None:
        began = time.monotonic()
        try:
            save()
        except CannotSave as error:  # there may be room again by the next time
            notice(f"No checkpoint was taken. {error}")
        # However large the tables, saving takes at most a tenth of the time.
        wait = max(self._checkpoint_seconds, 10 * (time.monotonic() - began))
        self._next_checkpoint = time.monotonic() + wait
