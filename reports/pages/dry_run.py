"""The cases of a sweep that has not run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from framecost.axes import AXES
from framecost.bench.records.measurements import Estimate
from framecost.bench.records.record import Record
from framecost.reports.data.cells import cases, exact, number, settings
from framecost.reports.formats.document import Table, table_of

_COUNTED = {"params", "macs", "uncounted", "estimated_memory_mb", "status"}
Row = Mapping[str, Any]


def dry_run_json(estimated: Sequence[tuple[Record, Estimate]]) -> list[Row]:
    return [
        record.case().model_dump()
        | record.model_dump(include=_COUNTED if record.macs is not None else {"status", "error"})
        | estimate.model_dump(exclude_unset=True)
        for record, estimate in estimated
    ]


def dry_run_table(estimated: Sequence[tuple[Record, Estimate]], labels: Mapping[str, str]) -> Table:
    rows = dry_run_json(estimated)
    varying = ["frames", "size", *(["frame_width"] if any(row["frame_width"] for row in rows) else [])]
    varying += [axis for axis in AXES if axis not in varying and len({row[axis] for row in rows}) > 1]
    columns: dict[str, Callable[[Row], str]] = {
        "Model": lambda row: (
            labels.get(row["model"], row["model"]) + (f" ({settings(row['options'])})" if row["options"] else "")
        ),
        **{axis: lambda row, axis=axis: exact(row[axis]) for axis in varying},
        "GMACs": lambda row: ("≥" if row.get("uncounted") else "") + number(row.get("macs"), 1e9, digits=4),
        "Estimated latency (ms)": lambda row: number(row.get("estimated_latency_ms"), digits=1),
        "Estimated memory (MB)": lambda row: number(row.get("estimated_memory_mb"), digits=1),
        "Estimated time (s)": lambda row: number(row.get("estimated_case_s"), digits=1),
        "Expected status": lambda row: row["status"],
    }
    minutes = sum(row.get("estimated_case_s", 0) for row in rows) / 60
    caption = (
        f"{cases(len(rows))}, about {number(minutes, digits=2)} minutes. These are estimates: latency is "
        "macs at a small ResNet's rate on this machine, and memory is the weights and live tensors alone."
    )
    return table_of("dry-run", rows, columns, caption)
