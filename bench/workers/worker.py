"""A worker process, as its parent sees it."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing import forkserver, resource_tracker, util
from multiprocessing.connection import wait
from typing import Any, ParamSpec, Self, TypeVar, cast
from unittest.mock import patch

from framecost.bench.records.measurements import Outcome, Status
from framecost.limits import DEFAULT_TIMEOUT_S

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_LONGEST_SOCKET_FOLDER = 60
ZOOS = {"torchvision:": "torchvision", "timm:": "timm", "hf:": "transformers.modeling_utils"}


class CaseFailure(Exception):
    """A case could not be run. `bad_input` tells a request that the user must change from a run that went wrong."""

    def __init__(self, status: Status, cause: str, bad_input: bool = False) -> None:
        super().__init__(status, cause, bad_input)
        self.status, self.cause, self.bad_input = status, cause, bad_input
        self.ends_worker = status == "out-of-memory"

    def outcome(self) -> Outcome:
        return Outcome(status=self.status, error=self.cause)


@dataclass(frozen=True)
class Limits:
    """What a worker may take: seconds for each step of a case, and memory, by default most of what is free."""

    timeout_s: float = DEFAULT_TIMEOUT_S
    memory_mb: float | None = None


def _folder_for_sockets() -> str:
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) <= _LONGEST_SOCKET_FOLDER else "/tmp"


def start_server(names: Sequence[str] = (), preload: str = "framecost.bench.runs.preload") -> None:
    """Start the process that workers are forked from. It imports torch, and the zoos in `names`, once."""
    zoos = [module for prefix, module in ZOOS.items() if any(name.startswith(prefix) for name in names)]
    # On macOS, importing a zoo asks about the GPU, which a forked worker could then not use.
    multiprocessing.set_forkserver_preload(
        [f"{__package__}.no_collection", *(zoos if sys.platform != "darwin" else ()), preload]
    )
    # Workers end by being killed. The tracker frees the locks that torch.compile made, and need not say so.
    with patch.dict(os.environ, PYTHONWARNINGS="ignore"):
        resource_tracker.ensure_running()
    # The server's socket goes in a temporary folder, and a socket's path is limited to about 100 bytes.
    with patch.object(tempfile, "tempdir", _folder_for_sockets()):
        util.get_temp_dir()
    # The server inherits the mask, so Ctrl-C during its imports cannot make it print a traceback.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _serve(*args: Any) -> None:
    # Imported here so that a parent can start the server before it spends seconds on torch itself.
    from framecost.bench.workers.serving import serve

    serve(*args)


class Worker:
    """Runs functions in a process of its own. After a crash or a timeout it is closed."""

    def __init__(self, threads: int, limits: Limits, device: str = "cpu") -> None:
        start_server()
        self.timeout_s = limits.timeout_s
        self.closed = self._paused = False
        # Elsewhere a stopped worker would outlive its parent, and a device's driver may need its threads.
        self._can_pause = sys.platform == "linux" and device == "cpu"
        context = multiprocessing.get_context("forkserver")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, threads, limits, device))
        self._process.start()
        theirs.close()

    def call(self, job: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            if self._paused:
                self._paused = False
                self._signal(signal.SIGCONT)
            self._connection.send((job, args, kwargs))
            ready = wait([self._connection, self._process.sentinel], self.timeout_s)
            if not ready:
                self.close()
                raise CaseFailure("timeout", f"No answer within {self.timeout_s:g} s. Raise --timeout.")
            if self._connection not in ready:
                raise EOFError
            reply: Result | CaseFailure = self._connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(reply, CaseFailure):
            if reply.ends_worker:
                self.close()
            raise reply
        return reply

    def pause(self) -> bool:
        """Stop all its threads until the next call, so that they take no time from others. Returns whether it could."""
        self._paused = self._can_pause and not self.closed
        if self._paused:
            self._signal(signal.SIGSTOP)
        return self._paused

    def _signal(self, number: signal.Signals) -> None:
        # The worker leads a process group, which holds whatever the model started.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(cast(int, self._process.pid), number)

    def _death(self) -> CaseFailure:
        self._process.join(5)
        code = self._process.exitcode or 0
        self.close()
        if code == -signal.SIGKILL:
            return CaseFailure(
                "out-of-memory",
                "The worker was killed, as the system does when memory runs out. "
                "It may fit with --allocator system, or with fewer cases beside it.",
            )
        ending = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return CaseFailure("error", f"The worker {ending}.")

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._signal(signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
