"""The command's own process: its standard streams, and the signals that stop it."""

import io
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

# The process id of a Python program that runs this command, which is to end with it.
CALLER = "FRAMECOST_CALLER"
_CALLER_POLL_S = 0.5
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopped(SystemExit):
    """A signal asked the command to end. It unwinds, so that workers, locks and temporary folders are cleared."""


def settle_streams() -> None:
    """Write UTF-8 whatever the locale, and give a closed stream somewhere to go."""
    # Or the next file to be opened would take its descriptor, and be written to by whatever prints.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(descriptor, "w", closefd=False))
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def _stop(number: int, frame: FrameType | None) -> None:
    def stop(*_: object) -> NoReturn:
        raise Stopped(128 + number)

    frames = [each for each, _ in traceback.walk_stack(frame)] if frame else []
    importers = [each.f_back for each in frames if "importlib._bootstrap" in each.f_code.co_filename]
    if not (importers and importers[-1]):
        stop()
    # An exception in the middle of an import can be swallowed, or come out as another, so it waits for the line after.
    importers[-1].f_trace = stop
    sys.settrace(lambda *_: None)


def _end_with(caller: int) -> None:
    while os.getppid() == caller:
        time.sleep(_CALLER_POLL_S)
    os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """Turn Ctrl-C, SIGTERM and SIGHUP into `Stopped`. A signal that was ignored, as under nohup, still is."""
    heeded = [number for number in _STOPPING if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, _stop) for number in heeded}
    if caller := os.environ.pop(CALLER, None):
        threading.Thread(target=_end_with, args=(int(caller),), daemon=True).start()
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
