"""Every score: a number for each learner. Curves, summaries and reports take them from here."""

from typing import Literal, NamedTuple

# What is true of a run; see `RunRecord.traits`.
Trait = Literal[
    "control", "prediction", "model", "rollouts", "exact values", "may not end", "stochastic"
]


class Score(NamedTuple):
    """What one number says about a learner.

    Attributes:
        title: Its name in a figure.
        meaning: What it is of, for someone who reads nothing else.
        source: Whether it comes from a learner's `table`, its `chances`, its `training`, or the
            `task` alone. Those from the table are also taken along the budget.
        needs: It is NaN in a run that lacks one of these traits.
        sign: 1 where more is better, -1 where less is, and 0 where neither is.
        lacking: What it means to have no finite value. None where that is divergence.
    """

    title: str
    meaning: str
    source: Literal["table", "chances", "training", "task"]
    needs: tuple[Trait, ...] = ()
    sign: int = 1
    lacking: str | None = None


SHARES = ("at_optimum", "never_finishes")  # 0 or 1 for a learner, so their means are shares
# For each score of the greedy policy that can head a summary, the stochastic policy's.
STOCHASTIC = {"greedy_return": "stochastic_return", "reward_per_step": "stochastic_reward_per_step"}

SCORES = {
    "greedy_return": Score(
        "greedy return",
        "the greedy policy's expected undiscounted return within the time limit",
        "table",
        ("control",),
        lacking="never finish",
    ),
    "reward_per_step": Score(
        "reward per step",
        "the greedy policy's long-run reward per step",
        "table",
        ("control", "may not end"),
    ),
    "at_optimum": Score(
        "at the optimum",
        "1 if the greedy policy is optimal from the start",
        "table",
        ("control", "model"),
    ),
    "optimality_gap": Score(
        "optimality gap",
        "the optimal value at the start, less the greedy policy's true value there",
        "table",
        ("control", "model"),
        sign=-1,
        lacking="never finish",
    ),
    "never_finishes": Score(
        "never finish", "1 if the greedy policy may never terminate", "table", ("control",), sign=-1
    ),
    "episodes_played": Score(
        "episodes played",
        "the episodes from which the greedy policy was scored",
        "table",
        ("control", "rollouts"),
        sign=0,
    ),
    "stochastic_return": Score(
        "stochastic return",
        "the learned stochastic policy's expected undiscounted return within the time limit",
        "chances",
        ("control", "stochastic"),
        lacking="never finish",
    ),
    "stochastic_reward_per_step": Score(
        "stochastic reward per step",
        "the learned stochastic policy's long-run reward per step",
        "chances",
        ("control", "stochastic", "may not end"),
    ),
    "value_error": Score(
        "value error",
        "the RMS error of the state values, in the states that the exact policy visits",
        "table",
        ("exact values",),
        sign=-1,
    ),
    "rms_error": Score(
        "RMS error",
        "the RMS error of the whole table, including actions that no good policy takes",
        "table",
        ("exact values",),
        sign=-1,
    ),
    "start_value_bias": Score(
        "start value bias",
        "the learned value at the start, less the exact one",
        "table",
        ("exact values",),
        sign=0,
    ),
    "final_online_return": Score(
        "final online return",
        "the mean return of the episodes in the last tenth of training",
        "training",
        lacking="ended no episode",
    ),
    "online_return": Score(
        "online return",
        "the mean return of all the episodes of training, including the first",
        "training",
        lacking="ended no episode",
    ),
    "final_online_reward_per_step": Score(
        "final online reward per step",
        "the mean reward in the last tenth of training",
        "training",
        ("may not end",),
    ),
    "online_reward_per_step": Score(
        "online reward per step",
        "the mean reward of all the steps of training",
        "training",
    ),
    "regret": Score(
        "regret",
        "how far training fell short of optimal play, in all",
        "training",
        ("model",),
        sign=-1,
    ),
    "optimal_return": Score(
        "optimal return",
        "the highest expected undiscounted return of any policy within the time limit",
        "task",
        ("control", "model"),
    ),
    "optimal_value": Score(
        "optimal value", "the optimal discounted value at the start", "task", ("control", "model")
    ),
    "optimal_reward_per_step": Score(
        "optimal reward per step",
        "the highest long-run reward per step of any policy",
        "task",
        ("control", "model", "may not end"),
    ),
    "policy_return": Score(
        "policy return",
        "the evaluated policy's expected undiscounted return within the time limit",
        "task",
        ("prediction", "model"),
    ),
    "policy_reward_per_step": Score(
        "policy reward per step",
        "the evaluated policy's long-run reward per step",
        "task",
        ("prediction", "model", "may not end"),
    ),
}
