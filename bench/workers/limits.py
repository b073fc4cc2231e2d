"""Hold a worker to its share of memory."""

import contextlib
import resource
import sys
from pathlib import Path

import torch

from framecost.bench.timing.memory import status_bytes, warm_libraries


def limit_memory(megabytes: float, device: str) -> None:
    """Allocations past the limit fail, which is cleaner than the system killing a process of its choice."""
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
    """If memory runs out all the same, the system should take a worker and not the sweep."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
