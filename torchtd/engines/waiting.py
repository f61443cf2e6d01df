"""Telling the user why nothing seems to happen while a large program is compiled."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from torchtd.errors import notice

_PATIENCE = 2.0  # seconds of CPU time, so that a busy machine brings no notice
_POLL_SECONDS = 0.1


@contextmanager
def noticing_if_slow(message: str) -> Iterator[None]:
    """Give `message` as a notice, from another thread, if this block goes on for long."""
    began, done = time.process_time(), threading.Event()

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            if time.process_time() - began > _PATIENCE:
                return notice(message)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
