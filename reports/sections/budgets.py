"""The longest clip of each model that fits a budget of time or memory. T is the number of frames in a clip."""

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


def _is_only_counted(record: Record) -> bool:
    """Whether the case was never timed, as opposed to one that failed or whose time is withheld."""
    return record.status == "ok" and record.latency_ms is None and "latency" not in record.doubts


def _memory(record: Record) -> Figure:
    """The peak memory in MB. Where nothing was timed it is estimated: for the named GPUs, or else for this machine."""
    if _is_only_counted(record):
        if record.estimates:
            peaks = [estimate.memory_mb for estimate in record.estimates]
        else:
            peaks = [record.estimated_memory_mb]
        return Figure(_highest(peaks), kind="estimated")
    # At a frame rate, the budget is for whole processes, as it is where the streams are counted.
    if record.capacity:
        return Figure(record.capacity.memory_mb)
    peaks = [record.peak_memory_mb, record.token_memory_mb]
    # torch's peak misses what another native library allocates. The process's resident peak includes it.
    if OUTSIDE_TORCH in record.uncounted and record.device == "cpu":
        peaks.append(record.resident_mb)
    return Figure(_highest(peaks))


def _needs_a_run(record: Record) -> bool:
    """Whether a timed run would charge the case for memory that an estimate from shapes does not see.

    That is a stream's full-size frame and its process, another runtime's own memory, or what an optimization adds.
    """
    return record.mode == "stream" or record.runtime != "torch" or (record.optimize != "none" and not record.estimates)


def _highest(peaks_mb: Sequence[float | None]) -> float | None:
    """The highest peak, or None if no peak above zero is known."""
    return max((peak for peak in peaks_mb if peak), default=None)


def _budgeted_ms(record: Record) -> float:
    """The time that is held against the budget: a stream's 99th percentile, or a clip's median with optical flow."""
    # The budget is a deadline for every frame of a stream, and half of the frames take longer than the median.
    return record.p99_ms or total_time(record).middle


class Fit(NamedTuple):
    """How far one model gets within the budget."""

    name: str
    # The record with the most frames that is within the budget.
    best: Record | None
    # The record with the next larger T, which is over the budget or lacks the figure.
    beyond: Record | None
    # Whether the model sees the order of frames, as the probe found it.
    order: str | None
    # Such a model streams by updating a state with each frame, so its cost does not depend on T.
    carries_state: bool

    def records(self) -> list[Record]:
        return [record for record in (self.best, self.beyond) if record is not None]


