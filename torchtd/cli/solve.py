"""Work out an env's optimal values, or a policy's, by dynamic programming."""

import argparse
from functools import partial
from pathlib import Path

import torchtd
from torchtd.cli import flags
from torchtd.files import unused_path

EXAMPLES = """\
torchtd solve --env FrozenLake-v1
torchtd solve --env FrozenLake-v1 --gamma 1 --horizon 100
torchtd solve --env CliffWalking-v1 --policy uniform
torchtd solve --env Blackjack-v1 --gamma 1 --export policy.csv
"""


def configure(parser: argparse.ArgumentParser) -> None:
    names = "env", "env_kwargs", "start", "model", "action_mask", "trust_model"
    flags.add_settings(parser, flags.named(*names))
    group = parser.add_argument_group("what to work out")
    add = partial(group.add_argument, type=flags.value, default=argparse.SUPPRESS)
    add("--gamma", metavar="X", help="the discount (default: 0.99)")
    add("--horizon", metavar="N", help="count only this many steps")
    add("--policy", metavar="X", help="evaluate this instead: uniform, a run, or a table's file")
    group.add_argument("--export", type=Path, metavar="FILE", help="write the policy to a new CSV")


def run(args: argparse.Namespace) -> None:
    given = flags.keywords(args)
    if export := given.pop("export"):
        unused_path(export)
    solution = torchtd.solve(**given, progress=True)
    print(solution)
    if export:
        solution.export(export)
