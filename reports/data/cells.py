"""Numbers, names and marks as short text."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from framecost.axes import SWEPT
from framecost.bench.records.measurements import Interval
from framecost.bench.records.record import Record
from framecost.reports.formats.document import MISSING as MISSING

SHARED_MARK, KERNEL_MARK = "*", "‡"
SLOW_KERNEL = f"{KERNEL_MARK} ran on torch's slow convolution kernel at this shape, which overstates the model's cost."
WITHHELD = "withheld"
_SYMBOLS = {name: axis.symbol for name, axis in SWEPT.items() if axis.symbol}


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
    """Only the whole of a thing reads -100%."""
    digits = max(2, math.ceil(-math.log10(1 + share))) if -1 < share < 0 else 2
    return f"{number(100 * share, signed=True, digits=digits)}%"


def more(quotient: float, than: str = "") -> str:
    """How much larger something is. A percentage in the hundreds is easily misread."""
    if quotient < 2:
        amount, link = f"{percent(quotient - 1).lstrip('+')} more", "than"
    else:
        amount, link = f"{quotient:,.{1 if round(quotient, 1) < 10 else 0}f} times as many", "as"
    return f"{amount} {link} {than}" if than else amount


def share(part: float | None) -> str:
    return MISSING if part is None else f"{100 * part:.{1 if abs(part) < 0.1 else 0}f}%"


def share_of_call(part: float) -> str:
    """A part that was timed in other calls than the whole can seem to exceed it."""
    return "about all" if round(part, 2) > 1 else share(part)


def settings(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{_SYMBOLS.get(key, key)}={value}" for key, value in values.items())


def name(record: Record) -> str:
    return record.label or record.model


def label(record: Record) -> str:
    """The user's label, or else the model with its options."""
    return (
        record.shown_label
        or record.label
        or (f"{record.model} ({settings(record.options)})" if record.options else record.model)
    )


def baseline(record: Record) -> str:
    return exact(record.baseline_label or record.baseline).removeprefix("python:")


def listed(names: Iterable[str], most: int = 4) -> str:
    """Names as a part of a sentence: "a, b and c"."""
    *others, last = distinct = list(dict.fromkeys(names))
    if len(distinct) > most:
        others, last = distinct[: most - 1], f"{len(distinct) - most + 1:,} more"
    if len(distinct) > 1 and any(", " in re.sub(r"\(.*?\)", "", name) for name in distinct):
        return f"{'; '.join(others)}; and {last}"
    return f"{', '.join(others)} and {last}" if others else last


def accuracy(record: Record) -> str:
    """As it was typed. The first release kept only the number."""
    if record.accuracy is None:
        return MISSING
    # Someone may have changed the number since.
    is_current = record.accuracy_text and float(record.accuracy_text) == record.accuracy
    return str(record.accuracy_text if is_current else round(record.accuracy, 10))


def output_error(record: Record) -> str:
    return MISSING if record.output_error is None else f"{record.output_error:.2g}"


def size(record: Record) -> int | str:
    return "{}x{}".format(*record.sides()) if record.frame_width else record.size


def published_label(record: Record) -> str:
    return label(record) + (" †" if record.is_reconstruction() else "")


def kernel(record: Record) -> str:
    return f" {KERNEL_MARK}" if record.slow_kernel else ""


def busy(record: Record) -> str:
    return " (busy)" if record.busy else ""


def latency_marks(record: Record) -> str:
    return kernel(record) + busy(record)


def flags(record: Record) -> list[str]:
    return [name for name in ("noisy", "busy") if getattr(record, name)]


def movement_share(record: Record) -> str:
    return share(record.movement_share)


def clock(record: Record) -> str:
    """The mark of a stored ratio that was not found from whole calls."""
    return SHARED_MARK if record.ratio_method == "shared layers" else ""


def legend(records: Sequence[Record], *, ratios: bool = True) -> str:
    """Sentences for a caption, about the marks that its cells have."""
    shared = (
        f"{SHARED_MARK} is timed against the layers that the model shares with its baseline, and assumes that "
        "those run equally fast in both."
    )
    uses = (ratios and any(map(clock, records)), any(map(kernel, records)))
    return "".join(f" {said}" for said, used in zip((shared, SLOW_KERNEL), uses, strict=True) if used)


def reads_flow(record: Record) -> bool:
    return bool(record.flow_ms) or "flow" in record.doubts


def flow(record: Record) -> str:
    return f" + {number(record.flow_ms)} flow" if record.flow_ms else (" + flow" if "flow" in record.doubts else "")


def with_interval(quotient: float | None, interval: Interval | None) -> str:
    """A ratio and its interval, with the decimals that it takes to show the interval's width."""
    if quotient is None or interval is None:
        return MISSING
    if interval == (1, 1):
        return "1"
    low, high = interval
    decimals = 4 if high - low < 0.002 else 3 if high - low < 0.02 or low < 0.1 else 2
    return f"{quotient:.{decimals}f} ({low:.{decimals}f}–{high:.{decimals}f})"


def is_baseline(record: Record) -> bool:
    same_counts = record.baseline == record.model and not (record.extra_macs or record.extra_params)
    return record.ratio_interval == (1, 1) or (same_counts and not record.latency_ratio)


def _percent_decimals(quotient: float, interval: Interval) -> int:
    """As many as it takes to show the interval's width."""
    middle, low, high = (100 * (each - 1) for each in (quotient, *interval))
    return 2 if high - low < 0.2 else 1 if high - low < 2 or abs(middle) < 10 else 0


def change_alone(quotient: float, interval: Interval | None = None) -> str:
    """A ratio as a percentage more or less, as precise as its interval."""
    if interval is None:
        return percent(quotient - 1) if quotient != 1 else "0%"
    return f"{100 * (quotient - 1):+z.{_percent_decimals(quotient, interval)}f}%"


def change(quotient: float, interval: Interval | None = None) -> str:
    if interval is None:
        return change_alone(quotient)
    low, high = (f"{100 * (end - 1):z.{_percent_decimals(quotient, interval)}f}" for end in interval)
    return f"{change_alone(quotient, interval)} ({low} to {high})"


def added_time(record: Record) -> str:
    if is_baseline(record):
        return "baseline" if record.latency_ms else MISSING
    if record.latency_ratio is None:
        return MISSING
    return change(record.latency_ratio, record.ratio_interval) + clock(record)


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


def has_clip(record: Record) -> bool:
    return record.own_inputs is None or any(len(dims) >= 4 for dims in record.own_inputs)


def shape(record: Record) -> str:
    """Frames × side², or the shapes of a factory's own inputs."""
    if record.own_inputs is None:
        sides = "{} × {}".format(*record.sides()) if record.frame_width else f"{record.size}²"
        return f"{record.frames} × {sides}" + (f", C={record.channels}" if record.channels else "")
    return ", ".join("×".join(map(str, dims)) for dims in record.own_inputs)


def same_input(record: Record) -> tuple[str, int]:
    """Equal for the rows whose costs may be ranked."""
    return shape(record), record.batch


def backbones_differ(records: Sequence[Record]) -> bool:
    return len({record.backbone for record in records} - {None}) > 1


def views(clips_and_crops: tuple[int, int] | None) -> str:
    return "{} × {}".format(*clips_and_crops) if clips_and_crops else MISSING
