"""The report that suits a set of records."""

from collections import defaultdict
from collections.abc import Sequence

from framecost.bench.records import Record
from framecost.reports import comparison, efficiency, published
from framecost.reports.document import Block, Table

_KINDS = {
    "comparison": (comparison.overview, comparison.comparison),
    "efficiency": (efficiency.overview, efficiency.efficiency),
    "published": (published.overview, published.published),
}
_TELLING_AXES = ("backbone", "frames", "size", "classes", "batch")


def _told_apart(records: Sequence[Record]) -> list[Record]:
    """Rows of one model show, beside its options, the axes on which they differ."""
    namesakes = defaultdict(list)
    for record in records:
        namesakes[record.model].append(record)

    def shown(record: Record) -> Record:
        axes = [a for a in _TELLING_AXES if len({getattr(other, a) for other in namesakes[record.model]}) > 1]
        return record.model_copy(update={"options": record.options | {a: getattr(record, a) for a in axes}})

    return [shown(record) for record in records]


def report_of(records: Sequence[Record]) -> tuple[list[Table], list[Block]]:
    """The tables for the terminal, and the whole report."""
    overview, document = _KINDS[records[0].run.kind]
    records = _told_apart(records)
    return overview(records), document(records)
