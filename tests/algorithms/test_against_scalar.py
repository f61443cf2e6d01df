"""Whole runs of `train` against the textbook's pseudo-code, in float64."""

import numpy as np
import pytest
from scalar_learners import CONTROL, EPISODE, PREDICTION, learn
from scalar_world import World, random_model

import torchtd

N_ENVS = 3
WITH_N = ("n_step_td", "n_step_sarsa", "tree_backup")
WITH_TRACE = ("td_lambda", "sarsa_lambda", "q_lambda")
WITH_LAMBDA = (*WITH_TRACE, "lambda_return", "true_online_td_lambda")


def compare(algo, model, *, seed=0, ties=False, **given):
    """A list holds one value for each learner. Settings that `algo` does not use are dropped."""
    settings = {"gamma": 0.9, "lam": 0.8, "n_step": 3, "trace": "replacing"} | given
    budget = {unit: settings.pop(unit) for unit in ("steps", "episodes") if unit in settings}
    users = {"lam": WITH_LAMBDA, "n_step": WITH_N, "trace": WITH_TRACE}
    users |= {"epsilon": CONTROL, "temperature": CONTROL}
    settings = {name: each for name, each in settings.items() if algo in users.get(name, EPISODE)}
    rng = np.random.default_rng(seed)
    legal = np.array([[bool(outcomes) for outcomes in row] for row in model.outcomes])
    fixed = {}
    if algo in PREDICTION:
        weights = legal * rng.uniform(0.2, 1, legal.shape)
        fixed["policy"] = (weights / weights.sum(1, keepdims=True)).tolist()
        init = rng.normal(size=(N_ENVS, len(legal), 1))
    else:  # an illegal action would win any max that let it in
        init = np.where(legal, 0.0 if ties else rng.normal(size=(N_ENVS, *legal.shape)), 50.0)
        init = np.broadcast_to(init, (N_ENVS, *legal.shape))
    run = torchtd.train(
        algo,
        model.mdp(),
        **settings | budget | fixed,
        n_envs=N_ENVS,
        init=init,
        seed=seed,
        dtype="float64",
        device="cpu",
        evaluations=1,
    )
    for learner in range(N_ENVS):
        own = {k: each[learner] if isinstance(each, list) else each for k, each in settings.items()}
        world = World(model, seed, learner, **budget)
        expected = learn(algo, world, init[learner].tolist(), **own, **fixed)
        np.testing.assert_allclose(run.q[learner], expected, rtol=1e-10, atol=1e-10)
        if "episodes" in budget:
            assert run.lengths[learner].tolist() == world.lengths
            np.testing.assert_allclose(run.returns[learner], world.returns, atol=1e-12)
    return run


@pytest.mark.parametrize("algo", EPISODE)
def test_settings_of_each_learners_own(algo):
    for seed in range(3):
        run = compare(
            algo,
            random_model(seed),
            seed=seed,
            episodes=40,
            alpha=[0.05, 0.3, 0.5],
            epsilon=[0.6, 0.1, 0.3],
            gamma=[0.9, 1.0, 0.5],
            lam=[0.8, 0.3, 1.0],
            n_step=[2, 9, 4],
        )
        assert 0.05 < run.summary["truncated_share"] < 0.95


@pytest.mark.parametrize("algo", EPISODE)
@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 200, "alpha": "linear:0.5:0.1:0.7", "epsilon": "exp:0.9:0.1"},
        {"episodes": 30, "alpha": "exp:0.4:0.05:0.5", "epsilon": "linear:1:0"},
        {"steps": 200, "alpha": "visits:0.7", "epsilon": "visits:0.4"},
    ],
    ids=["by_steps", "by_episodes", "by_visits"],
)
def test_schedules(algo, settings):
    compare(algo, random_model(3), seed=3, trace="accumulating", **settings)


@pytest.mark.parametrize("algo", CONTROL)
def test_softmax(algo):
    compare(algo, random_model(4), seed=4, steps=200, alpha=0.3, temperature="linear:2:0.2")


@pytest.mark.parametrize("algo", CONTROL)
def test_tables_that_start_tied(algo):
    model = random_model(5, n_states=12)
    compare(algo, model, seed=5, ties=True, episodes=12, alpha=0.3, epsilon=0.2)


@pytest.mark.parametrize("algo", EPISODE)
def test_episodes_that_outgrow_the_first_buffer(algo):
    slow = algo == "true_online_td_lambda"  # its reference costs the episode's length⁴
    model = random_model(6, n_states=90, time_limit=30 if slow else 150, ending=0)
    settings = {"alpha": 0.05, "epsilon": 0.3, "gamma": 0.99, "lam": 0.98, "n_step": [100, 40, 200]}
    compare(algo, model, seed=6, episodes=2, **settings)
