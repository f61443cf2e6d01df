"""Command-line flags, made from the fields of `Settings`."""

import argparse
import json
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

from torchtd.errors import UsageError
from torchtd.settings import NAMES, Settings


def value(text: str) -> Any:
    """A number or a JSON list where the text is one, and otherwise the text."""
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


_FORMS: dict[str, dict[str, Any]] = {
    "name": {},
    "names": {"nargs": "+"},
    "list": {"nargs": "*"},
    "json": {"type": json_object, "metavar": "JSON"},
    "number": {"type": value},
    "numbers": {"type": value, "nargs": "+"},
    "switch": {"action": "store_true"},
}


def add_settings(parser: argparse.ArgumentParser, names: Collection[str] = NAMES) -> None:
    """A flag that is left out stays out of the arguments, so the library's default applies."""
    for setting in (each for each in fields(Settings) if each.name in names):
        about = setting.metadata["help"]
        if not any(setting.default is blank for blank in (None, False, ())):
            about += f" (default: {setting.default})"
        parser.add_argument(
            f"--{setting.name.replace('_', '-')}",
            default=argparse.SUPPRESS,
            help=about,
            **_FORMS[setting.metadata["form"]],
        )


def add_folders(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", help="the folder to write (default: a new one under runs/)")
    parser.add_argument("--resume", metavar="FOLDER", help="go on with what was begun there")


def keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments as the library takes them, with the files that they name read."""
    given = dict(vars(args))
    for setting in fields(Settings):
        listed = given.get(setting.name)
        if setting.metadata["form"] in ("names", "numbers") and listed and len(listed) == 1:
            given[setting.name] = listed[0]
    for name in ("policy", "init"):
        if isinstance(given.get(name), str) and given[name] != "uniform":
            given[name] = _read_table(name, Path(given[name]))
    return given


def _read_table(name: str, path: Path) -> Any:
    import numpy as np

    import torchtd

    if path.is_dir():
        run = torchtd.load(path)
        if not isinstance(run, torchtd.Run):
            raise UsageError(f"{path} holds a sweep. Name one of the runs inside it.")
        return run if name == "policy" else run.q[run.best_learner]
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, allow_pickle=False)
        return np.array(json.loads(path.read_bytes()))
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(
            f"Cannot read {name} from {path}: {error}. Give a run's folder, or a table in a JSON "
            "or .npy file."
        ) from error
