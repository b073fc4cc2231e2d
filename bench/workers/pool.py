"""Untimed jobs, spread over worker processes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from queue import SimpleQueue
from typing import Any, Self

from framecost.bench.case import Case
from framecost.bench.workers.worker import CaseFailure, Worker

Fields = dict[str, Any]


class Pool:
    """Workers are kept from job to job, since torch's shape caches make later counts much faster."""

    def __init__(self, size: int, start_worker: Callable[[], Worker]) -> None:
        self._start_worker = start_worker
        self._started: list[Worker] = []
        self._idle: SimpleQueue[Worker | None] = SimpleQueue()
        for _ in range(size):
            self._idle.put(None)
        self._threads = ThreadPoolExecutor(size)

    def map(self, job: Callable[[Case], Fields], cases: Sequence[Case]) -> Iterator[tuple[Case, Fields | CaseFailure]]:
        """Outcomes as they complete."""
        futures = {self._threads.submit(self._run, job, case): case for case in cases}
        for future in as_completed(futures):
            yield futures.pop(future), future.result()

    def _run(self, job: Callable[[Case], Fields], case: Case) -> Fields | CaseFailure:
        worker = self._idle.get()
        try:
            if worker is None or worker.closed:
                worker = self._start_worker()
                self._started.append(worker)
            return worker.call(job, case)
        except CaseFailure as failure:
            return failure
        finally:
            self._idle.put(worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._started:
            worker.close()
        self._threads.shutdown()
        for worker in self._started:
            worker.close()
