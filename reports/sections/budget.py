"""The largest measured T that each model affords."""

from collections.abc import Sequence

from framecost.bench.records.measurements import OUTSIDE_TORCH
from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.grouping import Axes
from framecost.reports.formats.document import Table


def _memory_mb(record: Record) -> float:
    """Only the resident peak covers what a native library allocates."""
    unseen = record.resident_mb if OUTSIDE_TORCH in record.uncounted and record.device == "cpu" else None
    return max(record.peak_memory_mb or 0, unseen or 0)


def budget_table(records: Sequence[Record], axes: Axes, most_ms: float | None, most_mb: float | None) -> Table:
    probed = any(record.order for record in records)

    def total_ms(record: Record) -> float:
        # Every frame of a stream has the deadline, so a median would let half of them miss it.
        return record.p99_ms or record.with_flow(record.latency_ms or 0)

    def qualifier(record: Record) -> str:
        if record.p99_ms:
            return " (p99)"
        low, high = map(record.with_flow, record.interval_ms or (0, 0))
        return " (uncertain)" if most_ms and low <= most_ms < high else ""

    def obstacle(record: Record) -> str | None:
        if record.latency_ms is None:
            return "not timed" if record.status == "ok" and "latency" not in record.doubts else cells.status(record)
        if most_ms and "flow" in record.doubts:
            return "flow not timed"
        if most_ms and total_ms(record) > most_ms:
            return f"{cells.number(total_ms(record))} ms{qualifier(record)}"
        if most_mb and _memory_mb(record) > most_mb:
            return f"{cells.number(_memory_mb(record))} MB"
        return None

    def stateful_row(name: str, members: Sequence[Record]) -> list[str]:
        """The row of a model that carries a state. It has no window to choose, so its worst record speaks for it."""
        worst = max(members, key=lambda record: (bool(obstacle(record)), total_ms(record)))
        order = [cells.exact(worst.order)] if probed else []
        if limit := obstacle(worst):
            return [name, "none", cells.MISSING, cells.MISSING, *order, limit]
        time = cells.number(total_ms(worst)) + qualifier(worst)
        return [
            name,
            "any",
            time,
            cells.number(_memory_mb(worst) or None),
            *order,
            "it carries state, so T sets no cost",
        ]

    def row(name: str, members: Sequence[Record]) -> list[str]:
        if any(record.stream_method == "state" for record in members):
            return stateful_row(name, members)
        best = next((record for record in reversed(members) if not obstacle(record)), None)
        beyond = next((record for record in members if not best or record.frames > best.frames), None)
        limit = f"T={beyond.frames}: {obstacle(beyond)}" if beyond else "no larger T was measured"
        order = [cells.exact((best or members[0]).order)] if probed else []
        if best is None:
            return [name, "none", cells.MISSING, cells.MISSING, *order, limit]
        time = cells.number(total_ms(best)) + qualifier(best)
        return [name, str(best.frames), time, cells.number(_memory_mb(best) or None), *order, limit]

    complete = all(record.order for record in records if record.latency_ms and record.frames > 1)
    unprobed = "" if complete else " Where the order is not given, framecost probe finds it."
    streams = {record.mode == "stream" for record in records}
    measures = [
        *(["the median latency with any optical flow"] if False in streams else []),
        *(["the 99th percentile of a stream's time for each frame"] if True in streams else []),
    ]
    uncertain = " Uncertain: the budget lies inside the 95% interval." if False in streams else ""
    limits = [f"{amount:g} {unit}" for amount, unit in ((most_ms, "ms"), (most_mb, "MB")) if amount]
    return Table(
        "budget",
        ["Model", "Largest T", "Latency (ms)", "Peak memory (MB)", *(["Order"] if probed else []), "Next"],
        [row(name, members) for name, members in axes.series(records, "frames").items()],
        f"The largest measured T within {' and '.join(limits)}, by {' or '.join(measures)}.{uncertain}{unprobed}",
    )
