"""What `fit` returns."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from torchtd.envs.finite.mdp import MDP
from torchtd.envs.finite.outcomes import from_flat
from torchtd.envs.labelled_tables import entries_of, laid_out
from torchtd.envs.labels import NONE, Labelled, Places, listed, numbers_in
from torchtd.envs.spaces import Codec
from torchtd.errors import UsageError
from torchtd.files import PathLike
from torchtd.offline import display, saving

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Values fitted to a log, with the log's own labels.

    Attributes:
        values: For each `state`, its `value`, the 95% interval `low` to `high`, and its `visits`.
        policy: For each `state`, the recommended `action`, its `value`, `agreement` and `visits`.
            None if the fit evaluates a policy and recommends none.
        summary: The start value and the other figures, the settings, and the log's columns.
        q: For each `state` and `action` seen, `q` and `visits`. None if actions were not read.
        outcomes: The arrays from which `mdp` is made.
    """

    values: pd.DataFrame
    policy: pd.DataFrame | None
    summary: dict[str, Any]
    q: pd.DataFrame | None = None
    outcomes: dict[str, np.ndarray] | None = None

    @property
    def gamma(self) -> float:
        """The discount."""
        return self.summary["gamma"]

    @cached_property
    def states(self) -> list[Any]:
        """The states' labels, in the order of `values` and of the states of `mdp`."""
        return listed(self.values[self.summary["state_columns"]])

    @cached_property
    def actions(self) -> list[Any]:
        """The actions' labels, in the order of the actions of `mdp`."""
        if self.q is None:
            return [0]
        firsts = np.unique(self._outcomes["pair_action"], return_index=True)[1]
        return listed(self.q[self.summary["action_columns"]].iloc[firsts])

    @cached_property
    def mdp(self) -> MDP:
        """The log's maximum-likelihood model. A step to a state that is never left ends there."""
        own = self._outcomes
        names = "probability", "next_state", "reward", "terminated", "reward_std"
        columns: dict[str, Any] = {name: own[name] for name in names}
        columns |= {name: own[f"pair_{name}"][own["pair"]] for name in ("state", "action")}
        table = from_flat(**columns, n_states=len(self.states), n_actions=len(self.actions))
        observations, actions = Codec(Labelled(self.states)), Codec(Labelled(self.actions))
        return MDP.assemble(table, own["start"], observations=observations, actions=actions)

    def value(self, state: Hashable = ()) -> float:
        """The value of a state.

        Args:
            state: Its label; a tuple if it has several columns. Leave it out if there is only one.

        Returns:
            The value, or NaN if the log enters the state and never leaves it.
        """
        return float(self.values["value"].iat[self._row(state)])

    def action(self, state: Hashable = ()) -> Any:
        """The recommended action in a state.

        Args:
            state: Its label; a tuple if it has several columns. Leave it out if there is only one.

        Returns:
            The action's label.
        """
        if (label := self.states[self._row(state)]) not in self.recommended:
            raise UsageError(f"The log has no steps from state {state!r}.")
        return self.recommended[label]

    @cached_property
    def recommended(self) -> dict[Hashable, Any]:
        """The recommended policy, as a mapping from states to actions."""
        if self.policy is None:
            raise UsageError(f"{self.summary['algo']} gives no policy; fit with 'q_learning'.")
        columns = (self.policy[self.summary[key]] for key in ("state_columns", "action_columns"))
        return dict(zip(*map(listed, columns), strict=True))

    def policy_over(self, observations: Codec, actions: Codec, legal: Any = None) -> np.ndarray:
        """The recommended policy, laid out over an env whose observations and actions are labels.

        Args:
            observations: The env's numbering of its observations.
            actions: That of its actions.
            legal: The legal actions, bool [rows, A], if not all are.

        Returns:
            Probabilities [rows, A]. In a row that the log lacks, all legal actions are as likely.
        """
        codecs = observations, actions
        table = np.nan_to_num(laid_out(entries_of(self.recommended, True), codecs, "The log")[0])
        lacking = ~table.any(1)
        table[lacking] = 1 if legal is None else (legal | ~legal.any(1, keepdims=True))[lacking]
        return table / table.sum(1, keepdims=True)

    def q_over(self, observations: Codec, actions: Codec | None) -> np.ndarray:
        """The values, laid out over an env whose observations and actions are labels.

        Args:
            observations: The env's numbering of its observations.
            actions: That of its actions, or None for V.

        Returns:
            Q [rows, A], or V [rows, 1]. A state that the log lacks has the mean value, and an
            action that it lacks is a little worse than the worst.
        """
        values = self.values["value"].to_numpy()
        rows, known = np.full(len(values), NONE), np.flatnonzero(~np.isnan(values))
        rows[known] = numbers_in(observations, [self.states[at] for at in known], "The log's state")
        # What has no place goes to a spare last row or column.
        table = np.full((observations.size + 1, 1), values[known].sum() / max(len(known), 1))
        table[rows, 0] = values
        if actions is None or "action_columns" not in self.summary:
            return table[:-1]
        own, table = self._outcomes, table.repeat(actions.size + 1, 1)
        assert self.q is not None
        q = self.q["q"].to_numpy()
        table[rows] = q.min() - 1e-3 * (abs(q).max() or 1)
        columns = numbers_in(actions, self.actions, "The log's action")
        table[rows[own["pair_state"]], columns[own["pair_action"]]] = q
        return table[:-1, :-1]

    def picture(self) -> "Image":
        """The start value and the most visited states' values, with their intervals.

        Returns:
            A Pillow image.
        """
        return display.picture(self)

    def save(self, out: PathLike) -> None:
        """Write the tables as CSV and Parquet, the model, summary.json and their checksums.

        Args:
            out: A folder that holds no results yet.
        """
        saving.write(Path(out).expanduser(), vars(self))

    @staticmethod
    def saved_in(folder: PathLike) -> bool:
        """Whether `folder` holds a fit."""
        return saving.holds_fit(Path(folder).expanduser())

    @classmethod
    def load(cls, folder: PathLike) -> "Fit":
        """The fit that was saved in `folder`. `torchtd.load` calls this."""
        return cls(**saving.read(Path(folder).expanduser()))

    @property
    def _outcomes(self) -> dict[str, np.ndarray]:
        if self.outcomes is None:
            raise UsageError("This fit was saved without its Q and its model. Fit the log again.")
        return self.outcomes

    @cached_property
    def _places(self) -> Places:
        return Places(self.states)

    def _row(self, state: Hashable) -> int:
        if len(self.states) == 1 and isinstance(state, tuple) and not state:
            return 0
        if (row := self._places.find(state)) == NONE:
            raise UsageError(
                f"The log has no steps from state {state!r}. Its states include "
                f"{', '.join(map(repr, self.states[:20]))}."
            )
        return row

    def __repr__(self) -> str:
        return display.as_text(self)

    def _repr_html_(self) -> str:
        return display.as_html(self)
