"""Read the time in which a GPU is at work from the kernels in a trace of torch's profiler.

A "trace" here is the profiler's list of timed events.
This has been tested on stored traces and on traces that the tests make up, and has not run on a GPU.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch.profiler import profile

from framecost.bench.counting.formulas import MOVEMENT_FORMULAS
from framecost.bench.timing.stopwatch import Sampler, quiet_profile

# An event of Chrome's trace format. Its start `ts` and its duration `dur` are in microseconds. `cat` is its category,
# which is "cpu_op" for one of torch's operators, and `tid` is its thread.
Event = Mapping[str, Any]
# The categories of events that run on the GPU.
_COPIES = ("gpu_memcpy", "gpu_memset")
_ON_THE_GPU = ("kernel", *_COPIES)
# The categories of the host's calls that launch them.
_LAUNCHES = ("cuda_runtime", "cuda_driver")
# This many calls are traced, and the median one is reported.
_TRACED_CALLS = 3


class NoKernels(Exception):
    """The profiler saw no work on the GPU, as when its tracing library, CUPTI, is not allowed to run."""


@dataclass(frozen=True)
class KernelTimes:
    """How long the GPU was at work during one call."""

    # The time in which at least one kernel or copy was running.
    device_ms: float
    # The same, for only the copies and the kernels that just move data.
    movement_ms: float


def chrome_trace(recording: profile) -> dict[str, Any]:
    with TemporaryDirectory(prefix="framecost-") as scratch:
        recording.export_chrome_trace(f"{scratch}/trace.json")
        trace: dict[str, Any] = json.loads(Path(scratch, "trace.json").read_bytes())
    return trace


def _covered_ms(events: Iterable[Event]) -> float:
    """The time in which at least one of the events ran. Kernels on several CUDA streams overlap, which counts once."""
    total_us = 0.0
    reached_us = float("-inf")
    for event in sorted(events, key=lambda event: event["ts"]):
        end_us = event["ts"] + event["dur"]
        total_us += max(0, end_us - max(reached_us, event["ts"]))
        reached_us = max(reached_us, end_us)
    return total_us / 1000


def _launches_that_move_data(events: Sequence[Event]) -> set[int]:
    """The correlation numbers of the launches made inside an operator that only moves data.

    A kernel has the same correlation number as the call that launched it.
    """
    by_thread = defaultdict(list)
    for event in events:
        # The keys of MOVEMENT_FORMULAS name the operators that only fill, copy or rearrange data.
        is_mover = event.get("cat") == "cpu_op" and event["name"] in MOVEMENT_FORMULAS
        if is_mover or event.get("cat") in _LAUNCHES:
            by_thread[event["tid"]].append(event)
    numbers = set()
    for thread in by_thread.values():
        moving_until_us = float("-inf")
        # An operator and its launch may start in the same microsecond, and then the longer one comes first.
        for event in sorted(thread, key=lambda event: (event["ts"], -event["dur"])):
            if event["cat"] == "cpu_op":
                moving_until_us = max(moving_until_us, event["ts"] + event["dur"])
            elif event["ts"] < moving_until_us:
                numbers.add(event["args"]["correlation"])
    return numbers


def kernel_times(events: Sequence[Event]) -> KernelTimes:
    """The times of one call, from the events of its trace."""
    on_gpu = [event for event in events if event.get("cat") in _ON_THE_GPU]
    if not on_gpu:
        raise NoKernels("The profiler saw no kernel. Check that CUPTI may run here, as under torch.profiler.")
    moving = _launches_that_move_data(events)
    movers = (event for event in on_gpu if event["cat"] in _COPIES or event["args"]["correlation"] in moving)
    return KernelTimes(_covered_ms(on_gpu), _covered_ms(movers))


def events_of_a_call(sampler: Sampler) -> list[Event]:
    """Trace one of the calls that `sampler` times."""
    # The next input is made first, so that its kernels are not in the trace.
    sampler.get_ready()
    sampler.synchronise()
    with quiet_profile(cuda=True) as recording:
        sampler.call()
        sampler.synchronise()
    events: list[Event] = chrome_trace(recording)["traceEvents"]
    return events


def read_kernel_times(sampler: Sampler) -> KernelTimes:
    """Trace a few calls, and return the times of the one with the median device time.

    The profiler stays attached and slows every later launch in this process, so no call may be timed after this.
    """
    readings = [kernel_times(events_of_a_call(sampler)) for _ in range(_TRACED_CALLS)]
    return sorted(readings, key=lambda reading: reading.device_ms)[_TRACED_CALLS // 2]
