"""Estimates with 95% intervals. A group is one process's samples: calls within it are not independent."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from framecost.bench.records.measurements import Interval, Timing

Groups = Sequence[Sequence[float]]


def _margin(logs: Sequence[float], level: float = 0.95) -> float:
    """The factor by which the mean of `logs` may be off, from Student's t."""
    count = len(logs)
    return float(np.exp(stdtrit(count - 1, (1 + level) / 2) * np.std(logs, ddof=1) / np.sqrt(count)))


def trimmed_mean(values: NDArray[np.float64]) -> float:
    """The mean without a fifth at each end. With few turns, a median would waste a third of what they say."""
    cut = (len(values) + 1) // 5
    return float(np.sort(values)[cut : len(values) - cut].mean())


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


def ratio(groups: Groups, baseline: Groups) -> tuple[float, Interval]:
    """The ratio of times that were taken in the same turns. Each pair of processes gives one trimmed mean."""
    return of_logs([trimmed_mean(np.log(np.divide(a, b))) for a, b in zip(groups, baseline, strict=True)])


def of_logs(logs: Sequence[float], level: float = 0.95) -> tuple[float, Interval]:
    """A ratio and its interval, from its logarithm in each pair of processes."""
    estimate, margin = float(np.exp(np.mean(logs))), _margin(logs, level)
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
    z = float(ndtri(0.975))
    centre, spread = hits + z**2 / 2, z * float(np.sqrt(hits * (trials - hits) / trials + z**2 / 4))
    return (
        0 if hits == 0 else (centre - spread) / (trials + z**2),
        1 if hits == trials else (centre + spread) / (trials + z**2),
    )
