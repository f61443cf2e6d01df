"""Small random envs in everyday Python, each with its true model. Nothing here uses torchtd.

`Program` invents an abstract program over a few small integers, as nested tuples such as
`("set", "x", ("min", ("+", "x", "action"), 2))`, and interprets it with exact chances. `Writer`
turns it into source, with a random idiom for each construct. To cover an idiom, add it to a table.
"""

import random
import re
from collections import Counter
from itertools import count
from statistics import NormalDist
from string import Template
from textwrap import indent
from typing import NamedTuple

RARE = 0.001  # the chance of what a few hundred real steps should seldom meet

# fmt: off

# What each operation means, then ways to write it. An idiom that assigns `$out` is a statement.
# `$int` and `$bool` convert only in a program that has NumPy values, since converting a value
# tells extraction that it matters, which makes the test easier.
OPERATIONS = {
    "+": (lambda a, b: a + b, "$a + $b", "sum([$a, $b])", "$out = $a\n$out += $b"),
    "*": (lambda a, b: a * b, "$a * $b"),
    "%": (lambda a, b: a % b, "$a % $b", "divmod($a, $b)[1]"),
    "min": (min, "min($a, $b)", "sorted([$a, $b])[0]", "int(np.clip($a, 0, $b))",
            "$out = $a\nif $out > $b:\n    $out = $b"),
    "max": (max, "max($a, $b)", "$a if $a > $b else $b", "max(each for each in ($a, $b))"),
    "gap": (lambda a, b: abs(a - b), "abs($a - $b)", "RULES['gap']($a, $b)"),
    "when": (lambda a, b, c: b if a else c, "$b if $a else $c", "($c, $b)[$bool($a)]",
             "{True: lambda: $b, False: lambda: $c}[$a]()", "$a * $b + (not $a) * $c"),
    "series": (lambda a: a * a % 5, "SERIES[$a]", "int(self.series[$a])"),
    "share": (lambda a: 2 // a if a else 3, "2 // $a if $a else 3",
              "try:\n    $out = 2 // $int($a)\nexcept ZeroDivisionError:\n    $out = 3",
              "try:\n    $out = 2 // ($int($a) or None)\nexcept TypeError:\n    $out = 3"),
    "price": (lambda a: {0: 1, 2: 3}.get(a, 0), "{0: 1, 2: 3}.get($a, 0)",
              "self.prices[$a]", "self.offers[$a]", "PRICES[$a] if $a in PRICES else 0",
              "try:\n    $out = PRICES[$a]\nexcept KeyError:\n    $out = 0",
              "try:\n    $out = [1, 0, 3][$a]\nexcept IndexError:\n    $out = 0",
              "try:\n    $out = PRICES[$a]\nexcept Exception:\n    $out = 0",
              "try:\n    $out = [1, 0, 3][$a]\nexcept:\n    $out = 0",
              "$out = 0\nwith suppress(KeyError):\n    $out = PRICES[$a]",
              "$out = 0\nwith suppress(Exception):\n    $out = [1, 0, 3][$a]",
              "for key, $out in PRICES.items():\n    if key == $a:\n        break\n"
              "else:\n    $out = 0"),
    "==": (lambda a, b: a == b, "$a == $b", "$a == $b", "not $a != $b", "not $a - $b",
           "Box($a) == Box($b)", "RULES['same']($a, $b)", "$bool($a == $b) is True",
           "left, right = $int($a), $int($b)\n$out = left is right",
           "(None if $a == $b else $a) is None", "isinstance($a - $b or 'same', str)",
           "type($int($a - $b) or None) is not int",
           "try:\n    $out = Decimal($int($a)) == $int($b)\nexcept TypeError:\n    $out = False",
           "match $a - $b:\n    case 0:\n        $out = True\n    case _:\n        $out = False"),
    "<": (lambda a, b: a < b, "$a < $b", "not $a >= $b", "$a in range($b)", "($a, 1) < ($b, 0)",
          "max($a, $b) != $a"),
    "in": (lambda a, b, c: a in (b, c), "$a in ($b, $c)", "$a in [$b, $c]", "$a in {$b, $c}",
           "any($a == each for each in ($b, $c))", "[$b, $c].count($a) > 0",
           "for each in ($b, $c):\n    if each == $a:\n        $out = True\n        break\n"
           "else:\n    $out = False"),
    "pairs": (lambda a, b, c, d: a == b and c == d, "($a, $c) == ($b, $d)", "[$a, $c] == [$b, $d]",
              "Point($a, $c) == Point($b, $d)", "FrozenBox($a, $c) == FrozenBox($b, $d)",
              "np.array_equal([$a, $c], [$b, $d])",
              "all(one == two for one, two in zip(($a, $c), ($b, $d)))"),
    "and": (lambda a, b: a and b, "$a and $b", "$a & $b", "all([$a, $b])"),
    "or": (lambda a, b: a or b, "$a or $b", "$a | $b", "any(each for each in ($a, $b))"),
}


