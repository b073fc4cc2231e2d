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
    """Runs jobs in parallel, each in a worker with the given `limits` on time and memory.

    Workers are reused. Counting runs a model on tensors that have only shapes, and torch caches the output shapes that
    it works out, so a worker's later counts are faster.
    """

    def __init__(self, limits: Limits, cases: Collection[Case]) -> None:
        self.device = next((case.device for case in cases if case.device != "cpu"), "cpu")
        # Workers on one accelerator would compete for its memory, so an accelerator gets only one worker.
        size = 1
        if self.device == "cpu" and cases:
            size = min(usable_cores(), _MOST_WORKERS, len(cases))
        self._limits = limits
        # The first argument is a worker's number of threads. The workers share the cores equally.
        self._start_worker = partial(Worker, usable_cores() // size, limits, self.device)
        self._started: list[Worker] = []
        self._closing = False
        # For each worker that has run one of the user's models, that model's name.
        self._user_model_of_worker: dict[Worker, str] = {}
        # The workers that are free. None is a place for a worker that is started when it is first needed.
        self._idle: SimpleQueue[Worker | None] = SimpleQueue()
        for _ in range(size):
            self._idle.put(None)
        self._threads = ThreadPoolExecutor(size)

    def map(
        self, job: Callable[[Case], Result], cases: Sequence[Case], needs_new_worker: Callable[[Case, Result], bool]
    ) -> Iterator[tuple[Case, Result | CaseFailure]]:
        """Run the job on each case, and yield the results as they complete.

        Some jobs run a model on real tensors, and not on shapes alone. A user's model may then cache those tensors in a
        global variable, which would affect the worker's next job. `needs_new_worker` is given a case and its result,
        and says whether that may have happened. If so, the worker is replaced.
        """
        if self.device != "cpu" and all(case.device == "cpu" for case in cases):
            # Some jobs, such as probing, always run on the CPU. They need not queue for the accelerator's worker.
            with Pool(self._limits, cases) as on_cpu:
                yield from on_cpu.map(job, cases, needs_new_worker)
            return
        futures = {self._threads.submit(self._run, job, case, needs_new_worker): case for case in cases}
        for future in as_completed(futures):
            yield futures.pop(future), future.result()

    def _run(
        self, job: Callable[[Case], Result], case: Case, needs_new_worker: Callable[[Case, Result], bool]
    ) -> Result | CaseFailure:
        worker = self._idle.get()
        # Two of the user's models may each import a different package named `models`, so they never share a worker.
        user_model = case.model if lookup(case.model).origin == "user" else None
        try:
            if worker and user_model and self._user_model_of_worker.get(worker, user_model) != user_model:
                worker.close()
            if worker is None or worker.closed:
                worker = self._start_worker()
                self._started.append(worker)
                # The pool may have been closed by another thread while this worker started.
                if self._closing:
                    worker.close()
            if user_model:
                self._user_model_of_worker[worker] = user_model
            result = worker.call(job, case)
            if user_model and needs_new_worker(case, result):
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
