"""What torch's profiler shows of a workload's first calls: the peak of its allocations, and the kernels it ran."""

import math
import tracemalloc
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from framecost.bench.records.measurements import Timing
from framecost.bench.timing.stopwatch import Sampler, quiet_profile
from framecost.bench.workload.holdings import tensors_of

# What torch falls back on where it does not give a convolution to oneDNN.
_SLOW_KERNELS = ("aten::slow_conv", "aten::_slow_conv2d_forward")
_NOTICEABLE_SHARE = 0.1
# Python's own objects, and a stream's pictures, stay below this.
_NOTICEABLE_ARRAY_BYTES = 10e6


def _unfolds(event: Any) -> bool:
    """Whether it is a slow kernel at work. On a kernel of one tap it is a plain matrix product, and not slow."""
    return bool(event.name().startswith(_SLOW_KERNELS)) and math.prod(event.shapes()[1][2:]) > 1


def _slow_kernel(events: Sequence[Any]) -> Timing:
    def time_in(some: Sequence[Any]) -> int:
        """The time that some operators cover. They nest, so an overlap counts once."""
        total = reached = 0
        for event in some:
            total += max(0, event.end_ns() - max(reached, event.start_ns()))
            reached = max(reached, event.end_ns())
        return total

    slow = list(filter(_unfolds, events)) if torch.backends.mkldnn.is_available() else []
    share = time_in(slow) / time_in(events) if slow else 0
    if share < _NOTICEABLE_SHARE:
        return Timing()
    name = max(slow, key=lambda event: event.duration_ns()).name()
    return Timing(slow_kernel=name.removeprefix("aten::").strip("_").removesuffix("_forward"))


def inspect_first_calls(
    call: Callable[[], Any],
    module: nn.Module,
    held_bytes: int,
    most_calls: int,
    get_ready: Callable[[], None] = lambda: None,
) -> Timing:
    """Make a CPU workload's first calls, until one keeps nothing: a cache or an optimiser's state adds to the next."""
    # The profiler cannot see an earlier tensor being freed, so one that the module lets go of is taken off here.
    earlier, kept, let_go = tensors_of(module), 0, 0
    for _ in range(most_calls):
        get_ready()
        with quiet_profile(profile_memory=True, record_shapes=True) as recording:
            call()
        # Its raw events, as building torch's own tree of them takes longer than the call.
        events = sorted(cast(Any, recording.profiler).kineto_results.events(), key=lambda event: event.start_ns())
        levels = list(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=kept))
        peak, kept, held = held_bytes - let_go + max(levels), levels[-1], set(map(id, tensors_of(module)))
        let_go = sum(tensor.numel() * tensor.element_size() for tensor in earlier if id(tensor) not in held)
        if kept == levels[0]:
            break
    return _slow_kernel(events).but(peak_memory_mb=peak / 1e6, peak_memory_method="allocations")


def with_arrays(inspect_calls: Callable[[], Timing], sampler: Sampler, built_bytes: int) -> Timing:
    """Inspect the first calls, and add the memory that torch cannot see: what was built, and NumPy's arrays."""
    tracemalloc.start()
    try:
        found = inspect_calls()
        sampler.get_ready()
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
        kept_bytes = sum(trace.size for trace in arrays.traces)
        tracemalloc.clear_traces()
        sampler.call()
        passing_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    outside_bytes = built_bytes + sum(size for size in (kept_bytes, passing_bytes) if size > _NOTICEABLE_ARRAY_BYTES)
    return found.but(peak_memory_mb=(found.peak_memory_mb or 0) + outside_bytes / 1e6)
