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

# The fields of a counted record that a dry run shows.
_COUNTED_FIELDS = {"params", "macs", "uncounted", "estimated_memory_mb", "status", "error"}
# The header of each estimate's column, with its key in the JSON.
_ESTIMATE_COLUMNS = {
    "Estimated latency (ms)": "estimated_latency_ms",
    "Estimated memory (MB)": "estimated_memory_mb",
    "Estimated time (s)": "estimated_case_s",
}


def dry_run_json(estimated: Sequence[tuple[Record, Estimate]]) -> list[dict[str, Any]]:
    """A dictionary for each case, with its axes, its counts and its estimates."""
    return [
        record.case().model_dump() | record.model_dump(include=_COUNTED_FIELDS) | estimate.model_dump()
        for record, estimate in estimated
    ]


def _shown_axes(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """The axes that get a column: the clip's shape, and any other on which the cases differ."""
    axes = ["frames", "size"]
    if any(row["frame_width"] for row in rows):
        axes.append("frame_width")
    for axis in AXES:
        if axis not in axes and len({row[axis] for row in rows}) > 1:
            axes.append(axis)
    return axes


def dry_run_table(estimated: Sequence[tuple[Record, Estimate]], labels: Mapping[str, str]) -> Table:
    """A row for each case, with the time to measure them all in the caption. `labels` are the user's, by model."""
    rows = dry_run_json(estimated)
    axes = _shown_axes(rows)
    cells = []
    for (record, _), row in zip(estimated, rows, strict=True):
        name = with_settings(labels.get(record.model, record.model), settings(record.options))
        axis_values = [exact(row[axis]) for axis in axes]
        estimates = [number(row[key], digits=1) for key in _ESTIMATE_COLUMNS.values()]
        cells.append([name, *axis_values, MACS(record), *estimates, row["status"]])
    minutes = sum(row["estimated_case_s"] for row in rows if row["estimated_case_s"] is not None) / 60
    caption = (
        f"{cases(len(rows))}, about {number(minutes, digits=2)} minutes. These are estimates: latency is "
        "macs at a small ResNet's rate on this machine, and memory is the weights and live tensors alone."
    )
    return Table("dry-run", ["Model", *axes, "GMACs", *_ESTIMATE_COLUMNS, "Expected status"], cells, caption)
