"""Checking single settings, and spreading them over the learners."""

import math
import numbers
from typing import Any

import numpy as np
import torch

from torchtd.algorithms.schedules import Schedule
from torchtd.envs.spaces import to_numpy
from torchtd.errors import UsageError

MOST = 2**31 - 1
_FORMS = (
    "a number, one number for each learner, linear:START:END[:FRACTION], "
    "exp:START:END[:FRACTION] or visits:POWER"
)
# Each setting's lowest and highest value. The temperature's are what float32 can divide by.
_RANGES = {"temperature": (1e-30, 1e30), "n_step": (1, math.inf)}


def whole(name: str, value: Any, least: int, most: int = MOST) -> int:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and least <= value <= most and value == int(value)):
        raise UsageError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


def array(name: str, value: Any) -> np.ndarray:
    """`value` as float64, of any shape."""
    try:
        return np.array(to_numpy(value), np.float64)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be made of numbers, not {value!r}.") from error


def per_learner(name: str, value: Any, n_envs: int) -> np.ndarray:
    """float64 [n_envs], from one number or one for each learner."""
    given = array(name, value)
    if given.shape not in ((), (n_envs,)):
        raise UsageError(
            f"{name} has shape {list(given.shape)}. Give one number, or one for each of the "
            f"{n_envs} learners; to compare several values, use sweep."
        )
    low, high = _RANGES.get(name, (0, 1))
    good = (low <= given) & (given <= high)
    if name == "n_step":
        good &= given == given.round()
    if not good.all():
        allowed = {"temperature": "above 0", "n_step": "a whole number, 1 or more"}
        raise UsageError(
            f"{name} must be {allowed.get(name, 'from 0 to 1')}, not {given[~good].flat[0]:g}."
        )
    # No episode is longer than MOST, so a larger n_step means the same.
    return np.broadcast_to(given.clip(max=MOST) if name == "n_step" else given, n_envs)


def schedule(name: str, value: Any, n_envs: int, budget: int | None) -> Schedule:
    def spread(number: float) -> np.ndarray:
        return np.broadcast_to(np.float64(number), n_envs)

    if not (isinstance(value, str) and any(map(str.isalpha, value.partition(":")[0][:2]))):
        start = per_learner(name, value, n_envs)
        return Schedule("constant", start, start, spread(1))
    kind, *texts = value.split(":")
    lengths = {"linear": (2, 3), "exp": (2, 3), "visits": (1,)}
    if len(texts) not in lengths.get(kind, ()):
        raise UsageError(f"{name} must be {_FORMS}; got {value!r}.")
    parts = array(f"{name}'s schedule", texts)
    if kind == "visits":
        if not 0 <= parts[0] <= 1:
            raise UsageError(f"The power in {name}={value!r} must be from 0 to 1.")
        return Schedule(kind, spread(parts[0]), spread(parts[0]), spread(1))
    start, end = (per_learner(name, part, n_envs) for part in parts[:2])
    fraction = parts[2] if len(parts) == 3 else 1.0
    if not 0 < fraction <= 1:
        raise UsageError(f"The fraction in {name}={value!r} must be above 0 and at most 1.")
    if kind == "exp" and not (parts[:2] >= 1e-30).all():
        raise UsageError(f"{name}={value!r} cannot reach 0 by halving. Use linear, or end above 0.")
    if budget is None:
        raise UsageError(f"{name}={value!r} runs over a budget, so give steps or episodes.")
    return Schedule(kind, start, end, spread(fraction * budget))


def initial_table(
    value: Any, n_envs: int, n_states: int, width: int, real: torch.dtype
) -> np.ndarray:
    """float64 [1 or n_envs, 1 or S, 1 or A]"""
    given = array("init", value)
    shapes: dict[tuple, tuple] = {(n_envs, n_states): (n_envs, n_states, 1)} if width == 1 else {}
    shapes |= {
        (): (1, 1, 1),
        (n_states,): (1, n_states, 1),
        (n_states, width): (1, n_states, width),
        (n_envs, n_states, width): (n_envs, n_states, width),
    }
    if given.shape not in shapes:
        raise UsageError(
            f"init has shape {list(given.shape)}. Give a number, or a table of shape "
            f"[{n_states}], [{n_states}, {width}] or [{n_envs}, {n_states}, {width}]."
        )
    if not np.abs(given).max() <= torch.finfo(real).max:
        raise UsageError(f"init must be finite in {real}, and {np.abs(given).max()} is not.")
    return given.reshape(shapes[given.shape])
