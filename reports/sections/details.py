"""What every report of `framecost table` shares: the order of its sections, and the folded tables at its end."""

from collections.abc import Sequence

from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import MACS, columns_of
from framecost.reports.data.figures import exact, number
from framecost.reports.data.naming import row_name
from framecost.reports.data.words import sentences, settings
from framecost.reports.formats.document import (
    MISSING,
    Block,
    Columns,
    Folded,
    Heading,
    Report,
    Table,
    section,
    table_of,
)
from framecost.reports.sections import provenance, runtimes
from framecost.reports.sections.accuracy import front_findings, supplied
from framecost.reports.sections.claims import claim_section
from framecost.reports.sections.estimates import with_estimates
from framecost.reports.sections.page import page


def _counts_table(records: Sequence[Record]) -> Table:
    """The counts with all their digits. `bound()` is a ≥ where the macs leave out some operators."""
    columns: Columns[Record] = {
        "Model": row_name,
        "Parameters": lambda row: exact(row.params),
        "Extra params": lambda row: exact(row.extra_params),
        "Macs": lambda row: MACS.figure(row).bound() + exact(row.macs),
        "Extra macs": lambda row: exact(row.extra_macs),
        "Bytes moved": lambda row: exact(row.bytes_moved),
        "Extra bytes": lambda row: exact(row.extra_bytes_moved),
    }
    if any(record.elementwise_ops is not None for record in records):
        columns["Elementwise ops"] = lambda row: exact(row.elementwise_ops)
    return table_of("counts", records, columns, "Extra is over the row's baseline, on the same input.")


def _fvcore_agreement(record: Record) -> str:
    if record.fvcore_macs is None or record.macs is None:
        return "not traced"
    return "equal" if record.fvcore_macs == record.macs else f"differs: {exact(record.fvcore_macs)}"


def _missed_by_stock_fvcore(record: Record) -> str:
    """The macs that fvcore misses as it is shipped, without the formulas that framecost adds to it."""
    if record.fvcore_macs is None or record.stock_fvcore_macs is None:
        return MISSING
    missed = record.fvcore_macs - record.stock_fvcore_macs
    operators = ", ".join(name.removeprefix("aten::") for name in record.stock_fvcore_misses)
    return f"{number(missed, unit=1e9)} G in {operators}" if missed else "nothing"


def _fvcore_table(records: Sequence[Record]) -> Table:
    """Our count of macs beside that of fvcore, an independent library that counts FLOPs."""
    columns: Columns[Record] = {
        "Model": row_name,
        "GMACs": cells.all_arithmetic,
        "fvcore's macs": _fvcore_agreement,
        "fvcore total (G)": lambda row: number(row.fvcore_total, unit=1e9, digits=4),
        "Stock fvcore misses": _missed_by_stock_fvcore,
    }
    caption = (
        "fvcore traces a real run, with handles added for the operators that it lacks or miscounts. Its total "
        "adds normalisation and pooling to the macs, and is what model zoos print as FLOPs."
    )
    return table_of("fvcore", records, columns, caption)


def _interval_cell(record: Record) -> str:
    """The latency's interval, which is followed by "noisy" or "busy" where they apply."""
    interval = figures.span(record.interval_ms)
    flags = cells.flags(record)
    return f"{interval} ({', '.join(flags)})" if flags else interval


def _samples_cell(record: Record) -> str:
    """The number of processes, times the fewest samples that one of them took."""
    return f"{len(record.samples_per_process)} × {min(record.samples_per_process, default=0)}"


def _page_faults_cell(record: Record) -> str:
    return MISSING if record.page_faults is None else number(round(record.page_faults), digits=1)


