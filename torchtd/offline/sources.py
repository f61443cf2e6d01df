"""Finding a log's columns in a DataFrame, a CSV file or a Parquet file."""

import glob
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd

from torchtd.errors import UsageError

Names = str | Sequence[str]
Found = dict[str, list[Any]]  # each role's columns, by the log's own names
_MOST_TITLE_ROWS = 100


@dataclass(frozen=True)
class Columns:
    """The user's name for each column. None stands for one that is used if it is there."""

    episode: Names
    state: Names
    action: Names | None  # None where actions are not needed
    reward: str
    next_state: Names | None
    terminated: str
    truncated: str | None

    def named_in(self, row: list[Any]) -> int:
        """How many of these columns `row` has the names of."""
        names = (name for given in vars(self).values() for name in _listed(given or ()))
        return sum(bool(_matches(name, row)) for name in names)

    def find(self, header: Iterable[Hashable]) -> Found:
        header = list(header)
        asked = {role: _listed(names) for role, names in vars(self).items() if names is not None}
        asked = {"episode": [], "state": [], "reward": [], "terminated": []} | asked
        guesses = [
            ("next_state", [f"next_{name}" for name in asked["state"]]),
            ("next_state", ["next_state"] if len(asked["state"]) == 1 else []),
            ("truncated", ["truncated"]),
        ]
        for role, names in guesses:
            if any(_matches(name, header) for name in names):
                asked.setdefault(role, names)
        for role, names in asked.items():
            sizes = {
                "next_state": len(asked["state"]),
                "reward": 1,
                "terminated": 1,
                "truncated": 1,
            }
            if len(set(names)) < len(names):
                raise UsageError(f"{role} names a column twice: {names}.")
            if len(names) != (size := sizes.get(role, len(names) or 1)):
                raise UsageError(f"{role} must name {size} column(s); got {names}.")
        return {role: [_one(role, name, header) for name in asked[role]] for role in asked}


def _listed(names: Any) -> list[Any]:
    return list(names) if pd.api.types.is_list_like(names) else [names]


def _matches(name: Hashable, header: list[Hashable]) -> list[Hashable]:
    def plain(text: Hashable) -> str:
        return str(text).strip().casefold().replace(" ", "_").replace("-", "_")

    exact = [column for column in header if column == name]
    return exact or [column for column in header if plain(column) == plain(name)]


def _one(role: str, name: Hashable, header: list[Hashable]) -> Hashable:
    matches = _matches(name, header)
    if len(matches) > 1:
        raise UsageError(f"The log has {len(matches)} columns named {name!r}; rename all but one.")
    if not matches and len(header) == 1:
        raise UsageError(
            f"The log has no column {name!r}: it reads as the one column {header[0]!r}. In a CSV "
            "file, give every line that is not wholly empty as many cells as the header."
        )
    if not matches:
        raise UsageError(
            f"The log has no column {name!r}; its columns are {', '.join(map(repr, header))}. "
            f"Name the right one with {role}= (--{role.replace('_', '-')})."
        )
    return matches[0]


@contextmanager
def database() -> Iterator[duckdb.DuckDBPyConnection]:
    """A DuckDB that downloads nothing and leaves no files behind."""
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config={**offline, "temp_directory": ""}) as connection:
        connection.execute("SET enable_progress_bar = false")
        yield connection


def load(source: Any, columns: Columns) -> tuple[pd.DataFrame, Found]:
    """The log's rows, in order, and which of its columns play each role."""
    if isinstance(source, pd.DataFrame):
        return source, columns.find(source.columns)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            f"log must be a DataFrame or a CSV or Parquet file's path, not {type(source).__name__}."
        )
    if not os.path.isfile(source):
        raise UsageError(f"There is no file {source}. Give the path of a CSV or Parquet file.")
    try:
        with database() as connection:
            table, header = _open(connection, Path(source), columns)
            found = columns.find(header)
            return _fetch(connection, table, header, found), found
    except duckdb.Error as error:
        cause = str(error).split("Possible")[0].split("The search space")[0].strip()
        raise UsageError(
            f"Cannot read {source} as Parquet, or as UTF-8 CSV with one kind of line end and rows "
            f"of one length. {cause}"
        ) from error


