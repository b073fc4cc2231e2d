"""The comparison table of pytest --benchmark."""

from collections.abc import Callable, Sequence

from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.figures import METRICS, PARAMS
from framecost.reports.data.grouping import group
from framecost.reports.formats.document import Block, Heading, Report, Table, table_of
from framecost.reports.sections import method, provenance
from framecost.reports.sections.page import page

TIMING = (
    "Latency is pytest-benchmark's median, in eval mode without gradients, with the device synchronised. "
    "Benchmarks run one after another in one process, so the machine's drift falls on them unequally, and the "
    "quartiles do not show it. framecost table and framecost gate time in alternation."
)


def _name(record: Record) -> str:
    return record.label or (f"{record.article_row[1]}: {record.model}" if record.article_row else record.model)


def _input(record: Record) -> str:
    return "" if record.own_inputs is not None else f"T={record.frames}, N={record.patches}"


def _table(position: int, records: Sequence[Record]) -> Table:
    columns: dict[str, Callable[[Record], str]] = {"Model": _name, "Input": cells.shape}
    columns["Params (M)"] = PARAMS
    if any(record.baseline for record in records):
        columns["Extra params (M)"] = METRICS["extra_params"]
    columns["GMACs"] = figures.all_arithmetic
    columns["Moved (MB)"] = METRICS["bytes_moved"]
    columns["Latency (ms)"] = figures.time_with_flow
    columns["Quartiles (ms)"] = lambda r: cells.span(r.quartiles_ms)
    if any(record.order for record in records):
        columns |= {"Field": cells.field, "Order": cells.order}
    rows = sorted(records, key=lambda record: (record.article_row is None, record.article_row or ()))
    return table_of(f"benchmarks-{position}", rows, columns, f"All measured: {provenance.conditions(records)}.")


def _by_input(records: Sequence[Record]) -> dict[str, Table]:
    ordered = sorted(records, key=lambda r: (0, 0) if r.own_inputs is not None else (-r.size, -r.frames))
    return {name: _table(n, members) for n, (name, members) in enumerate(group(ordered, _input).items(), 1)}


def pytest_report(records: Sequence[Record]) -> Report:
    tables, body, found = _by_input(records), list[Block](), []
    for name, table in tables.items():
        body += [Heading(name), table] if name else [table]
        timed = sorted((r for r in records if _input(r) == name and r.latency_ms), key=lambda r: r.latency_ms or 0)
        ends = dict.fromkeys(f"{figures.time_with_flow(r)} ms for {cells.name(r)}" for r in timed[:1] + timed[-1:])
        found += (
            [f"{f'At {name}, a' if name else 'A'} call takes {'from ' if len(ends) > 1 else ''}{' to '.join(ends)}."]
            if ends
            else []
        )
    steps = [provenance.counting(records), TIMING, *method.probing(records)]
    return page("Benchmarks", found, [*body, *provenance.closing(records, steps)], next(iter(tables.values())))
