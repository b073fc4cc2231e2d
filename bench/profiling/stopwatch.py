"""One call, with a clock around each of its layers or operators. `now` waits for the device and reads the clock."""

from collections import defaultdict
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import nn

from framecost.bench.counting.dispatch import OperatorWatcher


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
    names = {id(layer): name for name, layer in module.named_modules()}
    times_ms: dict[str, float] = defaultdict(float)
    running, last = [""], now()

    def charge() -> None:
        nonlocal last
        since, last = last, now()
        times_ms[running[-1]] += 1000 * (last - since)

    def enter(layer: nn.Module, args: Any) -> None:
        charge()
        running.append(names.get(id(layer), running[-1]))

    def leave(layer: nn.Module, args: Any, result: Any) -> None:
        charge()
        running.pop()

    with (
        nn.modules.module.register_module_forward_pre_hook(enter),
        nn.modules.module.register_module_forward_hook(leave, always_call=True),
    ):
        call()
    charge()
    return dict(times_ms)
