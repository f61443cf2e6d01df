"""All the algorithms as the textbook prints them: one learner, lists, floats and dense traces.

Only the random numbers are torchtd's. A prediction table has one column, and so one "action".
"""

import math
from collections import Counter
from contextlib import suppress
from copy import deepcopy
from functools import partial

from scalar_world import CHOOSE, CHOOSE_NEXT, COIN, EXPLORE, EXPLORE_NEXT, TIE, BudgetSpent, pick


class Scalar:
    def __init__(self, world, init, alpha, gamma, **optional):
        self.world, self.alpha, self.gamma = world, alpha, gamma
        for name in ("epsilon", "temperature", "lam", "n_step", "trace", "policy"):
            setattr(self, name, optional.pop(name, None))
        assert not optional
        self.tables = [deepcopy(init)]
        self.q = self.tables[0]
        self.state_visits, self.pair_visits = Counter(), Counter()

    def column(self, action):
        return 0 if self.policy else action

    def best(self, row, state):
        legal = self.world.model.legal(state)
        return [action for action in legal if row[action] == max(row[other] for other in legal)]

    def exploration(self, state):
        schedule = self.epsilon if self.temperature is None else self.temperature
        return self.world.rate(schedule, self.state_visits[state] + 1)

    def chances(self, row, state):
        """π(· | state), when acting on `row`."""
        legal, rate = self.world.model.legal(state), self.exploration(state)
        best = self.best(row, state)
        if self.temperature is None:
            weights = {a: rate / len(legal) + (1 - rate) * (a in best) / len(best) for a in legal}
        else:
            weights = {a: math.exp((row[a] - row[best[0]]) / rate) for a in legal}
        return [weights.get(a, 0.0) / sum(weights.values()) for a in range(len(row))]

    def choose(self, state, ahead=False):
        coin = self.world.uniform(EXPLORE_NEXT if ahead else EXPLORE)
        dice = self.world.uniform(CHOOSE_NEXT if ahead else CHOOSE)
        if self.policy:
            return pick(self.policy[state], dice)
        row = [sum(values) for values in zip(*(q[state] for q in self.tables), strict=True)]
        if self.temperature is not None:
            return pick(self.chances(row, state), dice)
        explores = coin < self.exploration(state)
        among = self.world.model.legal(state) if explores else self.best(row, state)
        return among[int(dice * len(among))]

    def take(self, state, action):
        self.state_visits[state] += 1
        return self.world.step(state, action)

    def step_size(self, state, action, side=0):
        return self.world.rate(self.alpha, self.pair_visits[side, state, action])

    def move(self, state, action, target, side=0):
        self.pair_visits[side, state, action] += 1
        row = self.tables[side][state]
        row[action] += self.step_size(state, action, side) * (target - row[action])

    def highest(self, state):
        return self.q[state][self.best(self.q[state], state)[0]]

    def expected(self, state, acting=None, valuing=None):
        acting, valuing = acting or self.q, valuing or self.q
        if self.policy:
            return valuing[state][0]
        chances = self.chances(acting[state], state)
        return sum(p * value for p, value in zip(chances, valuing[state], strict=True))

    def discounted(self, rewards, bootstrap):
        total = sum(self.gamma**k * reward for k, reward in enumerate(rewards))
        return total + self.gamma ** len(rewards) * bootstrap


def one_step(me, value):
    state, ended = me.world.reset(), False
    while not ended:
        action = me.choose(state)
        reward, after, terminated, ended = me.take(state, action)
        me.move(state, me.column(action), reward + me.gamma * (not terminated) * value(me, after))
        me.world.tick()
        state = after


def sarsa(me):
    state, ended = me.world.reset(), False
    action = me.choose(state)
    while not ended:
        reward, after, terminated, ended = me.take(state, action)
        next_action = me.choose(after, ahead=True)
        me.move(state, action, reward + me.gamma * (not terminated) * me.q[after][next_action])
        me.world.tick()
        state, action = after, next_action


def double(me, expected):
    if len(me.tables) == 1:
        me.tables.append(deepcopy(me.q))
    state, ended = me.world.reset(), False
    while not ended:
        action = me.choose(state)
        reward, after, terminated, ended = me.take(state, action)
        side = me.world.bits(COIN) >> 31
        mine, other = me.tables[side], me.tables[1 - side]
        best = me.best(mine[after], after)
        value = other[after][best[int(me.world.uniform(TIE) * len(best))]]
        if expected:
            value = me.expected(after, mine, other)
        me.move(state, action, reward + me.gamma * (not terminated) * value, side)
        me.world.tick()
        state = after


def sampled_return(me, states, actions, rewards, terminated):
    last = me.q[states[-1]][me.column(actions[-1])]
    return me.discounted(rewards, 0.0 if terminated else last)


def tree_return(me, states, actions, rewards, terminated):
    total = rewards[-1] + me.gamma * (not terminated) * me.highest(states[-1])
    for k in range(len(rewards) - 1, 0, -1):
        row = me.q[states[k]]
        best = me.best(row, states[k])
        branches = [total if action == actions[k] else row[action] for action in best]
        total = rewards[k - 1] + me.gamma * sum(branches) / len(best)
    return total


