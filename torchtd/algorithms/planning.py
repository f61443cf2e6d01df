"""Planning: credit that learns a model from the real steps, and then learns from the model."""

import math
from typing import Any, NamedTuple

import torch

from torchtd.algorithms.credit import OneStep
from torchtd.algorithms.parts import Number, Table
from torchtd.algorithms.records import Record, Records
from torchtd.algorithms.tables import Estimates, Transition, legal, row_max
from torchtd.ops import Value, constant, counting, repeat_while, sqrt, variables, when, where
from torchtd.settings import Setting


class Outcome(NamedTuple):
    reward: Value
    next_state: Value
    terminated: Value
    extra: Value | None = None  # to add to the target, where that changes the reward


class Model(OneStep):
    """Remembers what each tried pair has led to. Links count from 1, so that 0 is "none".

    The clip of a mean is not the mean of the clips. So where the target changes the reward, each
    mean reward has a Jensen gap beside it: the mean own reward, less the own reward of the mean.
    """

    combines_rewards = True
    planning_steps: Any = 10
    world_model: Any = "counts"

    n_met = Number(whole=True, exported=False)
    states = Records("state", state="state", tried=int)  # in the order they were met
    state_link = Table(per_action=False, whole=True, exported=False)
    # A state's tried actions come first among its A records, each with its latest outcome.
    pairs = Records(
        "pair",
        action="action",
        terminated=bool,
        varies=bool,
        next_state="state",
        reward=float,
        visits=int,
    )
    pair_link = Table(whole=True, exported=False)
    # Once a pair's outcome has varied: each distinct one, with its mean reward, in a chain.
    outcomes = Records(next_state="state", terminated=bool, reward=float, count=int, sibling=int)
    outcome_link = Table(whole=True, exported=False)

    def prepare(self, context: Any, q: Estimates) -> None:
        if self.changes_reward:
            self.pair_gaps = context.beside("pair_gaps", self.pair_link.table, self.n_actions)
            self.outcome_gaps = context.beside("outcome_gaps", self.outcomes.table)

    def pair_gap(self, state: Value, action: Value) -> Value | None:
        return self.pair_gaps[state, action] if self.changes_reward else None

    def outcome_gap(self, link: Value) -> Value | None:
        return self.outcome_gaps[link - 1] if self.changes_reward else None

    def next_gap(self, q: Estimates, t: Transition, gap: Value, mean: Value, n: Value) -> Value:
        """The gap once `t` is the nth to be averaged into `mean`. A bonus or noise cancels."""
        old, new = (
            self.own_reward(q, t.but(reward=reward))
            for reward in (mean, mean + (t.reward - mean) / n)
        )
        own_mean = old + gap + (self.own_reward(q, t) - (old + gap)) / n
        return where(n > 1, own_mean - new, 0)

    def modelled_target(
        self, q: Estimates, t: Transition, state: Value, action: Value, outcome: Outcome
    ) -> Value:
        return self.corrected_target(q, self.imagine(q, t, state, action, outcome), outcome)

    def corrected_target(self, q: Estimates, imagined: Transition, outcome: Outcome) -> Value:
        target = self.target(q, imagined)
        return target if outcome.extra is None else target + outcome.extra

    def pair(self, state: Value, action: Value) -> Record:
        """The pair's record, which is blank if the pair is new."""
        with when(self.state_link[state] == 0, rare=True):
            self.states[self.n_met].state = state
            self.n_met += 1
            self.state_link[state] = self.n_met
        # New pairs are common for a long time, so this has no branch.
        met, link = self.states[self.state_link[state] - 1], self.pair_link[state, action]
        new = link == 0
        link = where(new, state * self.n_actions + met.tried + 1, link)
        self.pair_link[state, action] = link
        met.tried += new
        return self.pairs[link - 1]

    def remember(self, q: Estimates, t: Transition) -> None:
        pair = self.pair(t.state, t.action)
        reward = t.reward
        if self.world_model == "counts":
            with when(pair.varies | ((pair.visits > 0) & ~_same_end(pair, t)), rare=True):
                self.count_outcome(q, pair, t)
            pair.visits += 1
            if (gap := self.pair_gap(t.state, t.action)) is not None:
                gap = self.next_gap(q, t, gap, pair.reward, pair.visits)
                self.pair_gaps[t.state, t.action] = gap
            reward = pair.reward + (t.reward - pair.reward) / pair.visits
        pair.set(action=t.action, next_state=t.next_state, terminated=t.terminated, reward=reward)

    def count_outcome(self, q: Estimates, pair: Record, t: Transition) -> None:
        with when(~pair.varies):
            self.add_outcome(t, pair, count=pair.visits, reward=pair.reward)
            if (gap := self.pair_gap(t.state, t.action)) is not None:
                self.outcome_gaps[self.outcomes.length - 1] = gap
            pair.varies = True
        search = variables(link=self.outcome_link[t.state, t.action])
        with repeat_while(
            lambda: (search.link > 0) & ~_same_end(self.outcomes[search.link - 1], t)
        ):
            search.link = self.outcomes[search.link - 1].sibling
        with when(search.link == 0):
            self.add_outcome(t, t)
            search.link = self.outcomes.length
        outcome = self.outcomes[search.link - 1]
        outcome.count += 1
        if (gap := self.outcome_gap(search.link)) is not None:
            gap = self.next_gap(q, t, gap, outcome.reward, outcome.count)
            self.outcome_gaps[search.link - 1] = gap
        outcome.reward += (t.reward - outcome.reward) / outcome.count

    def add_outcome(self, t: Transition, end: Record | Transition, **tally: Value) -> None:
        first = self.outcome_link[t.state, t.action]
        self.outcomes.append(
            next_state=end.next_state, terminated=end.terminated, sibling=first, **tally
        )
        self.outcome_link[t.state, t.action] = self.outcomes.length


