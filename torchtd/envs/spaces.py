"""Numbering the values of a Gymnasium space, so that each has a row or column in a table."""

import json
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from torchtd.checks import MOST, to_numpy
from torchtd.envs.descriptions import describe, rebuild
from torchtd.envs.parts import part_of, resolve_bins
from torchtd.errors import UsageError

_MOST_REMEMBERED = 2**22  # numbers, in the values whose rows a codec remembers


class Codec:
    """Maps a space's values to 0 … size - 1 and back; the last dimension varies fastest.

    `bins` cuts each dimension of the space's Boxes into equal intervals. Values beyond the
    bounds fall in the outer bins.
    """

    size: int
    grows = False  # whether training adds rows, as it meets values

    def __init__(self, space: Space, bins: Any = None) -> None:
        self.space = space
        self._leaves = leaves(space, space)
        self.bins = resolve_bins(self._leaves, bins)
        self._start = int(space.start) if isinstance(space, spaces.Discrete) else None
        self.remembered: dict[Hashable, int] = {}  # rows, by `key_of` their values
        self.n_numbers = sum(math.prod(leaf.shape or ()) for leaf in self._leaves)
        self._room = 0 if self.bins else _MOST_REMEMBERED // (self.n_numbers + 8)
        self._cuts: list[Any] = []  # the dimensions, if the space is one binned Box
        self._lay_out()

    def _lay_out(self) -> None:
        remaining = iter(self.bins) if self.bins else None
        self._parts: list[Any] = [part_of(leaf, remaining) for leaf in self._leaves]
        counts = [int(count) for part in self._parts for count in part.radix]
        self.size = 1
        for count in counts:
            self.size *= count
            if not 0 < self.size <= MOST:
                raise UsageError(
                    f"{self.space} has more values than the {MOST:,} a table can hold. Use fewer "
                    "bins, or wrap the env so that it has a smaller space."
                )
        self._counts = np.array(counts)
        self.strides = self.size // np.cumprod(counts)
        if self.bins and isinstance(self.space, spaces.Box) and self.space.shape:
            self._cuts = self.dimensions

    @property
    def dimensions(self) -> list[tuple[int, float, float | None]]:
        """(count, low, the width of a bin or None) for each number in a value, as `strides` is."""
        return [
            (int(count), part.low[i].item(), None if part.width is None else float(part.width[i]))
            for part in self._parts
            for i, count in enumerate(part.radix)
        ]

    @property
    def n_known(self) -> int:
        """How many of the rows, from the first, stand for a value."""
        return self.size

    def admitting(self) -> "Codec":
        """The codec for one batch of learners to train with."""
        return self

    def frozen(self) -> "Codec":
        """The codec as it now is, which gives out no more rows."""
        return self

    def encode(self, batch: Any, only: Any = slice(None)) -> np.ndarray:
        """int64 [n], from values batched as a vector env does; `only` selects among them."""
        if self._start is not None:
            values = to_numpy(batch)[only]
            if values.dtype == np.int64 and values.ndim == 1:
                rows = values - self._start
                # Read as unsigned, a negative row is a huge one, so one test covers both ends.
                if rows.view(np.uint64).max(initial=0) < self.size:
                    return rows
        return self._encode(batch, only)

    def encode_one(self, value: Any) -> int:
        """The row of one value."""
        key = key_of(value) if self._room else None
        row = self.remembered.get(key, -1)
        if row < 0:
            row = self._row_of_plain(value)
            if not 0 <= row < self.size:
                row = int(self._encode(value, None)[0])
            if key is not None and len(self.remembered) < self._room:
                self.remembered[key] = row
        return row

    def _row_of_plain(self, value: Any) -> int:
        """The commonest values' rows, without the cost of NumPy's calls; else -1."""
        if self._start is not None and isinstance(value, int | np.integer):
            return int(value) - self._start
        if not (self._cuts and type(value) is np.ndarray and value.shape == self.space.shape):
            return -1
        row = 0
        try:
            for number, (count, low, width) in zip(value.tolist(), self._cuts, strict=True):
                digit = (number - low) / width
                row = row * count + (
                    0 if digit < 0 else count - 1 if digit >= count else int(digit)
                )
        except (TypeError, ValueError):
            return -1
        return row

    def encode_each(self, values: Any) -> np.ndarray:
        """int64 [n], from a sequence of n single values."""
        return np.array([self.encode_one(value) for value in values], np.int64)

    def rows_of(self, given: Any) -> tuple[np.ndarray, bool]:
        """(int64 [n], whether it was a batch), from one value, a list of them or a batch."""
        try:
            ranks = [to_numpy(each).ndim for each in leaves(self.space, given)]
            batched = ranks[0] > len(self._leaves[0].shape or ())
        except (LookupError, TypeError, ValueError):
            batched = isinstance(given, list | np.ndarray)
        if not batched:
            return self.encode_each([given]), False
        nested = isinstance(self.space, spaces.Tuple | spaces.Dict)
        listed = nested and isinstance(given, list | np.ndarray)
        return self.encode_each(given) if listed else self.encode(given), True

    def _encode(self, whole: Any, index: Any) -> np.ndarray:
        try:
            arrays = [to_numpy(values)[index] for values in leaves(self.space, whole)]
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(f"{whole!r} does not fit the space {self.space}.") from error
        return self._rows(arrays)

    def _rows(self, arrays: list[np.ndarray]) -> np.ndarray:
        """int64 [n], from each leaf's values [n, *shape]."""
        digits = [part.digits(values) for part, values in zip(self._parts, arrays, strict=True)]
        return np.concatenate(digits, axis=1) @ self.strides

    def decode(self, rows: Any) -> Any:
        """The batched values of rows [n]; for a Box, the centres of the bins."""
        if self._start is not None:
            return (to_numpy(rows) + self._start).astype(self.space.dtype, copy=False)
        return assemble(self.space, iter(self._values(to_numpy(rows))))

    def decode_one(self, row: int) -> Any:
        """The value of one row."""
        if self._start is not None:
            return int(row) + self._start
        return _first(self.space, self._values(np.array([row])))

    def _entries(self, rows: np.ndarray) -> list[np.ndarray]:
        """Each leaf's values [n, d], with the number of its bin in place of one that is binned."""
        digits = rows[:, None] // self.strides % self._counts
        columns = np.split(digits, np.cumsum([len(part.radix) for part in self._parts]), axis=1)
        return [part.entries(own) for part, own in zip(self._parts, columns, strict=False)]

    def _values(self, rows: np.ndarray) -> list[np.ndarray]:
        """Each leaf's values [n, *shape]."""
        values = []
        for leaf, part, flat in zip(self._leaves, self._parts, self._entries(rows), strict=True):
            if part and part.width is not None:
                flat = part.low + (flat + 0.5) * part.width
            values.append(flat.astype(leaf.dtype).reshape(len(rows), *leaf.shape or ()))
        return values

    def columns(self, name: str, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The values of rows [n] as a column for each dimension, or two for the edges of bins."""
        if self._start is not None:
            return {name: self.labels(rows)}
        found: dict[str, np.ndarray] = {}
        numbers = iter(range(self.n_numbers))
        for part, flat in zip(self._parts, self._entries(rows), strict=True):
            for i, column in enumerate(flat.T):
                title = f"{name}_{next(numbers)}" if self.n_numbers > 1 else name
                if part and part.width is not None:
                    inner = part.low[i] + part.width[i] * np.arange(1, part.radix[i])
                    edges = np.hstack([-np.inf, inner, np.inf])
                    found |= {f"{title}_low": edges[column], f"{title}_high": edges[column + 1]}
                else:
                    found[title] = column
        return found

    def labels(self, rows: Any) -> np.ndarray:
        """[n]: the values of rows [n] as numbers or text, or tuples if they have several parts."""
        if self._start is not None:  # the model of a log has the log's own labels
            own = getattr(self.space, "labels", None)
            return self.decode(rows) if own is None else own[to_numpy(rows)]
        distinct, codes = np.unique(to_numpy(rows), return_inverse=True)
        labels = _labels(self.space, (values.tolist() for values in self._values(distinct)))
        return np.fromiter(labels, object, len(distinct))[codes]

    def same_space(self, other: "Codec") -> bool:
        return (describe(self.space), self.bins) == (describe(other.space), other.bins)

    def to_json(self) -> dict[str, Any]:
        """Plain lists and numbers from which `from_json` rebuilds this codec."""
        return {"space": describe(self.space), "bins": self.bins}

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "Codec":
        if "met" not in saved:
            return Codec(rebuild(saved["space"]), saved["bins"])
        from torchtd.envs.met import MetCodec

        return MetCodec(rebuild(saved["space"]), saved["bins"], saved["met"], saved["grows"])

    def to_array(self) -> np.ndarray:
        """uint8 [bytes], for `from_array`."""
        return np.frombuffer(bytearray(json.dumps(self.to_json()), "ascii"), np.uint8)

    @staticmethod
    def from_array(saved: Any) -> "Codec":
        return Codec.from_json(json.loads(to_numpy(saved).tobytes()))


Codecs = tuple[Codec, Codec]  # of the observations, and of the actions


def action_codec(space: Space) -> Codec:
    try:
        return Codec(space)
    except UsageError as error:
        raise UsageError(
            f"The action space {space} is not supported: a table needs Discrete or MultiDiscrete "
            "actions, and not too many. gymnasium.wrappers.DiscretizeAction converts a Box."
        ) from error


def key_of(value: Any) -> Hashable:
    """A quick stand-in for a value in a dict, or None if it has none."""
    kind = type(value)
    if kind is np.ndarray:
        return None if value.dtype.hasobject else (value.tobytes(), value.dtype, value.shape)
    if kind is tuple or kind is list:
        for each in value:
            if type(each) is not int:
                keys = tuple(map(key_of, value))
                return None if None in keys else keys
        return tuple(value)
    if kind is dict:
        return key_of([*value, *value.values()])
    return value if isinstance(value, (int, str, float, np.generic)) else None


def leaves(space: Space, whole: Any) -> list[Any]:
    """The innermost members of a nested value of `space`, or of the space itself."""
    if isinstance(space, spaces.Tuple):
        members = zip(space.spaces, whole, strict=True)
    elif isinstance(space, spaces.Dict):
        members = zip(space.values(), [whole[key] for key in space], strict=True)
    else:
        return [whole]
    return [leaf for inner, value in members for leaf in leaves(inner, value)]


def unflatten(space: Space, flat: np.ndarray) -> Any:
    """One value from its numbers [d], in the order of its leaves, or a batch from [n, d]."""
    members = leaves(space, space)
    ends = np.cumsum([math.prod(leaf.shape) for leaf in members])
    values = [
        own.astype(leaf.dtype).reshape(len(own), *leaf.shape)
        for leaf, own in zip(members, np.split(np.atleast_2d(flat), ends, 1), strict=False)
    ]
    return _first(space, values) if flat.ndim == 1 else assemble(space, iter(values))


def _labels(space: Space, leaves: Iterator[list[Any]]) -> list[Any]:
    if isinstance(space, spaces.Tuple | spaces.Dict):
        inner = space.values() if isinstance(space, Mapping) else space.spaces
        return list(zip(*(_labels(each, leaves) for each in inner), strict=True))
    return [_tupled(value) for value in next(leaves)]


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value


def _first(space: Space, batches: list[np.ndarray]) -> Any:
    return assemble(space, (each[0] if each.ndim > 1 else each.item(0) for each in batches))


def assemble(space: Space, values: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(inner, values) for inner in space.spaces)
    if isinstance(space, spaces.Dict):
        return {key: assemble(inner, values) for key, inner in space.spaces.items()}
    return next(values)
