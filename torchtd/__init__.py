"""Tabular Monte Carlo and temporal-difference learning, for thousands of learners at once."""

import importlib
from typing import TYPE_CHECKING, Any

from torchtd.envs.textbook import register
from torchtd.errors import UsageError
from torchtd.settings import Settings

if TYPE_CHECKING:
    from torchtd.envs.mdp import MDP
    from torchtd.exact import solve
    from torchtd.experiments.report import report
    from torchtd.experiments.study import Study, load
    from torchtd.experiments.sweep import sweep
    from torchtd.learner import Learner
    from torchtd.offline import Fit, collect, fit
    from torchtd.run import Run
    from torchtd.training.session import Interrupted
    from torchtd.training.train import train
    from torchtd.vector import make_vec

__all__ = [
    "MDP",
    "Fit",
    "Interrupted",
    "Learner",
    "Run",
    "Settings",
    "Study",
    "UsageError",
    "collect",
    "fit",
    "load",
    "make_vec",
    "report",
    "solve",
    "sweep",
    "train",
]
# Imported on first use, so that `--help` and `gymnasium.make` do not wait for torch.
_MODULES = {
    "MDP": "envs.mdp",
    "solve": "exact",
    "report": "experiments.report",
    "Study": "experiments.study",
    "load": "experiments.study",
    "sweep": "experiments.sweep",
    "Learner": "learner",
    "collect": "offline",
    "Fit": "offline",
    "fit": "offline",
    "Run": "run",
    "Interrupted": "training.session",
    "train": "training.train",
    "make_vec": "vector",
}

register()


def __getattr__(name: str) -> Any:
    if name == "rules":
        return importlib.import_module("torchtd.rules")
    if name not in _MODULES:
        raise AttributeError(f"module 'torchtd' has no attribute {name!r}")
    return getattr(importlib.import_module(f"torchtd.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
