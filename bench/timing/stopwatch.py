"""Time one call layer by layer, or operator by operator. `now` waits for the device and reads the clock."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from framecost.bench.counting.dispatch import OperatorWatcher


@contextmanager
def quiet_profile(*, cuda: bool = False, **settings: Any) -> Iterator[profile]:
    """Run under torch's profiler, without its log of every start and stop."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if cuda else [])]
    with warnings.catch_warnings(action="ignore"), profile(activities=activities, **settings) as recording:
        yield recording


@contextmanager
def following_layers(module: nn.Module, enter: Callable[[str], None], leave: Callable[[], None]) -> Iterator[None]:
    """Report each layer's start and end. The hooks are global, as a layer's own would switch off fused paths."""
    names = {id(layer): name for name, layer in module.named_modules()}

    def before(layer: nn.Module, args: Any) -> None:
        if id(layer) in names:
            enter(names[id(layer)])

    def after(layer: nn.Module, args: Any, result: Any) -> None:
        if id(layer) in names:
            leave()

    with (
        nn.modules.module.register_module_forward_pre_hook(before),
        nn.modules.module.register_module_forward_hook(after, always_call=True),
    ):
        yield


class OperatorClock(OperatorWatcher):
    """Times `only` some operators, or all."""

    def __init__(self, now: Callable[[], float], only: Container[str] | None = None) -> None:
        super().__init__()
        self.now, self.only = now, only
        self.times_ms: dict[str, float] = defaultdict(float)

    def run(self, call: Callable[[], Any]) -> dict[str, float]:
        with torch.no_grad(), self:
            call()
        return dict(self.times_ms)

    def watch(self, name: str, given: dict[str, Any], run: partial[Any]) -> Any:
        if self.only is not None and name not in self.only:
            return run()
        start = self.now()
        result = run()
        self.times_ms[name] += 1000 * (self.now() - start)
        return result


@contextmanager
def timing_layers(
    module: nn.Module, names: Iterable[str], now: Callable[[], float]
) -> Iterator[list[dict[str, float]]]:
    """Collect, for each call of the module, the time inside a few of its layers. The module itself is named ""."""
    calls: list[dict[str, float]] = []

    def read(name: str, sign: int, *_: Any) -> None:
        if not name and sign < 0:
            calls.append(defaultdict(float))
        calls[-1][name] += sign * 1000 * now()

    with ExitStack() as hooks:
        for name in names:
            layer = module.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(partial(read, name, -1)))
            hooks.enter_context(layer.register_forward_hook(partial(read, name, 1)))
        yield calls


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
