"""A clock for one thread that stands still while other work has its core."""

import os
import resource
import time
from pathlib import Path

_SCHEDULER = Path("/proc/thread-self/schedstat")


class OwnTime:
    """CPU time, while the thread does not block. CPU time alone would miss a sleep, a lock or a read, so a stretch
    that blocked counts its wall time, less the time that it queued for a core."""

    available = _SCHEDULER.exists()

    def __init__(self) -> None:
        self._scheduler = os.open(_SCHEDULER, os.O_RDONLY)
        self._total = 0.0
        self._last = self._read()

    def _read(self) -> tuple[float, float, int]:
        # Losing the core between two of these readings would charge the wait to the wrong stretch.
        while True:
            queued, wall, cpu = self._queued_s(), time.perf_counter(), time.thread_time()
            if queued == self._queued_s():
                return cpu, wall - queued, resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

    def _queued_s(self) -> float:
        return int(os.pread(self._scheduler, 100, 0).split()[1]) / 1e9

    def __call__(self) -> float:
        now = self._read()
        cpu, unqueued, blocks = (after - before for after, before in zip(now, self._last, strict=True))
        self._last = now
        self._total += max(cpu, unqueued) if blocks else cpu
        return self._total
