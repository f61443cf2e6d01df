"""One episode, worked on paper for every algorithm, with α = γ = λ = ε = 1/2 and n = 2.

    S = 0, A = 0, R = 1  →  S = 1, A = 1, R = 2  →  S = 0, A = 0, R = 4  →  S = 2

The time limit cuts it there. Of many learners, those whose return is 7 walked exactly this path.
Where a draw that leaves no mark matters (A′ in state 2, double learning's coins), every outcome
is listed, and each must occur.
"""

from itertools import product

import pytest
import torch

import torchtd

V = [[2], [4], [8]]
Q = [[2, -6], [12, 4], [8, 16]]  # so the first and last actions are greedy, the second is not
LAMBDA, TWO = {"lam": 0.5}, {"n_step": 2}

# The settings, and what becomes of the values of (state 0, action 0) and (state 1, action 1).
PREDICTION = [
    # The returns are 4, 6 and 4 + 8/2 = 8.
    ("mc", {}, [(5.5, 5)]),
    ("mc_first_visit", {}, [(3, 5)]),
    # Targets 1 + 4/2, 2 + 2.5/2 and 8.
    ("td0", {}, [(5.25, 3.625)]),
    # Targets 1 + 2/2 + 2/4, 6 and 8.
    ("n_step_td", TWO, [(5.125, 5)]),
    # Targets 3.125, 4.5 and 8.
    ("lambda_return", LAMBDA, [(5.28125, 4.25)]),
    # Errors 1, -0.75 and 5.59375; the last meets a trace of 1 + 1/16 in state 0, or of 1.
    ("td_lambda", LAMBDA, [(5.3779296875, 4.32421875)]),
    ("td_lambda", LAMBDA | {"trace": "replacing"}, [(5.203125, 4.32421875)]),
    # The λ-returns 3.15625, 4.625 and 8, in which state 0 is worth the 2.5 it had by then.
    ("true_online_td_lambda", LAMBDA, [(5.2890625, 4.3125)]),
]
CONTROL = [
    # Targets 3, 3.25, and 8 or 12.
    ("sarsa", {}, [(5.25, 3.625), (7.25, 3.625)]),
    # Targets 1 + 12/2, 2 + 4.5/2 and 4 + 16/2.
    ("q_learning", {}, [(8.25, 4.125)]),
    # The greedy action has chance 3/4: targets 1 + 10/2, 2 + 1.5/2 and 4 + 14/2.
    ("expected_sarsa", {}, [(7.5, 3.375)]),
    # Targets 7; then 3 for the same table or 4.25 for the other; then 12 for either.
    ("double_q", {}, list(product([5.125, 5.75], [3.75, 4.0625]))),
    # Targets 6; then 2 for the same table or 2.75 for the other; then 11 for either.
    ("double_expected_sarsa", {}, list(product([4.75, 5.25], [3.5, 3.6875]))),
    # Targets 2.5, and then 6 and 8, or 8 and 12.
    ("n_step_sarsa", TWO, [(5.125, 5), (7.125, 6)]),
    # The first backup stops at the exploring action: targets 7, 2 + 12/2 and 12.
    ("tree_backup", TWO, [(8.25, 6)]),
    # Errors 1, -0.75, and 5.59375 or 9.59375.
    ("sarsa_lambda", LAMBDA, [(5.203125, 4.32421875), (7.203125, 4.82421875)]),
    # Errors 5, after which the trace is cut, 0.25 and 7.5.
    ("q_lambda", LAMBDA, [(8.25, 5.0625)]),
    # The last return is 4 + 14/2, which makes the first two 4.75 and 7.5.
    ("mc_control", {}, [(3.375, 5.75)]),
]
each_algorithm = pytest.mark.parametrize(
    ("algo", "settings", "outcomes"),
    PREDICTION + CONTROL,
    ids=[case[0] for case in PREDICTION + CONTROL],
)


def walkers(algo, settings, terminates=False, last_row=1):
    """The first table, and the tables of the learners that walked the path."""
    astray = [(1.0, 2, 100, False)]
    table = [
        [[(0.5, 1, 1, False), (0.5, 2, 4, terminates)], astray],
        [astray, [(1.0, 0, 2, False)]],
        [astray, astray],
    ]
    predicts = any(algo == case[0] for case in PREDICTION)
    init = torch.tensor(V if predicts else Q, dtype=torch.float32)
    init[2] *= last_row
    run = torchtd.train(
        algo,
        torchtd.MDP.from_table(table, start=0, time_limit=3),
        **settings | ({"policy": [0, 1, 0]} if predicts else {"epsilon": 0.5}),
        alpha=0.5,
        gamma=0.5,
        init=init,
        episodes=1,
        n_envs=2000,
        device="cpu",
    )
    return init, run.q[run.returns[:, 0] == 7]


@each_algorithm
def test_an_episode_that_is_truncated(algo, settings, outcomes):
    init, tables = walkers(algo, settings)
    assert {(q[0][0], q[1][-1]) for q in tables.tolist()} == set(outcomes)
    tables[:, 0, 0], tables[:, 1, -1] = init[0, 0], init[1, -1]
    assert (tables == init).all()


@each_algorithm
def test_termination_wins_over_truncation(algo, settings, outcomes):
    """Terminating on the last allowed step is like being cut in a state that is worth nothing."""
    _, terminated = walkers(algo, settings, terminates=True)
    _, worthless = walkers(algo, settings, last_row=0)
    assert len(terminated) > 20
    assert torch.equal(terminated[:, :2], worthless[:, :2])
    assert not {(q[0][0], q[1][-1]) for q in terminated.tolist()} & set(outcomes)
