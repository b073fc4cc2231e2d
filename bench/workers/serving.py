"""What runs inside a worker process: the loop that serves its parent's jobs, and a clock that leaves out pauses."""

import gc
import multiprocessing
import os
import sys
import time
from collections.abc import MutableSequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import torch

from framecost.bench.host.devices import DEVICES
from framecost.bench.host.machine import keep_telemetry_off, memory_limit_mb
from framecost.bench.host.memory import limit_memory, volunteer_for_the_oom_killer
from framecost.bench.host.system import voluntary_switches
from framecost.bench.host.user_code import describe, is_our_refusal, is_out_of_memory
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.errors import UnknownOptionError, UnsupportedError

# Linux provides this file. Its second number is the nanoseconds for which the thread has waited for a core.
_SCHEDSTAT_FILE = Path("/proc/thread-self/schedstat")
# The parent pauses a worker while other workers are timed. These are two numbers in shared memory: the seconds for
# which this process has been paused, and the number of pauses. The parent updates both before it resumes the process.
# The variable is None in a process that cannot be paused.
pause_totals: MutableSequence[float] | None = None
# This worker's connection to its parent, and its device.
_parent: Connection
_device: str


class _Resumed(BaseException):
    """Ends the loop that serves jobs inside a suspended job."""


def serve(
    connection: Connection,
    threads: int,
    limits: Limits,
    device: str,
    shared_pause_totals: MutableSequence[float] | None,
) -> None:
    """Run the parent's jobs until it goes away."""
    global pause_totals, _parent, _device
    pause_totals = shared_pause_totals
    _parent = connection
    _device = device
    # The process that workers are forked from turns garbage collection off, to speed up its imports.
    gc.enable()
    # A worker inherits multiprocessing's start method from its parent. It is reset, so that any processes that a model
    # starts get the platform's default.
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(threads)
    os.environ["OPENCV_FOR_THREADS_NUM"] = str(threads)
    # ONNX Runtime and OpenVINO send usage data when imported. Any model may import them, so every worker opts out.
    keep_telemetry_off()
    # If the machine runs out of memory, Linux should kill this worker before any other process.
    volunteer_for_the_oom_killer()
    limit_memory(memory_limit_mb(limits.memory_mb, device), device)
    _serve_jobs()


def _serve_jobs() -> None:
    while True:
        try:
            job, args, kwargs = _parent.recv()
        except EOFError:
            return
        try:
            reply = job(*args, **kwargs)
        except (Exception, SystemExit) as error:
            reply = _failure(error)
            # Most CUDA errors leave the GPU unusable for this process. The parent must then close the worker.
            reply.ends_worker |= DEVICES[_device].is_broken()
        sys.stdout.flush()
        _parent.send(reply)


def suspend_job(reply: object) -> None:
    """Answer the running job without ending it, and serve further jobs from here, until one calls `resume_job`.

    Those jobs run inside whatever the suspended job has entered, such as a test's fixtures and `with` blocks.
    """
    _parent.send(reply)
    with suppress(_Resumed):
        _serve_jobs()


def resume_job() -> NoReturn:
    """Let the suspended job go on. Its next reply is the answer to the job that calls this."""
    raise _Resumed


def _failure(error: BaseException) -> CaseFailure:
    """Turn a job's exception into the failure, a status with a message, that is sent to the parent."""
    # A refusal is an error that framecost raised because the user's request was wrong.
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
    """A clock for one thread, in seconds. It stands still while the thread is paused, or waits for a core.

    Between two readings it normally advances by the thread's CPU time. That would miss a sleep, a lock or a read. So
    if the thread blocked, the clock advances by the wall time, less the time spent paused or waiting for a core.
    """

    # Whether this system provides what the clock needs.
    available = _SCHEDSTAT_FILE.exists()

    def __init__(self) -> None:
        self._schedstat = os.open(_SCHEDSTAT_FILE, os.O_RDONLY)
        self._total_s = 0.0
        self._last_wall_s, self._last_blocks = self._wall_time_and_blocks()
        self._last_cpu_s = time.thread_time()

    def _wall_time_and_blocks(self) -> tuple[float, float]:
        """The wall time less all pauses and waits for a core, and how often the thread has blocked, as in a sleep."""
        # If the thread loses its core between these readings, they do not belong together, and are taken again.
        while True:
            lost_s, pauses = self._lost_time_and_pauses()
            wall_s = time.perf_counter()
            switches = voluntary_switches()
            if (lost_s, pauses) == self._lost_time_and_pauses():
                # A voluntary switch is a thread giving up its core. Linux counts one for each block and each pause.
                return wall_s - lost_s, switches - pauses

    def _lost_time_and_pauses(self) -> tuple[float, float]:
        """The seconds that the thread has spent paused or waiting for a core, and the number of pauses."""
        paused_s, pauses = (0, 0) if pause_totals is None else pause_totals
        # 100 bytes hold the whole file.
        queued_ns = int(os.pread(self._schedstat, 100, 0).split()[1])
        return queued_ns / 1e9 + paused_s, pauses

    def __call__(self) -> float:
        # Reading this clock takes microseconds. The CPU time is read first and last, so that it leaves those out.
        cpu_s = time.thread_time() - self._last_cpu_s
        wall_s, blocks = self._wall_time_and_blocks()
        has_blocked = blocks > self._last_blocks
        self._total_s += max(cpu_s, wall_s - self._last_wall_s) if has_blocked else cpu_s
        self._last_wall_s = wall_s
        self._last_blocks = blocks
        self._last_cpu_s = time.thread_time()
        return self._total_s
