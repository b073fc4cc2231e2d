"""All that differs between operating systems: starting and ending workers, signals, and a process's counters.

This module does not import torch. The commands that time models must pause processes and read their resource usage.
Windows can do neither, so those commands are refused there.
"""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.process import BaseProcess

import psutil

from framecost.errors import UnsupportedError

try:
    import fcntl
    import resource
except ImportError:
    IS_WINDOWS = True
else:
    IS_WINDOWS = False

IS_LINUX = sys.platform == "linux" and not IS_WINDOWS
_IS_MACOS = sys.platform == "darwin"
# How multiprocessing starts a worker. Forking is the faster way, but Windows has no fork. On macOS the system's
# libraries can crash after a fork, and a forked process cannot use the GPU.
START_METHOD = "spawn" if IS_WINDOWS or _IS_MACOS else "forkserver"
# The signals that ask a command to end.
ENDING_SIGNALS = [signal.SIGINT, signal.SIGTERM, *([] if IS_WINDOWS else [signal.SIGHUP])]
_COMMANDS_ON_WINDOWS = ("list", "count", "report")


def require_supported(command: str) -> None:
    """Refuse a command, or its Python call, if it does not run on this system."""
    if IS_WINDOWS and command not in _COMMANDS_ON_WINDOWS:
        raise UnsupportedError(
            f"framecost {command} does not run on Windows. Use WSL, the Windows Subsystem for Linux."
        )


def detach_worker() -> None:
    """Shield this worker from the terminal's Ctrl-C, and send what it prints to standard error.

    Standard output is reserved for the command's results, so a model's own printing must not go there.
    """
    # File descriptor 1 is standard output, and 2 is standard error.
    os.dup2(2, 1)
    if IS_WINDOWS:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # On a Windows console, the old sys.stdout fails once its descriptor has been redirected to a file.
        sys.stdout = sys.stderr
    else:
        # In a session of its own, the worker gets no signals from the terminal. It also leads a new process group,
        # which will hold any processes that its model starts.
        os.setsid()


def die_with_parent() -> None:
    """Have this worker, and the processes that it starts, killed when its parent ends."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    if IS_LINUX:
        # The sentinel is a pipe that closes when the parent ends. These calls have the kernel then send SIGKILL to
        # this worker's process group, which works even if a hung model holds the GIL. In order, they name the receiver
        # (a negative id means a group), choose the signal, and turn the signalling on.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
        return

    def wait_for_parent() -> None:
        parent.join()
        _kill_with_children(os.getpid())

    threading.Thread(target=wait_for_parent, daemon=True).start()


def signal_worker(pid: int, number: signal.Signals) -> None:
    """Send a signal to a worker's process group, if that still exists. Not for Windows."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def _kill_with_children(pid: int) -> None:
    if not IS_WINDOWS:
        signal_worker(pid, signal.SIGKILL)
        return
    with suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in (*worker.children(recursive=True), worker):
            with suppress(psutil.Error):
                process.terminate()


def close_worker(process: BaseProcess) -> None:
    """Kill a worker from its parent, with the processes that it has started, and wait for its end."""
    assert process.pid is not None
    _kill_with_children(process.pid)
    if not IS_WINDOWS:
        # A worker that has only just started has no process group yet, so it is also killed by its own id.
        process.kill()
    process.join()


def was_killed(exit_code: int) -> bool:
    """Whether a process was ended by SIGKILL, as when memory runs out. On Windows an allocation fails instead."""
    return not IS_WINDOWS and exit_code == -signal.SIGKILL


def page_faults() -> int:
    """This process's page faults so far. Not for Windows."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def peak_resident_bytes() -> int:
    """The most memory that this process has had resident. Not for Windows."""
    # macOS gives this size in bytes, and Linux in KiB.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if _IS_MACOS else 1024)


def voluntary_switches() -> int:
    """How often this thread has given up its core, to wait or because it was stopped. Only for Linux."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def limit_data_bytes(limit: int) -> None:
    """Make this process's allocations fail once its data would pass the limit. Only for Linux."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    # A process may not exceed its hard limit, which is negative if there is none.
    if hard_limit >= 0:
        limit = min(limit, hard_limit)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))
