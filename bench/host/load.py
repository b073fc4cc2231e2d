"""Measure the load on this process's cores, from its own threads and from other work, and pin threads to cores."""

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
    """The nanoseconds that each thread of this process and of its children has run for, by its id. Empty off Linux."""
    this_process = psutil.Process()
    nanoseconds_by_thread = {}
    for process in (this_process, *this_process.children(recursive=True)):
        # A process or a thread may end at any moment.
        with suppress(OSError):
            # A schedstat file starts with the time that the thread has run, and the time that it has waited for a core.
            for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
                nanoseconds_by_thread[int(file.parent.name)] = int(file.read_text().split()[0])
    return nanoseconds_by_thread


def queued_s(threads: Iterable[int]) -> float:
    """The seconds for which the threads with these ids have waited for a core so far."""
    nanoseconds = 0
    for thread in threads:
        # The thread may have ended.
        with suppress(OSError):
            nanoseconds += int(Path(f"/proc/{thread}/schedstat").read_bytes().split()[1])
    return nanoseconds / 1e9


def busiest_since(before: dict[int, int]) -> list[int]:
    """The threads that have been busy since `before`, an earlier result of `cpu_by_thread`, in order of id."""
    used = {thread: ns - before.get(thread, 0) for thread, ns in cpu_by_thread().items()}
    return sorted(thread for thread, ns in used.items() if ns > _BUSY_SHARE * max(used.values()))


def pin(threads: list[int], cores: set[int], first: int | None) -> None:
    """Pin each thread to one of the cores, starting at the core in position `first`. If that is None, unpin them.

    The cores of a shared machine run at different speeds, and a thread often changes cores after a pause. Pinning
    removes that noise, but it can slow the threads in two ways. First, if there are more cores than threads, two
    threads might be pinned to hyperthreads of one physical core while another core is idle. Second, a pool of more
    than two threads may start new threads, which would all inherit the one core of the thread that started them.

    So this does nothing unless there is a single thread, or there are two threads and two cores.
    """
    is_harmless = len(threads) == 1 or len(threads) == len(cores) == 2
    if not is_harmless:
        return
    for number, thread in enumerate(threads):
        affinity = cores
        if first is not None:
            affinity = {sorted(cores)[(first + number) % len(cores)]}
        # The thread may have ended.
        with suppress(OSError):
            os.sched_setaffinity(thread, affinity)


@dataclass(frozen=True)
class CpuReading:
    """The machine's counters of time at one moment, in seconds. Two readings show how much other work interfered."""

    wall_s: float
    # The CPU time of this process.
    own_s: float
    # The CPU time of all processes, on the cores that this process may use.
    busy_s: float
    # The time that the hypervisor gave those cores to other virtual machines.
    stolen_s: float
    # The time for which a container's CPU quota paused this process.
    throttled_s: float
    # The number of cores that this process may use.
    cores: int

    @classmethod
    def now(cls) -> "CpuReading":
        allowed = allowed_cpus()
        cores = [times for number, times in enumerate(psutil.cpu_times(percpu=True)) if number in allowed]
        busy = sum(times.user + times.nice + times.system for times in cores)
        stolen = sum(getattr(times, "steal", 0.0) for times in cores)
        return cls(time.perf_counter(), time.process_time(), busy, stolen, throttled_s(), len(allowed))

    def lost_share(self, end: "CpuReading", threads: int) -> float:
        """The share of their time that our `threads` threads lost between this reading and the reading `end`.

        They lose time to other processes, to the hypervisor, and to a CPU quota.
        """
        wall = end.wall_s - self.wall_s
        busy = end.busy_s - self.busy_s
        stolen = end.stolen_s - self.stolen_s
        own = end.own_s - self.own_s
        throttled = end.throttled_s - self.throttled_s
        # Other processes take cores from our threads only once they have filled the spare ones.
        spare_cores = max(0, self.cores - threads)
        cores_lost_to_others = max(0.0, (busy - own) / wall - spare_cores)
        # Time is stolen from every busy core alike, and only some of the busy cores run our threads.
        our_share_of_stolen = min(1, threads * wall / (busy + stolen)) if stolen else 0
        cores_lost_to_host = (our_share_of_stolen * stolen + throttled) / wall
        return (cores_lost_to_others + cores_lost_to_host) / threads
