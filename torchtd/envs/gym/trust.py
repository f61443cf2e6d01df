"""Deciding whether an env's model or simulator is the env, and reading it where it is."""

import inspect
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.spaces import Discrete

from torchtd.envs.finite import outcomes
from torchtd.envs.finite.blackjack import blackjack
from torchtd.envs.finite.grids import UP_RIGHT_DOWN_LEFT, Grid
from torchtd.envs.finite.mdp import MDP
from torchtd.envs.spaces import Codec
from torchtd.errors import UsageError

if TYPE_CHECKING:
    from torchtd.envs.simulator import Simulator

Known: TypeAlias = "MDP | Simulator"
TRANSPARENT_WRAPPERS = (
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.HumanRendering,
)
TAXI = "gymnasium.envs.toy_text.taxi:TaxiEnv"
LAKE = "gymnasium.envs.toy_text.frozen_lake:FrozenLakeEnv"
CLIFF = "gymnasium.envs.toy_text.cliffwalking:CliffWalkingEnv"
BLACKJACK = "gymnasium.envs.toy_text.blackjack:BlackjackEnv"
TOY_TEXT = (TAXI, LAKE, CLIFF, BLACKJACK)
CLASSIC = (
    "gymnasium.envs.classic_control.acrobot:AcrobotEnv",
    "gymnasium.envs.classic_control.cartpole:CartPoleEnv",
    "gymnasium.envs.classic_control.mountain_car:MountainCarEnv",
)
OWN_MDP, OWN_SIMULATOR = OWN = f"{MDP.__module__}:MDP", "torchtd.envs.simulator:Simulator"
NO_MASKS_IN_MODEL = "its action masks are not in its model"
_GYMNASIUM = os.path.dirname(gymnasium.__file__) + os.sep
VOUCHED = "you vouched for its P"
_DECK = [*range(1, 11), 10, 10, 10]


def layers(env: Any) -> list[Any]:
    """The wrappers from the outside in, then the env itself."""
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def time_limit_of(env: gymnasium.Env) -> int | None:
    """The tightest limit in force; `spec.max_episode_steps` gives only the outermost."""
    *outer, base = layers(env)
    limits = [each._max_episode_steps for each in outer if isinstance(each, wrappers.TimeLimit)]
    if is_own(base) and base.time_limit:
        limits.append(base.time_limit)
    return min(limits, default=None)


def model_of(env: gymnasium.Env, vouched: bool, masked: bool = False) -> tuple["Known | None", str]:
    """The env's MDP or simulator if it can be trusted, and any clause on why or why not.

    `masked` says that the env's action masks apply. A model that is VOUCHED is still to be checked.
    """
    *outer, base = layers(env)
    family, limit = _family(base), time_limit_of(env)
    if not (family or hasattr(base, "P")):
        return None, ""
    if doubt := _doubt(outer, base, family):
        return None, doubt
    if family in OWN:
        own = base if base.time_limit == limit else base.with_limit(limit)
        return own, f"it is a torchtd.{family.partition(':')[2]}"
    if family in CLASSIC:
        from torchtd.envs.classic import built_in

        simulator, reason = built_in(base)
        return simulator and simulator.with_limit(limit), reason
    if family == BLACKJACK:
        return blackjack(base.sab, base.natural).with_limit(limit), "its exact model is built in"
    if family:
        return _read_table(base, family, limit), "its transition table P is known to be exact"
    if masked:  # P is not checked either, since that would take illegal actions
        return None, NO_MASKS_IN_MODEL
    if not vouched:
        return None, "its P is not known to be exact (trust_model=True vouches for it)"
    mdp = _read_table(base, "", limit)
    if mdp.restricted:
        return None, "its P leaves out some actions"
    return mdp, VOUCHED


def all_have(known: Known, copies: Iterable[gymnasium.Env], vouched: bool) -> bool:
    """Whether each copy has this same model or simulator, as one with a random map does not."""
    twins = (model_of(env, vouched)[0] for env in copies)
    return all(twin is not None and _is_same(twin, known) for twin in twins)


def _is_same(twin: Known, known: Known) -> bool:
    if not (isinstance(twin, MDP) or isinstance(known, MDP)):
        from torchtd.envs.simulated.signature import are_alike

        if are_alike(twin, known):
            return True
    return twin is known or fingerprint(twin) == fingerprint(known)


def fingerprint(known: Known) -> Any:
    if isinstance(known, MDP):
        return {name: array.tobytes() for name, array in known.to_arrays().items()}
    from torchtd.envs.simulated.signature import signature_of

    return signature_of(known), known.time_limit


