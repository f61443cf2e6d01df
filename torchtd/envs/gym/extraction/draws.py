"""Generators that take their draws from the script: NumPy's two kinds, and Python's."""

import math
import operator
import random
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import count
from threading import get_ident
from typing import Any

import numpy as np

from torchtd.envs.gym.extraction.continuous import Continuous, standard
from torchtd.envs.gym.extraction.script import SIMULATE, script
from torchtd.envs.gym.extraction.unknown import SEED, Unknown

# An unbounded draw is cut where the chance of anything larger is TAIL. Two values from beyond
# are still tried, the further with a chance near FAR, to see that nothing huge waits there.
TAIL, FAR = 1e-15, 1e-290
MOST_VALUES = 10**6
_ARRAYS = frozenset({np.ndarray, list, tuple})


def _each(one: Callable[..., Any], dtype: Any, size: Any, *parameters: Any) -> Any:
    """One draw, or an array of them as NumPy broadcasts `parameters` to `size`."""
    if size is None and _ARRAYS.isdisjoint(map(type, parameters)):
        return one(*parameters)
    shape = np.broadcast(*parameters).shape if size is None else size
    drawn = np.empty(shape, dtype)
    columns = [np.broadcast_to(each, drawn.shape).ravel().tolist() for each in parameters]
    for place, own in enumerate(zip(*columns, strict=True)):
        drawn.flat[place] = _as(np.float64, one(*own)) if dtype is object else one(*own)
    return drawn if drawn.ndim or size is not None else _as(float, drawn.item(), dtype is object)


def _as(kind: type, number: Any, is_real: bool = True) -> Any:
    """A real number as a Python float, which one draw is, or as an array's entry."""
    if type(number) is Continuous:
        return Continuous(number.offset, number.weights, kind)
    return kind(number) if is_real else number


def _require(valid: Any) -> None:
    if not valid:
        script.refuse(
            f"it calls {script.draw} with arguments that are invalid or too large to list; check "
            f"them, or {SIMULATE}"
        )


@lru_cache(1024)
def _binomial(n: int, p: float) -> list[float]:
    _require(0 <= n <= 1000 and 0 <= p <= 1)
    return [math.comb(n, k) * p**k * (1 - p) ** (n - k) for k in range(n + 1)]


@lru_cache(1024)
def _unbounded(
    chance: Callable[[float, int], float], parameter: float
) -> tuple[list[int], list[float]]:
    """The values that are tried, and their chances."""
    chances: list[float] = []
    for k in count():
        _require(k < MOST_VALUES)
        chances.append(chance(parameter, k))
        if k > 1 and chances[-1] < min(FAR, chances[-2]):
            break
    tails = np.cumsum(chances[::-1])[::-1]
    last = int((tails > TAIL).sum())
    values = [*range(last), *sorted({min(2 * last, k - 1), k - 1} - {*range(last)})]
    return values, [chances[value] for value in values]


def _poisson_chance(mean: float, k: int) -> float:
    return math.exp(k * math.log(mean) - mean - math.lgamma(k + 1))


def _geometric_chance(p: float, k: int) -> float:
    return k and p * (1 - p) ** (k - 1)


def _cut(chance: Callable[[float, int], float], parameter: float) -> int:
    script.cut.add(script.draw)
    values, chances = _unbounded(chance, parameter)
    return values[script.choose(chances)]


def _poisson(mean: Any) -> int:
    _require(float(mean) >= 0)
    return _cut(_poisson_chance, float(mean)) if mean else 0


def _geometric(p: Any) -> int:
    _require(0 < float(p) <= 1)
    return _cut(_geometric_chance, float(p)) if p < 1 else 1


def _normal(mean: Any, spread: Any) -> Any:
    _require(spread >= 0)
    return _as(float, standard(True) * spread + mean)


def _uniform(low: Any, high: Any) -> Any:
    return _as(float, standard(False) * (high - low) + low)


def _between(low: Any, high: Any) -> int:
    low, high = int(low), int(high)
    _require(low < high)
    return low + script.choose(high - low)


def _distinct(n: int, k: int) -> list[int]:
    """k of range(n), in order of drawing."""
    _require(0 <= k <= n <= MOST_VALUES)
    left = list(range(n))
    return [left.pop(script.choose(len(left))) for _ in range(k)]


