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

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MMAP_CEILING = 32 << 20
_SMALLEST_MAPPED_BLOCK = 32 << 10
_STATUS, _RESET_PEAK = Path("/proc/self/status"), Path("/proc/self/clear_refs")


def status_bytes(key: str) -> int:
    """A size that Linux gives for this process, or 0."""
    match = re.search(rf"{key}:\s+(\d+) kB", _STATUS.read_text() if _STATUS.exists() else "")
    return 1024 * int(match[1]) if match else 0


def settle_allocator() -> str:
    """Raise glibc's thresholds for returning memory to their ceiling. Returns the allocator's name.

    A long-lived process ends up there. Otherwise page faults would depend on what building happened to free.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "gnu_get_libc_version") or any(name.startswith("MALLOC_") for name in os.environ):
        return "the system's"
    libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_CEILING)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MMAP_CEILING)
    preloaded = re.search(r"(tc|je|mi)malloc", os.environ.get("LD_PRELOAD", ""))
    return preloaded[0] if preloaded else "glibc, settled"


def keep_pages() -> bool:
    """Have glibc reuse freed memory, however large, and never fault it in again. Returns whether it could."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "gnu_get_libc_version") or "malloc" in os.environ.get("LD_PRELOAD", ""):
        return False
    return bool(libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, -1))


def give_memory_back() -> str:
    """Have glibc return every block but the smallest when it is freed. Returns the allocator's name.

    This is slow, but the process's size is then the memory in use, without the gaps that a heap leaves.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "gnu_get_libc_version"):
        libc.mallopt(_M_MMAP_THRESHOLD, _SMALLEST_MAPPED_BLOCK)
        _return_freed_memory()
    return "the system's"


def _return_freed_memory() -> None:
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def warm_libraries() -> None:
    """Start the thread pools and take the scratch space that are no part of any model."""
    image = torch.ones(2, 8, 64, 64)
    torch.nn.functional.conv2d(image, torch.ones(8, 8, 3, 3)).relu().matmul(image[..., :62, :])


@contextlib.contextmanager
def growth_without_imports() -> Iterator[Callable[[], int]]:
    """Gives a function for how much this process has grown, other than by imports."""
    bootstrap = sys.modules["importlib._bootstrap"]
    load, libraries_bytes = bootstrap._find_and_load, 0

    def metered_load(name: str, *args: Any) -> Any:
        nonlocal libraries_bytes
        others_bytes, before = libraries_bytes, status_bytes("RssAnon")
        module = load(name, *args)
        libraries_bytes = others_bytes + status_bytes("RssAnon") - before
        return module

    def grown_bytes() -> int:
        gc.collect()
        _return_freed_memory()
        return status_bytes("RssAnon") - start - libraries_bytes

    start = status_bytes("RssAnon")
    # Python has a hook for the start of an import and none for its end, so importlib's own function is wrapped.
    with patch.object(bootstrap, "_find_and_load", metered_load):
        yield grown_bytes


class ResidentMeter:
    """Follows the resident peak of a worker whose model has just been built.

    The idle level is the process's size less `held_bytes`, the model's own tensors, so that libraries do not count.
    """

    def __init__(self, held_bytes: int) -> None:
        self.forget_peak()
        self.idle: int = (status_bytes("RssAnon") or psutil.Process().memory_info().rss) - held_bytes

    def forget_peak(self) -> None:
        gc.collect()
        _return_freed_memory()
        # Without these files, as on macOS or in gVisor, the peak includes that of building the model.
        with contextlib.suppress(OSError):
            _RESET_PEAK.write_text("5")

    def peak_mb(self, spare_bytes: int = 0) -> float:
        """The peak above the idle level, without the harness's own `spare_bytes`."""
        # Library code is paged in as a forked worker first runs it, and is no part of a model either.
        peak = status_bytes("VmHWM") - status_bytes("RssFile") if status_bytes("RssAnon") else peak_resident_bytes()
        return max(0, peak - self.idle - spare_bytes) / 1e6


def limit_memory(megabytes: float, device: str) -> None:
    """Make allocations past the limit fail, which is cleaner than the system killing a process of its choice."""
    DEVICES[device].limit_memory(megabytes * 1e6)
    if not DEVICES[device].is_accelerator and status_bytes("VmData"):
        # Thread stacks count as data, and a thread that cannot start aborts the process.
        warm_libraries()
        limit_data_bytes(status_bytes("VmData") + int(megabytes * 1e6))


def volunteer_for_the_oom_killer() -> None:
    """Have the system take this process, and not the sweep, if memory runs out all the same."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
