"""Checking a model against the real env, whatever way the model was found.

New copies of the env are played exactly as stepping plays them. `steering` uses the model to choose
the actions, `forecasts` says what the model expects of each step, and `frequencies` tests whether
the outcomes came as often as it expects.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

import gymnasium
import numpy as np

from torchtd.envs.finite.mdp import MDP
from torchtd.envs.gym.copies import Copies
from torchtd.envs.gym.copying import reachable
from torchtd.envs.gym.dialects import SHORT_SEEDS
from torchtd.envs.gym.validation.forecasts import Branch, Filter, Forecast, Mismatch, Outcome
from torchtd.envs.gym.validation.frequencies import require_expected_frequencies
from torchtd.envs.gym.validation.steering import Aim, Steering
from torchtd.envs.gym.variation import sample_copies

__all__ = ["Mismatch", "check_model"]

# The first copy takes all the steps asked for, and each further copy one part in so many.
FEWEST_COPIES, MOST_COPIES = 3, 16
# Each aim's share of the steps, and the most that it needs. The least tried take all the rest.
SHARES, MOST_FOR_AN_AIM = {Aim.OPTIMAL: 0.2, Aim.LONG: 0.1, Aim.SHORT: 0.1}, 2000
# The first copy goes on until it has taken this many steps, while it keeps finding more to try.
STEPS_IF_PROGRESSING, PATIENCE = 15_000, 1000
SHORT_EPISODE, EPISODE_WITHOUT_LIMIT, LONGEST_EPISODE = 2, 1000, 20_000
# Filtering many hidden states is slow, so play stops once it has weighed this many outcomes.
MOST_WEIGHED = 1_500_000
_TRUNCATIONS = "went on", "was cut off"


def check_model(
    mdp: MDP,
    make_env: Callable[[], gymnasium.Env],
    steps: int,
    *,
    masked: bool = False,
    seconds: float = math.inf,
    around: Callable[[gymnasium.Env], AbstractContextManager] = nullcontext,
) -> int:
    """Raise a Mismatch unless the envs that `make_env` makes behave as `mdp` says.

    Play ends early after `seconds` of processor time. Each copy is played within `around(copy)`.
    Returns the number of steps compared.
    """
    player, seeds = _Player(mdp.staying_in_traps(), masked), np.random.default_rng(0)
    for number, env in enumerate(sample_copies(make_env, FEWEST_COPIES, MOST_COPIES)):
        share = 1 / MOST_COPIES if number else 1
        with around(env):
            seed = int(seeds.integers(SHORT_SEEDS))
            player.play(env, seed, share * steps, share * seconds, in_full=not number)
        if not number:
            _require_separate_seeds(env)
    return player.steps


def _require_separate_seeds(env: gymnasium.Env) -> None:
    """Generators with one seed draw alike, which frequencies do not show if the events are rare."""
    seeds = Counter[bytes]()
    for part in reachable([env]).values():
        if isinstance(part, np.random.PCG64) and isinstance(part.seed_seq, np.random.SeedSequence):
            seeds[part.seed_seq.pool.tobytes()] += part.state != type(part)(part.seed_seq).state
    if max(seeds.values(), default=0) > 1:
        raise Mismatch("the real env draws from two generators that have one seed")


class _Player:
    """Plays one copy at a time, because copies may keep their state in the same global."""

    def __init__(self, mdp: MDP, masked: bool) -> None:
        self._mdp, self._masked, self.steps, self._age = mdp, masked, 0, 0
        self._filter, self._steering = Filter(mdp), Steering(mdp)
        self._actions = list(np.arange(mdp.n_actions)[:, None])  # each as a batch of one
        self._longest = min(mdp.time_limit or EPISODE_WITHOUT_LIMIT, LONGEST_EPISODE)

    def play(
        self, env: gymnasium.Env, seed: int, steps: float, seconds: float, in_full: bool
    ) -> None:
        """Unless `in_full`, no episode is longer than `steps`."""
        mdp, longest = self._mdp, self._longest if in_full else min(self._longest, int(steps) + 1)
        self._envs = Copies(
            [env], mdp.observations, mdp.actions, masked=self._masked, seed_limit=SHORT_SEEDS
        )
        self._trace: list[Branch] = []
        self._deadline, self._is_late = time.thread_time() + seconds, False
        self._most_weighed = self._filter.weighed + MOST_WEIGHED / (1 if in_full else MOST_COPIES)
        self._forecast: Forecast = self._filter.start
        try:
            self._envs.reset([seed])
            for aim in self._aims(steps, in_full):
                self._steering.begin_episode(self.steps)
                self._episode(aim, SHORT_EPISODE if aim is Aim.SHORT else longest)
                if self._is_late:
                    break
        except Exception as error:
            found = f"{self._forecast.place()}, the real env failed ({error!r})"
            found = str(error) if isinstance(error, Mismatch) else found
            is_step = self._forecast is not self._filter.start
            raise Mismatch(f"at step {self._age:,} of an episode, " * is_step + found) from error
        # Each copy is tested alone, since copies made from one fixed seed repeat the same draws.
        require_expected_frequencies(self._trace)

    def _aims(self, steps: float, in_full: bool) -> Iterator[Aim]:
        """The aim of each episode."""
        steering, end = self._steering, self.steps + steps
        for aim, share in SHARES.items():
            enough = self.steps + min(share * steps, MOST_FOR_AN_AIM)
            while self.steps < enough:
                yield aim
        end = max(end, self.steps + steps / 2)
        while self.steps < end:
            yield Aim.LEAST_TRIED
        while in_full and steering.has_more_to_try and steering.since_progress < PATIENCE:
            if self.steps > STEPS_IF_PROGRESSING:
                return
            yield Aim.LEAST_TRIED

    def _episode(self, aim: Aim, most_steps: int) -> None:
        """Play from the start that the env is in to the next one."""
        envs, steering, record = self._envs, self._steering, self._trace.append
        into, limit = envs.into, self._mdp.time_limit
        # An entry is read several times faster through a memoryview than through NumPy.
        rows, rewards = into.next_state.data, into.reward.data
        terminations, truncations = into.terminated.data, into.truncated.data
        self._forecast = self._filter.start
        record(branch := self._forecast.branch(Outcome(int(into.state[0]), 0.0, False)))
        self._require_mask(branch, into.legal)
        first_state = branch.belief.likeliest
        for age in range(1, most_steps + 1):
            state, self._age = branch.belief.likeliest, age
            action = steering.action(aim, state)
            self._forecast = forecast = branch.belief[action]
            envs.step(self._actions[action])
            record(branch := forecast.branch((rows[0], rewards[0], ended := terminations[0])))
            successor = None if ended else branch.belief.likeliest
            steering.update(state, action, successor, forecast.overdue())
            self.steps += 1
            if self.steps % 16 == 0 or age == 1:
                self._is_late = self._is_out_of_time()
            if ended:
                return
            if truncations[0] != (age == limit):
                real, modelled = _TRUNCATIONS[truncations[0]], _TRUNCATIONS[age == limit]
                raise Mismatch(f"{forecast.place()}, the real env {real}, but the model {modelled}")
            if self._masked:
                self._require_mask(branch, into.next_legal)
            if age == limit:
                return
            if self._is_late or steering.is_spent(aim, branch.belief.likeliest, first_state):
                break
        self._forecast = self._filter.start
        envs.restart(0)

    def _is_out_of_time(self) -> bool:
        return self._filter.weighed > self._most_weighed or time.thread_time() > self._deadline

    def _require_mask(self, branch: Branch, legal: np.ndarray | None) -> None:
        """`legal` is the real env's mask, bool [1, A]."""
        expected = self._mdp.legal[branch.belief.likeliest]
        if legal is not None and legal.tobytes() != expected.tobytes():
            raise Mismatch(
                f"{branch.forecast.place()}, the real env then allowed the actions "
                f"{np.flatnonzero(legal).tolist()}, but the model has "
                f"{np.flatnonzero(expected).tolist()}"
            )
