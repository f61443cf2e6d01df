"""Batch learning from logged episodes, and recording such episodes."""

from torchtd.offline.collecting import collect
from torchtd.offline.estimates import NotConverged
from torchtd.offline.fitting import fit
from torchtd.offline.result import Fit

__all__ = ["Fit", "NotConverged", "collect", "fit"]
