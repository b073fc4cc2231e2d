"""One metric, with axes down the side and across the top."""

from collections.abc import Sequence

import pandas as pd

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.comparing import legend
from framecost.reports.data.figures import Metric
from framecost.reports.data.grouping import Axes, group, rank, value
from framecost.reports.formats.document import Table


def pivot(
    name: str, records: Sequence[Record], axes: Axes, metric: Metric, rows: Sequence[str], columns: Sequence[str]
) -> Table:
    """Lay out one metric. Nothing is averaged or dropped: an axis that varies and was not placed joins the rows."""
    placed = {"size" if axis == "patches" else axis for axis in (*rows, *columns)}
    rows = [*rows, *(axis for axis in ("model", *axes.own, *axes.shared) if axis not in placed)]

    def heading(record: Record) -> str:
        if len(columns) == 1 and columns[0] in ("model", "machine"):
            return str(value(record, columns[0]))
        return axes.describe(record, columns) or metric.title

    def numeric_order(record: Record) -> list[float]:
        return [rank(record, axis) for axis in columns]

    firsts = [members[0] for members in group(records, lambda r: tuple(value(r, a) for a in columns)).values()]
    headings = list(dict.fromkeys(map(heading, sorted(firsts, key=numeric_order))))
    sides = [tuple(cells.MISSING if (v := value(r, axis)) is None else str(v) for axis in rows) for r in records]
    frame = pd.DataFrame({"side": pd.Series(sides).factorize()[0], "heading": map(heading, records)})
    # Records that no axis tells apart each get a row.
    frame["repeat"] = frame.groupby(["side", "heading"]).cumcount() + 1
    repeats = bool(frame["repeat"].max() > 1)
    grid = frame.reset_index().pivot(index=["side", "repeat"], columns="heading", values="index")[headings]

    shown, plain = [], []
    for (_, repeat), positions in zip(grid.index, grid.fillna(-1).astype(int).to_numpy().tolist(), strict=True):
        found = [records[position] if position >= 0 else None for position in positions]
        side = [*sides[max(positions)], *([str(repeat)] if repeats else [])]
        shown.append([*side, *(metric.with_marks(record) if record else cells.MISSING for record in found)])
        if side and metric.timed and any(record and record.flow_ms for record in found):
            side[0] += " (without flow)"
        plain.append([*side, *(metric.figure(record, says_why=True).in_full() if record else "" for record in found)])
    headers = [*rows, *(["record"] if repeats else []), *headings]
    caption = f"{metric.title}. {legend(records) if metric.timed else ''}".strip()
    caption += cells.legend(records) if metric.field == "latency_ratio" else ""
    return Table(name, headers, shown, caption, Table(name, headers, plain))
