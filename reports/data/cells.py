"""A record as the cells of a table: its figures, the marks that qualify them, and its input and behaviour."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from framecost.bench.records.measurements import OUTSIDE_TORCH
from framecost.bench.records.record import Record
from framecost.errors import InputError, suggest
from framecost.reports.data.figures import Figure, Kind, change, exact, number
from framecost.reports.formats.document import MISSING, Columns

WITHHELD = "withheld"
BLIND = {"invariant": "blind to order", "reversal-blind": "blind to reversal"}
_FROM_MACS = ("macs", "flops", "gmacs_per_s", "ceiling_share")
# An elementwise operation takes many times as long as a mac inside a matrix product.
_NOTICEABLE_ELEMENTWISE = 0.05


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

    def figure(self, record: Record, *, with_cause: bool = False) -> Figure:
        """Read the figure from a record. With `with_cause`, a failed row or a withheld time says so in its place."""
        amount, unseen = getattr(record, self.field), OUTSIDE_TORCH in record.uncounted
        # The count saw none of the work, so even its zero says nothing.
        if amount == 0 and record.macs == 0 and unseen and self.field in (*_FROM_MACS, "params"):
            return Figure(None, absence="unknown")
        if amount is None:
            is_withheld = self.timed and "latency" in record.doubts
            cause = record.status if record.status != "ok" else WITHHELD if is_withheld else ""
            return Figure(None, absence=cause if with_cause else "")
        is_bound = (
            unseen if self.field in ("peak_memory_mb", "params") else record.uncounted and self.field in _FROM_MACS
        )
        interval = getattr(record, self.interval_field) if self.interval_field else None
        return Figure(amount / self.unit, self.kind, interval, self.digits, "extra" in self.field, bool(is_bound))

    def __call__(self, record: Record) -> str:
        return str(self.figure(record))

    def in_full(self, record: Record) -> str:
        return self.figure(record).in_full()

    def of(self, record: Record) -> float | None:
        return self.figure(record).value

    def with_marks(self, record: Record, *, with_cause: bool = True) -> str:
        """A cell that stands alone, and so carries its interval and its row's marks."""
        figure = self.figure(record, with_cause=with_cause)
        if figure.value is None:
            return str(figure)
        if self.field == "latency_ms":
            return figure.with_margin() + latency_marks(record) + flow(record)
        if self.field == "latency_ratio":
            return str(figure)
        return str(figure) + (busy(record) if self.timed else "")


METRICS = {
    metric.field: metric
    for metric in [
        Metric("latency_ms", "Latency (ms)", "timed", interval_field="interval_ms"),
        Metric("mean_ms", "Mean (ms)", "timed"),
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
        Metric("cache_bytes_per_token", "Cache per token (kB)", "counted", 1e3),
        Metric("token_ms", "Each new token (ms)", "timed", interval_field="token_interval_ms"),
        Metric("token_memory_mb", "Memory at the last token (MB)"),
        Metric("peak_memory_mb", "Peak memory (MB)"),
        Metric("resident_mb", "Resident (MB)"),
        Metric("clips_per_s", "Clips/s", "timed"),
        Metric("frames_per_s", "Frames/s", "timed"),
        Metric("gmacs_per_s", "GMAC/s", "timed"),
        Metric("latency_ratio", "× baseline", "ratio", interval_field="ratio_interval"),
        Metric("output_error", "Output error", "error"),
        Metric("compile_s", "Compile (s)"),
        Metric("page_faults", "Page faults", digits=1),
    ]
}
LATENCY, MACS, PARAMS, PEAK_MEMORY = (METRICS[name] for name in ("latency_ms", "macs", "params", "peak_memory_mb"))
RATIO, OUTPUT_ERROR = METRICS["latency_ratio"], METRICS["output_error"]


def metric_named(name: str) -> Metric:
    if name not in METRICS:
        raise InputError(f"No metric is named {name!r}. {suggest(name, METRICS)}")
    return METRICS[name]


def main_metric(records: Sequence[Record]) -> Metric:
    """The latency, or the macs if nothing was timed."""
    return LATENCY if any(record.latency_ms for record in records) else MACS


def columns_of(*fields: str) -> Columns[Record]:
    return {METRICS[field].title: METRICS[field] for field in fields}


def plain_columns(fields: Iterable[str]) -> Columns[Record]:
    """Figures in full, for CSV. The ends of an interval have columns of their own, and so do a latency's marks."""

    def end(metric: Metric, index: int, record: Record) -> str:
        return metric.figure(record).end(index).in_full()

    def marks(record: Record) -> str:
        withheld = f"time {WITHHELD}" if "latency" in record.doubts else None
        uneven = f"mean {METRICS['mean_ms'].in_full(record)} ms" if record.mean_ms else None
        return ", ".join(filter(None, [*flags(record), uneven, record.slow_kernel, withheld]))

    columns: Columns[Record] = {}
    for metric in map(METRICS.__getitem__, fields):
        columns[metric.title] = metric.in_full
        if metric.interval_field:
            unit = "ms" if metric.timed else "×"
            columns |= {f"95% low ({unit})": partial(end, metric, 0), f"95% high ({unit})": partial(end, metric, 1)}
        if metric is LATENCY:
            columns["Marks"] = marks
    return columns