@dataclass(frozen=True)
class Budget:
    """The most time in ms and the most memory in MB that a call may take. None means no limit."""

    ms: float | None
    mb: float | None

    def _is_uncertain(self, record: Record) -> bool:
        """Whether the time budget lies inside the 95% interval of a clip's time."""
        if not self.ms or record.p99_ms or record.latency_ms is None:
            return False
        _, low, high = total_time(record)
        return low <= self.ms < high

    def _time_text(self, record: Record, unit: str = "") -> str:
        text = f"{number(_budgeted_ms(record))}{unit}"
        if record.p99_ms:
            return f"{text} (p99)"
        return f"{text} (uncertain)" if self._is_uncertain(record) else text

    def _why_unknown(self, record: Record) -> str | None:
        """The reason why the record cannot be held against the budget, or None if it can."""
        if _is_only_counted(record) and not self.ms:
            if _needs_a_run(record):
                return "needs a timed run"
            # An estimate needs the whole model to have been counted in torch, and not from an ONNX graph.
            is_fully_counted = record.macs is not None and OUTSIDE_TORCH not in record.uncounted
            if is_fully_counted and record.counted_by != "graph" and _memory(record).value is not None:
                return None
            return "no estimate"
        if record.latency_ms is None:
            return LATENCY.figure(record, with_cause=True).absence or "not timed"
        if self.ms and "flow" in record.doubts:
            return "flow not timed"
        if self.mb and record.fps and record.capacity is None:
            return "streams not counted"
        return None

    def _why_not_within(self, record: Record) -> str | None:
        """The figure that exceeds the budget, or the reason why it is unknown. None if the record fits."""
        if reason := self._why_unknown(record):
            return reason
        if self.ms and _budgeted_ms(record) > self.ms:
            return self._time_text(record, " ms")
        memory = _memory(record)
        if self.mb and memory.value is not None and memory.value > self.mb:
            return f"{memory} MB"
        return None

    def _is_within(self, record: Record) -> bool:
        return self._why_not_within(record) is None

    def _fit(self, name: str, records: Sequence[Record]) -> Fit:
        """Find how far one model gets. Its `records` are in the order of T."""
        if any(record.stream_method == "state" for record in records):
            return self._fit_with_state(name, records)
        within = [record for record in records if self._is_within(record)]
        if not within:
            return Fit(name, best=None, beyond=records[0], order=records[0].order, carries_state=False)
        best = within[-1]
        beyond = next((record for record in records if record.frames > best.frames), None)
        return Fit(name, best, beyond, best.order, carries_state=False)

    def _fit_with_state(self, name: str, records: Sequence[Record]) -> Fit:
        """A model that carries state does the same work at every T, so it is judged by its worst record."""

        def badness(record: Record) -> tuple[bool, float]:
            time_ms = _budgeted_ms(record) if record.latency_ms else -math.inf
            return not self._is_within(record), time_ms

        worst = max(records, key=badness)
        if self._is_within(worst):
            return Fit(name, best=worst, beyond=None, order=worst.order, carries_state=True)
        return Fit(name, best=None, beyond=worst, order=worst.order, carries_state=True)

    def fits(self, records: Sequence[Record], axes: Axes) -> list[Fit]:
        """Make a `Fit` for each set of records that differ only in T."""
        return [self._fit(name, members) for name, members in axes.series(records, "frames").items()]

    def findings(self, fits: Sequence[Fit]) -> list[str]:
        """Say what fits. If the user's models stand among others, they have a finding of their own first."""
        records = [record for fit in fits for record in fit.records()]
        users_models = {record.model for record in users_rows(records)}
        users_fits = [fit for fit in fits if any(record.model in users_models for record in fit.records())]
        if len(users_fits) == len(fits):
            return self._findings_about(fits)
        return [*self._findings_about(users_fits)[:1], *self._findings_about(fits)]

    def _name_with_notes(self, fit: Fit) -> str:
        """Name a model that fits, as in "pool-avg (T=8, blind to order)"."""
        assert fit.best is not None
        notes = []
        if not fit.carries_state:
            notes.append(f"T={fit.best.frames}")
        if fit.order in BLIND:
            notes.append(BLIND[fit.order])
        if self._is_uncertain(fit.best):
            notes.append("uncertain")
        return f"{fit.name} ({', '.join(notes)})" if notes else fit.name

    def _findings_about(self, fits: Sequence[Fit]) -> list[str]:
        """A sentence each for the models that fit up to some T, at any T, and at no T."""
        frames_and_names = []
        any_length = []
        no_length = []
        for fit in fits:
            if fit.best and fit.carries_state:
                any_length.append(self._name_with_notes(fit))
            elif fit.best:
                frames_and_names.append((fit.best.frames, self._name_with_notes(fit)))
            elif fit.beyond and not self._why_unknown(fit.beyond):
                no_length.append(fit.name)
        longest_first = [name for _, name in sorted(frames_and_names, key=lambda pair: -pair[0])]

        findings = []
        if longest_first:
            findings.append(f"The longest clips within the budget: {listed(longest_first, 6)}.")
        if any_length:
            findings.append(f"Any length fits for {listed(any_length, 6)}.")
        if no_length:
            findings.append(f"None of the clips fits for {listed(no_length, 6)}.")
        if any(_is_only_counted(record) for fit in fits for record in fit.records()):
            findings = [f"By estimate, {finding[0].lower()}{finding[1:]}" for finding in findings]
        unknown = [
            fit.name for fit in fits if any(_is_only_counted(row) and _needs_a_run(row) for row in fit.records())
        ]
        if unknown:
            findings.append(
                f"What fits is unknown for {listed(unknown, 6)}, as shapes do not give the memory of a stream, "
                "another runtime or an optimization. Leave out --counts-only."
            )
        return findings

    def _largest_t_cell(self, fit: Fit) -> str:
        if fit.best is not None:
            return "any" if fit.carries_state else str(fit.best.frames)
        # A case that failed does not fit. One that ran and lacks the figure may.
        is_unknown = fit.beyond is not None and fit.beyond.status == "ok" and self._why_unknown(fit.beyond)
        return "unknown" if is_unknown else "none"

    def _next_cell(self, fit: Fit) -> str:
        """Say why the model's next larger T does not fit."""
        if fit.beyond is None:
            return "it carries state, so T sets no cost" if fit.carries_state else "no larger T was tried"
        reason = str(self._why_not_within(fit.beyond))
        return reason if fit.carries_state else f"T={fit.beyond.frames}: {reason}"

    def _time_cell(self, fit: Fit) -> str:
        return self._time_text(fit.best) if fit.best and fit.best.latency_ms else MISSING

    def _measured_caption(self, records: Sequence[Record], limits: str) -> str:
        has_clips = any(record.mode != "stream" for record in records)
        has_streams = any(record.mode == "stream" for record in records)
        measures = {
            "the median latency with any optical flow": has_clips,
            "the 99th percentile of a stream's time for each frame": has_streams,
        }
        lacks_order = not all(record.order for record in records if record.latency_ms and record.frames > 1)
        return sentences(
            f"The largest measured T within {limits}, by {distinct(texts_that_apply(measures))}.",
            "Uncertain: the budget lies inside the 95% interval." if has_clips else "",
            "Where the order is not given, framecost probe finds it." if lacks_order else "",
        )

    def table(self, fits: Sequence[Fit], records: Sequence[Record]) -> Table:
        """The table of each model's largest T. With only a memory budget and nothing timed, it holds estimates."""
        is_timed = any(record.latency_ms for record in records)
        is_estimated = self.mb and not self.ms and not is_timed and any(map(_is_only_counted, records))
        columns: Columns[Fit] = {"Model": lambda fit: fit.name, "Largest T": self._largest_t_cell}
        if not is_estimated:
            columns["Latency (ms)"] = self._time_cell
        memory_header = "Estimated memory (MB)" if is_estimated else "Peak memory (MB)"
        columns[memory_header] = lambda fit: str(_memory(fit.best)) if fit.best else MISSING
        if any(record.order for record in records):
            columns["Order"] = lambda fit: exact(fit.order)
        columns["Next"] = self._next_cell

        limits = " and ".join(f"{amount:g} {unit}" for amount, unit in ((self.ms, "ms"), (self.mb, "MB")) if amount)
        if is_estimated:
            where = "on CUDA" if any(record.estimates for record in records) else "on this machine"
            caption = f"The largest counted T within {limits}, by torch's peak {where}, estimated from shapes."
            setting = provenance.setting(records, f"Within {limits}, estimated", with_hardware=False)
        else:
            caption = self._measured_caption(records, limits)
            setting = provenance.setting(records, f"Within {limits}")
        return table_of("budget", fits, columns, caption, setting=setting)