def _outcome(record: Record, gap: Value | None) -> Outcome:
    return Outcome(record.reward, record.next_state, record.terminated, gap)


def _same_end(outcome: Record, t: Transition) -> Value:
    return (outcome.next_state == t.next_state) & (outcome.terminated == t.terminated)


class Dyna(Model):
    """After each real update, `planning_steps` more from the model  (8.2)"""

    def assign(self, q: Estimates, t: Transition) -> None:
        super().assign(q, t)
        self.remember(q, t)
        with counting(self.planning_steps, together=True):
            met = self.states[self.any_of(self.n_met)]
            state = met.state
            pair = self.pairs[state * self.n_actions + self.any_of(met.tried)]
            outcome = self.sample(state, pair)
            imagined = self.imagine(q, t, state, pair.action, outcome)
            self.update(q, imagined, self.corrected_target(q, imagined, outcome))

    def any_of(self, count: Value) -> Value:
        """Quicker than `random.integer`, and even enough to plan by."""
        return (self.random.uniform() * count).to(torch.int32, fits=True)

    def sample(self, state: Value, pair: Record) -> Outcome:
        """One of the pair's outcomes, as often as it has come."""
        drawn = variables(reward=pair.reward, state=pair.next_state, terminated=pair.terminated)
        gap = self.pair_gap(state, pair.action)
        extra = None if gap is None else variables(gap=gap)
        if self.world_model == "counts":
            with when(pair.varies, rare=True):
                link = self.outcome_link[state, pair.action]
                search = variables(link=link, ticket=self.random.integer(pair.visits))
                with repeat_while(lambda: search.ticket >= 0, together=True):
                    found = self.outcomes[search.link - 1]
                    drawn.reward, drawn.state = found.reward, found.next_state
                    drawn.terminated = found.terminated
                    if extra is not None:
                        extra.gap = self.outcome_gaps[search.link - 1]
                    search.ticket -= where(found.sibling > 0, found.count, search.ticket + 1)
                    search.link = found.sibling
        gap = None if extra is None else extra.gap
        return Outcome(drawn.reward, self.as_state(drawn.state), drawn.terminated, gap)


class DynaPlus(Dyna):
    """Plans as if a pair paid κ√τ more, τ being the steps since it was tried  (8.3)"""

    kappa: Any = 1e-4
    last_tried = Table(whole=True, exported=False)

    def remember(self, q: Estimates, t: Transition) -> None:
        with when(self.state_link[t.state] == 0, rare=True):
            allowed = legal(self.last_tried, t.state)
            with counting(self.n_actions) as turn, when(allowed[self.as_action(turn)]):
                untried = self.as_action(turn)  # is modelled as staying put for no reward
                self.pair(t.state, untried).set(action=untried, next_state=t.state)
        super().remember(q, t)
        self.last_tried[t.state, t.action] = self.steps
        if self.changes_reward and self.world_model == "last":
            self.pair(t.state, t.action).visits = 1  # marks it as tried, even at step 0

    def sample(self, state: Value, pair: Record) -> Outcome:
        reward, next_state, terminated, extra = super().sample(state, pair)
        waited = self.steps.to(torch.int32) - self.last_tried[state, pair.action]
        bonus = self.kappa * sqrt(waited)
        if extra is None:
            return Outcome(reward + bonus, next_state, terminated)
        return Outcome(reward, next_state, terminated, extra + bonus)  # so that it is not clipped

    def corrected_target(self, q: Estimates, imagined: Transition, outcome: Outcome) -> Value:
        """An untried action's own reward is 0, whatever the target makes of a reward of 0."""
        if outcome.extra is None:
            return self.target(q, imagined)
        place = imagined.state, imagined.action
        tried = (self.pairs[self.pair_link[place] - 1].visits > 0) | (self.last_tried[place] > 0)
        own_reward, target = self.own_reward(q, imagined), self.target(q, imagined)
        greedy = imagined.discount * row_max(q, imagined.next_state)
        # A bonus such as 1 / √visits is infinite here, and hides the target's own bootstrap.
        later = where(abs(own_reward) < math.inf, target - own_reward, greedy)
        return where(tried, target, later) + outcome.extra


