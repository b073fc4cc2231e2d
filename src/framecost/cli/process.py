"""The command's own process: its standard streams, and the signals that stop it."""

import io
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RETRY_S = 0.05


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
    # An exception in the middle of an import can be swallowed, or come out as another, so it waits for the end.
    if frame and any("importlib._bootstrap" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame)):
        retry = threading.Timer(_RETRY_S, signal.pthread_kill, (threading.get_ident(), number))
        retry.daemon = True
        retry.start()
    else:
        raise Stopped(128 + number)


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """Turn Ctrl-C, SIGTERM and SIGHUP into `Stopped`. A signal that was ignored, as under nohup, still is."""
    heeded = [number for number in _STOPPING if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, _stop) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
