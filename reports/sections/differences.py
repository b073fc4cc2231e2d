"""The table of each model beside its baseline, for a report and for the terminal."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import label, number
from framecost.reports.formats.document import Table, table_of
from framecost.reports.sections import claims, provenance

Columns = dict[str, Callable[[Record], str]]


def _extra_params(record: Record) -> str:
    return number(record.extra_params, 1e6, signed=True)


def caption(records: Sequence[Record]) -> str:
    own = (record for record in records if cells.is_baseline(record))
    names = dict.fromkeys(f"{cells.name(r)} on {r.backbone}" if r.backbone else cells.name(r) for r in own)
    baselines = f"Baselines, each on its row's input: {', '.join(names)}." if names else "--baseline MODEL adds ratios."
    flow = " Added time leaves out optical flow." * any(map(cells.reads_flow, records))
    return f"Measured on {provenance.conditions(records)}. {baselines}{flow}{cells.legend(records)}"


def csv_columns(records: Sequence[Record]) -> Columns:
    """These keep the headers and the cells of the first release, since scripts read them."""

    def both_fields(record: Record) -> str:
        inner, outer = record.receptive_field, record.output_receptive_field
        return cells.exact(inner) if inner == outer else f"{inner} / {outer}"

    columns: Columns = {
        "Extra params (M)": _extra_params,
        "GMACs": cells.gmacs,
        "Latency (ms)": lambda r: cells.latency(r, says_busy=False),
        "× baseline": cells.ratio,
        "Moved, MB (ms)": cells.movement,
        "In movement": cells.movement_share,
        "Of ceiling": cells.ceiling_share,
        "Field (frames)": both_fields,
        "Order": cells.order,
        "Claims": claims.tally,
    }
    return columns | ({"Output error": cells.output_error} if any(record.exported_file for record in records) else {})


def differences(name: str, records: Sequence[Record]) -> Table:
    columns: Columns = {
        "Model": label,
        "Extra params (M)": _extra_params,
        "GMACs": cells.gmacs,
        "Extra GMACs": lambda r: number(r.extra_macs, 1e9, signed=True),
        "Latency (ms)": cells.latency_with_margin,
        "Added time": cells.added_time,
        "Moved (MB)": lambda r: number(r.bytes_moved, 1e6),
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
        "Params (M)": cells.params,
        "GMACs" + " per batch" * any(r.batch > 1 for r in records): lambda r: cells.per_video(r.but(batch=1), (1, 1)),
        "Extra GMACs": lambda r: "" if is_timed else number(r.extra_macs, 1e9, signed=True),
        "Time (ms)": lambda r: number(r.latency_ms) + cells.latency_marks(r) if r.latency_ms else cells.status(r),
        "Flow (ms)": lambda r: number(r.flow_ms),
        "Added time": cells.added_time,
        "Sees order": cells.sees_order,
        **(more or {}),
        "Frames seen": cells.field,
        "Memory (MB)": cells.peak_memory,
        "Moved (MB)": lambda r: number(r.bytes_moved, 1e6),
        "Output error": cells.output_error,
    }
    table = table_of("screen", records, columns, provenance.at_a_glance(records)).without_empty_columns()
    first = ["Moved (MB)", "Output error", "Flow (ms)", "Frames seen"]
    return replace(table, spare=[*first, *spare, "Memory (MB)", "Params (M)", "Sees order", "Input", "Added time"])
