"""A `Learner`'s seed, and writes to its settings and tables, which either work or raise."""

import copy
import io
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers import TransformObservation
from support import same_bits
from test_learner import loop

import torchtd
from torchtd import Learner, UsageError, rules

N = 64
START = torch.zeros(N, dtype=torch.long)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def small_envs(device="cpu"):
    return torchtd.make_vec(torchtd.MDP.random(4, 2), N, device=device)


def first_actions(learner):
    return tuple(learner.act(START, {}).tolist())


def test_learners_on_one_env_draw_their_own_numbers_and_programs_repeat():
    def program():
        envs = small_envs()
        learners = [Learner("q_learning", each) for each in (envs, envs, VectorWrapper(envs))]
        learners.append(Learner("q_learning", envs, seed=1))
        learners.append(Learner("q_learning", copy.deepcopy(envs)))
        return [each.seed for each in learners], list(map(first_actions, learners))

    seeds, actions = program()
    assert seeds[0] == 0 and len(set(actions)) == 5 and program() == (seeds, actions)
    assert first_actions(Learner("q_learning", small_envs(), seed=seeds[1])) == actions[1]


def test_a_default_seed_avoids_one_that_was_given():
    envs = gymnasium.make_vec("CliffWalking-v1", 2, "sync")
    seeds = [Learner("q_learning", envs, **given).seed for given in ({"seed": 0}, {}, {"seed": 0})]
    assert seeds[0] == seeds[2] == 0 != seeds[1]


@pytest.mark.parametrize(
    ("algo", "name", "before", "value"),
    [
        ("q_learning", "epsilon", 1.0, 0.25),
        ("q_learning", "epsilon", "linear:1:0.5", 0.25),
        ("q_learning", "alpha", "exp:0.9:0.1", np.linspace(0, 1, N)),
        ("q_learning", "gamma", 0.9, torch.tensor(0.5)),
        ("n_step_sarsa", "n_step", 2, 5),
    ],
)
def test_a_setting_that_is_written_acts_as_one_that_was_given(algo, name, before, value):
    given, written = (
        Learner(algo, small_envs(), steps=20, **{name: each}) for each in (value, before)
    )
    assert getattr(written, name) == before
    setattr(written, name, value)
    learners = given, written, pickle.loads(pickle.dumps(written))
    for learner in learners:
        loop(learner, small_envs(), 30)
        assert np.array_equal(getattr(learner, name), value) and same_bits(learner.q, given.q)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("algo", ["q_learning", "sarsa"])
def test_epsilon_zero_is_greedy_at_once(algo, device):
    envs = small_envs(device)
    learner = Learner(algo, envs, epsilon=1.0, alpha=0, init=np.tile([0, 1.0], (4, 1)))
    observation, info = loop(learner, envs, 3)
    learner.epsilon = 0
    assert learner.act(observation, info).all()


def test_sarsa_acts_on_the_observation_that_it_is_given():
    envs = small_envs()
    learner = Learner("sarsa", envs, epsilon=0, alpha=0, init=np.eye(2)[[0, 1, 0, 1]])
    observation, _ = loop(learner, envs, 3)
    for shown in observation, 3 - observation, observation:
        assert torch.equal(learner.act(shown), shown % 2)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("epsilom", 0, "Did you mean epsilon"),
        ("epsilon", 2, "from 0 to 1"),
        ("epsilon", None, "from 0 to 1"),
        ("epsilon", "linear:1:0", "made of numbers"),
        ("epsilon", [0, 1], "each of the 64 learners"),
        ("alpha", 0.5, "visit counts"),
        ("lam", 0.5, "cannot be changed"),
        ("seed", 1, "cannot be changed"),
        ("v", 0, "Choose from q"),
        ("q", [1, 2], r"shape \[4, 2\] or \[64, 4, 2\]"),
    ],
)
def test_other_writes_raise(name, value, message):
    learner = Learner("q_learning", small_envs(), alpha="visits:1")
    with pytest.raises(UsageError, match=message):
        setattr(learner, name, value)
    assert learner.epsilon == 0.1 and not learner.q.any()


class Halved(rules.Algorithm):
    def target(self, q, t):
        return t.reward

    def estimate(self, q, state):
        return q[state] / 2


def copied_tables(device):
    """Learners whose `q` is not the table itself."""
    envs = small_envs(device)
    yield Learner("double_q", envs)
    yield Learner("q_learning", VectorWrapper(envs), init=-1)
    yield Learner(Halved(), envs)


WRITES = [
    lambda table: table.__setitem__(..., 1),
    lambda table: table[0].__setitem__(1, 1),
    lambda table: table.copy_(torch.ones_like(table)),
    lambda table: table.__iadd__(1),
    lambda table: table.data.fill_(1),
    lambda table: table.unbind()[0].zero_(),
    lambda table: torch.add(table, 1, out=table),
    torch.nn.init.ones_,
    torch.inference_mode()(lambda table: table[0].fill_(1)),
]


@pytest.mark.parametrize("device", DEVICES)
def test_a_write_to_a_computed_table_raises(device):
    for learner in copied_tables(device):
        before = learner.q.clone()
        for write in WRITES:
            for table in learner.q, learner.v:
                with pytest.raises(UsageError, match=r"learner\.q|init"):
                    write(table)
        assert torch.equal(learner.q, before)


def test_a_computed_table_reads_as_any_tensor():
    learner = Learner("double_q", small_envs(), init=2)
    with torch.inference_mode():
        q = learner.q
    torch.save(q, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    for made in q.clone(), q * 1, copy.deepcopy(q), pickle.loads(pickle.dumps(q)), saved:
        assert type(made) is torch.Tensor and (made.add_(1) == 3).all()
    assert repr(q) == repr(q.clone()) and q.max(2).values.sum() == 2 * 4 * N
    assert f"{q[0, 0, 0]:.1f}" == "2.0" and q.tolist() == q.numpy().tolist()
    for array in q.numpy(), np.asarray(q):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1


@pytest.mark.parametrize("device", DEVICES)
def test_assigning_q_sets_every_table(device):
    *learners, own_estimate = Learner("sarsa", small_envs(device)), *copied_tables(device)
    for learner in learners:
        learner.q, learner.epsilon = [[0, 1]] * 4, 0
        assert all(first_actions(learner)) and (learner.v == 1).all()
    learners[0].q += 1
    learners[0].q[:, 0, 0] = 5
    assert learners[0].q[0, 0].tolist() == [5, 2] and not any(first_actions(learners[0]))
    with pytest.raises(UsageError, match="init"):
        own_estimate.q = 0


def test_a_table_that_has_since_grown_refuses_writes():
    def spread(env):
        return TransformObservation(env, lambda s: s * 10**6, Discrete(10**9))

    envs = gymnasium.make_vec("Taxi-v4", 8, "sync", wrappers=[spread])
    learner = Learner("q_learning", envs)
    kept = learner.q
    kept[:] = 3
    assert (learner.q == 3).all()
    for first in range(0, 1000, 8):
        learner.act(np.arange(first, first + 8))
    with pytest.raises(UsageError, match="has grown"):
        kept[0] = 1
