"""Read and write stored records: finished rows in results.jsonl, and drafts in unfinished.jsonl, one to a line."""

import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from framecost.bench.records.files import replace_file
from framecost.bench.records.record import FORMAT, Record, stored_record
from framecost.errors import InputError

RESULTS = "results.jsonl"
UNFINISHED = "unfinished.jsonl"


class NotFinite(ValueError):
    """A stored figure is NaN or infinite. framecost never writes one, so the record was changed afterwards."""


def _is_finite(value: Any) -> bool:
    """Whether a value, however nested, is free of NaN and infinity."""
    if isinstance(value, dict | list | tuple):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def require_finite(record: Record) -> Record:
    """Return the record, or raise if a figure in it is NaN or infinite. A model's options are not checked."""
    for name, value in record.model_dump(exclude={"options", "default_options", *Record.model_computed_fields}).items():
        if not _is_finite(value):
            raise NotFinite(f"{name} must be a finite number or null")
    return record


def require_writable(folder: Path, option: str = "--out") -> None:
    """Refuse a folder that cannot be written to. The folder is not created, so a refusal leaves nothing behind.

    `option` is the flag that named the folder.
    """
    try:
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another {option}.") from None


def write_records(folder: Path, records: Iterable[Record]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    replace_file(folder / RESULTS, b"".join(map(json_line, records)))


def json_line(record: Record) -> bytes:
    return f"{record.model_dump_json()}\n".encode()


def read_records(source: Path, warn: Callable[[str], None]) -> list[Record]:
    """The records in a results folder or file. A damaged line, one that holds no valid record, gets a warning."""
    if source.name == UNFINISHED and source.is_file():
        return list(read_drafts(source.parent).values())
    drafts = read_drafts(source)
    file = source / RESULTS if source.is_dir() else source
    records = []
    # A run that has only drafts so far has no results file, which is no error.
    if file.exists() or not drafts:
        records = [record for _, record in read_lines(file, warn) if record]
    unfinished = len(drafts.keys() - {record.key for record in records})
    if unfinished:
        warn(
            f"The run in {source} has not finished {unfinished:,} of its cases. The same command carries on, and "
            f"{source / UNFINISHED} holds what is known of them."
        )
    return records


def read_drafts(folder: Path) -> dict[str | None, Record]:
    """The latest state of each case that a stopped or running command has begun, by its key."""
    # A damaged draft only means that one stage is run again, so there is no warning about it.
    lines = read_lines(folder / UNFINISHED, lambda message: None) if (folder / UNFINISHED).is_file() else []
    return {record.key: record for _, record in lines if record}


def read_lines(path: Path, warn: Callable[[str], None]) -> list[tuple[bytes, Record | None]]:
    """Each line as it is stored, with its record unless it is damaged."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name the folder that a measurement wrote.") from None
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    return [(line, _parse(line, f"Line {number} of {path}", warn)) for number, line in numbered]


def _parse(line: bytes, where: str, warn: Callable[[str], None]) -> Record | None:
    """A line's record, or None with a warning if the line is damaged. `where` names the line in messages.

    FORMAT is the version of the results format that this release writes. A line of a newer version is an error.
    """
    try:
        fields = json.loads(line)
        if fields["format"] <= FORMAT:
            # `stored_record` builds the record, and warns of any field that this release does not know.
            return require_finite(stored_record(fields, where, warn))
    except (ValueError, TypeError, KeyError) as error:
        warn(f"{where} is damaged and was skipped: {_problem(error)}.")
        return None
    raise InputError(f"{where} has format {fields['format']}, and this framecost reads up to {FORMAT}. Upgrade it.")


def _problem(error: Exception) -> str:
    """Say what is wrong with a line, from the error that reading it raised."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    if isinstance(error, NotFinite):
        return str(error)
    return "it is not valid JSON" if isinstance(error, ValueError) else "it is not a record"
