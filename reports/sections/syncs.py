"""A model's syncs: the times that the host would wait for a GPU in one call. `syncs` has their number by FILE:LINE."""

from collections.abc import Mapping

from framecost.bench.records.record import Record
from framecost.reports.data.figures import exact
from framecost.reports.data.naming import row_name
from framecost.reports.data.words import listed
from framecost.reports.formats.document import Table


def syncs_table(name: str, record: Record, syncs: Mapping[str, int]) -> Table:
    rows = [[where, exact(count)] for where, count in syncs.items()]
    caption = f"The times that {row_name(record)} makes the host wait for a GPU in one call. Counted, not measured."
    return Table(name, ["Line", "Syncs"], rows, caption)


def syncs_finding(record: Record, syncs: Mapping[str, int]) -> str:
    total = sum(syncs.values())
    times = "once" if total == 1 else f"{exact(total)} times"
    return f"On a GPU, {row_name(record)} makes the host wait {times} in each call, at {listed(syncs, 3)}."
