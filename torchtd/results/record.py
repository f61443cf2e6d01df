"""What a run is, apart from its results."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from torchtd import exact
from torchtd.envs.finite.mdp import MDP
from torchtd.envs.finite.timelines import lines_of, members
from torchtd.envs.spaces import Codec
from torchtd.results.curves import CURVES, EVAL, Curve, marks, named
from torchtd.results.scores import SCORES, Trait
from torchtd.settings import Settings

_PLAIN = (
    "env_id",
    "env_signature",
    "path",
    "source",
    "time_limit",
    "episode_cap",
    "on_policy",
    "average_reward",
    "stochastic",
)


@dataclass(frozen=True)
class RunRecord:
    """All that is known, and saved, before the first step."""

    settings: Settings  # with every default filled in, and the algorithm and env as names
    env_id: str | None  # with `env_kwargs` and no more, makes the env again
    env_signature: str
    path: str  # whether the model is used, and why
    time_limit: int | None
    episode_cap: int
    observations: Codec
    actions: Codec
    mdp: MDP | None
    policy: np.ndarray | None  # [S, A], under prediction
    source: str = "model"  # or "extracted", "simulator" or "stepped"
    on_policy: bool = False  # a control method whose values are not Q*
    average_reward: bool = False  # it seeks the highest reward per step, with no discount
    stochastic: bool = False  # it learns each action's chance, and not only which is best

    @property
    def unit(self) -> str:
        return "steps" if self.settings.episodes is None else "episodes"

    @property
    def budget(self) -> int:
        return getattr(self.settings, self.unit)

    @property
    def has_episodic_regret(self) -> bool:
        """Whether it keeps regret, and counts that episode by episode."""
        return "regret" in self.settings.keep and bool(self.time_limit) and not self.average_reward

    @cached_property
    def may_not_end(self) -> bool:
        """Whether the task goes on for ever or, with no model to say so, might."""
        if self.average_reward or not self.mdp:
            return self.average_reward or not self.time_limit
        return all(map(exact.never_ends, members(lines_of(self.mdp))))

    @cached_property
    def traits(self) -> set[Trait]:
        traits: set[Trait] = {
            "control" if self.policy is None else "prediction",
            "model" if self.mdp else "rollouts",
        }
        if self.mdp and not (self.average_reward or (self.on_policy and self.policy is None)):
            traits.add("exact values")
        if self.may_not_end:
            traits.add("may not end")
        if self.stochastic:
            traits.add("stochastic")
        return traits

    def scores(self, *sources: str) -> list[str]:
        """The names of the scores from these sources that mean something in this run."""
        return [
            name
            for name, score in SCORES.items()
            if score.source in sources and self.traits.issuperset(score.needs)
        ]

    def curves(
        self, results: Mapping[str, torch.Tensor], after: int, upto: int
    ) -> dict[str, Curve]:
        """By tag, the curves among `results`, between two points of the budget."""
        curves = {}
        for tag, values in sorted(named(CURVES, results).items()):
            settings = self.settings
            count = settings.evaluations if tag.startswith(EVAL) else settings.curve_points
            points = marks(self.budget, count or 1)[: values.shape[1]]
            span = slice(*points.searchsorted([after, upto], "right"))
            curves[tag] = Curve(points[span], values[:, span])
        return curves

    def encode(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """As JSON and the arrays that it refers to."""
        settings, arrays = self.settings.encode()
        if self.mdp:
            arrays |= {f"mdp/{name}": array for name, array in self.mdp.to_arrays().items()}
        if self.policy is not None:
            arrays["policy"] = self.policy
        plain = {name: getattr(self, name) for name in _PLAIN}
        codecs = {"observations": self.observations.to_json(), "actions": self.actions.to_json()}
        return {**settings, **plain, **codecs, "arrays": _checksums(arrays)}, arrays

    @classmethod
    def decode(
        cls, record: dict[str, Any], arrays: dict[str, np.ndarray], mdp: MDP | None = None
    ) -> "RunRecord":
        """`mdp` is the saved model, if it has been decoded already."""
        arrays = {name: arrays[name] for name in record["arrays"]}
        model = {name[4:]: array for name, array in arrays.items() if name.startswith("mdp/")}
        return cls(
            settings=Settings.decode(record, arrays),
            observations=Codec.from_json(record["observations"]),
            actions=Codec.from_json(record["actions"]),
            mdp=mdp or (MDP.from_saved(model) if model else None),
            policy=arrays.get("policy"),
            **{name: record[name] for name in _PLAIN if name in record},
        )


@dataclass(frozen=True)
class Execution:
    """How the training went."""

    device: str
    engine: str
    train_seconds: float  # in stepping the learners, without evaluating or saving
    reached: int  # the point in the budget that every learner got to
    # Without a model: by its row, a best learner's `Measurement` on fresh episodes.
    measured: dict[str, Sequence[Any]] = field(default_factory=dict)


def _checksums(arrays: dict[str, np.ndarray]) -> dict[str, int]:
    return {name: zlib.crc32(np.ascontiguousarray(array).data) for name, array in arrays.items()}
