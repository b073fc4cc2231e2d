"""What is fast enough: the longest clip that fits a budget, and the streams that keep up with their frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from framecost.bench.records.measurements import OUTSIDE_TORCH
from framecost.bench.records.record import Record
from framecost.reports.data.cells import BLIND, LATENCY
from framecost.reports.data.comparing import total_time
from framecost.reports.data.figures import Figure, exact, number
from framecost.reports.data.naming import Axes, users_rows
from framecost.reports.data.words import distinct, listed, sentences, texts_that_apply
from framecost.reports.formats.document import MISSING, Columns, Table, table_of
from framecost.reports.sections import provenance


def _memory(record: Record) -> Figure:
    """The peak memory. Where nothing was timed it is estimated: for the named GPUs, or else for this machine."""
    if _is_only_counted(record):
        on_gpus = [on.memory_mb or 0 for on in record.estimates]
        return Figure(max(on_gpus, default=record.estimated_memory_mb or 0) or None, "estimated")
    # Only the resident peak covers what a native library allocates.
    unseen = record.resident_mb if OUTSIDE_TORCH in record.uncounted and record.device == "cpu" else None
    return Figure(max(record.peak_memory_mb or 0, record.token_memory_mb or 0, unseen or 0) or None)


def _is_only_counted(record: Record) -> bool:
    return record.status == "ok" and record.latency_ms is None and "latency" not in record.doubts


def _total_ms(record: Record) -> float:
    # Every frame of a stream has the deadline, so a median would let half of them miss it.
    return record.p99_ms or total_time(record).middle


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
        if not self.ms or record.p99_ms or record.latency_ms is None:
            return False
        _, low, high = total_time(record)
        return low <= self.ms < high

    def _time(self, record: Record, unit: str = "") -> str:
        qualifier = " (p99)" if record.p99_ms else " (uncertain)" if self._is_uncertain(record) else ""
        return f"{number(_total_ms(record))}{unit}{qualifier}"

    def _unknown(self, record: Record) -> str | None:
        """Why the record says nothing about the budget."""
        if _is_only_counted(record) and not self.ms:
            is_known = _memory(record).value and record.macs is not None and OUTSIDE_TORCH not in record.uncounted
            return None if is_known and record.counted_by != "graph" else "no estimate"
        if record.latency_ms is None:
            return LATENCY.figure(record, with_cause=True).absence or "not timed"
        return "flow not timed" if self.ms and "flow" in record.doubts else None

    def _obstacle(self, record: Record) -> str | None:
        if unknown := self._unknown(record):
            return unknown
        if self.ms and _total_ms(record) > self.ms:
            return self._time(record, " ms")
        return f"{_memory(record)} MB" if self.mb and (_memory(record).value or 0) > self.mb else None

    def _fit(self, name: str, members: Sequence[Record]) -> Fit:
        if any(record.stream_method == "state" for record in members):
            # It has no window to choose, so its worst record speaks for it.
            worst = max(members, key=lambda r: (bool(self._obstacle(r)), _total_ms(r) if r.latency_ms else -math.inf))
            best, beyond = (None, worst) if self._obstacle(worst) else (worst, None)
            return Fit(name, best, beyond, worst.order, carries_state=True)
        best = next((record for record in reversed(members) if not self._obstacle(record)), None)
        beyond = next((record for record in members if not best or record.frames > best.frames), None)
        return Fit(name, best, beyond, (best or members[0]).order, carries_state=False)

    def fits(self, records: Sequence[Record], axes: Axes) -> list[Fit]:
        return [self._fit(name, members) for name, members in axes.series(records, "frames").items()]

    def findings(self, fits: Sequence[Fit]) -> list[str]:
        """What fits. If the user's models stand among others, they have a finding of their own first."""
        models = {record.model for record in users_rows([r for fit in fits for r in (fit.best, fit.beyond) if r])}
        own = [fit for fit in fits if any(record and record.model in models for record in (fit.best, fit.beyond))]
        return [*self._answers(own)[:1], *self._answers(fits)] if len(own) < len(fits) else self._answers(fits)

    def _answers(self, fits: Sequence[Fit]) -> list[str]:
        def named(fit: Fit) -> str:
            assert fit.best
            length = None if fit.carries_state else f"T={fit.best.frames}"
            notes = [length, BLIND.get(fit.order or ""), "uncertain" if self._is_uncertain(fit.best) else None]
            return f"{fit.name} ({', '.join(filter(None, notes))})" if any(notes) else fit.name

        windowed = [(fit.best.frames, fit) for fit in fits if fit.best and not fit.carries_state]
        answers = {
            "The longest clips within the budget: {}.": [named(f) for _, f in sorted(windowed, key=lambda e: -e[0])],
            "Any length fits for {}.": [named(fit) for fit in fits if fit.best and fit.carries_state],
            "None of the clips fits for {}.": [
                fit.name for fit in fits if not fit.best and fit.beyond and not self._unknown(fit.beyond)
            ],
        }
        found = [sentence.format(listed(names, 6)) for sentence, names in answers.items() if names]
        is_estimated = any(_is_only_counted(record) for fit in fits for record in (fit.best, fit.beyond) if record)
        return [f"By estimate, {each[0].lower()}{each[1:]}" for each in found] if is_estimated else found

    def _next(self, fit: Fit) -> str:
        if fit.carries_state:
            return str(self._obstacle(fit.beyond)) if fit.beyond else "it carries state, so T sets no cost"
        return f"T={fit.beyond.frames}: {self._obstacle(fit.beyond)}" if fit.beyond else "no larger T was tried"

    def table(self, fits: Sequence[Fit], records: Sequence[Record]) -> Table:
        columns: Columns[Fit] = {
            "Model": lambda fit: fit.name,
            "Largest T": lambda fit: "none" if not fit.best else "any" if fit.carries_state else str(fit.best.frames),
            "Latency (ms)": lambda fit: self._time(fit.best) if fit.best and fit.best.latency_ms else MISSING,
            "Peak memory (MB)": lambda fit: str(_memory(fit.best)) if fit.best else MISSING,
        }
        if any(record.order for record in records):
            columns["Order"] = lambda fit: exact(fit.order)
        columns["Next"] = self._next
        if self.mb and not self.ms and any(map(_is_only_counted, records)) and not any(r.latency_ms for r in records):
            where = "on CUDA" if any(record.estimates for record in records) else "on this machine"
            names = {"Peak memory (MB)": "Estimated memory (MB)"}
            columns = {names.get(name, name): cell for name, cell in columns.items() if name != "Latency (ms)"}
            caption = f"The largest counted T within {self.mb:g} MB, by torch's peak {where}, estimated from shapes."
            setting = provenance.setting(records, f"Within {self.mb:g} MB, estimated", here=False)
            return table_of("budget", fits, columns, caption, setting=setting)

        has_clips = any(record.mode != "stream" for record in records)
        measures = {
            "the median latency with any optical flow": has_clips,
            "the 99th percentile of a stream's time for each frame": any(r.mode == "stream" for r in records),
        }
        lacks_order = not all(record.order for record in records if record.latency_ms and record.frames > 1)
        limits = " and ".join(f"{amount:g} {unit}" for amount, unit in ((self.ms, "ms"), (self.mb, "MB")) if amount)
        caption = sentences(
            f"The largest measured T within {limits}, by {distinct(texts_that_apply(measures))}.",
            "Uncertain: the budget lies inside the 95% interval." if has_clips else "",
            "Where the order is not given, framecost probe finds it." if lacks_order else "",
        )
        return table_of("budget", fits, columns, caption, setting=provenance.setting(records, f"Within {limits}"))
