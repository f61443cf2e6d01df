"""The forward view: remember the steps, and fold them into a return from the last one back."""

import math
from typing import Any

import torch

from torchtd.algorithms.buffer import Buffer
from torchtd.algorithms.context import Context
from torchtd.algorithms.credit import Credit
from torchtd.algorithms.tables import Estimates, Transition, ahead
from torchtd.ops import Value, constant, counting, power, repeat_while, variables, when, where
from torchtd.settings import SETTINGS

_LONG = 256  # pending steps, past which an episode's end folds them once and not once each


class History(Buffer):
    """The steps that have not had their update yet, oldest first, in a ring."""

    def __init__(self, context: Context, *more: str) -> None:
        """It has a column of numbers for each of `more`."""
        real = dict.fromkeys(("rewards", *more), (1, context.memory.real))
        super().__init__(context.memory, 1, True, pairs=(2, torch.int32), **real)
        self.pairs, self.rewards, *rest = self.tables
        self.more = dict(zip(more, rest, strict=True))
        self.n_states, self.n_actions = context.n_states, context.n_actions
        context.buffers.append(self)

    def place(self, k: Value | int) -> Value:
        return (self.my.oldest + k) & (self.room.capacity - 1)

    def append(self, t: Transition) -> None:
        place = self.place(self.my.length)
        self.pairs[place, 0], self.pairs[place, 1] = t.state, t.action
        self.rewards[place] = t.reward
        if "chances" in self.more:
            self.more["chances"][place] = t.chance
        self.my.length += 1

    def step(self, k: Value | int, prefix: str = "") -> dict[str, Value]:
        """Step `k`'s state, action and chance, under a transition's names."""
        pair = self.pairs[self.place(k)]
        fields = {"state": pair[0].below(self.n_states), "action": pair[1].below(self.n_actions)}
        if "chances" in self.more:
            fields["chance"] = self.more["chances"][self.place(k)]
        return {prefix + name: value for name, value in fields.items()}

    def drop(self, count: Value | int) -> None:
        self.my.length -= count
        self.my.oldest = where(self.my.length > 0, self.place(count), 0)


class Returns(Credit):
    combines_rewards = True

    def prepare(self, context: Context, q: Estimates) -> None:
        columns = ["chances"] * ("chance" in context.reads)
        columns += ["weights"] * bool(self.weight and self.weighs_whole_returns)
        self.history = History(context, *columns)
        self.own_rewards = None
        if self.changes_reward:
            self.own_rewards = context.beside("own_rewards", self.history.rewards, fill=math.nan)

    def remember(self, q: Estimates, t: Transition) -> Transition:
        """Add `t` to the history, and return it with its own reward, which is settled now."""
        if self.own_rewards:
            t = t.but(own_reward=self.own_reward(q, t))
            self.own_rewards[self.history.place(self.history.my.length)] = t.own_reward
            self.target(q, t)  # uses up those draws, so that no other draw repeats them
        self.history.append(t)
        return t

    def reward(self, q: Estimates, t: Transition) -> Value:
        """R in a return. A step from an older checkpoint has NaN for its own reward."""
        if not self.changes_reward:
            return t.reward
        return where(t.own_reward == t.own_reward, t.own_reward, self.own_reward(q, t))

    def one_step_return(self, q: Estimates, t: Transition) -> Value:
        """The target from the present values, with any bonus or noise as it was at its step."""
        if not self.changes_reward:
            return self.target(q, t)
        settled, now = self.reward(q, t), self.own_reward(q, t)
        return self.target(q, t) + where(settled == now, 0, settled - now)

    def extend(self, q: Estimates, t: Transition, later: Value) -> Value:
        """The return from `t`, given the one from the step after it: G = R + γ G′

        With a weight c, G = target + γ c [G′ − Q(S′, A′)]  (7.4 to 7.6)
        """
        if self.weight is None or self.weighs_whole_returns:
            return self.reward(q, t) + t.discount * later
        target = self.one_step_return(q, t)
        return target + t.discount * self.weight(q, t) * (later - ahead(q, t))

    def recall(self, q: Estimates, k: Value | int, latest: Transition) -> Transition:
        """The history's step `k`. Only a step before the latest has its own S′ and A′."""
        step, no = self.history.step(k), constant(False, torch.bool)
        return latest.but(
            **step,
            **self.history.step(k + 1, "next_"),
            reward=self.history.rewards[self.history.place(k)],
            own_reward=self.own_rewards and self.own_rewards[self.history.place(k)],
            discount=self.gamma,
            ended=no,
            terminated=no,
            alpha=self.step_size(q, step["state"], step["action"], uncounted=1),
        )

    def fold_in_place(self, q: Estimates, t: Transition) -> None:
        """Each remembered reward gives way to its return, all before the table changes."""
        history, pending = self.history, self.history.my
        folded = variables(total=self.one_step_return(q, t))
        history.rewards[history.place(pending.length - 1)] = folded.total
        with counting(pending.length - 1) as back:
            k = pending.length - 2 - back
            folded.total = self.extend(q, self.recall(q, k, t), folded.total)
            history.rewards[history.place(k)] = folded.total


