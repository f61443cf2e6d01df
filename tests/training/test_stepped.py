"""Training in envs without a model, and in the user's own loop."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from support import same_bits

import torchtd


def cliff(n_envs, mode, kind="sync", limit=30):
    kwargs = {"autoreset_mode": mode}
    return gymnasium.make_vec("CliffWalking-v1", n_envs, kind, kwargs, max_episode_steps=limit)


@pytest.mark.parametrize("algo", ["double_q", "sarsa_lambda", "n_step_sarsa", "mc"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_no_autoreset_mode_invents_a_transition(algo, mode):
    # The cliff has no randomness of its own, so the fused engine must agree to the bit.
    settings = {"n_envs": 5, "episodes": 12, "snapshots": [0, 5], "device": "cpu"}
    run = torchtd.train(algo, cliff(5, mode), **settings)
    fused = torchtd.train(algo, "CliffWalking-v1", env_kwargs={"max_episode_steps": 30}, **settings)
    assert (run.summary["engine"], fused.summary["engine"]) == ("numba", "numba")
    curves = [name for name in fused.results if name.startswith(("curves/ch", "curves/loss"))]
    assert curves
    for name in ("q", "returns", "lengths", "snapshot5", *curves):
        assert same_bits(run.results[name], fused.results[name]), name


@pytest.mark.parametrize("engine", ["torch", "numba"])
def test_an_async_env_under_a_step_budget(engine):
    settings = {"steps": 500, "snapshots": [200], "device": "cpu"}
    envs = cliff(2, AutoresetMode.NEXT_STEP, "async")
    run = torchtd.train("sarsa", envs, engine=engine, **settings)
    envs.close()
    limit = {"max_episode_steps": 30}
    fused = torchtd.train("sarsa", "CliffWalking-v1", env_kwargs=limit, n_envs=2, **settings)
    assert same_bits(run.q, fused.q) and same_bits(run.snapshots[200], fused.snapshots[200])
    assert same_bits(run.greedy_return, fused.greedy_return)


def test_a_stepped_taxi_says_why_and_does_not_depend_on_its_batch():
    settings = {"env_kwargs": {"fickle_passenger": True}, "steps": 300, "action_mask": True}
    settings["model"] = "never"
    run = torchtd.train("sarsa", "Taxi-v4", n_envs=4, **settings)
    assert "never" in run.summary["path"]
    assert "stepping" in run.summary["path"]
    assert run.q.min() > -2  # an illegal pickup would have cost 10 at once
    alone = torchtd.train("sarsa", "Taxi-v4", n_envs=1, first_learner=2, **settings)
    assert same_bits(alone.q[0], run.q[2]) and same_bits(
        alone.greedy_return, run.greedy_return[2:3]
    )


def test_terminal_states_are_found_by_watching():
    lake = {"env_kwargs": {"is_slippery": False}, "model": "never"}
    run = torchtd.train(
        "q_learning", "FrozenLake-v1", n_envs=2, steps=3000, init=1, alpha=1, **lake
    )
    assert (run.v[0] == 0).nonzero().flatten().tolist() == [5, 7, 11, 12, 15]
    assert run.greedy_return.tolist() == [1, 1]


def test_cartpole_learns_through_bins():
    bins = [[1, -2.4, 2.4], [1, -2, 2], [6, -0.2, 0.2], [6, -1.5, 1.5]]
    settings = {"n_envs": 8, "steps": 20_000, "init": 100, "alpha": "linear:0.3:0.02"}
    run = torchtd.train("expected_sarsa", "CartPole-v1", bins=bins, model="never", **settings)
    assert run.summary["greedy_return"] > 80  # a random policy gets about 22
    assert run.policy(np.array([0, 0, 0.1, 1.0])) == 1


def own_loop(learner, envs, steps):
    observation, info = envs.reset(seed=0)
    for _ in range(steps):
        action = learner.act(observation, info)
        following, reward, terminated, truncated, info = envs.step(action)
        learner.update(observation, action, reward, following, terminated, truncated, info)
        observation = following


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("engine", ["auto", "torch"])
@pytest.mark.parametrize("algo", ["sarsa", "double_q", "q_lambda", "mc_control"])
def test_a_learner_equals_train(algo, engine, device):
    limit = {"env_kwargs": {"max_episode_steps": 80}}
    envs = torchtd.make_vec("CliffWalking-v1", 7, device=device, engine=engine, **limit)
    learner = torchtd.Learner(algo, envs, steps=200, engine=engine)
    own_loop(learner, envs, 200)
    run = torchtd.train(algo, "CliffWalking-v1", n_envs=7, steps=200, **limit)
    assert learner.q.device.type == device
    assert same_bits(learner.q, run.q) and same_bits(learner.v, run.v)


def test_a_learner_skips_the_steps_that_only_reset():
    envs = cliff(4, AutoresetMode.NEXT_STEP)
    learner = torchtd.Learner("q_learning", envs, alpha=1.0, epsilon=0.5)
    own_loop(learner, envs, 8000)
    torch.testing.assert_close(learner.v[:, 36], torch.full((4,), -12.2478977))


@pytest.mark.parametrize("make", [torchtd.make_vec, gymnasium.make_vec])
def test_a_learner_obeys_masks(make):
    envs = make("Taxi-v4", 3)
    learner = torchtd.Learner("sarsa", envs, action_mask=True, epsilon=1.0, alpha=1.0, gamma=0)
    own_loop(learner, envs, 500)
    assert learner.q.min() == -1


def test_a_learner_refuses_what_would_corrupt_its_table():
    learner = torchtd.Learner("sarsa", torchtd.make_vec("Taxi-v4", 2))
    with pytest.raises(ValueError, match="outside the space"):
        learner.act(torch.tensor([0, 500]))
    with pytest.raises(ValueError, match="batch of 2"):
        learner.act(torch.tensor([0]))
    with pytest.raises(ValueError, match="batch of 2"):
        learner.update([0, 0], [0, 0], [-1.0], [1, 1], [False] * 2, [False] * 2, {})


def test_mountain_car_learns_through_bins():
    settings = {"bins": 12, "epsilon": 0, "n_envs": 4, "steps": 60_000, "engine": "numba"}
    run = torchtd.train("sarsa_lambda", "MountainCar-v0", **settings)
    assert run.greedy_return.max() > -180  # it earns -200 until it reaches the flag
    log = torchtd.collect("MountainCar-v0", run, episodes=5)
    assert log.terminated.any()
    with pytest.raises(ValueError, match="learned with bins"):
        torchtd.collect("MountainCar-v0", run, bins=[6, 24])


def test_async_copies_may_have_different_time_limits():
    makers = [lambda n=n: gymnasium.make("CliffWalking-v1", max_episode_steps=n) for n in (5, 50)]
    envs = gymnasium.vector.AsyncVectorEnv(makers)
    run = torchtd.train("q_learning", envs, steps=5000, alpha=0.5, engine="numba")
    envs.close()
    assert run.greedy_return.tolist() == [-5, -13]


def test_the_policy_takes_a_mask_in_either_form_and_checks_it():
    run = torchtd.train("q_learning", "CliffWalking-v1", n_envs=2, steps=5)
    assert run.policy(36, action_mask=[0, 0, 1, 0]) == 2
    assert run.policy(36, action_mask={3}) == 3
    for wrong in ({"action_mask": [1]}, {"action_mask": [0] * 4}, {"learner": 2}):
        with pytest.raises(torchtd.UsageError):
            run.policy(36, **wrong)
