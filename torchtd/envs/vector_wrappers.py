"""What Gymnasium's vector wrappers need from a `make_vec` env.

A wrapper tells its env nothing, so the call stack is the only way to know which one is calling.
"""

import inspect
import traceback
from types import FrameType

import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorObservationWrapper, VectorWrapper
from gymnasium.vector.utils import iterate
from gymnasium.wrappers import vector as wrappers

# These and their subclasses, such as ClipReward and DtypeObservation, compute with NumPy.
_NUMPY_WRAPPERS = (
    wrappers.RecordEpisodeStatistics,
    wrappers.NormalizeReward,
    wrappers.NormalizeObservation,
    wrappers.DictInfoToList,
    wrappers.VectorizeTransformObservation,
    wrappers.VectorizeTransformAction,
    wrappers.VectorizeTransformReward,
)


def numpy_callers(frame: FrameType | None, method: str) -> list[VectorWrapper]:
    """The wrappers that need NumPy arrays, and whose `method` is running in or above `frame`."""
    found: list[VectorWrapper] = []
    while frame:
        if frame.f_code.co_name == method and isinstance(
            caller := frame.f_locals.get("self"), _NUMPY_WRAPPERS
        ):
            found.append(caller)
        frame = frame.f_back
    return found


def observation_wrapper_being_made() -> VectorWrapper | None:
    """The observation wrapper that is checking its env's autoreset mode just now, if any."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is VectorObservationWrapper.__init__.__code__:
            return frame.f_locals["self"]
    return None


def adapted(result: tuple, callers: list[VectorWrapper], observation_space: Space) -> tuple:
    """`result`, with final observations of several parts in a form that DictInfoToList splits."""
    info = result[-1]
    is_nested = isinstance(info.get("final_obs"), tuple | dict)
    if is_nested and any(isinstance(each, wrappers.DictInfoToList) for each in callers):
        info["final_obs"] = np.fromiter(iterate(observation_space, info["final_obs"]), object)
    return result
