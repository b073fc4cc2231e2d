"""The cores and memory that this process may use, as limited by its CPU affinity, its cgroups and its Slurm job.

Linux limits containers and jobs through cgroups (control groups), in two versions whose files have different names. The
libraries loky and psutil read neither the limits of nested cgroups nor any limit on memory. So this module reads the
files itself.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def _words(file: Path) -> list[str]:
    """The words in a file. There are none if it is missing, as on a system without cgroups or without this limit."""
    try:
        return file.read_text().split()
    except OSError:
        return []


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, for a controller such as "cpu" or "memory"."""
    # Each line reads ID:CONTROLLERS:PATH. Version 2 names no controllers, since one tree of folders serves them all.
    for line in _words(_MEMBERSHIP_FILE):
        if line.count(":") < 2:
            continue
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root = _CGROUP_ROOT
        elif controller in controllers.split(","):
            root = _CGROUP_ROOT / controller
        else:
            continue
        # A container may mount its own cgroup as the root. Of these folders, only the root then exists.
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            yield root / folder


def _statistics(file: Path) -> dict[str, int]:
    """The numbers in a file whose lines read NAME NUMBER."""
    words = _words(file)
    return dict(zip(words[::2], map(int, words[1::2]), strict=False))


def _slurm_limit(variable: str) -> float:
    """The limit in one of Slurm's environment variables. It is infinite if the variable is unset or 0."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() and int(value) else math.inf


def allowed_cpus() -> set[int]:
    """The numbers of the CPUs that this process may run on. On a system without affinities, that is all of them."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    count = os.cpu_count()
    # If Python cannot tell the count, only one CPU is sure to exist.
    return {0} if count is None else set(range(count))


def usable_cores() -> int:
    """The cores that this process may use. A quota is rounded down, as using more would get all threads throttled."""
    limits = [len(allowed_cpus()), _slurm_limit("SLURM_CPUS_PER_TASK")]
    for group in _cgroup_folders("cpu"):
        # A quota is some CPU time in each period. Version 2 has both numbers in one file, and version 1 in two.
        quota = _words(group / "cpu.max")
        if not quota:
            quota = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        # Without a limit, the first word is "max" or "-1".
        if len(quota) == 2 and quota[0].isdigit():
            cpu_us, period_us = map(int, quota)
            limits.append(cpu_us / period_us)
    return max(1, int(min(limits)))


def throttled_s() -> float:
    """The seconds for which a CPU quota has paused this process so far. Of its cgroups, the longest paused counts."""
    longest_s = 0.0
    for group in _cgroup_folders("cpu"):
        statistics = _statistics(group / "cpu.stat")
        # Version 2 gives microseconds under the first name, and version 1 nanoseconds under the second.
        seconds = statistics.get("throttled_usec", 0) / 1e6 + statistics.get("throttled_time", 0) / 1e9
        longest_s = max(longest_s, seconds)
    return longest_s


def memory_bytes() -> tuple[float, float]:
    """The memory that this process may have in all, and how much of that is free. Cached files count as free."""
    host = psutil.virtual_memory()
    job_mib = min(_slurm_limit("SLURM_MEM_PER_NODE"), _slurm_limit("SLURM_MEM_PER_CPU") * usable_cores())
    job_bytes = job_mib * 2**20
    # The total and the free bytes under each limit that applies.
    amounts = [(host.total, host.available), (job_bytes, job_bytes - psutil.Process().memory_info().rss)]
    for group in _cgroup_folders("memory"):
        # Version 2 has its limits in the first two files, and calls the memory in use, without cached files, "anon".
        # Version 1 has its limit in the last file, and calls that memory "total_rss".
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            for limit in filter(str.isdigit, _words(group / name)):
                statistics = _statistics(group / "memory.stat")
                used = statistics.get("anon", statistics.get("total_rss", 0))
                amounts.append((int(limit), int(limit) - used))
    return min(total for total, _ in amounts), max(0, min(free for _, free in amounts))
