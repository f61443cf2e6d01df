"""Whole numbers in a user's rule are Python's."""

import pytest

import torchtd
from torchtd.rules import Algorithm, Number, OneStep, Traces

ONE_STEP = torchtd.MDP.from_table({0: {0: [(1, 0, 0, True)]}}, start=0)
ONCE = {"alpha": 1, "n_envs": 1, "dtype": "float64"}


@pytest.mark.parametrize("credit", [OneStep, Traces])
def test_a_power_of_the_visits_does_not_wrap(credit):
    rule = Algorithm(lambda q, t: 1.0 * q.visits[t.state, t.action] ** 3, credit)
    assert torchtd.train(rule, ONE_STEP, steps=2000, **ONCE).q.item() == 2000**3


def test_arithmetic_in_learn_does_not_wrap():
    class Scaling(Algorithm):
        scaled = Number()

        def target(self, q, t):
            return t.reward

        def learn(self, q, t):
            self.scaled = q.visits[t.state, t.action] * 1_000_000_000
            super().learn(q, t)

    assert torchtd.train(Scaling, ONE_STEP, steps=7, **ONCE).tables["scaled"].item() == 7e9


def test_passing_64_bits_names_the_line():
    def target(q, t):
        return 1.0 * q.visits[t.state, t.action] ** 7

    with pytest.raises(torchtd.UsageError, match=r"(?s)passes 64 bits.*\*\* 7"):
        torchtd.train(Algorithm(target), ONE_STEP, steps=2000, **ONCE)


def test_a_huge_number_stands_for_the_last_action():
    class Last(Algorithm):
        def target(self, q, t):
            return 1.0 * self.as_action(q.visits[t.state, t.action] * 2**32)

    three = torchtd.MDP.from_table({0: [[(1, 0, 0, True)]] * 3}, start=0)
    assert torchtd.train(Last, three, steps=50, epsilon=1, **ONCE).q.unique().tolist() == [2]


def test_a_rule_that_belongs_to_no_module_is_checked_too():
    target = eval("lambda q, t: 1.0 * q.visits[t.state, t.action] ** 3", {})
    assert target.__module__ is None
    assert torchtd.train(Algorithm(target), ONE_STEP, steps=2000, **ONCE).q.item() == 2000**3
