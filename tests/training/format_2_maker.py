"""Wrote format_2.zip, when run with release 0.2 (91c2631) on the path. Never write it again.

It is laid out as format_1.zip is.
"""

from pathlib import Path

from format_1_maker import EPISODES, GRID, LAKE, STEPS, wrapped_lake, write_archive

import torchtd

# In state 0, staying pays 1 a step. Leaving pays 5 once, and leads to a trap that pays nothing.
TRAP = {0: {0: [(1, 0, 1, False)], 1: [(1, 1, 5, False)]}, 1: {0: [(1, 1, 0, False)]}}
REGRET = {"algo": "q_learning", "init": 0.5, "keep": ["tables", "returns", "curves", "regret"]}
CHECKPOINTS = {"n_envs": 2, "evaluations": 4, "curve_points": 8}


def trap():
    return torchtd.MDP.from_table(TRAP, start=0)


RUNS = {
    "limited_regret": REGRET | {"env": LAKE, "episodes": 40} | CHECKPOINTS,
    "limited_regret_by_steps": REGRET | {"env": LAKE, "steps": 400} | CHECKPOINTS,
    "only_regret": REGRET | {"env": LAKE, "episodes": 40, "keep": ["regret"]} | CHECKPOINTS,
    "unlimited_regret": REGRET | {"env": "CliffWalking-v1", "steps": 400} | CHECKPOINTS,
    "actor_critic": {"algo": "actor_critic", "env": LAKE, **STEPS},
    "n_step": {"algo": "tree_backup", "env": LAKE, "n_step": [2, 5], "init": 0.5, **STEPS},
    "planning": {"algo": "prioritized_sweeping", "env": LAKE, "init": 0.5, **STEPS},
    "average_reward": {"algo": "differential_q", "env": "torchtd/AccessControl-v0", **STEPS},
    "trap": {"algo": "q_learning", "env": trap(), **STEPS},
    "average_reward_trap": {"algo": "differential_q", "env": trap(), **STEPS},
    "stepped": {"algo": "sarsa_lambda", "env": wrapped_lake, "init": 0.5, **EPISODES},
    "stepped_bins": {"algo": "q_learning", "env": "Acrobot-v1", "bins": 2, **STEPS},
}
SWEEPS = {
    "sweep": GRID | EPISODES,
    "sweep_regret": REGRET | EPISODES | {"env": LAKE, "algo": ["sarsa", "double_q"]},
}


if __name__ == "__main__":
    from torchtd.training.trainer import Trainer

    write_archive(Path(__file__).with_name("format_2"), RUNS, SWEEPS, (Trainer, "launch"), (3, 7))
