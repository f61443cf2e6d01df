"""A hash of what users' code asks for, whatever torchtd then records for it."""

import copy
import hashlib
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch

from torchtd.checks import to_numpy
from torchtd.ops.memory import Registers
from torchtd.ops.tape import current_tape
from torchtd.ops.value import Value


class Transcript:
    """Each operation that is called, by its name and arguments. Saved runs keep the hash."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self._names: dict[object, tuple[str, Any]] = {}  # with the thing, so that its id lasts

    def call(self, run: Callable, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """Note a call of `function`, and have `run` make it."""
        result = run(function, *args, **kwargs)
        if isinstance(result, Value):  # a name of its own, even if it is one of the arguments
            result = copy.copy(result)
        self.note(function.__name__, args, kwargs, result)
        return result

    def note(self, *things: Any) -> None:
        self.hash.update(f"{current_tape().depth} {self._text(things)}\n".encode())

    def _text(self, thing: Any) -> str:
        if isinstance(thing, Value | Registers):
            return self._names.setdefault(id(thing), (f"v{len(self._names)}", thing))[0]
        if isinstance(thing, torch.Tensor):
            thing = to_numpy(thing)
        if isinstance(thing, np.ndarray) and thing.dtype.kind in "biuf":
            key = thing.ctypes.data, thing.shape, thing.strides, thing.dtype
            if key not in self._names:
                contents = hashlib.sha256(thing.tobytes())
                self._names[key] = f"{thing.shape} {contents.hexdigest()}", thing
            return self._names[key][0]
        if isinstance(thing, Mapping):
            return self._text(list(thing.items()))
        if isinstance(thing, np.generic):
            return str(thing.item())
        if isinstance(thing, str | Number | torch.dtype):
            return str(thing)
        # Anything else is torchtd's own, such as the `self` of a draw.
        return f"[{', '.join(map(self._text, thing))}]" if np.iterable(thing) else ""
