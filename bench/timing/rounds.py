"""Time cases in alternation, so that drift in the machine's speed falls on all of them alike."""

import math
import random
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from framecost.bench.host.machine import memory_limit_mb
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Timing
from framecost.bench.timing import contestant
from framecost.bench.timing.timings import Timings
from framecost.bench.workers.worker import CaseFailure, Worker

_MOVEMENT_PASSES = 3
_MIN_TURNS = 2
_BUILDERS = 2
# A worker's own pages, and scratch space that the estimate from shapes does not see.
_WORKER_MB = {"cpu": 100, "mps": 300, "cuda": 700}
_SCRATCH_FACTOR = 1.5


@dataclass(frozen=True)
class Effort:
    """How long to sample. Processes are added until every interval is within `precision` or the budget is spent."""

    min_processes: int
    turns: int
    precision: float
    seconds_per_case: float


EFFORTS = {
    "quick": Effort(min_processes=3, turns=3, precision=0.10, seconds_per_case=1.5),
    "normal": Effort(min_processes=5, turns=8, precision=0.05, seconds_per_case=6.5),
    "careful": Effort(min_processes=10, turns=12, precision=0.02, seconds_per_case=30),
}


Step = Callable[[Case, Worker, Timings], None]


class Round:
    """Cases that are timed together. Each generation starts a fresh process for every case, and they take turns.

    `baselines` maps each case of the round to the one that it is compared with, if any, which is timed too.
    `control` is a case that other rounds time as well.
    """

    def __init__(
        self,
        baselines: Mapping[Case, Case | None],
        effort: Effort,
        start_worker: Callable[[Case], Worker],
        clock: Callable[[], float] = time.monotonic,
        control: Case | None = None,
    ) -> None:
        self.effort, self.start_worker, self.clock = effort, start_worker, clock
        self.control = control
        self.baselines = dict.fromkeys(filter(None, [control, *baselines.values()])) | dict(baselines)
        self.timings = {case: Timings() for case in self.baselines}
        self.failures: dict[Case, CaseFailure] = {}
        self.workers: dict[Case, Worker] = {}
        self.budget_s = effort.seconds_per_case * len(self.baselines.keys() - {control})
        self.shuffler = random.Random(0)

    def run(
        self,
        progress: Callable[[float], None] = lambda share: None,
        on_failure: Callable[[Case, CaseFailure], None] = lambda case, failure: None,
    ) -> dict[Case, Timing]:
        """Time the cases. One that fails goes to `on_failure` at once, and has no timing."""
        self.on_failure = on_failure
        start, generations = self.clock(), 0
        with TemporaryDirectory(prefix="framecost-", ignore_cleanup_errors=True) as self.compiler_caches:
            while self.timings.keys() - {self.control}:
                self._generation()
                generations += 1
                elapsed = self.clock() - start
                progress(min(generations / self.effort.min_processes, elapsed / self.budget_s))
                no_time_for_another = elapsed * (generations + 1) / generations > self.budget_s
                if generations >= self.effort.min_processes and (no_time_for_another or self._precise()):
                    break
        control = self.timings.pop(self.control, None) if self.control else None
        return {c: t.result(self.effort.precision, self._baseline(c), control) for c, t in self.timings.items()}

    def _baseline(self, case: Case) -> Timings | None:
        baseline = self.baselines[case]
        return self.timings.get(baseline) if baseline else None

    def _precise(self) -> bool:
        cases = self.timings.keys() - {self.control}
        return all(self.timings[case].within(self.effort.precision, self._baseline(case)) for case in cases)

    def _generation(self) -> None:
        start = self.clock()
        with ExitStack() as stack:
            self.workers = {case: stack.enter_context(self.start_worker(case)) for case in self.timings}
            # Building is mostly one thread's work, and nothing is being timed yet.
            builders = ThreadPoolExecutor(_BUILDERS)
            stack.callback(builders.shutdown, wait=False, cancel_futures=True)
            built = {
                case: builders.submit(worker.call, contestant.enter, case) for case, worker in self.workers.items()
            }
            for case, future in built.items():
                self._attempt(lambda *_, future=future: future.result(), case)
            self._each(self._warm_up, self.timings)
            self._each(_settle, self.timings)
            self._each(_time_movement, [case for case in self.timings if case != self.control])
            for number in range(1, self.effort.turns + 1):
                pass_start = self.clock()
                self._pass()
                end_of_another = 2 * self.clock() - pass_start
                if number >= _MIN_TURNS and end_of_another - start > self.budget_s / self.effort.min_processes:
                    break
            self._each(_finish, self.timings)
            self._measure_ceilings()

    def _measure_ceilings(self) -> None:
        """Read the ceiling once for each way of running, in a worker whose peak memory has been read."""
        rates: dict[tuple[str, int, str], float] = {}
        for case in [case for case in self.timings if case != self.control]:
            way = (case.device, case.threads, case.dtype)
            # A tight --max-memory may leave no room for the matrices, and the case is none the worse.
            with suppress(CaseFailure):
                rates[way] = rates.get(way) or self.workers[case].call(contestant.ceiling)
                self.timings[case].ceilings.append(rates[way])

    def _warm_up(self, case: Case, worker: Worker, timings: Timings) -> None:
        # Empty at first, so that the first compile is a whole one; later processes reuse it.
        cache = f"{self.compiler_caches}/{list(self.baselines).index(case)}"
        compile_s = worker.call(contestant.warm_up, cache)
        timings.compile_s = timings.compile_s or compile_s
        timings.processes.append([])

    def _pass(self) -> None:
        """Give each case a turn. A baseline's noise enters all its ratios, so it gets the root of their number."""
        uses = Counter(baseline for case, baseline in self.baselines.items() if baseline != case)
        if self.control:
            uses[self.control] = len(self.timings) - 1
        for timings in self.timings.values():
            timings.processes[-1].append([])
        self._each(_take_turn, [case for case in self.timings for _ in range(math.isqrt(uses[case]) or 1)])

    def _each(self, step: Step, cases: Collection[Case]) -> None:
        # Shuffled, so that no case always follows the same neighbour.
        for case in self.shuffler.sample(list(cases), len(cases)):
            self._attempt(step, case)

    def _attempt(self, step: Step, case: Case) -> None:
        if case in self.failures:
            return
        try:
            step(case, self.workers[case], self.timings[case])
        except CaseFailure as failure:
            self.failures[case] = failure
            del self.timings[case]
            self.workers[case].close()
            self.on_failure(case, failure)


