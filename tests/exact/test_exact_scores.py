import numpy as np
import pytest
import torch

from torchtd.exact import score_tables, scores, solve


@pytest.fixture(params=["host", "tensor operations", pytest.param("cuda", marks=pytest.mark.cuda)])
def score(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    if request.param == "tensor operations":
        monkeypatch.setattr(scores, "_reduce_on_host", scores._reduce_on_device)
    monkeypatch.setattr(scores, "DEVICE_CHUNK", 10_000)
    device = "cuda" if request.param == "cuda" else "cpu"
    return lambda q, legal, truth: score_tables(q.to(device), legal, truth)


@pytest.fixture(scope="module")
def truth():
    return solve("Taxi-v4", action_mask=True)


def tables(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).to(dtype) / 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("per_learner", [False, True])
def test_action_values(score, truth, dtype, per_learner):
    q = tables(8, 500, 6, dtype=dtype)
    legal = truth.legal & (tables(8, 500, 6).flip(0) > -0.5) if per_learner else truth.legal
    result = score(q, legal, truth)
    masked = np.where(legal, q.double(), -np.inf)
    errors = (q - truth.q)[:, truth.scored[:, None] & truth.legal]
    best = np.where(legal.any(-1), masked.max(2), 0)
    np.testing.assert_array_equal(result.actions, masked.argmax(2))
    np.testing.assert_allclose(result.rms_error, errors.square().mean(1).sqrt(), rtol=1e-12)
    np.testing.assert_allclose(result.start_value, best @ truth.start.numpy(), atol=1e-12)
    assert result.actions.dtype == np.int8


def test_state_values(score, truth):
    v = torch.where(truth.scored, truth.v + 2, 1000)
    result = score(v[None, :, None], truth.legal.numpy(), truth)
    assert result.rms_error == pytest.approx([2])
    assert result.start_value == pytest.approx([truth.start_value + 2])


def test_diverged_tables_still_act_legally(score):
    q = torch.tensor(
        [[[9, 1, 2]], [[9, -np.inf, -np.inf]], [[9, np.nan, np.nan]], [[np.inf, 1, 1]]]
    )
    result = score(q, np.array([[False, True, True]]), None)
    assert result.actions.tolist() == [[2], [1], [1], [1]]
    assert np.isnan(result.rms_error).all() and np.isnan(result.start_value).all()


def test_many_actions(score):
    assert score(torch.arange(300.0).reshape(1, 1, 300), None, None).actions.tolist() == [[299]]


def test_results_do_not_depend_on_the_batch(score, truth):
    q = tables(400, 500, 6)
    for together, apart in zip(score(q, None, truth), score(q[5::99], None, truth), strict=True):
        np.testing.assert_array_equal(together[5::99], apart)
