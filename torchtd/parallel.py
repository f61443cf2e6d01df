"""CPU threads for compiled code that releases the GIL."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch


@functools.cache
def _pool(helpers: int, process: int) -> ThreadPoolExecutor:
    """Keyed on the process because a forked child inherits a pool without its threads."""
    return ThreadPoolExecutor(helpers, thread_name_prefix="torchtd")


def on_threads(work: Callable[[int, int], object], most: int) -> None:
    """Call `work(thread, n_threads)` on up to `most` of the threads that torch may use."""
    allowed = torch.get_num_threads()
    count = max(1, min(most, allowed))
    helpers = [
        _pool(allowed - 1, os.getpid()).submit(work, thread, count) for thread in range(1, count)
    ]
    try:
        work(0, count)
    finally:
        for helper in helpers:
            helper.result()
