"""Scale a case's times to another moment, at which the machine ran at another speed."""

import math
from typing import TypeVar

from framecost.bench.records.measurements import Timing

AnyTiming = TypeVar("AnyTiming", bound=Timing)
_CALL_TIMES = ("latency_ms", "mean_ms", "p90_ms")
_OTHER_TIMES = ("movement_ms", "conversion_ms", "extra_movement_ms", "flow_ms")


def _times(timing: Timing, names: tuple[str, ...], factor: float) -> dict[str, float]:
    return {name: factor * ms for name in names if (ms := getattr(timing, name)) is not None}


def _with_calls_scaled(timing: AnyTiming, factor: float) -> AnyTiming:
    """Scale the figures that come from the timed calls."""
    return timing.but(
        **_times(timing, _CALL_TIMES, factor),
        **timing.call_times_scaled(factor),
        interval_ms=timing.interval_ms and (factor * timing.interval_ms[0], factor * timing.interval_ms[1]),
        samples_ms=[float(f"{factor * sample:.6g}") for sample in timing.samples_ms],
        levelled_by=factor * (timing.levelled_by or 1),
    )


def at_another_speed(timing: AnyTiming, factor: float) -> AnyTiming:
    """Scale all of a case's times. Its shares, such as that of the ceiling, stay as they are."""
    ceiling = timing.ceiling_gmacs_per_s and timing.ceiling_gmacs_per_s / factor
    return _with_calls_scaled(timing, factor).but(**_times(timing, _OTHER_TIMES, factor), ceiling_gmacs_per_s=ceiling)


def levelled(timing: AnyTiming, baseline: Timing) -> AnyTiming:
    """Scale a case's calls to its baseline's time multiplied by the ratio, so that the three figures agree.

    The quotient of two medians from a drifting machine is noisier than the ratio, which compares moment by moment.
    """
    ratio = timing.latency_ratio
    interval = timing.ratio_interval
    if not (ratio and interval and timing.latency_ms and baseline.latency_ms and baseline.interval_ms):
        return timing
    latency_ms = ratio * baseline.latency_ms
    margin = math.exp(math.hypot(*(math.log(high / low) / 2 for low, high in (interval, baseline.interval_ms))))
    scaled = _with_calls_scaled(timing, latency_ms / timing.latency_ms).but(
        latency_ms=latency_ms,
        interval_ms=(latency_ms / margin, latency_ms * margin),
        busy=timing.busy or baseline.busy,
    )
    if baseline.reference_ratio and baseline.reference_interval:
        low, high = baseline.reference_interval
        over_control = (low * interval[0], high * interval[1])
        scaled = scaled.but(reference_ratio=ratio * baseline.reference_ratio, reference_interval=over_control)
    return scaled
