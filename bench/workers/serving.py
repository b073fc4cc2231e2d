"""The life of a worker process."""

import fcntl
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import MutableSequence
from multiprocessing.connection import Connection

import torch

from framecost.bench.host.devices import DEVICES
from framecost.bench.host.machine import memory_limit_mb
from framecost.bench.host.memory import limit_memory, volunteer_for_the_oom_killer
from framecost.bench.host.telemetry import keep_telemetry_off
from framecost.bench.host.user_errors import describe, is_out_of_memory
from framecost.bench.workers import own_time
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.errors import InputError, UnsupportedError


def serve(
    connection: Connection, threads: int, limits: Limits, device: str, stops: MutableSequence[float] | None
) -> None:
    gc.enable()
    own_time.stops = stops
    os.setsid()
    _die_with_parent()
    # Standard output is for results, whatever a model prints.
    os.dup2(2, 1)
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


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    if sys.platform == "linux":
        # The kernel kills the group when the parent's pipe closes, even if a hung model holds the GIL.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
        return

    def watch() -> None:
        parent.join()
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _failure(error: BaseException) -> CaseFailure:
    if isinstance(error, InputError):
        return CaseFailure("unsupported" if isinstance(error, UnsupportedError) else "error", str(error), True)
    if is_out_of_memory(error):
        return CaseFailure(
            "out-of-memory",
            "Out of memory. Lower --batch, --frames or --size, or in a sweep raise --max-memory. "
            "On the CPU, --allocator system needs less.",
        )
    return CaseFailure("unsupported" if isinstance(error, NotImplementedError) else "error", describe(error))
