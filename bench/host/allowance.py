"""The cores and memory that this process was given: by its affinity, its control groups and its Slurm job.

loky and psutil read neither a nested group's limits nor any limit on memory.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:  # no such controller, or no control groups
        return []


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those around it, in either version of control groups."""
    for _, controllers, name in (line.split(":", 2) for line in _words(_MEMBERSHIP) if line.count(":") > 1):
        if not controllers or controller in controllers.split(","):
            # A container may mount its own group as the root, and then only that folder exists.
            inside = Path(name.lstrip("/"))
            yield from (_GROUPS / (controllers and controller) / each for each in (inside, *inside.parents))


def _statistics(file: Path) -> dict[str, int]:
    words = _words(file)
    return dict(zip(words[::2], map(int, words[1::2]), strict=False))


def _slurm(variable: str) -> float:
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() and int(value) else math.inf


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """The cores that this process may use. A quota is rounded down, as one more thread would throttle them all."""
    limits = [len(allowed_cpus()), _slurm("SLURM_CPUS_PER_TASK")]
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        limits += [int(quota[0]) / int(quota[1])] if len(quota) == 2 and quota[0].isdigit() else []
    return max(1, int(min(limits)))


def throttled_s() -> float:
    """How long a quota has held this process's groups back so far."""
    counts = [_statistics(group / "cpu.stat") for group in _groups("cpu")]
    return max((c.get("throttled_usec", 0) / 1e6 + c.get("throttled_time", 0) / 1e9 for c in counts), default=0)


def memory_bytes() -> tuple[float, float]:
    """The memory that this process may have in all, and how much of that is free. Cached files count as free."""
    host = psutil.virtual_memory()
    job = min(_slurm("SLURM_MEM_PER_NODE"), _slurm("SLURM_MEM_PER_CPU") * usable_cores()) * 2**20
    amounts = [(host.total, host.available), (job, job - psutil.Process().memory_info().rss)]
    for group in _groups("memory"):
        for limit in (w for name in ("max", "high", "limit_in_bytes") for w in _words(group / f"memory.{name}")):
            used = _statistics(group / "memory.stat")
            amounts += (
                [(int(limit), int(limit) - used.get("anon", used.get("total_rss", 0)))] if limit.isdigit() else []
            )
    return min(total for total, _ in amounts), max(0, min(free for _, free in amounts))
