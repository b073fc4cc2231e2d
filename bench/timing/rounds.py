"""Time cases in alternation, so that drift in the machine's speed falls on all of them alike."""

import math
import random
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from framecost.bench.host.allowance import usable_cores
from framecost.bench.host.devices import DEVICES
from framecost.bench.host.load import CpuReading
from framecost.bench.host.machine import memory_limit_mb
from framecost.bench.records import statistics
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import SLICES, WHOLE_CALLS, Timing
from framecost.bench.timing import contestant
from framecost.bench.timing.contestant import Seat, SharedWorker
from framecost.bench.timing.stopwatch import wait_for_threads_to_sleep
from framecost.bench.timing.timings import TurnsTaken, levelled
from framecost.bench.timing.turns import Runner, alternate, log_ratio
from framecost.bench.workers.terms import CaseFailure
from framecost.bench.workers.worker import Worker

_FIRST_CASES = 4
# An interval should tell the time that a case adds to within this share of it.
_OF_THE_DIFFERENCE = 0.25
_WATCHED_CALLS = 2
_MOST_BUILDERS = 8


@dataclass(frozen=True)
class Effort:
    """How long cases are timed, and how narrow their intervals should get.

    A case gets at least `min_processes`, which each sample for `sample_s`, and more until it is within `precision`.
    A ratio near 1 aims finer, down to `close_precision`. A round's budget is `seconds_per_case` for each of its first
    cases, and `seconds_per_further_case` for each of the rest. Ratios may take `patience` times the budget.
    A number of live streams is confirmed for `live_s`, and at most `streams_per_core` are tried.
    """

    min_processes: int
    sample_s: float
    precision: float
    seconds_per_case: float
    close_precision: float | None = None
    seconds_per_further_case: float = 0
    patience: float = 1
    live_s: float = 0
    streams_per_core: int = 1

    def budget_s(self, cases: int) -> float:
        first = min(cases, _FIRST_CASES)
        return first * self.seconds_per_case + (cases - first) * self.seconds_per_further_case

    def aim(self, log_ratio: float) -> float:
        """The half-width that the interval of this ratio should reach."""
        return min(self.precision, max(self.close_precision or self.precision, _OF_THE_DIFFERENCE * abs(log_ratio)))


EFFORTS = {
    "quick": Effort(3, 0.1, 0.10, seconds_per_case=1.5, seconds_per_further_case=0.5, live_s=1, streams_per_core=4),
    "normal": Effort(
        4,
        0.3,
        0.05,
        6.5,
        close_precision=0.005,
        seconds_per_further_case=0.7,
        patience=3.3,
        live_s=3,
        streams_per_core=24,
    ),
    "careful": Effort(
        8, 1, 0.02, 30, close_precision=0.002, seconds_per_further_case=25, patience=1.5, live_s=15, streams_per_core=64
    ),
}


