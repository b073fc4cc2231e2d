"""Records from the benchmarks that pytest-benchmark has timed or saved.

framecost's pytest fixture, `benchmark_module`, counts a module and stores its record in the benchmark's `extra_info`.
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from framecost.bench.records.measurements import Timing
from framecost.bench.records.record import FORMAT, Record, stored_record
from framecost.bench.records.store import NotFinite, read_records, require_finite
from framecost.errors import InputError


def records_of(benchmarks: Sequence[dict[str, Any]], warn: Callable[[str], None]) -> list[Record]:
    """Join the record that the fixture stored in each benchmark with the times that pytest-benchmark measured."""
    records = []
    for benchmark in benchmarks:
        stats = benchmark["stats"]
        timing = Timing(
            latency_ms=1000 * stats["median"],
            quartiles_ms=(1000 * stats["q1"], 1000 * stats["q3"]),
            samples_ms=[float(f"{1000 * seconds:.6g}") for seconds in stats.get("data", [])],
            # pytest-benchmark calls a sample a round, and takes all of them in one process.
            samples_per_process=[stats["rounds"]],
        )
        record = stored_record(benchmark["extra_info"]["framecost"], where=benchmark["name"], warn=warn)
        records.append(record.adding(timing))
    # A record's `model` comes from its test's name, which tests in two files may share. Their records then take the
    # full names, which include the file.
    uses = Counter(record.case() for record in records)
    return [
        record.but(model=benchmark["fullname"]) if uses[record.case()] > 1 else record
        for record, benchmark in zip(records, benchmarks, strict=True)
    ]


def read_benchmark_json(path: Path, warn: Callable[[str], None]) -> list[Record]:
    """The records in a file from --benchmark-json or --benchmark-save."""
    try:
        benchmarks = json.loads(path.read_bytes())["benchmarks"]
        with_records = [benchmark for benchmark in benchmarks if "framecost" in benchmark["extra_info"]]
        # FORMAT is the latest version of the stored records' format that this release can read.
        has_newer_format = any(benchmark["extra_info"]["framecost"]["format"] > FORMAT for benchmark in with_records)
        records = [] if has_newer_format else list(map(require_finite, records_of(with_records, warn)))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a file that --benchmark-json wrote.") from None
    except NotFinite as error:
        raise InputError(f"{path} is damaged: {error}. Write it again.") from None
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{path} is not a whole file from pytest's --benchmark-json. Write it again.") from None
    if has_newer_format:
        raise InputError(f"{path} is from a later framecost. Upgrade this one.")
    if not records:
        raise InputError(f"No benchmark in {path} used the benchmark_module fixture, so it holds no counts. Use that.")
    if len(with_records) < len(benchmarks):
        left_out = len(benchmarks) - len(with_records)
        warn(f"{left_out} benchmarks in {path} did not use benchmark_module, and were left out.")
    return records


def read_results(source: Path, warn: Callable[[str], None]) -> list[Record]:
    """The records in whatever the user names as results: a folder, a results file, or pytest-benchmark's JSON."""
    is_benchmark_json = source.suffix == ".json" and not source.is_dir()
    return read_benchmark_json(source, warn) if is_benchmark_json else read_records(source, warn)
