"""A policy acting, in the terminal or as a GIF from the env's own renderer."""

import copy
import io
import sys
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from PIL import Image

from torchtd import checks
from torchtd.envs.finite.mdp import MDP
from torchtd.envs.given import Policy, read_policy, with_rows_for
from torchtd.envs.gym.makers import LIMIT, keywords_of, spare
from torchtd.envs.gym.rollouts import Choose, rollout
from torchtd.envs.policies import sample
from torchtd.envs.resolve import ResolvedEnv, env_of, resolve
from torchtd.envs.spaces import Codec
from torchtd.errors import UsageError, notice
from torchtd.files import PathLike, creating, unused_path
from torchtd.results.run import Run

MOST_FRAMES = 2000  # Pillow holds all of a GIF's frames in memory
_CLEAR = "\x1b[H\x1b[J"


class Moment(NamedTuple):
    """Where an episode stands: at its start, or after a step."""

    episode: int
    steps: int
    observation: Any
    action: Any  # the one that led here
    episode_return: float
    ending: str | None  # terminated, truncated, loops or cut short


Scene = tuple[Moment, Any]  # with what the env rendered then


def play(
    run: Any,
    *,
    gif: PathLike | None = None,
    episodes: int = 1,
    learner: int | None = None,
    seed: int = 0,
    max_steps: int = 500,
    env: Any = None,
) -> list[Moment]:
    """Show a policy acting in the real env: a run's greedy one, or the one that it evaluated.

    Args:
        run: What `train` or `load` returned. With `env`, any policy that `solve` takes.
        gif: A new file for a GIF from the env's own renderer. Without it, the steps are printed.
        episodes: How many to play.
        learner: Whose policy, by row. By default the best learner's.
        seed: For the env.
        max_steps: The steps after which an episode is stopped.
        env: The run's env again, if it is code of your own, which a run never keeps. Without it,
            a run that has a model plays in that.

    Returns:
        Each episode's last moment.
    """
    episodes = checks.whole("episodes", episodes, 1)
    max_steps = checks.whole("max_steps", max_steps, 1)
    seed = checks.whole("seed", seed, 0, 2**64 - 1)
    if gif is not None and unused_path(gif).suffix.lower() != ".gif":
        raise UsageError(f"The GIF's name must end in .gif, and {gif} does not.")
    if isinstance(run, Run):
        if learner is None:
            learner = run.best_learner if run.record.policy is None else 0
        learner = checks.whole("learner", learner, 0, run.n_envs - 1)
        real, mdp, evaluated = _real_env(run, env, learner), run.mdp, run.record.policy
        policy = None if evaluated is None else Policy(evaluated[None])
    elif env is None:
        raise UsageError("play takes one run, or else a policy and an env.")
    else:
        real = resolve(env)
        real = replace(real, observations=with_rows_for(real.observations, run, real.actions, True))
        policy, mdp = read_policy(run, (real.observations, real.actions), real.mdp), None
        max_steps = min(max_steps, policy.horizon or max_steps)
    if real.make_env is None:
        raise UsageError("Playing takes one env. Give a function that makes it, not a VectorEnv.")
    with spare(real.make_env()) as probe:
        modes = probe.metadata.get("render_modes") or probe.metadata.get("render.modes", [])
    if gif is not None and "rgb_array" not in modes:
        raise UsageError(f"{real.name} draws no pictures. Leave out gif to see it as text.")
    mode = "rgb_array" if gif is not None else "ansi" if "ansi" in modes else None
    certain = policy is None and _is_deterministic(mdp)
    stage = _Stage(real.make_env(mode), real.observations, certain, episodes, max_steps)
    generator = np.random.default_rng([seed, 1])  # not the env's stream

    def choose(state: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
        if policy:
            return sample(policy.at(stage.now.steps, state), legal, generator.random(1))
        action = run.policy(stage.now.observation, learner, None if legal is None else legal[0])
        return real.actions.encode_each([action])

    with closing(_act(choose, real, stage, seed)) as scenes:
        return _print(stage, scenes) if gif is None else _film(stage, scenes, Path(gif))


def _is_deterministic(mdp: MDP | None) -> bool:
    """Whether nothing is hidden or left to chance, so that a second visit proves a loop."""
    if mdp is None or mdp.row is not None or mdp.timelines:
        return False
    return len(mdp.probability) == mdp.legal.sum()


def _real_env(run: Run, env: Any, learner: int) -> ResolvedEnv:
    record, settings = run.record, run.settings
    names_code = ":" in str(record.env_id)
    if env is None and record.env_id in gymnasium.registry and not names_code:
        env = record.env_id
    only_in_model = record.mdp and (record.mdp.timelines or settings.start is not None)
    if record.mdp and (only_in_model or (env is None and not names_code)):
        steps = int(run.results["steps"][learner])
        return resolve(record.mdp.at(settings.first_learner + learner, steps - 1))
    if env is None:
        raise UsageError(
            f"This run's env, {record.env_id or settings.env!r}, is code, which a saved run "
            "never loads. Give it as env again (--env file.py:Name)."
        )
    kwargs = dict(settings.env_kwargs or {})
    if isinstance(env, gymnasium.Env):  # it has been given the others
        kwargs = {key: kwargs[key] for key in kwargs.keys() & {LIMIT}}
    real = env_of(settings.replace(env=env, env_kwargs=kwargs, model="never"))
    for ours, theirs in (record.observations, real.observations), (record.actions, real.actions):
        if not ours.same_space(theirs):
            raise UsageError(
                f"{real.name} has {theirs.space} where the run has {ours.space}. Give the env "
                f"that it was trained on, {settings.env}."
            )
    return replace(real, observations=record.observations)


class _Stage(gymnasium.Wrapper):
    """Notes each moment with its picture, and ends an episode that has shown enough."""

    def __init__(
        self, env: gymnasium.Env, observations: Codec, certain: bool, episodes: int, max_steps: int
    ) -> None:
        """If the env and the policy are `certain`, an episode ends when it repeats a state."""
        super().__init__(env)
        self.episodes, self.scenes = episodes, deque[Scene]()
        self.now = Moment(0, 0, None, None, 0.0, None)
        self._max_steps, self._row = max_steps, observations.encode_one
        self._certain, self._visited = certain, set[int]()

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        self._visited.clear()
        self._note(Moment(self.now.episode + 1, 0, observation, None, 0.0, None))
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        endings = {
            "terminated": terminated,
            "truncated": truncated,
            "loops": self._certain and self._row(observation) in self._visited,
            "cut short": self.now.steps + 1 >= self._max_steps,
        }
        ending = next((name for name, holds in endings.items() if holds), None)
        total = self.now.episode_return + checks.array("A reward", reward).item()
        self._note(Moment(self.now.episode, self.now.steps + 1, observation, action, total, ending))
        return observation, reward, terminated, ending is not None, info

    def render(self) -> Any:
        base: Any = self.unwrapped
        is_older = "mode" in keywords_of(base.render)[0]
        shown: Any = base.render(mode=self.render_mode) if is_older else self.env.render()
        return shown.getvalue() if isinstance(shown, io.StringIO) else shown

    def _note(self, now: Moment) -> None:
        self.now = copy.deepcopy(now)  # an env may reuse its arrays
        self._visited.add(self._row(now.observation))
        if now.episode <= self.episodes:
            self.scenes.append((self.now, copy.copy(self.render()) if self.render_mode else None))


def _act(
    choose: Choose, real: ResolvedEnv, stage: _Stage, seed: int
) -> Generator[Scene, None, None]:
    staged = replace(real, make_env=lambda: stage)
    with closing(rollout(staged, choose, [seed], np.array([stage.episodes]))) as moves:
        for _ in moves:
            while stage.scenes:
                yield stage.scenes.popleft()


def _print(env: gymnasium.Env, scenes: Iterator[Scene]) -> list[Moment]:
    ends, animated = [], sys.stdout.isatty() and env.render_mode
    for now, text in scenes:
        if text is not None:
            print(f"{_CLEAR if animated else ''}{str(text).rstrip()}")
        acted = f"action {now.action}, " if now.steps else ""
        print(
            f"episode {now.episode}, step {now.steps}: {acted}observation {now.observation}, "
            f"return {now.episode_return:g}",
            flush=True,
        )
        if now.ending:
            ends.append(now)
        if animated:
            time.sleep(_seconds(env, now))
    return ends


def _film(env: gymnasium.Env, scenes: Iterator[Scene], path: Path) -> list[Moment]:
    frames: list[Image.Image] = []
    ends, milliseconds = [], []
    for now, picture in scenes:
        if len(frames) == MOST_FRAMES:
            notice(f"The GIF stops at {MOST_FRAMES:,} frames, in episode {now.episode}.")
            break
        pixels = np.asarray(picture)
        if pixels.ndim not in (2, 3):
            raise UsageError(f"For a GIF, the env's render must return pixels, not {picture!r}.")
        is_fraction = pixels.dtype.kind == "f" and pixels.max() <= 1
        frame = Image.fromarray((pixels * 255 if is_fraction else pixels).astype(np.uint8))
        frames.append(frame.quantize(method=Image.Quantize.FASTOCTREE))
        milliseconds.append(1000 * _seconds(env, now))
        if now.ending:
            ends.append(now)
    first, *rest = frames
    with creating(path) as partial:
        first.save(partial, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)
    return ends


def _seconds(env: gymnasium.Env, now: Moment) -> float:
    """How long a frame stays. Browsers slow down a GIF that asks for more than 50 a second."""
    return 1.0 if now.ending else 1 / min(env.metadata.get("render_fps") or 4, 50)