def two_coins(p):
    return [(1 - p) ** 2, 2 * p * (1 - p), p**2]


def without(weights, value):
    kept = [weight * (each != value) for each, weight in enumerate(weights)]
    return [weight / sum(kept) for weight in kept]


def rounded(normal):
    return [normal.cdf(0.5), normal.cdf(1.5) - normal.cdf(0.5), 1 - normal.cdf(1.5)]


# The chances of 0, 1, 2..., then ways to draw. `$gen` is a NumPy Generator, `$numpy` may also be
# np.random, and `$any` may also be Python's random. `$two` and `$three` are fair dice.
DICE = ("$gen.integers($a)", "np.random.randint($a)", "random.randrange($a)", "$numpy.choice($a)",
        "random.randint(0, $a - 1)", "int($any.random() * $a)", "self.dice[$a].sample()")
DRAWS = {
    "die": (lambda a: [1 / a] * a, *DICE, "$any.choice(list(range($a)))",
            "$numpy.permutation($a)[0]", "random.sample(range($a), 2)[1]",
            "deck = list(range($a))\n$any.shuffle(deck)\n$out = deck.pop()"),
    "coin": (lambda a: [1 - a, a], "int($any.random() < $a)", "0 if $any.random() >= $a else 1",
             "$numpy.binomial(1, $a)", "int($any.uniform(0, 2) > 2 - 2 * $a)",
             "int(~($numpy.random(1)[0] >= $a))", "int(np.floor($any.random() + $a))"),
    "skewed": (lambda a: [0.5, 0.5 - a, a], "$numpy.choice(3, p=[0.5, 0.5 - $a, $a])",
               "random.choices([0, 1, 2], weights=[0.5, 0.5 - $a, $a])[0]",
               "u = $any.random()\n$out = 2 if u < $a else 1 if u < 0.5 else 0"),
    "heads": (two_coins, "$numpy.binomial(2, $a)", "($numpy.random(2) < $a).sum()",
              "np.sum(~($numpy.random(2) >= $a))", "sum($any.random() < $a for _ in range(2))",
              "($any.random() < $a) + ($any.random() < $a)"),
    "either": (lambda a: [(1 - a) ** 2, 1 - (1 - a) ** 2], "int(($numpy.random(2) < $a).any())",
               "int($any.random() < $a or $any.random() < $a)",
               "u = $numpy.random(2)\n$out = int((u[0] < $a) + (u[1] < $a))",  # NumPy's + is `or`
               "hits = $numpy.random(2) < $a\n$out = int(hits[0] + hits[1])"),
    "rounded": (lambda a: [0.25, 0.5, 0.25], "round($any.uniform(0, 2))",
                "int(np.round(2 * $any.random()))", "int(np.clip($any.uniform(0.5, 2.5), 0, 2))"),
    "normal": (lambda a: rounded(NormalDist(a, 0.5)),
               "min(max(round(random.gauss($a, 0.5)), 0), 2)",
               "int(np.clip(np.round($numpy.normal($a, 0.5)), 0, 2))",
               "round(np.clip($a + 0.5 * $numpy.standard_normal(), 0, 2))"),
    "die but": (lambda a: without([1, 1, 1], a),
                "$out = $three\nwhile $out == $a:\n    $out = $three",
                "$out = $a\nwhile $out == $a:\n    $out = $three",
                "while ($out := $three) == $a:\n    pass",
                "while True:\n    $out = $three\n    if $out != $a:\n        break",
                "$any.choice([each for each in range(3) if each != $a])"),
    "heads but": (lambda a: without([1, 2, 1], a),
                  "while ($out := sum($two for _ in range(2))) == $a:\n    pass",
                  "while True:\n    $out = sum([$two for _ in range(2)])\n"
                  "    if $out != $a:\n        break"),
}

