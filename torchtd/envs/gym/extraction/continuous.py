"""Uniform and normal draws, followed exactly: a range of values that splits when compared."""

import math
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np

from torchtd.envs.gym.extraction.script import FEW_OPTIONS, SIMULATE, script

NUMBERS = frozenset(
    {int, float, *(np.dtype(code).type for code in np.typecodes["AllInteger"] + "efd")}
)
_NUMPYS = NUMBERS - {int, float} | {np.bool_}
# Sums of chances are this close to the bounds that they were meant to reach.
ROUNDING = 4e-15
# In standard deviations: where rounding a normal draw stops, and what stands for the tail.
NORMAL_CUT, NORMAL_FAR = 8.0, 37.0


class Draw:
    """What is known of one standard uniform or normal number: low <= it < high."""

    def __init__(self, normal: bool) -> None:
        self.name, self.normal = script.draw, normal
        self.low, self.high = (-math.inf, math.inf) if normal else (0.0, 1.0)

    def split(self, cuts: tuple[float, ...] | bytes) -> None:
        """Settle on one of the pieces between `cuts`."""
        pieces, chances = _pieces(self.normal, self.low, self.high, cuts)
        if len(pieces) > 1:
            self.low, self.high = pieces[script.choose(chances)]

    @property
    def typical(self) -> float:
        low = max(self.low, min(-NORMAL_FAR, self.high))
        return (low + min(self.high, max(NORMAL_FAR, low))) / 2


@lru_cache(4096)
def _pieces(normal: bool, low: float, high: float, cuts: Any) -> tuple[list[Any], list[float]]:
    def mass(low: float, high: float) -> float:
        if not normal:
            return high - low
        if high <= 0:  # erfc keeps its digits only in the upper tail
            low, high = -high, -low
        return (math.erfc(low / math.sqrt(2)) - math.erfc(high / math.sqrt(2))) / 2

    inner = {
        cut
        for cut in (np.frombuffer(cuts).tolist() if type(cuts) is bytes else cuts)
        if min(cut - low, high - cut) > ROUNDING * abs(cut)
    }
    pieces = list(pairwise([low, *sorted(inner), high]))
    return pieces, [mass(*piece) / mass(low, high) for piece in pieces]


