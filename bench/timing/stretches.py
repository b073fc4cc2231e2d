"""Time the stretches of one call: the runs of work between the starts and ends of its innermost layers."""

import hashlib
import time
import timeit
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from framecost.bench.counting.movement import is_dense
from framecost.bench.host.devices import Device

Forward = Callable[..., Any]


def _marked(forward: Forward, read: Callable[[], Any], keep: Callable[[Any], None]) -> Forward:
    @wraps(forward)
    def marked(*args: Any, **kwargs: Any) -> Any:
        keep(read())
        result = forward(*args, **kwargs)
        keep(read())
        return result

    return marked


class Marks:
    """Takes a reading at the start and the end of a call, and of each innermost layer in it.

    It stands in for the layers' `forward`, since hooks are slower and switch off torch's fused transformer layers.
    """

    def __init__(self, module: nn.Module, read: Callable[[], Any]) -> None:
        self._read = read
        self._readings: list[Any] = []
        innermost = (layer for layer in module.modules() if next(layer.children(), None) is None)
        self._layers = [
            (vars(layer), vars(layer).get("forward"), _marked(layer.forward, read, self._readings.append))
            for layer in innermost
            if not isinstance(layer, torch.jit.ScriptModule)
        ]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        for attributes, _, marked in self._layers:
            attributes["forward"] = marked
        try:
            yield
        finally:
            for attributes, own, _ in self._layers:
                del attributes["forward"]
                attributes.update({"forward": own} if own else {})

    def around(self, call: Callable[[], Any]) -> list[Any]:
        """Make the call, and return its readings in order."""
        self._readings[:] = [self._read()]
        call()
        return [*self._readings, self._read()]


def _form(value: Any) -> Any:
    if isinstance(value, Tensor):
        if not is_dense(value):
            # The shape of a sparse tensor does not say how much work it is, so it matches nothing.
            return uuid.uuid4()
        return value.dtype, value.shape, "packed" if value.is_mkldnn else value.stride()
    if isinstance(value, list | tuple):
        return [_form(item) for item in value]
    # A scalar operand, such as a scale, does not change the work.
    return None if isinstance(value, float) else value


def work_of(operator: str, given: dict[str, Any]) -> str:
    """What decides an operator's work: its name, its settings, and its operands' types, shapes and strides."""
    return repr((operator, _form(list(given.values()))))


def signatures(work: list[str], cuts: list[int]) -> list[str]:
    """A digest of the work between each two cuts. It is empty for a stretch that runs no operator."""
    stretches = ("".join(work[start:end]) for start, end in pairwise(cuts))
    return [each and hashlib.sha256(each.encode()).hexdigest()[:16] for each in stretches]


class HostClock:
    """Reads the host's clock. `cost_ms` is what one reading adds to a call."""

    def __init__(self, read: Callable[[], float] = time.perf_counter) -> None:
        self.read = read

        def idle(operand: None) -> None:
            pass

        def best_ms(forward: Forward) -> float:
            return min(timeit.repeat(lambda: forward(None), number=100, repeat=5)) * 10

        self.cost_ms: float | None = max(0, best_ms(_marked(idle, self.read, [].append)) - best_ms(idle)) / 2

    def stretches_ms(self, readings: list[Any]) -> NDArray[np.float64]:
        return np.asarray(1000 * np.diff(readings) - (self.cost_ms or 0)).clip(0)


class EventClock:
    """Queues events on the device, so that no reading waits for it. This has not run on real hardware."""

    # An event delays the host's launches, and the device only if it is waiting for them.
    cost_ms: float | None = None

    def __init__(self, device: Device) -> None:
        self.read = device.event

    def stretches_ms(self, readings: list[Any]) -> NDArray[np.float64]:
        readings[-1].synchronize()
        return np.array([start.elapsed_time(end) for start, end in pairwise(readings)])
