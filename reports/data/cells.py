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
# What to call a model whose output does not change when its frames are shuffled, or when they are reversed.
BLIND = {"invariant": "blind to order", "reversal-blind": "blind to reversal"}
# The count of macs, and the fields that are computed from it.
_FROM_MACS = ("macs", "flops", "gmacs_per_s", "ceiling_share")
# An elementwise operation takes many times as long as a multiply-accumulate (mac) inside a matrix product. So tables
# show the elementwise operations once they number more than this share of the macs.
_NOTICEABLE_ELEMENTWISE = 0.05


@dataclass(frozen=True)
class Metric:
    """How to show one field of a record as a figure. Calling a metric with a record gives the text of a cell.

    A mark is a remark after a figure, such as "(busy)". Only `with_marks` adds them.
    """

    field: str
    title: str
    kind: Kind = "measured"
    # The field is divided by this, as by 1e9 to show macs as GMACs.
    unit: float = 1
    # The number of significant digits.
    digits: int = 3
    # The field of the record that holds this figure's 95% interval.
    interval_field: str | None = None

    @property
    def timed(self) -> bool:
        return self.kind == "timed"

    def figure(self, record: Record, *, with_cause: bool = False) -> Figure:
        """Read the figure from a record.

        With `with_cause`, a missing figure reads as the status of a case that failed, or as "withheld".
        """
        amount = getattr(record, self.field)
        works_outside_torch = OUTSIDE_TORCH in record.uncounted
        # Counting sees only torch's operators. If a model does all of its work elsewhere, a count of zero is not true.
        if amount == 0 and record.macs == 0 and works_outside_torch and self.field in (*_FROM_MACS, "params"):
            return Figure(None, absence="unknown")
        if amount is None:
            return Figure(None, absence=self._cause_of_absence(record) if with_cause else "")
        if self.field in ("peak_memory_mb", "params"):
            is_lower_bound = works_outside_torch
        else:
            is_lower_bound = bool(record.uncounted) and self.field in _FROM_MACS
        return Figure(
            amount / self.unit,
            self.kind,
            interval=getattr(record, self.interval_field) if self.interval_field else None,
            digits=self.digits,
            # An `extra_` field is a difference from the baseline.
            is_signed="extra" in self.field,
            is_lower_bound=is_lower_bound,
        )

    def _cause_of_absence(self, record: Record) -> str:
        if record.status != "ok":
            return record.status
        return WITHHELD if self.timed and "latency" in record.doubts else ""

    def __call__(self, record: Record) -> str:
        return str(self.figure(record))

    def in_full(self, record: Record) -> str:
        """The figure for a program to read, as in CSV."""
        return self.figure(record).in_full()

    def of(self, record: Record) -> float | None:
        """The figure's value, in the unit of the title."""
        return self.figure(record).value

    def with_marks(self, record: Record, *, with_cause: bool = True) -> str:
        """The figure with its interval and its marks, for a table that has no other column for those."""
        figure = self.figure(record, with_cause=with_cause)
        if figure.value is None:
            return str(figure)
        if self.field == "latency_ms":
            return figure.with_margin() + latency_marks(record) + flow(record)
        if self.field == "latency_ratio":
            return str(figure)
        return str(figure) + (_busy_mark(record) if self.timed else "")


