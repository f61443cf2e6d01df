"""Writing files so that a crash, a full disk or a second run destroys nothing."""

import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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
