"""A results folder while a command writes to it: locked, added to one record at a time, and resumable.

A record's key is a digest of its case, its code and its machine, by which a resumed command recognises it.
"""

import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from framecost.bench.records.files import append_to_file, replace_file
from framecost.bench.records.measurements import Supplied
from framecost.bench.records.record import Record
from framecost.bench.records.store import RESULTS, UNFINISHED, json_line, read_drafts, read_lines, require_writable
from framecost.errors import InputError

# A folder has three files of records. RESULTS names the one with the finished rows, and UNFINISHED the one with the
# drafts. This third file keeps retired rows, and drafts that were given up.
REPLACED = "replaced.jsonl"
_LOCK = ".lock"


class FolderInUse(InputError):
    """Another command holds the folder's lock."""


class NotSaved(InputError):
    """Records could not be written. The journal still has them in memory."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep every other command out of a folder. The system releases the lock however the process ends."""
    require_writable(folder)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    # Locking empties the lock file. If .lock is a folder or has contents, it is the user's, so another name is used.
    lock_file = folder / _LOCK
    if lock_file.is_dir() or (lock_file.exists() and lock_file.stat().st_size > 0):
        lock_file = folder / f"{_LOCK}-framecost"
    lock = FileLock(lock_file)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise FolderInUse(f"Another framecost is writing to {folder}. Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        # If the command wrote nothing, as when it was refused, the folders that were created for it are removed again.
        if created and [path.name for path in folder.iterdir()] == [_LOCK]:
            with suppress(OSError):
                (folder / _LOCK).unlink()
                for path in created:
                    path.rmdir()
        lock.release()


def _require_ours(file: Path) -> None:
    """Refuse a file that has the name of one of the journal's files, but was not written by framecost."""
    lines = file.read_bytes().splitlines() if file.exists() else []
    # Every record has the fields "format" and "machine".
    has_a_record = any(b'"format"' in line and b'"machine"' in line for line in lines)
    # A command that was killed while it wrote leaves only the start of a record, and every record starts with "model".
    has_only_cut_off_records = all(
        line.startswith(b'{"model":"') and not line.endswith(b"}") for line in lines if line.strip()
    )
    if not (has_a_record or has_only_cut_off_records):
        raise InputError(f"{file} holds no record of framecost's, and would be changed. Choose another --out.")


class Drafts:
    """The latest state of each case that a command has begun and not finished, by its key."""

    def __init__(self, folder: Path | None, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn
        self._can_write = True
        self.by_key = read_drafts(folder) if folder else {}

    def save(self, drafts: Sequence[Record]) -> None:
        """Store the new state of some drafts. Of a key's lines in the file, the last one counts."""
        self.by_key |= {draft.key: draft for draft in drafts}
        if not (self._folder and drafts and self._can_write):
            return
        try:
            append_to_file(self._folder / UNFINISHED, b"".join(map(json_line, drafts)))
        except OSError as error:
            # Without drafts the command cannot be resumed, but its measurements are still worth finishing and printing.
            self._can_write = False
            self._warn(f"Unfinished cases cannot be kept in {self._folder}: {error.strerror}.")

    def keep_only(self, kept: Sequence[Record], finished_keys: Container[str | None]) -> None:
        """Drop all drafts but `kept`. A dropped draft with measurements and no finished row goes to replaced.jsonl."""
        earlier = self.by_key
        self.by_key = {draft.key: draft for draft in kept}
        if self._folder is None:
            return
        dropped = (draft for key, draft in earlier.items() if key not in self.by_key and key not in finished_keys)
        with_measurements = [draft for draft in dropped if draft.finished_stages]
        if with_measurements:
            append_to_file(self._folder / REPLACED, b"".join(map(json_line, with_measurements)))
        if kept:
            replace_file(self._folder / UNFINISHED, b"".join(map(json_line, kept)))
        else:
            (self._folder / UNFINISHED).unlink(missing_ok=True)


class Journal:
    """The rows of a locked folder. Without a folder, it keeps them in memory alone.

    A finished row is added, retired or relabelled, and its measurements never change. Nothing is deleted: a retired
    row moves to replaced.jsonl. A line of the results that cannot be read as a record is called damaged.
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
        """The highest number of a timing round among the rows and drafts, or 0 if none has been timed."""
        rounds = (record.round for record in (*self.records, *self.drafts.by_key.values()))
        return max(filter(None, rounds), default=0)

    def refusal(self, *, overwritable: bool) -> InputError:
        """The error for a folder that holds other results. It suggests --overwrite if the command has that option."""
        remedy = "Choose another --out, or add --overwrite" if overwritable else "Choose another --out"
        return InputError(f"{self.folder} already holds other results. {remedy}.")

    def require_only(self, kind: str) -> None:
        """Refuse a folder that holds results of another `kind` of run, such as a sweep's where a table is wanted."""
        if any(record.run.kind != kind for record in self.records):
            raise self.refusal(overwritable=False)

    def add(self, records: Sequence[Record]) -> None:
        lines = list(map(json_line, records))
        saved_count = len(self.records)
        self.records += records
        self._lines += zip(map(bytes.rstrip, lines), records, strict=True)
        if not (self.folder and records):
            return
        self.changed = True
        try:
            append_to_file(self.folder / RESULTS, b"".join(lines))
        except OSError as error:
            raise NotSaved(
                f"Cannot write to {self.folder / RESULTS}: {error.strerror}. Its {saved_count} records are safe. "
                "Free some space, and the same command carries on."
            ) from None

    def retire(self, records: Iterable[Record]) -> None:
        """Move these rows, and any damaged lines, to replaced.jsonl."""
        # A damaged line has None for its record.
        retired = {id(record) for record in (*records, None)}
        moved = b"".join(line + b"\n" for line, record in self._lines if id(record) in retired)
        if moved and self.folder:
            append_to_file(self.folder / REPLACED, moved)
            self.changed = True
        self._rewrite([(line, record) for line, record in self._lines if id(record) not in retired])

    def relabel(self, changes: Sequence[tuple[Record, Mapping[str, Any]]]) -> None:
        """Change what the user supplied about some rows, such as their labels and accuracies.

        `changes` pairs each row with its new fields. The rest of a row's line stays, even the fields that this release
        does not know.
        """
        # The fields to set, by the identity of each record in which one of them changes.
        new = {}
        for record, fields in changes:
            if any(getattr(record, name) != value for name, value in fields.items()):
                new[id(record)] = fields
        # `Supplied` lists the fields that come from the user, and are not measured.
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
        """Put the rows in the order in which `keys` lists their keys. A report shows them in that order."""
        positions: dict[str | None, int] = {key: position for position, key in enumerate(keys)}

        def position_of(entry: tuple[bytes, Record | None]) -> int:
            """Damaged lines and rows with other keys go first."""
            _, record = entry
            return -1 if record is None else positions.get(record.key, -1)

        self._rewrite(sorted(self._lines, key=position_of))

    def keep_drafts(self, kept: Sequence[Record] = ()) -> None:
        """Drop all drafts but those in `kept`."""
        self.drafts.keep_only(kept, {record.key for record in self.records})

    def _rewrite(self, lines: list[tuple[bytes, Record | None]]) -> None:
        """Make these lines the journal's rows, and write the file if it differs from them."""
        # If an editor has dropped the file's last newline, the file differs too. Writing it restores the newline, so
        # that the next row is appended on a line of its own.
        data = b"".join(line + b"\n" for line, _ in lines)
        if self.folder and self._lines and data != (self.folder / RESULTS).read_bytes():
            replace_file(self.folder / RESULTS, data)
        self._lines = lines
        self.records = [record for _, record in lines if record]

    @contextmanager
    def undone_if_refused(self) -> Iterator[None]:
        """Put the folder back as it was if the block raises an InputError before any new case has succeeded.

        Such an error means that the user's request was wrong. `NotSaved` does not, so it undoes nothing.
        """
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
