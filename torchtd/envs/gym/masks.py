"""Action masks, in the places and forms in which envs give them."""

import inspect
from collections.abc import Mapping, Sequence
from functools import reduce
from random import Random
from typing import Any

import gymnasium
import numpy as np

from torchtd.checks import to_numpy
from torchtd.envs.spaces import Codec
from torchtd.errors import UsageError

KEY = "action_mask"
NO_MASK = (
    'action_mask=True needs info["action_mask"] or an action_masks() method, which this env does '
    "not give. Add one, or if every action is always legal leave action_mask out."
)
_MASKS = KEY, "action_masks", "valid_action_mask", "legal_action_mask", "get_action_mask"
_LISTS = "legal_actions", "valid_actions", "available_actions", "legal_moves", "get_legal_actions"


def mask_in(info: Mapping[str, Any], actions: Codec) -> np.ndarray:
    """bool [A], in which nothing is legal if `info` has no mask."""
    return read_mask(info.get(KEY), actions)


def read_mask(given: Any, actions: Codec, name: str = KEY) -> np.ndarray:
    """bool [A], from a mask or a list of the legal actions. Its `name` says which it is."""
    n, sizes = actions.size, _sizes(actions)
    is_set = isinstance(given, set | frozenset)
    if given is None or (name in _MASKS and not is_set):
        return flat_mask(given, n, sizes)
    if not np.iterable(given):
        raise UsageError(f"{name} must list the legal actions; got {given!r}.")
    if isinstance(given, Mapping) and not all(given.values()):
        raise _two_ways(name, given, "its keys, or those with true values", "as a set")
    listed = [to_numpy(each) if hasattr(each, "detach") else each for each in given]
    has_booleans = any(map(_is_boolean, listed))
    is_binary = all(np.isscalar(each) or np.shape(each) == () for each in listed)
    is_binary = is_binary and len(listed) == n and all(each in (0, 1) for each in listed)
    if has_booleans or (is_binary and max(listed.count(0), listed.count(1)) > 1):
        return flat_mask(listed, n, sizes)  # a list of actions has no booleans and no repeats
    if is_binary and n == 2 and not (is_set or isinstance(given, range | Mapping)):
        readings = "both actions, or a mask that allows one"
        raise _two_ways(name, given, readings, "as a set, such as {0, 1}")
    return np.isin(np.arange(n), actions.encode_each(listed))


def read_masks(batch: Any, actions: Codec) -> np.ndarray:
    """bool [n, A], from one mask for each of n envs."""
    sizes = _sizes(actions)
    if isinstance(batch, tuple) and len(batch) == len(sizes) > 1:
        readings = "a mask for each env, or a batch for each dimension"
        raise _two_ways("The batch of masks", batch, readings, "in a list, with one entry per env")
    if hasattr(batch, "shape"):
        batch = to_numpy(batch)
        if batch.dtype != object and batch.shape[1:] == mask_shape(actions):
            legal = batch.astype(bool)
            if not np.count_nonzero(legal != batch):
                return legal.reshape(len(batch), actions.size)
    return np.array([read_mask(mask, actions) for mask in batch], bool).reshape(-1, actions.size)


def flat_mask(mask: Any, n_actions: int, sizes: Sequence[int] = ()) -> np.ndarray:
    """bool [A], from 0s and 1s for each action, or for each dimension of the actions.

    `sizes` has the number of values in each dimension. The mask's shape says which form it has.
    """
    if mask is None:
        return np.zeros(n_actions, bool)
    sizes = tuple(sizes or [n_actions])
    try:
        rows = [to_numpy(row) for row in mask] if np.ndim(mask[0]) else [to_numpy(mask)]
        entries = np.concatenate(rows, axis=None)
    except (LookupError, TypeError, ValueError):
        raise _not_a_mask(mask, n_actions) from None
    shape = (len(rows), *rows[0].shape) if np.ndim(mask[0]) else entries.shape
    is_regular = all(row.shape == rows[0].shape for row in rows)
    if len(sizes) == 1:  # the mask may be a board of any shape
        by_dimension = False
        by_action = is_regular and not (isinstance(mask, tuple) and min(len(rows), *shape) > 1)
    else:
        end_to_end = shape == (sum(sizes),)
        by_dimension = end_to_end or tuple(row.size for row in rows) == sizes
        by_action = is_regular and shape in (sizes, (n_actions,), (n_actions, 1), (1, n_actions))
        if isinstance(mask, tuple) and by_dimension and not end_to_end:  # Gymnasium's convention
            by_action = False
    by_action = by_action and len(entries) == n_actions
    if not (by_action or by_dimension) or not ((entries == 0) | (entries == 1)).all():
        raise _not_a_mask(mask, n_actions)
    if by_action and by_dimension:
        example = tuple([1] * size for size in sizes)
        raise _two_ways(
            "The action mask",
            mask,
            "an entry for each action, or a mask for each dimension",
            f"as a tuple with a mask for each dimension, such as {example}, or as a column of "
            f"shape [{n_actions}, 1] with an entry for each action",
        )
    if by_dimension:
        entries = reduce(np.logical_and.outer, np.split(entries, np.cumsum(sizes)[:-1]))
    return entries.ravel() != 0


