"""Time cases in alternation, so that drift in the machine's speed falls on all of them alike."""

import math
import random
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from framecost.bench.host.devices import DEVICES
from framecost.bench.host.machine import memory_limit_mb
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import WHOLE_CALLS, Timing
from framecost.bench.timing import contestant
from framecost.bench.timing.sampler import wait_for_threads_to_sleep
from framecost.bench.timing.seats import Seat, SharedWorker
from framecost.bench.timing.shared_clock import shared_stretches
from framecost.bench.timing.timings import Timings
from framecost.bench.workers.worker import CaseFailure, Worker

_WATCHED_CALLS = 3
_FIRST_CASES = 4
_BUILDERS = 2


@dataclass(frozen=True)
class Effort:
    """How long to sample. A case gets processes until its intervals are within `precision` or the budget is spent.

    The ratio of a case that is close to its baseline aims at `close_precision`. The budget is `seconds_per_case` for
    each of a round's first cases, and `seconds_per_further_case` for each of the rest.
    """

    min_processes: int
    turns: int
    precision: float
    seconds_per_case: float
    close_precision: float | None = None
    seconds_per_further_case: float = 0

    def budget_s(self, cases: int) -> float:
        first = min(cases, _FIRST_CASES)
        return first * self.seconds_per_case + (cases - first) * self.seconds_per_further_case


