"""Each draw has the distribution that SciPy or counting gives it, from every kind of generator."""

import bisect
import math
import random
from random import randint
from random import random as uniform

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.toy_text.utils import categorical_sample
from numpy.random import choice
from scipy import stats
from walking import env, first_step, model, reason, total

SKEW, THIRDS, UNIT = [0.2, 0.5, 0.3], [1 / 3] * 3, stats.norm.cdf
RNG, DIE = np.random.default_rng(1), spaces.Discrete(3)


def clipped(distribution, top):
    return [*distribution.pmf(range(top)), distribution.sf(top - 1)]


def shuffled(shuffle):
    cards = [0, 1, 1, 2]
    shuffle(cards)
    return cards[0] + cards[1]


def imported_late(_):
    import random as late

    return late.randrange(3)


def by_default(_, draw=random.randrange):
    return draw(3)


def scanned(rng):
    u = rng.random()
    for k, chance in enumerate(SKEW):
        u -= chance
        if u < 0:
            return k


DRAWS = {
    "integers": (lambda g: g.integers(3), THIRDS),
    "endpoint": (lambda g: g.integers(1, 2, endpoint=True), [0, 0.5, 0.5]),
    "two dice": (lambda g: g.integers(0, 2, size=2).sum(), [0.25, 0.5, 0.25]),
    "bounds": (lambda g: g.integers([0, 1], [2, 2]).sum(), [0, 0.5, 0.5]),
    "choice": (lambda g: g.choice(3, p=SKEW), SKEW),
    "rows": (lambda g: g.choice([(0, 2), (1, 0)])[1], [0.5, 0, 0.5]),
    "distinct": (
        lambda g: g.choice(3, 2, False, SKEW).sum(),
        [0, 0.325, 0.06 / 0.8 + 0.06 / 0.7, 0.3 + 0.15 / 0.7],
    ),
    "permutation": (lambda g: g.permutation(3)[1], THIRDS),
    "shuffle": (lambda g: shuffled(g.shuffle), [0, *THIRDS]),
    "binomial": (lambda g: g.binomial(4, 0.3), stats.binom.pmf(range(5), 4, 0.3)),
    "multinomial": (lambda g: g.multinomial(2, SKEW)[2], stats.binom.pmf(range(3), 2, 0.3)),
    "poisson": (lambda g: min(g.poisson(2.5), 6), clipped(stats.poisson(2.5), 6)),
    "geometric": (lambda g: min(g.geometric(0.4), 5), clipped(stats.geom(0.4), 5)),
    "threshold": (lambda g: int(float(g.random()) >= 0.3), [0.3, 0.7]),
    "flags": (lambda g: (g.random(2) < 0.3).sum(), [0.49, 0.42, 0.09]),
    "scanned": (scanned, SKEW),
    "searched": (lambda g: np.searchsorted(np.cumsum(SKEW), g.random()), SKEW),
    "bisected": (lambda g: bisect.bisect([0.2, 0.7], g.random()), SKEW),
    "categorical_sample": (lambda g: categorical_sample(SKEW, g), SKEW),
    "scaled": (lambda g: int(2.5 * g.random()), [0.4, 0.4, 0.2]),
    "truncated": (lambda g: int(g.uniform(-1.5, 2.5)) + 1, [0.125, 0.5, 0.25, 0.125]),
    "floored": (lambda g: math.floor(3 - g.uniform(0, 2)), [0, 0.5, 0.5]),
    "normal test": (lambda g: int(g.normal(1, 2) > np.float64(2)), [UNIT(0.5), UNIT(-0.5)]),
    "rounded": (
        lambda g: int(np.clip(round(g.normal(1)), 0, 2)),
        np.diff([0, UNIT(-0.5), UNIT(0.5), 1]),
    ),
    "global rand": (lambda _: int(np.random.rand() < 0.3), [0.7, 0.3]),
    "global randint": (lambda _: np.random.randint(3), THIRDS),
    "global by name": (lambda _: choice([0, 1, 2], p=SKEW), SKEW),
    "module's own": (lambda _: RNG.integers(3), THIRDS),
    "made afresh": (lambda _: np.random.default_rng().integers(3), THIRDS),
    "random.choice": (lambda _: random.choice([0, 1, 1]), [1 / 3, 2 / 3]),
    "random.choices": (lambda _: random.choices(range(3), [2, 5, 3])[0], SKEW),
    "random.sample": (lambda _: sum(random.sample(range(3), 2)), [0, *THIRDS]),
    "random.shuffle": (lambda _: shuffled(random.shuffle), [0, *THIRDS]),
    "by name": (lambda _: randint(0, 1) + (uniform() < 0.5), [0.25, 0.5, 0.25]),
    "imported late": (imported_late, THIRDS),
    "by default": (by_default, THIRDS),
    "space": (lambda _: DIE.sample(), THIRDS),
    "masked space": (lambda _: DIE.sample(np.int8([1, 0, 1])), [0.5, 0, 0.5]),
    "new space": (lambda _: spaces.MultiDiscrete([2, 2]).sample().sum(), [0.25, 0.5, 0.25]),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_its_distribution(name):
    draw, expected = DRAWS[name]
    chances = first_step(model(env(lambda self, _: (draw(self.np_random), 0, True))))
    np.testing.assert_allclose(chances, np.pad(expected, (0, 10 - len(expected))), atol=1e-13)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
@pytest.mark.parametrize("seed", [None, 7])
def test_a_private_generator_is_followed(make, seed):
    def init(self):
        self.rng = make(seed)

    assert total(env(lambda self, _: (0, self.rng.random() < 1e-6), init=init), 2) == 2e-6


def test_normal_noise_on_the_reward_is_its_standard_deviation():
    def pull(self, arm):
        return 0, float(self.np_random.normal([1, 2][arm], 3) - 4 * np.random.randn()), True

    mdp = model(env(pull, actions=2, states=1))
    assert mdp.reward.tolist() == [1, 2] and mdp.reward_std.tolist() == [5, 5]


def until_apart(self):
    self.x = goal = self.np_random.integers(4)
    while goal <= self.x < 3:
        goal = self.np_random.integers(4)
    self.goal = goal


def like_the_tutorial(self):
    here = there = self.np_random.integers(0, 2, size=2)
    while np.array_equal(here, there):
        there = self.np_random.integers(0, 2, size=2)
    self.goal = int(abs(here - there).sum())


def off_the_walls(self):
    taken = [(0, 0), (0, 1), (1, 1)]
    for _ in range(2):
        while True:
            cell = (random.randrange(2), int(random.random() * 3))
            if cell not in taken:
                break
        taken.append(cell)
    self.goal = taken[-1][1] + taken[-2][1]


def in_a_comprehension(self):
    def free():
        while (cell := random.randrange(3)) in taken:
            pass
        taken.append(cell)
        return cell

    taken = []
    self.goal = sum([free() for _ in "ab"])


def in_a_sum(self):
    def free():
        while (cell := random.randrange(3)) == 2:
            pass
        return cell

    self.goal = sum(free() for _ in "ab")


def with_equal_rounds(self):
    self.goal = 0
    for sides in (3, 3):
        while (roll := random.randrange(sides)) == 2:
            pass
        self.goal += roll


def for_a_random_count(self):
    self.goal = 0
    for _ in range(random.randint(1, 2)):
        while (roll := random.randrange(3)) == 2:
            pass
        self.goal += roll


def with_a_comprehension_inside(self):
    while True:
        cell = [random.randrange(2) for _ in range(2)]
        if cell != [0, 0]:
            break
    self.goal = 2 * cell[0] + cell[1]


def on_one_line(self):
    self.goal = 0
    while not self.goal: self.goal = random.randrange(3)  # noqa: E701  # fmt: skip


def while_any(self):
    self.goal = 0
    while any(self.goal == taken for taken in (0, 3)):
        self.goal = random.randrange(4)


def after_an_error(self):
    self.goal = 0
    for key in "aa":
        try:
            self.goal += {}[key]
        except KeyError:
            while (roll := random.randrange(3)) == 2:
                pass
            self.goal += roll


@pytest.mark.parametrize(
    ("reset", "expected"),
    [
        (until_apart, [0, 1 / 12, 1 / 12 + 1 / 8, 1 / 12 + 1 / 8 + 1 / 2]),
        (like_the_tutorial, [0, 2 / 3, 1 / 3]),
        (in_a_comprehension, [0, *THIRDS]),
        (off_the_walls, [0, 0, 2 / 3, 0, 1 / 3]),
        (in_a_sum, [0.25, 0.5, 0.25]),
        (with_equal_rounds, [0.25, 0.5, 0.25]),
        (for_a_random_count, [1 / 4 + 1 / 8, 1 / 4 + 1 / 4, 1 / 8]),
        (with_a_comprehension_inside, [0, *THIRDS]),
        (on_one_line, [0, 0.5, 0.5]),
        (while_any, [0, 0.5, 0.5]),
        (after_an_error, [0.25, 0.5, 0.25]),
    ],
)
def test_drawing_until_it_fits(reset, expected):
    chances = first_step(model(env(lambda self, _: (self.goal, 0, True), reset)))
    np.testing.assert_allclose(chances[: len(expected)], expected, atol=1e-13)


@pytest.mark.parametrize(
    ("reward", "named"),
    [
        (lambda g: g.random(), "random"),
        (lambda g: g.normal() ** 2, "normal"),
        (lambda g: max(g.normal(), 0), "normal"),
        (lambda g: math.sin(g.uniform()) > 0.5, "uniform"),
        (lambda g: g.random() < g.random(), "random"),
        (lambda g: g.exponential() > 1, "exponential"),
        (lambda g: g.integers(2**40) % 2, "integers"),
        (lambda g: g.permutation(52)[0], "permutation"),
        (lambda g: 2.0 ** min(g.geometric(0.5), 900), "geometric"),
        (lambda g: 1e200 * (g.poisson(1) > 100), "poisson"),
    ],
)
def test_what_cannot_be_followed_is_named(reward, named):
    assert named in reason(env(lambda self, _: (0, reward(self.np_random), True)))
