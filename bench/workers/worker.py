"""A worker process, as its parent sees it."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from multiprocessing import resource_tracker, util
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar, cast

import psutil

from framecost.bench.host import system
from framecost.bench.workers.terms import CaseFailure, Limits

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
# A Unix socket's path may have about 100 bytes. multiprocessing puts its sockets in a subfolder of the temporary
# folder, so the path of the temporary folder itself must be shorter.
_MOST_SOCKET_FOLDER_BYTES = 60
# A worker that is asleep at the end of its slice is not paused until it wakes. It is checked this often.
_ASLEEP_POLL_S = 0.002
# If it sleeps for longer than this, it may be waiting for another worker that is paused, so its job fails.
_LONGEST_SLEEP_IN_A_SLICE_S = 0.1
# After the signal to pause, a worker is checked this often, and for at most this long, until it has stopped.
_STOPPING_POLL_S = 2e-5
_LONGEST_STOPPING_S = 0.1
# How long a worker whose connection has closed is given to exit.
_LONGEST_EXIT_S = 5
# This module imports torch, and notes which objects a script without framecost would have. The garbage collector can
# then be kept from visiting framecost's own objects while a model is timed.
_PLAIN_IMPORTS = "framecost.bench.workers.plain_imports"
# The module that every worker imports at its start. The first call of `start_server` chooses it.
_preload = ""
# The name of a zoo's model starts with a prefix ("hf:" for Hugging Face). This maps it to the module to import early.
ZOOS = {"torchvision:": "torchvision", "timm:": "timm", "hf:": "transformers.modeling_utils"}


def _start_resource_tracker() -> None:
    """Start multiprocessing's resource tracker with its warnings off.

    The tracker is a process that frees the semaphores which other processes leave behind. Workers end by being killed,
    so they leave behind those that torch.compile made. That is expected, but the tracker would warn of a leak.
    """
    # Python passes these options on to the interpreters that it starts.
    sys.warnoptions.append("ignore")
    try:
        resource_tracker.ensure_running()
    finally:
        sys.warnoptions.pop()


def _make_folder_for_sockets() -> None:
    """Have multiprocessing create its temporary folder now, in /tmp if the usual place is too long for a socket."""
    default_folder = tempfile.gettempdir()
    if len(os.fsencode(default_folder)) > _MOST_SOCKET_FOLDER_BYTES:
        tempfile.tempdir = "/tmp"
    try:
        util.get_temp_dir()
    finally:
        tempfile.tempdir = default_folder


def start_server(model_names: Sequence[str] = (), preload: str = "framecost.bench.studies.preload") -> None:
    """Start the fork server, the process that workers are forked from.

    The server imports torch, the zoos that `model_names` refer to, and the module `preload`, which in turn imports the
    code that jobs need. Workers inherit all of these, and so start quickly.
    """
    global _preload
    _preload = _preload or preload
    # On Windows and macOS, each worker starts as a new interpreter, and there is no server.
    if system.START_METHOD == "spawn":
        return
    from multiprocessing import forkserver

    zoo_modules = [module for prefix, module in ZOOS.items() if any(name.startswith(prefix) for name in model_names)]
    # The module `collector` comes first, since it turns garbage collection off to speed up the other imports.
    first_modules = [f"{__package__}.collector", f"{__package__}.import_warnings"]
    multiprocessing.set_forkserver_preload([*first_modules, *zoo_modules, _PLAIN_IMPORTS, preload])
    _start_resource_tracker()
    _make_folder_for_sockets()
    # The server inherits the blocked SIGINT, so Ctrl-C during its imports cannot make it print a traceback.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _serve(preload: str, environment: Mapping[str, str], *args: Any) -> None:
    """A worker process's entry point. `args` go to `serve`, which runs the jobs that arrive on the connection."""
    # This shields the worker from Ctrl-C, and sends what it prints to standard error.
    system.detach_worker()
    system.die_with_parent()
    os.environ.update(environment)
    import_module(_PLAIN_IMPORTS)
    import_module(preload)
    # Imported here so that a parent can start the server before it spends seconds on torch itself.
    from framecost.bench.workers.serving import serve

    serve(*args)


