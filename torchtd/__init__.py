"""Tabular Monte Carlo and temporal-difference learning, for thousands of learners at once."""

import importlib
from typing import TYPE_CHECKING, Any

from torchtd import parallel  # noqa: F401  (it must be ready before any fork)
from torchtd.envs.finite.mdp import MDP
from torchtd.envs.finite.textbook import register
from torchtd.errors import UsageError
from torchtd.settings import Settings

__version__ = "0.3.0"

# These are imported on first use, so that `--help` and `gymnasium.make` do not wait for torch.
_MODULES = {
    "Fit": "offline",
    "Interrupted": "training.supervisor",
    "Learner": "training.learner",
    "Run": "results.run",
    "Simulator": "envs.simulator",
    "Solution": "exact",
    "Study": "sweeps.study",
    "collect": "offline.collecting",
    "fit": "offline",
    "listing": "training.listing",
    "load": "loading",
    "make_vec": "envs.vector",
    "report": "reports.page",
    "solve": "exact",
    "sweep": "sweeps.sweep",
    "train": "training.train",
}
if TYPE_CHECKING:
    from torchtd import rules as rules
    from torchtd.envs.simulator import Simulator
    from torchtd.envs.vector import make_vec
    from torchtd.exact import Solution, solve
    from torchtd.loading import load
    from torchtd.offline import Fit, fit
    from torchtd.offline.collecting import collect
    from torchtd.reports.page import report
    from torchtd.results.run import Run
    from torchtd.sweeps.study import Study
    from torchtd.sweeps.sweep import sweep
    from torchtd.training.learner import Learner
    from torchtd.training.listing import listing
    from torchtd.training.supervisor import Interrupted
    from torchtd.training.train import train
else:  # hidden from type checkers, which would otherwise accept any name

    def __getattr__(name: str) -> Any:
        if name == "rules":
            return importlib.import_module("torchtd.rules")
        if name not in _MODULES:
            raise AttributeError(f"module 'torchtd' has no attribute {name!r}")
        return getattr(importlib.import_module(f"torchtd.{_MODULES[name]}"), name)


__all__ = [
    "MDP",
    "Fit",
    "Interrupted",
    "Learner",
    "Run",
    "Settings",
    "Simulator",
    "Solution",
    "Study",
    "UsageError",
    "collect",
    "fit",
    "listing",
    "load",
    "make_vec",
    "report",
    "solve",
    "sweep",
    "train",
]

register()


def __dir__() -> list[str]:
    return __all__
