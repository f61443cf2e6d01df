"""A run in a few figures: the dict in summary.json."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchtd.results.curves import Curve, mean_over_learners
from torchtd.results.playing import Measurement
from torchtd.results.scores import SCORES, SHARES
from torchtd.results.statistics import median

if TYPE_CHECKING:
    from torchtd.results.run import Run

_READING = (
    "A score's own name has its mean over the learners that have one, which a few bad learners can "
    "drag far down. Its _median is over all the learners, and null if half of them have none."
)


def summarise(run: "Run") -> dict[str, Any]:
    record, execution = run.record, run.execution
    scores = {name: run.scores[name] for name in SCORES}

    def total(name: str) -> int:
        return int(run.results[name].sum())

    medians = {
        f"{name}_median": _defined(median(scores[name].numpy(), score.sign))
        for name, score in SCORES.items()
        if score.source != "task" and name not in SHARES
    }
    means = {name: _mean(scores[name], SCORES[name].lacking is not None) for name in SCORES}
    return {
        "algo": record.settings.algo,
        "env": record.settings.env,
        "n_envs": run.n_envs,
        "finished": run.finished,
        **medians,
        **means,
        "greedy_return_interval": _interval(scores["greedy_return"]),
        "greedy_return_learners": int(scores["greedy_return"].isfinite().sum()),
        **_best(run),
        "diverged_learners": total("diverged"),
        "unrewarded_learners": run.n_envs - total("rewarded"),
        "total_steps": total("steps"),
        "total_episodes": total("episodes"),
        "time_limit": record.time_limit,
        "episode_cap": record.episode_cap,
        "truncated_episodes": total("truncations"),
        "truncated_share": total("truncations") / total("episodes") if total("episodes") else None,
        "path": record.path,
        "device": execution.device,
        "engine": execution.engine,
        "train_seconds": execution.train_seconds,
        "meanings": {"means and medians": _READING}
        | {name: SCORES[name].meaning for name, mean in means.items() if mean is not None},
    }


def _best(run: "Run") -> dict[str, Any]:
    """The best learner's headline score: exact, or from fresh episodes."""
    best: dict[str, Any] = {"headline": run.headline, "best_learner": None, "best_score": None}
    best["best_score_interval"] = [None, None]
    if run.scores[run.headline].isnan().all():
        return best
    best["best_learner"] = run.best_learner
    if run.mdp:
        figures = [float(run.scores[run.headline][run.best_learner])] * 3
    elif measured := best_measurement(run):
        figures = [measured.value, measured.low, measured.high]
    else:
        return best
    value, *ends = map(_defined, figures)
    return best | {"best_score": value, "best_score_interval": ends}


def best_measurement(run: "Run") -> Measurement | None:
    saved = run.execution.measured.get(str(run.best_learner))
    return Measurement(*saved) if saved and saved[0] == run.headline else None


def _mean(values: torch.Tensor, may_lack: bool) -> float | None:
    present = values[values.isfinite()] if may_lack else values
    alike = len(present) and present.min() == present.max()  # whose sum may round
    return _defined(present[0] if alike else present.mean())


def _interval(values: torch.Tensor) -> list[float | None]:
    """The mean's. Under a heavy tail Student's reaches past the best learner, where it is cut."""
    present = values[values.isfinite()]
    if len(present) < 2:
        return [None, None]
    ends = mean_over_learners(Curve(np.zeros(1), present[:, None])).interval
    return [_defined(end[0].clip(float(present.min()), float(present.max()))) for end in ends]


def _defined(number: Any) -> float | None:
    """Strict JSON has no NaN or infinity."""
    return float(number) if math.isfinite(number) else None
