import numpy as np
import pytest
import torch

from torchtd.envs.policies import greedy
from torchtd.envs.resolve import resolve
from torchtd.exact import Truth, score_tables, scores, solve


@pytest.fixture(params=["host", "tensor operations", pytest.param("cuda", marks=pytest.mark.cuda)])
def score(request, monkeypatch):
    if request.param == "tensor operations":
        monkeypatch.setattr(scores, "_reduce_on_host", scores._reduce_on_device)
    monkeypatch.setattr(scores, "DEVICE_CHUNK", 10_000)
    device = "cuda" if request.param == "cuda" else "cpu"
    return lambda q, legal, truth: score_tables(q.to(device), legal, truth)


@pytest.fixture(scope="module")
def taxi():
    return resolve("Taxi-v4", None, action_mask=True).mdp


@pytest.fixture(scope="module")
def truth(taxi):
    return Truth(taxi, 0.99)


def tables(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).to(dtype) / 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("per_learner", [False, True])
def test_action_values(score, taxi, dtype, per_learner):
    q, gammas = tables(8, 500, 6, dtype=dtype), [0.9, 0.99, 0.5, 0.9] * 2
    legal = torch.tensor(taxi.legal) & (tables(8, 500, 6).flip(0) > (-0.5 if per_learner else -1))
    result = score(q, legal if per_learner else legal[0], Truth(taxi, gammas))
    masked = np.where(legal, q.double(), -np.inf)
    np.testing.assert_array_equal(result.actions, masked.argmax(2))
    assert result.actions.dtype == np.int8
    for i, gamma in enumerate(gammas):
        best = solve(taxi, gamma)
        errors = (q[i] - best.q)[best.scored[:, None] & best.legal]
        own = np.where(legal[i].any(-1), masked[i].max(1), 0) @ best.start.numpy()
        assert result.rms_error[i] == pytest.approx(errors.square().mean().item() ** 0.5, rel=1e-12)
        assert result.start_value_bias[i] == pytest.approx(own - best.start_value, abs=1e-12)


def test_state_values(score, taxi, truth):
    best = solve(taxi)
    result = score(torch.where(best.scored, best.v + 2, 1000)[None, :, None], best.legal, truth)
    assert np.concatenate(result[1:]) == pytest.approx([2, 2, 2])


def test_the_value_error_ignores_what_optimal_play_never_meets(score):
    cliff = resolve("CliffWalking-v1", None).mdp
    best = solve(cliff)
    q = torch.where(best.q == best.v[:, None], best.q + 0.5, -200)
    q[:24] = 7  # the two rows of cells that are furthest from the edge
    result = score(q[None], None, Truth(cliff, 0.99))
    assert result.value_error == pytest.approx([0.5]) and result.rms_error > 50


def test_a_policys_action_values_are_weighted_by_it(score):
    lake, chances = resolve("FrozenLake-v1", None).mdp, np.tile([0.5, 0.25, 0.25, 0], (16, 1))
    q = solve(lake, 0.9, policy=chances).q + torch.tensor([4, 0, 0, 8])
    result = score(q[None], None, Truth(lake, 0.9, chances))
    assert np.concatenate(result[1:]) == pytest.approx([20**0.5, 2, 2])


def test_the_greedy_rule_is_the_hosts(score):
    rng = np.random.default_rng(0)
    q = rng.choice([np.nan, -np.inf, np.inf, -1, 0, 1], (4, 500, 3)).astype(np.float32)
    legal = rng.random(q.shape) < 0.7
    np.testing.assert_array_equal(score(torch.tensor(q), legal, None).actions, greedy(q, legal))


def test_diverged_tables_still_act_legally(score):
    q = torch.tensor(
        [[[9, 1, 2]], [[9, -np.inf, -np.inf]], [[9, np.nan, np.nan]], [[np.inf, 1, 1]]]
    )
    result = score(q, np.array([[False, True, True]]), None)
    assert result.actions.tolist() == [[2], [1], [1], [1]]
    assert np.isnan(result.rms_error).all() and np.isnan(result.start_value_bias).all()


def test_many_actions(score):
    assert score(torch.arange(300.0).reshape(1, 1, 300), None, None).actions.tolist() == [[299]]


def test_results_do_not_depend_on_the_batch(score, truth):
    q = tables(400, 500, 6)
    for together, apart in zip(score(q, None, truth), score(q[5::99], None, truth), strict=True):
        np.testing.assert_array_equal(together[5::99], apart)
