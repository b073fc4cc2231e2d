"""The largest measured T that each model affords."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from framecost.bench.records.measurements import OUTSIDE_TORCH
from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.figures import LATENCY
from framecost.reports.data.grouping import Axes
from framecost.reports.formats.document import Table, table_of

_BLIND = {"invariant": "blind to order", "reversal-blind": "blind to reversal"}


def _memory_mb(record: Record) -> float:
    """Only the resident peak covers what a native library allocates."""
    unseen = record.resident_mb if OUTSIDE_TORCH in record.uncounted and record.device == "cpu" else None
    return max(record.peak_memory_mb or 0, unseen or 0)


def _total_ms(record: Record) -> float:
    # Every frame of a stream has the deadline, so a median would let half of them miss it.
    return record.p99_ms or record.with_flow(record.latency_ms or 0)


class Fit(NamedTuple):
    """A model's `best` record within the budget, and the next one `beyond` it. With a state, T sets no cost."""

    name: str
    best: Record | None
    beyond: Record | None
    order: str | None
    carries_state: bool


@dataclass(frozen=True)
class Budget:
    ms: float | None
    mb: float | None

    def _is_uncertain(self, record: Record) -> bool:
        low, high = map(record.with_flow, record.interval_ms or (0, 0))
        return bool(self.ms and not record.p99_ms and low <= self.ms < high)

    def _time(self, record: Record, unit: str = "") -> str:
        qualifier = " (p99)" if record.p99_ms else " (uncertain)" if self._is_uncertain(record) else ""
        return f"{cells.number(_total_ms(record))}{unit}{qualifier}"

    def _unknown(self, record: Record) -> str | None:
        """Why the record says nothing about the budget."""
        if record.latency_ms is None:
            return LATENCY.figure(record, says_why=True).absence or "not timed"
        return "flow not timed" if self.ms and "flow" in record.doubts else None

    def _obstacle(self, record: Record) -> str | None:
        if unknown := self._unknown(record):
            return unknown
        if self.ms and _total_ms(record) > self.ms:
            return self._time(record, " ms")
        return f"{cells.number(_memory_mb(record))} MB" if self.mb and _memory_mb(record) > self.mb else None

    def _fit(self, name: str, members: Sequence[Record]) -> Fit:
        if any(record.stream_method == "state" for record in members):
            # It has no window to choose, so its worst record speaks for it.
            worst = max(members, key=lambda record: (bool(self._obstacle(record)), _total_ms(record)))
            best, beyond = (None, worst) if self._obstacle(worst) else (worst, None)
            return Fit(name, best, beyond, worst.order, carries_state=True)
        best = next((record for record in reversed(members) if not self._obstacle(record)), None)
        beyond = next((record for record in members if not best or record.frames > best.frames), None)
        return Fit(name, best, beyond, (best or members[0]).order, carries_state=False)

    def fits(self, records: Sequence[Record], axes: Axes) -> list[Fit]:
        return [self._fit(name, members) for name, members in axes.series(records, "frames").items()]

    def findings(self, fits: Sequence[Fit]) -> list[str]:
        def named(fit: Fit) -> str:
            assert fit.best
            length = None if fit.carries_state else f"T={fit.best.frames}"
            notes = [length, _BLIND.get(fit.order or ""), "uncertain" if self._is_uncertain(fit.best) else None]
            return f"{fit.name} ({', '.join(filter(None, notes))})" if any(notes) else fit.name

        windowed = [(fit.best.frames, fit) for fit in fits if fit.best and not fit.carries_state]
        answers = {
            "The longest clips within the budget: {}.": [named(f) for _, f in sorted(windowed, key=lambda e: -e[0])],
            "Any length fits for {}.": [named(fit) for fit in fits if fit.best and fit.carries_state],
            "No measured clip fits for {}.": [
                fit.name for fit in fits if not fit.best and fit.beyond and not self._unknown(fit.beyond)
            ],
        }
        return [sentence.format(cells.listed(names, 6)) for sentence, names in answers.items() if names]

    def _next(self, fit: Fit) -> str:
        if fit.carries_state:
            return str(self._obstacle(fit.beyond)) if fit.beyond else "it carries state, so T sets no cost"
        return f"T={fit.beyond.frames}: {self._obstacle(fit.beyond)}" if fit.beyond else "no larger T was measured"

    def table(self, fits: Sequence[Fit], records: Sequence[Record]) -> Table:
        columns: dict[str, Callable[[Fit], str]] = {
            "Model": lambda fit: fit.name,
            "Largest T": lambda fit: "none" if not fit.best else "any" if fit.carries_state else str(fit.best.frames),
            "Latency (ms)": lambda fit: self._time(fit.best) if fit.best else cells.MISSING,
            "Peak memory (MB)": lambda fit: cells.number((_memory_mb(fit.best) or None) if fit.best else None),
        }
        if any(record.order for record in records):
            columns["Order"] = lambda fit: cells.exact(fit.order)
        columns["Next"] = self._next

        has_clips, measures, notes = any(record.mode != "stream" for record in records), [], []
        if has_clips:
            measures.append("the median latency with any optical flow")
            notes.append("Uncertain: the budget lies inside the 95% interval.")
        if any(record.mode == "stream" for record in records):
            measures.append("the 99th percentile of a stream's time for each frame")
        if not all(record.order for record in records if record.latency_ms and record.frames > 1):
            notes.append("Where the order is not given, framecost probe finds it.")
        limits = " and ".join(f"{amount:g} {unit}" for amount, unit in ((self.ms, "ms"), (self.mb, "MB")) if amount)
        caption = " ".join([f"The largest measured T within {limits}, by {' or '.join(measures)}.", *notes])
        return table_of("budget", fits, columns, caption)
