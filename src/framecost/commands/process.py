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

# How often a command that a Python program started checks whether that program is still running.
_CALLER_POLL_S = 0.5


class Stopped(SystemExit):
    """A signal asked the command to end. As an exception, it clears workers, locks and temporary folders."""


def _prepare_standard_streams() -> None:
    """Write UTF-8 whatever the locale, and point any closed standard stream at the null device."""
    # A newly opened file gets the lowest free descriptor. If 0, 1 or 2 were closed, a results file could get that
    # number, and whatever is printed would go into it. So the null device is opened until those three are taken.
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= 2:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(descriptor, "w", closefd=False))
        stream = getattr(sys, name)
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def _raise_stopped(number: int, frame: FrameType | None) -> None:
    """Handle the signal `number` by raising `Stopped`, with the exit status that a shell gives for that signal."""

    def stop(*_: object) -> NoReturn:
        raise Stopped(128 + number)

    frames = [stack_frame for stack_frame, _ in traceback.walk_stack(frame)] if frame else []
    import_frames = [stack_frame for stack_frame in frames if "importlib._bootstrap" in stack_frame.f_code.co_filename]
    # The stack is listed from the inside out, so this is the frame that began the outermost import.
    importer = import_frames[-1].f_back if import_frames else None
    if importer is None:
        stop()
    # An exception that is raised during an import can be swallowed, or turned into another. So a trace function raises
    # it once the importing frame runs again. Python calls a frame's trace function only while a global one is set.
    importer.f_trace = stop
    sys.settrace(lambda *_: None)


def _stop_when_caller_ends(caller_pid: int) -> None:
    """Wait until this process's parent is no longer the calling program, and then stop the command."""
    while os.getppid() == caller_pid:
        time.sleep(_CALLER_POLL_S)
    os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def running_a_command() -> Iterator[None]:
    """Turn Ctrl-C, SIGTERM and SIGHUP into `Stopped`, and a failing disk into an error for the user.

    A signal that was ignored when the command started, as SIGHUP is under nohup, stays ignored.
    """
    _prepare_standard_streams()
    handled = [number for number in ENDING_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    old_handlers = {number: signal.signal(number, _raise_stopped) for number in handled}
    try:
        yield
    except OSError as error:
        raise InputError(f"{error}. Check the folder and the free space, then run the command again.") from None
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


def run_pickled_command(call_file: str, error_file: str, caller_pid: int) -> None:
    """Run the command that a Python program has pickled to `call_file`, and pickle any error to `error_file`.

    This is the whole program of the process that a call such as `framecost.table()` starts.
    """
    try:
        with running_a_command():
            threading.Thread(target=_stop_when_caller_ends, args=(caller_pid,), daemon=True).start()
            sys.argv, command = pickle.loads(Path(call_file).read_bytes())
            command()
    except (Failed, InputError) as error:
        Path(error_file).write_bytes(pickle.dumps(error))
