"""Telling the user why nothing seems to happen while a large program is compiled."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from torchtd.errors import notice

_PATIENCE = 2.0  # seconds of CPU time, so that a busy machine brings no notice
_POLL_SECONDS = 0.1


@contextmanager
def noticing_if_slow(message: str) -> Iterator[None]:
    """Give `message` as a notice, from another thread, if this block goes on for long."""
    began, done = _cpu_seconds(), threading.Event()

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            if _cpu_seconds() - began > _PATIENCE:
                return notice(message)

    watcher = threading.Thread(target=watch, name="torchtd-notice", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _cpu_seconds() -> float:
    """Of this process and its children, since a child compiles the longest programs."""
    this, seconds = psutil.Process(), 0.0
    for process in (this, *this.children()):
        with suppress(psutil.Error):  # a child may end meanwhile
            seconds += process.cpu_times().user
    return seconds