class Round:
    """Cases that are timed together. Each generation starts a fresh process for every case, and they take turns.

    `baselines` maps each case of the round to the one that it is compared with, if any, which is timed too.
    `control` is a case that other rounds time as well. `exports` holds the files that other runtimes load.
    """

    def __init__(
        self,
        baselines: Mapping[Case, Case | None],
        effort: Effort,
        start_worker: Callable[[Case], Worker],
        clock: Callable[[], float] = time.monotonic,
        control: Case | None = None,
        exports: Path | None = None,
    ) -> None:
        self.effort, self.clock, self.exports = effort, clock, exports
        is_exclusive = any(DEVICES[device].is_exclusive() for device in {case.device for case in baselines})
        self.start_worker: Callable[[Case], Worker | Seat] = (
            SharedWorker(start_worker).seat if is_exclusive else start_worker
        )
        self.control = control
        self.baselines = dict.fromkeys(filter(None, [control, *baselines.values()])) | dict(baselines)
        self.timings = {case: TurnsTaken() for case in self.baselines}
        self.workers: dict[Case, Worker | Seat] = {}
        self.budget_s = effort.budget_s(len(self.baselines.keys() - {control}))
        self.generations = 0
        # All or none, as the two ways have different clocks. A lone case has nothing to alternate with.
        self.in_slices = len(self.baselines) > 1

    def run(
        self,
        progress: Callable[[float], None] = lambda share: None,
        on_failure: Callable[[Case, CaseFailure], None] = lambda case, failure: None,
    ) -> dict[Case, Timing]:
        """Time the cases. One that fails goes to `on_failure` at once, and has no timing."""
        self.on_failure = on_failure
        start, fewest = self.clock(), self.effort.min_processes
        cases = [case for case in self.timings if case != self.control]
        with TemporaryDirectory(prefix="framecost-", ignore_cleanup_errors=True) as self.compiler_caches:
            while cases := self._alive(cases):
                began = self.clock()
                self._generation(cases)
                self.generations += 1
                spent_s = self.clock() - start
                progress(min(self.generations / fewest, spent_s / (self.effort.patience * self.budget_s)))
                if self.generations >= fewest:
                    cases = self._going_on(self._alive(cases), spent_s + self.clock() - began)
        return {case: self._result(case) for case in self.timings if case != self.control}

    def _alive(self, cases: Iterable[Case | None]) -> list[Case]:
        return [case for case in cases if case and case in self.timings]

    def _with_yardsticks(self, cases: list[Case]) -> list[Case]:
        return self._alive(dict.fromkeys([self.control, *map(self.baselines.get, cases), *cases]))

    def _baseline(self, case: Case) -> Case | None:
        """The other case that this one is compared with, unless that has failed."""
        baseline = self.baselines[case]
        return baseline if baseline != case and baseline in self.timings else None

    def _going_on(self, cases: list[Case], next_end_s: float) -> list[Case]:
        """The cases that need another process, and have time for it.

        Times are only comparable if they are of the same generations, so for a time's sake all go on, or none.
        """
        effort, paired = self.effort, [case for case in cases if self._baseline(case)]
        others = set(cases).difference(self._with_yardsticks(paired))
        times = (statistics.latency(self.timings[case].samples())[1] for case in others)
        if next_end_s <= self.budget_s and any(statistics.half_width(ends) > effort.precision for ends in times):
            return cases

        def is_wide(case: Case) -> bool:
            ratio, ends = statistics.of_logs(self.timings[case].logs_over_baseline)
            return statistics.half_width(ends) > effort.aim(math.log(ratio))

        return list(filter(is_wide, paired)) if next_end_s <= effort.patience * self.budget_s else []

    def _result(self, case: Case) -> Timing:
        timings, baseline = self.timings[case], self._baseline(case)
        timing = timings.result(generations=min(len(each.processes) for each in self.timings.values()))
        if self.control in self.timings:
            timing.reference_ms = statistics.latency(self.timings[self.control].samples())[0]
            timing.reference_ratio, timing.reference_interval = statistics.of_logs(timings.logs_over_control)
        if (theirs := self.baselines[case]) and theirs in self.timings:
            ratio, interval = statistics.of_logs(timings.logs_over_baseline) if baseline else (1, (1, 1))
            timing = timing.but(latency_ratio=ratio, ratio_interval=interval)
            timing = timing.but(whole_call_ratio=ratio, whole_call_interval=interval)
            timing.ratio_method = SLICES if self.in_slices else WHOLE_CALLS
            if None not in (moving := (timing.movement_ms, self.timings[theirs].movement_ms())):
                timing.extra_movement_ms = (moving[0] or 0) - (moving[1] or 0)
        judged = timing.ratio_interval if baseline else timing.interval_ms
        timing.noisy = judged is not None and statistics.half_width(judged) > self.effort.precision
        return levelled(timing, self._result(baseline)) if baseline and self._baseline(baseline) != case else timing

    def _generation(self, due: list[Case]) -> None:
        cases = self._with_yardsticks(due)
        self._device_load = max(DEVICES[name].share_in_other_use() for name in {case.device for case in cases})
        with ExitStack() as stack:
            self.workers = {}
            for case in cases:
                self.workers[case] = self.start_worker(case)
                stack.callback(self.workers[case].close)
            # Building is mostly one thread's work, and nothing is being timed yet.
            builders = ThreadPoolExecutor(min(usable_cores(), _MOST_BUILDERS))
            stack.callback(builders.shutdown, wait=False, cancel_futures=True)
            # The first to take memory gets other pages than the last, which can be worth several percent.
            order = random.sample(cases, len(cases))
            built = {case: builders.submit(self.workers[case].call, contestant.enter, case) for case in order}
            self._each(lambda case: built[case].result(), cases)
            self._each(self._warm_up, order)
            self._each(self._watch, [case for case in cases if case != self.control])
            self._take_turns(self._alive(due))
            self._each(self._finish, cases)
            if self.generations < self.effort.min_processes:
                self._measure_ceilings([case for case in self._alive(cases) if case != self.control])
            list(builders.map(lambda worker: worker.close(), self.workers.values()))

    def _warm_up(self, case: Case) -> None:
        # Empty at first, so that the first compile is a whole one; later processes reuse it.
        cache, timings = f"{self.compiler_caches}/{list(self.baselines).index(case)}", self.timings[case]
        found = self.workers[case].call(
            contestant.warm_up, cache, not timings.processes and case != self.control, self.exports
        )
        if not timings.processes:
            timings.first_calls = found
            self.in_slices = self.in_slices and self.workers[case].call(contestant.can_be_sliced)

    def _watch(self, case: Case) -> None:
        seen = self.timings[case].watched
        if len(seen) < _WATCHED_CALLS and (watched := self.workers[case].call(contestant.watch)):
            seen.append(watched)

    def _seconds(self, case: Case, due: list[Case]) -> float:
        """How long a case samples. A baseline's noise enters all its ratios, so its time grows with their root."""
        ratios = sum(case in (self.control, self._baseline(each)) for each in due)
        return self.effort.sample_s * math.sqrt(ratios or 1)

    def _take_turns(self, due: list[Case]) -> None:
        runners: dict[Case, Runner] = {}

        def start(case: Case) -> None:
            worker = self.workers[case]
            call_s, fewest_turns = worker.call(contestant.start_turns, self.in_slices, self.generations)
            # The warm-up may have been one call, and a first call is slow.
            if earlier := self.timings[case].samples():
                call_s = min(call_s, median(earlier[0]) / 1000)
            run_for = partial(worker.run_for, job=contestant.take_turn)
            runners[case] = Runner(run_for, call_s, fewest_turns, self._seconds(case, due))

        self._each(start, self._with_yardsticks(due))
        before = CpuReading.now()
        alternate(list(runners.values()), self.in_slices, self.clock)
        after = CpuReading.now()
        after = replace(after, own_s=after.own_s + sum(t.cpu_s for runner in runners.values() for t in runner.turns))
        for case, runner in runners.items():
            if runner.failure:
                self._fail(case, runner.failure)
        for case in self._alive(runners):
            timings, turns = self.timings[case], runners[case].turns
            timings.processes.append(turns)
            timings.lost_shares.append(max(before.lost_share(after, case.threads), self._device_load))
            if case in due and (baseline := self._baseline(case)):
                timings.logs_over_baseline.append(log_ratio(turns, runners[baseline].turns))
            if self.control in self.timings:
                timings.logs_over_control.append(log_ratio(turns, runners[self.control].turns))

    def _finish(self, case: Case) -> None:
        timings, worker = self.timings[case], self.workers[case]
        timings.flow_ms += filter(None, [worker.call(contestant.time_flow)])
        timings.memory.append(worker.call(contestant.memory))
        timings.setup = timings.setup.adding(worker.call(contestant.setup))

    def _measure_ceilings(self, cases: list[Case]) -> None:
        """Read the ceiling once for each way of running, in a worker whose peak memory has been read."""
        rates: dict[tuple[str, int, str], float] = {}
        for case in (case for case in cases if case.runtime == "torch"):
            way = (case.device, case.threads, case.dtype)
            # A tight --max-memory may leave no room for the matrices, and the case is none the worse.
            with suppress(CaseFailure):
                if way not in rates:
                    rates[way] = self.workers[case].call(contestant.ceiling)
                    self._quieten(case)
                self.timings[case].ceilings.append(rates[way])

    def _quieten(self, case: Case) -> None:
        if not self.workers[case].pause():
            self.workers[case].call(wait_for_threads_to_sleep)

    def _each(self, step: Callable[[Case], None], cases: list[Case]) -> None:
        """Take the cases through a step, one at a time. A case that fails leaves the round."""
        for case in filter(self.timings.__contains__, cases):
            try:
                step(case)
                self._quieten(case)
            except CaseFailure as failure:
                self._fail(case, failure)

    def _fail(self, case: Case, failure: CaseFailure) -> None:
        del self.timings[case]
        self.workers[case].close()
        self.on_failure(case, failure)


