"""Writing files safely: nothing is lost to a crash or a second run, and text stays text."""

import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchtd.errors import UsageError

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]

_FORMULA = re.compile(r"'*([\t\r]|\s*[=+\-@])")
_NUMBER = re.compile(r" *[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)? *")


@contextmanager
def replacing(
    path: Path, *, sync_name: bool = True, apart: bool = False, new: bool = False
) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` once it is whole and on the disk.

    Without `sync_name`, call `sync_names` afterwards. `apart` puts the path in a temporary folder,
    for a writer that makes other files beside it. With `new`, a file that is there raises an error.
    """
    scratch = partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        if apart:
            scratch.mkdir()
            partial = scratch / path.name
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        if new:
            path.touch(exist_ok=False)  # of two writers, only one gets past this
        partial.replace(path)
    finally:
        _remove(scratch)
    if sync_name:
        sync_names(path.parent)


@contextmanager
def creating(path: PathLike) -> Iterator[Path]:
    """As `replacing`, for a file that the user names. No existing file is touched."""
    path = unused_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, new=True) as partial:
            yield partial
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror or error}.") from error


def unused_path(path: PathLike) -> Path:
    """`path`, if nothing is there. Ask before any long work whose result is to go there."""
    if os.path.lexists(path := Path(path).expanduser()):
        raise UsageError(f"{path} already exists. Choose another name, or delete it first.")
    return path


def sync_names(folder: Path) -> None:
    """Make the renames in a folder outlast a power cut."""
    with suppress(OSError):  # Windows and some mounts cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def clear_partial_files(folder: Path) -> None:
    """Remove what `replacing` left behind in a process that was killed."""
    for leftover in folder.glob(".*.partial"):
        _remove(leftover)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def new_folder(label: str) -> Path:
    """A path under runs/ that nothing else has, named by the time and by `label`."""
    return Path(
        "runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{plain_name(label)}-{uuid.uuid4().hex[:4]}"
    )


def plain_name(text: str) -> str:
    """`text` in letters that are safe in a file's name and in a command."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("_.")[:100]


def require_room(folder: Path, names: Iterable[str]) -> None:
    """Refuse a folder that cannot be written, or that already holds one of these files."""
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise UsageError(f"{folder} already holds {taken[0]}. Choose another folder for out.")
    nearest = next(filter(os.path.lexists, (folder, *folder.absolute().parents)))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise unwritable(folder, error) from error


def unwritable(folder: Path, error: Exception) -> UsageError:
    cause = getattr(error, "strerror", None) or error
    return UsageError(f"Cannot write to {folder}: {cause}. Choose another folder for out.")


def spreadsheet_safe(cell: Any) -> Any:
    """A CSV cell that no spreadsheet will take for a formula. Numbers stay as they are."""
    risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell


def from_spreadsheet(cell: Any) -> Any:
    """The cell that `spreadsheet_safe` was given."""
    return cell[1:] if isinstance(cell, str) and spreadsheet_safe(cell[1:]) == cell else cell


def write_csv(table: "pd.DataFrame", path: Path) -> None:
    """With text that stays text, in a spreadsheet too."""
    safe = table.apply(lambda own: own.map(spreadsheet_safe) if own.dtype.kind == "O" else own)
    # With both line ends in use, a label that holds either is quoted.
    safe.rename(columns=spreadsheet_safe).to_csv(path, index=False, lineterminator="\r\n")


def export_csv(table: "pd.DataFrame", path: PathLike) -> None:
    """`write_csv`, to a new file."""
    with creating(path) as partial:
        write_csv(table, partial)