class Continuous:
    """offset + Σ weight × draw, standing in for a number of this `kind`: float or np.float64."""

    __slots__ = ("kind", "offset", "weights")

    def __init__(self, offset: float, weights: dict[Draw, float], kind: type = float) -> None:
        self.offset, self.weights, self.kind = offset, weights, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def refuse(self, *_: Any, how: str = "is used as a number") -> NoReturn:
        script.refuse(
            f"a continuous draw ({next(iter(self.weights)).name}) {how}, so its outcomes cannot be "
            f"listed; round it or compare it at once, or {SIMULATE}"
        )

    def _mix(self, offset: float, weights: dict[Draw, float], other: Any) -> Any:
        """The result of arithmetic with `other`, which is NumPy's if either of them is."""
        is_numpy = other.kind is np.float64 if type(other) is Continuous else type(other) in _NUMPYS
        kind = np.float64 if is_numpy else self.kind
        weights = {draw: weight for draw, weight in weights.items() if weight}
        return Continuous(offset, weights, kind) if weights else kind(offset)

    def noise(self) -> tuple[float, float]:
        """The mean and standard deviation, if this is normal."""
        if any(math.isfinite(draw.low) or math.isfinite(draw.high) for draw in self.weights):
            self.refuse(how="is part of the reward, and is not plain normal noise")
        return self.offset, math.hypot(*self.weights.values())

    def __add__(self, other: Any) -> Any:
        if type(other) is not Continuous:
            return self._apply(
                other, operator.add, lambda x: self._mix(self.offset + x, self.weights, other)
            )
        both = self.weights | other.weights
        summed = {draw: self.weights.get(draw, 0) + other.weights.get(draw, 0) for draw in both}
        return self._mix(self.offset + other.offset, summed, other)

    def __mul__(self, other: Any) -> Any:
        def scaled(x: float) -> Any:
            weights = {draw: weight * x for draw, weight in self.weights.items()}
            return self._mix(self.offset * x, weights, other)

        return self._apply(other, operator.mul, scaled)

    __radd__, __rmul__ = __add__, __mul__

    def _apply(self, other: Any, op: Callable[..., Any], to_number: Callable[[float], Any]) -> Any:
        if type(other) is np.ndarray:
            return np.frompyfunc(lambda each: op(self._numpy, each), 1, 1)(other)
        if type(other) not in NUMBERS | {bool, np.bool_, Continuous}:
            return NotImplemented
        if type(other) is Continuous or not math.isfinite(other):
            self.refuse()
        return to_number(float(other))

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + other * -1.0

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __truediv__(self, other: Any) -> Any:
        return self * (1 / other)

    def __floordiv__(self, other: Any) -> float:
        quotient = self / other
        return quotient.kind(math.floor(quotient))

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def _only(self) -> tuple[Draw, float]:
        if len(self.weights) > 1:
            self.refuse(how="is combined with another")
        return next(iter(self.weights.items()))

    def _compare(self, other: Any, op: Callable[[Any, Any], Any]) -> Any:
        if type(other) is Continuous:
            return op(self - other, 0)
        draw, weight = self._only()
        if type(other) is np.ndarray:
            cuts: Any = other.astype(float, copy=False)
            if self.offset or weight != 1:
                cuts = (cuts - self.offset) / weight
            draw.split(cuts.tobytes())
        else:
            cuts = (float(other) - self.offset) / weight
            draw.split((cuts,))
        holds = op(draw.typical, cuts) if weight > 0 else op(cuts, draw.typical)
        is_numpy = self.kind is np.float64 or type(other) in _NUMPYS
        return np.bool_(holds) if is_numpy and type(holds) is bool else holds

    def __lt__(self, other: Any) -> Any:
        return self._compare(other, operator.lt)

    def __le__(self, other: Any) -> Any:
        return self._compare(other, operator.le)

    def __gt__(self, other: Any) -> Any:
        return self._compare(other, operator.gt)

    def __ge__(self, other: Any) -> Any:
        return self._compare(other, operator.ge)

    def __eq__(self, other: Any) -> Any:
        return False if type(other) in NUMBERS or not script.inside() else self.refuse()

    def __floor__(self) -> int:
        draw, weight = self._only()
        ends = max(draw.low, -NORMAL_CUT), min(draw.high, NORMAL_CUT)
        low, high = sorted(self.offset + weight * end for end in ends)
        if high - low > max(script.room, FEW_OPTIONS):
            self.refuse(how="is rounded to too many values")
        if draw.normal:
            script.cut.add(draw.name)
        wholes = range(math.floor(low), math.ceil(high) + 1)
        draw.split(tuple((whole - self.offset) / weight for whole in wholes))
        return math.floor(self.offset + weight * draw.typical)

    def __ceil__(self) -> int:
        return math.floor(self) + 1

    def __int__(self) -> int:
        whole = math.floor(self)
        return whole + (whole < 0)

    __trunc__ = __int__

    def __round__(self, digits: int | None = None) -> Any:
        whole = math.floor(self * 10 ** (digits or 0) + 0.5)
        return whole if digits is None else self.kind(round(whole / 10**digits, digits))

    # NumPy's functions call these methods.

    @property
    def _numpy(self) -> "Continuous":
        return Continuous(self.offset, self.weights, np.float64)

    def item(self) -> "Continuous":
        return Continuous(self.offset, self.weights, float)

    def astype(self, dtype: Any) -> Any:
        kind = np.dtype(dtype).type
        if issubclass(kind, np.integer):
            return kind(int(self))
        return self._numpy if kind is np.float64 else self.refuse()

    def round(self, decimals: int = 0, out: None = None) -> np.float64:
        return round(self._numpy, decimals) if out is None else self.refuse()

    rint = round

    def clip(self, min: Any = None, max: Any = None, out: None = None) -> Any:
        if out is not None:
            self.refuse()
        raised = self._numpy if min is None else np.maximum(self, min)
        return raised if max is None else np.minimum(raised, max)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc not in _UFUNCS:
            self.refuse()
        forward, backward = _UFUNCS[ufunc]
        if inputs[0] is self:
            return forward(self._numpy, *inputs[1:])
        return backward(self._numpy, inputs[0])

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__array") or not hasattr(np.float64, name):
            raise AttributeError(name)
        self.refuse()


_LOST = "float bool hash repr format pos pow rpow mod rmod divmod rtruediv rfloordiv reduce_ex"
for _name in _LOST.split():
    setattr(Continuous, f"__{_name}__", Continuous.refuse)


def _extreme(beats: Callable[[Any, Any], Any], value: Continuous, bound: Any) -> Any:
    if type(bound) not in NUMBERS:
        value.refuse()
    return value if beats(value, bound) else np.float64(bound)


_UFUNCS: dict[Any, tuple[Any, Any]] = {
    np.add: (operator.add, operator.add),
    np.multiply: (operator.mul, operator.mul),
    np.subtract: (operator.sub, Continuous.__rsub__),
    np.true_divide: (operator.truediv, Continuous.refuse),
    np.less: (operator.lt, operator.gt),
    np.less_equal: (operator.le, operator.ge),
    np.greater: (operator.gt, operator.lt),
    np.greater_equal: (operator.ge, operator.le),
    np.floor: (lambda x: np.float64(math.floor(x)), None),
    np.ceil: (lambda x: np.float64(math.ceil(x)), None),
    np.trunc: (lambda x: np.float64(int(x)), None),
    np.rint: (Continuous.round, None),
    np.absolute: (abs, None),
    np.negative: (operator.neg, None),
    np.maximum: (partial(_extreme, operator.gt),) * 2,
    np.minimum: (partial(_extreme, operator.lt),) * 2,
}


def standard(normal: bool) -> Continuous:
    """A new draw, uniform from 0 to 1 or standard normal."""
    return Continuous(0.0, {Draw(normal): 1.0})
