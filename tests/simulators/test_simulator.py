"""A simulator as a Gymnasium env, and its author's mistakes."""

import copy
import pickle
import random

import gymnasium
import numpy as np
import pytest
import torch
from example_simulators import Inventory, Market
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import torchtd
from torchtd.engines import build_kernel
from torchtd.envs.gym.rollouts import play_tables
from torchtd.envs.policies import Quota
from torchtd.envs.resolve import resolve
from torchtd.envs.simulated.coding import row_of
from torchtd.envs.simulated.rollouts import SimulatedRollouts
from torchtd.envs.simulator import Simulator
from torchtd.envs.spaces import Codec
from torchtd.errors import UsageError
from torchtd.ops import Memory, floor, when
from torchtd.ops.faults import Faults


@pytest.mark.parametrize("kind", [Inventory, Market])
def test_it_is_a_gymnasium_env(kind):
    env = kind()
    check_env(env, skip_render_check=True)
    env.reset(seed=3)
    action = env.action_space.sample()
    twins = [copy.deepcopy(env), pickle.loads(pickle.dumps(env)), env]
    assert len({repr(twin.step(action)) for twin in twins}) == 1
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.fresh().step(action)


def test_its_state_and_parameters_are_attributes():
    env = Inventory(demand=0).with_limit(2)
    assert env.reset()[0].tolist() == [env.stock, env.coming] == [10, 4]
    env.stock = 23
    observation, *rest = env.step(7)
    assert observation.tolist() == [25, 7] and rest == [-23, False, False, {}]
    env.demand = 1e4
    assert env.step(0)[1] < -30_000 and env.stock == 7 and env.step(0)[3]


class Walk(Simulator):
    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)
    state, parameters, time_limit = {"x": int}, {"stride": 1}, 3
    pay = np.arange(24.0).reshape(4, 2, 3)

    def reset(self):
        self.x = 0

    def step(self, action):
        return self.move(action), False

    def move(self, action):
        self.x += self.stride
        return self.pay[self.x, action, -1] + self.pay[:, 1][self.x].sum() + self.pay.max()


def test_arrays_are_read_as_numpy_reads_them():
    env, pay = Walk(), Walk.pay
    env.reset()
    for x, action in enumerate([1, 0, 1], start=1):
        assert env.step(action)[1] == pay[x, action, -1] + pay[x, 1].sum() + 23
    env.x, env.pay = 0, 0 * pay
    assert env.step(0)[1] == 0


def test_a_dict_is_observed_by_its_keys():
    class Keyed(Walk):
        observation_space = spaces.Dict({"x": spaces.Discrete(4), "a": spaces.MultiBinary(2)})
        state = {"x": int, "a": [bool] * 2}

        def reset(self):
            self.x, self.a = 3, (False, True)

    observation = Keyed().reset()[0]
    assert observation["x"] == 3 and observation["a"].tolist() == [0, 1]


def test_a_subclass_can_extend_a_step_and_branch_with_when():
    class Tossing(Walk):
        def step(self, action):
            reward, terminated = super().step(action)
            with when(action == 1):
                self.x = floor(self.random.uniform(0, 0.5))
            return -reward, terminated

    env = Tossing()
    env.reset()
    assert [env.step(action)[:2] for action in (0, 1)] == [(1, -61), (0, -88)]


BRIEFLY = {"n_envs": 1, "steps": 50, "epsilon": 1}
MISTAKES = {
    "use where": lambda self, action: 1 if action else 0,
    "cannot index a list": lambda self, action: [1, 2][action],
    "draw with self.random": lambda self, action: self.np_random.random(),
    "total is not in `state`": lambda self, action: setattr(self, "total", 1),
    "'Mistaken' object has no attribute 'y'": lambda self, action: self.y,
    r"pay has shape \[4, 2, 3\]": lambda self, action: self.pay[action],
    "read-only": lambda self, action: self.pay.fill(0),
    "cannot be changed in place": lambda self, action: action.__setitem__(0, 1),
    "x holds 1 number": lambda self, action: setattr(self, "x", (1, 2)),
    # These show only as it runs.
    "pay's axis 0 is outside 0 to 3": lambda self, action: self.pay[action * 2**30, 0, 0],
    "pay's axis 1 is outside 0 to 1": lambda self, action: self.pay[0, -action, 0],
    "axis 2 is not a 32-bit": lambda self, action: self.pay[0, 0, action / (action - action)],
    "x is not a 64-bit integer": lambda self, action: setattr(self, "x", action / 2) or 0,
    "poisson's mean": lambda self, action: self.random.poisson(-action),
}


@pytest.mark.parametrize("complaint", MISTAKES)
def test_a_mistake_points_at_its_line(complaint):
    move = MISTAKES[complaint]
    line = rf"test_simulator.py, line {move.__code__.co_firstlineno}: "
    with pytest.raises(UsageError, match=rf"(?s){complaint}.*{line}"):
        torchtd.train("q_learning", type("Mistaken", (Walk,), {"move": move}), **BRIEFLY)


