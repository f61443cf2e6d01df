"""Numbering what the walk meets. A node is a state of the env, with what it shows there."""

import copy
from collections.abc import Container, Hashable
from typing import Any

import numpy as np

from torchtd.envs.gym.extraction.calls import Ending
from torchtd.envs.gym.extraction.continuous import Continuous
from torchtd.envs.gym.extraction.script import script
from torchtd.envs.gym.extraction.unknown import NEVER, Question
from torchtd.envs.gym.extraction.world import State, World
from torchtd.envs.gym.masks import KEY, flat_mask
from torchtd.envs.spaces import key_of

ENDED, CUT_OFF = -1, -2  # in place of a state's number
Node = tuple[int, int, bytes | None]  # the numbers of its state and observation, and its mask


class Nodes(list[Node]):
    """`n_actions` is None unless the env gives masks."""

    def __init__(self, world: World, kept: Container[str], n_actions: int | None) -> None:
        self._world, self._kept, self._n_actions = world, kept, n_actions
        self.states: list[State] = []
        self.observations: list[Any] = []
        self._numbers: dict[Node, int] = {}
        self._state_numbers: dict[State, int] = {}
        self._observation_numbers: dict[Hashable, int] = {}
        self._masks: dict[Hashable, bytes] = {}

    def after_reset(self, observation: Any, info: Any) -> int:
        return self._node(self._state(), observation, info)

    def after_step(
        self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> Ending:
        """Its outcome is (node, reward, the reward's standard deviation, terminated)."""
        if type(reward) is np.ndarray:
            reward = reward.item()
        reward, std = reward.noise() if type(reward) is Continuous else (float(reward), 0.0)
        # The state comes first, since it may hold the very question that `truncated` is.
        state, cut_from, goes_on = self._state(), NEVER, True
        if terminated:
            return (self._node(ENDED, observation, None), reward, std, True), NEVER, True, None
        if type(truncated) is Question and truncated._clock:
            cut_from, goes_on = truncated._truncation()
        elif truncated:
            cut_from, goes_on = script.steps[0], False
        node = self._node(state if goes_on else CUT_OFF, observation, info)
        return (node, reward, std, False), cut_from, goes_on, (self[node][1:], reward, std)

    def _state(self) -> int:
        state = self._world.capture(self._kept)
        if (number := self._state_numbers.setdefault(state, len(self.states))) == len(self.states):
            self.states.append(state)
        return number

    def _node(self, state: int, observation: Any, info: Any) -> int:
        key = observation if type(observation) is int else _key(observation)
        if (shown := self._observation_numbers.get(key)) is None:
            shown = self._observation_numbers[key] = len(self.observations)
            self.observations.append(copy.deepcopy(observation))
        mask = None
        if self._n_actions and state != ENDED:
            given = info.get(KEY)
            if (mask := self._masks.get(key := _key(() if given is None else given))) is None:
                mask = self._masks[key] = flat_mask(given, self._n_actions).tobytes()
        if (number := self._numbers.setdefault(node := (state, shown, mask), len(self))) == len(
            self
        ):
            self.append(node)
        return number


def _key(value: Any) -> Hashable:
    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.tobytes(), value.dtype
    if kind is Continuous:
        value.refuse(how="is part of the observation")
    if isinstance(value, dict):
        return tuple(value), _key(list(value.values()))
    if isinstance(value, tuple | list | np.ndarray):
        return tuple(map(_key, value))
    if key_of(value) is None:
        script.refuse(f"its observation holds a {kind.__name__}; give numbers or arrays")
    return value
