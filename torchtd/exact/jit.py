"""Compiling the solvers' inner loops with Numba."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """It may call only compiled functions of its own file: Numba's cache misses edits elsewhere."""
    try:
        return njit(function, cache=True, nogil=True, error_model="numpy", **options)
    except RuntimeError:  # neither the install nor the home folder can be written
        return njit(function, nogil=True, error_model="numpy", **options)