STATEMENTS = {
    "if": ("if $a:\n    $b\nelse:\n    $c", "if $a:\n    $b\nelif not $a:\n    $c"),
    "switch": ("if $a == 0:\n    $b\nelif $a == 1:\n    $c\nelse:\n    $d",
               "match $a:\n    case 0:\n        $b\n    case 1:\n        $c\n"
               "    case _:\n        $d"),
    "twice": ("for _ in range(2):\n    $a", "for side in ('left', 'right'):\n    $a",
              "for _ in [0, 0]:\n    $a", "for turn, _ in enumerate('aa'):\n    $a"),
    "pay": ("reward += $a * $b", "reward = reward + $a * float($b)",
            "try:\n    gain = $a * $b\nfinally:\n    reward += gain"),
    "end": ("done = True",),
    "return": ("return $result",),
}


class Place(NamedTuple):
    """Where variable `$x` is kept. If there is a `whole`, reset assigns that to `self.$x`."""

    read: str
    write: str = ""  # by default, `self.$x = whole` if there is a whole, else `read = $v`
    whole: str = ""
    pattern: str = ""  # for a match statement; by default, the whole
    needs: tuple = ()  # (section, line)


PLAIN = Place("self.$x")
PLACES = (
    PLAIN, PLAIN, PLAIN, PLAIN,
    Place("self.$x", whole="np.int64($v)", pattern="$v"),
    Place("self.$x[1]", "self.$x[1] = $v", "np.array([0, $v])"),
    Place("self.$x['level']", "self.$x['level'] = $v", "{'level': $v}"),
    Place("self.$x['level']", whole="{'level': $v}"),
    Place("self.state['$x']", needs=("init", "self.state = {}")),
    Place("self.$x[0]", "self.$x[0] = $v", "[$v, 0]", "[$v, *_]"),
    Place("self.$x[1]", whole="(0, $v)"),
    Place("self.$x.value", "self.$x.value = $v", "Box($v)"),
    Place("self.$x.value", "self.$x = replace(self.$x, value=$v)", "FrozenBox($v)"),
    Place("self.$x.value", "self.$x.value = $v", "SlotBox($v)"),
    Place("self.$x.row", "self.$x = self.$x._replace(row=$v)", "Point($v, 0)"),
    Place("self.$x.value", "self.$x.value = $v", "SimpleNamespace(value=$v)"),
    Place("self.$x.value", whole="Level($v)", pattern="Level(value=$v)"),
    Place("(0 if self.$x is Level.LOW else self.$x.value)", "self.$x = Level($v)"),
    Place("(0 if self.$x is None else self.$x)", "self.$x = $v or None"),
    Place("(self.$x if isinstance(self.$x, int) else 0)", "self.$x = $int($v) or 'none'"),
    Place("'abc'.index(self.$x)", whole="'abc'[$v]", pattern="'$letter'"),
    Place("self.$x[-1]", "self.$x.append($v)", "deque([$v], maxlen=1)", "[$v]"),
    Place("len(self.$x)", "self.$x.clear()\nself.$x.update(range(new))", "set(range($v))"),
    Place("self.$x['level']", "self.$x['level'] = $v", "defaultdict(int, level=$v)",
          "{'level': $v}"),
    Place("global_$x", needs=("module", "global_$x = 0")),
    Place("closed_$x", needs=("closure", "closed_$x = 0")),
    Place("type(self).$x", needs=("class", "$x = 0")),
    Place("self.$x", needs=("class", "@property\ndef $x(self):\n    return self._$x\n"
                                     "@$x.setter\ndef $x(self, value):\n    self._$x = value")),
    Place("getattr(self, f'has_{self.${x}_name}')", "setattr(self, f'has_{self.${x}_name}', $v)",
          needs=("class", "${x}_name = 'item_$x'")),
)

