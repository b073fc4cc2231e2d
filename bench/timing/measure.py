"""Time a module in the caller's process."""

import warnings
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from framecost.bench.records.measurements import Interval
from framecost.bench.records.statistics import latency
from framecost.bench.timing.later_calls import doubts_about
from framecost.bench.timing.ready import lent
from framecost.bench.workload.call import Call

_STRETCHES = 8
_STRETCH_S = 0.15


@dataclass(frozen=True)
class Latency:
    """The median time of a call, and its 95% interval for this process at this moment."""

    latency_ms: float
    interval_ms: Interval
    samples_ms: list[float] = field(repr=False)


def measure(module: nn.Module, /, *args: Any, **kwargs: Any) -> Latency:
    """Time `module(*args, **kwargs)` in eval mode, without gradients, on torch's current threads."""
    for doubt in doubts_about(Call(module, args, kwargs)).doubts.values():
        warnings.warn(doubt, stacklevel=2)
    with lent(Call(module, args, kwargs)) as timeable:
        timeable.warm_up()
        stretches = [timeable.sampler.samples_ms(_STRETCH_S) for _ in range(_STRETCHES)]
    return Latency(*latency(stretches), [sample for stretch in stretches for sample in stretch])
