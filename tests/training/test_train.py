"""`train` as a user calls it."""

import gymnasium
import numpy as np
import pytest
import torch
from support import random_mdp, same_bits

import torchtd

FOUR = ["sarsa", "q_learning", "expected_sarsa", "double_q"]


@pytest.mark.parametrize("algo", FOUR)
def test_the_defaults_solve_taxi(algo):
    summary = torchtd.train(algo, n_envs=256).summary
    assert 7.9 <= summary["greedy_return"] <= 7.93 + 1e-9
    assert summary["optimal_return"] == pytest.approx(7.93)
    assert summary["total_steps"] == 256 * 500_000


def test_curves_are_the_means_of_the_episodes():
    run = torchtd.train("sarsa", "CliffWalking-v1", n_envs=9, episodes=600, epsilon="linear:0.3:0")
    curves = run.curves
    assert run.curve_points["charts/episodic_return"].tolist() == list(range(3, 601, 3))
    for tag, episodes in (("return", run.returns), ("length", run.lengths)):
        means = episodes.float().view(9, 200, 3).mean(2)
        torch.testing.assert_close(curves[f"charts/episodic_{tag}"], means)
    assert same_bits(curves["progress/steps"], run.lengths.cumsum(1)[:, 2::3].float())
    last_episodes = torch.arange(2, 600, 3)
    torch.testing.assert_close(curves["charts/epsilon"][0].cpu(), 0.3 * (1 - last_episodes / 600))
    assert run.summary["total_steps"] == run.lengths.sum()
    assert run.summary["online_return"] == pytest.approx(float(run.returns.double().mean()))


def test_evaluations_score_the_tables_as_they_were():
    walk = {"env": "torchtd/RandomWalk-v0", "n_envs": 20, "gamma": 1, "init": 0.5}
    run = torchtd.train("td0", episodes=30, evaluations=30, snapshots=[0, 10], **walk)
    truth = torch.arange(1, 6) / 6
    assert (run.snapshots[0] == 0.5).all()
    assert same_bits(run.snapshots[10], torchtd.train("td0", episodes=10, **walk).v)
    for episode, v in ((10, run.snapshots[10].cpu()), (30, run.v.cpu())):
        scores = {tag: curve[:, episode - 1].float() for tag, curve in run.curves.items()}
        torch.testing.assert_close(scores["eval/rms_error"], (v - truth).square().mean(1).sqrt())
        torch.testing.assert_close(scores["eval/start_value_bias"], v[:, 2] - 0.5)


def test_greedy_return_is_what_gymnasium_pays_the_policy():
    run = torchtd.train("q_learning", "Taxi-v4", n_envs=3, steps=60_000)
    env, total = gymnasium.make("Taxi-v4"), 0
    for start in np.flatnonzero(env.unwrapped.initial_state_distrib):
        env.reset(seed=0)
        env.unwrapped.s, state, done = start, start, False
        while not done:
            state, reward, *ends, _ = env.step(run.policy(state, learner=1))
            total, done = total + reward, any(ends)
    assert run.greedy_return[1] == pytest.approx(total / 300)
    assert run.greedy_return[1] < 7  # so that some starts run into the time limit


def test_a_policy_that_never_finishes_gets_no_number():
    run = torchtd.train("q_learning", "CliffWalking-v1", n_envs=50, steps=5)
    assert run.greedy_return.isnan().all()
    assert run.summary["never_finishes"] == 1 and run.summary["greedy_return"] is None


def test_learners_that_saw_no_reward_are_named(caplog):
    run = torchtd.train("sarsa", "FrozenLake8x8-v1", n_envs=10, steps=10)
    assert "10 of 10 learners never saw a reward" in caplog.text
    assert run.summary["unrewarded_learners"] == 10


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_without_cuda_says_so(caplog):
    assert torchtd.train(n_envs=2, steps=5, device="cuda").summary["device"] == "cpu"
    assert "CUDA is not available" in caplog.text


def test_a_run_predicts_for_an_earlier_runs_policy():
    control = torchtd.train("q_learning", "CliffWalking-v1", n_envs=8, episodes=500, alpha=0.5)
    run = torchtd.train("mc", "CliffWalking-v1", policy=control, n_envs=2, episodes=3, gamma=1)
    assert run.v[:, 36].tolist() == [-13, -13]
    assert run.summary["rms_error"] == 0 and run.summary["policy_return"] == -13


def test_states_entered_only_by_termination_read_zero():
    run = torchtd.train("sarsa", "FrozenLake-v1", n_envs=2, steps=1, init=3.0)
    assert (run.v[0] == 0).nonzero().flatten().tolist() == [5, 7, 11, 12, 15]


def test_v_and_the_policy_ignore_illegal_actions():
    mdp = torchtd.MDP.from_outcomes([0, 1, 1], [1, 0, 1], 1.0, [1, 0, 0], -1.0, time_limit=5)
    run = torchtd.train("q_learning", mdp, n_envs=2, steps=50)
    assert (run.q[:, 0, 0] == 0).all() and (run.v[:, 0] < 0).all()
    assert run.policy(0) == 1


