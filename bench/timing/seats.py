"""One worker for all the cases of a round, where only one process may hold the device."""

import threading
from collections.abc import Callable
from typing import Any, Self

from framecost.bench.records.case import Case
from framecost.bench.timing import contestant
from framecost.bench.workers.worker import CaseFailure, Worker


class SharedWorker:
    """Hands out seats in one worker. It ends when all are left, and the next seat starts a fresh one."""

    def __init__(self, start_worker: Callable[[Case], Worker]) -> None:
        self._start_worker = start_worker
        self.seats: set[Seat] = set()
        self.lock = threading.Lock()

    def seat(self, case: Case) -> "Seat":
        if not self.seats:
            self.worker = self._start_worker(case)
        return Seat(self, case)


class Seat:
    """Stands in for a case's own worker."""

    def __init__(self, shared: SharedWorker, case: Case) -> None:
        self._shared, self._worker, self._case = shared, shared.worker, case
        shared.seats.add(self)

    def call(self, job: Callable[..., Any], *args: Any) -> Any:
        with self._shared.lock:
            if self._worker.closed:
                raise CaseFailure("error", "Another case brought down the worker that they shared. Leave that one out.")
            return self._worker.call(contestant.in_turn, self._case, job, *args)

    def run_for(self, seconds: float | None, job: Callable[..., Any], *args: Any) -> Any:
        return self.call(job, *args)

    def pause(self) -> bool:
        # No other process is being timed.
        return True

    def close(self) -> None:
        self._shared.seats.discard(self)
        if not self._shared.seats:
            self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
