"""Work on many items, split between threads and into calls short enough for Ctrl-C."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchtd.parallel import interruptibly as interruptibly
from torchtd.parallel import on_threads

CALL_NANOSECONDS = 2e7  # of work between two chances for Ctrl-C
THREAD_NANOSECONDS = 1e5  # less work than this is not worth waking a thread for
MOST_ELEMENTS = 2**20  # in one call

_thread = threading.local()


def in_chunks(
    work: Callable[[int, int], None],
    n: int,
    cost: float,
    size: int = 1,
    progress: Callable[[float], Any] | None = None,
) -> None:
    """Call `work(begin, end)` over n items, each of `cost` nanoseconds and `size` elements.

    `progress` is told what share is done.
    """
    if n and n * cost < 2 * THREAD_NANOSECONDS and n * size <= MOST_ELEMENTS and not progress:
        work(0, n)
        return
    chunk = max(1, int(min(CALL_NANOSECONDS / cost, MOST_ELEMENTS / size)))
    threads = min(n, int(n * cost / THREAD_NANOSECONDS))
    # Work that is itself a share must not wait for the threads that are running it.
    threads = min(threads, torch.get_num_threads()) if threads > 1 and not vars(_thread) else 1

    def share(wave: int, count: int, thread: int, n_threads: int) -> None:
        _thread.sharing = True
        try:
            work(wave + count * thread // n_threads, wave + count * (thread + 1) // n_threads)
        finally:
            del _thread.sharing

    for wave in range(0, n, chunk * threads):
        count = min(chunk * threads, n - wave)
        if min(threads, count) > 1:
            on_threads(partial(share, wave, count), min(threads, count))
        else:
            work(wave, wave + count)
        if progress:
            progress((wave + count) / n)
