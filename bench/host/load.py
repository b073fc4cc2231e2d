"""Who uses this process's cores: which of its own threads, and how much other work."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from framecost.bench.host.allowance import allowed_cpus, throttled_s

# A thread is busy if it has run for this share of the busiest one's time.
_BUSY_SHARE = 0.05


def cpu_by_thread() -> dict[int, int]:
    """The nanoseconds that each thread of this process and of its children has run for. Only Linux tells them."""
    own, found = psutil.Process(), {}
    for process in (own, *own.children(recursive=True)):
        # A process or a thread may end at any moment.
        with suppress(OSError):
            for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
                found[int(file.parent.name)] = int(file.read_text().split()[0])
    return found


def queued_s(threads: Iterable[int]) -> float:
    """The seconds for which these threads have waited for a core so far."""
    nanoseconds = 0
    for thread in threads:
        with suppress(OSError):  # it has ended
            nanoseconds += int(Path(f"/proc/{thread}/schedstat").read_bytes().split()[1])
    return nanoseconds / 1e9


def busiest_since(before: dict[int, int]) -> list[int]:
    """The threads that have done a fair part of the work since that reading, oldest first."""
    used = {thread: ns - before.get(thread, 0) for thread, ns in cpu_by_thread().items()}
    return sorted(thread for thread, ns in used.items() if ns > _BUSY_SHARE * max(used.values()))


def pin(threads: list[int], cores: set[int], first: int | None) -> None:
    """Give each thread a core of its own, counting from the `first`, or with None set them free.

    The cores of a shared machine run at different speeds, and a thread that is continued often changes cores. This is
    only done where it cannot slow the threads: two among more cores might get twins that share one, and a larger pool
    may start threads anew, which would all inherit one core.
    """
    is_harmless = len(threads) == 1 or len(threads) == len(cores) == 2
    for number, thread in enumerate(threads if is_harmless else ()):
        with suppress(OSError):  # it has ended
            os.sched_setaffinity(thread, cores if first is None else {sorted(cores)[(first + number) % len(cores)]})


@dataclass(frozen=True)
class CpuReading:
    """Seconds so far: on the clock, in this process, on its cores, lost to other virtual machines, and throttled."""

    wall_s: float
    own_s: float
    busy_s: float
    stolen_s: float
    throttled_s: float
    cores: int

    @classmethod
    def now(cls) -> "CpuReading":
        allowed = allowed_cpus()
        cores = [times for number, times in enumerate(psutil.cpu_times(percpu=True)) if number in allowed]
        busy = sum(times.user + times.nice + times.system for times in cores)
        stolen = sum(getattr(times, "steal", 0.0) for times in cores)
        return cls(time.perf_counter(), time.process_time(), busy, stolen, throttled_s(), len(allowed))

    def lost_share(self, end: "CpuReading", threads: int) -> float:
        """The share of `threads` cores lost from this reading to `end`. Work that fits on spare cores is no loss."""
        wall, busy, stolen = end.wall_s - self.wall_s, end.busy_s - self.busy_s, end.stolen_s - self.stolen_s
        crowded = (busy - (end.own_s - self.own_s)) / wall - max(0, self.cores - threads)
        # Time is stolen from every busy core alike, and only a part of those are ours.
        ours = min(1, threads * wall / (busy + stolen)) if stolen else 0
        return (max(0.0, crowded) + (ours * stolen + end.throttled_s - self.throttled_s) / wall) / threads
