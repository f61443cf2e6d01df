"""The settings that shape learning, spread over the learners."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from torchtd import checks
from torchtd.errors import UsageError
from torchtd.settings.declarations import SETTINGS
from torchtd.settings.fields import Setting
from torchtd.settings.values import Settings

SCHEDULES = "linear:START:END[:FRACTION], exp:START:END[:FRACTION] or visits:POWER"


class Schedule(NamedTuple):
    """`constant` at `start`; `linear` or `exp` to `end` over `span`; or `visits`, 1 / n^`start`."""

    kind: str
    start: np.ndarray  # float64 [n_envs], like the other two
    end: np.ndarray
    span: np.ndarray  # in the budget's unit


class Tuning(dict[str, Any]):
    """By name, a `Schedule` for each number, and the plain value of any other setting."""

    @classmethod
    def of(cls, settings: Settings, budget: int | None) -> "Tuning":
        """The learning settings that have a value, but for tables."""
        tuning = cls()
        for name in settings.names("learning"):
            setting, value = settings.declared[name], getattr(settings, name)
            if setting.per_learner and value is not None:
                tuning[name] = _schedule(setting, value, settings.n_envs, budget)
            elif setting.form != "table" and value is not None:
                tuning[name] = value
        return tuning

    @classmethod
    def joined(cls, parts: Iterable["Tuning"]) -> "Tuning":
        """Of the learners of all the `parts`, which have one `structure`."""
        first, *rest = parts
        tuning = cls(first)
        for name, schedule in first.schedules.items():
            columns = zip(schedule[1:], *(part[name][1:] for part in rest), strict=True)
            tuning[name] = Schedule(schedule.kind, *map(np.concatenate, columns))
        return tuning

    def part(self, learners: slice) -> "Tuning":
        parts = {
            name: Schedule(kind, *(column[learners] for column in columns))
            for name, (kind, *columns) in self.schedules.items()
        }
        return Tuning(self | parts)

    @property
    def schedules(self) -> dict[str, Any]:
        return {name: each for name, each in self.items() if isinstance(each, Schedule)}

    @property
    def structure(self) -> tuple:
        """All of it that a kernel is built on, as against what the kernel reads at run time."""
        return tuple((name, getattr(each, "kind", each)) for name, each in self.items())


def _schedule(setting: Setting, value: Any, n_envs: int, budget: int | None) -> Schedule:
    name = setting.name

    def spread(numbers: Any) -> np.ndarray:
        return np.broadcast_to(np.asarray(numbers, np.float64), n_envs)

    named = isinstance(value, str) and any(map(str.isalpha, value.partition(":")[0][:2]))
    if not (named and setting.form == "schedule"):
        given = setting.numbers(value)
        if given.shape not in ((), (n_envs,)):
            raise UsageError(
                f"{name} has shape {list(given.shape)}. Give one number, or one for each of the "
                f"{n_envs} learners; to compare several values, use sweep."
            )
        if setting.whole and name not in SETTINGS and np.abs(given).max() > checks.MOST:
            raise UsageError(
                f"{name} is a 32-bit integer, at most {checks.MOST:,} in size, and cannot be "
                f"{given.flat[np.abs(given).argmax()]:g}. Declare it without whole=True."
            )
        # No count that a kernel keeps passes MOST, so a larger built-in limit means the same.
        start = spread(given.clip(-checks.MOST, checks.MOST) if setting.whole else given)
        return Schedule("constant", start, start, spread(1))
    kind, *texts = value.split(":")
    if len(texts) not in {"linear": (2, 3), "exp": (2, 3), "visits": (1,)}.get(kind, ()):
        raise UsageError(
            f"{name} must be a number, one number for each learner, {SCHEDULES}; got {value!r}."
        )
    parts = checks.array(f"{name}'s schedule", texts)
    if kind == "visits":
        if not 0 <= parts[0] <= 1:
            raise UsageError(f"The power in {name}={value!r} must be from 0 to 1.")
        return Schedule(kind, spread(parts[0]), spread(parts[0]), spread(1))
    start, end = map(spread, setting.numbers(parts[:2]))
    fraction = parts[2] if len(parts) == 3 else 1.0
    if not 0 < fraction <= 1:
        raise UsageError(f"The fraction in {name}={value!r} must be above 0 and at most 1.")
    if kind == "exp" and not (parts[:2] >= 1e-30).all():
        raise UsageError(f"{name}={value!r} cannot reach 0 by halving. Use linear, or end above 0.")
    if budget is None:
        raise UsageError(f"{name}={value!r} runs over a budget, so give steps or episodes.")
    return Schedule(kind, start, end, spread(fraction * budget))
