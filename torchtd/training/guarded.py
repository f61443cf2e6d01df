"""Tensors that refuse a write which would not reach the table that they show."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torchtd.errors import UsageError

Check = Callable[[], bool]


class GuardedTensor(torch.Tensor):
    """A write to it, or to a view of it, raises unless `is_live()`. Other results are plain."""

    refusal: str
    is_live: Check

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        guards = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
        args, kwargs = tree_map_only(cls, _plain, (args, kwargs or {}))
        # torch counts the writes to a tensor, and an alias shares the count.
        aliases = list(map(_plain, guards))
        versions = [alias._version for alias in aliases]
        result = func(*args, **kwargs)
        for guard, alias, version in zip(guards, aliases, versions, strict=True):
            if alias._version != version and not guard.is_live():
                raise UsageError(guard.refusal)

        def protected(output: torch.Tensor | np.ndarray) -> Any:
            if isinstance(output, np.ndarray):
                output.flags.writeable = output.flags.writeable and output.base is None
                return output
            for guard, alias in zip(guards, aliases, strict=True):
                if not output.is_sparse and output.untyped_storage() is alias.untyped_storage():
                    return guarded(output, guard.refusal, guard.is_live)
            return output

        if isinstance(result, list):  # of numbers, which would be slow to walk
            return result
        return tree_map_only((torch.Tensor, np.ndarray), protected, result)


def guarded(tensor: torch.Tensor, refusal: str, is_live: Check = lambda: False) -> torch.Tensor:
    """An alias of `tensor`. A write raises a UsageError that says `refusal`, unless `is_live()`."""
    with torch.inference_mode(False):  # in which writes would not be counted
        alias = (tensor.clone() if tensor.is_inference() else tensor).as_subclass(GuardedTensor)
    alias.refusal, alias.is_live = refusal, is_live
    return alias


def _plain(tensor: GuardedTensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor)
