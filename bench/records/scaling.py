"""Scale a case's times, so that they can be compared with times that were measured at another moment.

A machine's speed drifts, so the same case takes longer at some moments than at others.
"""

import math
from typing import TypeVar

from framecost.bench.records.measurements import Timing

AnyTiming = TypeVar("AnyTiming", bound=Timing)
# The fields that summarise the timed calls: their typical time, their mean and their 90th percentile.
_CALL_TIMES = ("latency_ms", "mean_ms", "p90_ms")
# The fields that are measured in other calls: the time of moving data, of converting its memory layout, of moving more
# data than the baseline does, and of computing optical flow.
_OTHER_TIMES = ("movement_ms", "conversion_ms", "extra_movement_ms", "flow_ms", "layout_ms")


def _scaled_times(timing: Timing, names: tuple[str, ...], factor: float) -> dict[str, float]:
    """Those of the named times that were measured, each multiplied by `factor`."""
    times = {name: getattr(timing, name) for name in names}
    return {name: factor * ms for name, ms in times.items() if ms is not None}


def with_calls_scaled(timing: AnyTiming, factor: float) -> AnyTiming:
    """Scale the figures that come from the timed calls. `levelled_by` keeps the product of all such factors."""
    interval_ms = None
    if timing.interval_ms is not None:
        low, high = timing.interval_ms
        interval_ms = (factor * low, factor * high)
    return timing.but(
        **_scaled_times(timing, _CALL_TIMES, factor),
        # These are the scaled times that only some cases have, such as a live stream's.
        **timing.call_times_scaled(factor),
        interval_ms=interval_ms,
        # Samples are stored with six significant digits.
        samples_ms=[float(f"{factor * sample:.6g}") for sample in timing.samples_ms],
        levelled_by=factor if timing.levelled_by is None else factor * timing.levelled_by,
    )


def at_another_speed(timing: AnyTiming, factor: float) -> AnyTiming:
    """Multiply all of a case's times by `factor`.

    The ceiling is the machine's highest rate of macs. It is divided by the factor, so that the case's own rate stays
    the same share of the ceiling.
    """
    ceiling = None if timing.ceiling_gmacs_per_s is None else timing.ceiling_gmacs_per_s / factor
    return with_calls_scaled(timing, factor).but(
        **_scaled_times(timing, _OTHER_TIMES, factor), ceiling_gmacs_per_s=ceiling
    )


def levelled(timing: AnyTiming, baseline: Timing) -> AnyTiming:
    """Scale a case's call times so that its latency is the baseline's latency multiplied by `latency_ratio`.

    That ratio was measured by running the two cases in alternation, so drift affects it little. Dividing one case's
    median by the other's gives a noisier answer. So the ratio is kept, and the latency is made to agree with it.
    """
    ratio = timing.latency_ratio
    interval = timing.ratio_interval
    if not (ratio and interval and timing.latency_ms and baseline.latency_ms and baseline.interval_ms):
        return timing
    latency_ms = ratio * baseline.latency_ms
    # The new latency is a product, so on a log scale the squared half-widths of its two factors add up.
    log_half_widths = [math.log(high / low) / 2 for low, high in (interval, baseline.interval_ms)]
    margin = math.exp(math.hypot(*log_half_widths))
    scaled = with_calls_scaled(timing, latency_ms / timing.latency_ms).but(
        latency_ms=latency_ms,
        interval_ms=(latency_ms / margin, latency_ms * margin),
        # `busy` warns that other programs disturbed a timing. The new latency depends on both timings.
        busy=timing.busy or baseline.busy,
    )
    # The `reference_` fields hold the ratio to the control case, which must agree with the new latency too.
    if baseline.reference_ratio and baseline.reference_interval:
        low, high = baseline.reference_interval
        interval_to_control = (low * interval[0], high * interval[1])
        scaled = scaled.but(reference_ratio=ratio * baseline.reference_ratio, reference_interval=interval_to_control)
    return scaled
