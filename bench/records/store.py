"""Reading and writing results.jsonl."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from framecost.bench.records.files import replace_file
from framecost.bench.records.measurements import Timing
from framecost.bench.records.record import FORMAT, Record, stored_record
from framecost.errors import InputError

RESULTS = "results.jsonl"
UNFINISHED = "unfinished.jsonl"


def records_of(benchmarks: Sequence[dict[str, Any]], warn: Callable[[str], None]) -> list[Record]:
    records = []
    for benchmark in benchmarks:
        stats = benchmark["stats"]
        timing = Timing(
            latency_ms=1000 * stats["median"],
            quartiles_ms=(1000 * stats["q1"], 1000 * stats["q3"]),
            samples_ms=[float(f"{1000 * seconds:.6g}") for seconds in stats.get("data", [])],
            samples_per_process=[stats["rounds"]],
        )
        records.append(stored_record(benchmark["extra_info"]["framecost"], benchmark["name"], warn).adding(timing))
    # Tests in two files may share a name.
    uses = Counter(record.case() for record in records)
    return [
        record.but(model=benchmark["fullname"]) if uses[record.case()] > 1 else record
        for record, benchmark in zip(records, benchmarks, strict=True)
    ]


def read_benchmark_json(path: Path, warn: Callable[[str], None]) -> list[Record]:
    """The records in a file from --benchmark-json or --benchmark-save."""
    try:
        benchmarks = json.loads(path.read_bytes())["benchmarks"]
        ours = [benchmark for benchmark in benchmarks if "framecost" in benchmark["extra_info"]]
        newer = any(benchmark["extra_info"]["framecost"]["format"] > FORMAT for benchmark in ours)
        records = [] if newer else records_of(ours, warn)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a file that --benchmark-json wrote.") from None
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{path} is not a whole file from pytest's --benchmark-json. Write it again.") from None
    if newer:
        raise InputError(f"{path} is from a later framecost. Upgrade this one.")
    if not records:
        raise InputError(f"No benchmark in {path} used the benchmark_module fixture, so it holds no counts. Use that.")
    if len(ours) < len(benchmarks):
        warn(f"{len(benchmarks) - len(ours)} benchmarks in {path} did not use benchmark_module, and were left out.")
    return records


def require_writable(folder: Path, option: str = "--out") -> None:
    """Refuse a folder that cannot be written to. It is not created, so that a refusal leaves nothing behind."""
    try:
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another {option}.") from None


def write_records(folder: Path, records: Iterable[Record]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    replace_file(folder / RESULTS, b"".join(map(line_of, records)))


def line_of(record: Record) -> bytes:
    return f"{record.model_dump_json()}\n".encode()


def read_records(source: Path, warn: Callable[[str], None]) -> list[Record]:
    """The records in a results folder or file. A damaged line is reported and skipped."""
    if source.suffix == ".json" and not source.is_dir():
        return read_benchmark_json(source, warn)
    if source.name == UNFINISHED and source.is_file():
        return list(read_drafts(source.parent).values())
    drafts = read_drafts(source)
    file = source / RESULTS if source.is_dir() else source
    records = [record for _, record in read_lines(file, warn) if record] if file.exists() or not drafts else []
    if left := len(drafts.keys() - {record.key for record in records}):
        warn(
            f"The run in {source} has not finished {left:,} of its cases. The same command carries on, and "
            f"{source / UNFINISHED} holds what is known of them."
        )
    return records


def read_drafts(folder: Path) -> dict[str | None, Record]:
    """The latest state of each case that a stopped or running command has begun, by its key."""
    # A line that was cut off only means that one stage is run again.
    lines = read_lines(folder / UNFINISHED, lambda message: None) if (folder / UNFINISHED).is_file() else []
    return {record.key: record for _, record in lines if record}


def read_lines(path: Path, warn: Callable[[str], None]) -> list[tuple[bytes, Record | None]]:
    """Each line as it is stored, with its record unless it is damaged."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name the folder that a measurement wrote.") from None
    return [(line, _parse(line, f"Line {n} of {path}", warn)) for n, line in enumerate(lines, 1) if line.strip()]


def _parse(line: bytes, where: str, warn: Callable[[str], None]) -> Record | None:
    try:
        fields = json.loads(line)
        if fields["format"] <= FORMAT:
            return stored_record(fields, where, warn)
    except (ValueError, TypeError, KeyError) as error:
        warn(f"{where} is damaged and was skipped: {_problem(error)}.")
        return None
    raise InputError(f"{where} has format {fields['format']}, and this framecost reads up to {FORMAT}. Upgrade it.")


def _problem(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return "it is not valid JSON" if isinstance(error, ValueError) else "it is not a record"
