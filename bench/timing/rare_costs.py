"""Find costs that only some calls have, such as housekeeping in every fifth. The median of the calls hides them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median, median_low

import numpy as np

from framecost.bench.host.load import queued_s
from framecost.bench.timing.stopwatch import Sampler

_FEWEST_SAMPLES = 5
# A loop of slow calls ends after this long, or twice its wanted length if that is more, even if it is short of samples.
_LONG_LOOP_S = 3
# A call is slow if it takes this many times as long as the call beside it.
_JUMP = 1.25
# Calls are uneven if their mean differs from their median by this share.
_NOTICEABLE_SHARE = 0.05


@dataclass(frozen=True)
class PlainLoop:
    """Consecutive, uninterrupted calls in one process, as a plain script makes them.

    `stalls_ms` is how long the model's other threads waited for a core during each sample.
    """

    samples_ms: list[float]
    stalls_ms: list[float]

    def _own_ms(self) -> np.ndarray:
        """The samples without their stalls. Taking a stall off never brings a sample below the median."""
        samples = np.array(self.samples_ms)
        unstalled = samples - self.stalls_ms
        return np.asarray(np.minimum(samples, np.maximum(unstalled, median_low(self.samples_ms))))

    def mean_ms(self) -> float:
        """The mean call. Where slow calls recur, it is taken over whole cycles from one slow call to another."""
        samples = self._own_ms()
        starts = 1 + np.flatnonzero(samples[1:] > _JUMP * samples[:-1])
        # The cycles stand for the whole loop only if they cover at least a third of it.
        if len(starts) > 1 and starts[-1] - starts[0] >= len(samples) / 3:
            samples = samples[starts[0] : starts[-1]]
        return float(samples.mean())

    def is_uneven(self) -> bool:
        """Whether the mean differs from the median, because of jumps from one call to the next.

        A machine whose speed changes also moves the mean, but it does so for many calls in a row.
        """
        samples = self._own_ms()
        shorter = np.minimum(samples[1:], samples[:-1])
        longer = np.maximum(samples[1:], samples[:-1])
        # A slow call makes one jump up and one down. So if slow calls add 5% to the mean, the jumps sum to 10% of the
        # time. Half of that is required.
        jumps_ms = (longer - shorter)[longer > _JUMP * shorter].sum()
        has_jumps = jumps_ms > _NOTICEABLE_SHARE * samples.sum()
        return bool(has_jumps and abs(samples.mean() / median_low(samples) - 1) > _NOTICEABLE_SHARE)

    def mean_to_median(self, latency_ms: float) -> float:
        """The mean call divided by `latency_ms`, a median from another moment, with the machine's drift taken out."""
        # Dividing by the loop's own median would cancel the drift. But if half of the calls are slow, `latency_ms` may
        # be a fast call or a slow one. So the divisor is the value nearest to it within the loop's middle fifth.
        lower, upper = np.percentile(self._own_ms(), [40, 60], method="nearest")
        return self.mean_ms() / float(np.clip(latency_ms, lower, upper))


def run_plain_loop(sampler: Sampler, seconds: float, samples: int, other_threads: Sequence[int]) -> PlainLoop:
    """Make calls for at least `seconds`, and then until there are `samples` samples or the loop is too long.

    `other_threads` are the ids of the process's other threads, whose waits for a core are noted as stalls.
    """
    loop = PlainLoop(samples_ms=[], stalls_ms=[])
    start = time.monotonic()

    def is_done() -> bool:
        elapsed_s = time.monotonic() - start
        count = len(loop.samples_ms)
        has_enough = count >= _FEWEST_SAMPLES and (count >= samples or elapsed_s >= max(_LONG_LOOP_S, 2 * seconds))
        return has_enough and elapsed_s >= seconds

    while not is_done():
        # `queued_s` is the total time for which the threads have waited for a core so far.
        before_s = queued_s(other_threads)
        # This takes one sample, which is the mean of `sampler.block` calls.
        loop.samples_ms.extend(sampler.samples_ms(seconds=0))
        loop.stalls_ms.append(1000 * (queued_s(other_threads) - before_s) / sampler.block)
    return loop


def all_uneven(loops: Sequence[PlainLoop]) -> bool:
    """Whether the calls were uneven in every process so far. A stall of the machine would not recur in each."""
    return all(loop.is_uneven() for loop in loops)


def mean_with_rare_costs(loops: Sequence[PlainLoop], latency_ms: float | None) -> float | None:
    """The mean call of a case with this latency, or None if its calls are even and the median stands for them."""
    if not (loops and latency_ms and all_uneven(loops)):
        return None
    return latency_ms * median(loop.mean_to_median(latency_ms) for loop in loops)
