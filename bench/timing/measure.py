"""Time a module in the caller's process."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from framecost.bench.records.measurements import Interval
from framecost.bench.records.statistics import latency
from framecost.bench.timing.later_calls import check_own_module, require_equal_work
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
    require_equal_work(check_own_module(Call(module, args, kwargs)))
    with lent(Call(module, args, kwargs)) as timeable:
        timeable.warm_up()
        stretches = []
        for _ in range(_STRETCHES):
            timeable.check_work()
            stretches.append(timeable.sampler.samples_ms(_STRETCH_S))
        require_equal_work(timeable.setup())
    return Latency(*latency(stretches), [sample for stretch in stretches for sample in stretch])