def test_each_learners_gamma_has_its_own_truth():
    gammas = [0.5, 0.9, 0.5]
    run = torchtd.train("td0", random_mdp(), n_envs=3, steps=100, gamma=gammas)
    for learner, gamma in enumerate(gammas):
        error = run.v[learner].cpu() - torchtd.solve(random_mdp(), gamma, policy="uniform").v
        assert run.scores["rms_error"][learner] == pytest.approx(
            float(error.square().mean()) ** 0.5
        )


def test_training_goes_on_where_the_optimum_is_unbounded():
    endless = torchtd.MDP([[[1.0]]], [[1.0]], time_limit=7)
    summary = torchtd.train("q_learning", endless, n_envs=2, steps=20, gamma=1).summary
    assert summary["greedy_return"] == 7 and summary["optimal_return"] == 7
    assert summary["value_error"] is None and summary["at_optimum"] == 1


def test_only_what_is_asked_for_is_kept():
    run = torchtd.train(n_envs=5, episodes=300, keep=["tables"])
    assert run.q.shape == (5, 500, 6) and run.settings.curve_points == 1
    assert sum(each.nbytes for each in run.results.values()) < run.q.nbytes + 5 * 200
    with pytest.raises(ValueError, match="Add 'returns' to keep"):
        run.returns  # noqa: B018


REFUSED = [
    ({"algo": "qlearning"}, "Did you mean q_learning"),
    ({"algo": 3}, "algo must be"),
    ({"env": "Taxy-v4"}, "Taxi-v4"),
    ({"env": "Pendulum-v1"}, "not supported"),
    ({"env": "FrozenLake-v1", "env_kwargs": {"success_rate": 1.5}}, "probabilit"),
    ({"alpah": 0.1}, "Did you mean alpha"),
    ({"alpha": -0.1}, "alpha must be from 0 to 1"),
    ({"alpha": float("nan")}, "alpha must be from 0 to 1, not nan"),
    ({"alpha": "nan"}, "alpha must be"),
    ({"alpha": [0.1, 0.2], "n_envs": 3}, "one for each of the 3"),
    ({"alpha": "linear:0.5"}, "linear:START:END"),
    ({"alpha": "linear:0.5:2"}, "not 2"),
    ({"alpha": "linear:0.5:0:0"}, "fraction"),
    ({"alpha": "exp:0.5:0"}, "cannot reach 0"),
    ({"alpha": "visits:x"}, "numbers"),
    ({"epsilon": 1.5}, "epsilon must be from 0 to 1"),
    ({"gamma": 1.01}, "gamma must be from 0 to 1"),
    ({"gamma": None}, "gamma must be"),
    ({"temperature": 0}, "temperature must be above 0"),
    ({"temperature": 1, "epsilon": 0.1}, "not both"),
    ({"n_envs": 0}, "n_envs must be"),
    ({"n_envs": 2.5}, "n_envs must be"),
    ({"n_envs": 10**9}, "GB of memory"),
    ({"episodes": 2**31 - 1, "n_envs": 10**4}, "GB of memory"),
    ({"steps": 10, "episodes": 10}, "one budget"),
    ({"steps": 0}, "steps must be"),
    ({"steps": 2**31}, "steps must be"),
    ({"lam": 0.5}, "q_learning does not use lam"),
    ({"policy": "uniform"}, "does not use policy"),
    ({"algo": "td0", "epsilon": 0.1}, "td0 does not use epsilon"),
    ({"algo": "td0", "policy": np.ones((500, 5))}, "shape"),
    ({"algo": "td0", "policy": np.ones((500, 6))}, "sum to 6"),
    ({"algo": "sarsa_lambda", "lam": 1.1}, "lam must be from 0 to 1"),
    ({"algo": "sarsa_lambda", "trace": "dutch"}, "Unknown trace"),
    ({"algo": "n_step_sarsa", "n_step": 0}, "n_step must be"),
    ({"algo": "n_step_sarsa", "n_step": 1.5}, "n_step must be"),
    ({"init": float("inf")}, "init must be finite"),
    ({"init": np.zeros((3, 3))}, "init has shape"),
    ({"dtype": "float16"}, "Unknown dtype"),
    ({"seed": -1}, "seed must be"),
    ({"device": "gpu"}, "Unknown device"),
    ({"engine": "jax"}, "Unknown engine"),
    ({"keep": ["table"]}, "Did you mean tables"),
    ({"steps": 10, "snapshots": [11]}, "snapshots must be"),
]


@pytest.mark.parametrize(("settings", "message"), REFUSED, ids=lambda case: str(case)[:40])
def test_bad_settings_are_refused_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(torchtd.UsageError, match=message):
        torchtd.train(**settings, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())