class PrioritizedSweeping(Model):
    """Makes the expected updates with the largest errors, working back through the model  (8.4)"""

    planning_steps: Any = Setting(10, "updates after each real step", low=1, whole=True)
    theta: Any = 1e-4

    # For each state, a chain of the pairs that have led to it.
    sources = Records(state="state", action="action", sibling=int)
    source_link = Table(per_action=False, whole=True, exported=False)
    # A binary heap, with the largest priority first.
    queue = Records("pair", state="state", action="action", priority=float)
    queue_link = Table(whole=True, exported=False)
    queued = Number(whole=True, exported=False)

    def remember(self, q: Estimates, t: Transition) -> None:
        super().remember(q, t)
        first = self.source_link[t.next_state]
        search = variables(link=first)

        def is_another() -> Value:
            source = self.sources[search.link - 1]
            return (search.link > 0) & ((source.state != t.state) | (source.action != t.action))

        with repeat_while(is_another):
            search.link = self.sources[search.link - 1].sibling
        with when((search.link == 0) & ~t.terminated, rare=True):
            self.sources.append(state=t.state, action=t.action, sibling=first)
            self.source_link[t.next_state] = self.sources.length

    def assign(self, q: Estimates, t: Transition) -> None:
        self.remember(q, t)
        self.consider(q, t, t.state, t.action)
        left = variables(updates=self.planning_steps)
        with repeat_while(lambda: (left.updates > 0) & (self.queued > 0)):
            left.updates -= 1
            state, action = self.pop()
            self.update(q, t.but(state=state, action=action), self.expected(q, t, state, action))
            search = variables(link=self.source_link[state])
            with repeat_while(lambda: search.link > 0):
                source = self.sources[search.link - 1]
                search.link = source.sibling
                self.consider(q, t, source.state, source.action)

    def expected(self, q: Estimates, t: Transition, state: Value, action: Value) -> Value:
        """The mean target over the pair's outcomes."""
        pair = self.pairs[self.pair_link[state, action] - 1]
        only = _outcome(pair, self.pair_gap(state, action))
        mean = variables(target=self.modelled_target(q, t, state, action, only))
        with when(pair.varies):
            search = variables(link=self.outcome_link[state, action])
            mean.target = 0
            with repeat_while(lambda: search.link > 0):
                found = self.outcomes[search.link - 1]
                outcome = _outcome(found, self.outcome_gap(search.link))
                target = self.modelled_target(q, t, state, action, outcome)
                mean.target += found.count / pair.visits * target
                search.link = found.sibling
        return mean.target

    def consider(self, q: Estimates, t: Transition, state: Value, action: Value) -> None:
        """Queue the pair if its error is over θ. One that is waiting keeps its larger priority."""
        priority = abs(self.expected(q, t, state, action) - q[state, action])
        link = self.queue_link[state, action]
        with when(priority > where(link > 0, self.queue[link - 1].priority, self.theta)):
            self.queued += link == 0
            hole = variables(link=where(link > 0, link, self.queued))

            def outranks_parent() -> Value:
                return (hole.link > 1) & (priority > self.queue[(hole.link >> 1) - 1].priority)

            with repeat_while(outranks_parent):
                self.move(hole.link >> 1, hole.link)
                hole.link >>= 1
            self.put(hole.link, state, action, priority)

    def pop(self) -> tuple[Value, Value]:
        state, action, last = self.queue[0].state, self.queue[0].action, self.queued
        priority = self.queue[last - 1].priority
        self.queued -= 1
        hole = variables(link=constant(1, torch.int32))

        def larger_child() -> Value:
            left = 2 * hole.link
            return left + ((left < self.queued) & (self.rank(left + 1) > self.rank(left)))

        with repeat_while(
            lambda: (2 * hole.link <= self.queued) & (self.rank(larger_child()) > priority)
        ):
            child = larger_child()
            self.move(child, hole.link)
            hole.link = child
        self.move(last, hole.link)
        self.queue_link[state, action] = 0
        return state, action

    def rank(self, link: Value) -> Value:
        return self.queue[link - 1].priority

    def move(self, source: Value, link: Value) -> None:
        entry = self.queue[source - 1]
        self.put(link, entry.state, entry.action, entry.priority)

    def put(self, link: Value, state: Value, action: Value, priority: Value) -> None:
        self.queue[link - 1].set(state=state, action=action, priority=priority)
        self.queue_link[state, action] = link
