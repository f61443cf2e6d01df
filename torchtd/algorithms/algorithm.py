"""`Algorithm`: a target, a kind of credit, and whatever else a learner does or keeps."""

import copy
import math
from dataclasses import replace
from functools import reduce
from inspect import isfunction
from operator import add
from typing import Any, Literal

from torchtd.algorithms.credit import Credit, OneStep
from torchtd.algorithms.parts import Kept, Part
from torchtd.algorithms.tables import Estimates, Target, Transition
from torchtd.errors import UsageError
from torchtd.ops import Value, sqrt, where
from torchtd.settings import SETTINGS, Setting


class Algorithm(Part):
    """An algorithm. Pair a target with a kind of credit, or subclass it to do more.

    A subclass may set the arguments below as attributes, override the methods, and declare a
    `Setting`, `Table`, `Number`, `Records` or `Metric`.

    Args:
        target: A function of `(q, t)` that gives what Q(S, A) moves toward.
        credit: How far back that news travels; `OneStep` by default.
        predicts: True to learn V of a given `policy`, "q" to learn its Q, or False for control.
        alpha: Its default step size.
        weight: A function of `(q, t)`, in place of the method `weight`.
        name: What runs, legends and folders call it.
        on_policy: Whether it learns the values of its own exploring policy, and not Q*.
        **defaults: Its defaults for other settings.
    """

    credit: type[Credit] = OneStep
    predicts: bool | Literal["q"] = False
    name: str | None = None
    on_policy = False
    average_reward = False  # it seeks the most reward per step, and is scored by that
    critic = False  # under control `q` is a V, and `chances` and `result` make the policy

    alpha: Any = SETTINGS["alpha"]
    gamma: Any = SETTINGS["gamma"]
    epsilon: Any = SETTINGS["epsilon"]
    temperature: Any = SETTINGS["temperature"]
    bonus: Any = SETTINGS["bonus"]

    _credit: Credit  # once it is bound

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, own in vars(cls).items():
            usual = getattr(Algorithm, name, None)
            taken = hasattr(Algorithm, name) or name in ("out", "resume", "progress")
            redeclared = isinstance(own, Setting) and isinstance(usual, Setting)
            hides = taken and isinstance(own, Setting | Kept) and not redeclared
            if hides or (isfunction(usual) and not callable(getattr(cls, name))):
                raise UsageError(f"{name} already has a meaning here. Choose another name.")

    def __init__(
        self,
        target: Target | None = None,
        credit: type[Credit] | None = None,
        predicts: bool | Literal["q"] | None = None,
        alpha: float | str | None = None,
        *,
        weight: Target | None = None,
        name: str | None = None,
        on_policy: bool | None = None,
        **defaults: Any,
    ) -> None:
        given: dict[str, Any] = {
            "target": target,
            "credit": credit,
            "predicts": predicts,
            "weight": weight,
        }
        given |= {"name": name, "on_policy": on_policy}
        vars(self).update({key: value for key, value in given.items() if value is not None})
        is_credit = isinstance(self.credit, type) and issubclass(self.credit, Credit)
        if not (is_credit and callable(self.target) and self.overrides("target")):
            raise UsageError(
                "Algorithm takes a target and then a kind of credit, such as "
                f"Algorithm(my_rule, rules.Traces), or a subclass defines target(self, q, t); got "
                f"{target!r} and {self.credit!r}."
            )
        self._defaults = defaults | ({} if alpha is None else {"alpha": alpha})
        for setting in self._defaults.keys() - self.settings.keys():
            raise UsageError(f"This algorithm has no setting {setting!r} to give a default for.")

    def target(self, q: Estimates, t: Transition) -> Value:
        """What Q(S, A), or V(S), moves toward after the step `t`."""
        raise NotImplementedError

    def weight(self, q: Estimates, t: Transition) -> Value:
        """The share of what follows the step `t` that is credited to it and the steps before.

        It scales a trace's decay and the rest of an n-step or λ-return. Under Monte Carlo, the
        product of the weights from a step onward is the importance of that step's return.
        """
        raise NotImplementedError

    def learn(self, q: Estimates, t: Transition) -> None:
        """Learn from a step. This is the place to change tables, numbers and metrics."""
        with self._context.recording(self._credit.assign):
            self._credit.assign(q, t)

    def values(self, q: Estimates, state: Value) -> Value:
        """The row that ε-greedy or softmax acts on: by default the sum of the tables' rows."""
        return reduce(add, (table[state] for table in q.tables))

    def chances(self, q: Estimates, state: Value) -> Value:
        """Numbers in proportion to each action's chance, in place of ε-greedy and softmax."""
        raise NotImplementedError

    def estimate(self, q: Estimates, state: Value) -> Value:
        """The row of `run.q`: by default the mean of the tables' rows."""
        return Algorithm.values(self, q, state) / q.n_tables

    def result(self, q: Estimates, state: Value) -> Value:
        """The row whose best legal action is the learned policy's: by default `estimate`."""
        return self.estimate(q, state)

    def hopeful_values(self, q: Estimates, state: Value) -> Value:
        """`values`, plus `bonus` / √n(s, a) for each table, with untried actions first  (2.7)"""
        values = self.values(q, state)
        if self.bonus is None:
            return values
        tried = q.visits[state]
        scale = 1 if self.overrides("values") else q.n_tables
        return where(tried > 0, values + scale * self.bonus / sqrt(tried), math.inf)

    def overrides(self, method: str) -> bool:
        return method in vars(self) or getattr(type(self), method) is not getattr(Algorithm, method)

    @property
    def source(self) -> Any:
        """The function that its target is written in."""
        return getattr(self.target, "func", self.target)  # sees through functools.partial

    def given(self, policy: Any) -> "Algorithm":
        """One that declares `policy` predicts its Q if it is given one, and else does control."""
        if policy is None or self.predicts or "policy" not in self.settings:
            return self
        predicting = copy.copy(self)
        predicting.predicts, predicting.on_policy = "q", False
        return predicting

    @property
    def learns_v(self) -> bool:
        """Whether its table has one column."""
        return self.critic or self.predicts is True

    @property
    def settings(self) -> dict[str, Setting]:
        """The declarations of the settings that it uses, with its defaults."""
        settings = self.credit.declared(Setting) | self.declared(Setting)
        if self.predicts or self.overrides("chances"):
            for name in ("epsilon", "temperature", "bonus"):
                if settings[name] is SETTINGS[name] or self.predicts:
                    del settings[name]
        if self.predicts:
            settings |= {name: SETTINGS[name] for name in ("policy", "behavior")}
            if settings.get("trace") is SETTINGS["trace"]:
                settings["trace"] = replace(SETTINGS["trace"], default="accumulating")
        for name, default in getattr(self, "_defaults", {}).items():
            if name in settings:
                settings[name] = replace(settings[name], default=default)
        return settings
