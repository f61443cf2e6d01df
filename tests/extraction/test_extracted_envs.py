"""Envs as people write them. Each model is checked by a known value, or by real episodes."""

import random
from collections import deque
from dataclasses import dataclass, field

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.utils import seeding
from kraken_crossing.envs import KrakenCrossingEnv
from walking import assert_matches_rollouts, env, model, reason

import torchtd
from torchtd.envs.gym import extraction

MOVES = (-1, 0), (0, 1), (1, 0), (0, -1)


class Inventory(gymnasium.Env):
    """Lost sales, with a lead time of two periods. It keeps a clock, a total and a history."""

    observation_space, action_space = spaces.MultiDiscrete([26, 11]), spaces.Discrete(11)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.coming, self.t, self.spent, self.demands = 10, deque([4]), 0, 0.0, []
        return np.array([self.stock, *self.coming]), {}

    def step(self, order):
        self.coming.append(int(order))
        demand = self.np_random.poisson(5)
        cost = max(self.stock - demand, 0) + 4 * max(demand - self.stock, 0)
        self.stock = min(max(self.stock - demand, 0) + self.coming.popleft(), 25)
        self.t, self.spent = self.t + 1, self.spent + cost
        self.demands.append(demand)
        shown = np.array([self.stock, *self.coming])
        return shown, -float(cost), False, self.t >= 200, {"spent": self.spent}


class TicTacToe(gymnasium.Env):
    """Against a random opponent, moving first. An occupied cell loses."""

    observation_space, action_space = spaces.Box(-1, 1, (3, 3), np.int8), spaces.Discrete(9)

    def won(self, side):
        b = self.board == side
        return bool(
            b.all(0).any() or b.all(1).any() or b.diagonal().all() or b[::-1].diagonal().all()
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = np.zeros((3, 3), np.int8)
        return self.board.copy(), {}

    def step(self, cell):
        if self.board.flat[cell]:
            return self.board.copy(), -1.0, True, False, {}
        self.board.flat[cell] = 1
        if self.won(1) or self.board.all():
            return self.board.copy(), float(self.won(1)), True, False, {}
        self.board.flat[self.np_random.choice(np.flatnonzero(self.board == 0))] = -1
        return self.board.copy(), -float(self.won(-1)), self.won(-1), False, {}


class Screen(gymnasium.Env):
    """The observation is the whole 5 × 5 grid: 3²⁵ values, of which 25 can be seen."""

    observation_space, action_space = spaces.Box(0, 2, (5, 5), np.int64), spaces.Discrete(4)

    def view(self):
        grid = np.zeros((5, 5), np.int64)
        grid[4, 4], grid[tuple(self.at)] = 2, 1
        return grid

    def reset(self, *, seed=None, options=None):
        self.at = np.zeros(2, int)
        return self.view(), {}

    def step(self, action):
        self.at = np.clip(self.at + MOVES[action], 0, 4)
        return self.view(), -1.0, bool((self.at == 4).all()), False, {}


def fickle_taxi():
    return gymnasium.make("Taxi-v4", fickle_passenger=True)


@pytest.mark.parametrize(
    ("make", "gamma", "value"),
    [
        (fickle_taxi, 0.99, 6.8181375289),
        (Inventory, 0.99, -441.7001173),
        (TicTacToe, 1, 191 / 192),
        (Screen, 1, -8),
    ],
)
def test_known_optima(make, gamma, value, monkeypatch):
    monkeypatch.setattr(extraction, "check_model", lambda *_, **__: 0)  # the value is a sharper one
    assert torchtd.solve(make, gamma=gamma).start_value == pytest.approx(value, rel=1e-9)


def test_training_on_the_model_plays_the_real_env():
    run, real, steps = torchtd.train("q_learning", Screen, n_envs=2, steps=5000), Screen(), 1
    shown, _, done, *_ = real.step(run.policy(real.reset()[0]))
    while not done and steps < 20:
        (shown, _, done, *_), steps = real.step(run.policy(shown)), steps + 1
    assert steps == 8


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FrozenLake8x8-v1", {}),
        ("CliffWalking-v1", {"is_slippery": True}),
        ("Taxi-v4", {"is_rainy": True}),
        ("Blackjack-v1", {}),
    ],
)
def test_a_wrapped_env_has_the_values_of_its_table(name, options):
    def doubled():
        return wrappers.TransformReward(gymnasium.make(name, **options), lambda reward: 2 * reward)

    mdp, plain = model(doubled), torchtd.solve(name, env_kwargs=options, gamma=0.9)
    assert mdp.time_limit == gymnasium.spec(name).max_episode_steps
    assert torchtd.solve(mdp, gamma=0.9).start_value == pytest.approx(2 * plain.start_value, 1e-9)


class Snake(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 3, (3, 3), np.uint8), spaces.Discrete(4)

    def __init__(self):
        self.reset()

    def free_cell(self):
        while True:
            cell = random.randint(0, 2), random.randint(0, 2)
            if cell not in self.body:
                return cell

    def view(self):
        grid = np.zeros((3, 3), np.uint8)
        grid[tuple(zip(*self.body, strict=True))] = 1
        grid[self.body[0]], grid[self.food] = 2, 3
        return grid

    def reset(self, seed=None, options=None):
        self.body, self.steps = deque([(1, 1)]), 0
        self.food = self.free_cell()
        return self.view(), {}

    def step(self, action):
        head, self.steps = tuple(np.add(self.body[0], MOVES[action]).tolist()), self.steps + 1
        if head in self.body or not 0 <= min(head) <= max(head) < 3:
            return self.view(), -1, True, False, {}
        self.body.appendleft(head)
        if eats := head == self.food:
            self.food = self.free_cell()
        else:
            self.body.pop()
        return self.view(), int(eats), len(self.body) == 4, self.steps > 5, {}


