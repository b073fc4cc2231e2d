"""A results folder while a command writes to it: locked, appended to record by record, and resumable."""

import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from framecost.bench.records.files import append_to_file, replace_file
from framecost.bench.records.measurements import Supplied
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


class Drafts:
    """The latest state of each case that a command has begun and not finished, by its key."""

    def __init__(self, folder: Path | None, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn
        self._can_write = True
        self.by_key = read_drafts(folder) if folder else {}

    def save(self, drafts: Sequence[Record]) -> None:
        self.by_key |= {draft.key: draft for draft in drafts}
        if not (self._folder and drafts and self._can_write):
            return
        try:
            append_to_file(self._folder / UNFINISHED, b"".join(map(line_of, drafts)))
        except OSError as error:
            # The measurement is still worth finishing and printing.
            self._can_write = False
            self._warn(f"Unfinished cases cannot be kept in {self._folder}: {error.strerror}.")

    def keep_only(self, kept: Sequence[Record], finished_keys: Container[str | None]) -> None:
        """Drop all other drafts. One with a measurement that no finished row has goes to replaced.jsonl."""
        earlier = self.by_key
        self.by_key = {draft.key: draft for draft in kept}
        if self._folder is None:
            return
        dropped = (draft for key, draft in earlier.items() if key not in self.by_key and key not in finished_keys)
        if lost := [draft for draft in dropped if draft.finished_stages]:
            append_to_file(self._folder / REPLACED, b"".join(map(line_of, lost)))
        if kept:
            replace_file(self._folder / UNFINISHED, b"".join(map(line_of, kept)))
        else:
            (self._folder / UNFINISHED).unlink(missing_ok=True)


class Journal:
    """The rows of a locked folder. Without a folder, it keeps them in memory alone.

    A finished row is added, retired or relabelled, and its measurements never change. Nothing is deleted: a retired
    row moves to replaced.jsonl.
    """

    def __init__(self, folder: Path | None, warn: Callable[[str], None]) -> None:
        self.folder = folder
        self.warn = warn
        if folder:
            for name in (RESULTS, UNFINISHED, REPLACED):
                _require_ours(folder / name)
        # Each line as it is stored, with its record unless the line is damaged.
        self._lines = read_lines(folder / RESULTS, warn) if folder and (folder / RESULTS).exists() else []
        self.records = [record for _, record in self._lines if record]
        self.drafts = Drafts(folder, warn)
        # Whether the results are newer than the folder's report.
        self.changed = bool(self.drafts.by_key)

    @property
    def last_round(self) -> int:
        rounds = (record.round for record in (*self.records, *self.drafts.by_key.values()))
        return max(filter(None, rounds), default=0)

    def refusal(self, *, overwritable: bool) -> InputError:
        fix = "Choose another --out, or add --overwrite" if overwritable else "Choose another --out"
        return InputError(f"{self.folder} already holds other results. {fix}.")

    def require_only(self, kind: str) -> None:
        """Refuse a folder that holds any other kind of results."""
        if any(record.run.kind != kind for record in self.records):
            raise self.refusal(overwritable=False)

    def add(self, records: Sequence[Record]) -> None:
        lines = list(map(line_of, records))
        safe_count = len(self.records)
        self.records += records
        self._lines += zip(map(bytes.rstrip, lines), records, strict=True)
        if not (self.folder and records):
            return
        self.changed = True
        try:
            append_to_file(self.folder / RESULTS, b"".join(lines))
        except OSError as error:
            raise NotSaved(
                f"Cannot write to {self.folder / RESULTS}: {error.strerror}. Its {safe_count} records are safe. "
                "Free some space, and the same command carries on."
            ) from None

    def retire(self, records: Iterable[Record]) -> None:
        """Move these rows, and any damaged lines, to replaced.jsonl."""
        retired = {id(record) for record in (*records, None)}
        moved = b"".join(line + b"\n" for line, record in self._lines if id(record) in retired)
        if moved and self.folder:
            append_to_file(self.folder / REPLACED, moved)
            self.changed = True
        self._rewrite([(line, record) for line, record in self._lines if id(record) not in retired])

    def relabel(self, changes: Sequence[tuple[Record, Mapping[str, Any]]]) -> None:
        """Change what the user has said about some rows. A line keeps all else, even what this release cannot read."""
        new = {id(old): fields for old, fields in changes if any(getattr(old, k) != v for k, v in fields.items())}
        assert all(fields.keys() <= Supplied.model_fields.keys() for fields in new.values())

        def relabelled(line: bytes, record: Record | None) -> tuple[bytes, Record | None]:
            if record is None or id(record) not in new:
                return line, record
            text = json.dumps(json.loads(line) | new[id(record)], separators=(",", ":"))
            return text.encode(), record.but(**new[id(record)])

        if new:
            self._rewrite([relabelled(*entry) for entry in self._lines])
            self.changed = True

    def sort(self, keys: Sequence[str]) -> None:
        """Put the rows in the order of their keys, which is the order that a report shows."""
        positions: dict[str | None, int] = {key: position for position, key in enumerate(keys)}
        self._rewrite(sorted(self._lines, key=lambda entry: positions.get(entry[1].key, -1) if entry[1] else -1))

    def keep_drafts(self, kept: Sequence[Record] = ()) -> None:
        self.drafts.keep_only(kept, {record.key for record in self.records})

    def _rewrite(self, lines: list[tuple[bytes, Record | None]]) -> None:
        # This also restores a last newline that an editor dropped.
        data = b"".join(line + b"\n" for line, _ in lines)
        if self.folder and self._lines and data != (self.folder / RESULTS).read_bytes():
            replace_file(self.folder / RESULTS, data)
        self._lines = lines
        self.records = [record for _, record in lines if record]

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
                    if data is None:
                        file.unlink(missing_ok=True)
                    else:
                        replace_file(file, data)
            raise
