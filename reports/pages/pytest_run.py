"""The comparison table of pytest --benchmark."""

from collections.abc import Sequence
from operator import attrgetter

from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import LATENCY, columns_of
from framecost.reports.data.naming import approach, group, row_name
from framecost.reports.formats.document import Block, Columns, Heading, Report, Table, table_of
from framecost.reports.sections import provenance
from framecost.reports.sections.explanations import Term
from framecost.reports.sections.page import page

_TIMING_METHOD = (
    "Latency is pytest-benchmark's median, in eval mode without gradients, with the device synchronised. "
    "Benchmarks run one after another in one process, so the machine's drift falls on them unequally, and the "
    "quartiles do not show it. framecost table and framecost gate time in alternation."
)


def _input_heading(record: Record) -> str:
    """Name a clip by its frames, T, and its patches in a frame, N. It is empty if the test made its own inputs."""
    return "" if record.own_inputs is not None else f"T={record.frames}, N={record.patches}"


def _largest_clip_first(record: Record) -> tuple[int, int]:
    """A key that sorts by falling size and frames, and puts the tests with their own inputs last."""
    if record.own_inputs is not None:
        return 0, 0
    return -record.size, -record.frames


def _in_article_order(records: Sequence[Record]) -> list[Record]:
    """The rows of the article's table in its order, and then all others."""
    in_article = [record for record in records if record.article_row is not None]
    others = [record for record in records if record.article_row is None]
    return [*sorted(in_article, key=attrgetter("article_row")), *others]


def _table(position: int, records: Sequence[Record]) -> Table:
    """The table of the benchmarks that share one input. `position` numbers the file that it exports to."""
    columns: Columns[Record] = {"Model": approach, "Input": cells.shape, **columns_of("params")}
    if any(record.baseline for record in records):
        columns |= columns_of("extra_params")
    columns |= {
        "GMACs": cells.all_arithmetic,
        **columns_of("bytes_moved"),
        "Latency (ms)": cells.time_with_flow,
        "Quartiles (ms)": lambda record: figures.span(record.quartiles_ms),
    }
    if any(record.peak_memory_mb is not None for record in records):
        columns |= columns_of("peak_memory_mb")
    if any(record.order for record in records):
        columns |= {"Field": cells.field, "Order": cells.order}
    caption = f"All measured: {provenance.conditions(records)}."
    return table_of(f"benchmarks-{position}", _in_article_order(records), columns, caption)


def _range_of_times(input_heading: str, records: Sequence[Record]) -> list[str]:
    """A sentence that names the fastest and the slowest of the benchmarks that share one input."""
    timed = sorted(filter(LATENCY.of, records), key=attrgetter("latency_ms"))
    if not timed:
        return []
    fastest, slowest = (
        f"{LATENCY.figure(record)} ms{cells.latency_marks(record)}{cells.flow(record)} for {row_name(record)}"
        for record in (timed[0], timed[-1])
    )
    subject = f"At {input_heading}, a call" if input_heading else "A call"
    if fastest == slowest:
        return [f"{subject} takes {fastest}."]
    return [f"{subject} takes from {fastest} to {slowest}."]


def pytest_report(records: Sequence[Record]) -> Report:
    """A table for each input. The one for the largest clip is the main table."""
    by_input = group(sorted(records, key=_largest_clip_first), _input_heading)
    tables = []
    body: list[Block] = []
    findings = []
    for position, (heading, members) in enumerate(by_input.items(), 1):
        table = _table(position, members)
        tables.append(table)
        if heading:
            body.append(Heading(heading))
        body.append(table)
        findings += _range_of_times(heading, members)
    body += provenance.closing_sections(
        records, [provenance.counting_method(records), _TIMING_METHOD, *provenance.probing_method(records)]
    )
    terms = [Term.T_AND_N] if any(map(_input_heading, records)) else []
    return page("Benchmarks", records, findings, body, tables[0], terms=terms)