def _settle(case: Case, worker: Worker, timings: Timings) -> None:
    worker.call(contestant.wait_for_threads_to_sleep)


def _time_movement(case: Case, worker: Worker, timings: Timings) -> None:
    if len(timings.movement_ms) < _MOVEMENT_PASSES and (times := worker.call(contestant.time_movement)):
        timings.movement_ms.append(times[0])
        timings.conversion_ms += [] if times[1] is None else [times[1]]


def _take_turn(case: Case, worker: Worker, timings: Timings) -> None:
    timings.processes[-1][-1].append(worker.call(contestant.take_turn))


def _finish(case: Case, worker: Worker, timings: Timings) -> None:
    timings.peak_memory_mb.append(worker.call(contestant.peak_memory_mb))
    timings.setup = worker.call(contestant.setup)


def rounds_of(
    baselines: Mapping[Case, Case | None], estimates_mb: Mapping[Case, float], most_cases: int
) -> list[list[Case]]:
    """Split cases into rounds that fit in memory, together with their baselines, which are timed again."""

    def fits(cases: list[Case]) -> bool:
        members = {*cases, *filter(None, map(baselines.get, cases))}
        need = sum(_WORKER_MB[case.device] + _SCRATCH_FACTOR * estimates_mb.get(case, 0) for case in members)
        return (
            len(cases) <= most_cases
            and need <= memory_limit_mb(None, cases[0].device)
            and len({case.device for case in members}) == 1
        )

    rounds: list[list[Case]] = []
    for case in baselines:
        if rounds and fits([*rounds[-1], case]):
            rounds[-1].append(case)
        else:
            rounds.append([case])
    return rounds
