"""Reading a log's rows from a DataFrame or a file."""

import bz2
import glob
import gzip
import io
import json
import lzma
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import duckdb
import numpy as np
import pandas as pd
from tqdm import tqdm

from torchtd.checks import to_numpy
from torchtd.errors import UsageError
from torchtd.files import PathLike
from torchtd.offline.columns import Columns, Found, Layout

Source: TypeAlias = pd.DataFrame | Mapping[str, Any] | PathLike
_MOST_TITLE_ROWS = 100
_UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SEPARATORS = ",", ";", "\t", "|", r"\s+"
# What Excel saves text as, on Windows in each part of the world and on a Mac.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "mac-roman", "gb18030", "big5"]
_ENCODINGS += [f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))]
_CLOSE_CALL = 0.85  # of the likeliest encoding's confidence, from which another one is its rival
_DAMAGE = EOFError, duckdb.Error, zipfile.BadZipFile, lzma.LZMAError


class Rows(NamedTuple):
    """A log's cells. The index of `frame` is each row's place in the source."""

    frame: pd.DataFrame  # at least the columns in `found`
    found: Found
    header: list[Any]
    # Reads any columns, by their places in the header: the first so many rows, or all for None.
    fetch: Callable[[list[int], int | None], list[pd.Series]]
    typed: bool  # whether its text may have been typed by hand
    decimal: str | None  # the likely decimal mark, where the format suggests one
    not_columns: tuple[Any, ...] = ()  # the other entries of a dict or an .npz file


def load(source: Source, columns: Columns, layout: Layout) -> Rows:
    if isinstance(source, Mapping):
        return _from_arrays(source, columns)
    if isinstance(source, pd.DataFrame):
        index = [name for name in source.index.names if name is not None and name not in source]
        return _found_in(source.reset_index(index) if index else source, columns)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"log must be a DataFrame or a file's path, not {type(source).__name__}.")
    if not (path := Path(source).expanduser()).is_file():
        raise UsageError(f"There is no file {path}.")
    try:
        return _READERS.get(_kind(path), _csv)(path, columns, layout)
    except UsageError:
        raise
    except UnicodeError as error:
        raise UsageError(
            f"Cannot decode {path}: {error}. Name its encoding= (--encoding)."
        ) from error
    except (OSError, ValueError, LookupError, *_DAMAGE) as error:
        raise UsageError(f"Cannot read {path}: {str(error).strip()}") from error


def _kind(path: Path) -> str:
    """The suffix, or the one before it if the file is compressed."""
    return (Path(path.stem) if path.suffix.lower() in _UNPACKERS else path).suffix.lower()


