"""What users do first, where torch sees a GPU. These also show that the stand-in card refuses."""

import numpy as np
import pytest
import test_docs
import torch

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("page", ["tutorial", "own-loop", "logs", "exact", "results"])
def test_the_docs_run(page, tmp_path, monkeypatch):
    test_docs.test_the_examples_run(test_docs.ROOT / "docs" / f"{page}.md", tmp_path, monkeypatch)


def test_the_card_refuses_numpy_and_host_tensors():
    on_card = torch.arange(3, device="cuda") * 2
    assert on_card.is_cuda and on_card.cpu().numpy().tolist() == [0, 2, 4]
    with pytest.raises(TypeError):
        np.asarray(on_card[1:])
    with pytest.raises(RuntimeError):
        on_card + torch.arange(3)
    with pytest.raises(RuntimeError):
        torch.arange(5)[on_card]
