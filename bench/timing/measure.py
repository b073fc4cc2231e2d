"""Time a module in the caller's process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from framecost.bench.host.machine import synchroniser
from framecost.bench.records.record import Interval
from framecost.bench.records.statistics import latency
from framecost.bench.timing.sampler import Sampler
from framecost.bench.workload.call import Call, tensors_in
from framecost.bench.workload.restore import borrowed, tensors_of
from framecost.errors import InputError

_STRETCHES = 8
_STRETCH_S = 0.15
_LARGE_BLOCK_BYTES = 31 << 20


@dataclass(frozen=True)
class Latency:
    """The median time of a call, and its 95% interval for this process at this moment."""

    latency_ms: float
    interval_ms: Interval
    samples_ms: list[float] = field(repr=False)


@contextmanager
def ready_to_time(call: Call) -> Iterator[Callable[[], None]]:
    """The caller's module in eval mode and without gradients. Yields a function that waits for its devices."""
    # Freeing one large block settles glibc's thresholds as in a worker. Until then, chance decides whether
    # each call faults its pages in anew, which is a tenth of a small ResNet's time.
    torch.empty(_LARGE_BLOCK_BYTES, dtype=torch.uint8)
    inputs = tensors_in((call.args, call.kwargs))
    with borrowed(call.module, restore_values=True, inputs=inputs), torch.no_grad():
        devices = {tensor.device for tensor in (*tensors_of(call.module), *inputs)}
        if any(device.type == "meta" for device in devices):
            raise InputError("Meta tensors compute nothing, so there is nothing to time. Use a real device.")
        yield synchroniser(devices)


def measure(module: nn.Module, /, *args: Any, **kwargs: Any) -> Latency:
    """Time `module(*args, **kwargs)` in eval mode, without gradients, on torch's current threads."""
    call = Call(module, args, kwargs)
    with ready_to_time(call) as synchronise:
        sampler = Sampler(call, synchronise)
        sampler.warm_up()
        stretches = [sampler.samples_ms(_STRETCH_S) for _ in range(_STRETCHES)]
    return Latency(*latency(stretches), [sample for stretch in stretches for sample in stretch])
