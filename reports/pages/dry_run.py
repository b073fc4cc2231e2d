"""The cases of a sweep that has not run."""

from collections.abc import Mapping, Sequence
from typing import Any

from framecost.axes import AXES
from framecost.bench.records.measurements import Estimate
from framecost.bench.records.record import Record
from framecost.reports.data.cells import MACS
from framecost.reports.data.figures import exact, number
from framecost.reports.data.naming import with_settings
from framecost.reports.data.words import cases, settings
from framecost.reports.formats.document import Table

_COUNTED = {"params", "macs", "uncounted", "estimated_memory_mb", "status", "error"}


def dry_run_json(estimated: Sequence[tuple[Record, Estimate]]) -> list[dict[str, Any]]:
    return [
        record.case().model_dump() | record.model_dump(include=_COUNTED) | estimate.model_dump()
        for record, estimate in estimated
    ]


def dry_run_table(estimated: Sequence[tuple[Record, Estimate]], labels: Mapping[str, str]) -> Table:
    rows = dry_run_json(estimated)
    varying = ["frames", "size", *(["frame_width"] if any(row["frame_width"] for row in rows) else [])]
    varying += [axis for axis in AXES if axis not in varying and len({row[axis] for row in rows}) > 1]
    estimates = ["estimated_latency_ms", "estimated_memory_mb", "estimated_case_s"]
    texts = [
        [
            with_settings(labels.get(record.model, record.model), settings(record.options)),
            *(exact(row[axis]) for axis in varying),
            MACS(record),
            *(number(row[name], digits=1) for name in estimates),
            row["status"],
        ]
        for (record, _), row in zip(estimated, rows, strict=True)
    ]
    headers = ["GMACs", "Estimated latency (ms)", "Estimated memory (MB)", "Estimated time (s)", "Expected status"]
    minutes = sum(row["estimated_case_s"] for row in rows if row["estimated_case_s"] is not None) / 60
    caption = (
        f"{cases(len(rows))}, about {number(minutes, digits=2)} minutes. These are estimates: latency is "
        "macs at a small ResNet's rate on this machine, and memory is the weights and live tensors alone."
    )
    return Table("dry-run", ["Model", *varying, *headers], texts, caption)
