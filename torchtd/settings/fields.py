"""What a setting's declaration says, and the check that follows from it."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from torchtd import checks
from torchtd.errors import UsageError, unknown

Form = Literal[
    "schedule",  # a number, one for each learner, or a schedule
    "number",  # a number, or one for each learner
    "constant",  # one number, fixed when the kernel is built
    "choice",
    "switch",
    "table",  # numbers over states and actions, which the command reads from a file
    "name",
    "list",
    "json",
]
Group = Literal["task", "budget", "learning", "randomness", "results", "machine"]


@dataclass(eq=False)
class Setting:
    """A setting: a keyword, a flag, an axis of sweeps and a column in TensorBoard.

    Declare one in the body of an `Algorithm`, and read it there as `self.name`.

    Args:
        default: Its value when none is given. True or False makes it a switch.
        help: What `--help` says of it.
        low: The least number it takes.
        high: The greatest.
        whole: Whether it takes whole numbers only.
        choices: The names it takes, if it is not a number.
        form: A number is read at run time, so it can differ by learner and follow a schedule.
            With "constant" it is a plain Python number, as choices and switches are.
        group: Where `--help` lists it. Only "machine" settings may change when a run resumes.
        optional: Whether it applies only to the algorithms that declare it.
    """

    default: Any
    help: str = ""
    _: KW_ONLY
    low: float = -math.inf
    high: float = math.inf
    whole: bool = False
    choices: tuple[str, ...] = ()
    form: Form = "schedule"
    group: Group = "learning"
    optional: bool = True
    name: str = ""

    def __post_init__(self) -> None:
        if self.choices:
            self.form = "choice"
        elif isinstance(self.default, bool):
            self.form = "switch"
        elif self.whole and self.form == "schedule":
            self.form = "number"

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = self.name or name

    def __get__(self, part: Any, owner: type | None = None) -> Any:
        return self if part is None else part.read(self)

    @property
    def per_learner(self) -> bool:
        """Whether learners with different values can share a kernel."""
        return self.form in ("schedule", "number")

    @property
    def axis(self) -> bool:
        """Whether a sweep takes a list of values for it."""
        tunable = self.group == "learning" and self.form != "table" and self.name != "dtype"
        return tunable or self.name in ("algo", "env", "env_kwargs", "init")

    def checked(self, value: Any) -> Any:
        """`value` in one form that can be saved, however it was given."""
        if self.form == "choice" and value not in self.choices:
            raise unknown(self.name, value, self.choices)
        if self.form == "switch":
            if not np.isin(value, (0, 1)).all() or np.ndim(value):
                raise UsageError(f"{self.name} must be true or false, not {value!r}.")
            return bool(value)
        if self.form == "constant" and self.whole:
            low, high = max(self.low, -checks.MOST), min(self.high, 2**64)
            return checks.whole(self.name, value, int(low), int(high))
        if self.form == "constant":
            if np.ndim(value):
                raise UsageError(f"{self.name} must be one number, not {value!r}.")
            return float(self.numbers(value))
        if self.per_learner and type(value) not in (str, int, float):
            numbers = self.numbers(value)
            return numbers if numbers.ndim else numbers.item()
        return value

    def numbers(self, value: Any) -> np.ndarray:
        """`value` as float64 of any shape, all within the range."""
        given = checks.array(self.name, value)
        good = (self.low <= given) & (given <= self.high)
        if self.whole:
            good &= given == given.round()
        if not good.all():
            raise UsageError(f"{self.name} must be {self.range}, not {given[~good].flat[0]:.10g}.")
        return given

    @property
    def range(self) -> str:
        """The numbers it takes, in words."""
        if self.low == self.high:
            span = f"{self.low:g}"
        elif 0 < self.low < 1e-20:
            span = "above 0"
        elif math.isinf(self.high) or (self.whole and self.high >= checks.MOST):
            span = "" if math.isinf(self.low) else f"{self.low:g} or more"
        elif self.whole:
            span = f"from {self.low:,.0f} to {self.high:,.0f}"
        else:
            span = f"from {self.low:g} to {self.high:g}"
        return ", ".join(filter(None, ["a whole number" * self.whole, span])) or "a number"
