"""Reading and writing results.jsonl."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from pydantic import ValidationError

from framecost.bench.records.benchmark_json import read_benchmark_json
from framecost.bench.records.record import FORMAT, Record
from framecost.errors import InputError

RESULTS = "results.jsonl"


def require_writable(folder: Path) -> None:
    """Checks without creating, so that a refused command leaves nothing behind."""
    try:
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None


def _holds_results(folder: Path) -> bool:
    return any((folder / name).exists() for name in (RESULTS, "report.md"))


def require_empty(folder: Path, overwrite: bool) -> None:
    require_writable(folder)
    if not overwrite and _holds_results(folder):
        raise InputError(f"{folder} already holds results. Choose another --out, or add --overwrite.")


def require_free(folder: Path, kind: str) -> None:
    """For runs that CI repeats into one folder: only results of the same kind are replaced."""
    require_writable(folder)
    earlier = read_records(folder, lambda message: None) if (folder / RESULTS).exists() else []
    if _holds_results(folder) and {record.run.kind for record in earlier} != {kind}:
        raise InputError(f"{folder} holds other results. Choose another --out.")


def replace_file(path: Path, data: bytes) -> None:
    """The earlier contents stay whole until the new ones are."""
    draft = path.with_name(f"{path.name}.part")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_records(folder: Path, records: Iterable[Record]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    replace_file(folder / RESULTS, "".join(f"{record.model_dump_json()}\n" for record in records).encode())


def read_records(source: Path, warn: Callable[[str], None]) -> list[Record]:
    """The records in a results folder or file. A damaged line is reported and skipped."""
    if source.suffix == ".json" and not source.is_dir():
        return read_benchmark_json(source, warn)
    return [record for _, record in read_lines(source / RESULTS if source.is_dir() else source, warn) if record]


def read_lines(path: Path, warn: Callable[[str], None]) -> list[tuple[bytes, Record | None]]:
    """Each line as it is stored, with its record unless it is damaged."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a folder that --out wrote.") from None
    return [(line, _parse(line, f"Line {n} of {path}", warn)) for n, line in enumerate(lines, 1) if line.strip()]


def _parse(line: bytes, where: str, warn: Callable[[str], None]) -> Record | None:
    try:
        fields = json.loads(line)
        if fields["format"] <= FORMAT:
            return Record.model_validate(fields)
    except (ValueError, TypeError, KeyError) as error:
        warn(f"{where} is damaged and was skipped: {_problem(error)}.")
        return None
    raise InputError(f"{where} has format {fields['format']}, and this framecost reads up to {FORMAT}. Upgrade it.")


def _problem(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return "it is not valid JSON" if isinstance(error, ValueError) else "it is not a record"
