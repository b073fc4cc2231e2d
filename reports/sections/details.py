"""What every report of `framecost table` shares: its frame, and the folded tables at its end."""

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


def _counts(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": row_name,
        "Parameters": lambda r: exact(r.params),
        "Extra params": lambda r: exact(r.extra_params),
        "Macs": lambda r: MACS.figure(r).bound() + exact(r.macs),
        "Extra macs": lambda r: exact(r.extra_macs),
        "Bytes moved": lambda r: exact(r.bytes_moved),
        "Extra bytes": lambda r: exact(r.extra_bytes_moved),
    }
    if any(record.elementwise_ops is not None for record in records):
        columns["Elementwise ops"] = lambda r: exact(r.elementwise_ops)
    return table_of("counts", records, columns, "Extra is over the row's baseline, on the same input.")


def _agreement(record: Record) -> str:
    if record.fvcore_macs is None or record.macs is None:
        return "not traced"
    return "equal" if record.fvcore_macs == record.macs else f"differs: {exact(record.fvcore_macs)}"


def _stock_shortfall(record: Record) -> str:
    if record.fvcore_macs is None or record.stock_fvcore_macs is None:
        return MISSING
    missed = record.fvcore_macs - record.stock_fvcore_macs
    operators = ", ".join(name.removeprefix("aten::") for name in record.stock_fvcore_misses)
    return f"{number(missed, 1e9)} G in {operators}" if missed else "nothing"


def _second_count(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": row_name,
        "GMACs": cells.all_arithmetic,
        "fvcore's macs": _agreement,
        "fvcore total (G)": lambda r: number(r.fvcore_total, 1e9, digits=4),
        "Stock fvcore misses": _stock_shortfall,
    }
    caption = (
        "fvcore traces a real run, with handles added for the operators that it lacks or miscounts. Its total "
        "adds normalisation and pooling to the macs, and is what model zoos print as FLOPs."
    )
    return table_of("fvcore", records, columns, caption)


def _timing(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": row_name,
        "Latency (ms)": lambda r: cells.time_with_flow(r.but(busy=False)),
        "95% interval": lambda r: (
            figures.span(r.interval_ms) + (f" ({', '.join(cells.flags(r))})" if cells.flags(r) else "")
        ),
        "Processes × calls": lambda r: f"{len(r.samples_per_process)} × {min(r.samples_per_process, default=0)}",
        **columns_of("movement_ms", "extra_movement_ms", "conversion_ms", "movement_share", "ceiling_share"),
        **columns_of("peak_memory_mb", "resident_mb"),
        "Page faults": lambda r: number(r.page_faults and round(r.page_faults), digits=1),
    }
    caption = (
        "Moving is the time in operators that only move data, and converting is between layouts inside convolutions. "
        "Page faults are for one call."
    )
    return table_of("timing", records, columns, sentences(caption, provenance.mark_notes(records)))


def _probe_clip(record: Record) -> str:
    is_own = record.frame_width and record.probe_size == record.size
    return f"{record.probe_frames} × {cells.size(record) if is_own else f'{record.probe_size}²'}"


def _behaviour(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": row_name,
        "Order": lambda r: exact(r.order),
        "Probed layer": lambda r: r.probe_layer or "output",
        "Field there": lambda r: exact(r.receptive_field),
        "Causal there": lambda r: exact(r.causal),
        "Field at output": lambda r: exact(r.output_receptive_field),
        "Probe clip": lambda r: _probe_clip(r) if r.probe_frames else MISSING,
    }
    caption = (
        "The probed layer is the last one with a time axis. A field wider than the timed clip is what the "
        "network would see of a longer one."
    )
    return table_of("behaviour", records, columns, caption)


def _models(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": row_name,
        "Stands for": lambda r: r.model if r.label else MISSING,
        "Input": cells.shape,
        "Backbone": lambda r: exact(r.backbone),
        "Options": lambda r: settings(
            {k: v for k, v in sorted((r.default_options | {"classes": r.classes} | r.options).items()) if v is not None}
        ),
        "What it does": lambda r: r.summary,
    }
    return table_of("models", records, columns).without_empty_columns()


def _details(records: Sequence[Record]) -> list[Block]:
    tables = {
        "Exact counts": (_counts, True),
        "The count, checked by fvcore": (_second_count, any(record.fvcore_macs is not None for record in records)),
        "Time and memory": (_timing, any(record.latency_ms for record in records)),
        "Order and receptive field": (_behaviour, any(record.probe_frames for record in records)),
        "Models": (_models, True),
    }
    return section("Details", *(Folded(title, [table(records)]) for title, (table, is_due) in tables.items() if is_due))


def table_page(
    title: str, records: Sequence[Record], findings: Sequence[str], body: Sequence[Block], main: Table, screen: Table
) -> Report:
    """The report of a table. On several runtimes, it starts with how they rank the models."""
    if ranking := runtimes.ranking_table(records):
        findings, screen = [*runtimes.runtime_findings(records), *front_findings(supplied(records))], ranking
        body = [
            Heading("Across runtimes"),
            ranking,
            *runtimes.swaps(records),
            Heading("Each model on each runtime"),
            *body,
        ]
    steps = [
        provenance.counting_method(records),
        *provenance.timing_method(records),
        *provenance.probing_method(records),
    ]
    body = [*body, *runtimes.export_section(records), *provenance.closing_sections(records, steps), *_details(records)]
    report = page(title, records, findings, [*body, *claim_section(records)], main, screen)
    return with_estimates(report, records)
