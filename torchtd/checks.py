"""Reading the numbers that users give, with errors that name them."""

import reprlib
from numbers import Real
from typing import Any

import numpy as np

from torchtd.errors import UsageError

MOST = 2**31 - 1  # steps, episodes or learners, which kernels count in 32 bits


def to_numpy(values: Any) -> np.ndarray:
    """An array, a list, or a tensor on any device, as a NumPy array."""
    if type(values) is np.ndarray:
        return values
    return values.detach().cpu().numpy() if hasattr(values, "detach") else np.asarray(values)


def array(name: str, value: Any) -> np.ndarray:
    """A float64 copy of `value`, of any shape."""
    try:
        return np.array(to_numpy(value), np.float64)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be made of numbers, not {reprlib.repr(value)}.") from error


def whole(name: str, value: Any, least: int, most: int = MOST) -> int:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and least <= value <= most and value == int(value)):
        raise UsageError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)