# In reset, at the top of step, the number of this step, and whether to truncate.
CLOCKS = (
    ("self.t = 0", "self.t += 1", "self.t", "self.t >= $limit"),
    ("self.t = 0", "self.t = self.t + 1", "self.t", "self.t == $limit"),
    ("self.t = np.int64(0)", "self.t += 1", "int(self.t)", "bool(self.t >= $limit)"),
    ("self.left = $limit", "self.left -= 1", "($limit - self.left)", "self.left <= 0"),
    ("self.left = $limit", "self.left -= 1", "($limit - self.left)", "not self.left"),
    ("self.day = Box(0)", "self.day.value += 1", "self.day.value", "self.day == Box($limit)"),
    ("self.ticks = []", "self.ticks.append(1)", "len(self.ticks)", "len(self.ticks) >= $limit"),
    ("self.t = 0", "self.t += 1", "self.t", "False"),  # a TimeLimit wrapper truncates
)

# Code that must make no difference: in reset, at the end of step, and as step's info.
EXTRAS = (
    ("", "", "{}"),
    ("", "self.last_action = action", "{}"),
    ("", "if self.render_mode == 'human':\n    self.render()", "{}"),
    ("self.total: float = 0.0", "self.total += reward", "{'total': self.total}"),
    ("self.best = 0", "self.best = max(self.best, reward)", "{}"),
    ("self.log = []", "self.log.append((action, reward))", "{}"),
    ("self.log = []", "self.log.append(action)", "{'log': list(self.log)}"),
    ("self.log = []", "self.log.append(action)", "{'log': self.log.copy()}"),
    ("self.log = []", "self.log += [action]", "{'log': self.log[:]}"),
    ("self.uses = defaultdict(int)", "self.uses[action] += 1", "{}"),
)

# A program that contains the text on the left gets the definition, in one of the given sections.
BOX = "class {}:\n    value: int\n    other: int = 0"
DEFINITIONS = {
    "Box(": ("module", "@dataclass\n" + BOX.format("Box")),
    "FrozenBox(": ("module", "@dataclass(frozen=True)\n" + BOX.format("FrozenBox")),
    "SlotBox(": ("module", "@dataclass(slots=True)\n" + BOX.format("SlotBox")),
    "Point(": ("module", "Point = namedtuple('Point', 'row column')"),
    "Level(": ("module", "class Level(Enum):\n    LOW, MIDDLE, HIGH = range(3)"),
    "RULES": ("module", "RULES = {'gap': lambda a, b: abs(a - b), 'same': lambda a, b: a == b}"),
    "PRICES": ("module", "PRICES = {0: 1, 2: 3}"),
    # These are just long enough for the last step of an episode.
    "SERIES": ("module", "SERIES = [each * each % 5 for each in range($limit + 2)]"),
    "self.series": ("init", "self.series = np.arange($limit + 2) ** 2 % 5"),
    "self.prices": ("init", "self.prices = defaultdict(int, {0: 1, 2: 3})"),
    "self.offers": ("reset", "self.offers = defaultdict(int, {0: 1, 2: 3})"),
    "self.rng": ("init", "self.rng = np.random.default_rng()"),
    "self.dice": ("init", "self.dice = {2: Discrete(2), 3: Discrete(3)}"),
    "self.best": ("class", "best: int | None"),
    "self.log": ("class", "log: list[int]"),
    "self.render": ("class", "def render(self):\n    try:\n        print(self.action_space)\n"
                             "    except Exception:\n        pass"),
}
HELPER_NAMES = "surrender", "close_enough", "reset_bonus", "log_odds", "seed_price", "_work_out"

