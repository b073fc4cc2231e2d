"""Count the live streams that this machine sustains, by running them all at once."""

import math
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from framecost.bench.host.allowance import usable_cores
from framecost.bench.host.devices import DEVICES
from framecost.bench.host.load import CpuReading
from framecost.bench.host.machine import memory_limit_mb
from framecost.bench.records.case import Case
from framecost.bench.records.record import Record
from framecost.bench.records.streams import Capacity, Limit, Sustained, keeps_up
from framecost.bench.records.superseding import scope_at_effort
from framecost.bench.runs.study import Pipeline, Stage
from framecost.bench.streams.live import Arrivals, on_the_clock, p99
from framecost.bench.timing import timed_case
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.timings import BUSY_SHARE
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker

# Each takes a few file descriptors, of which a process often has 1,024.
_MOST_PROCESSES = 192
_LEAD_S = 0.05
# One stall of the machine can cost a short trial this share of its frames. Too many streams lose far more.
_NEAR_MISS = 0.05
# A stream alone pays for cold caches and for waking its core, so several can cost less each.
_SAVING_TOGETHER = 1.25
# Libraries' code is shared between processes, so it is left out.
_IDLE_PROCESS = """
import contextlib, os, sys, numpy, psutil
os.environ["ORT_DISABLE_TELEMETRY"], sys.modules["openvino_telemetry"] = "1", None
__import__(sys.argv[1])
with contextlib.suppress(ImportError):
    import cv2
memory = psutil.Process().memory_info()
print(memory.rss - getattr(memory, "shared", 0))
"""


@dataclass(frozen=True)
class Trial:
    """How the frames of some streams fared together. `cores` is the processor time that they took in a second."""

    delays_ms: list[float]
    arrived: int
    missed: int
    cores: float

    def keeps_up(self) -> bool:
        return keeps_up(self.missed, self.arrived)

    def is_near(self) -> bool:
        return self.missed <= max(1, _NEAR_MISS * self.arrived)

    def followed_by(self, more: "Trial") -> "Trial":
        return Trial(
            self.delays_ms + more.delays_ms, self.arrived + more.arrived, self.missed + more.missed, more.cores
        )


def most_that_keep_up(run: Callable[[int, float], Trial], most: int, seconds: float) -> tuple[int, Trial]:
    """Bisect with short trials, and confirm with long ones. Returns the count with its trial, or 0 with that of one."""
    low, high = 1, most
    while low < high:
        # The most that the cores could bear is often right.
        count = most if high == most else (low + high + 1) // 2
        low, high = (count, high) if run(count, seconds / 4).is_near() else (low, count - 1)
    while True:
        trial = run(low, seconds)
        if trial.is_near() and not trial.keeps_up():
            trial = trial.followed_by(run(low, 2 * seconds))
        if trial.keeps_up() or low == 1:
            return low if trial.keeps_up() else 0, trial
        low -= max(1, low // 25)


@cache
def process_mb(runtime: str, device: str) -> float:
    """What a stream's process takes before it has a model: Python, the runtime and a decoder, or a GPU's context."""
    if DEVICES[device].is_accelerator:
        return DEVICES[device].worker_mb[1]
    command = [sys.executable, "-P", "-c", _IDLE_PROCESS, runtime]
    return int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1]) / 1e6


def _enter(case: Case, exports: Path) -> None:
    timed_case.build(case)
    timed_case.warm_up(str(exports / "compiled"), False, exports)


def _serve(start: float, seconds: float) -> tuple[Arrivals, float]:
    """Answer frames on the clock from `start` on. Also returns the processor time that it took."""
    ready, before = timed_case.workload(), time.process_time()
    ready.sampler.get_ready()
    time.sleep(max(0, start - time.time()))
    return on_the_clock(ready.sampler, ready.case.fps or 1, seconds)[1], time.process_time() - before


