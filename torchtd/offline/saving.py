"""A fit's folder, with a checksum for each file that is read back."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd
import safetensors.numpy

from torchtd.envs.labels import tupled
from torchtd.errors import UsageError
from torchtd.files import replacing, require_room, unwritable, write_atomically, write_csv
from torchtd.offline.sources import database, parquet

_TABLES, _MODEL, _SUMMARY = ("values", "policy", "q"), "model.safetensors", "summary.json"
_CHECKSUMS = "checksums.json"
_DATA = [_MODEL, *(f"{name}.parquet" for name in _TABLES)]
FILES = [_SUMMARY, _CHECKSUMS, *_DATA, *(f"{name}.csv" for name in _TABLES)]


def holds_fit(folder: Path) -> bool:
    """Whether a fit was saved here, even if some of its files are lost."""
    return any((folder / name).is_file() for name in (_CHECKSUMS, *_DATA))


def write(folder: Path, fit: Mapping[str, Any]) -> None:
    """Write a fit's fields, or nothing."""
    require_room(folder, FILES)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "values.csv").touch(exist_ok=False)  # of two fits at once, one gets here
    except OSError as error:
        raise unwritable(folder, error) from error
    try:
        for name in _TABLES:
            if fit[name] is not None:
                _write_table(fit[name], folder / name)
        if fit["outcomes"] is not None:
            write_atomically(folder / _MODEL, safetensors.numpy.save(fit["outcomes"]))
        # The summary names the checksums, so that losing them does not turn the checks off.
        summary = json.dumps(fit["summary"] | {"checksums": _CHECKSUMS}, indent=2).encode()
        sums = {name: _checksum(folder / name) for name in _DATA if (folder / name).exists()}
        sums[_SUMMARY] = _summary_checksum(json.loads(summary))
        write_atomically(folder / _CHECKSUMS, json.dumps(sums, indent=2).encode())
        write_atomically(folder / _SUMMARY, summary)
    except BaseException as error:
        for name in FILES:
            (folder / name).unlink(missing_ok=True)
        if isinstance(error, OSError | duckdb.IOException):
            raise unwritable(folder, error) from error
        raise


def read(folder: Path) -> dict[str, Any]:
    """A fit's fields. Those that it was saved without are None."""
    summary = _read(folder / _SUMMARY, _read_json)
    if "checksums" in summary or (folder / _CHECKSUMS).exists():
        names = _verified(folder, summary)
    else:
        names = _read(folder / _SUMMARY, lambda _: _saved_without_checksums(summary))
    summary.pop("checksums", None)

    def field(name: str, reader: Callable[[Path], Any]) -> Any:
        return _read(folder / name, reader) if name in names else None

    tables = {name: field(f"{name}.parquet", _read_table) for name in _TABLES}
    return tables | {"summary": summary, "outcomes": field(_MODEL, safetensors.numpy.load_file)}


def _verified(folder: Path, summary: dict[str, Any]) -> list[str]:
    """The fit's data files, each of which has matched its checksum."""
    sums = _read(folder / _CHECKSUMS, _read_json)
    found = {_SUMMARY: _summary_checksum(summary)}
    for name in _DATA:
        if name in sums or (folder / name).exists():
            found[name] = _read(folder / name, _checksum)
    if wrong := [name for name in found | sums if found.get(name) != sums.get(name)]:
        raise UsageError(
            f"In {folder}, {_CHECKSUMS} does not match {', '.join(wrong)}. One of these is "
            "damaged, was edited, or belongs to another fit. Restore it, or fit the log again."
        )
    return list(found)


def _saved_without_checksums(summary: dict[str, Any]) -> list[str]:
    """The data files of a fit from a release that wrote no checksums, as its summary implies."""
    has_model = "start_value" in summary  # the first release saved neither
    saved = {
        "values.parquet": True,
        "policy.parquet": summary["algo"] in ("q_learning", "model_optimum"),
        "q.parquet": has_model and "action_columns" in summary,
        _MODEL: has_model,
    }
    return [name for name in saved if saved[name]]


def _read(path: Path, reader: Callable[[Path], Any]) -> Any:
    try:
        return reader(path)
    except (OSError, ValueError, KeyError, duckdb.Error, safetensors.SafetensorError) as error:
        raise UsageError(
            f"{path} is missing or damaged: {error}. Restore it, or fit the log again."
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := json.loads(path.read_bytes()), dict):
        raise ValueError("it holds no JSON object")
    return content


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _summary_checksum(summary: dict[str, Any]) -> str:
    """Of what it says and not of its bytes, because git may change a text file's line ends."""
    return hashlib.sha256(json.dumps(summary, sort_keys=True).encode()).hexdigest()


def _write_table(table: pd.DataFrame, stem: Path) -> None:
    # Parquet has no type for these labels, such as the intervals that pandas.cut makes.
    foreign = ("interval", "period", "mixed-integer")
    as_text = {name: str for name in table if pd.api.types.infer_dtype(table[name]) in foreign}
    with replacing(stem.with_suffix(".parquet")) as partial, database() as connection:
        connection.from_df(table.astype(as_text)).write_parquet(str(partial.absolute()))
    with replacing(stem.with_suffix(".csv")) as partial:
        write_csv(table, partial)


def _read_table(path: Path) -> pd.DataFrame:
    with database() as connection:
        table = parquet(connection, path).df()
    return table.apply(lambda cells: cells.map(tupled) if cells.dtype.kind == "O" else cells)
