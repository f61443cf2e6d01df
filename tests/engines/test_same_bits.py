"""Every engine gives the same bits, and a learner depends on nothing around it."""

import pytest
import torch
from support import CASES, assert_same_learning, random_mdp, same_bits, train_case

import torchtd


@pytest.mark.parametrize("case", CASES)
def test_numba_matches_torch(case):
    # 37 learners leave a vector partly empty, and an episode budget makes lanes finish apart.
    settings = {"n_envs": 37, "episodes": 12, "device": "cpu"}
    reference = train_case(case, engine="torch", **settings)
    assert_same_learning(train_case(case, engine="numba", **settings), reference)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real kernel is tested instead")
@pytest.mark.parametrize("case", CASES)
def test_triton_matches_torch_in_the_interpreter(case):
    pytest.importorskip("triton")
    settings = {"n_envs": 2, "steps": 13, "device": "cpu"}
    reference = train_case(case, engine="torch", **settings)
    assert_same_learning(train_case(case, engine="triton", **settings), reference)


@pytest.mark.cuda
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("engine", "episodes"), [("triton", 300), ("torch", 3)])
def test_cuda_matches_the_cpu(case, engine, episodes):
    settings = {"n_envs": 301, "episodes": episodes}
    run = train_case(case, device="cuda", engine=engine, **settings)
    assert run.q.is_cuda and run.summary["engine"] == engine
    assert_same_learning(run, train_case(case, device="cpu", **settings))


@pytest.mark.cuda
@pytest.mark.parametrize("algo", ["double_q", "sarsa_lambda", "mc", "n_step_sarsa"])
def test_cuda_matches_the_cpu_in_long_episodes(algo):
    settings = {"n_envs": 200, "steps": 30_000}
    run = torchtd.train(algo, "Taxi-v4", device="cuda", **settings)
    assert_same_learning(run, torchtd.train(algo, "Taxi-v4", device="cpu", **settings))


@pytest.mark.cuda
def test_cuda_indexes_tables_beyond_2_to_the_31_entries():
    n_envs, settings = 2**31 // 3000 + 5000, {"steps": 150, "keep": ["tables"], "evaluations": 1}
    if torch.cuda.mem_get_info()[0] < 16e9:
        pytest.skip("needs 16 GB on the card")
    run = torchtd.train("q_learning", "Taxi-v4", n_envs=n_envs, device="cuda", **settings)
    last = torchtd.train(n_envs=64, first_learner=n_envs - 64, device="cpu", **settings)
    assert run.q.numel() > 2**31 and same_bits(run.q[-64:], last.q)


@pytest.mark.parametrize("algo", ["double_q", "sarsa_lambda", "mc_control"])
@pytest.mark.parametrize(("first", "n_envs"), [(0, 1), (77, 1), (30, 19), (5, 130)])
def test_a_learner_does_not_depend_on_its_batch(algo, first, n_envs):
    whole = torchtd.train(algo, "FrozenLake-v1", n_envs=200, episodes=300, init=0.1)
    part = torchtd.train(
        algo, "FrozenLake-v1", n_envs=n_envs, first_learner=first, episodes=300, init=0.1
    )
    assert_same_learning(part, whole, slice(first, first + n_envs))


def test_threads_logging_and_pauses_change_nothing(tmp_path):
    settings = {"n_envs": 150, "episodes": 400, "device": "cpu"}
    plain = torchtd.train("sarsa", "Taxi-v4", **settings)
    threads = torch.get_num_threads()
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            out = tmp_path / str(count)
            busy = torchtd.train("sarsa", out=out, evaluations=57, snapshots=[3, 90], **settings)
            assert_same_learning(busy, plain, but=["snapshot"])
    finally:
        torch.set_num_threads(threads)


def test_seeds_and_learners_share_no_stream():
    tables = [torchtd.train(n_envs=50, steps=500, seed=seed).q.flatten(1) for seed in (0, 1)]
    assert len(torch.cat(tables).unique(dim=0)) == 100


@pytest.mark.parametrize("algo", ["mc", "n_step_sarsa", "sarsa_lambda"])
def test_growing_a_buffer_changes_nothing(algo):
    own = {"n_step_sarsa": {"n_step": 70}, "sarsa_lambda": {"lam": 1.0}}.get(algo, {})
    states = torch.arange(300)
    ring = torchtd.MDP.from_outcomes(states, 0, 1.0, (states + 1) % 300, states % 7, time_limit=150)
    settings = {"n_envs": 6, "steps": 320, "device": "cpu", **own}
    grown = torchtd.train(algo, ring, engine="numba", **settings)
    assert_same_learning(grown, torchtd.train(algo, ring, engine="torch", **settings))
    assert (grown.q != 0).sum((1, 2)).min() >= 140


@pytest.mark.parametrize(
    ("algo", "own", "actions"),
    [("q_learning", {}, 600), ("q_lambda", {}, 51), ("expected_sarsa", {"temperature": 1}, 77)],
)
def test_very_many_actions_compile_to_the_same_bits(algo, own, actions):
    mdp, settings = random_mdp(states=3, actions=actions), {"n_envs": 2, "steps": 60, **own}
    run = torchtd.train(algo, mdp, **settings)
    assert run.summary["engine"] != "torch"
    assert_same_learning(run, torchtd.train(algo, mdp, engine="torch", **settings))
