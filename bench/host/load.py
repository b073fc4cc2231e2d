"""How much of this process's cores went to other work while a case was timed."""

import time
from dataclasses import dataclass

import psutil

from framecost.bench.host.allowance import allowed_cpus, throttled_s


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