def mask_shape(actions: Codec) -> tuple[int, ...]:
    """The shape of the masks that torchtd gives: a row, or a column where a row is ambiguous."""
    sizes = _sizes(actions)
    is_ambiguous = len(sizes) > 1 and sum(sizes) == actions.size
    return (actions.size, 1) if is_ambiguous else (actions.size,)


class MaskInInfo(gymnasium.Wrapper):
    """Puts a mask that an env gives in another way in `info["action_mask"]`."""

    def __init__(self, env: gymnasium.Env, place: str, name: str) -> None:
        super().__init__(env)
        self._place, self._name, self._actions = place, name, Codec(env.action_space)
        is_plain = name in _MASKS and isinstance(env.action_space, gymnasium.spaces.Discrete)
        self._length = self._actions.size if is_plain else 0
        self._shape = mask_shape(self._actions)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return observation, {**info, KEY: self.mask(observation, info)}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not terminated:
            info = {**info, KEY: self.mask(observation, info)}
        return observation, reward, terminated, truncated, info

    def mask(self, observation: Any, info: dict[str, Any]) -> np.ndarray:
        if self._place == "env":
            found = self.env.get_wrapper_attr(self._name)
            given = found() if callable(found) else found
        else:
            given = (info if self._place == "info" else observation).get(self._name)
        if self._length and type(given) in (np.ndarray, list) and len(given) == self._length:
            return np.array(given)  # whoever reads it checks it, and remembers having done so
        return read_mask(given, self._actions, self._name).astype(np.int8).reshape(self._shape)


def mask_source(
    env: gymnasium.Env, observation: Any, info: Any, actions: Codec
) -> tuple[str, str] | None:
    """`MaskInInfo`'s arguments for an env that was just reset, or None if it needs none."""
    if KEY in info:
        is_flat = not isinstance(info[KEY], set | frozenset) and _is_flat(info[KEY], actions.size)
        return None if is_flat and len(mask_shape(actions)) == 1 else ("info", KEY)
    names = _MASKS + _LISTS
    sources = [("info", name) for name in names if name in info]
    if isinstance(observation, Mapping):
        sources += [("observation", name) for name in names if name in observation]
    sources += [("env", name) for name in names if _offers(env, name)]
    if not sources:
        raise UsageError(NO_MASK)
    first, *others = (MaskInInfo(env, *source).mask(observation, info) for source in sources)
    if any((first != other).any() for other in others):
        listed = " and ".join(f"{name} in the {place}" for place, name in sources)
        raise UsageError(f'The masks {listed} disagree. Put the one to obey in info["{KEY}"].')
    return sources[0]


def random_legal_action(info: Any, actions: Codec, masked: bool, chooser: Random) -> Any:
    """An action for a probe to take, which the mask in `info` allows if `masked`."""
    legal = np.flatnonzero(mask_in(info, actions)) if masked else range(actions.size)
    if not len(legal):
        raise no_legal_action(0)
    return actions.decode_one(legal[chooser.randrange(len(legal))])


def no_legal_action(env: int) -> UsageError:
    return UsageError(
        f"Env {env} gave no legal action in its mask although its episode has not terminated. "
        "Allow an action there, or terminate."
    )


def _is_flat(mask: Any, length: int) -> bool:
    return np.iterable(mask) and len(list(mask)) == length and not any(map(np.ndim, mask))


def _offers(env: gymnasium.Env, name: str) -> bool:
    """Whether it has such an attribute, or such a method that needs no arguments."""
    try:
        if callable(found := env.get_wrapper_attr(name)):
            inspect.signature(found).bind()
    except (AttributeError, TypeError):
        return False
    return True


def _is_boolean(value: Any) -> bool:
    is_boolean_scalar = getattr(value, "dtype", None) == np.bool_ and not value.ndim
    return isinstance(value, bool) or is_boolean_scalar


def _not_a_mask(given: Any, n_actions: int) -> UsageError:
    return UsageError(
        f"An action mask must have one entry for each of the {n_actions} actions, 1 where it is "
        f"legal and else 0; got {given!r}. A tuple has one mask for each dimension of the actions. "
        "To list the legal actions, give them as a set."
    )


def _two_ways(name: str, given: Any, readings: str, remedy: str) -> UsageError:
    return UsageError(
        f"{name}, {given!r}, could be read two ways: as {readings}. Give it {remedy}."
    )


def _sizes(actions: Codec) -> list[int]:
    return [count for count, _, _ in actions.dimensions]
