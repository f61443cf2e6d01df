"""A run's folder. Everything in it is JSON or safetensors, so reading it never runs code."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors
import safetensors.numpy
import torch

from torchtd.checks import to_numpy
from torchtd.errors import UsageError
from torchtd.files import PathLike, clear_partial_files, replacing, sync_names, unwritable

FORMAT = 3
SETTINGS, SUMMARY = "settings.json", "summary.json"
INPUTS, RESULTS, CHECKPOINT = (
    f"{name}.safetensors" for name in ("inputs", "results", "checkpoint")
)


class Folder:
    """Each tensor file names the settings it belongs to, and carries a checksum."""

    def __init__(self, path: PathLike) -> None:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"A run's folder is given by its path, not by {path!r}.")
        self.path = Path(os.path.expanduser(path))
        self.record: dict[str, Any] = {}  # settings.json, once it is read or written
        self.formats: dict[str, int] = {}  # of the tensor files that have been read
        self._owner = ""

    def __contains__(self, name: str) -> bool:
        return (self.path / name).exists()

    @contextmanager
    def writing(self, new: bool) -> Iterator["Folder"]:
        """Keep other processes out. A `new` run also refuses a folder that holds one."""
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if new:
                self._require_unused()
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"Another process is writing to {self.path}.") from None
        except OSError as error:
            raise unwritable(self.path, error) from error
        try:
            if new:
                self._require_unused()  # again, now that nobody else can start one
            clear_partial_files(self.path)
            yield self
        finally:
            sync_names(self.path)
            lock.release()

    def _require_unused(self) -> None:
        taken = [name for name in (SETTINGS, SUMMARY, RESULTS, CHECKPOINT) if name in self]
        if taken or any(self.path.glob("*.tfevents.*")):
            raise UsageError(
                f"{self.path} already holds a run. Choose another folder, or continue that run "
                "with resume."
            )

    def write_settings(self, kind: str, record: dict[str, Any], arrays: Mapping[str, Any]) -> None:
        self._adopt(kind, record)
        self.write_tensors(INPUTS, arrays)
        self.write_json(SETTINGS, self.record)

    def write_cell_settings(self, record: dict[str, Any], sweep: "Folder") -> None:
        """For a run inside a sweep's folder. Its arrays are among the sweep's inputs."""
        self._adopt("run", record | {"sweep": sweep._owner})
        self.write_json(SETTINGS, self.record)
        (self.path / INPUTS).unlink(missing_ok=True)  # format 1 had a copy in each cell

    def _adopt(self, kind: str, record: dict[str, Any]) -> None:
        self.record = {"program": "torchtd", "format": FORMAT, "kind": kind, **record}
        self._owner = _digest(self.record)

    def read_record(self) -> dict[str, Any]:
        """What settings.json holds. Tensor files are then checked against it."""
        path = self.path / SETTINGS
        if not path.is_file():
            raise UsageError(f"{self.path} is not a run's folder: it has no {SETTINGS}.")
        try:
            record = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(f"{path} is damaged: {error}.") from error
        _check_origin(path, record)
        self.record, self._owner = record, _digest(record)
        return record

    def read_settings(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The record, and the arrays that it refers to."""
        record, holder = self.read_record(), self
        if "sweep" in record:
            holder = Folder(self.path if INPUTS in self else self.path.resolve().parent)
            holder._owner = record["sweep"]
            if INPUTS not in holder:
                raise UsageError(
                    f"{self.path} is a cell of a sweep, whose model is in the sweep's folder. "
                    f"Copy {INPUTS} from there into this one."
                )
        return record, {name: each.numpy() for name, each in holder.read_tensors(INPUTS)[0].items()}

    def write_json(self, name: str, content: Any) -> None:
        with self._saving(name) as partial:
            partial.write_bytes(json.dumps(content, indent=1).encode() + b"\n")

    def write_tensors(self, name: str, tensors: Mapping[str, Any], notes: Any = None) -> None:
        arrays = {key: np.ascontiguousarray(to_numpy(each)) for key, each in tensors.items()}
        header = {"program": "torchtd", "format": FORMAT, "owner": self._owner, "notes": notes}
        header["checksum"] = _checksum(arrays, notes)
        with self._saving(name, apart=True) as partial:  # it writes a temporary file of its own
            safetensors.numpy.save_file(arrays, partial, {"torchtd": json.dumps(header)})
            with suppress(OSError):  # some mounts refuse
                partial.chmod(self.path.stat().st_mode & 0o666)  # safetensors makes it private

    def read_tensors(self, name: str) -> tuple[dict[str, torch.Tensor], Any]:
        """The tensors, on the CPU, and the notes that were written with them."""
        path = self.path / name
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = json.loads((file.metadata() or {}).get("torchtd", "null"))
                _check_origin(path, header)
                arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (OSError, json.JSONDecodeError, safetensors.SafetensorError) as error:
            raise UsageError(f"{path} is missing or damaged: {error}.") from error
        if header.get("checksum") != _checksum(arrays, header.get("notes")):
            raise UsageError(f"{path} is damaged: its contents do not match their checksum.")
        if header.get("owner") != self._owner:
            raise UsageError(f"{path} belongs to another run, or {SETTINGS} has been edited.")
        self.formats[name] = header["format"]
        return {key: torch.from_numpy(array) for key, array in arrays.items()}, header["notes"]

    @contextmanager
    def _saving(self, name: str, apart: bool = False) -> Iterator[Path]:
        """Names are synced by checkpoints, and once when the writing ends."""
        try:
            with replacing(self.path / name, sync_name=False, apart=apart) as partial:
                yield partial
        except (OSError, safetensors.SafetensorError) as error:
            raise CannotSave(
                f"Cannot write {self.path / name}: {error}. What was saved before is intact."
            ) from error


class CannotSave(UsageError):
    """The disk is full, say."""


def _check_origin(path: Path, record: Any) -> None:
    if not isinstance(record, dict) or record.get("program") != "torchtd":
        raise UsageError(f"{path} was not written by torchtd.")
    if record.get("format") not in range(1, FORMAT + 1):
        raise UsageError(
            f"{path} has format {record.get('format')}, and this torchtd reads up to {FORMAT}. "
            "It comes from a newer release: upgrade torchtd."
        )


def _digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _checksum(arrays: dict[str, np.ndarray], notes: Any) -> int:
    checksum = zlib.crc32(json.dumps(notes).encode())
    for key, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{key}{array.dtype}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.data, checksum)
    return checksum
