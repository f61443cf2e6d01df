"""A `Simulator`'s methods, recorded against each learner's registers."""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from gymnasium.spaces import Dict

from torchtd import checks
from torchtd.envs.dynamics import Dynamics
from torchtd.envs.simulated.coding import action_of, observation_of, row_of
from torchtd.envs.simulated.state import StateVariable, flat
from torchtd.envs.spaces import Codec, action_codec, leaves
from torchtd.errors import UsageError
from torchtd.ops import Memory, Operand, Value, stack
from torchtd.ops.arrays import Arrays
from torchtd.ops.distributions import Random
from torchtd.ops.faults import Faults
from torchtd.ops.rng import Draws
from torchtd.ops.tape import current_tape, operation
from torchtd.ops.transcript import Transcript
from torchtd.ops.value import as_value
from torchtd.user_code import explain

if TYPE_CHECKING:
    from torchtd.envs.simulator import Simulator

_FIRST_START_DRAW = 2**29  # so that a start shares no numbers with the step beside it


class SimulatedDynamics(Dynamics):
    slow_start = True
    transcript: Transcript | None = None  # if set, it notes all that the user's methods do

    def __init__(
        self,
        simulator: "Simulator",
        memory: Memory,
        observations: Codec | None = None,
        learners: np.ndarray | None = None,
    ) -> None:
        """Without `observations` every row is 0. `learners` is each one's index, [n_envs]."""
        self.reward_dtype, memory = memory.real, copy.copy(memory)
        if simulator.float_dtype != "run":
            memory.real = getattr(torch, simulator.float_dtype)
        self.simulator, self.memory, self.observations = simulator, memory, observations
        self.name, self.actions = type(simulator).__name__, action_codec(simulator.action_space)
        self.faults, self.my = Faults(self.name, memory), memory.registers(row=torch.int32)
        self.state = {
            name: StateVariable(name, kind, memory, self.faults)
            for name, kind in simulator.state.items()
        }
        self.parameters = {}
        for name, values in parameters_of(simulator).items():
            dtype = {"b": torch.bool, "i": torch.int64, "f": memory.real}[values.dtype.kind]
            own = np.arange(memory.n_envs) if learners is None else learners
            if values.ndim and own.max() >= len(values):
                raise UsageError(
                    f"{name} has values for {len(values):,} learners, and so none for learner "
                    f"{own.max():,}. Give one number, or one for each learner."
                )
            self.parameters[name] = memory.given(
                dtype, value=values[own] if values.ndim else values
            )
        self._random: Random | None = None  # while reset or step is being recorded
        self._unset: set[str] = set()  # the state that reset has yet to set
        self._stand_in = self._make_stand_in()

    def start(self, draws: Draws) -> None:
        self._unset = set(self.state)

        def finish(_: Any) -> None:
            if self._unset:
                raise ValueError(f"it does not set {', '.join(sorted(self._unset))}")
            self._require_an_action(unless=False)

        self._move("reset", finish, draws, _FIRST_START_DRAW)

    def step(self, action: Value, draws: Draws) -> tuple[Value, Value]:
        def finish(result: Any) -> tuple[Value, Value]:
            if not isinstance(result, tuple) or len(result) != 2:
                raise TypeError("it must return two things: reward, terminated")
            reward = _one_number(result[0], "the reward", self.reward_dtype)
            self.faults.require(reward - reward == 0, "the reward is not finite")
            terminated = _condition(result[1], "terminated, the second thing that it returns,")
            self._require_an_action(unless=terminated)
            return reward, terminated

        return self._move("step", finish, draws, 0, action_of(self.actions, action))

    def row(self) -> Value:
        return self.my.row

    def observe(self) -> Value:
        return stack([number.to(torch.float64) for number in self._observe()])

    def legal(self) -> Value | None:
        def finish(conditions: Any) -> Value:
            row = conditions
            if not isinstance(row, Value):
                row = stack(_condition(each, "each entry") for each in flat(conditions))
            if row.width != self.actions.size:
                raise ValueError(f"it gives {row.width} conditions for {self.actions.size} actions")
            return row.to(torch.bool)

        return self._call("legal", finish) if self.simulator.restricted else None

    def check(self) -> None:
        self.faults.check()

    def _require_an_action(self, unless: Operand) -> None:
        if (legal := self.legal()) is not None:
            self.faults.require((legal.sum() > 0) | unless, "a state has no legal action")

    def _observe(self) -> list[Value]:
        def finish(seen: Any) -> list[Value]:
            space = self.simulator.observation_space
            if isinstance(space, Dict):  # whose keys Gymnasium may have sorted
                if not isinstance(seen, Mapping):
                    raise TypeError(f"it must return a dict with the keys {list(space)}")
                seen = leaves(space, seen)
            return observation_of(space, [*flat(seen)], self.faults)

        return self._call("observe", finish)

    def _move(self, name: str, finish: Callable, draws: Draws, first: int, *args: Any) -> Any:
        """Call one of the two methods that may draw and change the state."""
        random = Random(
            lambda number: draws.for_env(number + first).bits(), self.memory, self.faults
        )
        result = self._call(name, finish, *args, random=random)
        if self.observations:
            self.my.row = row_of(self.observations, self._observe(), self.faults)
        return result

    def _call(self, name: str, finish: Callable, *args: Any, random: Random | None = None) -> Any:
        """Record the user's method, and `finish` its result."""
        method, outer = getattr(type(self.simulator), name), (self.faults.function, self._random)
        is_default = method.__module__ == "torchtd.envs.simulator"  # with no line of the user's
        self.faults.function, self._random = None if is_default else method, random
        tape = current_tape()
        real, tape.real = tape.real, self.memory.real
        try:
            if self.transcript:
                self.transcript.note(name, args)
            with self.faults.checking_integers(self.transcript):
                result = _evaluated(method(self._stand_in, *args))
            if self.transcript:
                self.transcript.note("return", result)
            return finish(result)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"Cannot compile {self.name}.{name}: {explain(error, self.faults.function)}"
            ) from error
        finally:
            self.faults.function, self._random = outer
            tape.real = real

    def _make_stand_in(self) -> Any:
        """The `self` of the user's methods, on which state and parameters are per learner."""
        # A class is part of a cycle, which must not keep the learners' tables in memory.
        me, memory = weakref.proxy(self), weakref.proxy(self.memory)
        members: dict[str, Any] = {
            "__getattribute__": object.__getattribute__,
            "__setattr__": lambda _, name, value: me._set(name, _evaluated(value)),
            "random": property(lambda _: me._random or _refuse("only reset and step can draw")),
            "np_random": property(lambda _: _refuse("draw with self.random, not self.np_random")),
        }
        arrays = Arrays(memory, self.faults)
        for name, array in arrays_of(self.simulator).items():
            members[name] = property(partial(lambda view, _: view, arrays.readable(name, array)))
        for name in (*self.parameters, *self.state):
            members[name] = property(partial(lambda name, _: me._get(name), name))
        stand_in: Any = object.__new__(type(self.name, (type(self.simulator),), members))
        vars(stand_in).update(vars(self.simulator))
        return stand_in

    @operation
    def _get(self, name: str) -> Value:
        if name in self.parameters:
            return self.parameters[name].value
        if name in self._unset:
            raise ValueError(f"{name} is read before it is set")
        return self.state[name].read()

    @operation
    def _set(self, name: str, value: Any) -> None:
        if name not in self.state:
            raise AttributeError(f"only the state can change, and {name} is not in `state`")
        if not self._random:
            raise AttributeError("only reset and step can change the state")
        self.state[name].write(value)
        self._unset.discard(name)


