"""Walking outward from every outcome of `reset`, until every state's every action is known."""

import copy
from array import array
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium

from torchtd.envs.gym.extraction.calls import Ending, alike, distribution
from torchtd.envs.gym.extraction.clocks import Clocks
from torchtd.envs.gym.extraction.effort import Effort, Exhausted
from torchtd.envs.gym.extraction.nodes import CUT_OFF, Nodes
from torchtd.envs.gym.extraction.script import Failure, Needed, Refusal
from torchtd.envs.gym.extraction.thawing import Bag
from torchtd.envs.gym.extraction.unknown import NEVER, SEED, terms, unknown_attribute
from torchtd.envs.gym.extraction.world import State, World
from torchtd.envs.spaces import Codec
from torchtd.errors import UsageError

FIRST_NODES = 32
# The work allowed past the time limit: this much, or so many times the work up to it.
WORK_PAST_LIMIT, TIMES_PAST_LIMIT = 1_000_000, 3


@dataclass
class Job:
    """An env to walk, and what earlier attempts have shown of it."""

    env: gymnasium.Env
    reset_keywords: dict[str, None]  # what a wrapper that was taken off it would pass
    observations: Codec
    actions: list[Any]
    masked: bool
    time_limit: int  # of the wrappers that were taken off it
    effort: Effort
    changing: set[str] = field(default_factory=set)  # labels, as are the next two
    kept: set[str] = field(default_factory=set)  # those that make up the state
    kept_for_reset: set[str] = field(default_factory=set)
    clocks: Clocks = field(default_factory=Clocks)

    def action(self, number: int) -> Any:
        """The env may keep or change an action that is an array."""
        value = self.actions[number]
        return value if type(value) is int else copy.deepcopy(value)


