"""A sweep's results folder: locked, appended to record by record, and resumable."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from framecost.bench.records.record import Record
from framecost.bench.records.store import RESULTS, read_lines, replace_file
from framecost.errors import InputError

REPLACED = "replaced.jsonl"
_LOCK = ".lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system releases the lock however the process ends."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another framecost is writing to {folder}. Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        # A refused command leaves nothing behind.
        if created and [path.name for path in folder.iterdir()] == [_LOCK]:
            with suppress(OSError):
                (folder / _LOCK).unlink()
                for path in created:
                    path.rmdir()
        lock.release()


def _append(path: Path, data: bytes) -> None:
    """All of it reaches the disk, or none."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise


class Journal:
    """Use it while the folder is locked."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self.path = folder / RESULTS
        self._lines = read_lines(self.path, warn) if self.path.exists() else []
        self.records = [record for _, record in self._lines if record]
        self.last_round = max((record.round or 0 for record in self.records), default=0)
        if any(record.run.kind != "sweep" for record in self.records):
            raise InputError(f"{folder} holds another command's results. Choose another --out.")

    def set_aside(self, outdated: Callable[[Record], bool]) -> int:
        """Move outdated records and damaged lines to replaced.jsonl, and say how many records went."""
        stay = [record is not None and not outdated(record) for _, record in self._lines]
        kept = b"".join(line + b"\n" for (line, _), stays in zip(self._lines, stay, strict=True) if stays)
        moved = b"".join(line + b"\n" for (line, _), stays in zip(self._lines, stay, strict=True) if not stays)
        if moved:
            _append(self.path.with_name(REPLACED), moved)
        # This also restores a last newline that an editor dropped.
        if self._lines and kept != self.path.read_bytes():
            replace_file(self.path, kept)
        self._lines = [entry for entry, stays in zip(self._lines, stay, strict=True) if stays]
        before, self.records = len(self.records), [record for _, record in self._lines if record]
        return before - len(self.records)

    def add(self, record: Record) -> None:
        line = record.model_dump_json().encode()
        try:
            _append(self.path, line + b"\n")
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Its {len(self.records)} records are safe. "
                "Free some space, and the same command carries on."
            ) from None
        self.records.append(record)
        self._lines.append((line, record))
        self.last_round = max(self.last_round, record.round or 0)
