"""Numbers and findings as short text."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from framecost.bench.records.measurements import SHARED_LAYERS, Interval
from framecost.bench.records.record import Record
from framecost.reports.formats.document import MISSING as MISSING

SHARED_MARK, KERNEL_MARK = "*", "‡"
_SYMBOLS = {"frames": "T", "patches": "N"}


def number(value: float | None, unit: float = 1, *, signed: bool = False, digits: int = 3) -> str:
    """`digits` significant digits of value / unit. Only a true zero reads 0."""
    if value is None:
        return MISSING
    if value == 0:
        return "0"
    scaled = value / unit
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(scaled))))
    return f"{scaled:{'+' if signed else ''}.{decimals}f}"


def exact(value: Any) -> str:
    if value is None:
        return MISSING
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return f"{value:,}" if isinstance(value, int | float) else str(value)


def cases(count: int) -> str:
    return f"{count:,} case{'' if count == 1 else 's'}"


def span(interval: Interval | None, *, digits: int = 3) -> str:
    return MISSING if interval is None else "–".join(number(end, digits=digits) for end in interval)


def percent(share: float) -> str:
    return f"{number(100 * share, signed=True, digits=2)}%"


def share(part: float | None) -> str:
    return MISSING if part is None else f"{100 * part:.{1 if abs(part) < 0.1 else 0}f}%"


def settings(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{_SYMBOLS.get(key, key)}={value}" for key, value in values.items())


def label(record: Record) -> str:
    return f"{record.model} ({settings(record.options)})" if record.options else record.model


def at_least(record: Record) -> str:
    """The mark of macs that are a lower bound."""
    return "≥" if record.uncounted else ""


def published_label(record: Record) -> str:
    return label(record) + (" †" if record.is_reconstruction() else "")


def gmacs(record: Record) -> str:
    raft = f" + {number(record.flow_macs, 1e9, digits=4)} flow" if record.flow_macs else ""
    return at_least(record) + number(record.macs, 1e9, digits=4) + raft


def latency_with_margin(record: Record) -> str:
    return (
        f"{number(record.latency_ms)} {margin(record)}{kernel(record)}{flow(record)}"
        if record.latency_ms
        else record.status
    )


def latency(record: Record) -> str:
    if record.status != "ok":
        return record.status
    return number(record.latency_ms) + kernel(record) + flow(record)


def kernel(record: Record) -> str:
    return f" {KERNEL_MARK}" if record.slow_kernel else ""


def clock(record: Record) -> str:
    return SHARED_MARK if record.ratio_method == SHARED_LAYERS else ""


def legend(records: Sequence[Record], *, ratios: bool = True) -> str:
    """Sentences for a caption, about the marks that its cells have."""
    shared = (
        f" {SHARED_MARK} is timed against the layers that the model shares with its baseline, and assumes that "
        "those run equally fast in both."
    )
    slow = f" {KERNEL_MARK} ran on torch's slow convolution kernel at this shape, which overstates the model's cost."
    return (shared if ratios and any(map(clock, records)) else "") + (slow if any(map(kernel, records)) else "")


def flow(record: Record) -> str:
    return f" + {number(record.flow_ms)} flow" if record.flow_ms else ""


def margin(record: Record) -> str:
    if not (record.interval_ms and record.latency_ms):
        return ""
    share = math.ceil(100 * (record.interval_ms[1] / record.latency_ms - 1))
    return f"±{share}%" if share <= 100 else "±>100%"


def marks(record: Record) -> str:
    flagged = [name for name in ("noisy", "busy") if getattr(record, name)]
    return f" ({', '.join(flagged)})" if flagged else ""


def ratio(record: Record) -> str:
    return with_interval(record.latency_ratio, record.ratio_interval) + clock(record)


def with_interval(quotient: float | None, interval: Interval | None) -> str:
    """A ratio and its interval, with the decimals that it takes to show the interval's width."""
    if quotient is None or interval is None:
        return MISSING
    if interval == (1, 1):
        return "1"
    low, high = interval
    decimals = 4 if high - low < 0.002 else 3 if high - low < 0.02 or low < 0.1 else 2
    return f"{quotient:.{decimals}f} ({low:.{decimals}f}–{high:.{decimals}f})"


def movement(record: Record) -> str:
    time = "" if record.movement_ms is None else f" ({number(record.movement_ms, digits=2)})"
    return number(record.bytes_moved, 1e6) + time


def field(record: Record) -> str:
    """The receptive field at the last layer with a time axis, then at the output where that differs."""
    inner, outer = record.receptive_field, record.output_receptive_field
    return exact(inner) if inner == outer else f"{inner} / {outer}"


def order(record: Record) -> str:
    """The sensitivity to order, with causality for a state that reaches back through the whole clip."""
    causal = record.causal and record.order == "sensitive" and isinstance(record.receptive_field, str)
    return exact(record.order) + (", causal" if causal else "")


def has_clip(record: Record) -> bool:
    return record.own_inputs is None or any(len(dims) >= 4 for dims in record.own_inputs)


def shape(record: Record) -> str:
    """Frames × side², or the shapes of a factory's own inputs."""
    if record.own_inputs is None:
        return f"{record.frames} × {record.size}²"
    return ", ".join("×".join(map(str, dims)) for dims in record.own_inputs)


def views(clips_and_crops: tuple[int, int] | None) -> str:
    return "{} × {}".format(*clips_and_crops) if clips_and_crops else MISSING


def per_video(record: Record, clips_and_crops: tuple[int, int]) -> str:
    """GMACs for all the views of one video."""
    macs = record.macs and record.macs * math.prod(clips_and_crops) / record.batch
    return at_least(record) + number(macs, 1e9, digits=4)
