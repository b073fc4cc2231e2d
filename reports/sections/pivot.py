"""One metric, with axes down the side and across the top."""

from collections.abc import Sequence

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.drift import crosses_rounds, legend
from framecost.reports.data.grouping import Axes, group, value
from framecost.reports.data.metrics import Metric
from framecost.reports.formats.document import Table


def pivot(
    name: str, records: Sequence[Record], axes: Axes, metric: Metric, rows: Sequence[str], columns: Sequence[str]
) -> Table:
    """Nothing is ever averaged: an axis that varies and was not placed joins the rows."""
    placed = {"size" if axis == "patches" else axis for axis in (*rows, *columns)}
    rows = [*rows, *(axis for axis in ("model", *axes.own, *axes.shared) if axis not in placed)]

    def heading(record: Record) -> str:
        if len(columns) == 1 and columns[0] in ("model", "machine"):
            return str(value(record, columns[0]))
        return axes.describe(record, columns) or metric.title

    def numeric_order(record: Record) -> list[float]:
        return [v if isinstance(v := value(record, axis), int | float) else 0 for axis in columns]

    firsts = [members[0] for members in group(records, lambda r: tuple(value(r, a) for a in columns)).values()]
    headings = list(dict.fromkeys(map(heading, sorted(firsts, key=numeric_order))))
    cell = metric.cell(rounds=crosses_rounds(records))
    shown, plain = [], []
    for key, members in group(records, lambda record: tuple(value(record, axis) for axis in rows)).items():
        found = {heading(record): record for record in members}
        side = [cells.MISSING if part is None else str(part) for part in key]
        shown.append([*side, *(cell(found[h]) if h in found else cells.MISSING for h in headings)])
        if metric.timed and any(record.flow_ms for record in members):
            side[0] += " (without flow)"
        plain.append([*side, *(metric.figure(found[h]) if h in found else "" for h in headings)])
    caption = f"{metric.title}. {legend(records) if metric.timed else ''}".strip()
    return Table(name, [*rows, *headings], shown, caption, Table(name, [*rows, *headings], plain))
