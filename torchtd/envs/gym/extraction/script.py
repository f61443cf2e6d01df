"""The script that one call of the env follows: how each draw falls, and what is left to try."""

from collections import deque
from collections.abc import Sequence
from threading import RLock, get_ident
from typing import Any, NoReturn

# Loops are looked for only once a call has made more than a few choices.
FEW_CHOICES, MOST_CHOICES = 2, 200
FEW_OPTIONS = 1000  # a draw with no more is not to blame when the work runs out
# What to do about an env whose model cannot be listed.
SIMULATE = "write it as a torchtd.Simulator to train at full speed"


class Signal(BaseException):
    """Unwinds the env's code. The script remembers it, so an env that catches it gains nothing."""


class Refusal(Signal):
    """There is no exact model. The message says why, and after a semicolon what the user can do."""


class Failure(Signal):
    """The env raised this error."""


class Needed(Signal):
    """The attributes with these labels were left out of the state, and one of them matters."""


class Changed(Signal):
    """The attributes with these labels were taken for constants, and are not."""


class Unnamed(Signal):
    """The env has read an attribute that none of its code names."""


class Repeat(Signal):
    """A loop has come round to the place given; None starts the call afresh, to look for one."""


class Script:
    """Answers the draws of the thread that is inside the env. Other threads are left alone."""

    def __init__(self) -> None:
        self.lock = RLock()  # held for as long as any stand-in is in place
        self.thread: int | None = None
        self.sampling = False  # draws come from real generators
        self.room = 0.0  # how many more calls may be queued
        self.pending: deque[tuple[tuple[int, ...], int, int]] = deque()
        self.has_loops = self.sums_loops = False  # the second, once calls draw often
        self.steps = (1, 1)  # the first and last step of an episode that this call stands for
        self.draw = ""  # the latest draw's name
        self.cut: set[str] = set()  # unbounded draws whose tails were cut
        self.begin((), 0, 0)

    def begin(self, path: tuple[int, ...], origin: int, since: int) -> None:
        """Follow `path`, counting its chance from the place `origin`, met at choice `since`."""
        self.path, self.origin, self.since = path, origin, since
        self.at, self.probability = 0, 1.0
        self.asked: tuple[tuple[int, Any], ...] = ()  # choices that answered questions
        self.seeded: tuple[type, ...] = ()  # the generators that were made from reset's seed
        self.catches = False  # this call has entered code that handles errors
        self.signal: Signal | None = None

    def inside(self) -> bool:
        return self.thread == get_ident()

    def stop(self, signal: Signal) -> NoReturn:
        self.signal = self.signal or signal
        raise signal

    def refuse(self, reason: str) -> NoReturn:
        self.stop(Refusal(reason))

    def choose(self, chances: int | Sequence[float]) -> int:
        """One of so many equal options, or of options with these chances. The rest are queued."""
        if self.signal:
            raise self.signal
        at = self.at
        if at == len(self.path):
            self._branch(chances)
        self.at = at + 1
        pick = self.path[at]
        if at >= self.since:
            self.probability *= 1 / chances if isinstance(chances, int) else chances[pick]
        return pick

    def answer(self, question: Any, n_answers: int) -> int:
        """One answer to a question about a value that is not known. Each will be tried."""
        if not self.signal:
            self.asked += ((self.at, question),)
        return self.choose([1.0] * n_answers)

    def too_many_outcomes(self) -> str:
        return (
            f"one reset or step has too many random outcomes to list, through {self.draw}; draw "
            f"only what that call needs, such as one card and not a whole deck, or {SIMULATE}"
        )

    def _branch(self, chances: int | Sequence[float]) -> None:
        options: Sequence[int]
        if isinstance(chances, int):
            options = range(min(chances, 2**62))
        else:
            options = [option for option, chance in enumerate(chances) if chance > 0]
        if len(self.pending) + len(options) > max(self.room, FEW_OPTIONS):
            self.refuse(self.too_many_outcomes())
        if self.at - len(self.asked) >= FEW_CHOICES and self.has_loops and not self.sums_loops:
            self.sums_loops = True
            self.stop(Repeat(None))
        if self.at >= MOST_CHOICES:
            self.refuse(
                f"it calls {self.draw} again and again in one reset or step; if it draws until the "
                "result fits, choose once from the results that do"
            )
        path, origin, since = self.path, self.origin, self.since
        self.pending.extend([((*path, option), origin, since) for option in options[1:]])
        self.path = (*path, options[0])


# Stand-ins are put where any thread may meet them, so there is only one script.
script = Script()
