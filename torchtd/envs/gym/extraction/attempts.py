"""Walking an env again and again, assuming less each time, until a walk holds or none can."""

import contextlib
import pickle
import re
from collections.abc import Set

from torchtd.envs.gym.extraction import thawing
from torchtd.envs.gym.extraction.calls import Failure
from torchtd.envs.gym.extraction.clocks import Restart
from torchtd.envs.gym.extraction.continuous import NUMBERS
from torchtd.envs.gym.extraction.effort import PER_SLOT, Exhausted
from torchtd.envs.gym.extraction.model import Graph, graph_of
from torchtd.envs.gym.extraction.retries import Retries
from torchtd.envs.gym.extraction.script import Changed, Needed, Refusal, script
from torchtd.envs.gym.extraction.slots import Slot
from torchtd.envs.gym.extraction.standins import TWINS
from torchtd.envs.gym.extraction.survey import Survey
from torchtd.envs.gym.extraction.unknown import SEED, TIME, terms
from torchtd.envs.gym.extraction.walk import Job, Walk
from torchtd.envs.gym.extraction.world import World, patched


def exact_graph(job: Job, survey: Survey, varying: Set[str]) -> Graph:
    """`varying` labels the slots in which copies of the env differ."""
    _require_no_tricks(survey)
    terms.begin(survey.own_readings)
    # A number that is forgotten cannot make copies differ.
    numbers = {slot.label for slot in survey.slots if slot.name and type(slot.read()) in NUMBERS}
    job.changing |= numbers & varying
    while True:
        job.effort.spent += PER_SLOT * (100 + len(survey.slots))
        with patched(survey.patches), contextlib.ExitStack() as undo:
            script.begin((), 0, 0)
            walk = Walk(job, World(survey, job.changing, undo))
            try:
                return _attempt(walk, survey, varying)
            except Restart:
                pass
            except Changed as changed:
                job.changing |= changed.args[0]
            except Needed as needed:
                if not _keep(walk, labels := needed.args[0]):
                    outside = min({SEED, TIME} & labels, default=None)
                    reason = f"it depends on {outside}" if outside else "its state cannot be told"
                    raise Refusal(reason) from None
            except Failure as failure:
                _explain(walk, failure.args[0])
            except Refusal:
                if not (script.signal and _doubt_last_answer(walk)):
                    raise
            except Exhausted:
                raise Refusal(job.effort.too_large(walk.world, walk.nodes.states)) from None
            finally:
                script.on_choice, script.retries, script.sampling = None, None, False


def _require_no_tricks(survey: Survey) -> None:
    readings = survey.own_readings
    for name in sorted({name for reading in readings for name in reading.stored}):
        if re.fullmatch(r"__\w+__", name):
            raise Refusal(f"it assigns to {name}, which cannot be watched")
    if any(each.swallows_all for each in readings) and any(each.repeats for each in readings):
        raise Refusal("it loops and catches every error, so a call of it could not be stopped")
    own = {id(stand_in) for slot, stand_in in survey.patches if slot.name != "_np_random"}
    states = [pickle.dumps(each._real) for each in survey.generators.values() if id(each) in own]
    if len(set(states)) < len(states):
        raise Refusal(TWINS)


def _attempt(walk: Walk, survey: Survey, varying: Set[str]) -> Graph:
    script.cut = set()
    if any(reading.repeats for reading in survey.readings.values()):
        script.retries = Retries(walk.world.snapshot)
    with patched(survey.casts):
        walk.begin()
        _require_copies_alike(walk, survey, varying)
        walk.finish()
    walk.world.guards.check()
    _require_copies_alike(walk, survey, varying)
    return graph_of(walk)


def _keep(walk: Walk, labels: Set[str]) -> bool:
    """Keep one more of these, if one is left. A clock is last: it may only share a sum."""
    job, strides = walk.job, walk.job.clocks.strides
    kept = job.kept_for_reset if walk.resetting else job.kept
    if left := labels - kept - {SEED, TIME}:
        label = min(left, key=lambda label: (bool(strides.get(label)), label))
        kept.add(label)
        job.kept.add(label)
        strides[label] = None
    return bool(left)


def _doubt_last_answer(walk: Walk) -> bool:
    """Trouble may lie in a branch that the env never really takes."""
    return bool(script.asked) and _keep(walk, script.asked[-1][1]._labels)


def _explain(walk: Walk, error: Exception) -> None:
    """An assumption of the walk may have caused the error. If none did, the env is to blame."""
    world = walk.world
    forgotten = {slot.label for slot in world.moving} | walk.job.clocks.starts.keys()
    if "read-only" in str(error) and world.guards.locked:
        walk.job.changing |= world.guards.locked
    elif not (
        _doubt_last_answer(walk)
        or (re.search("Unknown|Question", str(error)) and _keep(walk, forgotten))
    ):
        raise Refusal(f"it raised {type(error).__name__} ({error}) as its states were tried")


def _require_copies_alike(walk: Walk, survey: Survey, varying: Set[str]) -> None:
    """What differs between copies must be replaced by `reset`, or never matter."""
    places = {slot: place for place, slot in enumerate(walk.world.moving)}

    def is_replaced(slot: Slot) -> bool:
        if slot.name and slot in places and slot.label not in walk.job.kept_for_reset:
            was, starts = walk.initial[places[slot]], walk.states_of(walk.starts[0])
            is_remembered = type(was) is tuple and was[0] is thawing.reference
            is_remembered |= not survey.is_forgettable(slot.label)
            if not is_remembered or all(start[places[slot]] != was for start in starts):
                return True
        has_one_holder = survey.mentions[id(slot.owner)] == 1
        return has_one_holder and slot.holder is not None and is_replaced(slot.holder)

    for slot in survey.slots:
        if slot.label in varying and survey.is_read(slot.label) and not is_replaced(slot):
            raise Refusal(f"{slot.label} is set when the env is made, and its copies differ")
