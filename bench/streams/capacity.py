"""Count the live streams that this machine sustains, by running them all at once.

Streams keep up if at most 1% of their frames miss their deadline. A trial runs some number of streams for a while, each
in a process of its own. A `Capacity` is the result that a record stores, and a `Sustained` hands it to the record.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from framecost.bench.host.allowance import usable_cores
from framecost.bench.host.devices import DEVICES
from framecost.bench.host.load import CpuReading
from framecost.bench.host.machine import memory_limit_mb
from framecost.bench.records.case import Case
from framecost.bench.records.record import Record
from framecost.bench.records.streams import Capacity, Limit, Sustained, keeps_up
from framecost.bench.records.superseding import scope_at_effort
from framecost.bench.runs.study import Pipeline, Stage
from framecost.bench.streams.live import p99
from framecost.bench.streams.processes import (
    ScriptProcess,
    StreamProcess,
    WorkerProcess,
    decodes,
    frame_rate,
    why_not_decoded,
)
from framecost.bench.streams.shipping import script_settings
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.timings import BUSY_SHARE
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker

# Each worker takes a few of this process's file descriptors, of which there are often only 1,024.
_MOST_PROCESSES = 192
# A trial starts this long after it is announced, so that every worker has heard of it.
_START_DELAY_S = 0.05
# One stall of the machine can make a short trial miss this share of its frames. A trial with more streams than the
# machine can serve misses far more.
_NEAR_MISS_SHARE = 0.05
# A stream that runs alone pays for cold caches and for waking its core. When several run together, each may
# therefore need less processor time, by up to this factor.
_MAX_SPEEDUP_TOGETHER = 1.25
Result = TypeVar("Result")


@dataclass(frozen=True)
class Trial:
    """How the frames of some streams fared together. A frame is `missed` if it is not answered by its deadline.

    `cores` is the number of processor cores that answering all their frames would keep busy. `slowest_ms` is the
    longest time that one frame took, without any wait for the frames before it.
    """

    delays_ms: list[float]
    arrived: int
    missed: int
    cores: float
    slowest_ms: float

    def keeps_up(self) -> bool:
        return keeps_up(self.missed, self.arrived)

    def is_near_miss(self) -> bool:
        """Whether so few frames were missed that a single stall of the machine may be the cause."""
        return self.missed <= max(1, _NEAR_MISS_SHARE * self.arrived)

    def followed_by(self, more: "Trial") -> "Trial":
        return Trial(
            self.delays_ms + more.delays_ms,
            self.arrived + more.arrived,
            self.missed + more.missed,
            more.cores,
            max(self.slowest_ms, more.slowest_ms),
        )


def most_that_keep_up(run: Callable[[int, float], Trial], most: int, seconds: float) -> tuple[int, Trial]:
    """Find the most streams, up to `most`, that keep up. Short trials bisect, and long ones confirm.

    `run` takes a number of streams and a length in seconds. This returns the number with its trial. If not even one
    stream keeps up, it returns 0 with the trial of a single stream.
    """
    low = 1
    high = most
    while low < high:
        # The first try is at the upper bound, which is often the answer.
        count = most if high == most else (low + high + 1) // 2
        low, high = (count, high) if run(count, seconds / 4).is_near_miss() else (low, count - 1)
    while True:
        trial = run(low, seconds)
        if trial.is_near_miss() and not trial.keeps_up():
            trial = trial.followed_by(run(low, 2 * seconds))
        if trial.keeps_up() or low == 1:
            return low if trial.keeps_up() else 0, trial
        # The long trial failed, so about 4% fewer streams are tried.
        low -= max(1, low // 25)


def _in_threads(job: Callable[[int], Result], numbers: range, at_once: int) -> list[Result]:
    """Run a job for each of the numbered processes, for at most `at_once` of them at a time."""
    threads = ThreadPoolExecutor(at_once)
    try:
        return list(threads.map(job, numbers))
    finally:
        # After a failure or Ctrl-C, closing the processes ends the threads.
        threads.shutdown(wait=False, cancel_futures=True)


class Streams(ExitStack):
    """The processes that each run one stream of a case. `new_process` starts one more when it is needed."""

    def __init__(self, case: Case, deadline_ms: float, new_process: Callable[[Case], StreamProcess]) -> None:
        super().__init__()
        self.case = case
        self.deadline_ms = deadline_ms
        self.new_process = new_process
        self.processes: list[StreamProcess] = []
        # Whether other work is using the device. It is read before our workers start, so they are not counted.
        self.busy = DEVICES[case.device].share_in_other_use() > BUSY_SHARE

    def _trial(self, count: int, seconds: float) -> tuple[Trial, bool]:
        """Run so many streams once. Also returns whether other work disturbed them."""
        before = CpuReading.now()
        start = time.time() + _START_DELAY_S
        served = _in_threads(lambda number: self.processes[number].serve(start, seconds), range(count), count)
        after = CpuReading.now()
        cpu_s = sum(each.cpu_s for each in served)
        # The workers' processor time counts as our own, and not as other work. A container is throttled when it has
        # used up its quota of processor time. Our own streams cause that, so it is no disturbance either.
        corrected = replace(after, own_s=after.own_s + cpu_s, throttled_s=before.throttled_s)
        delays = [ms for each in served for ms in each.delays_ms]
        arrived = sum(each.arrived for each in served)
        missed = arrived - sum(ms <= self.deadline_ms for ms in delays)
        # The cores are the processor time for each answered frame, times the frames that arrive in a second.
        cores = cpu_s * count * frame_rate(self.case) / len(delays)
        trial = Trial(delays, arrived, missed, cores, max(each.slowest_ms for each in served))
        # `lost_share` is the share of the cores' time that other work took between the two readings.
        return trial, before.lost_share(corrected, usable_cores()) > BUSY_SHARE

    def run(self, count: int, seconds: float) -> Trial:
        """Run so many streams, whose frames all arrive at the same moments. A disturbed trial is repeated once."""
        new_numbers = range(len(self.processes), count)
        for _ in new_numbers:
            self.processes.append(self.enter_context(closing(self.new_process(self.case))))
        at_once = max(1, usable_cores() // self.case.threads)
        _in_threads(lambda number: self.processes[number].warm_up(number), new_numbers, at_once)
        trial, is_disturbed = self._trial(count, seconds)
        if is_disturbed and not self.busy:
            trial, self.busy = self._trial(count, seconds)
        return trial

    def _measured_mb(self) -> float:
        return max(process.measured_mb() for process in self.processes)

    def memory_mb(self) -> float:
        """The peak memory of one stream's whole process."""
        return self._measured_mb() + self.processes[0].overhead_mb()

    def processes_that_fit(self) -> int:
        """How many processes fit in memory, including the one that has already started."""
        device = DEVICES[self.case.device]
        measured_mb = self._measured_mb()
        # `worker_mb` is a pair: an empty worker's memory on the host, and on the device.
        needs = zip(("cpu", self.case.device), device.worker_mb, strict=True)
        # If no limit is asked for, the limit is most of the memory that is free now.
        fitting = [memory_limit_mb(asked_mb=None, device=name) / max(1, measured_mb + mb) for name, mb in needs]
        return 1 + int(min(fitting))


