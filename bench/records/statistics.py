"""Estimates with 95% intervals. A group is one process's samples: calls within it are not independent."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from framecost.bench.records.measurement import Interval
from framecost.bench.records.measurements import Timing

Groups = Sequence[Sequence[float]]


def _margin(logs: Sequence[float], cut: int = 0) -> float:
    """The factor by which the mean of `logs` may be off, from Student's t.

    If `cut` are left out at each end, it is Tukey and McLaughlin's, in which those count as their nearest neighbours.
    scipy.stats has this interval, but importing it would add 0.4 s to every report and to every worker that times.
    """
    count = len(logs)
    ordered = np.sort(logs)
    spread = np.std(ordered.clip(ordered[cut], ordered[count - 1 - cut]), ddof=1) * count / (count - 2 * cut)
    return float(np.exp(stdtrit(count - 2 * cut - 1, 0.975) * spread / np.sqrt(count)))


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
        samples_ms=[float(f"{sample:.6g}") for group in groups for sample in group],
        samples_per_process=[len(group) for group in groups],
    )


def of_logs(logs: Sequence[float]) -> tuple[float, Interval]:
    """A ratio and its interval, from its log in each pair of processes.

    Now and then a whole process is slow, so an eighth of the pairs is left out at each end.
    """
    cut = len(logs) // 8
    estimate = float(np.exp(np.sort(logs)[cut : len(logs) - cut].mean()))
    margin = _margin(logs, cut)
    return estimate, (estimate / margin, estimate * margin)


def typical_memory(readings: Sequence[Timing]) -> Timing:
    """The middle one of several processes' readings."""
    return sorted(readings, key=lambda each: (each.peak_memory_mb or 0, each.resident_mb or 0))[
        (len(readings) - 1) // 2
    ]


def half_width(interval: Interval) -> float:
    """Half an interval's width, as a share of the estimate."""
    low, high = interval
    return float(np.sqrt(high / low)) - 1


def share_interval(hits: int, trials: int) -> Interval:
    """Wilson's 95% interval for a share, which holds at 0 and at 1 too."""
    # scipy.stats is slow to import, and only an evaluation needs it.
    from scipy.stats import binomtest

    low, high = binomtest(hits, trials).proportion_ci(method="wilson")
    return float(low), float(high)