# fmt: on

SOURCE = """\
import random
from collections import defaultdict, deque, namedtuple
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from enum import Enum
from types import SimpleNamespace
import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete, Tuple
$module
def define():
    $closure
    class Env(gymnasium.Env):
        $class
        def __init__(self):
            $init
        def reset(self, *, seed=None, options=None):
            $scopes
            super().reset(seed=seed)
            $reset
        def step(self, action):
            $scopes
            reward, done = 0.0, False
            $step
    return Env
Env = define()
make = $make
"""


class Chooser:
    """Uses only `random()`, whose numbers Python promises not to change between versions."""

    def __init__(self, seed):
        self.random = random.Random(seed).random

    def pick(self, *options):
        return options[int(self.random() * len(options))]

    def maybe(self, chance):
        return self.random() < chance


class Program(Chooser):
    """An abstract env. Its variables hold 0 to 2, but for `far`, which may grow at each step."""

    n_actions = 2

    def __init__(self, seed):
        super().__init__(seed)
        self.limit = self.pick(3, 3, 3, 4, 4, 5, 6, 8)
        self.secrets = ["key", "lock"][: self.pick(0, 0, 0, 1, 2)]
        self.small = ["x", "y", "z"][: self.pick(1, 1, 2) if self.secrets else self.pick(2, 2, 3)]
        self.variables = self.small + ["far"] * self.maybe(0.1)
        self.shown = ["x"] + [name for name in self.variables[1:] if self.maybe(0.35)]
        self.variables += self.secrets
        self.reset, self.step, self.inputs = [], [], ["action"]
        for name in self.variables:
            if self.maybe(0.2 if name == "x" else 0.5):
                self.reset += [("draw", "die", 2), ("start", name, "roll")]
            else:
                self.reset += [("start", name, self.pick(0, 0, 1))]
        if self.maybe(0.7):
            again = "twice", [self.draw("die but", "heads but"), ("set", "x", "roll")]
            self.step.append(again if self.maybe(0.1) else self.draw())
            self.inputs += ["roll", "roll"]
        self.step += [self.change(name) for name in self.small if name == "x" or self.maybe(0.7)]
        if self.maybe(0.5):
            self.step.insert(self.pick(1, len(self.step)), self.event())
        if "far" in self.variables:
            self.step.append(("set", "far", ("+", "far", ("min", self.pick(*self.inputs), 1))))
            self.step.append(("pay", 1, self.pick(("series", "far"), ("price", "far"))))
        # The last variable is often hidden, and then this may be the only place where it matters.
        self.step.append(self.jackpot() if self.secrets else self.prize(self.small[-1]))
        self.is_timed = "'time'" in repr(self.step)

    def draw(self, *kinds):
        kind = self.pick(*kinds or (*DRAWS, "die", "die", "coin", "coin", "die but"))
        if kind.endswith("but"):
            return "draw", kind, self.pick(*self.small)
        return "draw", kind, self.pick(2, 3) if kind == "die" else self.pick(0.01, 0.1, 0.25, 0.4)

    def atom(self):
        return self.pick(*self.small, *self.inputs)

    def number(self, name):
        """An expression in which `name` matters."""
        kind = self.pick("itself", "+", "max", "gap", "price", "price", "share", "when")
        if kind == "when":
            return kind, self.condition(name), self.pick(1, 2), self.pick(0, self.atom())
        if kind in ("price", "share"):
            return kind, name
        return name if kind == "itself" else (kind, name, self.atom())

    def condition(self, name):
        other = self.pick(0, 1, 2, *[each for each in self.small if each != name])
        kind = self.pick("==", "==", "==", "==", "<", "in", "pairs", "and", "or")
        if kind in ("and", "or"):
            return kind, ("==", name, other), self.condition(self.atom())
        rest = {"in": [self.pick(0, 2)], "pairs": [self.atom(), self.pick(0, 1)]}.get(kind, [])
        return kind, name, (other or 1) if kind == "<" else other, *rest

    def change(self, name):
        given = self.pick(*self.inputs)
        value = self.pick(("+", name, given), ("+", name, given), self.number(given))
        change = "set", name, self.pick(("%", value, 2), ("%", value, 3), ("min", value, 2))
        return ("if", self.condition(self.atom()), [change], []) if self.maybe(0.2) else change

    def event(self):
        name, pay = self.pick(*self.small), ("pay", self.pick(-1, 0.5, 2), self.atom())
        luck = [self.draw(), self.pick(("set", name, "roll"), ("pay", 1, "roll"))]
        ending = self.pick([("end",)], [pay, ("end",), ("return",)], [pay, ("return",)])
        return self.pick(
            ("if", self.condition(name), ending, []),
            ("if", ("pairs", name, 2, "action", 1), ending, [pay]),
            ("if", self.condition(name), luck, []),
            ("switch", self.atom(), [pay], [self.change(name)], []),
            ("twice", luck if "roll" not in self.inputs else [self.change(name)]),
            ("pay", 0.5, self.pick(("series", "time"), ("*", "time", "action"))),
        )

    def prize(self, name):
        """A reward that depends on `name`, often only late or rarely, where spot checks miss it."""
        prize = self.pick(
            ("pay", self.pick(1, -1, 0.5), self.number(name)),
            ("if", self.condition(name), [("pay", 4, 1)], [("pay", -1, "action")]),
        )
        late = "if", ("==", "time", self.limit - self.pick(0, 0, 1)), [prize], []
        rare = "if", ("pairs", "x", 1, self.inputs[-1], 1), [prize], []
        return self.pick(prize, prize, prize, late, rare, rare, self.once_in_a_while(prize))

    def jackpot(self):
        """Hidden variables meet in one test and nowhere else, so only that shows they matter."""
        other = "lock" if "lock" in self.secrets else self.pick(0, 1)
        fits = ("==", "key", other) if self.maybe(0.8) else self.condition("key")
        return self.once_in_a_while(("if", fits, [("pay", 100, 1)], [("pay", -1, "action")]))

    def once_in_a_while(self, statement):
        moment = self.pick(("==", "time", self.limit), ("pairs", "x", self.pick(1, 2), "action", 1))
        return "if", moment, [("draw", "coin", RARE), ("if", "roll", [statement], [])], []

    # The true model. A state is the values of the variables.

    def starts(self):
        return self._tally(run(self.reset, {}), lambda world: world["state"])

    def outcomes(self, state, action, time):
        """The chance of each (next state, reward, terminated), at step number `time`."""
        world = dict(zip(self.variables, state, strict=True))
        world |= {"action": action, "time": time, "reward": 0, "done": False}
        return self._tally(run(self.step, world), lambda w: (w["state"], w["reward"], w["done"]))

    def observe(self, state):
        return tuple(state[self.variables.index(name)] for name in self.shown)

    def _tally(self, worlds, key):
        chances = Counter()
        for world, chance in worlds:
            chances[key(world | {"state": tuple(map(world.get, self.variables))})] += chance
        return chances


