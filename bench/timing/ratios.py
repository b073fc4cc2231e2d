"""The ratio of two cases' typical calls, from turns that they took at nearly the same moments.

A `Turn` has the times of its calls (`samples_ms`), and a `span`: when it began and ended, in seconds, pauses included.
"""

import math
from collections.abc import Sequence
from statistics import median, median_low

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter1d

from framecost.bench.timing.turns import Turn, unstalled

# The time in which both cases ran is divided into this many moments.
_MOMENTS = 2001
# A call this far from its process's median, on a log scale, is a stall, or does occasional extra work.
_UNTYPICAL_CALL = math.log(2)
# The same holds for a moment whose ratio is this far from the median ratio.
_UNTYPICAL_MOMENT = math.log(1.25)
# A whole call is compared with the other case's two nearest calls, which are mostly the ones before and after it.
_NEIGHBOURS = 2


def log_ratio(own: Sequence[Turn], theirs: Sequence[Turn], *, in_slices: bool) -> float:
    """The log of the ratio of two cases' typical call times, `own` divided by `theirs`.

    `in_slices` says that the cases alternated in slices of calls, and not in whole calls.
    """
    # `unstalled` drops the turns that were held up because other work had the cores.
    return _of_slices(own, theirs) if in_slices else _of_whole_calls(unstalled(own), unstalled(theirs))


def _logs_over_neighbours(own: Sequence[Turn], theirs: Sequence[Turn]) -> list[float]:
    """The log ratios of each of one case's turns to the other case's turns that are nearest to it in time."""
    their_middles = np.array([sum(turn.span) / 2 for turn in theirs])
    logs = []
    for turn in own:
        nearest = np.argsort(np.abs(their_middles - sum(turn.span) / 2))[:_NEIGHBOURS]
        logs += [math.log(median(turn.samples_ms) / median(theirs[index].samples_ms)) for index in nearest]
    return logs


def _of_whole_calls(own: Sequence[Turn], theirs: Sequence[Turn]) -> float:
    """The median log ratio of neighbouring turns. A median ignores pairs in which only one turn was slowed."""
    # The pairs start from the case with fewer turns, since each of those has a close match in the other case.
    logs = _logs_over_neighbours(own, theirs) if len(own) <= len(theirs) else []
    if len(theirs) <= len(own):
        logs += [-log for log in _logs_over_neighbours(theirs, own)]
    return median(logs)


def _typical(turns: Sequence[Turn]) -> list[Turn]:
    """The turns whose calls are within a factor of two of the median turn's."""
    times = [median(turn.samples_ms) for turn in turns]
    middle = median_low(times)
    return [turn for turn, ms in zip(turns, times, strict=True) if abs(math.log(ms / middle)) < _UNTYPICAL_CALL]


def _mean_span_s(turns: Sequence[Turn]) -> float:
    """The mean length of the turns, from start to end, including the time for which they were paused."""
    return sum(turn.span[1] - turn.span[0] for turn in turns) / len(turns)


def _rates_at(moments: NDArray[np.float64], turns: Sequence[Turn], window_s: float) -> NDArray[np.float64]:
    """For each moment, the nearest turn's rate in calls a millisecond. Short turns are averaged over `window_s`."""
    starts, ends = np.array([turn.span for turn in turns]).T
    rates = np.array([1 / median(turn.samples_ms) for turn in turns])
    # The boundary between two turns is the middle of the gap between them.
    nearest = rates[np.searchsorted((ends[:-1] + starts[1:]) / 2, moments)]
    length_s = moments[-1] - moments[0]
    if length_s == 0:
        return np.asarray(nearest)
    # Each turn is already an average over its own span, so the filter covers only the rest of the window.
    share = min(1, (window_s - _mean_span_s(turns)) / length_s)
    odd_width = 1 + 2 * int(share * _MOMENTS / 2)
    return np.asarray(uniform_filter1d(nearest, odd_width, mode="reflect"))


def _of_slices(own: Sequence[Turn], theirs: Sequence[Turn]) -> float:
    """The mean, over typical moments, of the log ratio of the two calls that were under way.

    A long call averages over the changes in the machine's speed, so shorter calls are averaged over the same length.
    """
    own = _typical(own)
    theirs = _typical(theirs)
    # The middle two of these four moments bound the time in which both cases ran, or else the gap between them.
    _, start, end, _ = sorted(moment for turns in (own, theirs) for moment in (turns[0].span[0], turns[-1].span[1]))
    moments = np.linspace(start, end, _MOMENTS)
    window_s = max(_mean_span_s(own), _mean_span_s(theirs))
    own_rates, their_rates = (_rates_at(moments, turns, window_s) for turns in (own, theirs))
    logs = np.log(their_rates / own_rates)
    # `middle` is to be the median ratio over calls, but `logs` has a value for each moment. A slow call lasts for more
    # moments than a fast one, and so would count more often. Weighting a moment by the two calls' rates, which are one
    # over their times, cancels that.
    middle = np.quantile(logs, 0.5, weights=own_rates * their_rates, method="inverted_cdf")
    # When the machine changes speed, one case's call shows it before the other's. That makes some ratios too high and
    # others too low. A mean cancels those errors, and a median would not.
    return float(logs[np.abs(logs - middle) < _UNTYPICAL_MOMENT].mean())
