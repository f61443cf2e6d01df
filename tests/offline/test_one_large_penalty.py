"""No state's value depends on the size of a reward that it cannot reach."""

import pandas as pd
import pytest

import torchtd


@pytest.fixture(scope="module")
def log():
    return torchtd.collect("FrozenLake-v1", torchtd.solve("FrozenLake-v1"), 3000, epsilon=0.5)


@pytest.mark.parametrize("penalty", [-1e5, -1e10, -1e30])
@pytest.mark.parametrize("algo", ["td0", "model_optimum", "q_learning"])
def test_a_penalty_elsewhere_changes_nothing(log, algo, penalty):
    def fitted(reward):
        apart = {"episode": 10**6, "state": 99, "next_state": 99, "terminated": True}
        both = pd.concat([log, log[:1].assign(**apart, reward=reward)], ignore_index=True)
        return torchtd.fit(both, algo, gamma=0.99)

    mild, harsh = fitted(-1), fitted(penalty)
    for state in log["state"].unique():
        assert harsh.value(state) == pytest.approx(mild.value(state), rel=1e-7, abs=1e-9)
