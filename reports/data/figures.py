"""A record's figures, and the one way in which each is written in any table, export or sentence."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from framecost.bench.records.measurements import OUTSIDE_TORCH, Interval
from framecost.bench.records.record import Record
from framecost.errors import InputError, suggest
from framecost.reports.data import cells
from framecost.reports.data.cells import number
from framecost.reports.formats.document import MISSING

Column = Callable[[Record], str]
Kind = Literal["counted", "timed", "measured", "ratio"]
_UNKNOWN = "unknown"
_FROM_MACS = ("macs", "flops", "gmacs_per_s", "ceiling_share")
# An elementwise operation takes many times as long as a mac inside a matrix product.
_NOTICEABLE_ELEMENTWISE = 0.05


@dataclass(frozen=True)
class Figure:
    """A number in its table's unit, with all that decides how it reads. Without a value, `absence` may say why."""

    value: float | None
    kind: Kind = "measured"
    interval: Interval | None = None
    digits: int = 3
    is_signed: bool = False
    is_lower_bound: bool = False
    absence: str = ""

    def __str__(self) -> str:
        if self.value is None:
            return self.absence or MISSING
        if self.kind == "ratio":
            return cells.with_interval(self.value, self.interval)
        return self.bound() + number(self.value, signed=self.is_signed, digits=self.digits)

    def bound(self) -> str:
        return "≥" if self.is_lower_bound else ""

    def margin(self) -> str:
        if not (self.interval and self.value):
            return ""
        percent = math.ceil(100 * (self.interval[1] / self.value - 1))
        return f"±{percent}%" if percent <= 100 else "±>100%"

    def with_margin(self) -> str:
        return f"{self} {self.margin()}".strip()

    def in_full(self) -> str:
        """For a program to read: without rounding, marks or interval."""
        if self.value is None:
            return self.absence
        return f"{self.bound()}{self.value:.{15 if self.kind == 'counted' else 6}g}"

    def times(self, factor: float) -> "Figure":
        interval = self.interval and (factor * self.interval[0], factor * self.interval[1])
        return replace(self, value=self.value and factor * self.value, interval=interval)


@dataclass(frozen=True)
class Metric:
    """A field of a record as a figure. Calling it gives a cell without marks."""

    field: str
    title: str
    kind: Kind = "measured"
    unit: float = 1
    digits: int = 3
    interval_field: str | None = None

    @property
    def timed(self) -> bool:
        return self.kind == "timed"

    def figure(self, record: Record, *, says_why: bool = False) -> Figure:
        """With `says_why`, a row that failed or whose time is withheld says so in place of the figure."""
        amount, unseen = getattr(record, self.field), OUTSIDE_TORCH in record.uncounted
        # The count saw none of the work, so even its zero says nothing.
        if amount == 0 and record.macs == 0 and unseen and self.field in (*_FROM_MACS, "params"):
            return Figure(None, absence=_UNKNOWN)
        if amount is None:
            is_withheld = self.timed and "latency" in record.doubts
            cause = record.status if record.status != "ok" else cells.WITHHELD if is_withheld else ""
            return Figure(None, absence=cause if says_why else "")
        is_bound = (
            unseen if self.field in ("peak_memory_mb", "params") else record.uncounted and self.field in _FROM_MACS
        )
        interval = getattr(record, self.interval_field) if self.interval_field else None
        return Figure(amount / self.unit, self.kind, interval, self.digits, "extra" in self.field, bool(is_bound))

    def __call__(self, record: Record) -> str:
        return str(self.figure(record))

    def of(self, record: Record) -> float | None:
        return self.figure(record).value

    def with_marks(self, record: Record, *, says_why: bool = True) -> str:
        """A cell that stands alone, and so carries its interval and its row's marks."""
        figure = self.figure(record, says_why=says_why)
        if figure.value is None:
            return str(figure)
        if self.field == "latency_ms":
            return figure.with_margin() + cells.latency_marks(record) + cells.flow(record)
        if self.field == "latency_ratio":
            return str(figure) + cells.clock(record)
        return str(figure) + (cells.busy(record) if self.timed else "")


