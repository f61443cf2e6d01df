"""The result of training."""

from dataclasses import asdict, replace
from functools import cached_property
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchtd.envs.finite.mdp import MDP
from torchtd.envs.spaces import Codec
from torchtd.errors import UsageError, notice
from torchtd.files import PathLike, export_csv
from torchtd.results import display
from torchtd.results.acting import GreedyPolicies
from torchtd.results.curves import CURVES, EVAL, Curve, MeanCurve, last_tenth, mean_curves, named
from torchtd.results.record import Execution, RunRecord
from torchtd.results.scores import SCORES, STOCHASTIC
from torchtd.results.scoring import Scorer
from torchtd.results.storage import RESULTS, SUMMARY, Folder
from torchtd.results.summary import summarise
from torchtd.settings import Settings

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

# The word in `keep` for each kind of result, by the first part of its name. The rest always stay.
_KEPT_AS = {
    **dict.fromkeys(("q", "preferences", "chances", "legal", "legal_seen", "table"), "tables"),
    **dict.fromkeys(("returns", "lengths"), "returns"),
    "curves": "curves",
    "visits": "visits",
}
_MEANS, _OBSERVATIONS = "mean/", "observations"  # what is saved besides the results
_MOST_COPIED_BYTES = 2**26


class Run:
    """Tables, curves and scores, with one row for each learner.

    `print(run)` gives its summary. The final scores are worked out when first asked for, and are
    always those of the tables as training left them.
    """

    def __init__(
        self,
        record: RunRecord,
        execution: Execution,
        results: dict[str, torch.Tensor],
        scorer: Scorer | None = None,
        means: dict[str, MeanCurve] | None = None,
    ) -> None:
        self.record, self.execution, self.results = record, execution, results
        self.folder: Path | None = None
        self._scorer, self._means = scorer and scorer.for_run(record), means
        self._as_trained: dict[str, torch.Tensor] = {}

    @property
    def settings(self) -> Settings:
        """Every setting, with the defaults filled in."""
        return self.record.settings

    @property
    def mdp(self) -> MDP | None:
        """The env's model, if it is known."""
        return self.record.mdp

    @property
    def n_envs(self) -> int:
        """How many learners there are."""
        return len(self.results["steps"])

    @property
    def finished(self) -> bool:
        """Whether every learner has spent its budget."""
        return self.execution.reached >= self.record.budget

    @property
    def q(self) -> torch.Tensor:
        """[n_envs, S, A]: for a double learner the mean of its tables. A is 1 if V is learned."""
        return self._handed_out("q")

    @property
    def v(self) -> torch.Tensor:
        """[n_envs, S]: the largest value of a legal action, or the evaluated policy's value."""
        return self._policies.state_values(self._result("q"))

    @property
    def probabilities(self) -> torch.Tensor:
        """[n_envs, S, A]: the stochastic policy of an algorithm that learns one, on the CPU."""
        if not self.record.stochastic:
            raise UsageError(f"{self.settings.algo} learns no stochastic policy; see run.policy.")
        return self._policies.probabilities(self._result("chances"))

    @property
    def tables(self) -> dict[str, torch.Tensor]:
        """An algorithm's own tables and numbers by name, [n_envs, ...] each."""
        self._result("q")
        own = named("table/", self.results)
        if "preferences" in self.results:
            self._handed_out("preferences")  # which is likely to be one of them
        return own

    @property
    def visits(self) -> torch.Tensor:
        """How often each learner took each action in each state, [n_envs, S, A]."""
        return self._result("visits")

    @property
    def returns(self) -> torch.Tensor:
        """Each episode's undiscounted return, [n_envs, episodes]."""
        return self._result("returns")

    @property
    def lengths(self) -> torch.Tensor:
        """Each episode's steps, [n_envs, episodes]."""
        return self._result("lengths")

    @property
    def snapshots(self) -> dict[int, torch.Tensor]:
        """By point in the budget, `q` as it was then, or `v` where prediction learns only that."""
        predicts = self.record.policy is not None
        saved = {at: self.results.get(f"snapshot{at}") for at in self.settings.snapshots}
        return {
            at: tables[:, :, 0] if predicts and tables.shape[2] == 1 else tables
            for at, tables in saved.items()
            if tables is not None
        }

    @property
    def scored(self) -> bool:
        """Whether the final scores have been worked out."""
        return self._scorer is None or SCORES.keys() <= self.results.keys()

    def score(self, progress: bool = False) -> None:
        """Work out the final scores now, and not when they are first read.

        Args:
            progress: Whether to show a progress bar.
        """
        self.score_in_groups([self.n_envs], progress)

    def score_in_groups(self, sizes: list[int], progress: bool = False) -> None:
        """`score`, for learners that will be split into runs of these sizes."""
        if (scorer := self._scorer) is None or self.scored:
            return
        results = self.results | self._as_trained
        found = scorer.score(results, progress)
        found |= last_tenth(self.record.curves(results, 0, self.execution.reached))
        scores = (self._undefined() | found) | self.results
        # The best of many noisy scores is too high, so each group's best is measured again.
        groups = torch.arange(self.n_envs, device="cpu").split(sizes)
        chosen = [_best_among(group, scores, self.headline) for group in groups]
        measured = zip(
            map(str, chosen), scorer.measure(results, chosen, self.headline), strict=False
        )
        self.execution = replace(self.execution, measured=dict(measured))
        self.results |= scores
        self._scorer, self._as_trained = None, {}
        for name in results.keys() & {"q", "preferences"}:
            finite = results[name].amin((1, 2)).isfinite() & results[name].amax((1, 2)).isfinite()
            self.results["diverged"] = self.results["diverged"] | ~finite.cpu()

    @cached_property
    def scores(self) -> dict[str, torch.Tensor]:
        """By name, float64 [n_envs] each; NaN where one is not defined."""
        self.score()
        return {name: self.results.get(name, none) for name, none in self._undefined().items()}

    def _undefined(self) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(np.full(self.n_envs, np.nan)) for name in SCORES}

    @property
    def greedy_return(self) -> torch.Tensor:
        """Each greedy policy's expected undiscounted return within the time limit, [n_envs].

        It is NaN for a policy that never finishes where there is no limit.
        """
        return self.scores["greedy_return"]

    @property
    def continuing(self) -> bool:
        """Whether the task never ends: by its model, as far as training saw, or for its learners.

        An average-reward learner takes an episode's end to lead to the next start.
        """
        longest = self.results.get("longest_episode")
        ended = self.results["episodes"] > self.results["truncations"]
        unknown = not (self.mdp or self.record.average_reward)
        seen = unknown and (ended.any() or (longest is not None and longest.any()))
        return self.record.may_not_end and not seen

    @property
    def headline(self) -> str:
        """The name of the score that says most about how well this run did."""
        if self.record.policy is not None:
            return "rms_error"
        per_step = self.continuing and (self.record.average_reward or not self.record.time_limit)
        return "reward_per_step" if per_step else "greedy_return"

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The dict in summary.json. A figure that is not defined is None."""
        return summarise(self)

    @property
    def curves(self) -> dict[str, torch.Tensor]:
        """By TensorBoard's tag, [n_envs, points]. `curve_points` has the x axes."""
        return {tag: curve.values for tag, curve in self.full_curves.items()}

    @property
    def curve_points(self) -> dict[str, np.ndarray]:
        """By tag, the points in the budget at which a curve has its values."""
        return {tag: curve.points for tag, curve in self.mean_curves.items()}

    @cached_property
    def full_curves(self) -> dict[str, Curve]:
        """By tag, each curve's `points` and `values` together."""
        curves = {CURVES + tag: each for tag, each in named(CURVES, self.results).items()}
        if not curves:
            raise _not_kept("curves")
        if self.finished:  # the final scores are the last evaluation
            final = self.scores | self.results
            earlier = named(CURVES + EVAL, curves)
            for name in earlier or self.record.scores("table"):
                parts = [earlier[name]] if earlier else []
                curves[CURVES + EVAL + name] = torch.cat([*parts, final[name][:, None]], 1)
        return self.record.curves(curves, 0, self.execution.reached)

    @cached_property
    def mean_curves(self) -> dict[str, MeanCurve]:
        """Means over the learners with their intervals, which are there whatever is kept."""
        return self._means or mean_curves(self.full_curves)

    def plot(self, *tags: str, figure: "Figure | None" = None) -> "Figure":
        """Draw curves along the budget: the median learner, and the middle half of the learners.

        Args:
            *tags: Keys of `curves`. By default, those that show best how learning went.
            figure: A Matplotlib figure to draw in, such as `pyplot.figure()` for a window.

        Returns:
            The figure. A notebook shows it, and its `savefig` writes it to a file.
        """
        from torchtd.results.plots import plot

        return plot(self, tags, figure)

    @cached_property
    def best_learner(self) -> int:
        """The one whose `headline` score is best, and of those the one with the smallest gap."""
        if self.record.policy is None and self.scores["never_finishes"].isnan().all():
            notice("This run was stopped before it was scored, so learner 0 stands for the best.")
        return _best_among(torch.arange(self.n_envs, device="cpu"), self.scores, self.headline)

    @property
    def greedy_actions(self) -> torch.Tensor:
        """The best learner's action in each row, int64 [S]."""
        return torch.from_numpy(self._policies.in_every_row(self._learner(None))[0].copy())

    def policy(self, observation: Any, learner: int | None = None, action_mask: Any = None) -> Any:
        """The greedy action, in the env's own terms.

        Args:
            observation: One of the env's observations, a list of them, or a vector env's batch.
            learner: Whose policy, as a row of the results. By default the best learner's.
            action_mask: The actions that are legal now, or for a batch one mask for each.

        Returns:
            The action, or a batch of actions as a vector env takes it.

        Raises:
            UsageError: If it cannot tell, without `action_mask`, that the action is legal.
        """
        return self._policies.act(self._learner(learner), observation, action_mask)

    def policy_table(self, learner: int | None = None) -> "pd.DataFrame":
        """The greedy policy as a table, to use without torchtd.

        Args:
            learner: Whose policy, as a row of the results. By default the best learner's.

        Returns:
            Each observation with its action. One in which no action is known to be legal is left
            out, and a binned dimension has a column for each edge of the bin.
        """
        return self._policies.table(self._learner(learner))

    def export(self, path: PathLike, learner: int | None = None) -> None:
        """Write `policy_table` as CSV, which `policy=` reads back.

        Args:
            path: A file that does not exist yet.
            learner: Whose policy, as a row of the results. By default the best learner's.
        """
        export_csv(self.policy_table(learner), path)

    def _learner(self, learner: int | None) -> int:
        if self.record.policy is not None:
            raise UsageError(f"{self.settings.algo} evaluates a policy; it does not learn one.")
        self._result("q")
        if learner is None:
            return self.best_learner
        if learner not in range(self.n_envs):
            raise UsageError(f"learner must be a row from 0 to {self.n_envs - 1}, not {learner!r}.")
        return int(learner)

    @cached_property
    def _policies(self) -> GreedyPolicies:
        return GreedyPolicies(self.record, self.results)

    def keeping(self, keep: list[str]) -> "Run":
        """This run with only the per-learner results in `keep`; the rest is reduced first."""
        dropped = {n for n in self.results if _KEPT_AS.get(n.split("/")[0]) not in (None, *keep)}
        if not dropped:
            return self
        self.score()
        kept = {name: each for name, each in self.results.items() if name not in dropped}
        means = None if "curves" in keep else self.mean_curves
        return Run(self.record, self.execution, kept, None, means)

    def write(self, folder: Folder, scored: bool = True) -> None:
        """Save the results beside the settings. Unscored ones are scored after loading."""
        run = self if scored else Run(self.record, self.execution, self.results)
        summary = run.summary  # which scores it, and so comes first
        folder.write_tensors(RESULTS, self.tensors(), asdict(self.execution))
        folder.write_json(SUMMARY, summary)
        self.folder = folder.path

    def tensors(self) -> dict[str, torch.Tensor]:
        """All the results, as `from_tensors` takes them."""
        arrays = {
            _MEANS + tag: np.vstack([curve.points, curve.sums])
            for tag, curve in (self._means or {}).items()
        }
        if self.record.observations.grows:
            arrays[_OBSERVATIONS] = self.record.observations.to_array()
        return self.results | {name: torch.from_numpy(each) for name, each in arrays.items()}

    @classmethod
    def from_tensors(
        cls, record: RunRecord, tensors: dict[str, torch.Tensor], execution: dict[str, Any]
    ) -> "Run":
        """The run that gave these `tensors`."""
        means = {
            tag: MeanCurve(each[0].long().numpy(), each[1:].numpy())
            for tag, each in named(_MEANS, tensors).items()
        }
        results = {name: each for name, each in tensors.items() if not name.startswith(_MEANS)}
        if _OBSERVATIONS in results:
            record = replace(record, observations=Codec.from_array(results.pop(_OBSERVATIONS)))
        n_envs, settings = len(results["steps"]), record.settings
        gamma = np.broadcast_to(np.asarray(settings.gamma, float), n_envs)
        scorer = Scorer(record, gamma, settings.first_learner + np.arange(n_envs))
        return cls(record, Execution(**execution), results, scorer, means or None)

    def _result(self, name: str) -> torch.Tensor:
        if name in self.results:
            return self.results[name]
        if _KEPT_AS[name] in self.settings.keep:
            raise UsageError(f"Only a run with a budget in episodes has {name}; see run.curves.")
        raise _not_kept(name)

    def _handed_out(self, name: str) -> torch.Tensor:
        """A table that the caller may change. So small ones are copied, and large ones scored."""
        table = self._result(name)
        self._policies.forget()
        if not self.scored and name not in self._as_trained:
            if table.nbytes <= _MOST_COPIED_BYTES:
                self._as_trained[name] = table.clone()
            else:
                self.score()
        return table

    def __getstate__(self) -> dict[str, Any]:
        """A copy has its scores in place of the means to work them out, which may hold an env."""
        self.score()
        # A view would take along all that it is a view of.
        results = {name: each.contiguous() for name, each in self.results.items()}
        state = vars(Run(self.record, self.execution, results, None, self._means))
        return state | {"folder": self.folder}

    def __repr__(self) -> str:
        return (
            f"Run({self.settings.algo} on {self.settings.env}, {self.n_envs} learners, "
            f"{self.execution.reached} {self.record.unit} each)"
        )

    def __str__(self) -> str:
        return display.aligned(display.summary_rows(self))

    def _repr_html_(self) -> str:
        return display.as_html(self)


def _best_among(learners: torch.Tensor, scores: dict[str, torch.Tensor], headline: str) -> int:
    # Where going on can earn without bound, a policy that has no return may well be the best.
    unbounded = headline == "greedy_return" and bool(scores["optimal_return"].isposinf().any())
    for name in (headline, "optimality_gap", STOCHASTIC.get(headline, headline))[unbounded:]:
        merit = (SCORES[name].sign * scores[name][learners]).nan_to_num(-inf, inf, -inf)
        learners = learners[torch.isclose(merit, merit.max(), rtol=1e-12, atol=0)]
    return int(learners[0])


def _not_kept(name: str) -> UsageError:
    return UsageError(f"This run did not keep its {name}. Add {_KEPT_AS[name]!r} to keep.")
