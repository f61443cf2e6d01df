"""A user's rule cannot reach outside its table, or have its constants wrap round."""

import pytest
from support import same_bits

import torchtd
from torchtd.rules import argmax, gather, legal, row, where


@pytest.mark.parametrize(
    "rule",
    [
        lambda q, t: legal(q, t.next_state + 10**8).sum() * t.reward,
        lambda q, t: legal(q, t.next_action).sum() * t.reward,
        lambda q, t: row(q, t.next_state)[t.action + 10],
        lambda q, t: row(q, t.next_state)[t.reward],
    ],
)
def test_an_index_that_may_not_fit_is_refused(rule):
    with pytest.raises(torchtd.UsageError, match="must be t\\."):
        torchtd.train(rule, action_mask=True, n_envs=2, steps=5)


@pytest.mark.parametrize("tie_break", [1, -3, 7.5, float("nan")])
def test_argmax_gives_a_best_action_whatever_breaks_the_ties(tie_break):
    def rule(q, t):
        return t.reward + t.discount * gather(q, t.next_state, argmax(q, t.next_state, tie_break))

    settings = {"n_envs": 3, "steps": 2000}
    assert same_bits(torchtd.train(rule, **settings).q, torchtd.train("q_learning", **settings).q)


@pytest.mark.parametrize("number", [3 * 10**9, -(10**10), 10**20])
def test_a_large_whole_number_keeps_its_value(number):
    run = torchtd.train(lambda q, t: where(t.ended, 0, number), alpha=1, n_envs=1, steps=1)
    assert run.q.sum().item() == pytest.approx(number)