class Worker:
    """Runs functions in a process of its own. After a crash or a timeout it is closed."""

    def __init__(
        self, threads: int, limits: Limits, device: str = "cpu", environment: Mapping[str, str] | None = None
    ) -> None:
        start_server()
        self.timeout_s = limits.timeout_s
        self.closed = False
        self._paused_at: float | None = None
        # The seconds of the timeout that the current job has left. It is None between jobs.
        self._timeout_left_s: float | None = None
        context: Any = multiprocessing.get_context(system.START_METHOD)
        # Two doubles in shared memory say for how many seconds and how often the worker was paused, so that the worker
        # can leave the pauses out of its times. Workers are paused only on Linux and on the CPU. On other systems a
        # paused worker could outlive its parent, and an accelerator's driver may need the worker's threads.
        self._pause_totals = context.RawArray("d", 2) if system.IS_LINUX and device == "cpu" else None
        self._connection, worker_end = context.Pipe()
        arguments = (_preload, environment or {}, worker_end, threads, limits, device, self._pause_totals)
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        worker_end.close()

    def call(self, job: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        """Run a function in the worker, and return its result. If it fails, this raises a CaseFailure."""
        return cast(Result, self._run(None, (job, args, kwargs)))

    def run_for(self, seconds: float | None, job: Callable[..., Result], *args: Any) -> Result | None:
        """Start or continue a job, and pause the worker after a slice of `seconds`, or when the job ends.

        Returns the job's result, or None if the job has not ended. With None for `seconds`, the job runs to its end.
        """
        reply: Result | None = self._run(seconds, (job, args, {}))
        self.pause()
        return reply

    def _run(self, seconds: float | None, request: object) -> Any:
        """Let a job, sent as (function, args, kwargs), run for `seconds`. Returns its result, or None if unfinished."""
        try:
            self._resume()
            # A job that is only being continued has been sent already.
            if self._timeout_left_s is None:
                self._connection.send(request)
                self._timeout_left_s = self.timeout_s
            has_answered = self._answers_within(self.timeout_s if seconds is None else seconds)
            slice_end = time.perf_counter()
            # If a sleeping worker were paused, its sleep would elapse during the pause, and be missing from its time.
            # So a worker that waits (the states S and D) is left to wake up first.
            while not has_answered and (seconds is None or self._state() in "SD"):
                if seconds and time.perf_counter() - slice_end > _LONGEST_SLEEP_IN_A_SLICE_S:
                    self.close()
                    raise CaseFailure("error", "It waits for something that a paused worker may hold.")
                has_answered = self._answers_within(_ASLEEP_POLL_S)
            if not has_answered:
                return None
            reply = self._connection.recv()
            self._timeout_left_s = None
        except (EOFError, OSError):
            raise self._failure_from_exit() from None
        if isinstance(reply, CaseFailure):
            # A failure such as running out of memory leaves the worker unfit for further jobs.
            if reply.ends_worker:
                self.close()
            raise reply
        return reply

    def _answers_within(self, seconds: float) -> bool:
        """Wait up to `seconds` for a reply. Raises if the worker has died, or if the job's timeout has run out."""
        assert self._timeout_left_s is not None
        start = time.perf_counter()
        ready = wait([self._connection, self._process.sentinel], min(seconds, self._timeout_left_s))
        self._timeout_left_s -= time.perf_counter() - start
        if ready and self._connection not in ready:
            raise EOFError
        if not ready and self._timeout_left_s <= 0:
            self.close()
            raise CaseFailure("timeout", f"No answer within {self.timeout_s:g} s. Raise --timeout.")
        return bool(ready)

    def _state(self) -> str:
        """Linux's letter for the main thread's state: R if it runs or is ready to, S or D if it waits, T if paused."""
        with contextlib.suppress(OSError):
            # The file reads "PID (NAME) STATE ...", and the name may itself contain parentheses.
            _, _, after_name = Path(f"/proc/{self._process.pid}/stat").read_bytes().rpartition(b") ")
            return chr(after_name[0])
        return "gone"

    def cpu_s(self) -> float:
        """The processor time that the worker has used so far, with the processes that its model started."""
        total = 0.0
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(self._process.pid)
            for process in (worker, *worker.children(recursive=True)):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
        return total

    def pause(self) -> bool:
        """Stop the worker until the next call, so that it takes no time from others. Returns whether it is paused."""
        if self._pause_totals is not None and self._paused_at is None and not self.closed:
            self._paused_at = time.perf_counter()
            system.signal_worker(self._process.pid, signal.SIGSTOP)
            # A process needs a core to act on the signal. If the next worker started now, this one would queue behind
            # it. So this waits while the worker is still running (R) or asleep (S).
            while self._state() in "RS" and time.perf_counter() < self._paused_at + _LONGEST_STOPPING_S:
                time.sleep(_STOPPING_POLL_S)
        return self._paused_at is not None

    def _resume(self) -> None:
        if self._pause_totals is not None and self._paused_at is not None:
            self._pause_totals[0] += time.perf_counter() - self._paused_at
            self._pause_totals[1] += 1
            self._paused_at = None
            system.signal_worker(self._process.pid, signal.SIGCONT)

    def _failure_from_exit(self) -> CaseFailure:
        """Close a worker that has died, and explain its death from its exit code."""
        self._process.join(_LONGEST_EXIT_S)
        code = self._process.exitcode
        self.close()
        if code is None:
            # The process is still running, so there is no exit status to report.
            return CaseFailure("error", "The worker closed its connection without exiting.")
        if system.was_killed(code):
            return CaseFailure(
                "out-of-memory",
                "The worker was killed, as the system does when memory runs out. "
                "Lower --frames or --size, or measure fewer cases at once.",
            )
        ending = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return CaseFailure("error", f"The worker {ending}.")

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        system.close_worker(self._process)
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
