"""Scoring each learner's table: exactly where the model is known, and by rollouts elsewhere."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from torchtd import exact
from torchtd.checks import to_numpy
from torchtd.envs.finite.mdp import MDP, legal_rows
from torchtd.envs.finite.restarts import restarting
from torchtd.envs.resolve import ResolvedEnv
from torchtd.envs.simulated.rollouts import SimulatedRollouts
from torchtd.errors import notice
from torchtd.results.playing import Measurement, Player, Progress
from torchtd.results.record import RunRecord
from torchtd.results.scores import STOCHASTIC

Results = Mapping[str, torch.Tensor]
Numbers = dict[str, np.ndarray | float]  # by score, [n] or one for all

_SHARE = 1 / 20  # of the budget, for rollouts


@dataclass
class Scorer:
    """Scores learners from their results: `q`, `steps`, and any `preferences` or `chances`."""

    record: RunRecord  # to be replaced as training gives rows to more observations
    gamma: np.ndarray  # float64 [n_envs]
    learners: np.ndarray  # int64 [n_envs], counted from learner 0
    env: ResolvedEnv | None = None  # to play in; a loaded run has none
    _truths: "dict[tuple[MDP, bytes], exact.Truth]" = field(default_factory=dict)
    _restarting: dict[MDP, MDP] = field(default_factory=dict)
    _kernels: dict[bool, SimulatedRollouts] = field(default_factory=dict)  # each holds the tables

    def evaluate(self, results: Results) -> dict[str, torch.Tensor]:
        """The tables' scores during training, float64 [n_envs] each."""
        # A simulator is evaluated unasked, so there they all have one share between them.
        sharing = self.record.settings.evaluations if self.env and self.env.in_kernel else 1
        return self._scores(results, ("table",), _SHARE / sharing, None)

    def score(self, results: Results, progress: bool) -> dict[str, torch.Tensor]:
        """The final scores, float64 [n_envs] each. Without tables, those of the task alone."""
        sources = ("task", *["table"] * ("q" in results), *["chances"] * ("chances" in results))
        shape = "scoring {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        if not progress:
            return self._scores(results, sources, _SHARE, None)
        with tqdm(total=1.0, bar_format=shape, leave=False, disable=None, delay=0.3) as bar:
            return self._scores(results, sources, _SHARE, lambda at: bar.update(at - bar.n))

    def measure(self, results: Results, chosen: list[int], score: str) -> list[Measurement]:
        """The `score` of the `chosen` learners on fresh episodes, where it is not known exactly."""
        if not self._plays or "q" not in results:
            return []
        return self._player(results).measure(preferences(results), chosen, score)

    @property
    def _plays(self) -> bool:
        return self.env is not None and self.record.mdp is None and self.record.policy is None

    def _player(self, results: Results) -> Player:
        assert self.env
        longest = to_numpy(results.get("longest_episode", 0 * results["steps"])).astype(np.int64)
        return Player(self.env, self.record, self.learners, longest, self._kernels)

    def _scores(
        self, results: Results, sources: tuple[str, ...], share: float, progress: Progress | None
    ) -> dict[str, torch.Tensor]:
        n, record = len(self.gamma), self.record
        scores: dict[str, np.ndarray] = defaultdict(lambda: np.full(n, np.nan))
        done = 0

        def advance(learners: int) -> None:
            nonlocal done
            done += learners
            if progress:
                progress(done / n)

        if record.mdp:
            latest = (to_numpy(results["steps"]) - 1).clip(0)
            for mdp, which in record.mdp.in_force(self.learners, latest):
                found = self._of_task(mdp, which) if "task" in sources else {}
                if "table" in sources:
                    found |= self._exactly(results, mdp, which, advance)
                if "chances" in sources:
                    own = self._of_policies(mdp, results["chances"][which], 0.0)
                    found["stochastic_return"] = own.returns
                    found["stochastic_reward_per_step"] = own.reward_per_step
                for name, values in found.items():
                    scores[name][which] = values
        elif self._plays and "table" in sources:
            player = self._player(results)
            scores.update(player.scores(preferences(results), share, progress))
            if "chances" in sources:
                drawn = player.scores(results["chances"], share, None, drawn=True)
                scores.update({new: drawn[name] for name, new in STOCHASTIC.items()})
        return {name: torch.from_numpy(scores[name]) for name in record.scores(*sources)}

    def _truth(self, mdp: MDP, which: np.ndarray | slice) -> "exact.Truth":
        key = mdp, self.gamma[which].tobytes()
        if key not in self._truths:
            truth = exact.Truth(mdp, self.gamma[which], self.record.policy)
            if truth.refusal and not any(each.refusal for each in self._truths.values()):
                notice(f"There are no exact values to compare with. {truth.refusal}")
            self._truths[key] = truth
        return self._truths[key]

    def _endless(self, mdp: MDP) -> MDP:
        """The MDP in which reward per step is counted."""
        if self.record.average_reward and mdp not in self._restarting:
            self._restarting[mdp] = restarting(mdp)
        return self._restarting.get(mdp, mdp)

    def _of_task(self, mdp: MDP, which: np.ndarray | slice) -> Numbers:
        if self.record.policy is not None:
            truth = self._truth(mdp, which)
            return {
                "policy_return": truth.expected_return,
                "policy_reward_per_step": truth.reward_per_step,
            }
        found: Numbers = {
            "optimal_return": exact.optimal_return(mdp),
            "optimal_reward_per_step": exact.optimal_gain(self._endless(mdp)),
        }
        if not self.record.average_reward:
            found["optimal_value"] = self._truth(mdp, which).start_value
        return found

    def _exactly(
        self, results: Results, mdp: MDP, which: np.ndarray | slice, advance: Callable[[int], None]
    ) -> Numbers:
        record, legal = self.record, legal_rows(mdp)
        found: Numbers = {}
        measured = None
        if "exact values" in record.traits:
            measured = exact.score_tables(results["q"][which], legal, self._truth(mdp, which))
            errors = ("rms_error", "value_error", "start_value_bias")
            found |= {name: getattr(measured, name) for name in errors}
        if record.policy is not None:
            return found
        if measured is None or "preferences" in results:
            measured = exact.score_tables(preferences(results)[which], legal, None)
        policies = self._of_policies(mdp, measured.actions, self.gamma[which], advance)
        if record.average_reward:
            gap = exact.gain_gap(self._endless(mdp), policies.reward_per_step)
        else:
            gap = self._truth(mdp, which).gap(policies)
        return found | {
            "greedy_return": policies.returns,
            "reward_per_step": policies.reward_per_step,
            "never_finishes": 1.0 - policies.finishes,
            "optimality_gap": gap,
            "at_optimum": np.where(np.isnan(gap), np.nan, gap == 0),
        }

    def _of_policies(
        self, mdp: MDP, policies: Any, gamma: Any, advance: Callable[[int], None] | None = None
    ) -> "exact.PolicyScores":
        """With the reward per step as this run's learners count it."""
        scores = exact.score_policies(mdp, policies, gamma, advance)
        if (endless := self._endless(mdp)) is mdp:
            return scores
        per_step = exact.score_policies(endless, policies, 0.0).reward_per_step
        return scores._replace(reward_per_step=per_step)

    def for_run(self, record: RunRecord) -> "Scorer":
        """A scorer to keep until the scores are asked for, which holds no copy of the tables."""
        return replace(self, record=record, _kernels={})


def preferences(results: Results) -> torch.Tensor:
    """The table [n_envs, S, A] whose largest legal entry in a row is a learner's policy there."""
    return results.get("preferences", results["q"])
