"""Learn values or a policy from logged episodes, in a CSV or Parquet file."""

import argparse

from torchtd.files import new_folder

_SETTINGS = {
    "gamma": (float, "the discount (default: 0.99)"),
    "n-envs": (int, "resamples of the episodes, for the intervals (default: 200)"),
    "seed": (int, "sets the resamples (default: 0)"),
    "max-sweeps": (int, "give up after this many sweeps (default: 100000)"),
    "device": (str, "auto, cpu, cuda or cuda:N (default: auto)"),
    "engine": (str, "auto, torch, numba or triton (default: auto)"),
    "out": (str, "the folder to write (default: a new one under runs/)"),
}
_LABELS = {
    "episode": "which episode a step is in",
    "state": "where it began",
    "action": "what was done; only q_learning reads it",
    "next-state": "where it led; without this, to the state in the episode's next row",
}
_OUTCOMES = {
    "reward": "what it paid",
    "terminated": "whether it ended the episode",
    "truncated": "whether the episode was cut short there; optional",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS  # so that the library's defaults apply
    parser.add_argument("log", help="a CSV or Parquet file with one row for each step")
    parser.add_argument("--algo", help="td0, mc or q_learning (default: td0)")
    for flag, (kind, about) in _SETTINGS.items():
        parser.add_argument(f"--{flag}", type=kind, help=about)
    columns = parser.add_argument_group("columns", "the log's own names, where they differ")
    for flag, about in (_LABELS | _OUTCOMES).items():
        count = "+" if flag in _LABELS else None
        columns.add_argument(f"--{flag}", nargs=count, metavar="COLUMN", help=about)


def run(args: argparse.Namespace) -> None:
    from torchtd.offline import fit

    given = vars(args)
    given.setdefault("out", new_folder("fit"))
    print(fit(**given))
    print(f"Saved in {given['out']}")
