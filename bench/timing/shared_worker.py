"""One worker process that holds several cases, and calls each in its turn."""

import threading
from collections.abc import Callable
from typing import Any

from framecost.bench.records.case import Case
from framecost.bench.timing import timed_case
from framecost.bench.workers.terms import CaseFailure
from framecost.bench.workers.worker import Worker

# A shared worker gets these environment variables. By default, torch and oneDNN, its library of CPU kernels, each cache
# 1,024 prepared kernels. Several models together may have more, and would then prepare them anew in every call.
ENVIRONMENT = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "65536", "LRU_CACHE_CAPACITY": "65536"}


class SharedWorker:
    """Hands out seats in a worker. The worker ends when all seats are closed."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.seats: set[Seat] = set()
        # Cases are built from several threads, and the worker takes one job at a time.
        self.lock = threading.Lock()


class Seat:
    """A case's place in a shared worker. It stands in for a worker of the case's own."""

    def __init__(self, shared: SharedWorker, case: Case) -> None:
        self._shared = shared
        self._case = case
        shared.seats.add(self)

    def call(self, job: Callable[..., Any], *args: Any) -> Any:
        """Run the job in the shared worker. There, `for_case` makes this seat's case the one that the job acts on."""
        with self._shared.lock:
            if self._shared.worker.closed:
                raise CaseFailure(
                    status="error", cause="Another case brought down the worker that they shared. Leave that one out."
                )
            return self._shared.worker.call(timed_case.for_case, self._case, job, *args)

    def run_for(self, seconds: float | None, job: Callable[..., Any], *args: Any) -> Any:
        """Run the job to its end. A worker of its own would be paused after `seconds`, but a shared one cannot be."""
        return self.call(job, *args)

    def cpu_s(self) -> float:
        """This seat's equal share of the worker's processor time."""
        return self._shared.worker.cpu_s() / max(1, len(self._shared.seats))

    def pause(self) -> bool:
        """Report that the worker takes no time from others. No other process is being timed, so it is not stopped."""
        return True

    def close(self) -> None:
        self._shared.seats.discard(self)
        if not self._shared.seats:
            self._shared.worker.close()
