"""The tables that several pages show: models beside their baselines, a pivot, and a video-language model's parts."""

from collections.abc import Sequence
from itertools import zip_longest

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import (
    LATENCY,
    MACS,
    METRICS,
    OUTPUT_ERROR,
    PARAMS,
    PEAK_MEMORY,
    RATIO,
    Metric,
    columns_of,
    plain_columns,
)
from framecost.reports.data.figures import exact
from framecost.reports.data.naming import Axes, group, model_name, rank, row_name, value, without_flow
from framecost.reports.data.words import distinct, sentences
from framecost.reports.formats.document import MISSING, Columns, Table, table_of
from framecost.reports.sections import provenance
from framecost.reports.sections.claims import tally


def baselines_caption(records: Sequence[Record]) -> str:
    own = (record for record in records if cells.is_baseline(record))
    names = distinct((f"{model_name(r)} on {r.backbone}" if r.backbone else model_name(r) for r in own), ", ")
    return sentences(
        f"Measured on {provenance.conditions(records)}.",
        f"Baselines, each on its row's input: {names}." if names else "Measuring with --baseline MODEL adds ratios.",
        "Added time leaves out optical flow." if any(map(cells.reads_flow, records)) else "",
        provenance.mark_notes(records),
    )


def csv_columns(records: Sequence[Record]) -> Columns[Record]:
    fields = ["extra_params", "macs", "latency_ms", "latency_ratio", "bytes_moved", "movement_ms", "movement_share"]
    fields += ["ceiling_share", *(["flow_ms"] if any(map(cells.reads_flow, records)) else [])]
    fields += ["output_error"] if any(record.exported_file for record in records) else []
    return plain_columns(fields) | {
        "Field (frames)": lambda r: exact(r.receptive_field),
        "Output's field (frames)": lambda r: exact(r.output_receptive_field),
        "Order": cells.order,
        "Claims": tally,
    }


def differences(name: str, records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": row_name,
        **columns_of("extra_params"),
        "GMACs": cells.all_arithmetic,
        **columns_of("extra_macs"),
        "Latency (ms)": LATENCY.with_marks,
        "Added time": cells.added_time,
        **columns_of("bytes_moved"),
        "Field": cells.field,
        "Order": cells.order,
        "Output error": OUTPUT_ERROR,
    }
    plain: Columns[Record] = {"Model": row_name, **csv_columns(records)}
    return table_of(name, records, columns, baselines_caption(records), plain=plain).without_empty_columns()


def on_screen(records: Sequence[Record], more: Columns[Record] | None = None, spare: Sequence[str] = ()) -> Table:
    """A table whose first few columns fit 80 characters. `more` are columns to add, of which `spare` go first."""
    is_timed = any(record.latency_ms for record in records)
    columns: Columns[Record] = {
        "Model": without_flow if is_timed else row_name,
        "Input": cells.shape if len({cells.shape(record) for record in records}) > 1 else lambda r: "",
        "Params (M)": PARAMS,
        "GMACs per batch" if any(r.batch > 1 for r in records) else "GMACs": MACS,
        "Extra GMACs": lambda r: "" if is_timed else METRICS["extra_macs"](r),
        "Time (ms)": cells.time_alone,
        **columns_of("flow_ms"),
        "Added time": cells.added_time,
        "Sees order": cells.sees_order,
        **(more or {}),
        "Frames seen": cells.field,
        "Memory (MB)": PEAK_MEMORY,
        **columns_of("bytes_moved"),
        "Output error": OUTPUT_ERROR,
    }
    first, last = ["Moved (MB)", "Output error", "Flow (ms)", "Frames seen"], ["Sees order", "Input", "Added time"]
    spare = [*first, *spare, "Memory (MB)", "Params (M)", *last]
    return table_of("screen", records, columns, spare=spare).without_empty_columns()


def pivot(
    name: str, records: Sequence[Record], axes: Axes, metric: Metric, rows: Sequence[str], columns: Sequence[str]
) -> Table:
    """Lay out one metric. Nothing is averaged or dropped: an axis that varies and was not placed joins the rows."""
    placed = {"size" if axis == "patches" else axis for axis in (*rows, *columns)}
    rows = [*rows, *(axis for axis in ("model", *axes.of_models, *axes.shared) if axis not in placed)]

    def heading(record: Record) -> str:
        if len(columns) == 1 and columns[0] in ("model", "machine"):
            return str(value(record, columns[0]))
        return axes.describe(record, columns) or metric.title

    def side_of(record: Record) -> tuple[str, ...]:
        return tuple(MISSING if (found := value(record, axis)) is None else str(found) for axis in rows)

    headings = list(group(sorted(records, key=lambda record: [rank(record, axis) for axis in columns]), heading))
    grid = {side: group(members, heading) for side, members in group(records, side_of).items()}
    # Records that no axis tells apart each get a numbered row.
    repeats = any(len(cell) > 1 for row in grid.values() for cell in row.values())
    shown, plain, sources = [], [], []
    for key, row in grid.items():
        for repeat, found in enumerate(zip_longest(*(row.get(each, []) for each in headings)), 1):
            side = [*key, str(repeat)] if repeats else list(key)
            shown.append([*side, *(metric.with_marks(record) if record else MISSING for record in found)])
            if side and metric.timed and any(record and record.flow_ms for record in found):
                side[0] += " (without flow)"
            sources.append(found)
            plain.append([*side, *(metric.figure(r, with_cause=True).in_full() if r else "" for r in found)])
    headers = [*rows, *(["record"] if repeats else []), *headings]
    notes = (
        provenance.time_notes(records) if metric.timed else provenance.mark_notes(records) if metric is RATIO else ""
    )
    caption, setting = sentences(f"{metric.title}.", notes), provenance.setting(records, metric.title)
    return Table(name, headers, shown, caption, Table(name, headers, plain), setting=setting, sources=sources)
