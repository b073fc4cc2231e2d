"""Estimates with their 95% intervals.

A group is the samples of one process. Calls within a process are not independent, so intervals come from the spread
between groups.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from framecost.bench.records.measurement import Interval
from framecost.bench.records.measurements import Timing

Groups = Sequence[Sequence[float]]


def _margin(logs: Sequence[float], cut: int = 0) -> float:
    """The factor by which the geometric mean may be off, at 95% confidence, from Student's t on the values' `logs`.

    For a trimmed mean, `cut` values are left out at each end. The interval is then Tukey and McLaughlin's, which
    takes the spread with each of those values replaced by the nearest one that was kept (winsorised).
    scipy.stats has this interval, but importing it would add 0.4 s to every report and to every worker that times.
    """
    count = len(logs)
    kept = count - 2 * cut
    ordered = np.sort(logs)
    winsorised = ordered.clip(ordered[cut], ordered[count - 1 - cut])
    spread = np.std(winsorised, ddof=1) * count / kept
    # stdtrit is the quantile function of Student's t. A 95% interval leaves 2.5% out at each end.
    t_quantile = stdtrit(kept - 1, 0.975)
    return float(np.exp(t_quantile * spread / np.sqrt(count)))


def latency(groups: Groups) -> tuple[float, Interval]:
    """The median of all samples, with an interval from the spread of the groups' medians."""
    median = float(np.median(np.concatenate(groups)))
    margin = _margin([np.log(np.median(group)) for group in groups])
    return median, (median / margin, median * margin)


def timing_of(groups: Groups) -> Timing:
    """The latency and its interval, with the samples that they come from."""
    latency_ms, interval_ms = latency(groups)
    return Timing(
        latency_ms=latency_ms,
        interval_ms=interval_ms,
        # Samples are stored with six significant digits.
        samples_ms=[float(f"{sample:.6g}") for group in groups for sample in group],
        samples_per_process=[len(group) for group in groups],
    )


def ratio_from_logs(logs: Sequence[float]) -> tuple[float, Interval]:
    """Estimate a ratio and its interval from the logs of several independent readings of it.

    Each reading has processes of its own, such as one for a case and one for its baseline. Now and then a whole
    process is slow, so the lowest and the highest eighth of the readings are left out.
    """
    cut = len(logs) // 8
    trimmed = np.sort(logs)[cut : len(logs) - cut]
    estimate = float(np.exp(trimmed.mean()))
    margin = _margin(logs, cut)
    return estimate, (estimate / margin, estimate * margin)


def typical_memory(readings: Sequence[Timing]) -> Timing:
    """The median of several processes' memory readings, ordered by peak memory and then by resident peak."""

    def size(reading: Timing) -> list[float]:
        # A figure that was not measured sorts first.
        return [-np.inf if mb is None else mb for mb in (reading.peak_memory_mb, reading.resident_mb)]

    return sorted(readings, key=size)[(len(readings) - 1) // 2]


def half_width(interval: Interval) -> float:
    """Half an interval's width, as a share of the estimate, which is the geometric mean of the interval's ends."""
    low, high = interval
    return float(np.sqrt(high / low)) - 1


def share_interval(hits: int, trials: int) -> Interval:
    """Wilson's 95% interval for the share of hits among trials. It is valid even if the share is 0 or 1."""
    # scipy.stats is slow to import, and only an evaluation needs it.
    from scipy.stats import binomtest

    low, high = binomtest(hits, trials).proportion_ci(method="wilson")
    return float(low), float(high)