def _process_maker(case: Case, limits: Limits, exports: Path) -> Callable[[Case], StreamProcess]:
    """Choose what serves the case's streams. The function that is returned takes the case at any number of threads."""
    if case.runtime == "torch" or not decodes(case):
        return partial(WorkerProcess, exports=exports, limits=limits)
    if case.batch > 1:
        raise CaseFailure("unsupported", "The exported script reads one video in each process. Leave out --batch.")
    with Worker(case.threads, limits, case.device) as worker:
        settings = worker.call(script_settings, case, exports)
    return partial(ScriptProcess, settings=settings, limits=limits)


def _capacity(streams: Streams, effort: Effort) -> Capacity:
    """Count the streams that keep up at one number of threads, and name the limit that ruled out more."""
    case = streams.case
    count = 0
    # `live_s` is the length of a long trial. A short one, of a single stream, shows how many cores a stream needs.
    trial = streams.run(1, effort.live_s / 4)
    # The limit "time" means that more streams missed their deadlines, "memory" that no more fit, and "search" that no
    # more were tried. An exclusive device admits only one process.
    search_cap = min(effort.streams_per_core * usable_cores(), _MOST_PROCESSES)
    upper_bounds: dict[Limit, int] = {
        "search": 1 if DEVICES[case.device].is_exclusive() else search_cap,
        "memory": streams.processes_that_fit(),
    }
    if trial.missed < trial.arrived:
        most_for_the_cores = max(1, int(_MAX_SPEEDUP_TOGETHER * usable_cores() / max(trial.cores, 1e-3)))
        count, trial = most_that_keep_up(streams.run, min(most_for_the_cores, *upper_bounds.values()), effort.live_s)
    return Capacity(
        # A worker with a batch serves one stream with each of the batch's samples.
        streams=count * case.batch,
        limit=next((name for name, bound in upper_bounds.items() if count == bound), "time"),
        busy=streams.busy,
        threads=case.threads,
        memory_mb=streams.memory_mb(),
        deadline_ms=streams.deadline_ms,
        frames_arrived=trial.arrived * case.batch,
        frames_missed=trial.missed * case.batch,
        p99_ms=p99(trial.delays_ms),
        slowest_ms=trial.slowest_ms,
        includes_decoding=decodes(case),
    )


