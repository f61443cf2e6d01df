"""Laying out what was fitted under the log's own labels."""

import numpy as np
import pandas as pd

from torchtd.envs.labels import in_order
from torchtd.offline.empirical import Model, ratio
from torchtd.offline.log import Log
from torchtd.offline.valuation import Valuation

_OWN_COLUMNS = {"state", "action", "value", "low", "high", "visits", "agreement", "q"}


class Tables:
    """States and actions are listed in order of label, and numbered so in the model."""

    def __init__(self, log: Log, model: Model, valued: Valuation) -> None:
        self.log, self.model, self.valued = log, model, valued
        self.states, self.actions = _renamed(log.states, "state"), _renamed(log.actions, "action")
        self.order = in_order(self.states)
        self.row = np.argsort(self.order)
        self.column = np.argsort(in_order(self.actions)) if len(self.actions) else np.zeros(1, int)
        self.pairs = np.lexsort([self.column[model.pair_action], self.row[model.pair_state]])

    def values(self) -> pd.DataFrame:
        size, valued = self.model.n_states, self.valued
        unknown = {"value": np.nan, "low": valued.bounds[0], "high": valued.bounds[1], "visits": 0}
        known = *valued[:3], np.bincount(self.log.state)
        state = np.minimum(self.order, size)
        table = self.states.iloc[self.order].reset_index(drop=True)
        for (name, last), each in zip(unknown.items(), known, strict=True):
            table[name] = np.append(each[:size], last)[state]
        return table

    def policy(self) -> pd.DataFrame | None:
        valued, states = self.valued, self.order[self.order < self.model.n_states]
        if valued.pairs is None or valued.agreement is None:
            return None
        figures = {"value": valued.value[states], "agreement": valued.agreement[states]}
        return self._of_pairs(valued.pairs[states], figures)

    def q(self) -> pd.DataFrame | None:
        if self.actions.empty:
            return None
        return self._of_pairs(self.pairs, {"q": self.valued.q[self.pairs]})

    def _of_pairs(self, pairs: np.ndarray, figures: dict[str, np.ndarray]) -> pd.DataFrame:
        model = self.model
        labels = (
            self.states.iloc[model.pair_state[pairs]],
            self.actions.iloc[model.pair_action[pairs]],
        )
        table = pd.concat([part.reset_index(drop=True) for part in labels], axis="columns")
        return table.assign(**figures, visits=model.visits[pairs])

    def outcomes(self) -> dict[str, np.ndarray]:
        """What `Fit.mdp` is made from: arrays over links, over the rows of `q`, and over states."""
        model, steps, size = self.model, self.model.steps, self.model.n_states
        reward, ends = ratio(model.link_reward, model.link_weight), model.successor >= size
        squares = np.bincount(model.link, steps.weight * (steps.reward - reward[model.link]) ** 2)
        spread = ratio(squares, model.link_weight) ** 0.5
        starts = self.row[self.log.state[self.log.first[:-1]]]
        return {
            "pair": np.argsort(self.pairs)[model.link_pair],
            "probability": model.link_weight / model.means.weight[model.link_pair],
            "next_state": self.row[
                np.where(ends, model.pair_state[model.link_pair], model.successor)
            ],
            "reward": reward + (model.successor == size) * model.task.gamma * self.valued.unknown,
            "reward_std": np.where(spread > 1e-9 * abs(reward), spread, 0),
            "terminated": ends,
            "pair_state": self.row[model.pair_state[self.pairs]],
            "pair_action": self.column[model.pair_action[self.pairs]],
            "start": np.bincount(starts, minlength=len(self.row)) / len(starts),
        }


def _renamed(labels: pd.DataFrame, role: str) -> pd.DataFrame:
    """A single column is named for its role, and several keep their names where those are free."""
    names = [f"{role}_{n}" if str(n).lower() in _OWN_COLUMNS else str(n) for n in labels]
    return labels.set_axis([role] if len(names) == 1 else names, axis="columns")
