"""What a `Codec` does on the host, done in the kernel with the same results."""

import functools
import math
import operator
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from torchtd.envs.parts import part_of
from torchtd.envs.spaces import Codec, leaves
from torchtd.ops import Value, clip, constant
from torchtd.ops.faults import Faults
from torchtd.ops.value import as_value


def action_of(actions: Codec, index: Value) -> Any:
    """The env's own action: a number, or a tuple of them where it has several parts."""
    if isinstance(actions.space, spaces.Discrete):
        start = int(actions.space.start)
        index = index.within(0, actions.size - 1)
        return index + start if start else index.below(actions.size)
    parts = zip(actions.dimensions, actions.strides.tolist(), strict=True)
    return tuple(
        (index // stride % count).within(0, count - 1) + int(low)
        for (count, low, _), stride in parts
    )


def observation_of(space: Space, numbers: list[Any], faults: Faults) -> list[Value]:
    """Each number in its own dtype. Those that are discrete are kept within the space."""
    places = [(leaf, i) for leaf in leaves(space, space) for i in range(math.prod(leaf.shape))]
    if len(numbers) != len(places):
        raise ValueError(f"it gives {len(numbers)} numbers, and {space} has {len(places)}")
    observation, continuous = [], []
    for place, (number, (leaf, i)) in enumerate(zip(numbers, places, strict=True)):
        what = f"number {place} of the observation" if len(places) > 1 else "the observation"
        if not isinstance(leaf, spaces.Box):
            part = part_of(leaf, None)
            low = int(part.low[i])
            observation.append(faults.index(number, low, int(part.radix[i]), what) + low)
        elif leaf.dtype.kind == "f":
            continuous.append(
                as_value(number, getattr(torch, np.result_type(leaf.dtype, "f").name))
            )
            observation.append(continuous[-1])
        else:
            observation.append(faults.whole(number, what))
    if continuous:
        defined = functools.reduce(operator.and_, (x == x for x in continuous))
        faults.require(defined, "the observation has a NaN")
    return observation


def row_of(codec: Codec, observation: list[Value], faults: Faults) -> Value:
    row = constant(0, torch.int32)
    parts = zip(observation, codec.dimensions, codec.strides.tolist(), strict=True)
    for x, (count, low, width), stride in parts:
        if width is None:
            row += faults.index(x, int(low), count, "the observation") * stride
        else:
            bins = (x.to(torch.float64) - low) / width
            row += clip(bins, 0, count - 1).to(torch.int32, fits=True) * stride
    return row
