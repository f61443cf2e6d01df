"""`collect`: recording a policy's episodes in the form that `fit` reads."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from torchtd import engines
from torchtd.algorithms.clock import Clock
from torchtd.algorithms.tables import draw
from torchtd.checks import whole
from torchtd.envs.episodes import Episodes
from torchtd.envs.given import Policy, read_policy, with_rows_for
from torchtd.envs.gym.makers import LIMIT
from torchtd.envs.gym.rollouts import rollout
from torchtd.envs.policies import normalised, sample
from torchtd.envs.resolve import ResolvedEnv, resolve
from torchtd.errors import UsageError, notice
from torchtd.ops import Memory, Value, when, where
from torchtd.ops.memory import free_memory
from torchtd.ops.rng import Purpose, learner_keys
from torchtd.results.run import Run
from torchtd.settings import SETTINGS

_LANES, _PYTHON_LANES, _STEPS_PER_LAUNCH = 1024, 16, 256
_BYTES_PER_STEP = 170  # at the peak, while the DataFrame is put together
_FAIR_SAMPLE = 256  # episodes, whose mean length can stand for that of the rest


class _Steps(NamedTuple):
    """Recorded steps, [n] each. Those of one episode are in time order."""

    episode: np.ndarray
    state: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_state: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    propensity: np.ndarray


def collect(
    env: Any,
    policy: Any = None,
    episodes: int = 1000,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    epsilon: float = 0.0,
    action_mask: bool = False,
    bins: Any = None,
    trust_model: bool = False,
    model: str = "auto",
    seed: int = 0,
    device: str = "auto",
    engine: str = "auto",
) -> pd.DataFrame:
    """Play whole episodes of a policy, and record every step.

    Args:
        env: Anything that `train` takes, or a fit, whose model is then played.
        policy: Uniform by default, or any that `solve` takes. Episodes stop at its horizon.
        episodes: How many to play.
        env_kwargs: The env's keywords, `max_episode_steps` among them.
        epsilon: The chance that a step takes any legal action in place of the policy's.
        action_mask: Whether to obey the env's action masks.
        bins: For a Box, as in `train`. A run's policy brings its own.
        trust_model: Vouches for the env's P, which is then checked.
        model: "auto", "required" or "never", as in `train`.
        seed: Selects all the random numbers.
        device: Where an env that has a model or a simulator is played.
        engine: What plays it there. All give the same log.

    Returns:
        One row for each step, with the columns episode, state, action, reward, next_state,
        terminated, truncated and propensity, which is the chance that the action had. States and
        actions are the env's own, as tuples where they have several parts.
    """
    episodes, seed = whole("episodes", episodes, 1), whole("seed", seed, 0, 2**64 - 1)
    epsilon = replace(SETTINGS["epsilon"], form="constant").checked(epsilon)
    _require_room(episodes)
    learned_on = policy.record.observations if isinstance(policy, Run) else None
    if learned_on and bins is None:
        bins = learned_on.bins
    options: dict[str, Any] = {"action_mask": action_mask, "trust_model": trust_model}
    resolved = partial(resolve, env, bins=bins, model=SETTINGS["model"].checked(model), **options)
    task = resolved(env_kwargs=env_kwargs)
    if learned_on and learned_on.bins != task.observations.bins:
        raise UsageError(f"The policy was learned with bins={learned_on.bins}. Leave bins out.")
    codec = with_rows_for(task.observations, policy, task.actions, is_policy=True)
    chances = read_policy(policy, (codec, task.actions), task.mdp)
    if chances.horizon and chances.horizon < task.episode_cap:
        task = resolved(env_kwargs={**(env_kwargs or {}), LIMIT: chances.horizon})
    task = replace(task, observations=codec.admitting())
    place, engine = engines.choose(device, engine)
    if task.in_kernel:
        recording = _simulate(task, chances, epsilon, episodes, seed, place, engine)
    else:
        recording = _play(task, chances, epsilon, episodes, seed)

    log = _gather(recording, episodes)
    log["truncated"] &= ~log["terminated"]
    if not task.time_limit and (cut := (np.bincount(log["episode"]) >= task.episode_cap).sum()):
        notice(f"{cut:,} episodes were truncated; none may exceed {task.episode_cap:,} steps.")
    for name in ("state", "action", "next_state"):
        log[name] = (task.actions if name == "action" else task.observations).labels(log[name])
    return pd.DataFrame(log, copy=False)


def _gather(recording: Iterator[_Steps], episodes: int) -> dict[str, np.ndarray]:
    """The columns, in the order of the episodes. It stops once it is clear that they won't fit."""
    chunks, steps, begun, room = [], 0, 0, _room()
    for chunk in recording:
        chunks.append(chunk)
        steps, begun = steps + len(chunk.episode), max(begun, chunk.episode.max(initial=0) + 1)
        _require_room(steps * episodes // int(begun) if begun >= _FAIR_SAMPLE else steps, room)
    order = np.argsort(np.concatenate([chunk.episode for chunk in chunks]), kind="stable")
    columns = (np.concatenate(parts)[order] for parts in zip(*chunks, strict=True))
    return dict(zip(_Steps._fields, columns, strict=True))


def _room() -> int:
    return free_memory(torch.device("cpu")) // _BYTES_PER_STEP


def _require_room(steps: int, room: int | None = None) -> None:
    if steps > (room := room or _room()):
        raise UsageError(
            f"These episodes would take {steps:,} steps or more, and there is memory for {room:,}. "
            "Ask for fewer, or shorten them with max_episode_steps in env_kwargs."
        )


def _simulate(
    env: ResolvedEnv,
    chances: Policy,
    epsilon: float,
    episodes: int,
    seed: int,
    device: torch.device,
    engine: str,
) -> Iterator[_Steps]:
    """In a kernel. Learner i plays episodes i, i + `lanes`, and so on."""
    lanes = min(episodes, (env.simulator and env.simulator.n_learners) or _LANES)
    memory = Memory(lanes, device, torch.float64)
    clock = Clock(memory, learner_keys(seed, 0, lanes), "episodes")
    loop, (_, n_rows, n_actions) = Episodes(env, memory), chances.by_step.shape
    policy = memory.shared(chances.by_step.reshape(-1, n_actions), torch.float64)
    tape = memory.table("tape", _STEPS_PER_LAUNCH, len(_Steps._fields), torch.float64)
    my = memory.registers(length=torch.int32, propensity=torch.float64)
    given = memory.given(torch.int64, lane=np.arange(lanes), lanes=lanes, episodes=episodes)
    exploring = memory.given(torch.float64, epsilon=epsilon)

    def act(row: Value) -> Value:
        row = clock.now.age * n_rows + row if chances.horizon else row
        own, legal = policy[row], loop.dynamics.legal()
        uniform: Any = 1 / own.width if legal is None else legal / legal.sum()
        if legal is not None and not env.mdp:  # a model's policy is already within its masks
            own = where((own * legal).sum() > 0, own * legal / (own * legal).sum(), uniform)
        mixed = (1 - exploring.epsilon) * own + exploring.epsilon * uniform
        action = draw(mixed, clock.draws.uniform(Purpose.CHOOSE))
        my.propensity = mixed[action]
        return action

    def step() -> Value:
        episode = given.lane + given.lanes * clock.position
        active = episode < given.episodes
        with when(active):
            step = loop.play(clock, act)
            for column, entry in enumerate([episode, *step, my.propensity]):
                tape[my.length, column] = entry
            my.length += 1
            clock.tick(step.terminated | step.truncated)
        return active

    kernel = engines.build_kernel(step, memory, engine)
    kinds = np.int32, np.int32, np.int32, np.float64, np.int32, bool, bool, np.float64
    while True:
        my["length"].zero_()
        kernel(_STEPS_PER_LAUNCH)
        loop.dynamics.check()
        written = np.arange(_STEPS_PER_LAUNCH) < my["length"].cpu().numpy()[:, None]
        rows = tape.tensor.cpu().numpy()[written]
        yield _Steps(*(column.astype(kind) for column, kind in zip(rows.T, kinds, strict=True)))
        if not written[:, -1].any():
            return


def _play(
    env: ResolvedEnv, chances: Policy, epsilon: float, episodes: int, seed: int
) -> Iterator[_Steps]:
    """In the env itself. Each copy has its own quota, so that short episodes are not favoured."""
    lanes = env.n_envs or min(episodes, 1 if env.alone else _PYTHON_LANES)
    lane, generator = np.arange(lanes), np.random.default_rng(seed)
    episode, age, propensity = lane.copy(), np.zeros(lanes, int), np.zeros(lanes)

    def choose(state: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
        own = normalised(chances.at(age, state), legal)
        uniform, explores = normalised(0 * own, legal), generator.random((lanes, 1)) < epsilon
        action = sample(np.where(explores, uniform, own), None, generator.random(lanes))
        propensity[:] = ((1 - epsilon) * own + epsilon * uniform)[lane, action]
        return action

    seeds, quota = (learner_keys(seed, 0, lanes) >> 1).tolist(), -((lane - episodes) // lanes)
    for playing, state, action, step in rollout(env, choose, seeds, quota):
        outcome = step.reward, step.next_state, step.terminated, step.truncated, propensity
        yield _Steps(*(column[playing] for column in (episode, state, action, *outcome)))
        ended = playing & (step.terminated | step.truncated)
        episode += lanes * ended
        age[:] = np.where(ended, 0, age + playing)
