"""One call, with a clock around each of its layers or operators. `now` waits for the device and reads the clock."""

from collections import defaultdict
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import nn

from framecost.bench.counting.dispatch import OperatorWatcher
from framecost.bench.profiling.scopes import following_layers


class _OperatorClock(OperatorWatcher):
    def __init__(self, now: Callable[[], float], only: Container[str] | None) -> None:
        super().__init__()
        self.now, self.only = now, only
        self.times_ms: dict[str, float] = defaultdict(float)

    def watch(self, name: str, given: dict[str, Any], run: partial[Any]) -> Any:
        if self.only is not None and name not in self.only:
            return run()
        start = self.now()
        result = run()
        self.times_ms[name] += 1000 * (self.now() - start)
        return result


def operator_times_ms(
    call: Callable[[], Any], now: Callable[[], float], only: Container[str] | None = None
) -> dict[str, float]:
    with torch.no_grad(), _OperatorClock(now, only) as clock:
        call()
    return dict(clock.times_ms)


def layer_times_ms(module: nn.Module, call: Callable[[], Any], now: Callable[[], float]) -> dict[str, float]:
    """Each layer's own time, without its children's. Unlike the operators' times, it includes Python's."""
    times_ms: dict[str, float] = defaultdict(float)
    running, last = [""], now()

    def charge() -> None:
        nonlocal last
        since, last = last, now()
        times_ms[running[-1]] += 1000 * (last - since)

    def enter(name: str) -> None:
        charge()
        running.append(name)

    def leave() -> None:
        charge()
        running.pop()

    with following_layers(module, enter, leave):
        call()
    charge()
    return dict(times_ms)
