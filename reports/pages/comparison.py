"""The article's comparison table, measured."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import label, number
from framecost.reports.formats.document import Block, Heading, Table, table_of
from framecost.reports.sections import claims, provenance
from framecost.reports.sections.details import details, latency_against_macs

_COLUMNS: dict[str, Callable[[Record], str]] = {
    "Extra params (M)": lambda r: number(r.extra_params, 1e6, signed=True),
    "GMACs": cells.gmacs,
    "Latency (ms)": cells.latency,
    "× baseline": cells.ratio,
    "Moved, MB (ms)": cells.movement,
    "In movement": cells.movement_share,
    "Of ceiling": cells.ceiling_share,
    "Field (frames)": cells.field,
    "Order": cells.order,
    "Claims": claims.tally,
}


def _caption(records: Sequence[Record]) -> str:
    own = [record for record in records if record.baseline == record.model]
    names = (f"{record.model} on {record.backbone}" if record.backbone else record.model for record in own)
    baselines = ", ".join(dict.fromkeys(names)) or "none; add --baseline MODEL"
    return (
        f"All measured: {provenance.conditions(records)}. Baselines, each on its row's input: {baselines}. "
        "Ratios carry their 95% interval, and leave out flow estimation. "
        "The shares are of the time, with conversions inside convolutions, and of the matrix-product ceiling. "
        f"The field is given at the last layer with a time axis, then at the output.{cells.legend(records)}"
    )


def _columns(records: Sequence[Record]) -> dict[str, Callable[[Record], str]]:
    return _COLUMNS | ({"Output error": cells.output_error} if any(record.exported_file for record in records) else {})


def differences(name: str, records: Sequence[Record]) -> Table:
    columns = {"Model": label, **_columns(records)}
    columns["GMACs"] = lambda r: cells.gmacs(r) + (f" ({number(r.extra_macs, 1e9, signed=True)})" if r.baseline else "")
    columns = {"GMACs (extra)" if header == "GMACs" else header: cell for header, cell in columns.items()}
    if not any(record.claims for record in records):
        del columns["Claims"]
    return table_of(name, records, columns, _caption(records))


def overview(records: Sequence[Record]) -> list[Table]:
    """The article's rows, then every other model."""
    rows = sorted((record for record in records if record.article_row), key=lambda r: r.article_row or ())
    variants = [record for record in records if not record.article_row]

    def approach(record: Record) -> str:
        return f"{record.article_row[1]}: {label(record)}" if record.article_row else ""

    tables = [
        table_of("comparison", rows, {"Approach": approach, **_columns(records)}, _caption(records)),
        replace(differences("variants", variants), caption="" if rows else _caption(records)),
    ]
    return [table for table in tables if table.rows]


def comparison(records: Sequence[Record]) -> list[Block]:
    first, *others = overview(records)
    variants: list[Block] = [Heading("Variants"), *others] if others else []
    title = Heading("What each way of modelling time costs", 1)
    return [title, first, *latency_against_macs(records), *variants, *details(records)]


def modern_overview(records: Sequence[Record]) -> list[Table]:
    """One table, in the order of time over the baseline within each baseline's rows."""
    baselines = [record.baseline for record in records]
    rows = sorted(records, key=lambda r: (baselines.index(r.baseline), r.model != r.baseline, r.latency_ratio or 0))
    return [differences("modern", rows)]


def modern(records: Sequence[Record]) -> list[Block]:
    title = Heading("What today's ways of modelling time cost", 1)
    return [title, *modern_overview(records), *latency_against_macs(records), *details(records)]
