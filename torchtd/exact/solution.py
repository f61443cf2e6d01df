"""`solve`: an env's optimal values, or a given policy's, laid out like a learner's table."""

import html
import math
import numbers
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchtd.checks import whole
from torchtd.envs.given import read_policy
from torchtd.envs.policies import policy_rows
from torchtd.errors import UsageError
from torchtd.exact import optima
from torchtd.exact.task import task_of
from torchtd.exact.values import Values
from torchtd.files import PathLike, export_csv
from torchtd.ops.memory import free_memory

if TYPE_CHECKING:
    import pandas as pd

    from torchtd.envs.finite.mdp import MDP


class Solution:
    """Exact values: the optimal ones, or an evaluated policy's. Each is worked out when first read.

    Values ignore the time limit, as learners' targets do, unless there is a `horizon`.
    """

    def __init__(self, values: Values) -> None:
        self._values, self._task = values, values.task
        self.gamma: float = values.gamma
        self.horizon: int | None = values.horizon
        self.start_value: float = values.start_value
        self.observations, self.actions = values.task.observations, values.task.actions

    @cached_property
    def q(self) -> torch.Tensor:
        """Action values, float64 [rows, A]. An illegal action's is −inf."""
        return _tensor(self._values.q)

    @cached_property
    def v(self) -> torch.Tensor:
        """State values, float64 [rows]."""
        return _tensor(self._values.v)

    @cached_property
    def policy(self) -> torch.Tensor:
        """The best action by `q`, int64 [rows]. With a horizon, that of the first step."""
        return _tensor(self._values.greedy)

    @property
    def greedy_actions(self) -> torch.Tensor:
        """`policy`, under the name by which a run offers its own."""
        return self.policy

    @cached_property
    def policies(self) -> torch.Tensor:
        """With a horizon, the best action at each step: int64 [horizon, rows]."""
        if self.horizon is None:
            raise UsageError("With no horizon, `policy` is the best at every step.")
        self._require_memory(16)
        last = [each.greedy for each in self._values.stages()][::-1]
        return torch.from_numpy(np.pad(last, ((self.horizon - len(last), 0), (0, 0)), "edge"))

    def _require_memory(self, entry_bytes: int) -> None:
        """Refuse a horizon whose every step and row cannot be given that many bytes."""
        most = free_memory(torch.device("cpu")) // (entry_bytes * self._task.n_rows)
        if (self.horizon or 0) > most:
            raise UsageError(
                f"There is memory for the policies of {most:,} steps, and the horizon is "
                f"{self.horizon:,}. Give a shorter one, or leave horizon out."
            )

    @cached_property
    def scored(self) -> torch.Tensor:
        """The non-terminal rows within reach, of the evaluated policy if any: bool [rows]."""
        return _tensor(self._values.scored)

    @cached_property
    def legal(self) -> torch.Tensor:
        """The legal actions, bool [rows, A]."""
        return _tensor(self._task.legal_rows)

    @cached_property
    def start(self) -> torch.Tensor:
        """The distribution of the first row, float64 [rows]."""
        return _tensor(self._values.start)

    @property
    def expected_return(self) -> float:
        """This policy's undiscounted return within the horizon, or else the time limit.

        NaN if there is neither and the policy may never finish.
        """
        return self._values.earnings[0]

    @property
    def optimal_return(self) -> float:
        """The highest `expected_return` that any policy has, even one that watches the clock."""
        return optima.best_return(self._task, self.horizon or self._task.limit)

    @property
    def expected_gain(self) -> float:
        """This policy's reward per step in the long run. NaN if episodes can terminate."""
        return self._values.earnings[1]

    @property
    def optimal_gain(self) -> float:
        """The highest `expected_gain` that any policy has."""
        return optima.best_gain(self._task)

    @property
    def gain(self) -> float:
        """`optimal_gain`, or if a policy is evaluated, its `expected_gain`."""
        return self.optimal_gain if self._values.probabilities is None else self.expected_gain

    @property
    def upper_bound(self) -> bool:
        """Whether the optimum is that of an agent who sees state which the observation hides."""
        return self._values.probabilities is None and not self._values.markov

    def policy_table(self) -> "pd.DataFrame":
        """`policy` as a table of the env's own observations and actions, for use without torchtd.

        Returns:
            A line for each observation at which an episode can call for an action. With a
            horizon, there is one for each `step` too.
        """
        self._require_memory(100)
        rows = np.unique(self._task.rows[self._task.live])
        chosen = self.policy if self.horizon is None else self.policies
        return policy_rows(self.observations, self.actions, chosen, rows)

    def export(self, path: PathLike) -> None:
        """Write `policy_table` as CSV, which `policy=` reads back.

        Args:
            path: A file that does not exist yet.
        """
        export_csv(self.policy_table(), path)

    def facts(self) -> dict[str, str]:
        """The main figures in words, by what each is of."""
        task, optimal = self._task, self._values.probabilities is None
        limit, endless = self.horizon or task.limit, optima.is_endless(task)
        its, within = "its" if optimal else "the policy's", f"within {limit or 0:,} steps"
        notes = f"gamma {self.gamma:g}" + (f", {within}" if self.horizon else "")
        if endless and not math.isfinite(self.start_value):
            notes += "; the rewards never stop, so policies are compared by their gain"
        facts = {
            "states x actions": f"{task.n_rows} x {task.model.n_actions}",
            f"{'optimal' if optimal else its} start value": _figure(self.start_value, notes),
        }
        if limit or not endless:
            facts[f"{its} return"] = (
                "none: the policy may never finish, and there is no time limit"
                if math.isnan(self.expected_return)
                else _figure(
                    self.expected_return,
                    f"undiscounted, {within if limit else 'with no time limit'}",
                )
            )
            if optimal and math.isfinite(self.optimal_return):
                facts["optimal return"] = _figure(self.optimal_return, "the most for any policy")
        if endless and not self.horizon:
            facts[f"{its} gain"] = _figure(self.expected_gain, "reward per step, in the long run")
            facts["optimal gain"] = _figure(self.optimal_gain, "the most for any policy")
        if self.upper_bound:
            facts["hidden state"] = (
                "the optimal figures are an upper bound, for an agent that sees it"
            )
        return facts

    def __str__(self) -> str:
        width = max(map(len, facts := self.facts()))
        return "\n".join(f"{name:{width}}  {fact}" for name, fact in facts.items())

    def _repr_html_(self) -> str:
        cells = (map(html.escape, fact) for fact in self.facts().items())
        return f"<table>{''.join(f'<tr><th>{a}</th><td>{b}</td></tr>' for a, b in cells)}</table>"

    def __repr__(self) -> str:
        bound = ", an upper bound" if self.upper_bound else ""
        return f"Solution(gamma={self.gamma}, start_value={self.start_value:.10g}{bound})"