def rounds_of(
    baselines: Mapping[Case, Case | None],
    estimates_mb: Mapping[Case, float],
    most_cases: int,
    limit_mb: float | None = None,
) -> list[list[Case]]:
    """Split cases into rounds that fit `limit_mb`, the device and the host. Baselines are timed in each."""
    free_mb = {name: memory_limit_mb(None, name) for name in {"cpu", *(case.device for case in baselines)}}

    def fits(cases: list[Case]) -> bool:
        members = {*cases, *filter(None, map(baselines.get, cases))}
        name, *others = {case.device for case in members}
        device, models_mb = DEVICES[name], sum(estimates_mb.get(case, 0) for case in members)
        on_host, on_device = (mb * (1.0 if device.is_exclusive() else len(members)) for mb in device.worker_mb)
        # An accelerator's models are built on the host first.
        on_host += models_mb * (1 if device.is_accelerator else device.scratch_factor)
        on_device += models_mb * device.scratch_factor
        has_room = on_host <= free_mb["cpu"] and on_device <= min(free_mb[name], limit_mb or math.inf)
        return len(cases) <= most_cases and has_room and not others

    rounds: list[list[Case]] = []
    for case in baselines:
        if rounds and fits([*rounds[-1], case]):
            rounds[-1].append(case)
        else:
            rounds.append([case])
    return rounds