def _timing_table(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": row_name,
        # The next column says whether the machine was busy, so this one leaves that mark out.
        "Latency (ms)": lambda row: cells.time_with_flow(row.but(busy=False)),
        "95% interval": _interval_cell,
        "Processes × calls": _samples_cell,
        **columns_of("movement_ms", "extra_movement_ms", "conversion_ms", "movement_share", "ceiling_share"),
        **columns_of("peak_memory_mb", "resident_mb"),
        "Page faults": _page_faults_cell,
    }
    caption = (
        "Moving is the time in operators that only move data, and converting is between layouts inside convolutions. "
        "Page faults are for one call."
    )
    return table_of("timing", records, columns, sentences(caption, provenance.mark_notes(records)))


def _probe_clip_cell(record: Record) -> str:
    """The frames and the size of the clip that the model was probed with, which may differ from the timed clip."""
    if not record.probe_frames:
        return MISSING
    # Only a case whose frames are not square has a `frame_width`.
    if record.frame_width and record.probe_size == record.size:
        return f"{record.probe_frames} × {cells.size(record)}"
    return f"{record.probe_frames} × {record.probe_size}²"


def _probe_table(records: Sequence[Record]) -> Table:
    """Whether each model sees the order of frames, its receptive field in frames, and whether it is causal."""
    columns: Columns[Record] = {
        "Model": row_name,
        "Order": lambda row: exact(row.order),
        "Probed layer": lambda row: row.probe_layer or "output",
        "Field there": lambda row: exact(row.receptive_field),
        "Causal there": lambda row: exact(row.causal),
        "Field at output": lambda row: exact(row.output_receptive_field),
        "Probe clip": _probe_clip_cell,
    }
    caption = (
        "The probed layer is the last one with a time axis. A field wider than the timed clip is what the "
        "network would see of a longer one."
    )
    return table_of("behaviour", records, columns, caption)


def _options_cell(record: Record) -> str:
    """All of the model's options that have a value, defaults included."""
    options = record.default_options | {"classes": record.classes} | record.options
    return settings({name: value for name, value in sorted(options.items()) if value is not None})


def _models_table(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": row_name,
        "Stands for": lambda row: row.model if row.label else MISSING,
        "Input": cells.shape,
        "Backbone": lambda row: exact(row.backbone),
        "Options": _options_cell,
        "What it does": lambda row: row.summary,
    }
    return table_of("models", records, columns).without_empty_columns()


def _details_section(records: Sequence[Record]) -> list[Block]:
    """A folded table for each kind of measurement that the records hold."""
    tables = [Folded("Exact counts", [_counts_table(records)])]
    if any(record.fvcore_macs is not None for record in records):
        tables.append(Folded("The count, checked by fvcore", [_fvcore_table(records)]))
    if any(record.latency_ms for record in records):
        tables.append(Folded("Time and memory", [_timing_table(records)]))
    if any(record.probe_frames for record in records):
        tables.append(Folded("Order and receptive field", [_probe_table(records)]))
    tables.append(Folded("Models", [_models_table(records)]))
    return section("Details", *tables)


def table_page(
    title: str, records: Sequence[Record], findings: Sequence[str], body: Sequence[Block], main: Table, screen: Table
) -> Report:
    """Make the report of a table of models, from a page's own `body` and the sections that all such pages end with.

    `main` is the table that --format prints, and `screen` the one that the terminal shows otherwise.
    If the models ran on several runtimes, the report leads with how the runtimes rank them.
    """
    if ranking := runtimes.ranking_table(records):
        findings = [*runtimes.runtime_findings(records), *front_findings(supplied(records))]
        screen = ranking
        body = [
            Heading("Across runtimes"),
            ranking,
            *runtimes.ranking_change_blocks(records),
            Heading("Each model on each runtime"),
            *body,
        ]
    method = [
        provenance.counting_method(records),
        *provenance.timing_method(records),
        *provenance.probing_method(records),
    ]
    body = [
        *body,
        *runtimes.export_section(records),
        *provenance.closing_sections(records, method),
        *_details_section(records),
        *claim_section(records),
    ]
    return with_estimates(page(title, records, findings, body, main, screen), records)