class Deck:
    def __init__(self, generator):
        self.cards = [1, 2, 3, 4, 5]
        generator.shuffle(self.cards)


class HigherOrLower(gymnasium.Env):
    observation_space, action_space = spaces.Discrete(6), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.deck = Deck(self.np_random)
        return self.deck.cards[-1], {}

    def step(self, higher):
        last, cards = self.deck.cards.pop(), self.deck.cards
        return cards[-1], int((cards[-1] > last) == higher), len(cards) == 1, False, {}


class Queues(gymnasium.Env):
    """In the older API, with its state and its records in dicts."""

    observation_space, action_space = spaces.MultiDiscrete([4, 4]), spaces.Discrete(2)

    def __init__(self):
        self.history = {"lengths": [], "served": 0}
        self.seed()

    def seed(self, seed=None):
        self.np_random, seed = seeding.np_random(seed)

    def reset(self):
        self.state = {"waiting": np.zeros(2, int), "time": 0}
        return self.state["waiting"].copy()

    def step(self, served):
        waiting = self.state["waiting"]
        if waiting[served] and self.np_random.random() < 0.7:
            waiting[served] -= 1
            self.history["served"] += 1
        np.minimum(waiting + self.np_random.binomial(1, [0.3, 0.2]), 3, out=waiting)
        self.state["time"] += 1
        self.history["lengths"].append(waiting.sum())
        return waiting.copy(), -float(waiting.sum()), self.state["time"] >= 8, {}


@dataclass
class Robot:
    cell: int = 0
    steps: int = 0
    trail: list = field(default_factory=list)


class Vacuum(gymnasium.Env):
    observation_space, action_space = spaces.MultiDiscrete([5, 3]), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.robot, self.dirt = Robot(), set(random.sample(range(1, 5), 2))
        return (0, 2), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is no action"
        robot, before = self.robot, len(self.dirt)
        action = self.action_space.sample() if random.uniform(0, 1) < 0.2 else action
        robot.cell, robot.steps = (robot.cell + 2 * action - 1) % 5, robot.steps + 1
        robot.trail.append(robot.cell)
        self.dirt.discard(robot.cell)
        late = robot.steps >= 12 and bool(self.dirt)
        return (robot.cell, len(self.dirt)), before - len(self.dirt), not self.dirt, late, {}


class Nim(gymnasium.Env):
    observation_space, action_space = spaces.MultiDiscrete([3, 4, 5]), spaces.Discrete(12)

    def action_masks(self):
        return np.array([self.heaps[move // 4] > move % 4 for move in range(12)])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.heaps = [2, 3, 4]
        return np.array(self.heaps), {}

    def take(self, move):
        assert self.action_masks()[move]
        self.heaps[move // 4] -= move % 4 + 1
        return not any(self.heaps)

    def step(self, move):
        won = self.take(move)
        lost = not won and self.take(self.np_random.choice(np.flatnonzero(self.action_masks())))
        return np.array(self.heaps), won - lost, won or lost, False, {}


class Tiger(gymnasium.Env):
    observation_space = action_space = spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.choice(["left", "right"])
        return 2, {}

    def step(self, action):
        if action == 2:
            return (
                int((self.side == "left") ^ (self.np_random.random() > 0.85)),
                -1,
                False,
                False,
                {},
            )
        return 2, -100 if ["left", "right"][action] == self.side else 10, True, False, {}


def lake():
    return gymnasium.make("FrozenLake-v1", max_episode_steps=12)


@pytest.mark.parametrize(
    "make",
    [
        Snake,
        HigherOrLower,
        Queues,
        Vacuum,
        Nim,
        Tiger,
        KrakenCrossingEnv,
        lambda: wrappers.StickyAction(wrappers.RecordEpisodeStatistics(lake()), 0.3),
        lambda: wrappers.TimeAwareObservation(lake()),
        lambda: wrappers.FrameStackObservation(lake(), 2),
    ],
)
def test_real_episodes_are_distributed_as_the_model_says(make):
    assert_matches_rollouts(make, action_mask=make is Nim)


def test_prices_that_last_only_until_the_time_limit():
    prices = [3, 1, 4, 1, 5]

    def step(self, hold):
        self.t += 1
        return hold, hold * (prices[self.t] - prices[self.t - 1])

    limit = {"max_episode_steps": 4}
    assert torchtd.solve(env(step, actions=2), env_kwargs=limit, gamma=1).start_value == 7


def test_a_continuous_state_is_given_up_at_once():
    def step(self, action):
        self.t = np.sin(self.t + 1 + action)
        return int(self.t > 0), 0

    assert "Env.t is continuous" in reason(env(step, actions=2))


def test_required_goes_on_where_auto_gives_up(monkeypatch):
    monkeypatch.setattr(extraction.effort, "BUDGET", 10_000)
    make = env(lambda self, _: ((self.x + 1) % 3000, 1), states=3000)
    assert "required" in reason(make)
    assert model(make, model="required").legal.all()


@pytest.mark.parametrize("make", [Tiger, Snake])
def test_a_second_call_does_not_walk_again(make, monkeypatch):
    first = model(make)
    monkeypatch.delattr(extraction, "exact_graph")
    assert model(make).probability.tolist() == first.probability.tolist()