@dataclass
class CountStreams(Stage):
    """Finds how many live streams of each case keep up together.

    With `chooses_threads`, each stream gets one thread, and more threads are tried if that leaves cores idle.
    A frame is due when the next arrives, or after `budget_ms` if that is sooner.
    """

    effort: Effort
    chooses_threads: bool
    budget_ms: float | None
    # Records list the stage by `name`, and the progress bar shows `title`.
    name = "streams"
    title = "Counting streams"
    # This stage takes about as long as timing does, so a sweep's progress bar should move during it.
    is_long = True
    # `Sustained` declares the record's fields that this stage sets. They are cleared before the stage runs again.
    fills = Sustained

    def scope(self, case: Case) -> dict[str, str]:
        if case.fps is None:
            return {}
        # A stored count is reused only if it was made with the same settings.
        settings = f"{self.chooses_threads} {self.budget_ms}" + (" decoding" if decodes(case) else "")
        # The scope has an item for this effort and for each lower one, so a careful count also serves a quick request.
        return dict.fromkeys(scope_at_effort(self.name, self.effort.name), settings)

    def is_still_good(self, record: Record) -> bool:
        """Whether a stored count can be reused, which it cannot if other work kept the machine busy."""
        return not (record.capacity and record.capacity.busy)

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        # The workers of earlier stages are ended, so that the streams can have their memory.
        pipeline.pool.end_workers()
        # The pipeline needs a list of measurements for every case. A case without a frame rate gets an empty one.
        pipeline.add({case: [] for case in cases if case.fps is None})
        cases = [case for case in cases if case.fps is not None]
        for done, case in enumerate(cases, 1):
            try:
                # If the case's time is withheld, so is its count of streams.
                is_withheld = "latency" in pipeline.rows[case].doubts
                found = Sustained(capacity=None if is_withheld else self._best(case, pipeline))
                if found.capacity and case.video and (cause := why_not_decoded(case.video)):
                    found = found.but(notes=[f"Its streams were counted on decoded frames. {cause}"])
            except CaseFailure as failure:
                found = Sustained(notes=[f"Its streams could not be counted. {failure.cause}"])
            pipeline.add({case: [found]})
            pipeline.progress(done / len(cases))

    def _best(self, case: Case, pipeline: Pipeline) -> Capacity:
        """Count the streams, and count again with twice the threads for as long as cores are left idle."""
        deadline_ms = min(1000 / frame_rate(case), self.budget_ms or math.inf)
        threads = 1 if self.chooses_threads else case.threads
        new_process = _process_maker(case, pipeline.study.limits, pipeline.exports)
        found = list[Capacity]()
        while True:
            with Streams(case.but(threads=threads), deadline_ms, new_process) as streams:
                found.append(_capacity(streams, self.effort))
            best = max(found, key=lambda each: (each.streams, -each.p99_ms))
            had_all_threads = threads == case.threads
            threads = min(2 * threads, case.threads)
            # More threads cannot help if the cores would then hold no more processes than already keep up.
            if had_all_threads or best.limit != "time" or best.streams // case.batch >= usable_cores() // threads:
                return best.but(busy=any(each.busy for each in found))
