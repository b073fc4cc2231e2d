"""Compare two versions of a call within one process, by timing them in alternating pairs."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from framecost.bench.records.measurement import Interval
from framecost.bench.records.statistics import half_width, ratio_from_logs
from framecost.bench.timing.effort import Effort
from framecost.bench.workload.call import Call
from framecost.bench.workload.variations import Variations

# One version of the call, such as the model itself or an edited trace, as a function that runs it on a call's inputs.
Runner = Callable[[Call], object]
# A comparison is finished once its interval reaches less than this share of the ratio to each side.
_TARGET_HALF_WIDTH = 0.015
# It is also finished once its whole interval lies above this ratio, which is about 1.5% slower than the baseline.
_SURELY_SLOWER = 1 / 0.985
# No comparison gets more than this many pairs.
_MAX_PAIRS = 200


@dataclass
class Comparison:
    """Two versions of a call. `log_ratios` holds log(candidate's time / baseline's time) for each timed pair."""

    candidate: Runner
    baseline: Runner
    log_ratios: list[float] = field(default_factory=list)

    def ratio(self) -> tuple[float, Interval]:
        """The candidate's time over the baseline's, with its 95% interval."""
        return ratio_from_logs(self.log_ratios)


class PairedTimer:
    """Times comparisons. Each timed call gets a copy of `call` whose clip has fresh, faint noise.

    `synchronise` waits for the device. `after_call` runs untimed after each call, and may wait for threads to sleep.
    """

    def __init__(
        self, call: Call, synchronise: Callable[[], None], effort: Effort, after_call: Callable[[], None] = lambda: None
    ) -> None:
        # Calling a `Variations` gives the next noisy copy of the call, so that a model cannot answer from a cache.
        self._fresh_call = Variations(call)
        self._synchronise = synchronise
        self._after_call = after_call
        # A higher effort gets more pairs. `min_processes` serves only as a scale for that, and no process is started.
        self._min_pairs = effort.min_processes + 1

    def now(self) -> float:
        """Wait for the device, and read the clock."""
        self._synchronise()
        return time.perf_counter()

    def _time_once(self, runner: Runner) -> float:
        call = self._fresh_call()
        start = self.now()
        runner(call)
        seconds = self.now() - start
        self._after_call()
        return seconds

    def new_comparison(self, candidate: Runner, baseline: Runner) -> Comparison:
        """Warm the candidate up with one call, and return a comparison that has no pairs yet."""
        self._time_once(candidate)
        return Comparison(candidate, baseline)

    def _needs_another_pair(self, comparison: Comparison, deadline: float) -> bool:
        pairs = len(comparison.log_ratios)
        if pairs < self._min_pairs:
            return True
        if time.monotonic() >= deadline or pairs >= _MAX_PAIRS:
            return False
        _, interval = comparison.ratio()
        is_precise = half_width(interval) < _TARGET_HALF_WIDTH
        is_slower = interval[0] > _SURELY_SLOWER
        return not (is_precise or is_slower)

    def _time_pair(self, comparison: Comparison) -> None:
        # The candidate goes first in every other pair, so that a drift in the machine's speed favours neither version.
        order = [comparison.candidate, comparison.baseline]
        if len(comparison.log_ratios) % 2:
            order.reverse()
        seconds = {runner: self._time_once(runner) for runner in order}
        comparison.log_ratios.append(math.log(seconds[comparison.candidate] / seconds[comparison.baseline]))

    def run(self, comparisons: Sequence[Comparison], deadline: float) -> None:
        """Time a pair of each comparison in turn, until all are finished or `time.monotonic()` passes the deadline.

        Every comparison gets a minimum number of pairs, even after the deadline.
        """
        while unfinished := [each for each in comparisons if self._needs_another_pair(each, deadline)]:
            for comparison in unfinished:
                self._time_pair(comparison)
