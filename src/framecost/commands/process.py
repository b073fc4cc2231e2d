"""The command's own process: its standard streams, and the signals that stop it."""

import io
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import NoReturn

from framecost.bench.host.system import ENDING_SIGNALS
from framecost.errors import Failed, InputError

_CALLER_POLL_S = 0.5


class Stopped(SystemExit):
    """A signal asked the command to end. It unwinds, so that workers, locks and temporary folders are cleared."""


def _settle_streams() -> None:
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
def running_a_command() -> Iterator[None]:
    """Turn Ctrl-C, SIGTERM and SIGHUP into `Stopped`, and a failing disk into an error for the user.

    A signal that was ignored, as under nohup, still is.
    """
    _settle_streams()
    heeded = [number for number in ENDING_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, _stop) for number in heeded}
    try:
        yield
    except OSError as error:
        raise InputError(f"{error}. Check the folder and the free space, then run the command again.") from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def answer_a_call(call_file: str, error_file: str, caller: int) -> None:
    """Run the command that a Python program has pickled, and end with that program. An error is pickled back."""
    try:
        with running_a_command():
            threading.Thread(target=_end_with, args=(caller,), daemon=True).start()
            sys.argv, command = pickle.loads(Path(call_file).read_bytes())
            command()
    except (Failed, InputError) as error:
        Path(error_file).write_bytes(pickle.dumps(error))
