"""The life of a worker process, and its clock, which stands still while its parent has it stopped."""

import gc
import multiprocessing
import os
import sys
import time
from collections.abc import MutableSequence
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from framecost.bench.host.devices import DEVICES
from framecost.bench.host.machine import keep_telemetry_off, memory_limit_mb
from framecost.bench.host.memory import limit_memory, volunteer_for_the_oom_killer
from framecost.bench.host.system import voluntary_switches
from framecost.bench.host.user_code import describe, is_our_refusal, is_out_of_memory
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.errors import UnknownOptionError, UnsupportedError

_SCHEDULER = Path("/proc/thread-self/schedstat")
# The seconds for which this process has been stopped, and how often. Its parent adds to both before it goes on.
# A process that is never stopped has None.
stops: MutableSequence[float] | None = None


def serve(
    connection: Connection, threads: int, limits: Limits, device: str, own_stops: MutableSequence[float] | None
) -> None:
    """Run the parent's jobs until it goes away."""
    global stops
    stops = own_stops
    gc.enable()
    # A worker inherits the start method that made it. A model's own processes get the platform's default.
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(threads)
    os.environ["OPENCV_FOR_THREADS_NUM"] = str(threads)
    # A factory may import a runtime too.
    keep_telemetry_off()
    volunteer_for_the_oom_killer()
    limit_memory(memory_limit_mb(limits.memory_mb, device), device)
    while True:
        try:
            job, args, kwargs = connection.recv()
        except EOFError:
            return
        try:
            reply = job(*args, **kwargs)
        except (Exception, SystemExit) as error:
            reply = _failure(error)
            reply.ends_worker |= DEVICES[device].is_broken()
        sys.stdout.flush()
        connection.send(reply)


def _failure(error: BaseException) -> CaseFailure:
    if is_our_refusal(error):
        return CaseFailure(
            "unsupported" if isinstance(error, UnsupportedError) else "error",
            str(error),
            bad_input=True,
            unknown_option=isinstance(error, UnknownOptionError),
        )
    if is_out_of_memory(error):
        return CaseFailure(
            "out-of-memory",
            "Out of memory. Lower --frames, --size or the batch. `framecost run` can also raise --max-memory, "
            "and on the CPU needs less with `--allocator system`.",
        )
    return CaseFailure("unsupported" if isinstance(error, NotImplementedError) else "error", describe(error))


class OwnTime:
    """A clock for one thread, which also stands still while other work has its core.

    It is CPU time, while the thread does not block. CPU time alone would miss a sleep, a lock or a read, so a stretch
    that blocked counts its wall time, less the time that it was stopped or queued for a core.
    """

    available = _SCHEDULER.exists()

    def __init__(self) -> None:
        self._scheduler = os.open(_SCHEDULER, os.O_RDONLY)
        self._total = 0.0
        self._last, self._cpu = self._read(), time.thread_time()

    def _read(self) -> tuple[float, float]:
        # Losing the core between two of these readings would charge the wait to the wrong stretch.
        while True:
            lost_s, stopped = self._losses()
            wall, switches = time.perf_counter(), voluntary_switches()
            if (lost_s, stopped) == self._losses():
                return wall - lost_s, switches - stopped

    def _losses(self) -> tuple[float, float]:
        stopped_s, stopped = stops or (0, 0)
        return int(os.pread(self._scheduler, 100, 0).split()[1]) / 1e9 + stopped_s, stopped

    def __call__(self) -> float:
        # A reading takes microseconds, which its CPU time leaves out.
        cpu, now = time.thread_time() - self._cpu, self._read()
        unqueued, blocks = (after - before for after, before in zip(now, self._last, strict=True))
        self._last = now
        self._total += max(cpu, unqueued) if blocks > 0 else cpu
        self._cpu = time.thread_time()
        return self._total
