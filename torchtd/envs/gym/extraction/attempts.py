"""Walking an env again and again, assuming less each time, until a walk holds or none can."""

import contextlib
import pickle
import re
import traceback
from collections.abc import Set

from torchtd.envs.gym.extraction import thawing
from torchtd.envs.gym.extraction.clocks import Restart
from torchtd.envs.gym.extraction.continuous import NUMBERS
from torchtd.envs.gym.extraction.effort import Exhausted
from torchtd.envs.gym.extraction.model import Graph, graph_of
from torchtd.envs.gym.extraction.reading import read
from torchtd.envs.gym.extraction.script import Changed, Failure, Needed, Refusal, script
from torchtd.envs.gym.extraction.slots import Slot
from torchtd.envs.gym.extraction.standins import TWINS
from torchtd.envs.gym.extraction.survey import Survey
from torchtd.envs.gym.extraction.tracing import Tracer
from torchtd.envs.gym.extraction.unknown import SEED, TIME, terms
from torchtd.envs.gym.extraction.walk import Job, Walk
from torchtd.envs.gym.extraction.world import World, patched

_OUTSIDE = {
    SEED: "it depends on the number given to reset as seed; use that only to seed generators",
    TIME: "it depends on the time of day; count steps instead, and seed with reset's own seed",
    "": "it changes in a way that cannot be followed; keep all of its state in attributes",
}


def exact_graph(job: Job, survey: Survey, varying: Set[str]) -> Graph:
    """`varying` labels the slots in which copies of the env differ."""
    _require_no_tricks(survey)
    terms.begin()
    terms.named = None if survey.indirect else survey.loaded
    # A number or a text that is forgotten cannot make copies differ.
    plain = {
        slot.label for slot in survey.slots if slot.name and type(slot.read()) in {*NUMBERS, str}
    }
    job.changing |= plain & varying
    while True:
        tracer = Tracer(survey)
        with patched(survey.patches + tracer.tripwires()), contextlib.ExitStack() as undo:
            script.begin((), 0, 0)
            walk = Walk(job, World(survey, job.changing, undo))
            tracer.snapshot = walk.world.snapshot
            try:
                job.effort.begin_attempt(survey, tracer)
                with contextlib.closing(tracer), patched(survey.casts):
                    _walk(walk, survey, varying)
                return graph_of(walk)
            except Restart:
                pass
            except Changed as changed:
                job.changing |= changed.args[0]
            except Needed as needed:
                if not _keep(walk, labels := needed.args[0]):
                    raise Refusal(_OUTSIDE[min(_OUTSIDE.keys() & labels, default="")]) from None
            except Failure as failure:
                _explain(walk, survey, failure.args[0])
            except Refusal:
                if not (script.signal and _doubt_last_answer(walk)):
                    raise
            except Exhausted:
                raise Refusal(job.effort.too_large(walk.world, walk.nodes.states)) from None


def _require_no_tricks(survey: Survey) -> None:
    for name in sorted({name for code in survey.own_code for name in read(code).stored}):
        if re.fullmatch(r"__\w+__", name):
            raise Refusal(f"it assigns to {name}, which cannot be followed; use a plain attribute")
    own = {id(stand_in) for slot, stand_in in survey.patches if slot.name != "_np_random"}
    states = [pickle.dumps(each._real) for each in survey.generators.values() if id(each) in own]
    if len(set(states)) < len(states):
        raise Refusal(TWINS)


def _walk(walk: Walk, survey: Survey, varying: Set[str]) -> None:
    script.cut = set()
    walk.begin()
    _require_copies_alike(walk, survey, varying)
    walk.finish()
    walk.world.guards.check()
    _require_copies_alike(walk, survey, varying)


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


def _explain(walk: Walk, survey: Survey, error: Exception) -> None:
    """An assumption of the walk may have caused the error. If none did, the env is to blame."""
    world = walk.world
    if "read-only" in str(error) and world.guards.locked:
        walk.job.changing |= world.guards.locked
    elif not (_doubt_last_answer(walk) or (_may_be_ours(error) and _keep(walk, terms.forgotten))):
        frames = traceback.walk_tb(error.__traceback__)
        own = [(frame.f_code, line) for frame, line in frames if frame.f_code in survey.own_code]
        where = f" in {own[-1][0].co_name}, line {own[-1][1]}," if own else ""
        remedy = "mend that, or give an action mask that rules the action out"
        if _may_be_ours(error):
            remedy = "if it plays without that error, write that line in plainer Python"
        raise Refusal(
            f"it raised {type(error).__name__} ({error}){where} as all its actions and draws were "
            f"tried; {remedy}"
        )


def _may_be_ours(error: Exception) -> bool:
    """Compiled code rejects a stand-in with a TypeError, which the env may pass on as another."""
    cause = error.__cause__ or error.__context__
    return isinstance(error, TypeError) or isinstance(cause, TypeError)


def _require_copies_alike(walk: Walk, survey: Survey, varying: Set[str]) -> None:
    """What differs between copies must be replaced by `reset`, or never matter."""
    places = {slot: place for place, slot in enumerate(walk.world.moving)}

    def is_replaced(slot: Slot) -> bool:
        if slot.name and slot in places and slot.label not in walk.job.kept_for_reset:
            was = walk.before_first_reset[places[slot]]
            values = {start[places[slot]] for start in walk.states_of(walk.starts[0])}
            form = was[0] if type(was) is tuple else None
            # A flag is shown to be replaced if the walk has reset from another value too.
            is_gone = was not in values if form is thawing.reference else values != {was}
            if form is thawing.unknown or is_gone:
                return True
        has_one_holder = survey.mentions[id(slot.owner)] == 1
        return has_one_holder and slot.holder is not None and is_replaced(slot.holder)

    for slot in survey.slots:
        if slot.label in varying and survey.is_read(slot.label) and not is_replaced(slot):
            raise Refusal(
                f"its copies differ in {slot.label}, which is set when one is made; draw it from a "
                "fixed seed for one task, or in reset for a new one in each episode"
            )
