"""How far back a target's news travels. The simplest case is here: one step."""

from contextlib import nullcontext
from typing import Any, ClassVar, NamedTuple

from torchtd.algorithms.context import Context
from torchtd.algorithms.parts import Part
from torchtd.algorithms.schedules import Rate
from torchtd.algorithms.tables import Estimates, Target, Transition, draw
from torchtd.ops import Value, where
from torchtd.settings import SETTINGS

VALUES = "values in "  # among a rule's reads, this precedes a table that it bootstraps from


class Rule(NamedTuple):
    """What an algorithm hands to its credit."""

    target: Target
    weight: Target | None


class Credit(Part):
    """The base of all ways to assign credit. A subclass defines `assign`.

    It has the algorithm's `target`, and its `weight` or None. It declares what it keeps as an
    `Algorithm` does.
    """

    gamma: Any = SETTINGS["gamma"]
    weighs_whole_returns: ClassVar[bool] = False  # and not each step's own error
    combines_rewards: ClassVar[bool] = False  # it adds them up, or averages them

    target: Target
    weight: Target | None
    counts_visits: bool  # whether it has counted one in the step being recorded
    value_tables: set[str]  # the names of those that the target bootstraps from
    _alpha: Rate

    @classmethod
    def made(cls, context: Context, rule: Rule, alpha: Rate, q: Estimates) -> "Credit":
        credit = cls().bound(context)
        credit.target, credit.weight = rule
        credit._alpha, credit.counts_visits = alpha, False
        noted = (name for name in context.reads if name.startswith(VALUES))
        credit.value_tables = {q.table.name, *(name.removeprefix(VALUES) for name in noted)}
        credit.prepare(context, q)
        return credit

    def prepare(self, context: Context, q: Estimates) -> None:
        """Make what depends on the table's width or on the rule."""

    def assign(self, q: Estimates, t: Transition) -> None:
        """Learn from the step `t`."""
        raise NotImplementedError

    @property
    def changes_reward(self) -> bool:
        """Whether `own_reward` may differ from `t.reward`."""
        return "own_reward" in self._context.reads

    def own_reward(self, q: Estimates, t: Transition) -> Value:
        """What the target gives when the values that it bootstraps from are 0.

        The policy is still the real one, and the next call of the target has the same draws.
        """

        def policy(table: Estimates, state: Value) -> Value:
            with q.usage.zeroing(()):
                return t.policy(table, state)

        draws = self.random._rewinding() if self.random else nullcontext()
        with q.usage.zeroing(self.value_tables), draws:
            return self.target(q, t.but(policy=policy))

    def update(self, q: Estimates, t: Transition, target: Value) -> None:
        """Q(S, A) ← Q(S, A) + α [target − Q(S, A)]"""
        error = target - q[t.state, t.action]
        q[t.state, t.action] += self.visit(q, t) * error

    def visit(self, q: Estimates, t: Transition) -> Value:
        """Count an update of (S, A), and give its α."""
        self.counts_visits = True
        self._alpha.visit(q.row_of(t.state), t.action)
        return self.step_size(q, t.state, t.action)

    def step_size(self, q: Estimates, state: Value, action: Value, uncounted: int = 0) -> Value:
        return self._alpha.at((q.row_of(state), action), uncounted)

    def imagine(
        self, q: Estimates, t: Transition, state: Value, action: Value, outcome: Any
    ) -> Transition:
        """A step that was not taken. `outcome` has a `reward`, `next_state` and `terminated`."""
        chances = t.policy(q, outcome.next_state)
        next_action = draw(chances, self.random.uniform())
        return t.but(
            state=state,
            action=action,
            reward=outcome.reward,
            next_state=outcome.next_state,
            next_action=next_action,
            discount=where(outcome.terminated, 0, self.gamma),
            ended=outcome.terminated,
            terminated=outcome.terminated,
            tie_break=self.random.uniform(),
            alpha=self.step_size(q, state, action, uncounted=1),
            chance=t.policy(q, state)[action],
            next_chance=chances[next_action],
        )


class OneStep(Credit):
    """Only the pair just left learns from a step."""

    def assign(self, q: Estimates, t: Transition) -> None:
        self.update(q, t, self.target(q, t))
