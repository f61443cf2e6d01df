"""A mask is read the same way wherever it is given, and is refused if it has two readings."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from test_as_they_come import picker

import torchtd
from torchtd import UsageError
from torchtd.envs.gym.masks import read_mask, read_masks
from torchtd.envs.spaces import Codec

SQUARE = MultiDiscrete([2, 2])
SETTINGS = {"action_mask": True, "epsilon": 1}


def tried(q):
    return q[0].sum(0).nonzero().flatten().tolist()


def by_train(space, mask, model="never"):
    env = picker(space, "info", "action_mask", mask)
    return tried(torchtd.train("q_learning", env, n_envs=1, steps=99, model=model, **SETTINGS).q)


def by_extraction(space, mask):
    return by_train(space, mask, "auto")


def by_vector_env(space, mask):
    envs = VectorWrapper(SyncVectorEnv([picker(space, "info", "action_mask", mask)] * 2))
    return tried(torchtd.train("q_learning", envs, steps=199, **SETTINGS).q)


def by_learner(space, mask, convert=list, observation=(0,) * 99):
    envs = SyncVectorEnv([picker(space, "info", "action_mask", mask)] * 99)
    learner = torchtd.Learner("q_learning", envs, **SETTINGS)
    actions = learner.act(observation, {"action_mask": convert([mask] * 99)})
    return np.unique(Codec(space).encode(actions)).tolist()


def by_learner_in_tensors(space, mask):
    def convert(masks):
        return masks if isinstance(mask, tuple | set) else torch.tensor(np.array(masks))

    return by_learner(space, mask, convert, torch.zeros(99, dtype=torch.long))


def by_policy(space, mask):
    codec = Codec(space)
    settings = {"n_envs": codec.size, "steps": 1, "alpha": 0, "model": "never"}
    env, likes_one = picker(space, "info", "unused", None), np.eye(codec.size)[:, None]
    run = torchtd.train("q_learning", env, init=likes_one, **settings)
    return sorted({codec.encode_one(run.policy(0, i, mask)) for i in range(codec.size)})


everywhere = pytest.mark.parametrize(
    "legal_actions",
    [by_train, by_extraction, by_vector_env, by_learner, by_learner_in_tensors, by_policy],
)


@everywhere
def test_one_reading_is_obeyed(legal_actions):
    assert legal_actions(SQUARE, ([1, 0], [0, 1])) == [1]
    assert legal_actions(SQUARE, np.array([[1], [0], [0], [1]])) == [0, 3]
    assert legal_actions(SQUARE, {(0, 0), (1, 0)}) == [0, 2]


@everywhere
def test_two_readings_are_refused(legal_actions):
    for mask in np.array([1, 0, 0, 1]), np.eye(2), [[1, 0], [0, 1]]:
        with pytest.raises(UsageError, match=r"two ways.* column of shape \[4, 1\]"):
            legal_actions(SQUARE, mask)
    with pytest.raises(UsageError, match="1 where it is legal"):
        legal_actions(Discrete(4), np.array([0, 1, 2, 3]))


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_update_checks_the_next_mask(convert):
    envs = SyncVectorEnv([picker(Discrete(3), "info", "action_mask", [1, 1, 1])])
    learner = torchtd.Learner("q_learning", envs, action_mask=True)
    step = map(convert, ([0], [0], [1.0], [0], [False], [False]))
    with pytest.raises(UsageError, match="1 where it is legal"):
        learner.update(*step, {"action_mask": convert([[0, -np.inf, 0]])})
    assert not learner.q.any()


@pytest.mark.parametrize(
    ("space", "name", "given", "expected"),
    [
        (MultiBinary(2), "action_mask", [1, 0, 0, 1], "two ways"),
        (MultiDiscrete([1, 2, 3]), "action_mask", [1] * 6, "two ways"),
        (Discrete(2), "valid_actions", np.array([1, 0]), "two ways"),
        (Discrete(3), "legal_moves", {0: True, 1: False}, "two ways"),
        (SQUARE, "legal_actions", [1, 0, 0, 1], "two ways"),
        (Discrete(3), "legal_actions", [True, False], "each of the 3"),
        (MultiDiscrete([2, 3]), "action_mask", np.ones((3, 2)), "each of the 6"),
        (MultiDiscrete([2, 3]), "action_mask", ([1, 1, 0], [0, 1]), "each of the 6"),
        (Discrete(4), "action_mask", ([0, 1], [1, 0]), "each of the 4"),
        (Discrete(4), "action_mask", [[0, 1], [1, 0]], [1, 2]),
        (MultiDiscrete([2, 3]), "action_mask", np.eye(2, 3), [0, 4]),
        (Discrete(2), "legal_actions", {0, 1}, [0, 1]),
        (Discrete(2), "legal_actions", torch.tensor([False, True]), [1]),
        (Discrete(2), "legal_actions", [], []),
        (Tuple([Discrete(2)] * 2), "legal_actions", [(0, 0), (1, 1)], [0, 3]),
    ],
)
def test_further_forms(space, name, given, expected):
    if isinstance(expected, str):
        with pytest.raises(UsageError, match=expected):
            read_mask(given, Codec(space), name)
    else:
        assert np.flatnonzero(read_mask(given, Codec(space), name)).tolist() == expected


def test_masks_for_each_dimension_allow_their_product():
    rng = np.random.default_rng(0)
    for _ in range(100):
        sizes = rng.integers(1, 4, rng.integers(2, 4))
        parts, codec = (
            tuple(rng.integers(2, size=size) for size in sizes),
            Codec(MultiDiscrete(sizes)),
        )
        expected = [all(entries) for entries in itertools.product(*parts)]
        assert read_masks([parts], codec).tolist() == [expected]
        assert read_masks(np.reshape(expected, (1, -1, 1)), codec).tolist() == [expected]
    with pytest.raises(UsageError, match="two ways"):
        read_masks((np.ones((2, 3)), np.ones((2, 3))), Codec(MultiDiscrete([3, 3])))


class Diagonal(torchtd.Simulator):
    observation_space, action_space, state = Discrete(1), SQUARE, {"x": int}

    def reset(self):
        self.x = 0

    def step(self, action):
        return 1.0, True

    def observe(self):
        return 0

    def legal(self):
        return [True, False, False, True]


@pytest.mark.parametrize("kind", ["mdp", "simulator"])
def test_torchtds_own_masks_have_one_reading(kind):
    source = picker(SQUARE, "info", "legal_actions", [(0, 0), (1, 1)])
    env = torchtd.MDP.from_env(source, action_mask=True) if kind == "mdp" else Diagonal()
    run = torchtd.train("q_learning", env, n_envs=1, steps=99, epsilon=1, model="never")
    assert tried(run.q) == [0, 3]
    assert len(set(run.policy(0, action_mask=env.reset()[1]["action_mask"]))) == 1
    envs = VectorWrapper(torchtd.make_vec(env, 50))
    actions = torchtd.Learner("q_learning", envs).act(*envs.reset(seed=0))
    assert {*map(tuple, actions.tolist())} == {(0, 0), (1, 1)}


class Strict(gymnasium.Env):
    """Staying where it is is illegal, and is noted in `faults`."""

    observation_space, action_space, faults = MultiDiscrete([3]), Discrete(3), []

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.step(None)[::4]

    def step(self, action):
        if action == self.place:
            self.faults.append(action)
        self.place = self.place if action is None else int(action)
        mask = np.arange(3) != self.place
        return np.array([self.place]), 1.0, False, False, {"action_mask": mask}


class Listed(Strict):
    observation_space = Discrete(3)
    P = {s: {a: [(1.0, a, 1.0, False)] for a in range(3)} for s in range(3)}

    def step(self, action):
        observation, *rest = super().step(action)
        return int(observation[0]), *rest


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda: Strict, {"model": "never"}),
        (lambda: Listed, {"trust_model": True}),
        (Listed, {"trust_model": True, "model": "never"}),
        (lambda: VectorWrapper(SyncVectorEnv([Strict], autoreset_mode="SameStep")), {}),
        (lambda: AsyncVectorEnv([Strict], autoreset_mode="SameStep"), {}),
    ],
)
def test_probes_take_only_legal_actions(make, settings, monkeypatch):
    monkeypatch.setattr(Strict, "faults", [])
    env = make()
    torchtd.train("q_learning", env, n_envs=1, steps=5, **SETTINGS, **settings)
    assert Strict.faults == []
    if isinstance(env, AsyncVectorEnv):
        env.close()
