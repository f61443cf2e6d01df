"""Declaring what an algorithm, or a kind of credit, keeps from step to step."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from torchtd import checks
from torchtd.algorithms.context import Context
from torchtd.algorithms.tables import Estimates, IntegerCheck
from torchtd.checks import to_numpy
from torchtd.errors import UsageError
from torchtd.ops import Operand, Value, clip
from torchtd.ops.distributions import Random
from torchtd.ops.tape import intercepted_by
from torchtd.settings import SETTINGS, Setting
from torchtd.user_code import is_built_in


class Part:
    """A class whose body declares settings, tables, numbers and metrics.

    A plain value under a built-in setting's name, such as `lam = 0.5`, declares that setting with
    a default of its own. An array or a tensor can be indexed by a learner's values.
    """

    _context: Context
    _made: dict[str, Any]

    def __init_subclass__(cls) -> None:
        for name, value in list(vars(cls).items()):
            built_in = SETTINGS.get(name)
            tunable = built_in is not None and built_in.group == "learning"
            if isinstance(value, Setting) and built_in and not tunable:
                raise UsageError(f"{name} is one of torchtd's own settings. Choose another name.")
            if tunable and not (isinstance(value, Setting | Kept) or callable(value)):
                setattr(cls, name, replace(SETTINGS[name], default=value))

    @classmethod
    def declared(cls, kind: type) -> dict[str, Any]:
        """By name, its declarations of this kind."""
        found = {name: each for owner in cls.__mro__[::-1] for name, each in vars(owner).items()}
        return {name: each for name, each in found.items() if isinstance(each, kind)}

    def bound(self, context: Context) -> Self:
        """A copy of it for one batch of learners, with all that it declares."""
        part = copy.copy(self)
        part._context = context
        part._made = {name: each.make(context) for name, each in self.declared(Kept).items()}
        for name, array in (self.declared(object) | vars(self)).items():
            if isinstance(array, np.ndarray | torch.Tensor):
                setattr(part, name, context.arrays.readable(name, to_numpy(array)))
        for name, setting in self.declared(Setting).items():
            if setting.per_learner and name in context.tuning and name not in context.rates:
                context.rates[name] = context.rate(name)
        return part

    def read(self, setting: Setting) -> Any:
        """A setting's value now, or None if it has none."""
        if not hasattr(self, "_context"):
            return setting
        if setting.name == "alpha":
            raise TypeError("α may depend on the pair, so read it as t.alpha")
        rate = self._context.rates.get(setting.name)
        if rate is None:
            return self._context.tuning.get(setting.name)
        return rate.count if setting.whole else rate.at(self._context.now.state, uncounted=1)

    @property
    def n_states(self) -> Value:
        """How many rows its tables have."""
        return self._context.size.states

    @property
    def n_actions(self) -> int:
        """How many actions the env has."""
        return self._context.n_actions

    @property
    def steps(self) -> Value:
        """How many steps the learner has finished."""
        return self._context.clock.now.steps

    @property
    def age(self) -> Value:
        """How many steps of this episode it has finished."""
        return self._context.clock.now.age

    @property
    def random(self) -> Random:
        """Draws fresh numbers: `uniform()`, `normal()`, `integer(n)` and others."""
        return self._context.now.random

    def as_state(self, number: Value) -> Value:
        """A whole number as a state. One that is out of range stands for the nearer end."""
        context = self._context
        return _nearest_index(number, context.size.states - 1).below(context.n_states)

    def as_action(self, number: Value) -> Value:
        """A whole number as an action, in the same way."""
        return _nearest_index(number, self.n_actions - 1).below(self.n_actions)

    def __setattr__(self, name: str, value: Any) -> None:
        declared = getattr(type(self), name, None)
        if isinstance(declared, Setting) and hasattr(self, "_context"):
            raise TypeError(f"{name} is a setting, which a learner cannot change")
        if isinstance(value, Setting | Kept):
            raise UsageError(f"Declare {name} in the body of the class, and not in a method.")
        if isinstance(value, Value) and not isinstance(declared, Kept):
            raise TypeError(
                f"self.{name} would be forgotten after this step; declare it in the class, as "
                f"{name} = Number()"
            )
        super().__setattr__(name, value)