def parameters_of(simulator: "Simulator") -> dict[str, np.ndarray]:
    """Each one's value, or values [learners]: bool, int64 or float64, as its default is."""
    found = {}
    for name, default in simulator.parameters.items():
        given = getattr(simulator, name, default)
        values = checks.array(name, given)
        if values.ndim > 1 or not values.size or np.isnan(values).any():
            raise UsageError(f"{name} must be a number, or one number for each learner.")
        kind = bool if isinstance(default, bool | np.bool_) else np.int64
        whole = isinstance(default, Integral | np.bool_)
        found[name] = exactly(given, kind) if whole else values
        if found[name] is None:
            raise UsageError(
                f"{name} must be of type {type(default).__name__}, as its default {default} is, "
                f"and within 64 bits. To allow any number, make the default {float(default)}."
            )
    return found


def exactly(numbers: Any, dtype: Any) -> Any:
    """`numbers` as an array of an integer or bool `dtype`, or None if that would change any."""
    given = checks.to_numpy(numbers)
    try:
        with np.errstate(invalid="ignore"):
            held = given.astype(dtype)
    except (OverflowError, TypeError, ValueError):
        return None
    return held if held.tolist() == given.tolist() else None


def arrays_of(simulator: "Simulator") -> dict[str, np.ndarray]:
    """Its attributes that are arrays or tensors of numbers."""
    members: dict[str, Any] = {}
    for owner in (*reversed(type(simulator).__mro__), simulator):
        members |= vars(owner)
    arrays = {
        name: checks.to_numpy(member)
        for name, member in members.items()
        if hasattr(member, "__array__") and name not in (*simulator.state, *simulator.parameters)
    }
    return {name: each for name, each in arrays.items() if each.ndim and each.dtype.kind in "biuf"}


def _condition(given: Any, what: str) -> Value:
    if not isinstance(given, Value) and (np.iterable(given) or given not in (0, 1)):
        raise TypeError(f"{what} must be true or false, not {given!r}")
    return _one_number(given, what, torch.bool)


def _one_number(given: Any, what: str, dtype: torch.dtype) -> Value:
    if given.width > 1 if isinstance(given, Value) else np.iterable(given):
        raise TypeError(f"{what} must be one value, and not {given!r}; use sum() or max()")
    return as_value(given, dtype)


def _evaluated(result: Any) -> Any:
    """`result` with its generators run, since they are the user's code too."""
    if isinstance(result, Mapping):
        return {key: _evaluated(part) for key, part in result.items()}
    if isinstance(result, tuple | list | Iterator):
        return (tuple if isinstance(result, tuple) else list)(map(_evaluated, result))
    return result


def _refuse(reason: str) -> NoReturn:
    raise TypeError(reason)