def n_step(me, target):
    states, rewards, ended = [me.world.reset()], [], False
    actions = [me.choose(states[0])]
    while not ended:
        if me.policy:  # a fixed policy draws each action in the step that takes it
            actions[-1] = me.choose(states[-1])
        reward, after, terminated, ended = me.take(states[-1], actions[-1])
        rewards.append(reward)
        states.append(after)
        actions.append(me.choose(after, ahead=True))
        oldest = len(rewards) - me.n_step
        for t in range(max(oldest, 0), len(rewards) if ended else oldest + 1):
            goal = target(me, states[t:], actions[t:], rewards[t:], terminated)
            me.move(states[t], me.column(actions[t]), goal)
        me.world.tick()


def play(me):
    """An episode's pairs, rewards and successors' values, with its last step not yet ticked."""
    state, pairs, rewards, values = me.world.reset(), [], [], []
    while True:
        action = me.choose(state)
        pairs.append((state, me.column(action)))
        reward, state, terminated, ended = me.take(state, action)
        rewards.append(reward)
        values.append(0.0 if terminated else me.expected(state))
        if ended:
            return pairs, rewards, values
        me.world.tick()


def monte_carlo(me, first_only):
    pairs, rewards, values = play(me)
    for t, pair in enumerate(pairs):
        if not (first_only and pair in pairs[:t]):
            me.move(*pair, me.discounted(rewards[t:], values[-1]))
    me.world.tick()


def lambda_mixture(me, rewards, values):
    *short, full = [me.discounted(rewards[: n + 1], values[n]) for n in range(len(rewards))]
    mixed = (1 - me.lam) * sum(me.lam**n * each for n, each in enumerate(short))
    return mixed + me.lam ** len(short) * full


def lambda_return(me):
    pairs, rewards, values = play(me)
    for t, pair in enumerate(pairs):
        me.move(*pair, lambda_mixture(me, rewards[t:], values[t:]))
    me.world.tick()


def traces(me, watkins=False):
    z = [[0.0] * len(row) for row in me.q]
    state, ended = me.world.reset(), False
    action = me.choose(state)
    while not ended:
        if me.policy:
            action = me.choose(state)
        reward, after, terminated, ended = me.take(state, action)
        next_action, column = me.choose(after, ahead=True), me.column(action)
        value = me.highest(after) if watkins else me.q[after][me.column(next_action)]
        cut = watkins and next_action not in me.best(me.q[after], after)
        error = reward + me.gamma * (not terminated) * value - me.q[state][column]
        me.pair_visits[0, state, column] += 1
        z[state][column] = 1.0 if me.trace == "replacing" else z[state][column] + 1
        for s, row in enumerate(z):
            for a, trace in enumerate(row):
                if trace:
                    me.q[s][a] += me.step_size(s, a) * error * trace
                row[a] = 0.0 if cut else me.gamma * me.lam * trace
        me.world.tick()
        state, action = after, next_action


def online_lambda_return(me):
    """What true online TD(λ) must equal: each step redoes the episode with the longer horizon."""
    before = deepcopy(me.q)
    state, ended, states, rewards, values, alphas = me.world.reset(), False, [], [], [], []
    while not ended:
        me.pair_visits[0, state, 0] += 1
        states.append(state)
        alphas.append(me.step_size(state, 0))
        reward, state, terminated, ended = me.take(state, me.choose(state))
        rewards.append(reward)
        values.append(0.0 if terminated else me.q[state][0])
        me.q[:] = deepcopy(before)
        for t, (s, alpha) in enumerate(zip(states, alphas, strict=True)):
            me.q[s][0] += alpha * (lambda_mixture(me, rewards[t:], values[t:]) - me.q[s][0])
        me.world.tick()


PREDICTION = {
    "mc": partial(monte_carlo, first_only=False),
    "mc_first_visit": partial(monte_carlo, first_only=True),
    "td0": partial(one_step, value=Scalar.expected),
    "n_step_td": partial(n_step, target=sampled_return),
    "lambda_return": lambda_return,
    "td_lambda": traces,
    "true_online_td_lambda": online_lambda_return,
}
CONTROL = {
    "sarsa": sarsa,
    "q_learning": partial(one_step, value=Scalar.highest),
    "expected_sarsa": partial(one_step, value=Scalar.expected),
    "double_q": partial(double, expected=False),
    "double_expected_sarsa": partial(double, expected=True),
    "n_step_sarsa": partial(n_step, target=sampled_return),
    "tree_backup": partial(n_step, target=tree_return),
    "sarsa_lambda": traces,
    "q_lambda": partial(traces, watkins=True),
    "mc_control": partial(monte_carlo, first_only=True),
}
EPISODE = PREDICTION | CONTROL


def learn(algo, world, init, **settings):
    """The table, or the mean of the two, once the world's budget is spent."""
    me = Scalar(world, init, **settings)
    with suppress(BudgetSpent):
        while True:
            EPISODE[algo](me)
    return [
        [sum(values) / len(values) for values in zip(*rows, strict=True)]
        for rows in zip(*me.tables, strict=True)
    ]
