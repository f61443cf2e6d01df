"""Work on many learners, split between threads and into calls short enough for Ctrl-C."""

from collections.abc import Callable

import torch

from torchtd.parallel import on_threads

CALL_NANOSECONDS = 2e7  # of work between two chances for Ctrl-C
THREAD_NANOSECONDS = 3e5  # less work than this is not worth waking a thread for


def in_chunks(work: Callable[[int, int], None], n: int, cost: float, size: int) -> None:
    """Call `work(begin, end)` over n learners, each of `cost` nanoseconds and `size` elements."""
    chunk = max(1, int(min(CALL_NANOSECONDS / cost, 2**20 / size)))
    threads = max(1, min(n, int(n * cost / THREAD_NANOSECONDS), torch.get_num_threads()))
    for wave in range(0, n, chunk * threads):
        count = min(chunk * threads, n - wave)

        def share(thread: int, n_threads: int, wave: int = wave, count: int = count) -> None:
            work(wave + count * thread // n_threads, wave + count * (thread + 1) // n_threads)

        on_threads(share, threads)