class _NumPy:
    """The draws that Generator and RandomState share."""

    def random(self, size: Any = None) -> Any:
        return standard(False) if size is None else self.uniform(size=size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return _each(_uniform, object, size, low, high)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return _each(_normal, object, size, loc, scale)

    def standard_normal(self, size: Any = None) -> Any:
        return self.normal(size=size)

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        return _each(_poisson, np.int64, size, lam)

    def geometric(self, p: Any, size: Any = None) -> Any:
        return _each(_geometric, np.int64, size, p)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        return _each(lambda n, p: script.choose(_binomial(int(n), float(p))), np.int64, size, n, p)

    def multinomial(self, n: Any, pvals: Any) -> np.ndarray:
        chances, left, counts = np.array(pvals, float), int(n), []
        _require((chances >= 0).all() and abs(chances.sum() - 1) < 1e-12)
        for own, rest in zip(chances, np.cumsum(chances[::-1])[::-1], strict=True):
            counts.append(self.binomial(left, own and own / rest))
            left -= counts[-1]
        return np.array(counts)

    def choice(self, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
        options = np.asarray(a)
        n = len(options) if options.ndim else operator.index(a)
        chances: Any = n
        if p is not None:
            given = np.asarray(p)
            total = math.fsum(chances := given.tolist())
            slack = np.finfo(np.float32 if given.dtype == np.float32 else float).eps ** 0.5
            _require(len(chances) == n and min(chances) >= 0 and abs(total - 1) < slack)
            chances = [chance / total for chance in chances]
        _require(n > 0)
        if size is None:
            picks: Any = script.choose(chances)
        elif replace:
            picks = _each(lambda _: script.choose(chances), np.int64, size, 0)
        else:
            left = np.ones(n) if p is None else np.array(chances)

            def take(_: int) -> int:
                _require(left.any())
                left[pick := script.choose((left / left.sum()).tolist())] = 0
                return pick

            picks = _each(take, np.int64, size, 0)
        return options.take(picks, 0) if options.ndim else picks

    def permutation(self, x: Any) -> np.ndarray:
        items = np.array(x) if np.ndim(x) else np.arange(x)
        return items[_distinct(len(items), len(items))]

    def shuffle(self, x: Any) -> None:
        before = x.copy()
        for place, pick in enumerate(_distinct(len(x), len(x))):
            x[place] = before[pick]


class _Generator(_NumPy):
    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = np.int64,
        endpoint: bool = False,
    ) -> Any:
        low, high = (0, low) if high is None else (low, high)
        drawn = _each(_between, dtype, size, low, np.add(high, 1) if endpoint else high)
        return dtype(drawn) if type(drawn) is int else drawn


class _RandomState(_NumPy):
    random_sample = ranf = sample = _NumPy.random

    def randint(self, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
        return _Generator().integers(low, high, size, dtype)

    def rand(self, *shape: int) -> Any:
        return self.random(shape or None)

    def randn(self, *shape: int) -> Any:
        return self.normal(size=shape or None)


class _Python:
    """Python builds most of its draws on `random` and `_randbelow`, so its own code is used."""

    choice, choices, shuffle = random.Random.choice, random.Random.choices, random.Random.shuffle
    randint, randrange, uniform = (
        random.Random.randint,
        random.Random.randrange,
        random.Random.uniform,
    )

    def random(self) -> Any:
        return standard(False)

    def _randbelow(self, n: int) -> int:
        return script.choose(n)

    def getrandbits(self, k: int) -> int:
        return script.choose(2 ** operator.index(k))

    def sample(self, population: Sequence[Any], k: int) -> list[Any]:
        return [population[pick] for pick in _distinct(len(population), operator.index(k))]

    def gauss(self, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
        return standard(True) * sigma + mu

    normalvariate = gauss


# For each kind of generator: its scripted draws, and how a real one is made from a seed.
KINDS: dict[type, tuple[Any, Callable[[Any], Any]]] = {
    np.random.Generator: (_Generator(), np.random.default_rng),
    np.random.RandomState: (_RandomState(), np.random.RandomState),
    random.Random: (_Python(), random.Random),
}
_samplers: dict[type, Any] = {}  # the real generators that are used while `script.sampling`


def seed_samplers() -> None:
    for offset, (kind, (_, make)) in enumerate(KINDS.items()):
        _samplers[kind] = make(offset)


def is_random(seed: Any) -> bool:
    """Whether a generator with this seed draws afresh in each episode."""
    if type(seed) is Unknown and not seed._labels <= {SEED}:
        seed._need()
    return seed is None or type(seed) in (Unknown, Scripted)


class Scripted:
    """Stands in for a generator. Other threads still reach the real one."""

    def __init__(self, kind: type, real: Any = None) -> None:
        self._kind, self._real = kind, real

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def follows(self, name: str) -> bool:
        return name == "seed" or hasattr(KINDS[self._kind][0], name)

    def __getattr__(self, name: str) -> Any:
        if not self.follows(name):
            if script.inside() and hasattr(self._kind, name):
                script.refuse(
                    f"it uses a generator's {name}, which cannot be followed exactly; use choice "
                    f"with the probability of each result, or {SIMULATE}"
                )
            return getattr(self._real, name)
        scripted = self._seed if name == "seed" else getattr(KINDS[self._kind][0], name)
        vars(self)[name] = partial(self._draw, name, scripted)
        return vars(self)[name]

    def _draw(self, name: str, scripted: Any, /, *args: Any, **options: Any) -> Any:
        if script.thread != get_ident():
            return getattr(self._real, name)(*args, **options)
        if script.sampling:
            return getattr(_samplers[self._kind], name)(*args, **options)
        script.draw = name
        try:
            return scripted(*args, **options)
        except Exception as error:  # the env must not catch what the real one might not raise
            script.refuse(f"its call of {name} cannot be followed ({error}); use a plainer one")

    def _seed(self, seed: Any = None) -> None:
        if not is_random(seed):
            script.refuse(
                f"it seeds a generator with {seed!r} as it runs, so its draws repeat; seed it only "
                "with reset's own seed, whose default must be None"
            )

    def __reduce_ex__(self, protocol: Any) -> Any:
        if script.inside():
            script.refuse("it copies a generator, whose copy would draw alike; use the original")
        return self._real.__reduce_ex__(protocol)


SCRIPTED = {kind: Scripted(kind) for kind in KINDS}
