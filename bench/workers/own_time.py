"""A worker's clock, which stands still while its parent has it stopped."""

import os
import resource
import time
from collections.abc import MutableSequence
from pathlib import Path

_SCHEDULER = Path("/proc/thread-self/schedstat")
# The seconds for which this process has been stopped, and how often. Its parent adds to both before it goes on.
# A process that is never stopped has None.
stops: MutableSequence[float] | None = None


class OwnTime:
    """A clock for one thread, which also stands still while other work has its core.

    It is CPU time, while the thread does not block. CPU time alone would miss a sleep, a lock or a read, so a stretch
    that blocked counts its wall time, less the time that it was stopped or queued for a core.
    """

    available = _SCHEDULER.exists()

    def __init__(self) -> None:
        self._scheduler = os.open(_SCHEDULER, os.O_RDONLY)
        self._total = 0.0
        self._last, self._cpu = self._read(), time.thread_time()

    def _read(self) -> tuple[float, float]:
        # Losing the core between two of these readings would charge the wait to the wrong stretch.
        while True:
            lost_s, stopped = self._losses()
            wall, switches = time.perf_counter(), resource.getrusage(resource.RUSAGE_THREAD)
            if (lost_s, stopped) == self._losses():
                return wall - lost_s, switches.ru_nvcsw - stopped

    def _losses(self) -> tuple[float, float]:
        stopped_s, stopped = stops or (0, 0)
        return int(os.pread(self._scheduler, 100, 0).split()[1]) / 1e9 + stopped_s, stopped

    def __call__(self) -> float:
        # A reading takes microseconds, which its CPU time leaves out.
        cpu, now = time.thread_time() - self._cpu, self._read()
        unqueued, blocks = (after - before for after, before in zip(now, self._last, strict=True))
        self._last = now
        self._total += max(cpu, unqueued) if blocks > 0 else cpu
        self._cpu = time.thread_time()
        return self._total
