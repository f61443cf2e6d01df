"""What a run is, apart from its results."""

import json
import zlib
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch

from torchtd.curves import COLUMNS, EVALUATED, Curve, marks
from torchtd.envs.mdp import MDP
from torchtd.envs.spaces import Codec, to_numpy
from torchtd.settings import Settings

_PLAIN = ("env_id", "env_signature", "path", "time_limit", "episode_cap")
_LISTED = 64  # the longest array that is written out among the settings


@dataclass(frozen=True)
class Description:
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

    @property
    def unit(self) -> str:
        return "steps" if self.settings.episodes is None else "episodes"

    @property
    def budget(self) -> int:
        return getattr(self.settings, self.unit)

    def curves(
        self, written: torch.Tensor, evaluations: torch.Tensor, after: int, upto: int
    ) -> dict[str, Curve]:
        """The curves between two points of the budget, from the logs [n_envs, points, columns]."""
        curves: dict[str, Curve] = {}
        for log, count, tags in (
            (written, self.settings.curve_points or 1, COLUMNS),
            (evaluations, self.settings.evaluations or 1, EVALUATED),
        ):
            points = marks(self.budget, count)[: log.shape[1]]
            span = slice(*points.searchsorted([after, upto], "right"))
            curves |= {tag: Curve(points[span], log[:, span, i]) for i, tag in enumerate(tags)}
        if self.settings.temperature is not None:
            curves["charts/temperature"] = curves["charts/epsilon"]
        return {tag: curve for tag, curve in curves.items() if self.logs(tag)}

    def logs(self, tag: str) -> bool:
        """Whether this metric means anything in this run."""
        if tag == "charts/epsilon":
            return self.settings.epsilon is not None
        needs_model = tag in ("eval/optimality_gap", "eval/rms_error", "eval/start_value_bias")
        needs_control = tag in ("eval/optimality_gap", "eval/greedy_return", "eval/never_finishes")
        return not ((needs_model and not self.mdp) or (needs_control and self.policy is not None))

    def encode(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """As JSON and the arrays that it refers to."""
        settings, arrays = encode_settings(self.settings)
        if self.mdp:
            arrays |= {f"mdp/{name}": array for name, array in self.mdp.to_arrays().items()}
        if self.policy is not None:
            arrays["policy"] = self.policy
        plain = {name: getattr(self, name) for name in _PLAIN}
        codecs = {"observations": self.observations.to_json(), "actions": self.actions.to_json()}
        return {"settings": settings, **plain, **codecs, "arrays": _checksums(arrays)}, arrays

    @classmethod
    def decode(
        cls, record: dict[str, Any], arrays: dict[str, np.ndarray], mdp: MDP | None = None
    ) -> "Description":
        """`mdp` is the saved model, if it has been decoded already."""
        arrays = {name: arrays[name] for name in record["arrays"]}
        model = {name[4:]: array for name, array in arrays.items() if name.startswith("mdp/")}
        own = {name: arrays[f"settings/{name}"] for name in _in_arrays(arrays)}
        return cls(
            settings=Settings(**record["settings"] | own),
            observations=Codec.from_json(record["observations"]),
            actions=Codec.from_json(record["actions"]),
            mdp=mdp or (MDP.from_saved(model) if model else None),
            policy=arrays.get("policy"),
            **{name: record[name] for name in _PLAIN},
        )


@dataclass(frozen=True)
class Execution:
    """How the training went."""

    device: str
    engine: str
    train_seconds: float  # in stepping the learners, without evaluating or saving
    reached: int  # the point in the budget that every learner got to


def encode_settings(settings: Settings) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    plain, arrays = {}, {}
    for name in (each.name for each in fields(settings)):
        value = getattr(settings, name)
        if isinstance(value, np.ndarray | torch.Tensor) and to_numpy(value).size > _LISTED:
            arrays[f"settings/{name}"] = to_numpy(value)
            value = f"an array of shape {list(value.shape)}"
        plain[name] = as_json(value)
    return plain, arrays


def as_json(value: Any) -> Any:
    """Arrays become lists, and any other object the name of its type."""

    def simplify(thing: Any) -> Any:
        return thing.tolist() if hasattr(thing, "tolist") else f"<{type(thing).__name__}>"

    return json.loads(json.dumps(value, default=simplify, skipkeys=True))


def _in_arrays(arrays: dict[str, np.ndarray]) -> list[str]:
    return [name.removeprefix("settings/") for name in arrays if name.startswith("settings/")]


def _checksums(arrays: dict[str, np.ndarray]) -> dict[str, int]:
    return {name: zlib.crc32(np.ascontiguousarray(array).data) for name, array in arrays.items()}
