"""What can be told of an env, or of a user's vector env, without a model."""

from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from torchtd.envs.gym import trust
from torchtd.envs.gym.copies import require_distinct
from torchtd.envs.gym.dialects import dialect_of, reuses_arrays, seeded
from torchtd.envs.gym.makers import LIMIT, digest, spare
from torchtd.envs.gym.masks import KEY
from torchtd.envs.gym.transitions import autoreset_mode, by_key
from torchtd.envs.resolved import ResolvedEnv
from torchtd.envs.spaces import Codec, action_codec
from torchtd.errors import UsageError
from torchtd.user_code import explain

_MAKE_IT = "Give the function that makes one env in its place"


def of_vector_env(envs: VectorEnv, observations: Codec, action_mask: bool) -> ResolvedEnv:
    core, mode, actions = (
        envs.unwrapped,
        autoreset_mode(envs),
        action_codec(envs.single_action_space),
    )
    # A plain SyncVectorEnv's envs are stepped directly, and their observations read at once.
    resets_first = mode is AutoresetMode.SAME_STEP and type(envs) is not SyncVectorEnv
    copies: list[gymnasium.Env] = []
    seed_limit = None
    if isinstance(core, SyncVectorEnv):
        copies = core.envs
        require_distinct(copies)
    elif isinstance(core, AsyncVectorEnv):
        # An error in a worker, even a missing attribute, would shut it down.
        for make in core.env_fns:
            with spare(make()) as sample:
                copies.append(sample)
                if seed_limit is None:
                    seed_limit = _probe_sample(sample, action_mask, core is envs, resets_first)
    seed_limit = seed_limit or seeded(envs)[0]
    masked = action_mask or (bool(copies) and all(map(has_illegal_actions, copies)))
    if action_mask and KEY not in by_key(envs.reset()[1]):
        raise UsageError(
            f'action_mask=True needs info["{KEY}"], which this VectorEnv does not give. {_MAKE_IT}.'
        )
    if resets_first and isinstance(core, SyncVectorEnv):
        require_final_observations(copies[0], masked)
    limits = [trust.time_limit_of(env) or 0 for env in copies] or [getattr(core, LIMIT, 0) or 0]
    signature = signature_of(copies[0] if copies else core)
    return ResolvedEnv(
        name_of(copies[0] if copies else core),
        None,
        "it is your own VectorEnv",
        observations,
        actions,
        max(limits) if all(limits) else None,
        action_mask=action_mask,
        masked=masked,
        n_envs=envs.num_envs,
        seed_limit=seed_limit,
        signature=digest(signature if core is envs else [repr(envs), signature]),
        vector_env=envs,
    )


def _probe_sample(env: gymnasium.Env, action_mask: bool, is_bare: bool, resets_first: bool) -> int:
    """Check an env like those in an AsyncVectorEnv's workers, and return the limit on its seeds."""
    masked = action_mask or has_illegal_actions(env)
    # Where only a wrapper of the vector env gives the masks, no action is known to be legal here.
    can_step = is_bare or not masked or KEY in env.reset()[1]
    if can_step and dialect_of(env, action_codec(env.action_space), masked).old_api:
        raise UsageError(f"This VectorEnv's envs have the older reset or step. {_MAKE_IT}.")
    if resets_first:
        require_final_observations(env, masked)
    return seeded(env)[0]


def require_final_observations(env: gymnasium.Env, masked: bool) -> None:
    """Refuse an env whose episodes' last observations Gymnasium would lose under SAME_STEP."""
    if isinstance(env.observation_space, Discrete):  # a number cannot be overwritten
        return
    remedy = "Use another autoreset_mode, or give train the function that makes one env."
    try:
        reuses = reuses_arrays(env, masked)
    except Exception as error:
        raise UsageError(
            "Under SAME_STEP one of these envs is tried first, to see that its reset keeps the "
            f"last observation, and that failed. {remedy} {explain(error)}"
        ) from error
    if reuses:
        raise UsageError(
            "These envs' reset overwrites the observation that step returned, so under SAME_STEP "
            f"each episode's last is lost. {remedy}"
        )


def has_illegal_actions(env: Any) -> bool:
    return trust.is_own(env.unwrapped) and env.unwrapped.restricted


def signature_of(env: Any) -> list[Any]:
    spec = env.unwrapped.spec
    try:
        text = str(env)
    except Exception:  # its own __str__ may draw a board that only `reset` sets up
        text = ""
    return [type(env).__name__, text, spec.kwargs if isinstance(spec, EnvSpec) else None]


def name_of(env: Any) -> str:
    base = env.unwrapped
    return base.spec.id if isinstance(base.spec, EnvSpec) else type(base).__name__
