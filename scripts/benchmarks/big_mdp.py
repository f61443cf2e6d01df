"""A random MDP too large for any cache, as torchtd takes it and as a `P` for the JAX rival."""

import gymnasium
import numpy as np

ID = f"{__name__}:BigMDP-v0"
STATES, ACTIONS, TIME_LIMIT = 100_000, 32, 200


def outcomes(n_states: int = STATES) -> tuple[np.ndarray, ...]:
    """(probability, next state, reward, terminated), each [S, A, 2]."""
    rng, shape = np.random.default_rng(0), (n_states, ACTIONS, 2)
    chance = np.broadcast_to([0.75, 0.25], shape)
    return (
        chance,
        rng.integers(n_states, size=shape),
        rng.normal(size=shape),
        rng.random(shape) < 0.01,
    )


def model(n_states: int = STATES) -> gymnasium.Env:
    import torchtd

    state, action, _ = np.indices((n_states, ACTIONS, 2))
    return torchtd.MDP.from_outcomes(state, action, *outcomes(n_states), time_limit=TIME_LIMIT)


class Table(gymnasium.Env):
    """Only what the rival reads; it is never stepped."""

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Discrete(STATES)
        self.action_space = gymnasium.spaces.Discrete(ACTIONS)
        self.P = {s: dict(enumerate(rows)) for s, rows in enumerate(np.stack(outcomes(), -1))}
        self.initial_state_distrib = np.full(STATES, 1 / STATES)


gymnasium.register("BigMDP-v0", Table, max_episode_steps=TIME_LIMIT)
