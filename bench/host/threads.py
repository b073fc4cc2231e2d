"""Which of this process's threads do its work, and which cores they run on. Outside Linux none are known."""

import os
from contextlib import suppress
from pathlib import Path

# Of the busiest thread's time.
_BUSY_SHARE = 0.05


def cpu_by_thread() -> dict[int, int]:
    """The nanoseconds that each thread has run for."""
    found = {}
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # it has just ended
            found[int(file.parent.name)] = int(file.read_text().split()[0])
    return found


def busiest_since(before: dict[int, int]) -> list[int]:
    """The threads that have done a fair part of the work since that reading, oldest first."""
    used = {thread: ns - before.get(thread, 0) for thread, ns in cpu_by_thread().items()}
    return sorted(thread for thread, ns in used.items() if ns > _BUSY_SHARE * max(used.values()))


def pin(threads: list[int], cores: set[int], first: int | None) -> None:
    """Give each thread a core of its own, counting from the `first`, or with None set them free.

    The cores of a shared machine run at different speeds, and a thread that is continued often changes cores. This is
    only done where it cannot slow the threads: two among more cores might get twins that share one, and a larger pool
    may start threads anew, which would all inherit one core.
    """
    is_harmless = len(threads) == 1 or len(threads) == len(cores) == 2
    for number, thread in enumerate(threads if is_harmless else ()):
        with suppress(OSError):  # it has ended
            os.sched_setaffinity(thread, cores if first is None else {sorted(cores)[(first + number) % len(cores)]})
