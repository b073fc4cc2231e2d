"""The comparison table of pytest --benchmark."""

from collections.abc import Callable, Sequence

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import number
from framecost.reports.data.grouping import group
from framecost.reports.formats.document import Block, Heading, Table, table_of
from framecost.reports.sections import provenance

TIMING = (
    "Latency is pytest-benchmark's median, in eval mode without gradients, with the device synchronised. "
    "Benchmarks run one after another in one process, so the machine's drift falls on them unequally, and the "
    "quartiles do not show it. framecost table and framecost gate time in alternation."
)


def _name(record: Record) -> str:
    return f"{record.article_row[1]}: {record.model}" if record.article_row else record.model


def _input(record: Record) -> str:
    return "" if record.own_inputs is not None else f"T={record.frames}, N={record.patches}"


def _table(position: int, records: Sequence[Record]) -> Table:
    columns: dict[str, Callable[[Record], str]] = {"Model": _name, "Input": cells.shape}
    columns["Params (M)"] = lambda r: number(r.params, 1e6, digits=4)
    if any(record.baseline for record in records):
        columns["Extra params (M)"] = lambda r: number(r.extra_params, 1e6, signed=True)
    columns["GMACs"] = cells.gmacs
    columns["Moved (MB)"] = lambda r: number(r.bytes_moved, 1e6)
    columns["Latency (ms)"] = cells.latency
    columns["Quartiles (ms)"] = lambda r: cells.span(r.quartiles_ms)
    if any(record.order for record in records):
        columns |= {"Field (frames)": cells.field, "Order": cells.order}
    rows = sorted(records, key=lambda record: (record.article_row is None, record.article_row or ()))
    return table_of(f"benchmarks-{position}", rows, columns, f"All measured: {provenance.conditions(records)}.")


def _by_input(records: Sequence[Record]) -> dict[str, Table]:
    ordered = sorted(records, key=lambda r: (0, 0) if r.own_inputs is not None else (-r.size, -r.frames))
    return {name: _table(n, members) for n, (name, members) in enumerate(group(ordered, _input).items(), 1)}


def overview(records: Sequence[Record]) -> list[Table]:
    return list(_by_input(records).values())


def pytest_report(records: Sequence[Record]) -> list[Block]:
    document: list[Block] = [Heading("Benchmarks", 1)]
    for name, table in _by_input(records).items():
        document += [Heading(name), table] if name else [table]
    method = [provenance.COUNTING, TIMING]
    method += [provenance.PROBING] if any(record.order for record in records) else []
    return [*document, *provenance.closing(records, method)]
