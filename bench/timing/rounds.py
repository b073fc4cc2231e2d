"""Time cases in alternation, so that drift in the machine's speed falls on all of them alike."""

import random
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from framecost.bench.case import Case
from framecost.bench.timing import contestant
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.timings import Timings
from framecost.bench.workers.worker import CaseFailure, Worker

_MOVEMENT_PASSES = 3
_MIN_TURNS = 2


class Round:
    """Each generation starts a fresh process for every case, and the processes take turns.

    `baselines` maps each case of the round to the one that it is compared with, if any.
    """

    def __init__(
        self,
        baselines: Mapping[Case, Case | None],
        effort: Effort,
        start_worker: Callable[[Case], Worker],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.baselines, self.effort, self.start_worker, self.clock = baselines, effort, start_worker, clock
        self.timings = {case: Timings() for case in baselines}
        self.failures: dict[Case, CaseFailure] = {}
        self.budget_s = effort.seconds_per_case * len(baselines)
        self.shuffler = random.Random(0)

    def run(self, progress: Callable[[float], None] = lambda share: None) -> dict[Case, dict[str, Any]]:
        """Record fields for every case: its timing, or its failure."""
        start, generations = self.clock(), 0
        while self.timings:
            self._generation()
            generations += 1
            elapsed = self.clock() - start
            progress(min(generations / self.effort.min_processes, elapsed / self.budget_s))
            no_time_for_another = elapsed * (generations + 1) / generations > self.budget_s
            if generations >= self.effort.min_processes and (no_time_for_another or self._precise()):
                break
        timed = {c: t.fields(self.effort.precision, self._baseline(c)) for c, t in self.timings.items()}
        return timed | {case: failure.fields() for case, failure in self.failures.items()}

    def _baseline(self, case: Case) -> Timings | None:
        baseline = self.baselines[case]
        return self.timings.get(baseline) if baseline else None

    def _precise(self) -> bool:
        return all(t.within(self.effort.precision, self._baseline(c)) for c, t in self.timings.items())

    def _generation(self) -> None:
        with ExitStack() as stack:
            workers = {case: stack.enter_context(self.start_worker(case)) for case in self.timings}

            def each(step: Callable[[Case, Worker, Timings], None]) -> None:
                # Shuffled, so that no case always follows the same neighbour.
                for case in self.shuffler.sample(list(self.timings), len(self.timings)):
                    try:
                        step(case, workers[case], self.timings[case])
                    except CaseFailure as failure:
                        self.failures[case] = failure
                        del self.timings[case]
                        workers[case].close()

            each(_enter)
            start = self.clock()
            for turn in range(1, self.effort.turns + 1):
                each(_take_turn)
                if turn >= _MIN_TURNS and self.clock() - start > self.budget_s / self.effort.min_processes:
                    break
            each(_finish)


def _enter(case: Case, worker: Worker, timings: Timings) -> None:
    worker.call(contestant.enter, case)
    timings.processes.append([])


def _take_turn(case: Case, worker: Worker, timings: Timings) -> None:
    timings.processes[-1].append(worker.call(contestant.take_turn))


def _finish(case: Case, worker: Worker, timings: Timings) -> None:
    timings.peak_memory_mb.append(worker.call(contestant.peak_memory_mb))
    timings.backend = worker.call(contestant.backend)
    if len(timings.movement_ms) < _MOVEMENT_PASSES:
        timings.movement_ms.append(worker.call(contestant.time_movement))
