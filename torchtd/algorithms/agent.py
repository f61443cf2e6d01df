"""One learner: an algorithm, its credit and its policy, around a table."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from torchtd.algorithms.algorithm import Algorithm
from torchtd.algorithms.context import Context, StateTable
from torchtd.algorithms.credit import Rule
from torchtd.algorithms.off_policy import corrected
from torchtd.algorithms.policies import EpsilonGreedy, Given, Own, Policy, Softmax
from torchtd.algorithms.schedules import MOST_VISITS
from torchtd.algorithms.tables import Estimates, Transition, row
from torchtd.ops import Table, Value, constant, minimum, when, where
from torchtd.ops.rng import Purpose
from torchtd.ops.value import as_value

_ACTING, _LOOKING_AHEAD, _LEARNING = range(3)


class Experience(NamedTuple):
    """One step of the env, each [n_envs], with states as table rows."""

    state: Value
    action: Value
    reward: Value
    next_state: Value
    terminated: Value
    truncated: Value


class StepStats(NamedTuple):
    """What a step is logged by, each [n_envs]."""

    error: Value
    alpha: Value
    exploration: Value | float
    age: Value  # the steps of its episode so far
    own: Mapping[str, Value]  # the algorithm's metrics


class Agent:
    def __init__(
        self, algorithm: Algorithm, context: Context, policies: Mapping[str, np.ndarray]
    ) -> None:
        """Under prediction, `policies` has the probabilities [S, A] of "policy" and "behavior"."""
        self.context, self.clock, reads = context, context.clock, context.reads
        memory, width = context.memory, 1 if algorithm.learns_v else context.n_actions
        self.n_tables = int(context.tuning.get("n_tables", 1 + ("other" in reads)))
        table = context.table("q", width, memory.real, rows_per_state=self.n_tables)
        self.visits = None
        if "visits" in reads:
            self.visits = context.table("visits", context.n_actions, torch.int32)
        counts = context.estimates(self.visits or table)
        self.q = context.estimates(table, n_tables=self.n_tables, counts=counts)
        if algorithm.learns_v:
            self.q = replace(self.q, legal=None)
        self.my = memory.registers(next_action=torch.int32)
        self.drawn = memory.registers(next_chance=memory.real) if "chance" in reads else None
        self._first_action: Value | None = None

        self.alpha = context.rates["alpha"] = context.rate("alpha", "", width, self.n_tables)
        self.exploration = None
        for name in context.tuning.keys() & {"epsilon", "temperature"}:
            self.exploration = context.rates[name] = context.rate(name, "exploration")
        self.algorithm = algorithm.bound(context.scope("algorithm"))
        self.policy, self.behavior = self._policies(policies)

        weighted = algorithm.overrides("weight")
        rule = Rule(self._reading("target"), self._reading("weight") if weighted else None)
        if "uncorrected" in reads:
            rule = corrected(rule, algorithm.credit.weighs_whole_returns)
        self.credit = algorithm.credit.made(context.scope("credit"), rule, self.alpha, self.q)
        # A cycle would keep every table in memory until the next collection.
        self.algorithm._credit = weakref.proxy(self.credit)
        self.metrics = tuple(context.metrics)

    def _policies(self, given: Mapping[str, np.ndarray]) -> tuple[Policy, Policy]:
        """The one that is learned about, and the one that acts."""
        context = self.context
        acting: Policy | None = None
        if self.algorithm.overrides("chances"):
            acting = Own(self._reading("chances", context.n_actions), context.legal)
        elif self.exploration:
            acting = (Softmax if "temperature" in context.tuning else EpsilonGreedy)(
                self.exploration
            )
        fixed: dict[str, Policy] = {}
        for name, probabilities in given.items():
            table = context.memory.shared(probabilities, context.memory.real)
            context.state_tables.append(StateTable(table, 1))
            fixed[name] = Given(partial(_row_of, table), context.legal)
        policy = fixed.get("policy", acting)
        assert policy
        return policy, fixed.get("behavior", acting or policy)

    def _reading(self, name: str, width: int = 1) -> Callable[..., Value]:
        """One of the algorithm's methods that only read, with its result checked."""
        label, context = name.removeprefix("hopeful_"), self.context
        method, owner = getattr(self.algorithm, name), type(self.algorithm)

        def call(q: Estimates, argument: Transition | Value) -> Value:
            with context.reading(label), context.recording(method, owner):
                result = method(q, argument)
            is_number = name == "weight" and isinstance(result, int | float)
            if not (is_number or (isinstance(result, Value) and result.width == width)):
                shape = "one number" if width == 1 else "a row with one number for each action,"
                raise TypeError(f"{label} returns {shape} for each learner")
            return as_value(result, context.memory.real)

        return call

    def row(self, method: str, state: Value) -> Value:
        """What the algorithm's `estimate` or `result` gives for `state`."""
        self.context.begin(state, _ACTING)
        width = self.q.table.width if method == "estimate" else self.context.n_actions
        return self._reading(method, width)(self.q, state.below(self.context.n_states))

    def has_room(self) -> Value | None:
        """Whether every list has room for another step, or None if there are no lists."""
        room = None
        for buffer in self.context.buffers:
            room = buffer.has_room() if room is None else room & buffer.has_room()
        return room

    def begin_with(self, action: Value) -> None:
        """Make `action` the first of the episode that is starting. V is not learned that way."""
        if not self.algorithm.learns_v:
            self.my.next_action = self._first_action = action

    def act(self, state: Value, afresh: Value | None = None) -> Value:
        """Where `afresh`, the action is chosen now even if A′ has been drawn already."""
        state, my = state.below(self.context.n_states), self.my
        self.context.begin(state, _ACTING)
        starting, forced = self.clock.now.age == 0, self._first_action is not None
        if "next_action" not in self.context.reads:
            action = self._choose(state, Purpose.EXPLORE, Purpose.CHOOSE)
            return where(starting, my.next_action, action) if forced else action
        with when(starting if afresh is None else starting | afresh):
            if not forced:
                my.next_action = self._choose(state, Purpose.EXPLORE, Purpose.CHOOSE)
            if self.drawn:
                self.drawn.next_chance = self._chance(state, my.next_action)
        return my.next_action

    def learn(self, step: Experience) -> StepStats:
        context, q = self.context, self.q
        state, action = step.state.below(context.n_states), step.action.below(context.n_actions)
        context.begin(state, _LOOKING_AHEAD)
        if self.n_tables > 1:
            q = replace(q, side=(self.clock.draws.bits(Purpose.COIN) >> 8) * self.n_tables >> 24)
        exploration = self.exploration.at(state, uncounted=1) if self.exploration else 0.0
        t = self.transition(q, step._replace(state=state, action=action))

        def afresh() -> Transition:
            """With the same random numbers each time, so that what is logged is what is done."""
            context.begin(state, _LEARNING)
            return t.but(random=context.now.random)

        error = self.credit.target(q, afresh()) - q[state, action]
        self.credit.counts_visits = False
        with context.recording(self.algorithm.learn):
            self.algorithm.learn(q, afresh())
        if not self.credit.counts_visits:  # the algorithm made its own update
            self.credit.visit(q, t)

        own = {name: getattr(context.now.metrics, name) for name in self.metrics}
        alpha = self.credit.step_size(q, state, action)
        stats = StepStats(error, alpha, exploration, self.clock.now.age + 1, own)
        for rate in context.rates.values():
            if rate not in (self.alpha, self.exploration):
                rate.visit(state)
        self.clock.tick(t.ended)
        return stats

    def transition(self, q: Estimates, step: Experience) -> Transition:
        """Count the step's visit, and draw A′ if the rule reads it."""
        context, state, action = self.context, step.state, step.action
        next_state = step.next_state.below(context.n_states)
        draws_ahead = "next_action" in context.reads
        next_action, chance = constant(0, torch.int32), constant(1, context.memory.real)
        if self.drawn:
            chance = self.drawn.next_chance if draws_ahead else self._chance(state, action)
        next_chance = chance
        if self.exploration:
            self.exploration.visit(state)
        if self.visits:
            self.visits[state, action] = minimum(self.visits[state, action] + 1, MOST_VISITS)
        if draws_ahead:
            next_action = self._choose(next_state, Purpose.EXPLORE_NEXT, Purpose.CHOOSE_NEXT)
            self.my.next_action = next_action
            if self.drawn:
                self.drawn.next_chance = next_chance = self._chance(next_state, next_action)
        return Transition(
            state=state,
            action=action,
            reward=step.reward,
            next_state=next_state,
            next_action=next_action.below(context.n_actions),
            discount=where(step.terminated, 0, self.credit.gamma),
            ended=step.terminated | step.truncated,
            tie_break=self.clock.draws.uniform(Purpose.TIE),
            policy=self._probabilities,
            terminated=step.terminated,
            alpha=self.credit.step_size(q, state, action, uncounted=1),
            chance=chance,
            next_chance=next_chance,
            usage=context.usage,
        )

    def _probabilities(self, q: Estimates, state: Value) -> Value:
        """A double learner's expectation follows the one table that it is given."""
        own_values = self.algorithm.overrides("values") or "bonus" in self.context.tuning
        values = self._values(state) if own_values else row(q, state)
        return self.policy.probabilities(q, state, values)

    def _values(self, state: Value) -> Value:
        return self._reading("hopeful_values", self.q.table.width)(self.q, state)

    def _chance(self, state: Value, action: Value) -> Value:
        probabilities = self.behavior.probabilities(self.q, state, self._values(state))
        return probabilities[action.below(self.context.n_actions)]

    def _choose(self, state: Value, coin: Purpose, dice: Purpose) -> Value:
        uniforms = map(self.clock.draws.uniform, (coin, dice))
        return self.behavior.choose(self.q, state, self._values(state), *uniforms)


def _row_of(table: Table, q: Estimates, state: Value) -> Value:
    return table[state]