def _figure(number: float, notes: str) -> str:
    return f"{'none' if math.isnan(number) else f'{number:.10f}'}  ({notes})"


def _tensor(array: np.ndarray) -> torch.Tensor:
    """A copy, since the caller's changes must not reach the next answer."""
    return torch.from_numpy(array.copy())


def solve(
    env: Any = "Taxi-v4",
    gamma: float | None = None,
    *,
    horizon: int | None = None,
    policy: Any = None,
    env_kwargs: dict[str, Any] | None = None,
    start: Any = None,
    model: str = "auto",
    action_mask: bool = False,
    trust_model: bool = False,
    progress: bool = False,
) -> Solution:
    """Work out an env's optimal values and policy, or a given policy's values, exactly.

    Args:
        env: Anything that `train` takes and whose model is known or can be extracted, or a fit.
        gamma: The discount, from 0 to 1. By default 0.99, or a fit's own.
        horizon: Count only this many steps, by backward induction.
        policy: A policy to evaluate: "uniform", a function, a mapping, a table or its file, a run,
            a fit or a solution. One that has a horizon brings it.
        env_kwargs: Keywords for making the env.
        start: Where episodes begin: an observation, or a probability for each row.
        model: "required" goes on extracting a large model after "auto" would give up.
        action_mask: Allow only the actions in the env's mask.
        trust_model: Vouch for the env's own `P`.
        progress: Show how a long extraction is going.

    Returns:
        The values, the policy and what it earns.
    """
    from torchtd.envs.resolve import resolve

    if gamma is None:
        gamma = env.gamma if hasattr(env, "policy_over") else 0.99
    if isinstance(gamma, bool) or not isinstance(gamma, numbers.Real) or not 0 <= float(gamma) <= 1:
        raise UsageError(f"gamma must be a number from 0 to 1, not {gamma!r}.")
    horizon = None if horizon is None else whole("horizon", horizon, 1, 2**62)
    options: dict[str, Any] = {"action_mask": action_mask, "trust_model": trust_model}
    resolved = resolve(env, env_kwargs, model=model, start=start, progress=progress, **options)
    if (mdp := resolved.mdp) is None:
        raise UsageError(
            f"{resolved.name} cannot be solved exactly: {str(resolved.reason).rstrip('.')}. "
            "Describe it as a torchtd.MDP, or estimate its values with train."
        )
    if policy is None:
        return solve_mdp(mdp, float(gamma), None, horizon)
    task_of(mdp)  # which refuses a model that cannot be solved
    own = read_policy(policy, (mdp.observations, mdp.actions), mdp)
    if own.horizon is None:
        return solve_mdp(mdp, float(gamma), own.by_step[0], horizon)
    if (horizon := horizon or own.horizon) > own.horizon:
        raise UsageError(f"The policy has actions for {own.horizon:,} steps, not {horizon:,}.")
    return solve_mdp(mdp, float(gamma), own.by_step[:horizon], horizon)


def solve_mdp(
    mdp: "MDP", gamma: float, probabilities: np.ndarray | None = None, horizon: int | None = None
) -> Solution:
    """`solve` for checked arguments, where a policy is `probabilities`, [rows, A] or by step."""
    return Solution(Values.of(task_of(mdp), float(gamma), probabilities, horizon))