@pytest.mark.parametrize(
    ("complaint", "members"),
    [
        ("does not set y", {"state": {"x": int, "y": float}}),
        ("x is read before it is set", {"reset": lambda self: setattr(self, "x", self.x)}),
        ("Use float, int or bool", {"state": {"x": str}}),
        ("reward, terminated", {"step": lambda self, action: (self.x, 0, False, False, {})}),
        ("gives 2 numbers", {"observe": lambda self: (self.x, self.x)}),
        ("only reset and step can draw", {"observe": lambda self: self.random.integer(4)}),
        ("only reset and step can change", {"observe": lambda self: setattr(self, "x", 0)}),
        ("1 conditions for 2 actions", {"legal": lambda self: self.x > 0}),
        ("something else each time", {"move": lambda self, action: random.random()}),
        ("draw only with self.random", {"move": lambda self, action: random.random() < 1e-9}),
        ("draw only with", {"move": lambda self, action: self.action_space.sample() * 0}),
        ("all that changes", {"log": [], "move": lambda self, action: self.log.append(0) or 0}),
        ("true or false, not -1", {"step": lambda self, action: (self.x == 3, -1)}),
        ("true or false, not 2", {"legal": lambda self: [0, 2]}),
        ("must be dicts", {"state": ["x"]}),
        ("stride must be of type int", {"stride": 0.5}),
        ("observation is outside 0 to 3", {"observe": lambda self: self.x + 1}),
        ("reward is not finite", {"move": lambda self, action: 1 / self.x}),
        ("no legal action", {"legal": lambda self: (self.x < 2, False)}),
        ("no legal action", {"legal": lambda self: (self.x > 0, False)}),
        ("cannot be called step", {"state": {"x": int, "step": int}}),
    ],
)
def test_a_broken_contract_is_named(complaint, members):
    with pytest.raises(UsageError, match=complaint):
        torchtd.train("q_learning", type("Mistaken", (Walk,), members), **BRIEFLY)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_bins_are_the_hosts_on_both_sides_of_every_edge(dtype):
    bins = [[6, -3, 3], [12, -0.07, 0.07], [7, 1e3, 1e3 + 0.3]]
    codec = Codec(spaces.Box(-np.inf, np.inf, (3,), dtype), bins)
    edges = np.array([np.resize(np.linspace(low, high, n + 1), 13) for n, low, high in bins], dtype)
    odd = np.tile(np.array([-np.inf, -1e30, -1e-20, 1e-20, 1e30, np.inf], dtype), (3, 1))
    points = np.hstack([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf), odd])
    memory = Memory(points.shape[1], torch.device("cpu"), getattr(torch, dtype))
    given = memory.given(memory.real, **dict(zip("abc", points, strict=True)))
    my, faults = memory.registers(row=torch.int32), Faults("a test", memory)

    def step():
        my.row = row_of(codec, [given.a, given.b, given.c], faults)

    build_kernel(step, memory, "numba")()
    assert my["row"].tolist() == codec.encode(points.T).tolist()


@pytest.mark.parametrize("limit", [None, 4])
def test_rollouts_in_the_kernel_play_as_those_on_the_host(limit):
    class Ring(Walk):
        action_space, time_limit = spaces.Discrete(3), limit

        def step(self, action):
            self.x = (self.x + action) % 4
            return self.x - action / 2, self.x == 3

        def legal(self):
            return self.x != 1, True, self.x != 0

    values = np.random.default_rng(0).choice([np.nan, -np.inf, 0, 1], (8, 4, 3))
    env, tables, keys = resolve(Ring), torch.tensor(values), np.arange(8, dtype=np.uint64)
    rollouts = SimulatedRollouts(env, tables, np.arange(8), drawn=False)
    for quota in Quota(np.arange(8) % 4, 0, np.full(8, 5)), Quota(np.ones(8), 9, np.arange(2, 10)):
        played = rollouts(tables, keys, quota)
        np.testing.assert_array_equal(played, play_tables(env, tables, keys, quota))
    assert 0 < (played.terminated > 0).sum() < 8


def test_a_fault_of_the_default_observation_names_no_line_of_torchtd():
    members = {"observe": torchtd.Simulator.observe, "reset": lambda self: setattr(self, "x", 9)}
    with pytest.raises(UsageError, match="outside 0 to 3") as refusal:
        torchtd.train("q_learning", type("Mistaken", (Walk,), members), **BRIEFLY)
    assert "envs/simulator.py" not in str(refusal.value)


def test_a_refusal_that_numpy_swallows_is_still_raised():
    def move(self, action):
        return np.array_equal([self.x, action], [0, 1])  # False, where a conversion fails

    with pytest.raises(UsageError, match="NumPy and torch cannot take"):
        torchtd.train("q_learning", type("Mistaken", (Walk,), {"move": move}), **BRIEFLY)
