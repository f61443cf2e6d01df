"""Settings as they run: constant, or changing as learning goes on."""

import numpy as np
import torch

from torchtd.algorithms.clock import Clock
from torchtd.checks import MOST
from torchtd.ops import Memory, Table, Value, exp, maximum, minimum, power, where
from torchtd.settings.tuning import Schedule

MOST_VISITS = 2**31 - 2


class Rate:
    """A schedule as it runs. Under `visits` it counts them, in that table."""

    def __init__(
        self, schedule: Schedule, memory: Memory, clock: Clock, visits: Table | None
    ) -> None:
        self.kind, self.clock, self.real, self.visits = schedule.kind, clock, memory.real, visits
        start, end = schedule.start, schedule.end
        change = np.log(end / start) if self.kind == "exp" else end - start
        moving = {} if self.kind == "constant" else {"end": end, "change": change}
        self.my = memory.given(memory.real, start=start, span=schedule.span, **moving)
        self._whole = memory.given(torch.int32, start=start)

    @property
    def count(self) -> Value:
        """Its value as an integer, for a setting that takes whole numbers."""
        return self._whole.start

    def set_constant(self, values: np.ndarray) -> None:
        """Between launches: hold it at `values`, float64 [n_envs]. Not for `visits`."""
        self.my["start"].copy_(torch.from_numpy(values))
        self._whole["start"].copy_(torch.from_numpy(values.clip(-MOST, MOST)))
        if self.kind != "constant":
            self.my["end"].copy_(self.my["start"])
            self.my["change"].zero_()

    def visit(self, row: Value, column: Value | int = 0) -> None:
        if self.visits:
            self.visits[row, column] = minimum(self.visits[row, column] + 1, MOST_VISITS)

    def at(self, place: Value | tuple[Value, Value], uncounted: int = 0) -> Value:
        """The rate now, for one entry or for a whole row, after `uncounted` more visits."""
        my = self.my
        if self.kind == "constant":
            return my.start
        if self.visits:
            n = maximum(self.visits[place] + uncounted, 1).to(self.real)
            return where(my.start == 1, 1 / n, power(n, -my.start))
        progress = self.clock.position.to(self.real) / my.span
        if self.kind == "linear":
            return where(progress < 1, my.start + my.change * progress, my.end)
        return where(progress < 1, my.start * exp(my.change * progress), my.end)