METRICS = {
    metric.field: metric
    for metric in [
        Metric("latency_ms", "Latency (ms)", "timed", interval_field="interval_ms"),
        Metric("mean_ms", "Mean (ms)", "timed"),
        Metric("device_ms", "Device (ms)"),
        Metric("device_ratio", "Device × baseline", "ratio", interval_field="device_interval"),
        Metric("gpu_clock_mhz", "GPU clock (MHz)"),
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
        Metric("layout_bytes", "Layout copies (MB)", "counted", 1e6),
        Metric("layout_ms", "Layout copies (ms)", digits=2),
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
LATENCY = METRICS["latency_ms"]
MACS = METRICS["macs"]
PARAMS = METRICS["params"]
PEAK_MEMORY = METRICS["peak_memory_mb"]
RATIO = METRICS["latency_ratio"]
OUTPUT_ERROR = METRICS["output_error"]


def metric_named(name: str) -> Metric:
    if name not in METRICS:
        raise InputError(f"No metric is named {name!r}. {suggest(name, METRICS)}")
    return METRICS[name]


def main_metric(records: Sequence[Record]) -> Metric:
    """The latency, or the macs if nothing was timed."""
    return LATENCY if any(record.latency_ms for record in records) else MACS


def columns_of(*fields: str) -> Columns[Record]:
    """A table's column for each of these fields, under its metric's title."""
    return {METRICS[field].title: METRICS[field] for field in fields}


def plain_columns(fields: Iterable[str]) -> Columns[Record]:
    """Figures in full, for CSV. The ends of an interval have columns of their own, and so do a latency's marks."""

    def interval_end(metric: Metric, index: int, record: Record) -> str:
        return metric.figure(record).end(index).in_full()

    def marks(record: Record) -> str:
        texts = [*flags(record), *_not_the_models_time(record)]
        if record.mean_ms:
            texts.append(f"mean {METRICS['mean_ms'].in_full(record)} ms")
        if record.slow_kernel:
            texts.append(record.slow_kernel)
        if "latency" in record.doubts:
            texts.append(f"time {WITHHELD}")
        return ", ".join(texts)

    columns: Columns[Record] = {}
    for name in fields:
        metric = METRICS[name]
        columns[metric.title] = metric.in_full
        if metric.interval_field:
            unit = "ms" if metric.timed else "×"
            columns[f"95% low ({unit})"] = partial(interval_end, metric, 0)
            columns[f"95% high ({unit})"] = partial(interval_end, metric, 1)
        if metric is LATENCY:
            columns["Marks"] = marks
    return columns


def has_much_elementwise(record: Record) -> bool:
    """Whether the model has enough elementwise operations, beside its macs, for a table to show them."""
    if record.elementwise_ops is None or record.macs is None:
        return False
    return record.elementwise_ops > _NOTICEABLE_ELEMENTWISE * record.macs


def all_arithmetic(record: Record) -> str:
    """GMACs, with any other arithmetic that matters, as in "4.914 + 0.512 elementwise"."""
    parts = [MACS(record)]
    if has_much_elementwise(record):
        parts.append(f"{METRICS['elementwise_ops'](record)} elementwise")
    if record.flow_macs:
        parts.append(f"{METRICS['flow_macs'](record)} flow")
    return " + ".join(parts)


def views_per_video(record: Record) -> int:
    """The clips times the crops that a video is scored on. A record that names no views has one."""
    return 1 if record.views is None else math.prod(record.views)


def per_view(record: Record) -> str:
    """GMACs for one view, which is one clip of the batch."""
    return str(MACS.figure(record).times(1 / record.batch))


def per_video(record: Record) -> str:
    """GMACs for all the views of one video. They are unknown for a generator, whose steps depend on its sampler."""
    if record.latent:
        return MISSING
    return str(MACS.figure(record).times(views_per_video(record) / record.batch))


def time_alone(record: Record) -> str:
    """The latency with its marks. It leaves out the ± margin and the time of any optical flow, to save room."""
    figure = LATENCY.figure(record, with_cause=True)
    return str(figure) + (latency_marks(record) if figure.value else "")


def time_with_flow(record: Record) -> str:
    """The latency with its marks, followed by the time of any optical flow."""
    return time_alone(record) + (flow(record) if record.latency_ms else "")


def is_baseline(record: Record) -> bool:
    """Whether the row is its own baseline.

    A timed baseline has a ratio of exactly 1. A row without a ratio is a baseline if it names its own model as its
    baseline, and adds neither macs nor parameters to it.
    """
    same_counts = record.baseline == record.model and not (record.extra_macs or record.extra_params)
    return record.ratio_interval == (1, 1) or (same_counts and not record.latency_ratio)


def added_time(record: Record) -> str:
    """The time that a row adds to its baseline's, in percent."""
    if is_baseline(record):
        return "baseline" if record.latency_ms else MISSING
    if record.latency_ratio is None:
        return MISSING
    return change(record.latency_ratio, record.ratio_interval)


def accuracy(record: Record) -> str:
    """The accuracy that the user supplied, with the digits that they typed, as in 75.20."""
    if record.accuracy is None:
        return MISSING
    # The user may have edited `accuracy` in a stored record or a DataFrame, and the typed text is then out of date.
    is_current = record.accuracy_text and float(record.accuracy_text) == record.accuracy
    return str(record.accuracy_text if is_current else round(record.accuracy, 10))


def slow_kernel_mark(record: Record) -> str:
    """The mark on a time in which torch used a kernel that is known to be slow."""
    return " (slow kernel)" if record.slow_kernel else ""


def _not_the_models_time(record: Record) -> list[str]:
    """The reasons why a time is not that of the approach: the GPU waited for Python, or our stand-in ran."""
    marks = ["launch-bound"] if record.launch_bound else []
    return [*marks, "stand-in"] if record.stands_in_for else marks


def other_marks(*records: Record) -> str:
    """The marks "(launch-bound)" and "(stand-in)", each if it holds for any of the records."""
    marks = dict.fromkeys(mark for record in records for mark in _not_the_models_time(record))
    return "".join(f" ({mark})" for mark in marks)


def can_be_explained(record: Record) -> bool:
    """Whether a finding may compare the row's time with another model's or input's, or explain it by macs or bytes.

    A stored row from a GPU that has no device time may have waited for Python, as most did.
    """
    may_have_waited = record.device == "cuda" and record.launch_bound is None and "device" not in record.doubts
    return not (_not_the_models_time(record) or record.slow_kernel or may_have_waited)


def ratio_can_be_explained(record: Record) -> bool:
    """Whether a finding may rest on the row's ratio to its baseline, which takes both of their times."""
    return can_be_explained(record) and record.baseline_can_be_explained


def added_device_time(record: Record) -> str:
    """The time at work on a GPU that a row adds to its baseline's, in percent."""
    if record.device_ratio is None:
        return MISSING
    return "baseline" if is_baseline(record) else change(record.device_ratio, record.device_interval)


def _busy_mark(record: Record) -> str:
    """The mark on a time that was taken while other programs used the CPU."""
    return " (busy)" if record.busy else ""


def _mean_mark(record: Record) -> str:
    """The mean time, to follow a median that hides a few slow calls. Only such a record has a `mean_ms`."""
    return f" (mean {number(record.mean_ms)})" if record.mean_ms else ""


def latency_marks(record: Record) -> str:
    return _mean_mark(record) + slow_kernel_mark(record) + other_marks(record) + _busy_mark(record)


def flags(record: Record) -> list[str]:
    """The names of the warnings that are set on the record's timing."""
    return [name for name in ("noisy", "busy") if getattr(record, name)]


def reads_flow(record: Record) -> bool:
    """Whether the model reads optical flow: the flow was timed, or its time is withheld."""
    return bool(record.flow_ms) or "flow" in record.doubts


def flow(record: Record) -> str:
    """The text that follows a latency if the model reads optical flow, as in " + 12.0 flow"."""
    if record.flow_ms:
        return f" + {number(record.flow_ms)} flow"
    return " + flow" if "flow" in record.doubts else ""


def caveats(records: Sequence[Record]) -> str:
    """Say in brackets what a figure that is derived from these records leaves out. It is empty if nothing."""
    notes = []
    if any(record.uncounted for record in records):
        notes.append("macs are a lower bound")
    if any(map(reads_flow, records)):
        notes.append("without flow")
    return f" ({'; '.join(notes)})" if notes else ""


def field(record: Record) -> str:
    """The receptive field at the last layer with a time axis."""
    frames = record.receptive_field
    if not isinstance(frames, int):
        return exact(frames)
    return "1 frame" if frames == 1 else f"{frames} frames"


def sees_order(record: Record) -> str:
    """Whether the order of the frames changes the model's output."""
    if record.order is None:
        return MISSING
    answers = {"sensitive": "yes", "invariant": "no", "reversal-blind": "partly"}
    return answers.get(record.order, MISSING)


def order(record: Record) -> str:
    """The sensitivity to order, with causality for a model that reaches back to earlier frames."""
    causal = record.causal and record.order == "sensitive" and record.receptive_field != 1
    return exact(record.order) + (", causal" if causal else "")


def size(record: Record) -> int | str:
    """A square frame's side, or else the frame's height and width, as in "180x320"."""
    return "{}x{}".format(*record.sides()) if record.frame_width else record.size


def shape(record: Record) -> str:
    """The input's shape, as in "8 × 224²". If the user's factory made the inputs itself, their shapes are listed."""
    if record.own_inputs is None:
        sides = "{} × {}".format(*record.sides()) if record.frame_width else f"{record.size}²"
        return f"{record.frames} × {sides}" + (f", C={record.channels}" if record.channels else "")
    return ", ".join("×".join(map(str, dims)) for dims in record.own_inputs)


def same_input(record: Record) -> tuple[str, int]:
    """A key that is equal for the rows whose costs may be ranked."""
    return shape(record), record.batch


def baseline(record: Record) -> str:
    """The name of the row's baseline."""
    return exact(record.baseline_label or record.baseline).removeprefix("python:")


def views(record: Record) -> str:
    """The views of a video, as clips × crops."""
    return "{} × {}".format(*record.views) if record.views else MISSING


def sampler(record: Record) -> str:
    """How the frames were sampled from a video."""
    return f"dense clips at stride {record.stride}" if record.sampler == "dense" else "segments"


def options(record: Record) -> dict[str, Any]:
    """The model's options, with the defaults of those that were not set."""
    return record.default_options | record.options