class Cameras(ExitStack):
    """Workers that each run one stream of a case, with a model and a state of their own. They start when needed."""

    def __init__(self, case: Case, deadline_ms: float, limits: Limits, exports: Path) -> None:
        super().__init__()
        self.case, self.deadline_ms, self.limits, self.exports = case, deadline_ms, limits, exports
        self.workers: list[Worker] = []
        # Before the first worker, which would count as other work.
        self.busy = DEVICES[case.device].share_in_other_use() > BUSY_SHARE

    def _all(self, workers: list[Worker], at_once: int, job: Callable[..., Any], *args: Any) -> list[Any]:
        threads = ThreadPoolExecutor(at_once)
        try:
            return list(threads.map(lambda worker: worker.call(job, *args), workers))
        finally:
            # After a failure or Ctrl-C, closing the workers ends the threads.
            threads.shutdown(wait=False, cancel_futures=True)

    def _once(self, count: int, seconds: float) -> tuple[Trial, bool]:
        before = CpuReading.now()
        served = self._all(self.workers[:count], count, _serve, time.time() + _LEAD_S, seconds)
        after, cpu_s = CpuReading.now(), sum(cpu_s for _, cpu_s in served)
        # Any core may serve a stream, so none is spare. Our own streams are what fills a quota.
        ours = replace(after, own_s=after.own_s + cpu_s, throttled_s=before.throttled_s)
        delays, arrived = [ms for each, _ in served for ms in each.delays_ms], sum(each.arrived for each, _ in served)
        missed = arrived - sum(ms <= self.deadline_ms for ms in delays)
        trial = Trial(delays, arrived, missed, cpu_s * count * (self.case.fps or 1) / len(delays))
        return trial, before.lost_share(ours, usable_cores()) > BUSY_SHARE

    def run(self, count: int, seconds: float) -> Trial:
        """Run so many streams, whose frames all arrive at the same moments. A disturbed trial gets a second chance."""
        case, missing = self.case, range(count - len(self.workers))
        new = [self.enter_context(Worker(case.threads, self.limits, case.device)) for _ in missing]
        self.workers += new
        self._all(new, max(1, usable_cores() // case.threads), _enter, case, self.exports)
        trial, is_disturbed = self._once(count, seconds)
        if is_disturbed and not self.busy:
            trial, self.busy = self._once(count, seconds)
        return trial

    def memory_mb(self) -> float:
        """The peak of one stream's model. On the CPU it is the resident one, which means the same on every runtime."""
        peaks = (worker.call(timed_case.memory) for worker in self.workers)
        return max(peak.peak_memory_mb or peak.resident_mb or 0 for peak in peaks)

    def room(self) -> int:
        """How many workers the free memory holds, with the one that has started."""
        device, memory_mb = DEVICES[self.case.device], self.memory_mb()
        needs = zip(("cpu", self.case.device), device.worker_mb, strict=True)
        return 1 + int(min(memory_limit_mb(None, name) / (memory_mb + mb or 1) for name, mb in needs))


def _capacity(cameras: Cameras, effort: Effort) -> Capacity:
    case, count, trial = cameras.case, 0, cameras.run(1, effort.live_s / 4)
    tried = min(effort.streams_per_core * usable_cores(), _MOST_PROCESSES)
    most: dict[Limit, int] = {"search": 1 if DEVICES[case.device].is_exclusive() else tried, "memory": cameras.room()}
    if trial.missed < trial.arrived:
        bearable = max(1, int(_SAVING_TOGETHER * usable_cores() / max(trial.cores, 1e-3)))
        count, trial = most_that_keep_up(cameras.run, min(bearable, *most.values()), effort.live_s)
    return Capacity(
        streams=count * case.batch,
        limit=next((name for name, bound in most.items() if count == bound), "time"),
        busy=cameras.busy,
        threads=case.threads,
        memory_mb=cameras.memory_mb() + process_mb(case.runtime, case.device),
        deadline_ms=cameras.deadline_ms,
        frames_arrived=trial.arrived * case.batch,
        frames_missed=trial.missed * case.batch,
        p99_ms=p99(trial.delays_ms),
    )


@dataclass
class CountStreams(Stage):
    """Finds each case's capacity. If it `chooses_threads`, a stream gets one, or more if one leaves cores idle.

    A frame is due when the next arrives, or after `budget_ms` if that is sooner.
    """

    effort: Effort
    chooses_threads: bool
    budget_ms: float | None
    name = "streams"
    title = "Counting streams"
    is_long = True
    fills = Sustained

    def scope(self, case: Case) -> dict[str, str]:
        if case.fps is None:
            return {}
        return dict.fromkeys(scope_at_effort(self.name, self.effort.name), f"{self.chooses_threads} {self.budget_ms}")

    def is_still_good(self, record: Record) -> bool:
        return not (record.capacity and record.capacity.busy)

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        pipeline.pool.end_workers()
        pipeline.add({case: [] for case in cases if case.fps is None})
        cases = [case for case in cases if case.fps is not None]
        for done, case in enumerate(cases, 1):
            try:
                is_withheld = "latency" in pipeline.rows[case].doubts
                found = Sustained(capacity=None if is_withheld else self._best(case, pipeline))
            except CaseFailure as failure:
                found = Sustained(notes=[f"Its streams could not be counted. {failure.cause}"])
            pipeline.add({case: [found]})
            pipeline.progress(done / len(cases))

    def _best(self, case: Case, pipeline: Pipeline) -> Capacity:
        deadline_ms = min(1000 / (case.fps or 1), self.budget_ms or math.inf)
        threads, found = 1 if self.chooses_threads else case.threads, list[Capacity]()
        while True:
            with Cameras(case.but(threads=threads), deadline_ms, pipeline.study.limits, pipeline.exports) as cameras:
                found.append(_capacity(cameras, self.effort))
            best = max(found, key=lambda each: (each.streams, -each.p99_ms))
            has_all, threads = threads == case.threads, min(2 * threads, case.threads)
            if has_all or best.limit != "time" or best.streams // case.batch >= usable_cores() // threads:
                return best.but(busy=any(each.busy for each in found))
