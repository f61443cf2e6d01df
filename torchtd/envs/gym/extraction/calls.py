"""The exact distribution of what one call of the env does, over every way its draws can fall."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import pairwise
from threading import get_ident
from typing import Any

import numpy as np

from torchtd.envs.gym.extraction.script import Failure, Needed, Repeat, script
from torchtd.envs.gym.extraction.unknown import NEVER

# How one run of a call ended: its outcome; the first step of an episode at which it is truncated;
# whether at some step it is not; and the part of the outcome that counts even if it is.
Ending = tuple[Any, int, bool, Hashable]
# A run that asked questions: its choices, which of them were answers to what, and its ending.
_Run = tuple[tuple[int, ...], tuple[tuple[int, Any], ...], Ending]

MOST_ROUNDS = 100_000


def call_env(function: Callable[[], Any]) -> Any:
    """Within this, the stand-ins answer from the script."""
    script.thread = get_ident()
    try:
        result = function()
    except Exception as error:
        raise script.signal or Failure(error) from error
    finally:
        script.thread = None
    if script.signal:
        raise script.signal
    return result


def distribution(
    run: Callable[[], Ending], check: Callable[[], None], steps: tuple[int, int] = (1, 1)
) -> dict[Ending, float]:
    """The chance of each ending of `run`, which is followed by `check` however it ends."""
    pending = script.pending
    pending.clear()
    pending.append(((), 0, 0))
    places: dict[Hashable, int] = {}  # where a loop has come round; the call's start is place 0
    found: list[tuple[int, float, Ending]] = []  # from which place, and with what chance
    questioned: dict[tuple[int, float, Hashable], list[_Run]] = {}
    while pending:
        script.begin(*pending.popleft())
        script.steps = steps
        try:
            ending = call_env(run)
        except Repeat as repeat:
            if (place := repeat.args[0]) is None:
                return distribution(run, check, steps)
            if place not in places:
                places[place] = len(places) + 1
                pending.append((script.path, places[place], len(script.path)))
            ending = places[place], NEVER, True, Repeat
        finally:
            check()
        if script.at != len(script.path):
            script.refuse(
                "it drew differently when it was run again from the same state; keep all of its "
                "state in attributes"
            )
        if asked := script.asked:
            draws = list(script.path)
            for at, _ in reversed(asked):
                del draws[at]
            key = script.origin, script.probability, tuple(draws)
            questioned.setdefault(key, []).append((script.path, asked, ending))
        else:
            found.append((script.origin, script.probability, ending))
    if questioned:
        found += [(place, chance, _agreed(runs)) for (place, chance, _), runs in questioned.items()]
        _require_same_draws(found, [run for runs in questioned.values() for run in runs])
    if places:
        moves = [(place, end[0], chance) for place, chance, end in found if end[3] is Repeat]
        times = _visits(moves, len(places) + 1)
        found = [(0, times[place] * p, end) for place, p, end in found if end[3] is not Repeat]
    chances: dict[Ending, float] = {}
    for _, chance, ending in found:
        chances[ending] = chances.get(ending, 0.0) + chance
    return chances


def _visits(moves: list[tuple[int, int, float]], n_places: int) -> list[float]:
    """How often each place is reached on average, from place 0, by (from, to, chance) moves."""
    source, target, chance = map(np.array, zip(*moves, strict=True))
    flow: np.ndarray = np.zeros(n_places)
    flow[0] = 1
    total = flow.copy()
    for _ in range(min(MOST_ROUNDS, MOST_ROUNDS * 1000 // len(moves))):
        flow = np.bincount(target, flow[source] * chance, n_places)
        total += flow
        if (flow <= 1e-18 * total).all():
            return total.tolist()
    script.refuse(
        f"it calls {script.draw} in a loop that may never end; see that some result always fits"
    )


def alike(one: dict[Any, float], other: dict[Any, float]) -> bool:
    """Whether two distributions are the same, but for rounding."""
    return one.keys() == other.keys() and all(
        math.isclose(chance, other[key], rel_tol=1e-11) for key, chance in one.items()
    )


def _agreed(runs: list[_Run]) -> Ending:
    """The one ending of runs that drew alike and differ in their answers, or the blame for two."""
    endings = [ending for _, _, ending in runs]
    if len(set(endings)) == 1:
        return endings[0]
    cuts: dict[Hashable, int] = {}  # only a clock's answers may decide on truncation
    for path, asked, ending in runs:
        others = tuple([path[at] for at, question in asked if not question._clock])
        cuts[others] = min(cuts.get(others, NEVER), ending[1])
    usual = next((ending for ending in endings if ending[2]), None)
    if usual and len({*cuts.values()}) == 1 and not any(_differ(usual, end) for end in endings):
        return usual[0], min(cuts.values()), True, usual[3]
    # Of two runs that differ, those that part last show best which question mattered.
    partings = []
    for (path, asked, one), (other_path, _, other) in pairwise(sorted(runs, key=lambda r: r[0])):
        if one != other:
            at = next(at for at, pick in enumerate(path) if pick != other_path[at])
            question: Any = dict(asked).get(at, asked[0][1])
            partings.append(((_differ(one, other), not question._clock, at), question._labels))
    raise Needed(max(partings, key=lambda parting: parting[0])[1])


def _differ(one: Ending, other: Ending) -> bool:
    return one[0] != other[0] if one[2] == other[2] else one[3] != other[3]


def _require_same_draws(found: list[tuple[int, float, Ending]], runs: list[_Run]) -> None:
    """If answers changed what is drawn, the chances of the distinct draws sum to more than 1."""
    totals = defaultdict(list)
    for place, chance, _ in found:
        totals[place].append(chance)
    if any(math.fsum(chances) > 1 + 1e-13 for chances in totals.values()):
        questions = [question for _, asked, _ in runs for _, question in asked]
        raise Needed(min(questions, key=lambda question: bool(question._clock))._labels)