class Kept:
    """Something that each learner keeps. It is saved and resumed with the run."""

    name: str
    built_in: bool

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.built_in = name, is_built_in(owner)

    def fit(self, context: Context, field: str = "") -> IntegerCheck | None:
        """The check on what a user's class stores as a whole number."""
        what = f"the number assigned to {self.name}{field}"
        return None if self.built_in else partial(_fitted, context, what)

    def make(self, context: Context) -> Any:
        raise NotImplementedError

    def __get__(self, part: Part | None, owner: type) -> Any:
        return self if part is None else part._made[self.name]

    def __set__(self, part: Part, value: Any) -> None:
        raise TypeError(f"assign to an entry of {self.name}, as in self.{self.name}[…] = …")


class Table(Kept):
    """A number for each state and action, read and assigned like `q`.

    It is returned as `run.tables[name]`, [n_envs, S, A].

    Args:
        initial: What every entry starts at.
        per_action: If False, there is one number for each state, as in V.
        whole: Whether it holds 32-bit integers, in place of the dtype of Q.
        exported: Whether the run returns it.
    """

    def __init__(
        self,
        initial: float = 0,
        *,
        per_action: bool = True,
        whole: bool = False,
        exported: bool = True,
    ) -> None:
        self.initial, self.per_action, self.whole = _initial(initial, whole), per_action, whole
        self.exported = exported

    def make(self, context: Context) -> Estimates:
        width = context.n_actions if self.per_action else 1
        dtype = torch.int32 if self.whole else context.memory.real
        table = context.table(self.name, width, dtype, self.initial)
        if self.exported:
            context.exports[self.name] = table
        return context.estimates(table, fit=self.fit(context) if self.whole else None)


class Number(Kept):
    """One number, read and assigned as `self.name`. It is returned as `run.tables[name]`.

    Args:
        initial: What it starts at.
        whole: Whether it is a 32-bit integer, in place of the dtype of Q.
        exported: Whether the run returns it.
    """

    def __init__(self, initial: float = 0, *, whole: bool = False, exported: bool = True) -> None:
        self.initial, self.whole, self.exported = _initial(initial, whole), whole, exported

    def make(self, context: Context) -> Any:
        dtype = torch.int32 if self.whole else context.memory.real
        registers = context.memory.registers(**{self.name: dtype})
        registers[self.name].fill_(self.initial)
        if self.exported:
            context.exports[self.name] = registers[self.name]
        return registers

    def __get__(self, part: Part | None, owner: type) -> Any:
        if part is None:
            return self
        value = getattr(part._made[self.name], self.name)
        return value.to(torch.int64) if self.whole and not self.built_in else value

    def __set__(self, part: Part, value: Operand) -> None:
        part._context.usage.require_writable()
        value, fit = _single(self.name, value), self.whole and self.fit(part._context)
        setattr(part._made[self.name], self.name, fit(value) if fit else value)


class Metric(Kept):
    """A figure to follow. Assign to it in `learn`; it is 0 in a step that does not.

    Its mean over the steps between two points is the curve `algorithm/name`.
    """

    def make(self, context: Context) -> None:
        context.metrics.append(self.name)

    def __get__(self, part: Part | None, owner: type) -> Any:
        return self if part is None else getattr(part._context.now.metrics, self.name)

    def __set__(self, part: Part, value: Operand) -> None:
        part._context.usage.require_writable()
        setattr(part._context.now.metrics, self.name, _single(self.name, value))


def _nearest_index(number: Value, last: Operand) -> Value:
    whole = number if number.dtype == torch.int64 else number.to(torch.int32)
    return clip(whole, 0, last).to(torch.int32, fits=True)


def _initial(number: float, whole: bool) -> float:
    return checks.whole("initial", number, -checks.MOST) if whole else number


@intercepted_by(None)  # this check names what is assigned to, so it goes first
def _fitted(context: Context, what: str, number: Operand) -> Value:
    if not isinstance(number, Value) or number.width == 1:
        return context.faults.whole(number, what)
    stored = number.to(torch.int32)
    context.faults.require(~(stored != number).max(), f"{what} is not a 32-bit integer; use floor")
    return stored


def _single(name: str, value: Operand) -> Operand:
    if isinstance(value, Value) and value.width > 1:
        raise TypeError(f"{name} holds one number, and this is a row; pick or sum its entries")
    return value
