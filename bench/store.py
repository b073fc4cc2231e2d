"""Reading and writing results.jsonl."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from pydantic import ValidationError

from framecost.bench.records import FORMAT, Record
from framecost.errors import InputError

RESULTS = "results.jsonl"


def require_writable(folder: Path) -> None:
    """Checks without creating, so that a refused command leaves nothing behind."""
    try:
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None


def write_records(folder: Path, records: Iterable[Record]) -> None:
    """Earlier results stay whole until the new ones are."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{RESULTS}.part"
    draft.write_text("".join(f"{record.model_dump_json()}\n" for record in records), encoding="utf-8")
    draft.replace(folder / RESULTS)


def read_records(source: Path, warn: Callable[[str], None]) -> list[Record]:
    """The records in a results folder or file. A damaged line is reported and skipped."""
    path = source / RESULTS if source.is_dir() else source
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a folder that --out wrote.") from None
    records = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            newer = fields["format"] > FORMAT
            if not newer:
                records.append(Record.model_validate(fields))
        except (ValueError, TypeError, KeyError) as error:
            warn(f"Line {number} of {path} is damaged and was skipped: {_problem(error)}.")
            continue
        if newer:
            raise InputError(
                f"{path} has format {fields['format']}, and this framecost reads up to {FORMAT}. Upgrade framecost."
            )
    return records


def _problem(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return "it is not valid JSON" if isinstance(error, ValueError) else "it is not a record"
