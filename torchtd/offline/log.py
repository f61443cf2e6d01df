"""A log as checked arrays, with the user's labels turned into numbers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from torchtd.envs.labels import listed


@dataclass
class Log:
    """N steps, each episode's in time order. Episode e starts at step `first[e]`."""

    first: np.ndarray  # int64 [E + 1]
    state: np.ndarray  # int32 [N]; the states that are left have the lowest numbers
    action: np.ndarray  # int32 [N], all 0 if actions are not read
    reward: np.ndarray  # float64 [N]
    next_state: np.ndarray  # int32 [N], NONE after termination and where the log does not say
    terminated: np.ndarray  # bool [N]
    propensity: np.ndarray | None  # float64 [N]
    states: pd.DataFrame  # the label of each number, in one column or several
    actions: pd.DataFrame
    unbroken: bool = True  # whether each step of an episode leads to the next
    columns: dict[str, list[str]] = field(default_factory=dict)  # that played each role
    ignored: list[str] = field(default_factory=list)  # the other columns and entries

    def name(self, state: Any) -> str:
        return repr(listed(self.states.iloc[[state]])[0])
