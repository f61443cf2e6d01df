"""The built-in simulators against Gymnasium's own envs."""

import gymnasium
import numpy as np
import pytest
import torch

from torchtd.engines import build_kernel
from torchtd.envs.classic import built_in
from torchtd.envs.simulated.dynamics import SimulatedDynamics
from torchtd.ops import Memory
from torchtd.ops.rng import Streams

RANGES = {
    "CartPole-v1": ([-2.5, -3, -0.25, -3], [2.5, 3, 0.25, 3]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "Acrobot-v1": ([-np.pi, -np.pi, -6, -12], [np.pi, np.pi, 6, 12]),
}
CHANGES = {
    "CartPole-v1": {"gravity": 3.0, "_sutton_barto_reward": True},
    "MountainCar-v0": {"goal_velocity": 0.02, "force": 0.002},
    "Acrobot-v1": {"LINK_MASS_2": 1.5, "LINK_COM_POS_1": 0.4, "LINK_LENGTH_1": 1.2},
}


def step_together(simulator, states, actions, real):
    memory = Memory(len(states), torch.device("cpu"), real)
    dynamics, streams = SimulatedDynamics(simulator, memory), Streams(memory, np.zeros(1, "u8"))
    my = memory.registers(step=torch.int64, action=torch.int32, reward=real, ended=torch.bool)
    seen = memory.table("seen", 1, simulator.observation_space.shape[0], torch.float64)
    tensors = [variable.cells[0]["value"] for variable in dynamics.state.values()]
    for tensor, column in zip((*tensors, my["action"]), (*states.T, actions), strict=True):
        tensor.copy_(torch.tensor(column))

    def step():
        my.reward, my.ended = dynamics.step(my.action, streams.at(my.step))
        seen[0] = dynamics.observe()

    build_kernel(step, memory, "torch")()
    return torch.stack(tensors, 1), seen.tensor[:, 0], my["reward"], my["ended"]


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("real", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", RANGES)
def test_a_step_agrees_with_gymnasium(name, real, changed):
    env, generator = gymnasium.make(name).unwrapped, np.random.default_rng(0)
    vars(env).update(CHANGES[name] if changed else {})
    low, high = RANGES[name]
    states = generator.uniform(low, high, (400, len(low))).astype(np.float32).astype(float)
    actions, truths = generator.integers(env.action_space.n, size=400), []
    for state, action in zip(states, actions, strict=True):
        env.reset()
        env.state = state.copy()
        observation, reward, terminated, *_ = env.step(action)
        truths.append((env.state, observation, reward, terminated))
    state, seen, reward, ended = (np.array(each) for each in zip(*truths, strict=True))
    found = step_together(built_in(env)[0], states, actions, real)
    rounding = 16 * torch.finfo(real).eps * np.abs(high).max()
    np.testing.assert_allclose(found[0], state, rtol=0, atol=rounding)
    np.testing.assert_allclose(found[1], seen, rtol=2e-7, atol=rounding)
    assert (found[2].numpy() == reward).all() and (found[3].numpy() == ended).all()
    assert 0 < ended.mean() < 1


@pytest.mark.parametrize(
    ("name", "attribute", "value"),
    [
        ("CartPole-v1", "kinematics_integrator", "semi-implicit"),
        ("CartPole-v1", "length", 1.0),  # Gymnasium then keeps the old polemass_length
        ("Acrobot-v1", "torque_noise_max", 0.1),
        ("Acrobot-v1", "_terminal", lambda: False),
    ],
)
def test_an_env_that_strays_has_no_simulator(name, attribute, value):
    env = gymnasium.make(name).unwrapped
    setattr(env, attribute, value)
    simulator, reason = built_in(env)
    assert simulator is None and attribute in reason
