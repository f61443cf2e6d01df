"""What an estimate moves toward after one step. Section numbers are Sutton and Barto's (2018)."""

from torchtd.algorithms.tables import (
    Estimates,
    Transition,
    argmax,
    expectation,
    gather,
    row,
    row_max,
)
from torchtd.ops import Value


def td(v: Estimates, t: Transition) -> Value:
    """R + γ V(S′)  (6.1)"""
    return t.reward + t.discount * gather(v, t.next_state)


def sarsa(q: Estimates, t: Transition) -> Value:
    """R + γ Q(S′, A′)  (6.4)"""
    return t.reward + t.discount * gather(q, t.next_state, t.next_action)


def q_learning(q: Estimates, t: Transition) -> Value:
    """R + γ max Q(S′, ·)  (6.5)"""
    return t.reward + t.discount * row_max(q, t.next_state)


def expected_sarsa(q: Estimates, t: Transition) -> Value:
    """R + γ Σ π(a | S′) Q(S′, a)  (6.6)"""
    return t.reward + t.discount * expectation(t.policy(q, t.next_state), row(q, t.next_state))


def double_q(q: Estimates, t: Transition) -> Value:
    """R + γ Q₂(S′, argmax Q₁(S′, ·))  (6.7)"""
    best = argmax(q, t.next_state, t.tie_break)
    return t.reward + t.discount * gather(q.other, t.next_state, best)


def double_expected_sarsa(q: Estimates, t: Transition) -> Value:
    """R + γ Σ π₁(a | S′) Q₂(S′, a)  (6.7)"""
    policy = t.policy(q, t.next_state)
    return t.reward + t.discount * expectation(policy, row(q.other, t.next_state))
