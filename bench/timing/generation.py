"""Time the tokens that a video-language model generates after its first."""

from collections.abc import Iterator
from functools import partial

from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Generated
from framecost.bench.timing.first_calls import inspect_first_calls
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.timing.stopwatch import Sampler
from framecost.models.outside.video_language import Cache, VideoLanguage


def time_tokens(case: Case) -> Generated:
    """Generate the case's tokens in this worker. Returns their mean time, and the peak memory at the last of them."""
    ready = ReadyWorkload.built(case)
    module, inputs, device = ready.workload.module, ready.workload.plain.kwargs, ready.device
    assert isinstance(module, VideoLanguage)
    workspace_bytes = device.take_workspaces()

    def take(steps: Iterator[Cache], count: int) -> None:
        for _ in range(count):
            next(steps)

    # A first answer chooses the kernels and grows the heap.
    take(module.generating(**inputs), 3)
    take(steps := module.generating(**inputs), 1)
    device.reset_peak()
    sampler = Sampler(partial(take, steps, 1), ready.synchronise)
    sampler.block = case.new_tokens or 1
    found = Generated(token_ms=sampler.samples_ms(0)[0])
    if device.is_accelerator:
        return found.but(token_memory_mb=(device.peak_bytes() - workspace_bytes) / 1e6)
    # Each step allocates the cache anew, so the profiler sees all of it in the second.
    seen = inspect_first_calls(partial(take, steps, 2), module, ready.workload.held_bytes(), 1)
    return found.but(token_memory_mb=seen.peak_memory_mb)
