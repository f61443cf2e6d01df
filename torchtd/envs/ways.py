"""Choosing how an env is run: by a known model or simulator, by extraction, or by stepping."""

import copy
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import VectorEnv

from torchtd.envs.finite.mdp import MDP
from torchtd.envs.gym import outside, trust
from torchtd.envs.gym.dialects import dialect_of
from torchtd.envs.gym.generators import is_alone, undisturbed
from torchtd.envs.gym.makers import MakeEnv, digest, spare
from torchtd.envs.gym.masks import NO_MASK
from torchtd.envs.gym.sharing import copies_share_state
from torchtd.envs.gym.trust import Known
from torchtd.envs.gym.validation import Mismatch, check_model
from torchtd.envs.gym.variation import sample_copies
from torchtd.envs.met import MetCodec, codec_for
from torchtd.envs.resolved import ResolvedEnv
from torchtd.envs.spaces import Codec, action_codec
from torchtd.errors import UsageError
from torchtd.user_code import is_built_in

_NEVER, _COPIES_DIFFER = 'model is "never"', "each copy of it has a model of its own"
# The check is the only evidence for a P that is vouched for, so it is a long one.
VOUCHED_STEPS_PER_PAIR, FEWEST_VOUCHED_STEPS, MOST_VOUCHED_STEPS = 100, 100_000, 300_000


class Wishes(NamedTuple):
    """The keywords of `resolve`."""

    bins: Any
    action_mask: bool
    trust_model: bool
    model: str
    most_rows: int
    tabular: bool
    progress: bool

    def allow(self, known: Known) -> bool:
        """Whether a model or simulator can stand in for its env."""
        has_mask = known.restricted or getattr(known, "advised", None) is not None
        return self.model != "never" and (has_mask or not self.action_mask)


def of_maker(
    name: str | None, make_env: MakeEnv, wishes: Wishes, repeatable: bool = False
) -> ResolvedEnv:
    """A `repeatable` maker is known to make the same env each time."""
    never = wishes.model == "never"
    with undisturbed(), spare(make_env()) as env:
        name, signature = name or outside.name_of(env), digest(outside.signature_of(env))
        known, reason = trust.model_of(env, wishes.trust_model and not never, wishes.action_mask)
        differs = False
        if known and not (never or repeatable):
            copies = sample_copies(make_env, fewest=1)
            differs = not trust.all_have(known, copies, wishes.trust_model)
        if known and not differs and wishes.allow(known):
            if reason == trust.VOUCHED:
                reason += (
                    f", which agreed with {_check_vouched(known, make_env):,} steps of the env"
                )
            real = known.fresh if isinstance(env.unwrapped, MDP) else make_env
            found = of_known(name, known, real, reason, wishes)
        else:
            if known:
                reason = _COPIES_DIFFER if differs else trust.NO_MASKS_IN_MODEL
            found = _stepped(name, env, make_env, _NEVER if never else reason, wishes, known)
    if not (found.in_kernel or never or differs):
        found = _extracted(found, wishes, repeatable)
    if not found.in_kernel and copies_share_state(found):
        reason = f"{found.reason}. It runs one at a time, because its copies share their state"
        found = replace(found, reason=reason, alone=True, defaults={**found.defaults, "n_envs": 1})
    return found if found.simulator else replace(found, signature=signature)


def _check_vouched(mdp: Any, make_env: MakeEnv) -> int:
    steps = max(VOUCHED_STEPS_PER_PAIR * mdp.legal.size, FEWEST_VOUCHED_STEPS)
    try:
        return check_model(mdp, make_env, min(steps, MOST_VOUCHED_STEPS))
    except Mismatch as mismatch:
        raise UsageError(
            f"The env's P is not what its step and reset do: {mismatch}. Correct P and "
            "initial_state_distrib, or leave out trust_model to learn from the env itself."
        ) from mismatch


def of_known(
    name: str, known: Known, make_env: MakeEnv, reason: str, wishes: Wishes
) -> ResolvedEnv:
    bins, defaults = _bins_and_defaults(known, wishes)
    mdp, simulator, signature = None, None, ""
    if isinstance(known, MDP):
        mdp = known.masked() if wishes.action_mask else known
        observations, actions, n_learners = mdp.observations, mdp.actions, _own_mdps(mdp)
        if bins is not None and codec_for(mdp.observation_space, bins).bins != observations.bins:
            raise UsageError("This model's observations already have their rows. Leave bins out.")
    else:
        # A copy, since a run is scored later, and the user may have edited theirs by then.
        simulator, n_learners = copy.deepcopy(known), known.n_learners
        from torchtd.envs.simulated.signature import TRANSCRIBED

        actions = action_codec(known.action_space)
        signature = digest(trust.fingerprint(known)) + ("" if is_built_in(known) else TRANSCRIBED)
        observations = Codec(known.observation_space, bins) if wishes.tabular else actions
    return ResolvedEnv(
        name,
        mdp,
        reason,
        observations,
        actions,
        known.time_limit,
        simulator=simulator,
        action_mask=wishes.action_mask,
        masked=known.restricted or wishes.action_mask,
        signature=signature,
        make_env=make_env,
        defaults=defaults | ({"n_envs": n_learners} if n_learners else {}),
    )