EFFORTS = {
    "quick": Effort(3, 3, precision=0.10, seconds_per_case=1.5, seconds_per_further_case=0.5),
    "normal": Effort(5, 8, precision=0.05, seconds_per_case=6.5, close_precision=0.005, seconds_per_further_case=0.7),
    "careful": Effort(10, 12, precision=0.02, seconds_per_case=30, close_precision=0.002, seconds_per_further_case=25),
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
        self.timings = {case: Timings() for case in self.baselines}
        self.workers: dict[Case, Worker | Seat] = {}
        self.budget_s = effort.budget_s(len(self.baselines.keys() - {control}))
        self.shuffler = random.Random(0)

    def run(
        self,
        progress: Callable[[float], None] = lambda share: None,
        on_failure: Callable[[Case, CaseFailure], None] = lambda case, failure: None,
    ) -> dict[Case, Timing]:
        """Time the cases. One that fails goes to `on_failure` at once, and has no timing."""
        self.on_failure = on_failure
        start, generations, fewest = self.clock(), 0, self.effort.min_processes
        cases = unsettled = [case for case in self.timings if case != self.control]
        disputed: list[Case] = []
        with TemporaryDirectory(prefix="framecost-", ignore_cleanup_errors=True) as self.compiler_caches:
            while cases := self._alive(cases):
                began = self.clock()
                left_s = self.budget_s if disputed else start + self.budget_s - began
                allowed_s = min(self.budget_s / fewest, left_s / max(1, fewest - generations))
                self._generation(self._with_yardsticks(cases), unsettled, began + allowed_s)
                generations += 1
                progress(min(generations / fewest, (self.clock() - start) / self.budget_s))
                if generations > 1:
                    unsettled = [case for case in self._alive(cases) if not self._is_settled(case)]
                if generations >= fewest:
                    time_for_another = 2 * self.clock() - began - start <= self.budget_s
                    # Whole calls that overrule the shared layers by chance are wrong, so they must do it again.
                    disputed = [case for case in self._alive(cases) if case in disputed or self._is_disputed(case)]
                    disputed = disputed if generations < 2 * fewest else []
                    cases = unsettled = list(dict.fromkeys([*(unsettled if time_for_another else []), *disputed]))
        control = self.timings.pop(self.control, None) if self.control else None
        return {c: t.result(self.effort.precision, self._baseline(c), control) for c, t in self.timings.items()}

    def _alive(self, cases: Iterable[Case | None]) -> list[Case]:
        return [case for case in cases if case and case in self.timings]

    def _with_yardsticks(self, cases: list[Case]) -> list[Case]:
        return self._alive(dict.fromkeys([self.control, *map(self.baselines.get, cases), *cases]))

    def _baseline(self, case: Case) -> Timings | None:
        baseline = self.baselines[case]
        return self.timings.get(baseline) if baseline else None

    def _is_close(self, case: Case) -> bool:
        own, baseline = self.timings[case], self._baseline(case)
        return baseline is not None and baseline is not own and own.is_close_to(baseline)

    def _is_disputed(self, case: Case) -> bool:
        found = self.timings[case].compared_with(self._baseline(case))
        return found.shared_layers_ratio is not None and found.ratio_method == WHOLE_CALLS

    def _is_settled(self, case: Case) -> bool:
        finer = self.effort.close_precision if self._is_close(case) else None
        return self.timings[case].within(self.effort.precision, self._baseline(case), ratio_precision=finer)

    def _generation(self, cases: list[Case], unsettled: list[Case], deadline: float) -> None:
        with ExitStack() as stack:
            self.workers = {}
            for case in cases:
                self.workers[case] = self.start_worker(case)
                stack.callback(self.workers[case].close)
            # Building is mostly one thread's work, and nothing is being timed yet.
            builders = ThreadPoolExecutor(_BUILDERS)
            stack.callback(builders.shutdown, wait=False, cancel_futures=True)
            built = {case: builders.submit(self.workers[case].call, contestant.enter, case) for case in cases}
            self._each(lambda case: built[case].result(), cases)
            self._each(self._warm_up, self._shuffled(cases))
            self._each(self._watch, self._shuffled(case for case in cases if case != self.control))
            self._passes([case for case in cases if case != self.control], unsettled, deadline)
            self._each(self._finish, cases)
            self._measure_ceilings([case for case in self._alive(cases) if case != self.control])
            list(builders.map(lambda worker: worker.close(), self.workers.values()))

    def _passes(self, cases: list[Case], unsettled: list[Case], deadline: float) -> None:
        """Give every case a turn, and the unsettled ones more while there is time. A close one gets two for one."""
        for number in range(self.effort.turns):
            start = self.clock()
            self._pass(unsettled if number else cases)
            self._pass(list(filter(self._is_close, self._alive(unsettled))))
            if 2 * self.clock() - start > deadline:
                break

    def _pass(self, cases: list[Case]) -> None:
        """Give each case a turn next to one of its baseline's, since the machine's speed changes within a second."""
        followers: dict[Case, list[Case]] = {}
        for case in self._shuffled(cases):
            baseline = self.baselines[case] if self._baseline(case) else None
            followers.setdefault(baseline or case, []).extend([case] if baseline not in (None, case) else [])
        order = []
        for baseline, others in followers.items():
            for start in range(0, len(others) or 1, 2):
                neighbours = others[start : start + 2]
                neighbours.insert(1 if len(neighbours) == 2 else self.shuffler.randrange(2), baseline)
                order += neighbours
        if self.control and order:
            # Its noise enters every ratio to it, so it gets the root of their number.
            turns, step = math.isqrt(len(order)), len(order) / math.isqrt(len(order))
            for turn in reversed(range(turns)):
                order.insert(round((turn + 0.5) * step), self.control)
        self._each(self._take_turn, order)

    def _warm_up(self, case: Case) -> None:
        # Empty at first, so that the first compile is a whole one; later processes reuse it.
        cache, timings = f"{self.compiler_caches}/{list(self.baselines).index(case)}", self.timings[case]
        found = self.workers[case].call(
            contestant.warm_up, cache, not timings.processes and case != self.control, self.exports
        )
        if not timings.processes:
            timings.first_calls = found
        timings.processes.append([])

    def _watch(self, case: Case) -> None:
        seen = self.timings[case].watched
        if len(seen) < _WATCHED_CALLS and (watched := self.workers[case].call(contestant.watch)):
            seen.append(watched)

    def _take_turn(self, case: Case) -> None:
        timings = self.timings[case]
        partners = [other for other, baseline in self.baselines.items() if baseline == case] + [self.baselines[case]]
        own, theirs = timings.signatures(), (self.timings[p].signatures() for p in self._alive(partners) if p != case)
        stretches = len(own) if any(shared_stretches(own, other) for other in theirs) else 0
        start = self.clock()
        turn = self.workers[case].call(contestant.take_turn, stretches)
        timings.processes[-1].append(((start + self.clock()) / 2, turn))

    def _finish(self, case: Case) -> None:
        self.timings[case].memory.append(self.workers[case].call(contestant.memory))
        self.timings[case].setup = self.timings[case].setup.adding(self.workers[case].call(contestant.setup))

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

    def _shuffled(self, cases: Iterable[Case]) -> list[Case]:
        """The live cases in a random order, so that none always follows the same neighbour."""
        alive = self._alive(cases)
        return self.shuffler.sample(alive, len(alive))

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
