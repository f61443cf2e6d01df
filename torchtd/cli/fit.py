"""Value the logged behaviour, recommend a policy or evaluate one, from a log of steps."""

import argparse
from typing import Any

from torchtd.cli import flags
from torchtd.files import new_folder

EXAMPLES = """\
torchtd fit log.csv --gamma 1
torchtd fit visits.xlsx --algo q_learning --episode user --state page --reward profit --time when
torchtd fit log.parquet --policy runs/my-fit --propensity p
torchtd fit clicks.csv --algo q_learning --bandit --state --action banner --reward click
torchtd fit games.csv --terminated status=won status=lost --truncated status=timeout
"""

_OPTIONS: dict[str, dict[str, tuple[Any, str, str]]] = {
    "what to learn": {
        "algo": (
            str,
            "NAME",
            "td0 (the default) or mc value the logged behaviour; q_learning recommends a policy; "
            "model_optimum takes the log's model at its word",
        ),
        "policy": (
            str,
            "PATH",
            "a policy to evaluate: the folder of a run or a fit, a JSON object from states to "
            "actions, a CSV file of states and actions, or uniform",
        ),
        "gamma": (float, "X", "the discount (default: 0.99)"),
        "out": (str, "FOLDER", "the folder to write (default: a new one under runs/)"),
    },
    "the log's own names for its columns (a flag alone says that it has none)": {
        "episode": (list, "COLUMN", "which episode a step is in, or COLUMN=VALUE where one begins"),
        "state": (list, "COLUMN", "where it began"),
        "action": (list, "COLUMN", "what was done"),
        "reward": (str, "COLUMN", "what it paid"),
        "next-state": (list, "COLUMN", "where it led"),
        "terminated": (list, "COLUMN", "whether it ended the episode, or COLUMN=VALUE if it did"),
        "truncated": (list, "COLUMN", "likewise, whether the episode was cut short there"),
        "time": (list, "COLUMN", "when it happened, to order the rows by"),
        "propensity": (list, "COLUMN", "the chance with which its action was taken"),
        "ignore": (list, "COLUMN", "columns that mean nothing, whatever they look like"),
    },
    "for a log that could mean two things": {
        "bandit": (bool, "", "each row is an episode of its own"),
        "ends": (str, "terminated|truncated", "what an episode did that stops without a flag"),
        "time-limit": (int, "STEPS", "episodes of this length were cut short"),
        "decimal": (str, ".|,", "the decimal mark"),
        "encoding": (str, "NAME", "a text file's encoding, such as cp1252"),
        "sheet": (str, "NAME", "a workbook's sheet"),
    },
    "how to compute": {
        "n-envs": (int, "N", "resamples, for the intervals (default: 200)"),
        "seed": (int, "N", "sets the resamples and the held-out folds (default: 0)"),
        "max-sweeps": (int, "N", "give up after this many sweeps (default: 100000)"),
    },
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", help="a CSV, Parquet, Excel, JSON Lines or .npz file of steps")
    # A flag that is left out stays out of the arguments, so that the library's default applies.
    for title, options in _OPTIONS.items():
        group = parser.add_argument_group(title, argument_default=argparse.SUPPRESS)
        for flag, (kind, shown, about) in options.items():
            form: dict[str, Any] = {"nargs": "*"} if kind is list else {"type": kind}
            form = {"action": "store_true"} if kind is bool else form | {"metavar": shown}
            group.add_argument(f"--{flag}", help=about, **form)


def run(args: argparse.Namespace) -> None:
    from torchtd.offline import fit

    given = vars(args)
    given.setdefault("out", new_folder("fit"))
    for role in given.keys() & {"episode", "terminated", "truncated"}:
        given[role] = _names_or_marks(given[role])
    if given.get("policy", "uniform") != "uniform":
        given["policy"] = flags.read_table(given["policy"])
    print(fit(**given))
    print(f"Saved in {given['out']}")


def _names_or_marks(words: list[str]) -> list[str] | dict[str, list[str]]:
    """`status=won status=lost` is {"status": ["won", "lost"]}. Other words are columns."""
    if not (words and all("=" in word for word in words)):
        return words
    marks: dict[str, list[str]] = {}
    for column, _, value in (word.partition("=") for word in words):
        marks.setdefault(column, []).append(value)
    return marks
