"""How much of the machine went to other work while a case was timed."""

import time
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class CpuReading:
    """Seconds so far: on the clock, and on cores that served other processes or other virtual machines."""

    wall_s: float
    others_s: float
    stolen_s: float

    @classmethod
    def now(cls) -> "CpuReading":
        times = psutil.cpu_times()
        others = times.user + times.nice + times.system - time.process_time()
        return cls(time.perf_counter(), others, getattr(times, "steal", 0.0))

    def lost_share(self, threads: int) -> float:
        """The share of `threads` cores lost since this reading. Work that fits on spare cores is no loss."""
        end, cores = self.now(), psutil.cpu_count() or threads
        wall = end.wall_s - self.wall_s
        crowded = (end.others_s - self.others_s) / wall - max(0, cores - threads)
        stolen = (end.stolen_s - self.stolen_s) / wall
        return (max(0.0, crowded) + stolen) / threads
