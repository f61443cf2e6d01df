"""Command-line flags, made from the settings' declarations."""

import argparse
import json
import os
import shlex
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchtd.errors import UsageError
from torchtd.settings import SETTINGS, Setting

TITLES = {
    "task": "what to learn",
    "budget": "how much",
    "learning": "how to learn",
    "randomness": "random numbers",
    "results": "what to record",
    "machine": "where to run",
}


def value(text: str) -> Any:
    """A number or JSON where the text is one, and otherwise the text."""
    for parse in (json.loads, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return text


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(parsed := value(text), dict):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a JSON object. Write it like '{{\"is_slippery\": false}}'."
        )
    return parsed


def add_settings(
    parser: argparse.ArgumentParser, settings: Iterable[Setting], several: bool = False
) -> None:
    """A flag that is left out stays out of the arguments, so the library's default applies.

    With `several`, a setting that can be an axis of a sweep takes several values.
    """
    groups: dict[str, Any] = {}
    for setting in settings:
        if setting.group not in groups:
            groups[setting.group] = parser.add_argument_group(
                TITLES[setting.group] if setting.name in SETTINGS else "your algorithm"
            )
        options: dict[str, Any] = {"type": value, "metavar": "X"}
        if setting.form == "switch":
            options = {
                "action": argparse.BooleanOptionalAction if setting.default else "store_true"
            }
        elif setting.form in ("name", "choice"):
            options = {"metavar": "|".join(setting.choices) or "NAME"}
        elif setting.form == "json":
            options = {"type": json_object, "metavar": "JSON"}
        if setting.form == "list":
            options["nargs"] = "*"
        elif setting.per_learner or (
            setting.axis and (several or setting.name in ("algo", "init"))
        ):
            options |= {} if setting.form == "switch" else {"nargs": "+"}
        shown = setting.default is not None and setting.form != "switch"
        about = f"{setting.help} (default: {setting.default})" if shown else setting.help
        groups[setting.group].add_argument(
            f"--{setting.name.replace('_', '-')}",
            default=argparse.SUPPRESS,
            help=about.replace("%", "%%"),
            **options,
        )


def own_settings(argv: list[str]) -> list[Setting]:
    """Those that the user's own algorithms, named after --algo, add to the built-in ones."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--algo", nargs="*", default=[])
    own: dict[str, Setting] = {}
    for algo in (name for name in parser.parse_known_args(argv)[0].algo if ":" in name):
        from torchtd.algorithms.lookup import find

        own |= find(algo)[1].settings
    return [setting for name, setting in own.items() if name not in SETTINGS]


def command_line(*words: object) -> str:
    """A command to paste into this system's shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join(["torchtd", *map(str, words)])


def named(*names: str) -> list[Setting]:
    return [SETTINGS[name] for name in names]


def add_folders(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("where to save")
    group.add_argument("--out", help="the folder to write (default: a new one under runs/)")
    group.add_argument("--resume", metavar="FOLDER", help="go on with what was begun there")


def keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments as the library takes them, with the files that they name read."""
    given = dict(vars(args))
    for name, listed in given.items():
        if isinstance(listed, list) and len(listed) == 1:
            given[name] = listed[0]
        is_table = name in SETTINGS and SETTINGS[name].form == "table"
        if is_table and isinstance(given[name], str) and given[name] != "uniform":
            given[name] = read_table(given[name])
    return given


def read_table(name: str) -> Any:
    """The run or the fit in a folder, or the table in a file."""
    import torchtd

    if not (path := Path(name).expanduser()).is_dir():
        from torchtd.envs.labelled_tables import read_file

        return read_file(path)
    if isinstance(saved := torchtd.load(path), torchtd.Study):
        raise UsageError(f"{path} holds a sweep. Name one of the runs inside it.")
    return saved