class NStep(Returns):
    """n rewards, and then the target's bootstrap  (7.1, 7.2)"""

    n_step: Any = SETTINGS["n_step"]

    def assign(self, q: Estimates, t: Transition) -> None:
        pending, t = self.history.my, self.remember(q, t)
        if self.weight is None:
            with when(t.ended & (pending.length > _LONG), rare=True):
                self._finish_long_episode(q, t)
        # Most learners have one update due, so they make it together. Episodes end one by one.
        with when(pending.length >= self.n_step, rare=True):
            self._update_oldest(q, t, together=True)
        with repeat_while(lambda: t.ended & (pending.length > 0)):
            self._update_oldest(q, t, together=False)

    def _update_oldest(self, q: Estimates, t: Transition, together: bool) -> None:
        pending = self.history.my
        folded = variables(total=self.one_step_return(q, t))
        with counting(pending.length - 1, together) as back:
            earlier = self.recall(q, pending.length - 2 - back, t)
            folded.total = self.extend(q, earlier, folded.total)
        self.update(q, self.recall(q, 0, t), folded.total)
        self.history.drop(1)

    def _finish_long_episode(self, q: Estimates, t: Transition) -> None:
        """A return is linear in the bootstrap, so it need only be told how that has moved."""
        pending, first_target = self.history.my, self.one_step_return(q, t)
        self.fold_in_place(q, t)
        with counting(pending.length) as k:
            visit, distance = self.recall(q, k, t), pending.length - 1 - k
            reach = where(distance > 0, where(self.gamma > 0, power(self.gamma, distance), 0), 1)
            moved = self.one_step_return(q, t) - first_target
            self.update(q, visit, visit.reward + reach * moved)
        self.history.drop(pending.length)


class MonteCarlo(Returns):
    """Every visit moves toward its whole return, in time order, when the episode ends  (5.1)"""

    weighting: Any = SETTINGS["weighting"]
    weighs_whole_returns = True

    def prepare(self, context: Context, q: Estimates) -> None:
        super().prepare(context, q)
        self.weights = self.history.more.get("weights")
        if self.weights and self.weighting != "ordinary":
            self.mean_weight = context.table("mean_weight", q.table.width, q.table.dtype, fill=1)

    def assign(self, q: Estimates, t: Transition) -> None:
        history, pending = self.history, self.history.my
        t = self.remember(q, t)
        with when(t.ended, rare=True):
            if self.weight and self.weights:
                folded = variables(product=self.weight(q, t))
                self.weights[history.place(pending.length - 1)] = folded.product
                with counting(pending.length - 1) as back:
                    k = pending.length - 2 - back
                    folded.product *= self.weight(q, self.recall(q, k, t))
                    self.weights[history.place(k)] = folded.product
            self.fold_in_place(q, t)
            with counting(pending.length) as k:
                visit = self.recall(q, k, t)
                self.average(q, visit, self.weights[history.place(k)] if self.weights else None)
            history.drop(pending.length)

    def average(self, q: Estimates, visit: Transition, weight: Value | None) -> None:
        """Take in a visit's return, which stands in its reward  (5.5, 5.6)"""
        place = visit.state, visit.action
        if weight is None:
            self.update(q, visit, visit.reward)
        elif self.weighting == "ordinary":
            self.update(q, visit, weight * visit.reward)
        else:
            # Under α = 1 / n the mean weight is C / n, so this step size is W / C.
            alpha = self.visit(q, visit)
            mean = (1 - alpha) * self.mean_weight[place] + alpha * weight
            self.mean_weight[place] = mean
            q[place] += where(mean > 0, alpha * weight / mean, 0) * (visit.reward - q[place])


class FirstVisit(MonteCarlo):
    """As Monte Carlo, for the first visit of each episode only  (5.1, 5.4)"""

    def prepare(self, context: Context, q: Estimates) -> None:
        super().prepare(context, q)
        self.last_seen = context.table("last_seen", q.table.width, torch.int32)
        self.now = context.clock.now

    def average(self, q: Estimates, visit: Transition, weight: Value | None) -> None:
        episode = self.now.episodes + 1
        with when(self.last_seen[visit.state, visit.action] != episode):
            self.last_seen[visit.state, visit.action] = episode
            super().average(q, visit, weight)


class LambdaReturn(MonteCarlo):
    """As Monte Carlo, toward a mixture of all the n-step returns  (12.1)"""

    lam: Any = SETTINGS["lam"]
    weighs_whole_returns = False

    def extend(self, q: Estimates, t: Transition, later: Value) -> Value:
        """G = (1 − λ) target + λ (R + γ G′)"""
        target = self.one_step_return(q, t)
        return (1 - self.lam) * target + self.lam * super().extend(q, t, later)