def is_own(base: Any) -> bool:
    """Whether an unwrapped env is an MDP or a simulator, which has a time limit of its own."""
    return _family(base) in OWN


def is_gymnasiums(function: Any) -> bool:
    """By its code, since a patch can copy all the rest."""
    return hasattr(function, "__code__") and function.__code__.co_filename.startswith(_GYMNASIUM)


def _calls_no_patch(function: Any) -> bool:
    code, compiled = function.__code__, (type, np.ufunc, type(len))
    named = (function.__globals__.get(name) for name in code.co_names if name != code.co_name)
    called = (each for each in named if callable(each) and not isinstance(each, compiled))
    return all(is_gymnasiums(each) and _calls_no_patch(each) for each in called)


def patch_in(env: Any, family: str) -> str | None:
    """What is not as its family wrote it, in an env or its class."""
    module, _, kind = family.partition(":")
    for name in ("step", "reset", "_get_obs") if family == BLACKJACK else ("step", "reset"):
        method = getattr(env, name)
        code = getattr(method, "__code__", None)
        written = code and (code.co_filename, code.co_qualname)
        bound = inspect.isclass(env) or getattr(method, "__self__", None) is env
        own = written == (sys.modules[module].__file__, f"{kind}.{name}")
        if not (bound and own and (family == OWN_MDP or _calls_no_patch(method))):
            return f"it overrides {name}, so the model it inherits may not describe it"
    if family == BLACKJACK and sorted(sys.modules[module].deck) != _DECK:
        return "its deck is not the one that the built-in model deals from"
    return None


def _family(base: gymnasium.Env) -> str:
    """Which class with a known model or simulator this env is or inherits from, if any."""
    names = (f"{kind.__module__}:{kind.__qualname__}" for kind in type(base).__mro__)
    return next((name for name in names if name in (*TOY_TEXT, *CLASSIC, *OWN)), "")


def _doubt(outer: list[Any], base: Any, family: str) -> str | None:
    """Why the env may stray from its model. A probe can miss these, so vouching is not enough."""
    for wrapper in outer:
        untouched = is_gymnasiums(wrapper.step) and is_gymnasiums(wrapper.reset)
        patched = {"step", "reset"} & vars(wrapper).keys()
        if type(wrapper) not in TRANSPARENT_WRAPPERS or patched or not untouched:
            return f"the wrapper {type(wrapper).__name__} may change what its model describes"
    if family == TAXI and base.fickle_passenger:
        return "a fickle passenger's change of mind is not in its P"
    return None if family in ("", OWN_SIMULATOR) else patch_in(base, family)


def _read_table(base: Any, family: str, limit: int | None) -> MDP:
    states, actions = (_numbers_of(space) for space in (base.observation_space, base.action_space))
    table = outcomes.from_table(base.P, states, actions)
    observations = Codec(base.observation_space)
    start = getattr(base, "initial_state_distrib", None)
    if start is None:
        starts = {observations.encode_one(base.reset(seed=seed)[0]) for seed in range(100)}
        if len(starts) > 1:
            raise UsageError(
                "The env starts in several states, and P does not say how often. Give it "
                "initial_state_distrib, one probability for each state, or leave out trust_model."
            )
        start = starts.pop()
    masks = [base.action_mask(state) for state in states] if family == TAXI else None
    return MDP.assemble(
        table,
        start,
        limit,
        grid=_grid(base, family),
        advised=masks and np.array(masks, bool),
        observations=observations,
        actions=Codec(base.action_space),
    )


def _numbers_of(space: gymnasium.Space) -> range:
    if not isinstance(space, Discrete):
        raise UsageError(f"P needs Discrete spaces, and this is {space}; leave out trust_model.")
    return range(int(space.start), int(space.start) + int(space.n))


def _grid(base: Any, family: str) -> Grid | None:
    if family == LAKE:
        letters = np.where(np.isin(base.desc, [b"S", b"G", b"H"]), base.desc, b".")
        moves = UP_RIGHT_DOWN_LEFT[::-1]
    elif family == CLIFF:
        letters, moves = np.where(base._cliff, b"C", b"."), UP_RIGHT_DOWN_LEFT
        letters.flat[base.start_state_index], letters[-1, -1] = b"S", b"G"
    else:
        return None
    cells = tuple(row.tobytes().decode() for row in letters)
    return Grid(cells, moves) if letters.size == base.observation_space.n else None