def evaluate(node, world):
    if type(node) is tuple:
        return OPERATIONS[node[0]][0](*[evaluate(each, world) for each in node[1:]])
    return world[node] if type(node) is str else node


def run(statements, world, chance=1.0):
    """Each world that the statements can leave, with its chance."""
    if not statements or "returned" in world:
        return [(world, chance)]
    first, *rest = statements
    match first:
        case "draw", kind, argument:
            shares = enumerate(DRAWS[kind][0](evaluate(argument, world)))
            ways = [run(rest, world | {"roll": roll}, chance * p) for roll, p in shares if p]
            return [each for way in ways for each in way]
        case "start" | "set", name, value:
            world = world | {name: evaluate(value, world)}
        case "pay", rate, amount:
            world = world | {"reward": world["reward"] + rate * evaluate(amount, world)}
        case "if", condition, yes, no:
            rest = (yes if evaluate(condition, world) else no) + rest
        case "switch", value, *blocks:
            rest = blocks[evaluate(value, world)] + rest
        case "twice", block:
            rest = block + block + rest
        case (kind,):
            world = world | {"done" if kind == "end" else "returned": True}
    return run(rest, world, chance)


def fill(template, **values):
    """Substitute the values, indenting one that has several lines as far as its first."""
    lines = []
    for line in template.splitlines():
        text = line.lstrip()
        lines.append(indent(Template(text).safe_substitute(values), line.removesuffix(text)))
    return "\n".join(filter(None, lines))


