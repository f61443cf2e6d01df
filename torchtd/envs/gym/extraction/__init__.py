"""The exact model of a plain Python env, found by walking every way its draws can fall.

`survey` finds all that the env's code can reach, and `standins` take the place of its generators
and of the outside world. A `world` saves and restores its state, and `calls` gives the distribution
of one call from there. A `walk` does so for every state, assuming that no attribute changes or
matters; `attempts` drops each assumption that fails and walks again. The real env then has the last
word, in `validation`, which shares none of this machinery.
"""

import threading
import time
from collections.abc import Hashable
from typing import NamedTuple

import gymnasium
import numpy as np
from tqdm import tqdm

from torchtd.envs.finite.mdp import MDP
from torchtd.envs.gym.extraction.attempts import exact_graph
from torchtd.envs.gym.extraction.effort import Effort
from torchtd.envs.gym.extraction.model import Graph, assemble
from torchtd.envs.gym.extraction.probing import leaving_no_trace
from torchtd.envs.gym.extraction.script import SIMULATE, Refusal, Signal, Unnamed, script
from torchtd.envs.gym.extraction.survey import Survey
from torchtd.envs.gym.extraction.walk import Job
from torchtd.envs.gym.extraction.wrapping import unwrapped
from torchtd.envs.gym.generators import undisturbed
from torchtd.envs.gym.makers import MakeEnv, spare
from torchtd.envs.gym.validation import Mismatch, check_model
from torchtd.envs.gym.variation import sample_copies
from torchtd.envs.spaces import Codec
from torchtd.errors import UsageError

CACHE_SIZE, MOST_CACHED_OUTCOMES = 8, 2_000_000
# The check takes a step for each state and action, and more for outcomes that are random.
FEWEST_STEPS, STEPS_PER_RANDOM_OUTCOME, MOST_FOR_FREQUENCIES = 500, 30, 10_000
CHECK_SECONDS = 2.0  # only for costly steps: it has this, and as long as the walk took
# By all the code and data that an env can reach: its checked graph, or why it has none.
_walked: dict[Hashable, Graph | str] = {}


class NotExtractable(Exception):
    """The env must be stepped. The message is a clause that says why, and what to do."""


class Extracted(NamedTuple):
    mdp: MDP
    notes: tuple[str, ...]  # clauses on what a user of the model should know


class _Request(NamedTuple):
    """The arguments of `extract`."""

    make_env: MakeEnv
    observations: Codec
    actions: Codec
    masked: bool
    required: bool
    repeatable: bool
    progress: bool


def extract(
    make_env: MakeEnv,
    *,
    observations: Codec,
    actions: Codec,
    masked: bool = False,
    required: bool = False,
    repeatable: bool = False,
    progress: bool = False,
) -> Extracted:
    """The model of the envs that `make_env` makes. It raises NotExtractable if that is not exact.

    If `masked`, only the actions in `info["action_mask"]` are legal. If `required`, the work is
    limited by memory alone. `repeatable` vouches that all the envs are made alike.
    """
    request = _Request(make_env, observations, actions, masked, required, repeatable, progress)
    with script.lock, undisturbed():
        try:
            try:
                return _extract(request, indirect=False)
            except Unnamed:
                return _extract(request, indirect=True)
        except (Refusal, UsageError) as refusal:
            raise NotExtractable(str(refusal).rstrip(".")) from None
        except (Signal, Exception) as error:  # stepping is always right
            raise NotExtractable(f"it could not be examined ({error!r}); {SIMULATE}") from error
        finally:
            script.pending.clear()


def _extract(request: _Request, indirect: bool) -> Extracted:
    make_env, observations, actions, masked, required, repeatable, progress = request
    # These come first, since making a copy may change a global that the last one uses.
    others = () if repeatable else sample_copies(make_env, fewest=1)
    records = [unwrapped(other, indirect)[2].record for other in others]
    with spare(_made_without_threads(make_env)) as made:
        env, limit, survey = unwrapped(made, indirect)
        varying = set().union(*map(survey.differences, records))
        # Gymnasium's wrappers pass these to `reset`, in place of the env's own defaults.
        keywords = {} if env is made else dict.fromkeys(("seed", "options"))
        seen = [(label, *own) for label, own in survey.record.items() if label not in varying]
        spaces = repr((observations.space, observations.bins, actions.space))
        key = tuple(seen), frozenset(varying), spaces, masked, required, limit, bool(keywords)
        if isinstance(graph := _walked.get(key), str):
            raise Refusal(graph)
        if graph:
            return Extracted(*assemble(graph, observations, actions))
        try:
            began, values = time.thread_time(), [*map(actions.decode_one, range(actions.size))]
            with _bar(progress) as bar:
                job = Job(env, keywords, observations, values, masked, limit, Effort(required, bar))
                graph = exact_graph(job, survey, varying)
            found = Extracted(*assemble(graph, observations, actions))
            _check(found.mdp, make_env, survey, masked, time.thread_time() - began)
        except Refusal as refusal:
            if not required:  # another time there may be more memory
                _remember(key, str(refusal))
            raise
    _remember(key, graph)
    return found


def _made_without_threads(make_env: MakeEnv) -> gymnasium.Env:
    for _ in range(2):  # as the first new thread may have been someone else's
        threads, env = {*threading.enumerate()}, make_env()
        if threads.issuperset(threading.enumerate()):
            return env
        with spare(env):  # closes it
            pass
    raise Refusal("it starts a thread, which may change it at any time; do the work in step")


def _check(mdp: MDP, make_env: MakeEnv, survey: Survey, masked: bool, seconds: float) -> None:
    counts = np.diff(mdp.first)
    n_noisy = 0 if mdp.reward_std is None else np.count_nonzero(mdp.reward_std)
    n_random = counts[counts > 1].sum() + n_noisy
    for_frequencies = min(STEPS_PER_RANDOM_OUTCOME * n_random, MOST_FOR_FREQUENCIES)
    steps = FEWEST_STEPS + max(mdp.legal.sum(), for_frequencies)
    try:
        with leaving_no_trace(survey) as quietly:
            check_model(
                mdp,
                make_env,
                steps,
                masked=masked,
                seconds=CHECK_SECONDS + seconds,
                around=quietly,
            )
    except Mismatch as mismatch:
        raise Refusal(
            f"the model found in its code failed the check: {mismatch}; if it reseeds or shares a "
            "seed, use only self.np_random, and otherwise keep its state in plain attributes"
        ) from None


def _remember(key: Hashable, graph: Graph | str) -> None:
    sizes = [len(each.node) for each in _walked.values() if isinstance(each, Graph)]
    if sum(sizes) > MOST_CACHED_OUTCOMES:
        _walked.clear()
    elif len(_walked) >= CACHE_SIZE:
        del _walked[next(iter(_walked))]
    _walked[key] = graph


def _bar(progress: bool) -> tqdm:
    # With disable=None, tqdm draws only on a terminal.
    shape = {"unit": " outcomes", "unit_scale": True, "delay": 1, "leave": False}
    return tqdm(desc="Extracting the model", disable=None if progress else True, **shape)
