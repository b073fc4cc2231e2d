"""Time calls in this process."""

import gc
import math
import time
from collections.abc import Callable
from typing import Any

_SHORTEST_SAMPLE_S = 0.5e-3
_WARM_UP_S = 0.1
_LONGEST_SPIN_MS = 300


def wait_for_threads_to_sleep() -> None:
    """Wait until this process is idle. Thread pools spin after their work, and would slow what is timed next."""
    for _ in range(_LONGEST_SPIN_MS // 5):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


class Sampler:
    """A sample is one call, or the mean of a block of calls too short to time singly. `get_ready` precedes it."""

    def __init__(
        self,
        call: Callable[[], Any],
        synchronise: Callable[[], None],
        clock: Callable[[], float] = time.perf_counter,
        get_ready: Callable[[], None] = lambda: None,
    ) -> None:
        self.call, self.synchronise, self.clock, self.get_ready = call, synchronise, clock, get_ready
        self.block = 1
        self.calls = 0
        self.typical_s = 0.0

    def warm_up(self, *, slow_start: bool = False) -> None:
        """Make the first calls, which choose kernels and grow the heap. After a `slow_start`, warming only begins."""
        if slow_start:
            self._sample_s()
        times = [self._sample_s()]
        while sum(times) < _WARM_UP_S:
            times.append(self._sample_s())
        self.typical_s = min(times)
        self.block = math.ceil(_SHORTEST_SAMPLE_S / self.typical_s)

    def samples_ms(self, seconds: float) -> list[float]:
        """At least one sample, and more until `seconds` have passed."""
        collecting = gc.isenabled()
        gc.disable()
        try:
            deadline = self.clock() + seconds
            samples = [self._sample_s()]
            while self.clock() < deadline:
                samples.append(self._sample_s())
        finally:
            if collecting:
                gc.enable()
        return [1000 * sample for sample in samples]

    def now(self) -> float:
        self.synchronise()
        return self.clock()

    def _sample_s(self) -> float:
        self.get_ready()
        start = self.now()
        for _ in range(self.block):
            self.call()
            self.synchronise()
        self.calls += self.block
        return (self.clock() - start) / self.block
