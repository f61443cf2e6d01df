"""What users do first, where torch sees a GPU. These also show that the stand-in card refuses."""

import numpy as np
import pytest
import test_docs
import torch

import torchtd
from torchtd.exact import greedy_returns, score_policies

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("page", ["tutorial", "own-loop", "logs", "exact", "results", "policies"])
def test_the_docs_run(page, tmp_path, monkeypatch):
    test_docs.test_the_examples_run(test_docs.ROOT / "docs" / f"{page}.md", tmp_path, monkeypatch)


def test_tensors_on_the_card_are_taken_as_policies_and_logs():
    corridor = torchtd.MDP.from_map("S..G", time_limit=10)
    right = torch.ones(4, dtype=torch.int64, device="cuda")
    assert greedy_returns(corridor, right[None])[0].tolist() == [-3]
    half = torch.tensor([0.5], device="cuda")
    assert score_policies(corridor, right[None], half).start_value.tolist() == [-1.75]
    assert torchtd.solve(corridor, gamma=1, policy=right).start_value == -3
    log = torchtd.collect(corridor, right, episodes=5)
    on_card = {name: torch.tensor(log[name].to_numpy(), device="cuda") for name in log}
    assert torchtd.fit(on_card, policy=right, gamma=1).value(0) == -3


def test_the_card_refuses_numpy_and_host_tensors():
    on_card = torch.arange(3, device="cuda") * 2
    assert on_card.is_cuda and on_card.cpu().numpy().tolist() == [0, 2, 4]
    with pytest.raises(TypeError):
        np.asarray(on_card[1:])
    with pytest.raises(RuntimeError):
        on_card + torch.arange(3)
    with pytest.raises(RuntimeError):
        torch.arange(5)[on_card]
