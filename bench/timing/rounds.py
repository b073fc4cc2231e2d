"""Time cases in alternation, so that drift in the machine's speed falls on all of them alike.

The functions of `timed_case` are the jobs that run in the workers. A case's `CaseReadings` collect what its processes
have measured, and its `Traits` are what its first calls showed about how it can be timed.
"""

import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from scipy.cluster.hierarchy import DisjointSet

from framecost.bench.host.allowance import usable_cores
from framecost.bench.host.devices import DEVICES
from framecost.bench.host.load import CpuReading
from framecost.bench.records import statistics
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import SLICES, WHOLE_CALLS, Setup, Timing
from framecost.bench.records.scaling import levelled, with_calls_scaled
from framecost.bench.timing import shared_worker, timed_case
from framecost.bench.timing.clock_check import SlicedWorker, slices_are_true, slices_may_have_caused
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.empty_blocks import Insertion, log_share_without_insertion
from framecost.bench.timing.methods import Method, may_share_on_a_cpu, may_share_on_a_gpu
from framecost.bench.timing.rare_costs import all_uneven
from framecost.bench.timing.ratios import log_ratio
from framecost.bench.timing.shared_worker import Seat, SharedWorker
from framecost.bench.timing.stopwatch import wait_for_threads_to_sleep
from framecost.bench.timing.timings import CaseReadings
from framecost.bench.timing.turns import Runner, alternate
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker

# The time in operators that only move data is read in this many processes, and the lowest reading counts.
_MOVEMENT_READINGS = 2
# When all cases share one process, a few calls settle a ratio. So each case is sampled for only this fraction of the
# usual time, and more generations fit in the round.
_SHARED_SAMPLING = 0.5
# At most this many workers build their models at the same time.
_MOST_BUILDERS = 8
_EXCLUSIVE_GPU = "Only one process may hold this GPU, so the cases took turns in one worker."


class StartWorker(Protocol):
    """Starts a worker for the case, with any extra environment variables."""

    def __call__(self, case: Case, environment: Mapping[str, str] | None = None) -> Worker: ...


def _unlimited_worker(case: Case, environment: Mapping[str, str] | None = None) -> Worker:
    return Worker(case.threads, Limits(), case.device, environment)


class _ChangeMethod(Exception):
    """Ends a generation whose method does not suit its cases. Its samples are dropped."""

    def __init__(self, method: Method) -> None:
        self.method = method


