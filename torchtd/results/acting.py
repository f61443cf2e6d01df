"""The greedy policies of a run's tables, which never take an illegal action in silence."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchtd.checks import to_numpy
from torchtd.envs.finite.mdp import legal_rows
from torchtd.envs.gym.masks import read_masks
from torchtd.envs.policies import greedy, normalised, policy_rows
from torchtd.errors import UsageError
from torchtd.results.record import RunRecord
from torchtd.results.scoring import Results, preferences

if TYPE_CHECKING:
    import pandas as pd

ALLOWED, FORBIDDEN = 1, 2  # the bits of `legal_seen`: an action has been legal, and has not


class GreedyPolicies:
    def __init__(self, record: RunRecord, results: Results) -> None:
        self.record, self.results = record, results
        self._remembered: dict[int, tuple[np.ndarray, np.ndarray]] | None = {}

    def forget(self) -> None:
        """From now on the tables may change, so read them afresh every time."""
        self._remembered = None

    def act(self, learner: int, observation: Any, mask: Any) -> Any:
        """The action for one raw observation, or the actions for a batch."""
        rows, batched = self.record.observations.rows_of(observation)
        if mask is not None:
            chosen = greedy(self._values(learner, rows), self._masks(mask, len(rows), batched))
        else:
            if self._remembered is None:
                chosen, sure = self._unmasked(learner, rows)
            else:
                chosen, sure = (each[rows] for each in self.in_every_row(learner))
            if "legal_seen" in self.results and not sure.all():
                where = f"entry {sure.argmin()} of the batch" if batched else repr(observation)
                raise UsageError(
                    f"Training never met {where}, or saw its legal actions vary. Pass the env's "
                    "mask, as in run.policy(observation, action_mask=info['action_mask'])."
                )
        actions = self.record.actions
        return actions.decode(chosen) if batched else actions.decode_one(chosen[0])

    def in_every_row(self, learner: int) -> tuple[np.ndarray, np.ndarray]:
        """The actions int64 [S], and whether each is known to be legal, bool [S]."""
        remembered = {} if self._remembered is None else self._remembered
        if learner not in remembered:
            remembered[learner] = self._unmasked(learner, slice(None))
        return remembered[learner]

    def table(self, learner: int) -> "pd.DataFrame":
        return policy_rows(
            self.record.observations, self.record.actions, *self.in_every_row(learner)
        )

    def probabilities(self, chances: torch.Tensor) -> torch.Tensor:
        """[n_envs, S, A], from numbers in proportion to them."""
        legal = None if self._seen is None else self._seen & ALLOWED > 0
        return torch.from_numpy(normalised(chances, legal))

    def state_values(self, q: torch.Tensor) -> torch.Tensor:
        """[n_envs, S], from tables [n_envs, S, A or 1]."""
        if q.shape[2] == 1:
            return q[:, :, 0].clone()
        if self.record.policy is not None:
            return (q * q.new_tensor(self.record.policy)).sum(2)
        if "legal" in self.results:
            q = q.where(self.results["legal"], -np.inf)
        elif self._seen is not None:
            q = q.where(torch.tensor(self._seen == ALLOWED, device=q.device), -np.inf)
        return q.amax(2)

    def _values(self, learner: int, rows: np.ndarray | slice) -> np.ndarray:
        table = preferences(self.results)[learner]
        return table.detach().numpy()[rows] if table.is_cpu else to_numpy(table[rows])

    def _unmasked(self, learner: int, rows: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        values = self._values(learner, rows)
        if self._seen is None:
            return greedy(values), np.ones(len(values), bool)
        seen = self._seen[rows]
        chosen = greedy(values, seen & ALLOWED > 0)
        return chosen, seen[np.arange(len(chosen)), chosen] == ALLOWED

    @cached_property
    def _seen(self) -> np.ndarray | None:
        """`legal_seen` [S, A], by the model or by all the learners; None if all is legal."""
        if "legal_seen" in self.results:
            return np.bitwise_or.reduce(to_numpy(self.results["legal_seen"]))
        legal = legal_rows(self.record.mdp) if self.record.mdp else None
        return None if legal is None else legal.astype(np.int8)

    def _masks(self, given: Any, count: int, batched: bool) -> np.ndarray:
        """bool [count, A]"""
        masks = read_masks(given if batched else [given], self.record.actions)
        if len(masks) != count:
            raise UsageError(f"There are {count} observations, but {len(masks)} action masks.")
        if not masks.any(1).all():
            raise UsageError("The action mask allows no action.")
        return masks