def _open(
    connection: duckdb.DuckDBPyConnection, path: Path, columns: Columns
) -> tuple[duckdb.DuckDBPyRelation, list[Any]]:
    """The rows below the header, and the header."""
    # To DuckDB a name is a pattern or a URL, and a folder called a=b is a column.
    name = glob.escape(str(path.absolute()))
    if path.suffix.lower() in (".parquet", ".pq"):
        table = connection.read_parquet(name, hive_partitioning=False)
        return table, table.columns
    readings = [_read_csv(connection, name, None, columns)]
    # DuckDB takes the separator that gives the most cells, which labels like (1, 2, 3) mislead.
    for separator in "" if columns.named_in(readings[0][1]) else "\t;":
        with suppress(duckdb.Error):
            readings.append(_read_csv(connection, name, separator, columns))
    table, header = max(readings, key=lambda reading: columns.named_in(reading[1]))
    if not header:
        raise UsageError(f"{path} is empty. Give it a header, and a row for each step.")
    return table, header


def _read_csv(
    connection: duckdb.DuckDBPyConnection, name: str, separator: str | None, columns: Columns
) -> tuple[duckdb.DuckDBPyRelation, list[Any]]:
    form: dict[str, Any] = {"sep": separator, "quotechar": '"', "escapechar": '"', "comment": ""}
    table = connection.read_csv(
        name, header=False, all_varchar=True, hive_partitioning=False, **form
    )
    # A spreadsheet pads its title rows to full width, so only the names can mark the header.
    top = [[cell or "" for cell in row] for row in table.limit(_MOST_TITLE_ROWS).fetchall()] or [[]]
    header = max(top, key=columns.named_in)
    return table.limit(2**60, top.index(header) + 1), header


def _fetch(
    connection: duckdb.DuckDBPyConnection,
    table: duckdb.DuckDBPyRelation,
    header: list[Any],
    found: Found,
) -> pd.DataFrame:
    """Text arrives as categories or as numbers, so that no cell becomes a Python object."""
    names = list(dict.fromkeys(name for role in found.values() for name in role))
    positions = [header.index(name) + 1 for name in names]
    # Spaces around a column's name show that its cells are padded too, as in "a, b, c".
    padded = {at for at in positions if header[at - 1] != header[at - 1].strip()}
    padded &= {at for at in positions if table.types[at - 1].id == "varchar"}
    cells = (f"{'trim' if at in padded else ''}(#{at}) AS c{at}" for at in positions)
    table.project(", ".join(cells)).create("log")
    fetched = {}
    for name, at in zip(names, positions, strict=True):
        roles = {role for role in found if name in found[role]}
        # Decimals go as text because a float would merge long labels.
        if table.types[at - 1].id not in ("varchar", "list", "array", "struct", "decimal"):
            fetched[name] = _column(connection, f"c{at}")
            continue
        text = f"nullif(c{at}::VARCHAR, '')"
        finite = f"isfinite(TRY_CAST({text} AS DOUBLE))"
        words = f"FROM log WHERE {text} NOTNULL AND {finite} IS NOT true LIMIT 1"
        if roles == {"reward"} and not connection.sql(words).fetchall():
            fetched[name] = _column(connection, f"{text}::DOUBLE")
        else:
            fetched[name] = _categories(connection, text, named=roles != {"episode"})
    return pd.DataFrame(fetched, copy=False)


def _column(connection: duckdb.DuckDBPyConnection, cell: str, table: str = "log") -> pd.Series:
    return connection.sql(f"SELECT {cell} FROM {table}").df().iloc[:, 0]


def _categories(connection: duckdb.DuckDBPyConnection, text: str, named: bool) -> pd.Categorical:
    """A column of text. Unless they are to be `named`, its distinct cells are only numbered."""
    distinct = f"SELECT DISTINCT {text} AS label FROM log WHERE {text} NOTNULL"
    connection.execute(f"CREATE OR REPLACE TABLE labels AS {distinct}")
    places = "log.rowid::INT AS place, coalesce(labels.rowid, -1)::INT AS code"
    joined = connection.sql(
        f"SELECT {places} FROM log LEFT JOIN labels ON {text} = label"
    ).fetchnumpy()
    codes = np.empty(len(joined["place"]), np.int32)
    codes[joined["place"]] = joined["code"]
    labels = _column(connection, "label", "labels") if named else range(codes.max(initial=0) + 1)
    return pd.Categorical.from_codes(codes, labels)
