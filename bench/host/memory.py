"""A process's memory: its allocator, its limit and its peak."""

import contextlib
import ctypes
import gc
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch

from framecost.bench.host.devices import DEVICES
from framecost.bench.host.system import limit_data_bytes, peak_resident_bytes

# Parameters of glibc's mallopt, from malloc.h. Free memory beyond the trim threshold goes back to the system. A block
# above the mmap threshold is mapped on its own, and so goes back when it is freed. M_MMAP_MAX is the most blocks
# that may be mapped in that way at once.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
# glibc raises its mmap threshold whenever a larger block is freed, up to 32 MiB.
_MMAP_CEILING = 32 << 20
# While memory is measured, the mmap threshold is lowered to 32 KiB, so that nearly all freed memory goes back at once.
_SMALLEST_MAPPED_BLOCK = 32 << 10
_PROCESSES_FOLDER = Path("/proc")


def status_bytes(key: str, pid: int | str = "self") -> int:
    """One of the sizes in Linux's /proc/PID/status, or 0 on a system that does not give it.

    Of the resident memory, RssAnon is the process's own data, RssFile is mapped files such as libraries, and VmHWM is
    the peak. VmData is all the data that the process has reserved.
    """
    file = _PROCESSES_FOLDER / f"{pid}/status"
    match = re.search(rf"{key}:\s+(\d+) kB", file.read_text() if file.exists() else "")
    return 1024 * int(match[1]) if match else 0


def reset_resident_peak(pid: int | str = "self") -> None:
    """Make Linux forget a process's resident peak so far. macOS and the sandbox gVisor cannot."""
    with contextlib.suppress(OSError):
        (_PROCESSES_FOLDER / f"{pid}/clear_refs").write_text("5")


def private_peak_mb(pid: int) -> float:
    """Another process's resident peak without the libraries' code, which processes share.

    A system that does not tell the two apart gives the whole resident size at this moment.
    """
    if status_bytes("RssAnon", pid) == 0:
        return float(psutil.Process(pid).memory_info().rss / 1e6)
    return (status_bytes("VmHWM", pid) - status_bytes("RssFile", pid)) / 1e6


def settle_allocator() -> str:
    """Raise glibc's thresholds for returning memory to their highest usual values. Returns the allocator's name.

    glibc raises them by itself as large blocks are freed, so a long-running program ends up with these values. If they
    were left alone, a model's page faults would depend on which blocks happened to be freed while it was built.
    """
    libc = ctypes.CDLL(None)
    # Another C library, or one that the user has tuned through MALLOC_ variables, is left as it is.
    if not hasattr(libc, "gnu_get_libc_version") or any(name.startswith("MALLOC_") for name in os.environ):
        return "the system's"
    libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_CEILING)
    # glibc itself keeps the trim threshold at twice the mmap threshold.
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MMAP_CEILING)
    # The user may have replaced the allocator with tcmalloc, jemalloc or mimalloc.
    preloaded = re.search(r"(tc|je|mi)malloc", os.environ.get("LD_PRELOAD", ""))
    return preloaded[0] if preloaded else "glibc, settled"


def keep_pages() -> bool:
    """Make glibc keep all freed memory for reuse, so that a page faults only once. Returns whether it could."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "gnu_get_libc_version") or "malloc" in os.environ.get("LD_PRELOAD", ""):
        return False
    # No block is mapped on its own, and a threshold of -1 turns trimming off.
    return bool(libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, -1))


def give_memory_back() -> str:
    """Have glibc give each freed block of 32 KiB or more back to the system. Returns the allocator's name.

    This is slow, but the process's size is then the memory in use, without the gaps that a heap leaves.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "gnu_get_libc_version"):
        libc.mallopt(_M_MMAP_THRESHOLD, _SMALLEST_MAPPED_BLOCK)
        _return_freed_memory()
    return "the system's"


def _return_freed_memory() -> None:
    """Have glibc give the free pages of its heap back to the system."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def warm_libraries() -> None:
    """Run a few operators, so that torch's thread pools and scratch space exist before a model's memory is measured."""
    image = torch.ones(2, 8, 64, 64)
    torch.nn.functional.conv2d(image, torch.ones(8, 8, 3, 3)).relu().matmul(image[..., :62, :])


@contextlib.contextmanager
def growth_without_imports() -> Iterator[Callable[[], int]]:
    """Yield a function that gives this process's growth in bytes since the `with` began, not counting imports."""
    bootstrap = sys.modules["importlib._bootstrap"]
    load = bootstrap._find_and_load
    imports_bytes = 0

    def metered_load(name: str, *args: Any) -> Any:
        nonlocal imports_bytes
        # The growth during this import includes that of the imports nested in it, so it replaces what they added.
        earlier_imports_bytes = imports_bytes
        before = status_bytes("RssAnon")
        module = load(name, *args)
        imports_bytes = earlier_imports_bytes + status_bytes("RssAnon") - before
        return module

    def grown_bytes() -> int:
        gc.collect()
        _return_freed_memory()
        return status_bytes("RssAnon") - start - imports_bytes

    start = status_bytes("RssAnon")
    # Python has a hook for the start of an import and none for its end, so importlib's own function is wrapped.
    with patch.object(bootstrap, "_find_and_load", metered_load):
        yield grown_bytes


class ResidentMeter:
    """Measures the peak resident memory of a worker whose model has just been built.

    The peak is given above the idle level, which is the process's size less `held_bytes`, the model's own tensors. So
    the model's tensors count, and the libraries do not.
    """

    def __init__(self, held_bytes: int) -> None:
        self.forget_peak()
        size_bytes = status_bytes("RssAnon")
        if size_bytes == 0:
            # This system does not give RssAnon, so the whole resident size is used, with the libraries' code.
            size_bytes = psutil.Process().memory_info().rss
        self.idle_bytes: int = size_bytes - held_bytes

    def forget_peak(self) -> None:
        gc.collect()
        _return_freed_memory()
        # Where the peak cannot be reset, it includes that of building the model.
        reset_resident_peak()

    def peak_mb(self, spare_bytes: int = 0) -> float:
        """The peak above the idle level, less `spare_bytes` that the harness holds, such as copies of the input."""
        # A library's code becomes resident when a worker first runs it. It is no part of a model, so it is subtracted.
        peak = status_bytes("VmHWM") - status_bytes("RssFile") if status_bytes("RssAnon") else peak_resident_bytes()
        return max(0, peak - self.idle_bytes - spare_bytes) / 1e6


def limit_memory(megabytes: float, device: str) -> None:
    """Make allocations past the limit fail, which is cleaner than the system killing a process of its choice."""
    # This limits a GPU's own memory. The CPU's limit is set below, on the process's data.
    DEVICES[device].limit_memory(megabytes * 1e6)
    if not DEVICES[device].is_accelerator and status_bytes("VmData"):
        # Threads' stacks count towards the limit, and a thread that cannot start aborts the process. So torch's threads
        # are started before the limit is set.
        warm_libraries()
        limit_data_bytes(status_bytes("VmData") + int(megabytes * 1e6))


def volunteer_for_the_oom_killer() -> None:
    """If memory runs out despite the limit, have Linux kill this worker first, and not the command that started it."""
    with contextlib.suppress(OSError):
        # 1000 is the highest score, and the process with the highest score is killed first.
        Path("/proc/self/oom_score_adj").write_text("1000")