class Round:
    """Cases that are timed together. In each generation they get fresh processes, and take turns.

    `baselines` maps each case of the round to the one that it is compared with, if any, which is timed too.
    `control` is a case that other rounds time as well. `exports` is the folder of the exported models, which
    runtimes other than torch load. `has_foreign` says that some case has the user's or a zoo's code. `insertions`
    maps a user's block to the cases that measure the cost of inserting it.
    """

    def __init__(
        self,
        baselines: Mapping[Case, Case | None],
        effort: Effort,
        start_worker: StartWorker = _unlimited_worker,
        clock: Callable[[], float] = time.monotonic,
        control: Case | None = None,
        exports: Path | None = None,
        has_foreign: bool = False,
        insertions: Mapping[Case, Insertion] | None = None,
    ) -> None:
        self.effort = effort
        self.start_worker = start_worker
        self.clock = clock
        self.control = control
        self.exports = exports
        self.has_foreign = has_foreign
        asked = dict.fromkeys(filter(None, baselines.values())) | dict(baselines)
        self.insertions = {block: cases for block, cases in (insertions or {}).items() if block in asked}
        # The cause of the last failure of a case that was not asked for.
        self._unasked_failure = ""
        # These cases are timed only for the sake of the others' ratios, and get no result.
        self._unasked = {*filter(None, [control]), *chain(*self.insertions.values())} - asked.keys()
        self.baselines = dict.fromkeys(self._unasked) | asked
        # A case that fails is removed from `timings`.
        self.timings = {case: CaseReadings() for case in self.baselines}
        self.workers: dict[Case, Worker | Seat] = {}
        self.generations = 0
        # Whether a case runs on a GPU that only one process may hold at a time.
        self.is_exclusive = any(DEVICES[device].is_exclusive() for device in {case.device for case in baselines})
        self._shares_from_the_start = self.is_exclusive or (not has_foreign and may_share_on_a_gpu(asked))
        # Otherwise the first generation chooses the method, once it has seen the cases run.
        self.method = Method.ONE_PROCESS if self._shares_from_the_start else None

    def run(
        self,
        progress: Callable[[float], None] = lambda share: None,
        on_failure: Callable[[Case, CaseFailure], None] = lambda case, failure: None,
    ) -> dict[Case, Timing]:
        """Time the cases. One that fails goes to `on_failure` at once, and has no timing.

        The number of generations depends only on the effort's budget of time. Stopping when an interval first looks
        narrow would favour the samples that agree by chance, and intervals would miss the true value too often.
        """
        self.on_failure = on_failure
        start = self.clock()
        budget_s = self.effort.budget_s(len(self._measured()))
        fewest = self.effort.min_processes
        most = max(self.effort.min_processes, self.effort.max_processes)
        with TemporaryDirectory(prefix="framecost-", ignore_cleanup_errors=True) as self.compiler_caches:
            while self._measured():
                began = self.clock()
                try:
                    self._generation()
                except _ChangeMethod as change:
                    self.method = change.method
                    continue
                self.generations += 1
                spent_s = self.clock() - start
                # The round ends with its budget or at `most` generations, but never before `fewest`.
                progress(min(self.generations / fewest, max(spent_s / budget_s, self.generations / most)))
                has_time_for_another = spent_s + (self.clock() - began) <= budget_s
                if self.generations >= (most if has_time_for_another else fewest):
                    break
        return {case: self._result(case) for case in self._measured()}

    def _measured(self) -> list[Case]:
        """The cases that have not failed, without those that nobody asked for."""
        return [case for case in self.timings if case not in self._unasked]

    def _baseline(self, case: Case) -> Case | None:
        """The other case that this one is compared with, unless a case that their ratio needs has failed."""
        baseline = self.baselines[case]
        if baseline is None or baseline == case:
            return None
        needed = [baseline, *self.insertions.get(case, ()), *self.insertions.get(baseline, ())]
        return baseline if all(each in self.timings for each in needed) else None

    def _result(self, case: Case) -> Timing:
        timings = self.timings[case]
        baseline = self._baseline(case)
        # `adding` makes a copy with another measurement's fields and notes.
        timing = timings.result().adding(Setup(notes=[_EXCLUSIVE_GPU] if self.is_exclusive else []))
        if timings.logs_without_insertion:
            timing = with_calls_scaled(timing, math.exp(fmean(timings.logs_without_insertion)))
        if self.control in self.timings:
            timing.reference_ms, _interval = statistics.latency(self.timings[self.control].samples())
            timing.reference_ratio, timing.reference_interval = statistics.ratio_from_logs(timings.logs_over_control)
        # Unlike `baseline`, this may be the case itself, whose ratio is then exactly 1.
        denominator = self.baselines[case]
        if denominator is not None and denominator in (case, baseline):
            ratio, interval = statistics.ratio_from_logs(timings.logs_over_baseline) if baseline else (1, (1, 1))
            timing = timing.but(latency_ratio=ratio, ratio_interval=interval)
            timing.ratio_method = SLICES if self.method is Method.SLICES else WHOLE_CALLS
            timing = timing.adding(timings.device_ratio(self.timings[denominator]))
            baseline_movement_ms = self.timings[denominator].movement_ms()
            if timing.movement_ms is not None and baseline_movement_ms is not None:
                timing.extra_movement_ms = timing.movement_ms - baseline_movement_ms
        elif denominator in self.timings:
            note = f"Its added time is withheld, as the cost of inserting a block is unknown. {self._unasked_failure}"
            timing = timing.adding(Setup(notes=[note]))
        main_interval = timing.ratio_interval if baseline else timing.interval_ms
        # `effort.precision` is the half-width that the effort aims for, as a share of the estimate.
        timing.noisy = main_interval is not None and statistics.half_width(main_interval) > self.effort.precision
        # Two cases that are each other's baseline cannot both be scaled to the other.
        if baseline is None or self._baseline(baseline) == case:
            return timing
        return levelled(timing, self._result(baseline))

    def _generation(self) -> None:
        """Build the cases in fresh processes, and take each kind of reading that is still needed."""
        devices = {case.device for case in self.timings}
        # Other programs' use of a device can be read only while none of our work runs.
        self._device_load = max(DEVICES[name].share_in_other_use() for name in devices)
        # A case's speed depends by several percent on which memory pages it gets, and so on when it is built.
        order = random.sample(list(self.timings), len(self.timings))
        with self._fresh_workers(order):
            self._each(self._warm_up, order)
            self._each(self._time_movement, self._measured())
            self._each(self._look_for_rare_costs, self._measured())
            if self.method is None:
                self._choose_method()
            self._take_turns()
            self._each(self._finish, self.timings)
            if self.generations < self.effort.min_processes:
                self._measure_ceilings()
            self._each(self._trace_kernels, self._measured())

    @contextmanager
    def _fresh_workers(self, cases: list[Case]) -> Iterator[None]:
        """Start new processes, and build the cases in them."""
        with ExitStack() as stack:
            shared = None
            if self.method is Method.ONE_PROCESS:
                shared = SharedWorker(self.start_worker(self._measured()[0], shared_worker.ENVIRONMENT))
            self.workers = {}
            for case in cases:
                self.workers[case] = Seat(shared, case) if shared else self.start_worker(case)
                stack.callback(self.workers[case].close)
            # Building is mostly one thread's work, and nothing is being timed yet.
            builders = ThreadPoolExecutor(min(usable_cores(), _MOST_BUILDERS))
            stack.callback(builders.shutdown, wait=False, cancel_futures=True)
            built = {
                case: builders.submit(worker.call, timed_case.build, case, self.has_foreign)
                for case, worker in self.workers.items()
            }
            self._each(lambda case: built[case].result(), cases)
            yield
            list(builders.map(lambda worker: worker.close(), self.workers.values()))

    def _warm_up(self, case: Case) -> None:
        # torch.compile's cache is empty at first, so the first compile is a whole one. Later processes reuse it.
        cache = f"{self.compiler_caches}/{list(self.baselines).index(case)}"
        timings = self.timings[case]
        worker = self.workers[case]
        is_first = timings.first_calls is None
        # The length of a call in the case's first process, which later processes are told.
        call_s = math.inf if is_first else timings.traits.call_s
        reads_peak_memory = is_first and case not in self._unasked
        found = worker.call(timed_case.warm_up, cache, reads_peak_memory, self.exports, call_s)
        if is_first:
            timings.first_calls = found
            timings.traits = worker.call(timed_case.traits)

    def _time_movement(self, case: Case) -> None:
        readings = self.timings[case].movement
        if len(readings) < _MOVEMENT_READINGS and (reading := self.workers[case].call(timed_case.time_movement)):
            readings.append(reading)

    def _look_for_rare_costs(self, case: Case) -> None:
        """Call a foreign case many times in a row, to find costs that only some of its calls have.

        Such a cost would show in every process. So once one process has had even call times, no further loop is run.
        """
        timings = self.timings[case]
        if timings.traits.is_foreign and all_uneven(timings.loops):
            timings.loops.append(
                self.workers[case].call(timed_case.plain_loop, self.effort.loop_s, self.effort.loop_calls)
            )

    def _choose_method(self) -> None:
        if len(self.timings) > 1 and may_share_on_a_cpu({case: each.traits for case, each in self.timings.items()}):
            # Resident memory is a figure of a process, so it is read now, while each case has its own.
            self._each(self._read_memory, self.timings)
            raise _ChangeMethod(Method.ONE_PROCESS)
        can_be_sliced = len(self.timings) > 1 and all(each.traits.can_be_sliced for each in self.timings.values())
        self.method = Method.SLICES if can_be_sliced else Method.WHOLE_CALLS
        if can_be_sliced and not self._slices_are_true():
            raise _ChangeMethod(Method.WHOLE_CALLS)

    def _slices_are_true(self) -> bool:
        """Whether calls that are cut into slices measure the same as uninterrupted calls.

        The cases are checked two at a time, so that a case's sliced and uninterrupted readings are close in time.
        """

        def sliced(case: Case, runner: Runner) -> SlicedWorker:
            run_for: Callable[..., Any] = self.workers[case].run_for
            # With None in place of a slice's seconds, the job runs to its end without a pause.
            uninterrupted_ms = partial(run_for, None, timed_case.uninterrupted_ms)
            # Only a case that might wait for a lock, the wall clock or another process could hide a cost in a pause.
            is_checked = self.timings[case].traits.needs_clock_check
            return SlicedWorker(runner.run_for, runner.call_s, uninterrupted_ms if is_checked else None)

        workers = [sliced(case, runner) for case, runner in self._runners().items()]
        if len(workers) % 2:
            # The odd one out alternates with the first worker, which is not checked a second time.
            workers.append(replace(workers[0], uninterrupted_ms=None))
        try:
            return all(slices_are_true(pair, self.clock) for pair in zip(workers[::2], workers[1::2], strict=True))
        except CaseFailure:
            # A failure that slices did not cause happens again in whole calls, and is reported there.
            return False

    def _runners(self) -> dict[Case, Runner]:
        """Get the workers ready for their turns. A `Runner` runs one worker's turns, and keeps them or its failure."""
        runners: dict[Case, Runner] = {}

        def start(case: Case) -> None:
            worker = self.workers[case]
            call_s, fewest_turns = worker.call(timed_case.start_turns, self.method is Method.SLICES, self.generations)
            # A baseline's noise enters all its ratios, so it is sampled longer, by the square root of their number.
            ratios = sum(case in (self.control, self._baseline(each)) for each in self._measured())
            seconds = self.effort.sample_s * math.sqrt(max(1, ratios))
            if self.method is Method.ONE_PROCESS:
                seconds *= _SHARED_SAMPLING
            runners[case] = Runner(partial(worker.run_for, job=timed_case.take_turn), call_s, fewest_turns, seconds)

        self._each(start, self.timings)
        return runners

    def _groups(self) -> list[list[Case]]:
        """Split the cases into groups, within which they alternate. One group runs after another.

        Without slices or a control, a baseline is grouped with its cases, so that their calls are close in time.
        """
        if self.method is Method.SLICES or self.control:
            return [list(self.timings)]
        groups = DisjointSet(self.timings)
        compared = {case: baseline for case in self.timings if (baseline := self._baseline(case))}
        pairs = list(compared.items())
        for block, insertion in self.insertions.items():
            pairs += pairwise(case for case in (block, *insertion) if case in self.timings)
        paired = set(chain(*pairs))
        alone = [case for case in self.timings if case not in paired]
        for case, other in (*pairs, *pairwise(alone)):
            groups.merge(case, other)
        return [list(group) for group in groups.subsets()]

    def _cpu_reading(self) -> CpuReading:
        """The use of the cores so far, in which the workers' use counts as our own."""
        reading = CpuReading.now()
        return replace(reading, own_s=reading.own_s + sum(self.workers[case].cpu_s() for case in self.timings))

    def _take_turns(self) -> None:
        runners = self._runners()
        in_slices = self.method is Method.SLICES
        before = self._cpu_reading()
        for group in self._groups():
            alternate([runners[case] for case in group], in_slices, self.clock)
        after = self._cpu_reading()
        for case, runner in runners.items():
            if runner.failure and in_slices and slices_may_have_caused(runner.failure):
                raise _ChangeMethod(Method.WHOLE_CALLS)
            if runner.failure:
                self._fail(case, runner.failure)
        for case, timings in self.timings.items():
            timings.processes.append(runners[case].turns)
            # This is the share of the case's cores, or of its device, that other work took during the turns.
            timings.lost_shares.append(max(before.lost_share(after, case.threads), self._device_load))
        self._note_ratios(runners)

    def _note_ratios(self, runners: Mapping[Case, Runner]) -> None:
        """Add this generation's ratios to the cases' readings, without the cost of inserting any block."""

        def measured(own: Case, theirs: Case) -> float:
            return log_ratio(runners[own].turns, runners[theirs].turns, in_slices=self.method is Method.SLICES)

        corrections = dict.fromkeys(self.timings, 0.0)
        for block, (empty, bare) in self.insertions.items():
            if {block, empty, bare} <= self.timings.keys():
                corrections[block] = log_share_without_insertion(measured(block, bare), measured(empty, bare))
                self.timings[block].logs_without_insertion.append(corrections[block])
        for case, timings in self.timings.items():
            if baseline := self._baseline(case):
                timings.logs_over_baseline.append(measured(case, baseline) + corrections[case] - corrections[baseline])
            if self.control in self.timings:
                timings.logs_over_control.append(measured(case, self.control) + corrections[case])

    def _read_memory(self, case: Case) -> None:
        self.timings[case].memory.append(self.workers[case].call(timed_case.memory))

    def _finish(self, case: Case) -> None:
        """Take the readings that follow the turns: the time of any optical flow, the memory, and how the case ran."""
        timings = self.timings[case]
        worker = self.workers[case]
        timings.flow_ms += filter(None, [worker.call(timed_case.time_flow)])
        # Cases on a CPU have their memory read before they share a process.
        if self.method is not Method.ONE_PROCESS or self._shares_from_the_start:
            self._read_memory(case)
        timings.setup = timings.setup.adding(worker.call(timed_case.setup))
        # This keeps some activations alive, so it follows the reading of memory.
        if case.is_block() and case not in self._unasked:
            timings.layout_ms += filter(None, [worker.call(timed_case.time_layout_copies)])

    def _trace_kernels(self, case: Case) -> None:
        """Read the device time. This is a process's last job, since tracing slows all later launches of kernels."""
        if (reading := self.workers[case].call(timed_case.kernel_times)) is not None:
            self.timings[case].kernels.append(reading)

    def _measure_ceilings(self) -> None:
        """Measure the ceiling, which is the rate of the fastest matrix product, for each device, threads and dtype.

        The matrices take memory, so this must come after the workers' peak memory has been read.
        """
        rates: dict[tuple[str, int, str], float] = {}
        for case in (case for case in self._measured() if case.runtime == "torch"):
            conditions = (case.device, case.threads, case.dtype)
            # A tight --max-memory may leave no room for the matrices. The case then lacks only its ceiling.
            with suppress(CaseFailure):
                if conditions not in rates:
                    rates[conditions] = self.workers[case].call(timed_case.ceiling)
                    self._pause_worker(case)
                self.timings[case].ceilings.append(rates[conditions])

    def _pause_worker(self, case: Case) -> None:
        """Keep the case's worker off the cores: pause it, or failing that, wait until its threads are idle."""
        if not self.workers[case].pause():
            self.workers[case].call(wait_for_threads_to_sleep)

    def _each(self, step: Callable[[Case], None], cases: Iterable[Case]) -> None:
        """Take the cases through a step, one at a time. A case that fails leaves the round."""
        for case in filter(self.timings.__contains__, list(cases)):
            try:
                step(case)
                self._pause_worker(case)
            except CaseFailure as failure:
                self._fail(case, failure)

    def _fail(self, case: Case, failure: CaseFailure) -> None:
        if self.method is Method.ONE_PROCESS and not self.is_exclusive:
            # Another case may be the cause. In processes of their own, only the one that fails is lost.
            raise _ChangeMethod(Method.WHOLE_CALLS)
        if case in self._unasked:
            self._unasked_failure = failure.cause
        del self.timings[case]
        self.workers[case].close()
        self.on_failure(case, failure)