def of_vector_env(envs: VectorEnv, wishes: Wishes) -> ResolvedEnv:
    own = getattr(envs.unwrapped, "resolved", None)  # what `make_vec` made it from
    if envs.unwrapped is envs and isinstance(own, ResolvedEnv) and wishes.model != "never":
        known = own.mdp or own.simulator
        assert known and own.make_env
        if not wishes.allow(known):
            raise UsageError(NO_MASK)
        wishes = wishes._replace(action_mask=wishes.action_mask or own.action_mask)
        found = of_known(own.name, known, own.make_env, own.reason, wishes)
        return replace(
            found, n_envs=envs.num_envs, signature=own.signature, extracted=own.extracted
        )
    observations = codec_for(envs.single_observation_space, wishes.bins, wishes.most_rows)
    with undisturbed():
        found = outside.of_vector_env(envs, observations, wishes.action_mask)
    if not isinstance(own, ResolvedEnv):
        return found
    masked = found.masked or own.masked
    return replace(found, name=own.name, time_limit=own.time_limit, masked=masked)


def _stepped(
    name: str,
    env: gymnasium.Env,
    make_env: MakeEnv,
    reason: str,
    wishes: Wishes,
    known: "Known | None",
) -> ResolvedEnv:
    """`env` is a spare one of those that `make_env` makes."""
    if isinstance(env.unwrapped, MDP) and _own_mdps(env.unwrapped):
        if known and wishes.model != "never":  # only the wish for a mask kept it from its model
            raise UsageError(NO_MASK)
        raise UsageError("Each learner has its own MDP here, so it cannot be stepped or wrapped.")
    bins, defaults = _bins_and_defaults(known, wishes)
    actions = action_codec(env.action_space)
    observations = codec_for(env.observation_space, bins, wishes.most_rows)
    masked = wishes.action_mask or outside.has_illegal_actions(env)
    with ExitStack() as stack:
        if not is_alone():  # so that the probe takes no draws from another thread
            from torchtd.envs.gym.extraction.probing import unnoticed

            stack.enter_context(unnoticed(env))
        dialect = dialect_of(env, actions, masked)
    observations.encode_one(dialect.observation)  # so that a continuous one is refused at once
    return ResolvedEnv(
        name,
        None,
        reason,
        observations,
        actions,
        trust.time_limit_of(env),
        action_mask=wishes.action_mask,
        masked=masked,
        seed_limit=dialect.seed_limit,
        make_env=lambda *mode: dialect.adapt(make_env(*mode)),
        defaults={key: value for key, value in defaults.items() if key not in ("n_envs", "steps")},
    )


def _extracted(stepped: ResolvedEnv, wishes: Wishes, repeatable: bool) -> ResolvedEnv:
    """With the model that its code yields, if it does."""
    from torchtd.envs.gym.extraction import NotExtractable, extract

    assert stepped.make_env
    codec = stepped.observations
    try:
        mdp, notes = extract(
            stepped.make_env,
            observations=codec.admitting(grows=False) if isinstance(codec, MetCodec) else codec,
            actions=stepped.actions,
            masked=stepped.masked,
            required=wishes.model == "required",
            repeatable=repeatable,
            progress=wishes.progress,
        )
    except NotExtractable as error:
        return replace(stepped, reason=", and ".join(filter(None, [stepped.reason, str(error)])))
    mdp = mdp.changed(observations=mdp.observations.frozen())
    return replace(
        stepped,
        mdp=mdp,
        reason="; ".join(["it was extracted from the env's code", *notes]),
        observations=mdp.observations,
        time_limit=mdp.time_limit,
        extracted=True,
    )


def _bins_and_defaults(known: "Known | None", wishes: Wishes) -> tuple[Any, dict[str, Any]]:
    """A simulator's settings go with its bins, so neither applies where the user gives bins."""
    if known is None or isinstance(known, MDP) or wishes.bins is not None:
        return wishes.bins, {}
    return known.bins, dict(known.defaults)


def _own_mdps(mdp: MDP) -> int | None:
    """How many learners have MDPs of their own, if any do."""
    return len(mdp.timelines) if mdp.timelines and len(mdp.timelines) > 1 else None
