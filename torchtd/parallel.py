"""CPU threads for compiled code that releases the GIL, and what keeps a forked child running."""

import functools
import math
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

_BRIEF_NANOSECONDS = 2e8  # for which Ctrl-C may wait
_GRACE_SECONDS = 0.2  # in which threads may finish after an interrupt


@functools.cache
def _pool(helpers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(helpers, thread_name_prefix="torchtd")


def on_threads(
    work: Callable[[int, int], object], most: int, abandon: Callable[[], None] = lambda: None
) -> None:
    """Call `work(thread, n_threads)` on up to `most` of the threads that torch may use.

    After an interrupt or an error, `abandon` tells the threads that are still at work to return.
    """
    import torch

    allowed = torch.get_num_threads()
    count = max(1, min(most, allowed))
    helpers: list[Future] = []
    try:
        helpers.extend(_pool(allowed - 1).submit(work, thread, count) for thread in range(1, count))
        work(0, count)
        for helper in helpers:
            helper.result()
    except BaseException:
        try:
            wait(helpers, _GRACE_SECONDS)
        finally:  # a second Ctrl-C must not leave them running
            if not all(helper.done() for helper in helpers):
                abandon()
                wait(helpers)
        raise


def interruptibly(call: Callable[[], Any], cost: float = math.inf) -> Any:
    """Make a compiled call of `cost` nanoseconds that cannot check for signals itself.

    A long one runs on a daemon thread, which Ctrl-C leaves to finish by itself.
    """
    if cost < _BRIEF_NANOSECONDS:
        return call()
    outcome: Future = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="torchtd-call", daemon=True).start()
    while not outcome.done():
        wait([outcome], 0.1)  # Windows cannot interrupt a wait that has no timeout
    return outcome.result()


def hold_across_forks(lock: Any) -> None:
    """Make a fork wait for `lock`, which the child could otherwise inherit with no owner."""
    _at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def _forget_threads() -> None:
    """A child inherits pools without their threads, and OpenMP's would wait for them for ever."""
    _pool.cache_clear()
    if set_num_threads := getattr(sys.modules.get("torch"), "set_num_threads", None):
        set_num_threads(1)


_at_fork = getattr(os, "register_at_fork", lambda **_: None)  # Windows cannot fork
_at_fork(after_in_child=_forget_threads)
