"""The tables that several pages show: models beside their baselines, a table for the terminal, and a pivot table."""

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
    """The caption of a table of models: the conditions, the baselines, and the meaning of any remarks on times."""
    baselines = []
    for record in records:
        if cells.is_baseline(record):
            baselines.append(f"{model_name(record)} on {record.backbone}" if record.backbone else model_name(record))
    names = distinct(baselines, ", ")
    return sentences(
        f"Measured on {provenance.conditions(records)}.",
        f"Baselines, each on its row's input: {names}." if names else "Measuring with --baseline MODEL adds ratios.",
        "Added time leaves out optical flow." if any(map(cells.reads_flow, records)) else "",
        provenance.mark_notes(records),
    )


def _device_columns(records: Sequence[Record]) -> Columns[Record]:
    """The further figures of a table from a GPU: the time in which it is at work, and clips a second."""
    if not any(record.device_ms for record in records):
        return {}
    return {**columns_of("device_ms"), "Added device time": cells.added_device_time, **columns_of("clips_per_s")}


def csv_columns(records: Sequence[Record]) -> Columns[Record]:
    """The columns of a table of models in CSV, with one unrounded figure in each cell."""
    fields = [
        "extra_params",
        "macs",
        "latency_ms",
        "latency_ratio",
        "bytes_moved",
        "movement_ms",
        "movement_share",
        "ceiling_share",
    ]
    if any(record.device_ms for record in records):
        fields += ["device_ms", "clips_per_s"]
    if any(map(cells.reads_flow, records)):
        fields.append("flow_ms")
    if any(record.exported_file for record in records):
        fields.append("output_error")
    return plain_columns(fields) | {
        "Field (frames)": lambda row: exact(row.receptive_field),
        "Output's field (frames)": lambda row: exact(row.output_receptive_field),
        "Order": cells.order,
        "Claims": tally,
    }


def differences(name: str, records: Sequence[Record]) -> Table:
    """The table of what each model adds to its baseline. Its "Field" is the receptive field in frames."""
    columns: Columns[Record] = {
        "Model": row_name,
        **columns_of("extra_params"),
        "GMACs": cells.all_arithmetic,
        **columns_of("extra_macs"),
        "Latency (ms)": LATENCY.with_marks,
        "Added time": cells.added_time,
        **_device_columns(records),
        **columns_of("bytes_moved"),
        "Field": cells.field,
        "Order": cells.order,
        "Output error": OUTPUT_ERROR,
    }
    for_csv: Columns[Record] = {"Model": row_name, **csv_columns(records)}
    return table_of(name, records, columns, baselines_caption(records), plain=for_csv).without_empty_columns()


def on_screen(records: Sequence[Record], more: Columns[Record] | None = None, spare: Sequence[str] = ()) -> Table:
    """The table of models for the terminal, whose main columns fit 80 characters.

    `more` are the caller's own columns. `spare` names those of them that a narrow terminal may leave out early.
    """
    is_timed = any(record.latency_ms for record in records)
    # Optical flow has a column of its own, so beside a time the name says "(without flow)".
    columns: Columns[Record] = {"Model": without_flow if is_timed else row_name}
    if len({cells.shape(record) for record in records}) > 1:
        columns["Input"] = cells.shape
    columns["Params (M)"] = PARAMS
    macs_header = "GMACs per batch" if any(record.batch > 1 for record in records) else "GMACs"
    columns[macs_header] = MACS
    if not is_timed:
        columns["Extra GMACs"] = METRICS["extra_macs"]
    columns |= {
        "Time (ms)": cells.time_alone,
        **columns_of("flow_ms"),
        "Added time": cells.added_time,
        **_device_columns(records),
        "Sees order": cells.sees_order,
    }
    if more is not None:
        columns |= more
    columns |= {
        "Frames seen": cells.field,
        "Memory (MB)": PEAK_MEMORY,
        **columns_of("bytes_moved"),
        "Output error": OUTPUT_ERROR,
    }
    least_useful_first = [
        "Moved (MB)",
        "Output error",
        "Flow (ms)",
        "Frames seen",
        *spare,
        "Memory (MB)",
        "Params (M)",
        "Added device time",
        "Sees order",
        macs_header if any(record.device_ms for record in records) else "",
        "Input",
        "Added time",
    ]
    return table_of("screen", records, columns, spare=least_useful_first).without_empty_columns()


def _pivot_caption(records: Sequence[Record], metric: Metric) -> str:
    if metric.timed:
        return sentences(f"{metric.title}.", provenance.time_notes(records))
    if metric is RATIO:
        return sentences(f"{metric.title}.", provenance.mark_notes(records))
    return f"{metric.title}."


def pivot(
    name: str, records: Sequence[Record], axes: Axes, metric: Metric, rows: Sequence[str], columns: Sequence[str]
) -> Table:
    """Lay out one metric in a grid. `rows` and `columns` name the axes whose values run down and across it.

    Nothing is averaged or dropped: an axis that varies, and that neither list names, is added to the rows.
    """
    # The patches in a frame follow from its size, so the two are one axis.
    placed = {"size" if axis == "patches" else axis for axis in (*rows, *columns)}
    unplaced = [axis for axis in ("model", *axes.of_models, *axes.shared) if axis not in placed]
    row_axes = [*rows, *unplaced]

    def column_header(record: Record) -> str:
        if len(columns) == 1 and columns[0] in ("model", "machine"):
            return str(value(record, columns[0]))
        return axes.describe(record, columns) or metric.title

    def row_labels(record: Record) -> tuple[str, ...]:
        values = [value(record, axis) for axis in row_axes]
        return tuple(MISSING if axis_value is None else str(axis_value) for axis_value in values)

    def shown_cell(record: Record | None) -> str:
        return MISSING if record is None else metric.with_marks(record)

    def csv_cell(record: Record | None) -> str:
        return "" if record is None else metric.figure(record, with_cause=True).in_full()

    in_column_order = sorted(records, key=lambda record: [rank(record, axis) for axis in columns])
    column_headers = list(group(in_column_order, column_header))
    # grid[row's labels][column's header] lists the records of one cell.
    grid = {labels: group(members, column_header) for labels, members in group(records, row_labels).items()}
    # If no axis tells two records apart they share a cell. Each of them then gets a row, with a number.
    has_repeats = any(len(cell) > 1 for row in grid.values() for cell in row.values())

    shown_rows = []
    csv_rows = []
    sources = []
    for labels, row in grid.items():
        records_by_column = [row.get(header, []) for header in column_headers]
        for repeat, row_records in enumerate(zip_longest(*records_by_column), 1):
            leading_cells = [*labels, str(repeat)] if has_repeats else list(labels)
            shown_rows.append([*leading_cells, *map(shown_cell, row_records)])
            # A shown latency has the time of optical flow beside it. A CSV cell has not, so its row says so.
            if leading_cells and metric.timed and any(record and record.flow_ms for record in row_records):
                leading_cells[0] += " (without flow)"
            csv_rows.append([*leading_cells, *map(csv_cell, row_records)])
            sources.append(row_records)

    leading_headers = [*row_axes, "record"] if has_repeats else row_axes
    headers = [*leading_headers, *column_headers]
    return Table(
        name,
        headers,
        shown_rows,
        _pivot_caption(records, metric),
        plain=Table(name, headers, csv_rows),
        setting=provenance.setting(records, metric.title),
        sources=sources,
    )
