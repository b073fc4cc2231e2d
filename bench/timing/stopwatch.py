"""Time calls in this process: whole, layer by layer, or operator by operator.

An argument named `now` is a function that waits for the device, and then reads the clock in seconds.
"""

import math
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from tempfile import TemporaryFile
from typing import Any

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from framecost.bench.counting.dispatch import OperatorWatcher
from framecost.bench.workload.holdings import uncompiled

# Reading the clock would distort a shorter sample than this.
_SHORTEST_SAMPLE_S = 0.5e-3
# By default, the calls of a warm-up go on for at least this long.
WARM_UP_S = 0.1
# No thread pool spins for longer than this after its work.
_LONGEST_SPIN_MS = 300
# oneDNN, which torch calls mkldnn, is its library of CPU kernels. These lines are written into oneDNN's log, to show
# which layer each of oneDNN's lines belongs to.
_ENTER = "framecost enters "
_LEAVE = "framecost leaves"


def wait_for_threads_to_sleep() -> None:
    """Wait until this process is idle. Thread pools spin after their work, and would slow what is timed next."""
    # The process is idle if it uses less than 1 ms of CPU time during a sleep of 5 ms.
    for _ in range(_LONGEST_SPIN_MS // 5):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


class Sampler:
    """Takes samples of a call's time. A sample is one call, or the mean of a block of very short ones.

    `get_ready` runs before each sample, off the clock. `synchronise` waits for the device.
    """

    def __init__(
        self,
        call: Callable[[], Any],
        synchronise: Callable[[], None],
        clock: Callable[[], float] = time.perf_counter,
        get_ready: Callable[[], None] = lambda: None,
    ) -> None:
        self.call = call
        self.synchronise = synchronise
        self.clock = clock
        self.get_ready = get_ready
        # The number of calls in a sample.
        self.block = 1
        # The number of calls that have been made so far.
        self.calls = 0
        # The shortest sample of the warm-up.
        self.typical_s = 0.0

    def warm_up(self, *, slow_start: bool = False, seconds: float = WARM_UP_S) -> None:
        """Make the first calls, which choose kernels and grow the heap, and set `typical_s` and `block` from them.

        With `slow_start`, an extra call comes first, and its time is ignored.
        """
        if slow_start:
            self._sample_s()
        times = [self._sample_s()]
        while sum(times) < seconds:
            times.append(self._sample_s())
        self.typical_s = min(times)
        self.block = math.ceil(_SHORTEST_SAMPLE_S / self.typical_s)

    def samples_ms(self, seconds: float, at_least: int = 1) -> list[float]:
        """Take `at_least` so many samples, and more until `seconds` have passed."""
        deadline = self.clock() + seconds
        samples = [self._sample_s() for _ in range(at_least)]
        while self.clock() < deadline:
            samples.append(self._sample_s())
        return [1000 * sample for sample in samples]

    def now(self) -> float:
        self.synchronise()
        return self.clock()

    def _sample_s(self) -> float:
        self.get_ready()
        start = self.now()
        for _ in range(self.block):
            self.call()
            self.synchronise()
        self.calls += self.block
        return (self.clock() - start) / self.block


@contextmanager
def quiet_profile(*, cuda: bool = False, **settings: Any) -> Iterator[profile]:
    """Run under torch's profiler, without its log of every start and stop."""
    # Kineto is the profiler's library, and level 6 is above that of all its messages.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if cuda else [])]
    with warnings.catch_warnings(action="ignore"), profile(activities=activities, **settings) as recording:
        yield recording


@contextmanager
def following_layers(module: nn.Module, enter: Callable[[str], None], leave: Callable[[], None]) -> Iterator[None]:
    """Report each layer's start and end. Hooks on the layers would disable fused kernels, so these are global."""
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
    """Adds up the time of each of torch's operators in a call. If `only` is given, it names the operators to time."""

    def __init__(self, now: Callable[[], float], only: Container[str] | None = None) -> None:
        super().__init__()
        self.now = now
        self.only = only
        self.times_ms: dict[str, float] = defaultdict(float)

    def run(self, call: Callable[[], Any]) -> dict[str, float]:
        # This watcher is a dispatch mode, under which torch compiles nothing. torch 2.11 would then leave a compiled
        # function uncompiled in all later calls too, so compiling is switched off here.
        with torch.no_grad(), uncompiled(), self:
            call()
        return dict(self.times_ms)

    def watch(self, name: str, arguments: dict[str, Any], run: partial[Any]) -> Any:
        """Time the operator `name`, which `run` executes. While `self` is entered, this gets every operator."""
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
        # The clock is subtracted when a layer starts, and added when it ends. The module's own start opens a new call.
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
    # The names of the layers that are running, outermost first. The module itself is named "".
    running = [""]
    last = now()

    def add_elapsed_time() -> None:
        nonlocal last
        since = last
        last = now()
        times_ms[running[-1]] += 1000 * (last - since)

    def enter(name: str) -> None:
        add_elapsed_time()
        running.append(name)

    def leave() -> None:
        add_elapsed_time()
        running.pop()

    with following_layers(module, enter, leave):
        call()
    add_elapsed_time()
    return dict(times_ms)


def conversions_ms(module: nn.Module, call: Callable[[], Any]) -> dict[str, float]:
    """Make the call, and time the conversions between memory layouts inside each layer's convolutions.

    torch's profiler cannot see them, but oneDNN logs them to standard output. This redirects standard output, and so
    may run only in a worker.
    """
    if not torch.backends.mkldnn.is_available():
        call()
        return {}

    def mark(line: str) -> None:
        os.write(1, f"\n{line}\n".encode())

    with TemporaryFile("w+", errors="replace") as log:
        # File descriptor 1 is standard output.
        output = os.dup(1)
        os.dup2(log.fileno(), 1)
        try:
            with (
                following_layers(module, lambda name: mark(_ENTER + name), lambda: mark(_LEAVE)),
                torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON),
            ):
                call()
        finally:
            os.dup2(output, 1)
            os.close(output)
        log.seek(0)
        return reorders_in(log.read())


def reorders_in(log: str) -> dict[str, float]:
    """The milliseconds of conversion in each layer, from oneDNN's log with our own marks in it."""
    times_ms: dict[str, float] = defaultdict(float)
    running = [""]
    for line in log.splitlines():
        if line.startswith(_ENTER):
            running.append(line.removeprefix(_ENTER))
        elif line == _LEAVE:
            running.pop()
        # oneDNN calls a conversion a "reorder". Its line for one ends with the milliseconds that it took.
        elif "_verbose," in line and ",exec,cpu,reorder," in line:
            times_ms[running[-1]] += float(line.rpartition(",")[2])
    return dict(times_ms)