class Writer(Chooser):
    """Writes a program as Python. Blocks that an expression needs go in `lines`, ahead of it."""

    def __init__(self, program, seed):
        super().__init__(seed)
        self.program, self.lines, self.numbers = program, [], count()
        self.sections = {name: [] for name in ("module", "closure", "class", "init", "reset")}
        usual = self.pick(*PLACES)  # variables that are kept alike can be compared whole
        self.places = {
            name: usual if self.maybe(0.7) else self.pick(*PLACES) for name in program.variables
        } | {"far": PLAIN}
        self.has_numpy = "np." in repr(self.places) or self.maybe(0.15)
        self.clock, self.extra = self.pick(*CLOCKS, CLOCKS[0], CLOCKS[-1]), self.pick(*EXTRAS)

    def source(self):
        program, sections = self.program, self.sections
        scopes = []
        for name, place in self.places.items():
            if place.needs:
                sections[place.needs[0]].append(fill(place.needs[1], x=name))
                scope = {"module": "global", "closure": "nonlocal"}.get(place.needs[0])
                scopes += [f"{scope} {self.value(name)}"] if scope else []
        sizes = [program.limit + 2 if name == "far" else 3 for name in program.shown]
        shown = ", ".join(map(self.value, program.shown))
        array = f"MultiDiscrete({sizes})", f"np.array([{shown}])"
        several = self.pick(array, (f"Tuple(map(Discrete, {sizes}))", f"({shown})"))
        space, shown = several if sizes[1:] else ("Discrete(3)", shown)
        sections["init"].append(f"self.observation_space, self.action_space = {space}, Discrete(2)")

        start, tick, _, truncated = self.clock
        if truncated == "False" and not program.is_timed:
            start = tick = ""
        result = f"{shown}, reward, done, {truncated}, {self.extra[2]}"
        reset = [start, self.extra[0], self.block(program.reset), f"return {shown}, {{}}"]
        step = "\n".join([tick, self.block(program.step), self.extra[1], "return $result"])
        step = fill(step, result=result)
        text = repr([sections, reset, step])
        for sign, (section, definition) in DEFINITIONS.items():
            sections[section] += [definition] if sign in text else []
        sections["reset"] += reset
        parts = {name: "\n".join(filter(None, lines)) for name, lines in sections.items()}
        make = "lambda: gymnasium.wrappers.TimeLimit(Env(), $limit)"
        parts |= {"scopes": "\n".join(scopes), "make": make if truncated == "False" else "Env"}
        conversions = {kind: kind if self.has_numpy else "" for kind in ("int", "bool")}
        return fill(fill(SOURCE, step=step, **parts), limit=program.limit, **conversions)

    def block(self, statements):
        outer, self.lines = self.lines, []
        for statement in statements:
            self.lines.append(self.statement(*statement))
        inner, self.lines = self.lines, outer
        return "\n".join(inner) or "pass"

    def statement(self, kind, *parts):
        if kind == "draw":
            drawn = self.idiom(self.drawing(self.pick(*DRAWS[parts[0]][1:])), parts[1:])
            return f"roll = {drawn}" if self.has_numpy else f"roll = int({drawn})"
        if kind in ("start", "set"):
            place, value = self.places[parts[0]], self.value(parts[1])
            write = place.write or f"{place.read} = $v"
            if place.whole and (kind == "start" or not place.write):
                write = f"self.$x = {place.whole}"
            # The new value may depend on the old one, so it is worked out before a set is cleared.
            return fill("new = $v\n" * ("new" in write) + write, x=parts[0], v=value)
        texts = [self.block(each) if type(each) is list else self.value(each) for each in parts]
        text = fill(self.pick(*STATEMENTS[kind]), **dict(zip("abcd", texts, strict=False)))
        return re.sub(r"\nel.*:\n    pass$", "", text)  # nobody writes an empty else

    def drawing(self, template):
        two, three = (fill(self.pick(*DICE), a=sides) for sides in (2, 3))
        gen = self.pick("self.np_random", "self.np_random", "self.rng")
        numpy = self.pick(gen, gen, "np.random")
        sources = {"gen": gen, "numpy": numpy, "any": self.pick(numpy, numpy, "random")}
        return fill(fill(template, two=two, three=three), **sources)

    def value(self, node):
        if type(node) is not tuple:
            if node in self.places:
                return fill(self.places[node].read, x=node)
            return self.clock[2] if node == "time" else str(node)
        kind, *operands = node
        whole = kind == "==" and self.maybe(0.8) and self.compared_whole(*operands)
        return self.idiom(whole or self.pick(*OPERATIONS[kind][1:]), operands)

    def compared_whole(self, name, other):
        """A way to write `name == other` that never takes the number out of where it is kept."""
        place = self.places.get(name, PLAIN)
        if not place.whole or (type(other) is str and self.places[other] != place):
            return None
        whole = f"self.{other}" if type(other) is str else fill(place.whole, v=other)
        if "np.array" in place.whole:
            return f"np.array_equal(self.{name}, {whole})"
        if type(other) is str or "set(" in place.whole or self.maybe(0.4):
            return f"self.{name} {'is' if 'Level' in place.whole else '=='} {whole}"
        pattern = fill(place.pattern or place.whole, v=other, letter="abc"[other])
        return f"$out = False\nmatch self.{name}:\n    case {pattern}:\n        $out = True"

    def idiom(self, template, operands):
        """An expression for the idiom, which is written in place or in a helper method."""
        outer, self.lines, number = self.lines, [], next(self.numbers)
        text = fill(template, **dict(zip("abcd", map(self.value, operands), strict=False)))
        is_block = "$out" in text
        result = f"value{number}" if is_block else f"({text})"
        lines, self.lines = self.lines + [fill(text, out=result)] * is_block, outer
        if not self.maybe(0.4 if is_block else 0.05):
            self.lines += lines
            return result
        name, body = f"{self.pick(*HELPER_NAMES)}{number}", "\n".join([*lines, f"return {result}"])
        inputs = sorted(set(re.findall(r"\b(action|roll)\b", body)))
        header = f"def {name}({', '.join(['self', *inputs])}):\n"
        self.sections["class"].append(header + indent(body, "    "))
        return f"self.{name}({', '.join(inputs)})"


def program(seed):
    """A `Program` with its `source`, and a function `make` that makes its env."""
    made = Program(2 * seed)
    made.source = Writer(made, 2 * seed + 1).source()
    namespace = {"__name__": "generated_env"}
    exec(made.source, namespace)
    made.make = namespace["make"]
    return made
