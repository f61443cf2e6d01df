"""The `torchtd` command. Each subcommand imports torch only when it runs."""

import argparse
import gc
import os
import signal
import sys

from torchtd.cli import fit, play, report, reproduce, solve, sweep, train
from torchtd.errors import UsageError

COMMANDS = (train, sweep, report, play, solve, fit, reproduce)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "torchtd", description="Tabular reinforcement learning, thousands of learners at once."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        name, about = command.__name__.rpartition(".")[2], command.__doc__
        subparser = subparsers.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.configure(subparser)
        subparser.set_defaults(command=command.run)
    args = parser.parse_args(argv)
    # As under `python -m`, so that module:Id finds a module in the working folder. It goes last,
    # so that no file there can stand in for a library.
    sys.path.append(os.getcwd())
    # Imports make many objects that stay, and searching them for garbage slows a short run.
    gc.set_threshold(200_000)
    try:
        vars(args).pop("command")(args)
    except UsageError as error:
        parser.exit(2, f"torchtd: {error}\n")
    except KeyboardInterrupt as interrupt:
        parser.exit(128 + getattr(interrupt, "signal_number", signal.SIGINT))