class Walk:
    """One attempt. It raises a Signal as soon as one of its assumptions fails."""

    def __init__(self, job: Job, world: World) -> None:
        self.job, self.world = job, world
        self.initial = world.capture(None)
        self.nodes = Nodes(world, job.kept, len(job.actions) if job.masked else None)
        self.resetting = True
        self.starts: list[dict[int, float]] = []  # each distribution that `reset` can have
        # Why there is no model, if those differ.
        self.doubt = "how an episode starts depends on the one before; set all its state in reset"
        self.limit: int | None = None  # the step at which the env's own clock truncates
        self.columns = tuple(array(code) for code in "iididdb")  # node, action, chance, outcome
        self.is_whole = True  # or else only what lies within the time limit has been walked
        self.before_first_reset: State = ()
        self._spans: dict[tuple[int, bytes | None], slice] = {}  # of outcomes, by state and mask
        self._successors: dict[int, set[int]] = {}  # of the nodes that have been expanded
        self._reset_from: set[State] = set()
        # The search is breadth first, so each node has the first step at which it can be reached.
        self._ages: dict[int, int] = {}
        self._has_one_age = True  # each node can be reached at only one step
        self._queue: deque[int] = deque()

    @property
    def time_limit(self) -> int:
        return min(self.job.time_limit, self.limit or NEVER)

    def begin(self) -> None:
        """Find the starts of the first episode."""
        self.job.effort.weigh(self.world, self.initial)
        self._reset(self.initial, unknown_attribute(SEED))

    def finish(self) -> None:
        states, n_reset, late = self.nodes.states, 0, []
        while self._queue or n_reset < len(states):
            # An episode can be cut off anywhere. Steps go first, to fail cheaply if they are to.
            if n_reset < len(states) and (len(self._successors) >= FIRST_NODES or not self._queue):
                self._reset(states[n_reset], None)
                if (n_reset := n_reset + 1) % 256 == 0:
                    self.job.effort.look_at(self.world, states)
            elif (age := self._ages[node := self._queue.popleft()]) < self.time_limit:
                self._reach(self._expand(node), age + 1)
            else:
                late.append(node)
        self._queue.extend(node for node in late if node not in self._successors)
        if self._queue:
            self.is_whole = not self._has_one_age and self._walks_past_limit()

    def _walks_past_limit(self) -> bool:
        """Whether the env stays small and sound with no limit, so that its states need no clock."""
        effort, budget = self.job.effort, self.job.effort.budget
        allowed = max(WORK_PAST_LIMIT, TIMES_PAST_LIMIT * effort.spent)
        effort.budget = min(budget, effort.spent + allowed)
        observations, n_shown = copy.deepcopy(self.job.observations), len(self.nodes.observations)
        try:
            while self._queue:
                self._reach(self._expand(node := self._queue.popleft()), self._ages[node] + 1)
                observations.encode_each(self.nodes.observations[n_shown:])
                n_shown = len(self.nodes.observations)
        except (Exhausted, Failure, Refusal, UsageError):
            return False
        finally:
            effort.budget = budget
        return True

    def _reach(self, nodes: Iterable[int], age: int) -> None:
        for node in nodes:
            self._has_one_age &= (known := self._ages.get(node, NEVER)) in (age, NEVER)
            if age < known:
                self._ages[node] = age
                self._queue.append(node)

    def _outcomes(self, state: State, action: int) -> dict[Ending, float]:
        """The chance of each ending of a step."""
        job, world, after_step = self.job, self.world, self.nodes.after_step
        step, charge = job.env.step, job.effort.charge

        def run() -> Ending:
            world.restore(state)
            outcome, _, goes_on, _ = ending = after_step(*charge(step, job.action(action)))
            if goes_on and not outcome[3]:
                job.clocks.after_step(world.freezer.forgotten)
            return ending

        return self._distribution(run)

    def _distribution(self, run: Callable[[], Ending]) -> dict[Ending, float]:
        steps = 1, self.limit or NEVER
        Bag.order, Bag.listed = 0, None
        self.job.effort.tracer.rest()
        chances = distribution(run, self.world.check, steps)
        for order in range(1, len(Bag.ORDERS) if Bag.listed else 0):
            Bag.order = order
            if not alike(chances, distribution(run, self.world.check, steps)):
                raise Refusal(
                    f"it depends on the order of the set {Bag.listed}; use sorted() on it"
                )
        return chances

    def _reset(self, state: State, seed: Any) -> None:
        job, world, self.resetting = self.job, self.world, True
        world.restore(state)
        remembered = world.capture(job.kept_for_reset)
        job.effort.spent += job.effort.overhead
        if seed is not None:
            self.before_first_reset = remembered
        elif remembered in self._reset_from:
            return
        else:
            self._reset_from.add(remembered)
        keywords = job.reset_keywords | ({} if seed is None else {"seed": seed})

        def run() -> Ending:
            world.restore(remembered)
            node = self.nodes.after_reset(*job.effort.charge(partial(job.env.reset, **keywords)))
            job.clocks.after_reset(world.freezer.forgotten)
            return node, NEVER, True, None

        terms.clocks, terms.kept = {}, job.kept_for_reset
        start = {ending[0]: chance for ending, chance in self._distribution(run).items()}
        terms.clocks, terms.kept = job.clocks.known(), job.kept
        if not any(alike(start, other) for other in self.starts):
            self.starts.append(start)
            self._reach(start, 0)
            self._require_fresh_episodes()

    def _require_fresh_episodes(self) -> None:
        """A flag that differs may come to nothing, which is judged once the model is whole."""
        first, last = (self.states_of(start) for start in (self.starts[0], self.starts[-1]))
        for place, slot in enumerate(self.world.moving):
            if {state[place] for state in first} != {state[place] for state in last}:
                self.doubt = f"{slot.label} carries over between episodes; set it afresh in reset"
                if slot.label in self.job.kept:
                    raise Refusal(self.doubt)

    def states_of(self, start: dict[int, float]) -> list[State]:
        return [self.nodes.states[self.nodes[node][0]] for node in start]

    def _expand(self, number: int) -> set[int]:
        """List a node's outcomes, if it has none yet. Returns the nodes where play goes on."""
        if number in self._successors:
            return self._successors[number]
        (state, _, mask), self.resetting = self.nodes[number], False
        legal = [action for action in range(len(self.job.actions)) if mask is None or mask[action]]
        if not legal:
            raise Refusal("its mask allows no action in some state; set terminated there")
        rows: list[tuple[Any, ...]] = []
        if twin := self._spans.get((state, mask)):  # the same state, shown in another way
            rows = list(zip(*(column[twin] for column in self.columns[1:]), strict=True))
            self.job.effort.spent += len(rows)
        elif state != CUT_OFF:
            for action in legal:
                endings = self._outcomes(self.nodes.states[state], action)
                rows += [(action, chance, *end[0]) for end, chance in endings.items()]
                self._note_limit({cut for _, cut, goes_on, shown in endings if goes_on and shown})
            self._spans[state, mask] = slice(begin := len(self.columns[0]), begin + len(rows))
        self.columns[0].extend([number] * len(rows))
        for column, values in zip(self.columns[1:], zip(*rows, strict=True), strict=False):
            column.extend(values)
        self.job.effort.bar.update(len(rows))
        return self._successors.setdefault(number, {row[2] for row in rows if not row[5]})

    def _note_limit(self, limits: set[int]) -> None:
        """A clock is the time limit only if it truncates at one step, whatever happens."""
        for limit in limits:
            self.limit = self.limit or limit
            if limit != self.limit:
                raise Needed(set(terms.clocks))