def _found_in(frame: pd.DataFrame, columns: Columns, typed: bool = False) -> Rows:
    """The entries of a column of dicts, such as Gymnasium's `info`, count as columns too."""
    frame = frame.reset_index(drop=True)
    header = list(frame.columns)
    labels = {
        c for role in ("state", "action", "next_state") for c in columns.meant_for(role, header)
    }
    for at in np.flatnonzero(frame.dtypes == "O").tolist():
        cells = frame.iloc[:, at].to_numpy()
        kinds = {*map(type, cells[:: len(cells) // 1000 + 1])}
        if any(hasattr(kind, "detach") for kind in kinds):
            frame.isetitem(at, pd.Series(_without_tensors(cells)).array)
        elif dict in kinds and header[at] not in labels:
            entries = pd.DataFrame([cell if type(cell) is dict else {} for cell in cells])
            frame = pd.concat([frame, entries.add_prefix(f"{header[at]}.")], axis="columns")
    return Rows(frame, columns.find(frame), list(frame), partial(_head, frame), typed, ".")


def _head(frame: pd.DataFrame, places: list[int], size: int | None) -> list[pd.Series]:
    return [frame.iloc[:size, at] for at in places]


def _without_tensors(cells: Any) -> list[Any]:
    return [to_numpy(cell).tolist() if hasattr(cell, "detach") else cell for cell in cells]


def _from_arrays(arrays: Mapping[Any, Any], columns: Columns) -> Rows:
    """The entries that are as long as the rewards are columns. A row of a matrix is one label."""
    entries = dict(_flattened(arrays))
    lengths = {name: len(each) for name, each in entries.items() if _is_sequence(each)}
    found = columns.find(entries)
    used = {name: lengths.get(name) for names in found.values() for name in names}
    size = used[found["reward"][0]]
    if size is None or set(used.values()) - {size, None}:
        raise UsageError(f"The log's columns must have one length, a row for each step: {used}.")
    table = {name: _as_cells(entries[name]) for name in lengths if lengths[name] == size}
    frame, others = pd.DataFrame(table), tuple(name for name in entries if name not in table)
    # What `ignore` names need not be a column.
    columns.ignored = [name for name in columns.ignored if name not in others]
    return _found_in(frame, columns)._replace(not_columns=others)


def _flattened(arrays: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """With `info.cut` for {"info": {"cut": …}}. A dict from row numbers to cells is a column."""
    for name, each in arrays.items():
        is_group = isinstance(each, Mapping) and not any(str(key).isdigit() for key in each)
        if is_group and any(map(_is_sequence, each.values())):
            yield from _flattened({f"{name}.{key}": part for key, part in each.items()})
        else:
            yield name, to_numpy(each) if hasattr(each, "detach") else each


def _is_sequence(entry: Any) -> bool:
    return pd.api.types.is_list_like(entry, allow_sets=False) and hasattr(entry, "__len__")


def _as_cells(entry: Any) -> Any:
    if isinstance(entry, list | tuple):
        return (
            _without_tensors(entry)
            if any(hasattr(k, "detach") for k in {*map(type, entry)})
            else entry
        )
    if getattr(entry, "ndim", 1) > 1:
        matrix = np.asarray(entry)
        return matrix.ravel() if matrix.size == len(matrix) else matrix.tolist()
    return entry


def _npz(path: Path, columns: Columns, layout: Layout) -> Rows:
    with np.load(path, allow_pickle=False) as file:
        arrays: dict[str, Any] = dict.fromkeys(file)
        for name in file:
            # NumPy refuses a pickled entry, such as a dict, because reading it could run code.
            try:
                arrays[name] = file[name]
            except ValueError:
                if any(name in columns.meant_for(role, [*file]) for role in columns.roles):
                    raise
        return _from_arrays(arrays, columns)


@contextmanager
def database() -> Iterator[duckdb.DuckDBPyConnection]:
    """A DuckDB that downloads nothing and leaves no files behind."""
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config={**offline, "temp_directory": ""}) as connection:
        connection.execute("SET enable_progress_bar = false")
        yield connection


def parquet(connection: duckdb.DuckDBPyConnection, path: Path) -> duckdb.DuckDBPyRelation:
    # To DuckDB a name is a pattern or a URL, and a folder called a=b is a column.
    return connection.read_parquet(glob.escape(str(path.absolute())), hive_partitioning=False)


def _parquet(path: Path, columns: Columns, layout: Layout) -> Rows:
    """Only the columns that are used are read at once."""
    with database() as connection:
        table, cells = _with_fields(parquet(connection, path)), {}
        found = columns.find(table.columns)
        for name in {name for names in found.values() for name in names}:
            at = table.columns.index(name)
            cell, roles = f"#{at + 1}", [role for role in found if name in found[role]]
            is_label = roles == ["episode"] and "episode" not in columns.marks
            if is_label and table.types[at].id == "varchar":
                # Episodes need only be told apart, and there may be millions.
                cell = f"CASE WHEN trim({cell}) != '' THEN hash(trim({cell})) END"
            cells[name] = _fetch(connection, table.project(f"{cell} AS cell"))
        frame = pd.DataFrame(cells, copy=False)
        return Rows(frame, found, table.columns, partial(_parquet_columns, path), False, ".")


def _with_fields(table: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
    """With a column such as `info.cut` for each field of a struct."""
    fields = [
        duckdb.FunctionExpression(
            "struct_extract", duckdb.SQLExpression(f"#{at + 1}"), duckdb.ConstantExpression(field)
        ).alias(f"{table.columns[at]}.{field}")
        for at, kind in enumerate(table.types)
        if kind.id == "struct"
        for field, _ in kind.children
    ]
    return table.select(duckdb.StarExpression(), *fields) if fields else table


def _parquet_columns(path: Path, places: list[int], size: int | None) -> list[pd.Series]:
    with database() as connection:
        table = _with_fields(parquet(connection, path))
        if size is None:
            whole = [(table.project(f"#{at + 1} AS cell"), table.columns[at]) for at in places]
            return [_fetch(connection, column).rename(name) for column, name in whole]
        head = table.project(", ".join(f"#{at + 1}" for at in places)).limit(size).df()
        return _head(head, list(range(len(places))), None)


def _fetch(connection: duckdb.DuckDBPyConnection, column: duckdb.DuckDBPyRelation) -> pd.Series:
    """Text arrives as categories, so that a cell does not become a Python object.

    Lists go as text too, and decimals, because a float would merge long labels.
    """
    if column.types[0].id in ("varchar", "list", "array", "struct", "decimal"):
        column.create_view("cells")
        labels = "SELECT DISTINCT cell::VARCHAR FROM cells WHERE cell NOTNULL"
        connection.execute(f"CREATE OR REPLACE TYPE label AS ENUM ({labels})")
        column = connection.sql("SELECT cell::VARCHAR::label AS cell FROM cells")
    return column.df()["cell"]


def _excel(path: Path, columns: Columns, layout: Layout) -> Rows:
    from python_calamine import CalamineError

    form: dict[str, Any] = {"header": None, "dtype": object, "keep_default_na": False}
    chosen = [layout["sheet"]] if layout.get("sheet") else None
    try:
        sheets = pd.read_excel(path, chosen, engine="calamine", **form)
    except CalamineError as error:
        raise ValueError(error) from error
    tops = {name: sheet.head(_MOST_TITLE_ROWS).to_numpy() for name, sheet in sheets.items()}
    scores = {name: [*map(columns.recognised, top)] or [0] for name, top in tops.items()}
    name, *others = sorted(sheets, key=lambda name: -max(scores[name]))
    if others and max(scores[others[0]]) == max(scores[name]) > 1:
        raise UsageError(
            f"The log could be sheet {name!r} or {others[0]!r}. Name its sheet= (--sheet)."
        )
    if sheets[name].empty:
        raise UsageError(f"{path} is empty. Give it a header, and a row for each step.")
    at = int(np.argmax(scores[name]))
    frame = sheets[name].iloc[at + 1 :].set_axis(tops[name][at], axis="columns")
    return _found_in(frame.infer_objects(), columns, typed=True)


def _text(path: Path, layout: Layout) -> tuple[io.TextIOWrapper, list[str]]:
    """The text, and the encodings that are nearly as likely as the one that it is read in."""
    import chardet

    with _UNPACKERS.get(path.suffix.lower(), open)(path, "rb") as file:
        content = file.read()
    if encoding := layout.get("encoding"):
        return io.TextIOWrapper(io.BytesIO(content), encoding), []
    best, *rest = chardet.detect_all(
        content, ignore_threshold=True, max_bytes=len(content) + 1, include_encodings=_ENCODINGS
    )
    close = [each for each in rest if each["confidence"] >= _CLOSE_CALL * best["confidence"]]
    text = io.TextIOWrapper(io.BytesIO(content), best["encoding"] or "utf-8")
    return text, [each["encoding"] for each in close if each["encoding"] and not content.isascii()]


def _require_one_spelling(rows: Rows, encoding: str, rivals: list[str]) -> Rows:
    """Refuse a file in which a state or an action is spelled otherwise in a rival encoding."""
    for rival, name in product(rivals, rows.found.get("state", []) + rows.found.get("action", [])):
        for label in map(str, rows.frame[name].astype(str).unique()):
            if (other := label.encode(encoding).decode(rival, "replace")) != label:
                raise UsageError(
                    f"The file does not say what its encoding is. Give encoding={encoding!r} "
                    f"(--encoding) if it has the label {label!r}, or {rival!r} for {other!r}."
                )
    return rows


def _json(path: Path, columns: Columns, layout: Layout) -> Rows:
    text = _text(path, layout)[0].read()
    if not text.startswith("[") and (_kind(path) != ".json" or "}\n{" in text):
        text = "[" + ",\n".join(filter(str.strip, text.split("\n"))) + "]"
    content = json.loads(text)
    if isinstance(content, dict):
        rows = _from_arrays(content, columns)
    else:
        rows = _found_in(pd.DataFrame(content), columns)
    return rows._replace(typed=True)


def _csv(path: Path, columns: Columns, layout: Layout) -> Rows:
    text, rivals = _text(path, layout)
    # Title rows can look like anything, so only the names can mark the header and its separator.
    top = list(islice(text, _MOST_TITLE_ROWS))
    if not any(line.strip() for line in top):
        raise UsageError(f"{path} is empty. Give it a header, and a row for each step.")

    def score(choice: tuple[int, str]) -> tuple[int, bool]:
        at, separator = choice
        cells = top[at].split(None if len(separator) > 1 else separator)
        # Any sentence has spaces, so they separate only a line that has no other separator.
        likely = len(cells) > 1 and (len(separator) == 1 or not set(top[at]) & set(_SEPARATORS))
        return likely * columns.recognised(cells), likely

    at, separator = max(product(range(len(top)), _SEPARATORS), key=score)
    form: dict[str, Any] = {"sep": separator, "header": None, "skipinitialspace": True}
    form |= {"keep_default_na": False, "na_values": [""]}
    first = io.StringIO(top[at].lstrip("# "))  # NumPy writes a header as a comment
    header = pd.read_csv(first, dtype=str, **form).iloc[0].fillna("").str.strip().tolist()
    found = columns.find(header)

    # Labels stay text. Only where commas separate cells is a point sure to be a decimal mark.
    decimal = "." if separator in (",", r"\s+") and layout.get("decimal") != "," else None
    as_text = [role for role in found if not (decimal and role in ("reward", "propensity"))]
    dtype = {header.index(name): object for role in as_text for name in found[role]}
    size = text.seek(0, io.SEEK_END)
    text.seek(0)
    for _ in range(at + 1):
        text.readline()
    progress: dict[str, Any] = {"desc": "reading", "disable": None, "leave": False, "delay": 1}
    with tqdm.wrapattr(text, "read", size, **progress) as watched:
        # One column more than the header has shows a row that is too long.
        frame = pd.read_csv(watched, names=range(len(header) + 1), dtype=dtype, **form)
    if (long := frame.pop(len(header)).notna()).any() or not isinstance(frame.index, pd.RangeIndex):
        raise UsageError(
            f"Row {long.argmax() + 1} of {path} has more cells than the header. Put quotes around "
            "a cell that holds the separator."
        )
    frame = frame.set_axis(header, axis="columns")
    rows = Rows(frame, found, header, partial(_head, frame), True, decimal)
    return _require_one_spelling(rows, text.encoding, rivals)


_READERS = {".npz": _npz, ".parquet": _parquet, ".pq": _parquet}
_READERS |= dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], _excel)
_READERS |= dict.fromkeys([".jsonl", ".ndjson", ".json"], _json)
