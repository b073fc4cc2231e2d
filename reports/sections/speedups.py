"""How much faster each model is in one way of running it than in another."""

from collections.abc import Sequence

from framecost.axes import axes_of
from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.drift import CROSSES, CROSSING_NOTE, comparable, paired_ratio
from framecost.reports.data.grouping import Axes, caveats, group, value
from framecost.reports.formats.document import Block, Heading, Table


def speedup(before: Record, after: Record) -> str:
    """How much faster `after` is."""
    if paired := paired_ratio(before, after):
        return cells.with_interval(*paired)
    slow, fast = comparable([before, after])
    return f"{slow.middle / fast.middle:.2f} {CROSSES}"


def speedup_table(records: Sequence[Record], axes: Axes, way: str) -> Table:
    """A table of speed-ups over the way that the records name first."""
    timed = [record for record in records if record.latency_ms]
    first = value(timed[0], way) if timed else None
    rows = []
    for name, members in group(timed, lambda record: axes.name(record, way)).items():
        for before in [record for record in members if value(record, way) == first][:1]:
            rows += [
                [
                    name + caveats([r]),
                    str(value(r, way)),
                    *map(cells.number, (before.latency_ms, r.latency_ms)),
                    speedup(before, r),
                ]
                for r in members
                if r is not before
            ]
    caption = f"The speed-up over {way}={first}, with its 95% interval where the two were timed in alternation."
    caption += f" {CROSSING_NOTE}" if any(row[-1].endswith(CROSSES) for row in rows) else ""
    headers = ["Model", way, f"Latency at {way}={first} (ms)", "Latency (ms)", "Speed-up"]
    return Table(f"speedup-by-{way}", headers, rows, caption)


def speedup_tables(records: Sequence[Record], axes: Axes) -> dict[str, Table]:
    tables = {way: speedup_table(records, axes, way) for way in axes_of("way") if way in axes.swept}
    return {way: table for way, table in tables.items() if table.rows}


def speedup_section(tables: dict[str, Table]) -> list[Block]:
    return [block for way, table in tables.items() for block in (Heading(f"Speed-up by {way}"), table)]
