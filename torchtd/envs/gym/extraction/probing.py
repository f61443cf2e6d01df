"""Playing the real env without being noticed: by the user, or by threads that draw as well."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from threading import get_ident
from typing import Any

import gymnasium

from torchtd.envs.gym.extraction.draws import seed_samplers
from torchtd.envs.gym.extraction.script import Signal, script
from torchtd.envs.gym.extraction.slots import Slot
from torchtd.envs.gym.extraction.standins import is_silencer
from torchtd.envs.gym.extraction.survey import Survey
from torchtd.envs.gym.extraction.world import patched
from torchtd.envs.gym.generators import is_alone


@contextlib.contextmanager
def leaving_no_trace(survey: Survey) -> Iterator[Callable[[gymnasium.Env], Any]]:
    """Afterwards, it puts back the globals that copies of the surveyed env change.

    It gives the context in which to play each copy.
    """
    written = [slot for slot in survey.slots if not slot.name or survey.may_assign(slot)]
    before = [(slot, slot.read()) for slot in written]
    # What copies share, such as a global, need not be found again in each.
    is_shared = all(slot.holder is None for slot, _ in _patches(survey))
    try:
        yield partial(unnoticed, survey=survey if is_shared else None)
    finally:
        for slot, was in before:
            slot.put_back(was)


@contextlib.contextmanager
def unnoticed(env: gymnasium.Env, survey: Survey | None = None) -> Iterator[None]:
    """Within it, the env does not print, log or sleep, and takes no draws from another thread."""
    with script.lock:
        patches = []
        with contextlib.suppress(Signal, Exception):
            patches = _patches(survey or Survey(env))
        seed_samplers()
        with patched(patches):
            script.thread, script.sampling = get_ident(), True
            try:
                yield
            finally:
                script.thread, script.sampling = None, False


def _patches(survey: Survey) -> list[tuple[Slot, Any]]:
    """If other threads run, real private generators take the place of the global ones."""
    shares_generators = not is_alone()
    return [
        (slot, stand_in)
        for slot, stand_in in survey.patches
        if is_silencer(stand_in)
        or slot.name == "__import__"
        or (shares_generators and type(stand_in) is partial)
    ]
