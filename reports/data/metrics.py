"""The quantities that a sweep's tables and plots can show."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from framecost.bench.records.measurements import OUTSIDE_TORCH
from framecost.bench.records.record import Record
from framecost.errors import InputError, suggest
from framecost.reports.data import cells

_FROM_MACS = ("macs", "flops", "gmacs_per_s", "ceiling_share")


@dataclass(frozen=True)
class Metric:
    field: str
    title: str
    unit: float = 1
    digits: int = 3
    timed: bool = False

    def of(self, record: Record) -> float | None:
        amount = getattr(record, self.field)
        return None if amount is None or self._is_unknown(record) else amount / self.unit

    def _is_unknown(self, record: Record) -> bool:
        counted = self.field in (*_FROM_MACS, "params")
        return counted and getattr(record, self.field) == 0 and cells.macs_are_unknown(record)

    def bound(self, record: Record) -> str:
        if self.field in ("peak_memory_mb", "params") and OUTSIDE_TORCH in record.uncounted:
            return "≥"
        return "≥" if record.uncounted and self.field in _FROM_MACS else ""

    def figure(self, record: Record, *, status: bool = True) -> str:
        """The bare number, in full."""
        amount = self.of(record)
        if self._is_unknown(record):
            return "unknown"
        if amount is None:
            is_explained = record.status != "ok" or (self.timed and "latency" in record.doubts)
            return cells.status(record) if status and is_explained else ""
        return f"{self.bound(record)}{amount:.{15 if isinstance(getattr(record, self.field), int) else 6}g}"

    def cell(self, *, status: bool = True) -> Callable[[Record], str]:
        """A function that writes a record's figure, with its interval and its marks."""

        def text(record: Record) -> str:
            amount = self.of(record)
            if amount is None:
                return self.figure(record, status=status) or cells.MISSING
            if self.field == "latency_ratio":
                return cells.ratio(record)
            figure = self.bound(record) + cells.number(amount, digits=self.digits)
            if self.field == "latency_ms":
                figure += f" {cells.margin(record)}{cells.kernel(record)}{cells.flow(record)}"
            return figure + cells.busy(record) * self.timed

        return text


METRICS = {
    metric.field: metric
    for metric in [
        Metric("latency_ms", "Latency (ms)", timed=True),
        Metric("p90_ms", "p90 (ms)", timed=True),
        Metric("flow_ms", "Flow (ms)"),
        Metric("flow_macs", "Flow GMACs", 1e9, digits=4),
        Metric("macs", "GMACs", 1e9, digits=4),
        Metric("flops", "GFLOPs (2 × macs)", 1e9, digits=4),
        Metric("elementwise_ops", "Elementwise (G)", 1e9),
        Metric("params", "Params (M)", 1e6, digits=4),
        Metric("bytes_moved", "Moved (MB)", 1e6),
        Metric("movement_ms", "Moving (ms)", digits=2, timed=True),
        Metric("movement_share", "In movement (%)", 0.01, digits=2),
        Metric("ceiling_share", "Of ceiling (%)", 0.01, digits=2),
        Metric("p99_ms", "p99 (ms)", timed=True),
        Metric("state_bytes", "State (MB)", 1e6),
        Metric("peak_memory_mb", "Peak memory (MB)"),
        Metric("resident_mb", "Resident (MB)"),
        Metric("clips_per_s", "Clips/s", timed=True),
        Metric("frames_per_s", "Frames/s", timed=True),
        Metric("gmacs_per_s", "GMAC/s", timed=True),
        Metric("latency_ratio", "× baseline"),
        Metric("whole_call_ratio", "× baseline, whole calls"),
        Metric("output_error", "Output error", digits=2),
        Metric("compile_s", "Compile (s)"),
        Metric("page_faults", "Page faults", digits=1),
    ]
}


def metric_named(name: str) -> Metric:
    if name not in METRICS:
        raise InputError(f"No metric is named {name!r}. {suggest(name, METRICS)}")
    return METRICS[name]


def _marks(record: Record) -> str:
    withheld = [f"time {cells.WITHHELD}"] * ("latency" in record.doubts)
    return ", ".join(filter(None, [cells.marks(record).strip(" ()"), record.slow_kernel, *withheld]))


def plain_columns(fields: Iterable[str]) -> dict[str, Callable[[Record], str]]:
    """Bare figures. A latency is followed by its interval and its marks."""
    columns: dict[str, Callable[[Record], str]] = {}
    for field in fields:
        columns[METRICS[field].title] = partial(METRICS[field].figure, status=False)
        if field == "latency_ms":
            columns["95% low (ms)"] = lambda r: f"{r.interval_ms[0]:.6g}" if r.interval_ms else ""
            columns["95% high (ms)"] = lambda r: f"{r.interval_ms[1]:.6g}" if r.interval_ms else ""
            columns["Marks"] = _marks
    return columns