def has_much_elementwise(record: Record) -> bool:
    return (record.elementwise_ops or 0) > _NOTICEABLE_ELEMENTWISE * (record.macs or 0)


def all_arithmetic(record: Record) -> str:
    """GMACs, with any other arithmetic that matters."""
    others = {"elementwise_ops": has_much_elementwise(record), "flow_macs": record.flow_macs}
    parts = (f"{METRICS[name](record)} {name.partition('_')[0]}" for name, matters in others.items() if matters)
    return " + ".join([MACS(record), *parts])


def views_per_video(record: Record) -> int:
    return math.prod(record.views or (1, 1))


def per_view(record: Record) -> str:
    return str(MACS.figure(record).times(1 / record.batch))


def per_video(record: Record) -> str:
    """GMACs for all the views of one video."""
    return str(MACS.figure(record).times(views_per_video(record) / record.batch))


def time_alone(record: Record) -> str:
    """The latency with its marks, where there is no room for its margin and its optical flow."""
    figure = LATENCY.figure(record, with_cause=True)
    return str(figure) + (latency_marks(record) if figure.value else "")


def time_with_flow(record: Record) -> str:
    return time_alone(record) + (flow(record) if record.latency_ms else "")


def is_baseline(record: Record) -> bool:
    same_counts = record.baseline == record.model and not (record.extra_macs or record.extra_params)
    return record.ratio_interval == (1, 1) or (same_counts and not record.latency_ratio)


def added_time(record: Record) -> str:
    if is_baseline(record):
        return "baseline" if record.latency_ms else MISSING
    if record.latency_ratio is None:
        return MISSING
    return change(record.latency_ratio, record.ratio_interval)


def accuracy(record: Record) -> str:
    """The supplied accuracy as it was typed, if the record kept that."""
    if record.accuracy is None:
        return MISSING
    # Someone may have changed the number since.
    is_current = record.accuracy_text and float(record.accuracy_text) == record.accuracy
    return str(record.accuracy_text if is_current else round(record.accuracy, 10))


def slow_kernel_mark(record: Record) -> str:
    return " (slow kernel)" if record.slow_kernel else ""


def busy(record: Record) -> str:
    return " (busy)" if record.busy else ""


def mean(record: Record) -> str:
    """The remark on a latency that leaves out a cost of few calls."""
    return f" (mean {number(record.mean_ms)})" if record.mean_ms else ""


def latency_marks(record: Record) -> str:
    return mean(record) + slow_kernel_mark(record) + busy(record)


def flags(record: Record) -> list[str]:
    return [name for name in ("noisy", "busy") if getattr(record, name)]


def reads_flow(record: Record) -> bool:
    return bool(record.flow_ms) or "flow" in record.doubts


def flow(record: Record) -> str:
    return f" + {number(record.flow_ms)} flow" if record.flow_ms else (" + flow" if "flow" in record.doubts else "")


def caveats(records: Sequence[Record]) -> str:
    """What a figure drawn from these records leaves out."""
    notes = ["macs are a lower bound"] if any(record.uncounted for record in records) else []
    notes += ["without flow"] if any(map(reads_flow, records)) else []
    return f" ({'; '.join(notes)})" if notes else ""


def field(record: Record) -> str:
    """The receptive field at the last layer with a time axis."""
    frames = record.receptive_field
    return f"{frames} frame{'s' if frames != 1 else ''}" if isinstance(frames, int) else exact(frames)


def sees_order(record: Record) -> str:
    answers = {"sensitive": "yes", "invariant": "no", "reversal-blind": "partly"}
    return answers.get(record.order or "", MISSING)


def order(record: Record) -> str:
    """The sensitivity to order, with causality for a model that reaches back to earlier frames."""
    causal = record.causal and record.order == "sensitive" and record.receptive_field != 1
    return exact(record.order) + (", causal" if causal else "")


def size(record: Record) -> int | str:
    return "{}x{}".format(*record.sides()) if record.frame_width else record.size


def shape(record: Record) -> str:
    """Frames × side², or the shapes of a factory's own inputs."""
    if record.own_inputs is None:
        sides = "{} × {}".format(*record.sides()) if record.frame_width else f"{record.size}²"
        return f"{record.frames} × {sides}" + (f", C={record.channels}" if record.channels else "")
    return ", ".join("×".join(map(str, dims)) for dims in record.own_inputs)


def same_input(record: Record) -> tuple[str, int]:
    """A key that is equal for the rows whose costs may be ranked."""
    return shape(record), record.batch


def baseline(record: Record) -> str:
    return exact(record.baseline_label or record.baseline).removeprefix("python:")


def views(record: Record) -> str:
    return "{} × {}".format(*record.views) if record.views else MISSING


def sampler(record: Record) -> str:
    return f"dense clips at stride {record.stride}" if record.sampler == "dense" else "segments"


def options(record: Record) -> dict[str, Any]:
    """The model's options, with the defaults of those that were not set."""
    return record.default_options | record.options
