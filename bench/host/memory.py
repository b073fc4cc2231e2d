"""A process's memory: its allocator, its limit and its peak."""

import contextlib
import ctypes
import gc
import os
import re
import resource
import sys
from pathlib import Path

import psutil
import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MMAP_CEILING = 32 << 20


def status_bytes(key: str) -> int:
    match = re.search(rf"{key}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(match[1]) if match else 0


def page_faults() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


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


def _return_freed_memory() -> None:
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def warm_libraries() -> None:
    """Start the thread pools and take the scratch space that are no part of any model."""
    image = torch.ones(2, 8, 64, 64)
    torch.nn.functional.conv2d(image, torch.ones(8, 8, 3, 3)).relu().matmul(image[..., :62, :])


class MemoryMeter:
    """Follows the peak memory of a worker whose model has just been built.

    The idle level is the process's size less `held_bytes`, the model's own tensors, so that libraries do not count.
    """

    def __init__(self, device: str, held_bytes: int) -> None:
        self.device = device
        gc.collect()
        _return_freed_memory()
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        if sys.platform == "linux":
            Path("/proc/self/clear_refs").write_text("5")
        resident = status_bytes("RssAnon") if sys.platform == "linux" else psutil.Process().memory_info().rss
        self.idle: int = resident - (held_bytes if device == "cpu" else 0)

    def device_mb(self) -> float:
        return (
            torch.cuda.max_memory_allocated() if self.device == "cuda" else torch.mps.driver_allocated_memory()
        ) / 1e6

    def resident_mb(self) -> float:
        if sys.platform == "linux":
            # Library code is paged in as a forked worker first runs it, and is no part of a model either.
            return max(0, status_bytes("VmHWM") - status_bytes("RssFile") - self.idle) / 1e6
        return float(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - self.idle) / 1e6


def limit_memory(megabytes: float, device: str) -> None:
    """Make allocations past the limit fail, which is cleaner than the system killing a process of its choice."""
    if device == "cuda":
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, megabytes * 1e6 / total))
    elif sys.platform == "linux":
        # Thread stacks count as data, and a thread that cannot start aborts the process.
        warm_libraries()
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        wanted = status_bytes("VmData") + int(megabytes * 1e6)
        resource.setrlimit(resource.RLIMIT_DATA, (wanted if hard < 0 else min(wanted, hard), hard))


def volunteer_for_the_oom_killer() -> None:
    """Have the system take this process, and not the sweep, if memory runs out all the same."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
