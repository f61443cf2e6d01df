import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

from torchtd.envs.policies import greedy, policy_rows
from torchtd.envs.spaces import Codec


def test_the_greedy_rule_against_a_plain_loop():
    rng = np.random.default_rng(0)
    values = rng.choice([np.nan, -np.inf, -1, 0, np.inf], (500, 3))
    legal = rng.random((500, 3)) < 0.7

    def best(row, allowed):
        ranks = [
            (ok, ok and x == x, x if ok and x == x else 0)
            for x, ok in zip(row, allowed, strict=True)
        ]
        return ranks.index(max(ranks))

    assert greedy(values, legal).tolist() == list(map(best, values, legal))
    assert greedy(values).tolist() == [best(row, [True] * 3) for row in values]


def test_a_policy_is_exported_with_the_edges_of_its_bins():
    observations = Codec(Tuple([Discrete(2, start=1), Box(0, 3, (1,))]), 3)
    table = policy_rows(observations, Codec(MultiDiscrete([2, 2])), np.arange(6) % 4, [0, 4, 5])
    assert table.to_dict("list") == {
        "observation_0": [1, 2, 2],
        "observation_1_low": [-np.inf, 1, 2],
        "observation_1_high": [1, 2, np.inf],
        "action_0": [0, 0, 0],
        "action_1": [0, 0, 1],
    }
