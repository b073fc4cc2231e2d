"""A results folder while a command writes to it: locked, appended to record by record, and resumable."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from framecost.bench.records.files import append_to_file, replace_file
from framecost.bench.records.record import Record
from framecost.bench.records.store import RESULTS, UNFINISHED, line_of, read_drafts, read_lines, require_writable
from framecost.errors import InputError

REPLACED = "replaced.jsonl"
_LOCK = ".lock"


class FolderInUse(InputError):
    pass


class NotSaved(InputError):
    """Records could not be written. The journal still has them in memory."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep every other command out of a folder. The system releases the lock however the process ends."""
    require_writable(folder)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    # Locking empties the file, and one with contents is someone else's.
    is_taken = (folder / _LOCK).is_dir() or ((folder / _LOCK).exists() and (folder / _LOCK).stat().st_size)
    lock = FileLock(folder / (f"{_LOCK}-framecost" if is_taken else _LOCK))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise FolderInUse(f"Another framecost is writing to {folder}. Wait for it, or choose another --out.") from None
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


def _require_ours(file: Path) -> None:
    """Refuse a file that only shares a name with one of the journal's. Every record of ours starts alike."""
    lines = file.read_bytes().splitlines() if file.exists() else []
    was_cut_off = (line.startswith(b'{"model":"') and not line.endswith(b"}") for line in lines if line.strip())
    if not all(was_cut_off) and not any(b'"format"' in line and b'"machine"' in line for line in lines):
        raise InputError(f"{file} holds no record of framecost's, and would be changed. Choose another --out.")


class Journal:
    """The finished records of a locked folder, and the drafts of its unfinished ones. Nothing is ever deleted:
    what must go is moved to replaced.jsonl. Without a folder, it keeps records in memory alone."""

    def __init__(self, folder: Path | None, warn: Callable[[str], None]) -> None:
        self.folder, self.warn = folder, warn
        for file in (folder / name for name in (RESULTS, UNFINISHED, REPLACED) if folder):
            _require_ours(file)
        self._lines = read_lines(folder / RESULTS, warn) if folder and (folder / RESULTS).exists() else []
        self.records = [record for _, record in self._lines if record]
        self.drafts = read_drafts(folder) if folder else {}
        # Whether the results are newer than the folder's report.
        self.changed = bool(self.drafts)
        self._keeps_drafts = True

    @property
    def last_round(self) -> int:
        return max((record.round or 0 for record in (*self.records, *self.drafts.values())), default=0)

    def refuse(self, *, overwritable: bool) -> InputError:
        fix = "Choose another --out, or add --overwrite" if overwritable else "Choose another --out"
        return InputError(f"{self.folder} already holds other results. {fix}.")

    def require_only(self, kind: str) -> None:
        """Refuse a folder with any other kind of results, for a command that replaces its own kind unasked."""
        if any(record.run.kind != kind for record in self.records):
            raise self.refuse(overwritable=False)

    def set_aside(self, outdated: Callable[[Record], bool]) -> int:
        """Move outdated records and damaged lines to replaced.jsonl, and say how many records went."""
        stay = [record is not None and not outdated(record) for _, record in self._lines]
        moved = b"".join(line + b"\n" for (line, _), stays in zip(self._lines, stay, strict=True) if not stays)
        if moved and self.folder:
            append_to_file(self.folder / REPLACED, moved)
            self.changed = True
        before = len(self.records)
        self._rewrite([entry for entry, stays in zip(self._lines, stay, strict=True) if stays])
        return before - len(self.records)

    def put_in_order(self, keys: Sequence[str]) -> None:
        positions: dict[str | None, int] = {key: position for position, key in enumerate(keys)}
        self._rewrite(sorted(self._lines, key=lambda entry: positions.get(entry[1].key, -1) if entry[1] else -1))

    def amend(self, changes: Sequence[tuple[Record, Mapping[str, Any]]]) -> None:
        """Change some fields of these records. Each line keeps the rest, even what this release does not know."""
        new = {id(old): fields for old, fields in changes if any(getattr(old, k) != v for k, v in fields.items())}

        def amended(line: bytes, record: Record | None) -> tuple[bytes, Record | None]:
            if record is None or id(record) not in new:
                return line, record
            text = json.dumps(json.loads(line) | new[id(record)], separators=(",", ":"))
            return text.encode(), record.but(**new[id(record)])

        if new:
            self._rewrite([amended(*entry) for entry in self._lines])
            self.changed = True

    def _rewrite(self, lines: list[tuple[bytes, Record | None]]) -> None:
        # This also restores a last newline that an editor dropped.
        data = b"".join(line + b"\n" for line, _ in lines)
        if self.folder and self._lines and data != (self.folder / RESULTS).read_bytes():
            replace_file(self.folder / RESULTS, data)
        self._lines, self.records = lines, [record for _, record in lines if record]

    def add(self, records: Sequence[Record]) -> None:
        lines, safe = list(map(line_of, records)), len(self.records)
        self.records += records
        self._lines += zip(map(bytes.rstrip, lines), records, strict=True)
        if not (self.folder and records):
            return
        self.changed = True
        try:
            append_to_file(self.folder / RESULTS, b"".join(lines))
        except OSError as error:
            raise NotSaved(
                f"Cannot write to {self.folder / RESULTS}: {error.strerror}. Its {safe} records are safe. "
                "Free some space, and the same command carries on."
            ) from None

    def replace(self, old: Sequence[Record], new: Sequence[Record]) -> None:
        self.set_aside(lambda record: any(record is each for each in old))
        self.add(new)

    def replace_all(self, records: Sequence[Record]) -> None:
        """Set every record aside for these, for a command whose records all come at once."""
        self.set_aside(lambda record: True)
        self.keep_drafts([])
        self.add(records)

    def add_drafts(self, drafts: Sequence[Record]) -> None:
        self.drafts |= {draft.key: draft for draft in drafts}
        try:
            if self.folder and drafts and self._keeps_drafts:
                append_to_file(self.folder / UNFINISHED, b"".join(map(line_of, drafts)))
        except OSError as error:  # the measurement is still worth finishing, and printing
            self._keeps_drafts = False
            self.warn(f"Unfinished cases cannot be kept in {self.folder}: {error.strerror}.")

    def keep_drafts(self, keys: Iterable[str]) -> None:
        """Keep these drafts, and set aside any other that holds a measurement of an unfinished case."""
        kept = {key: self.drafts.pop(key) for key in keys if key in self.drafts}
        finished = {record.key for record in self.records}
        moved = [draft for key, draft in self.drafts.items() if draft.finished_stages and key not in finished]
        if self.folder and moved:
            append_to_file(self.folder / REPLACED, b"".join(map(line_of, moved)))
        if self.folder and kept:
            replace_file(self.folder / UNFINISHED, b"".join(map(line_of, kept.values())))
        elif self.folder:
            (self.folder / UNFINISHED).unlink(missing_ok=True)
        self.drafts = dict(kept.items())

    @contextmanager
    def undone_if_refused(self) -> Iterator[None]:
        """Put the folder back as it was, if the request turns out to be wrong before any case has succeeded."""
        files = [self.folder / name for name in (REPLACED, UNFINISHED, RESULTS)] if self.folder else []
        before = {file: file.read_bytes() if file.exists() else None for file in files}
        earlier = list(self.records)
        try:
            yield
        except NotSaved:
            raise
        except InputError:
            known = set(map(id, earlier))
            if all(id(record) in known or record.status != "ok" for record in self.records):
                for file, data in reversed(before.items()):
                    file.unlink(missing_ok=True) if data is None else replace_file(file, data)
            raise
