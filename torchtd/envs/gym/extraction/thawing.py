"""Frozen values, and making live ones from them.

A frozen value is an int, a str, None, or a tuple of a function here and its arguments. The function
also gets the list of the mutable objects made so far, so that shared objects are shared again.
"""

import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from torchtd.envs.gym.extraction.libraries import members_of
from torchtd.envs.gym.extraction.script import Needed, script
from torchtd.envs.gym.extraction.slots import MAPPINGS, fill
from torchtd.envs.gym.extraction.unknown import Unknown


class Reference:
    """An object that is frozen as itself, and compared by identity."""

    def __init__(self, target: Any) -> None:
        self.target = target


class Bag(set[Any]):
    """A set in the state. Its true order depends on its history, so several orders are tried."""

    ORDERS: ClassVar[list[Callable[[list[Any]], list[Any]]]] = [
        list,
        lambda items: items[::-1],
        lambda items: items[1:] + items[:1],
    ]
    order = 0
    listed: str | None = None  # the label of one whose order was used
    label = ""

    @classmethod
    def of(cls, items: Any, label: str) -> "Bag":
        bag = cls(items)
        bag.label = label
        return bag

    def __iter__(self) -> Iterator[Any]:
        items = list(super().__iter__())
        if len(items) < 2:
            return iter(items)
        Bag.listed = self.label
        # Sorted, so that the model is numbered alike whatever the hashes of text are.
        return iter(self.ORDERS[Bag.order](sorted(items, key=repr)))

    def pop(self) -> Any:
        self.remove(item := next(iter(self), None))
        return item

    def __repr__(self) -> str:
        return f"{{{repr(list(self))[1:-1]}}}" if self else "set()"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return set


def _bagged(name: str) -> Callable[..., Any]:
    def method(bag: Bag, *others: Any) -> Any:
        result = getattr(set, name)(bag, *others)
        return result if result is NotImplemented else Bag.of(result, bag.label)

    return method


_MAKERS = "copy union difference intersection __or__ __and__ __sub__ __xor__ __rand__ __rsub__"
for _name in _MAKERS.split():
    setattr(Bag, _name, _bagged(_name))


class Sparse(defaultdict[Any, Any]):
    """A defaultdict that was saved without its default entries, which merely reading it adds.

    Whatever could tell which keys it holds asks for them to be kept, under `label`.
    """

    label = ""

    def __missing__(self, key: Any) -> Any:
        if type(value := super().__missing__(key)) is defaultdict:
            value = self[key] = Sparse(value.default_factory, value)
            value.label = self.label
        return value

    def _need_keys(self, *_: Any, **__: Any) -> Any:
        script.stop(Needed({self.label}))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return defaultdict


_SEE_KEYS = """__contains__ __copy__ __delitem__ __eq__ __iter__ __len__ __ne__ __or__ __reduce_ex__
    __repr__ __reversed__ __ror__ copy get items keys pop popitem setdefault values"""
for _name in _SEE_KEYS.split():
    setattr(Sparse, _name, Sparse._need_keys)


def thaw(frozen: Any, made: list[Any]) -> Any:
    return frozen[0](made, *frozen[1:]) if type(frozen) is tuple else frozen


def is_immutable(frozen: Any) -> bool:
    """Whether thawing it once is enough."""
    return type(frozen) is not tuple or frozen[0] in (same, reference, unknown)


def same(_: list[Any], value: Any, kinds: Any = None) -> Any:
    """`kinds` tells 1 from 1.0 and True, and 0.0 from -0.0."""
    return value


def reference(_: list[Any], to: Reference) -> Any:
    return to.target


def unknown(_: list[Any], labels: frozenset[str], shift: int | None) -> Unknown:
    return Unknown(labels, shift)


def again(made: list[Any], number: int) -> Any:
    return made[number]


def array(made: list[Any], data: Any, dtype: np.dtype, shape: Any, order: Any) -> Any:
    if type(data) is bytes:
        made.append(thawed := np.ndarray(shape, dtype, data).copy(order))
    else:
        made.append(thawed := np.empty(shape, object, order))
        fill(thawed, [thaw(item, made) for item in data])
    return thawed


def view(made: list[Any], base: Any, offset: int, dtype: np.dtype, shape: Any, strides: Any) -> Any:
    made.append(thawed := np.ndarray(shape, dtype, thaw(base, made), offset, strides))
    return thawed


def container(made: list[Any], kind: type, maxlen: int | None, items: Any, are_bare: bool) -> Any:
    thawed: Any = deque(maxlen=maxlen) if kind is deque else kind()
    made.append(thawed)
    contents = items if are_bare else [thaw(item, made) for item in items]
    if kind in MAPPINGS:
        fill(thawed, contents)
    else:
        thawed += contents
    return thawed


def defaulting(made: list[Any], label: str | None, factory: Any, values: Any, keys: Any) -> Any:
    """A defaultdict. With a `label`, it has no entry that is the default."""
    made.append(thawed := Sparse() if label else defaultdict())
    thawed.default_factory = thaw(factory, made)
    if label:
        thawed.label = label  # type: ignore[attr-defined]
    values = [thaw(value, made) for value in values]
    thawed.update(zip([thaw(key, made) for key in keys], values, strict=True))
    return thawed


def unordered(made: list[Any], items: Any, label: str, is_frozen: bool) -> Any:
    contents = [thaw(item, made) for item in items]
    if is_frozen:
        return frozenset(contents)
    made.append(thawed := Bag.of(contents, label))
    return thawed


def sequence(made: list[Any], kind: Any, items: Any) -> Any:
    return tuple.__new__(kind, [thaw(item, made) for item in items])


def method(made: list[Any], function: Any, owner: Any) -> Any:
    return types.MethodType(function, thaw(owner, made))


def instance(made: list[Any], kind: Any, is_value: bool, names: Any, held: Any) -> Any:
    thawed = kind() if kind is types.SimpleNamespace else object.__new__(kind)
    if not is_value:
        made.append(thawed)
    members = members_of(kind)
    for name, frozen in zip(names, held, strict=True):
        if name in members:
            object.__setattr__(thawed, name, thaw(frozen, made))
        else:
            vars(thawed)[name] = thaw(frozen, made)
    return thawed
