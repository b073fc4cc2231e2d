"""The comparison table of pytest --benchmark."""

from collections.abc import Sequence

from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import columns_of
from framecost.reports.data.naming import approach, group, row_name
from framecost.reports.formats.document import Block, Columns, Heading, Report, Table, table_of
from framecost.reports.sections import provenance
from framecost.reports.sections.explanations import Term
from framecost.reports.sections.page import page

TIMING = (
    "Latency is pytest-benchmark's median, in eval mode without gradients, with the device synchronised. "
    "Benchmarks run one after another in one process, so the machine's drift falls on them unequally, and the "
    "quartiles do not show it. framecost table and framecost gate time in alternation."
)


def _input(record: Record) -> str:
    return "" if record.own_inputs is not None else f"T={record.frames}, N={record.patches}"


def _table(position: int, records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": approach,
        "Input": cells.shape,
        **columns_of("params", *(["extra_params"] if any(record.baseline for record in records) else [])),
        "GMACs": cells.all_arithmetic,
        **columns_of("bytes_moved"),
        "Latency (ms)": cells.time_with_flow,
        "Quartiles (ms)": lambda r: figures.span(r.quartiles_ms),
    }
    if any(record.order for record in records):
        columns |= {"Field": cells.field, "Order": cells.order}
    rows = sorted(records, key=lambda record: (record.article_row is None, record.article_row or ()))
    return table_of(f"benchmarks-{position}", rows, columns, f"All measured: {provenance.conditions(records)}.")


def _findings(given: str, records: Sequence[Record]) -> list[str]:
    timed = sorted((record for record in records if record.latency_ms), key=lambda record: record.latency_ms or 0)
    ends = dict.fromkeys(f"{cells.time_with_flow(r)} ms for {row_name(r)}" for r in timed[:1] + timed[-1:])
    subject = f"At {given}, a call" if given else "A call"
    return [f"{subject} takes {'from ' if len(ends) > 1 else ''}{' to '.join(ends)}."] if ends else []


def pytest_report(records: Sequence[Record]) -> Report:
    largest_first = sorted(records, key=lambda r: (0, 0) if r.own_inputs is not None else (-r.size, -r.frames))
    tables, body, found = [], list[Block](), []
    for position, (given, members) in enumerate(group(largest_first, _input).items(), 1):
        tables.append(table := _table(position, members))
        body += [Heading(given), table] if given else [table]
        found += _findings(given, members)
    body += provenance.closing_sections(
        records, [provenance.counting_method(records), TIMING, *provenance.probing_method(records)]
    )
    return page(
        "Benchmarks", records, found, body, tables[0], terms=[Term.T_AND_N] if any(map(_input, records)) else []
    )
