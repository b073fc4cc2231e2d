"""Take away what Windows lacks. Tests install this as `sitecustomize`, so that it also acts in spawned workers."""

import ctypes
import errno
import multiprocessing
import os
import pathlib
import signal
import sys

# These three have a Windows side of their own, but the side that runs here needs what is taken away below.
import filelock  # noqa: F401
import portalocker  # noqa: F401
import psutil

MODULES = "fcntl resource pwd grp termios tty pty multiprocessing.forkserver multiprocessing.popen_forkserver"
FUNCTIONS = "fork forkpty killpg setsid setpgid getpgid pread pwrite getloadavg nice O_ASYNC"
SIGNALS = "SIGKILL SIGSTOP SIGCONT SIGHUP SIGUSR1 SIGUSR2 SIGALRM SIGQUIT SIGPIPE pthread_sigmask setitimer alarm"

# Windows always sets this, so getpass does not need pwd.
os.environ["USERNAME"] = "user"
for name in MODULES.split():
    sys.modules[name] = None
for name in [*FUNCTIONS.split(), *(name for name in dir(os) if name.startswith("sched_"))]:
    delattr(os, name)
for name in SIGNALS.split():
    delattr(signal, name)
for name in ("fork", "forkserver"):
    del multiprocessing.context._concrete_contexts[name]
multiprocessing.context._default_context._default_context = multiprocessing.get_context("spawn")

load_library = ctypes.CDLL.__init__


def load_named_library(self, name, *args, **kwargs):
    if name is None:
        raise TypeError("argument of type 'NoneType' is not iterable")
    load_library(self, name, *args, **kwargs)


ctypes.CDLL.__init__ = load_named_library


def without_linux_files(method):
    def checked(path, *args, **kwargs):
        if str(path).startswith(("/proc/", "/sys/", "/etc/")):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return method(path, *args, **kwargs)

    return checked


pathlib.Path.stat = without_linux_files(pathlib.Path.stat)
pathlib.Path.open = without_linux_files(pathlib.Path.open)


def keep_open_files(event, args):
    """Windows does not remove, rename or replace a file while it is open."""
    paths = {"os.remove": args[:1], "os.rename": args[:2]}.get(event)
    if paths and set(map(os.path.realpath, paths)) & {file.path for file in psutil.Process().open_files()}:
        raise PermissionError(errno.EACCES, "The file is being used by another process")


sys.addaudithook(keep_open_files)