METRICS = {
    metric.field: metric
    for metric in [
        Metric("latency_ms", "Latency (ms)", "timed", interval_field="interval_ms"),
        Metric("p90_ms", "p90 (ms)", "timed"),
        Metric("flow_ms", "Flow (ms)"),
        Metric("flow_macs", "Flow GMACs", "counted", 1e9, digits=4),
        Metric("macs", "GMACs", "counted", 1e9, digits=4),
        Metric("flops", "GFLOPs (2 × macs)", "counted", 1e9, digits=4),
        Metric("elementwise_ops", "Elementwise (G)", "counted", 1e9),
        Metric("params", "Params (M)", "counted", 1e6, digits=4),
        Metric("bytes_moved", "Moved (MB)", "counted", 1e6),
        Metric("extra_params", "Extra params (M)", "counted", 1e6),
        Metric("extra_macs", "Extra GMACs", "counted", 1e9),
        Metric("extra_bytes_moved", "Extra moved (MB)", "counted", 1e6),
        Metric("movement_ms", "Moving (ms)", "timed", digits=2),
        Metric("extra_movement_ms", "Extra moving (ms)", "timed", digits=2),
        Metric("conversion_ms", "Converting (ms)", "timed", digits=2),
        Metric("movement_share", "In movement (%)", unit=0.01, digits=2),
        Metric("ceiling_share", "Of ceiling (%)", unit=0.01, digits=2),
        Metric("p99_ms", "p99 (ms)", "timed"),
        Metric("sustainable_fps", "Sustainable fps", "timed"),
        Metric("state_bytes", "State (MB)", "counted", 1e6),
        Metric("cache_bytes", "Cache (MB)", "counted", 1e6),
        Metric("peak_memory_mb", "Peak memory (MB)"),
        Metric("resident_mb", "Resident (MB)"),
        Metric("clips_per_s", "Clips/s", "timed"),
        Metric("frames_per_s", "Frames/s", "timed"),
        Metric("gmacs_per_s", "GMAC/s", "timed"),
        Metric("latency_ratio", "× baseline", "ratio", interval_field="ratio_interval"),
        Metric("whole_call_ratio", "× baseline, whole calls"),
        Metric("output_error", "Output error", digits=2),
        Metric("compile_s", "Compile (s)"),
        Metric("page_faults", "Page faults", digits=1),
    ]
}
LATENCY, MACS, PARAMS, PEAK_MEMORY = (METRICS[name] for name in ("latency_ms", "macs", "params", "peak_memory_mb"))
RATIO = METRICS["latency_ratio"]


def metric_named(name: str) -> Metric:
    if name not in METRICS:
        raise InputError(f"No metric is named {name!r}. {suggest(name, METRICS)}")
    return METRICS[name]


def columns_of(*fields: str) -> dict[str, Column]:
    return {METRICS[field].title: METRICS[field] for field in fields}


def plain_columns(fields: Iterable[str]) -> dict[str, Column]:
    """Figures in full, for CSV. The ends of an interval have columns of their own, and so do a latency's marks."""

    def in_full(metric: Metric) -> Column:
        return lambda record: metric.figure(record).in_full()

    def end(metric: Metric, index: int) -> Column:
        return lambda record: f"{ends[index]:.6g}" if (ends := metric.figure(record).interval) else ""

    def marks(record: Record) -> str:
        withheld = f"time {cells.WITHHELD}" if "latency" in record.doubts else None
        return ", ".join(filter(None, [*cells.flags(record), record.slow_kernel, withheld]))

    columns: dict[str, Column] = {}
    for metric in map(METRICS.__getitem__, fields):
        columns[metric.title] = in_full(metric)
        if metric.interval_field:
            unit = "ms" if metric.timed else "×"
            columns |= {f"95% low ({unit})": end(metric, 0), f"95% high ({unit})": end(metric, 1)}
        if metric is LATENCY:
            columns["Marks"] = marks
    return columns


def has_much_elementwise(record: Record) -> bool:
    return (record.elementwise_ops or 0) > _NOTICEABLE_ELEMENTWISE * (record.macs or 0)


def all_arithmetic(record: Record) -> str:
    """GMACs, with any other arithmetic that matters."""
    others = {"elementwise_ops": has_much_elementwise(record), "flow_macs": record.flow_macs}
    more = (f"{METRICS[field](record)} {field.partition('_')[0]}" for field, matters in others.items() if matters)
    return " + ".join([MACS(record), *more])


def per_video(record: Record, views: tuple[int, int] = (1, 1)) -> str:
    """GMACs for all the views of one video."""
    return str(MACS.figure(record).times(math.prod(views) / record.batch))


def time_alone(record: Record) -> str:
    """The latency with its marks, where there is no room for its margin and its optical flow."""
    figure = LATENCY.figure(record, says_why=True)
    return str(figure) + (cells.latency_marks(record) if figure.value else "")


def time_with_flow(record: Record) -> str:
    return time_alone(record) + (cells.flow(record) if record.latency_ms else "")


def ceiling_share(record: Record) -> str:
    figure = METRICS["ceiling_share"].figure(record)
    if figure.value is None:
        return MISSING
    return figure.bound() + cells.share(record.ceiling_share)
