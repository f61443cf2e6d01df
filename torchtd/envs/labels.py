"""The names that a log or a table gives to states and actions, and their rows in an env."""

import ast
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from gymnasium.spaces import Discrete, Text

from torchtd.envs.spaces import Codec, unflatten
from torchtd.errors import UsageError

NONE = -1  # in place of the number of a label that is not there
ONLY_STATE = 0  # the label of the one state of a log without states
_WRAPPED = re.compile(r"(?:np\.\w+|array|tensor)\(([^()]*?)(?:, *dtype=[\w.]+)?\)")
_WHOLE = re.compile(r"-?(0|[1-9]\d*)(\.0*)?")
_FRACTION = re.compile(r"-?(0|[1-9]\d*)\.\d*[1-9]|-?\d(\.\d+)?e[+-]\d\d")
_GAP = re.compile(r"(?<=[\d.\]e])\s+(?=[-\d\[TF])")  # between the entries that NumPy prints


class Labelled(Discrete):
    """The states or the actions of a log's model. Number i stands for `labels[i]`."""

    def __init__(self, labels: Sequence[Any]) -> None:
        super().__init__(len(labels))
        self.labels = np.fromiter(labels, object, len(labels))


def listed(labels: pd.DataFrame) -> list[Any]:
    """Each row as plain Python: a tuple if there are several columns."""
    if labels.shape[1] == 1:
        return [*map(tupled, labels.iloc[:, 0].tolist())]
    return list(labels.itertuples(index=False, name=None))


def in_order(labels: pd.DataFrame) -> np.ndarray:
    """The order in which to list labels: as numbers where all are numbers, and else as text."""

    def key(column: pd.Series) -> pd.Series:
        try:
            return column.astype(float) if column.dtype.kind == "O" else column
        except (TypeError, ValueError):
            return column.astype(str)

    return labels.sort_values(list(labels), key=key, kind="stable").index.to_numpy()


def tupled(value: Any) -> Any:
    """With tuples in place of lists, arrays and dicts, so that it can be a key."""
    if isinstance(value, np.ndarray | np.str_) or hasattr(value, "detach"):
        value = value.tolist()
    elif isinstance(value, Mapping):
        value = [value[key] for key in sorted(value)]
    return tuple(map(tupled, value)) if isinstance(value, list | tuple) else value


def unwrapped(text: str) -> str:
    """`text` without the np.float64(…), array(…) or tensor(…) that printing a value adds."""
    return _WRAPPED.sub(r"\1", text) if "(" in text else text


def meaning(label: Any) -> Hashable:
    """What a label stands for, however it was written: 2, "2" and "2.0" are one, but not "02"."""
    if not isinstance(label, str):
        label = tupled(label)
        return tuple(map(meaning, label)) if isinstance(label, tuple) else label
    text = unwrapped(label)
    if _WHOLE.fullmatch(text):
        return int(text.partition(".")[0])
    if _FRACTION.fullmatch(text):
        return float(text)
    if text.startswith(("(", "[")) and text.endswith((")", "]")):
        with suppress(ValueError, SyntaxError, TypeError):
            parts = ast.literal_eval(text if "," in text else _GAP.sub(",", text))
            # Other brackets may be part of a name, or the ends of an interval.
            return meaning(parts) if isinstance(parts, list | tuple) else label
    return {"True": True, "False": False, "TRUE": True, "FALSE": False}.get(text, label)


class Places:
    """Finds labels in a list: as they are spelled, or else by their meaning."""

    def __init__(self, labels: Iterable[Any]) -> None:
        self._places = {label: place for place, label in enumerate(labels)}
        self._meant: dict[Hashable, int] = {}

    def find(self, label: Any) -> int:
        """Its place, or NONE."""
        if (label := tupled(label)) in self._places:
            return self._places[label]
        self._meant = self._meant or {meaning(each): at for each, at in self._places.items()}
        return self._meant.get(meaning(label), NONE)

    def find_all(self, labels: Iterable[Any]) -> np.ndarray:
        return np.fromiter(map(self.find, labels), np.int64)


def numbers_in(codec: Codec, labels: Sequence[Any], whose: str) -> np.ndarray:
    """int64 [n]: each label's row or column in an env's tables, or NONE if it has none yet.

    `whose` says in an error what the labels are, such as "The log's state".
    """
    if isinstance(codec.space, Labelled):
        return Places(codec.space.labels).find_all(labels)

    @cache
    def number(label: Any) -> int:
        try:
            value = label if isinstance(codec.space, Text) else meaning(label)
            if isinstance(value, tuple):
                value = unflatten(codec.space, np.array(flattened_label(value), float))
            return codec.encode_one(value)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"{whose} {label!r} is not in the env's space, {codec.space}. Use the env's own "
                "observations and actions as labels."
            ) from error

    numbers = np.fromiter(map(number, map(tupled, labels)), np.int64, len(labels))
    return np.where(numbers < codec.n_known, numbers, NONE)


def flattened_label(label: Any) -> list[Any]:
    """The single numbers or texts in a label that may have tuples within tuples."""
    if not isinstance(label, tuple):
        return [label]
    return [single for part in label for single in flattened_label(part)]
