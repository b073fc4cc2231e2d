"""The table of each model beside its baseline, for a report and for the terminal."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import label
from framecost.reports.data.figures import LATENCY, MACS, METRICS, PARAMS, PEAK_MEMORY, columns_of, plain_columns
from framecost.reports.formats.document import Table, table_of
from framecost.reports.sections import claims, provenance

Columns = dict[str, Callable[[Record], str]]


def caption(records: Sequence[Record]) -> str:
    own = (record for record in records if cells.is_baseline(record))
    names = dict.fromkeys(f"{cells.name(r)} on {r.backbone}" if r.backbone else cells.name(r) for r in own)
    baselines = f"Baselines, each on its row's input: {', '.join(names)}." if names else "--baseline MODEL adds ratios."
    flow = " Added time leaves out optical flow." if any(map(cells.reads_flow, records)) else ""
    return f"Measured on {provenance.conditions(records)}. {baselines}{flow}{cells.legend(records)}"


def csv_columns(records: Sequence[Record]) -> Columns:
    fields = ["extra_params", "macs", "latency_ms", "latency_ratio", "bytes_moved", "movement_ms", "movement_share"]
    fields += ["ceiling_share", *(["flow_ms"] if any(map(cells.reads_flow, records)) else [])]
    fields += ["output_error"] if any(record.exported_file for record in records) else []
    return plain_columns(fields) | {
        "Field (frames)": lambda r: cells.exact(r.receptive_field),
        "Output's field (frames)": lambda r: cells.exact(r.output_receptive_field),
        "Order": cells.order,
        "Claims": claims.tally,
    }


def differences(name: str, records: Sequence[Record]) -> Table:
    columns: Columns = {
        "Model": label,
        **columns_of("extra_params"),
        "GMACs": figures.all_arithmetic,
        **columns_of("extra_macs"),
        "Latency (ms)": LATENCY.with_marks,
        "Added time": cells.added_time,
        **columns_of("bytes_moved"),
        "Field": cells.field,
        "Order": cells.order,
        "Output error": cells.output_error,
    }
    plain = table_of(name, records, {"Model": label, **csv_columns(records)})
    return replace(table_of(name, records, columns, caption(records)).without_empty_columns(), plain=plain)


def on_screen(records: Sequence[Record], more: Columns | None = None, spare: Sequence[str] = ()) -> Table:
    """A table whose first few columns fit 80 characters. `more` are columns to add, of which `spare` go first."""
    is_timed = any(record.latency_ms for record in records)
    columns: Columns = {
        "Model": label,
        "Input": cells.shape if len({cells.shape(record) for record in records}) > 1 else lambda r: "",
        "Params (M)": PARAMS,
        "GMACs per batch" if any(r.batch > 1 for r in records) else "GMACs": MACS,
        "Extra GMACs": lambda r: "" if is_timed else METRICS["extra_macs"](r),
        "Time (ms)": figures.time_alone,
        **columns_of("flow_ms"),
        "Added time": cells.added_time,
        "Sees order": cells.sees_order,
        **(more or {}),
        "Frames seen": cells.field,
        "Memory (MB)": PEAK_MEMORY,
        **columns_of("bytes_moved"),
        "Output error": cells.output_error,
    }
    table = table_of("screen", records, columns, provenance.at_a_glance(records)).without_empty_columns()
    first = ["Moved (MB)", "Output error", "Flow (ms)", "Frames seen"]
    return replace(table, spare=[*first, *spare, "Memory (MB)", "Params (M)", "Sees order", "Input", "Added time"])
