"""What torch's profiler shows of a workload's first calls: the peak of its allocations, and the kernels it ran.

The findings are returned in a `Timing`, the part of a record that also holds the memory that was measured.
"""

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
from framecost.bench.workload.holdings import stored_tensors_of

# The kernels that torch falls back on where it does not give a convolution to oneDNN, its fast library for CPUs.
_SLOW_KERNELS = ("aten::slow_conv", "aten::_slow_conv2d_forward")
# A row is marked if slow kernels took this share of a call.
_NOTICEABLE_SHARE = 0.1
# Less than this in arrays is not counted, since Python's own objects and a stream's pictures can come to as much.
_NOTICEABLE_ARRAY_BYTES = 10e6


def _is_slow_kernel(event: Any) -> bool:
    """Whether a profiler event is torch's own convolution. With a 1 x 1 weight that is a matrix product, and fast."""
    if not event.name().startswith(_SLOW_KERNELS):
        return False
    # The second argument is the weight, whose first two axes are channels.
    kernel_size = event.shapes()[1][2:]
    return bool(math.prod(kernel_size) > 1)


def _slow_kernel(events: Sequence[Any]) -> Timing:
    """Name the slow kernel, if it took a noticeable share of the time. `events` must be in order of their start."""

    def time_in(operators: Sequence[Any]) -> int:
        """The nanoseconds that some operators cover. Operators call each other, and an overlap counts once."""
        total = 0
        reached = 0
        for event in operators:
            total += max(0, event.end_ns() - max(reached, event.start_ns()))
            reached = max(reached, event.end_ns())
        return total

    slow = list(filter(_is_slow_kernel, events)) if torch.backends.mkldnn.is_available() else []
    share = time_in(slow) / time_in(events) if slow else 0
    if share < _NOTICEABLE_SHARE:
        return Timing()
    name = max(slow, key=lambda event: event.duration_ns()).name()
    return Timing(slow_kernel=name.removeprefix("aten::").strip("_").removesuffix("_forward"))


def _storage_sizes(module: nn.Module) -> dict[torch.UntypedStorage, int]:
    """Map the storage of each of the module's tensors to that tensor's bytes.

    A layer may give a weight other storage and keep the tensor, as one that repacks or casts it in its call does.
    """
    strided = (tensor for tensor in stored_tensors_of(module) if tensor.layout == torch.strided)
    return {tensor.untyped_storage(): tensor.numel() * tensor.element_size() for tensor in strided}


def inspect_first_calls(
    call: Callable[[], Any],
    module: nn.Module,
    held_bytes: int,
    most_calls: int,
    get_ready: Callable[[], None] = lambda: None,
) -> Timing:
    """Read the peak memory and any slow kernel from a CPU workload's first calls.

    Memory that one call keeps, such as a cache or an optimiser's state, adds to the next call's peak. So the calls go
    on until one keeps nothing. `held_bytes` are the weights and inputs, which were allocated before. `get_ready` runs
    before each call, outside the profiler.
    """
    first_storages = _storage_sizes(module)
    kept_bytes = 0
    # The profiler does not see an older tensor being freed, so those that the module drops are subtracted here.
    dropped_bytes = 0
    for _ in range(most_calls):
        get_ready()
        with quiet_profile(profile_memory=True, record_shapes=True) as recording:
            call()
        # These are the raw events, because torch takes longer to build its tree of them than the call takes.
        events = sorted(cast(Any, recording.profiler).kineto_results.events(), key=lambda event: event.start_ns())
        # A "[memory]" event is an allocation, or with a negative size a release.
        allocations = (event.nbytes() for event in events if event.name() == "[memory]")
        bytes_in_use = list(accumulate(allocations, initial=kept_bytes))
        peak_bytes = held_bytes - dropped_bytes + max(bytes_in_use)
        # Only ids are kept here, so that the next call can free these storages.
        still_held = set(map(id, _storage_sizes(module)))
        dropped_bytes = sum(size for storage, size in first_storages.items() if id(storage) not in still_held)
        if bytes_in_use[-1] == kept_bytes:
            break
        kept_bytes = bytes_in_use[-1]
    # The record also says by which method the peak was found.
    return _slow_kernel(events).but(peak_memory_mb=peak_bytes / 1e6, peak_memory_method="allocations")


def with_memory_outside_torch(inspect_calls: Callable[[], Timing], sampler: Sampler, built_bytes: int) -> Timing:
    """Inspect the first calls, and add the memory that torch cannot see.

    That is `built_bytes`, which building the model took outside torch, the NumPy arrays that the calls keep, and the
    most that Python and NumPy allocate during one further call. `sampler` holds that `call`, and its `get_ready` does
    any preparation that is no part of it.
    """
    tracemalloc.start()
    try:
        found = inspect_calls()
        sampler.get_ready()
        only_numpy = tracemalloc.DomainFilter(inclusive=True, domain=np.lib.tracemalloc_domain)
        arrays = tracemalloc.take_snapshot().filter_traces([only_numpy])
        kept_bytes = sum(allocation.size for allocation in arrays.traces)
        tracemalloc.clear_traces()
        sampler.call()
        _, call_peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    outside_bytes = built_bytes + sum(size for size in (kept_bytes, call_peak_bytes) if size > _NOTICEABLE_ARRAY_BYTES)
    assert found.peak_memory_mb is not None
    return found.but(peak_memory_mb=found.peak_memory_mb + outside_bytes / 1e6)
