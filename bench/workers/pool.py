"""Untimed jobs, spread over worker processes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from queue import SimpleQueue
from typing import Self, TypeVar

from framecost.bench.host.allowance import usable_cores
from framecost.bench.records.case import Case
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker
from framecost.models.registry import lookup

Result = TypeVar("Result")
_MOST_WORKERS = 4


class Pool:
    """Runs jobs side by side. Workers are kept from job to job, since torch's shape caches make later counts faster."""

    def __init__(self, limits: Limits, cases: Collection[Case]) -> None:
        self.device = next((case.device for case in cases if case.device != "cpu"), "cpu")
        # Workers on one accelerator would compete for its memory.
        size = min(usable_cores(), _MOST_WORKERS, len(cases) or 1) if self.device == "cpu" else 1
        self._limits = limits
        self._start_worker = partial(Worker, usable_cores() // size, limits, self.device)
        self._started: list[Worker] = []
        self._closing = False
        self._imported: dict[Worker, str] = {}
        self._idle: SimpleQueue[Worker | None] = SimpleQueue()
        for _ in range(size):
            self._idle.put(None)
        self._threads = ThreadPoolExecutor(size)

    def map(
        self, job: Callable[[Case], Result], cases: Sequence[Case], reads_values: Callable[[Case, Result], bool]
    ) -> Iterator[tuple[Case, Result | CaseFailure]]:
        """Run the job on each case, and yield the results as they complete.

        A user's model that `reads_values` may remember the clip outside its module, so its worker serves no more.
        """
        if self.device != "cpu" and all(case.device == "cpu" for case in cases):
            # Probing stays on the CPU, and need not queue for the accelerator's one worker.
            with Pool(self._limits, cases) as on_cpu:
                yield from on_cpu.map(job, cases, reads_values)
            return
        futures = {self._threads.submit(self._run, job, case, reads_values): case for case in cases}
        for future in as_completed(futures):
            yield futures.pop(future), future.result()

    def _run(
        self, job: Callable[[Case], Result], case: Case, reads_values: Callable[[Case, Result], bool]
    ) -> Result | CaseFailure:
        worker = self._idle.get()
        # Two repositories may each have a package called `models`.
        code = case.model if lookup(case.model).origin == "user" else None
        try:
            if worker and code and self._imported.get(worker, code) != code:
                worker.close()
            if worker is None or worker.closed:
                worker = self._start_worker()
                self._started.append(worker)
                if self._closing:
                    worker.close()
            if code:
                self._imported[worker] = code
            result = worker.call(job, case)
            if code and reads_values(case, result):
                worker.close()
            return result
        except CaseFailure as failure:
            return failure
        finally:
            self._idle.put(worker)

    def end_workers(self) -> None:
        """Give back the workers' memory. A later job starts new ones."""
        for worker in self._started:
            worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.end_workers()
        self._threads.shutdown()
