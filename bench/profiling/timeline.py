"""Follow one call operator by operator: the bytes that each must touch, and when it runs.

MOVEMENT_FORMULAS has a formula for the bytes of each operator that only moves data, and FORWARD_FORMULAS one for the
macs of each operator that multiplies. A conversion is a copy that an arithmetic operator makes of its own data, as into
another memory layout.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.profiler import profile, record_function

from framecost.bench.counting.formulas import (
    FORWARD_FORMULAS,
    MOVEMENT_FORMULAS,
    bytes_read,
    bytes_written,
    is_dense,
    may_have_macs,
    touches_no_values,
)
from framecost.bench.counting.tally import Tally, tallying
from framecost.bench.timing.kernels import chrome_trace
from framecost.bench.timing.stopwatch import following_layers, quiet_profile
from framecost.bench.workload.call import Call, tensors_in

# A layer's dotted name, and the name of an operator that runs in the layer. A profile has a time for each site.
Site = tuple[str, str]
# This takes the place of an operator's name for the time that a layer spends outside its counted operators.
OUTSIDE_OPERATORS = "Python and other libraries"
# A layer's range in torch's profiler is named with this prefix, and then the layer's name.
_LAYER_PREFIX = "layer "


def kind_of(operator: str, macs: int = 0) -> str:
    """An operator's kind of work. Normalisation, pooling and reductions count as elementwise."""
    if operator in MOVEMENT_FORMULAS:
        return "movement"
    return "arithmetic" if macs or operator in FORWARD_FORMULAS or may_have_macs(operator) else "elementwise"


def _bytes_read_and_written(operator: str, arguments: dict[str, Any], result: Any) -> tuple[int, int]:
    # Sparse and nested tensors have no plain shapes and strides, from which their bytes could be counted.
    if not all(map(is_dense, tensors_in((arguments, result)))):
        return 0, 0
    written = bytes_written(result)
    if operator not in MOVEMENT_FORMULAS:
        return bytes_read([value for name, value in arguments.items() if name != "out"]), written
    # The operator's formula gives the bytes read and the bytes written as one sum.
    total = MOVEMENT_FORMULAS[operator](arguments, result)
    if written > total:
        # A scatter returns all of its target, but writes only as much as it reads.
        written = total // 2
    return total - written, written


class Traffic(Tally):
    """Counts the calls, macs, bytes read and bytes written at each site, while a model runs.

    The base class keeps the whole call's totals. It has every operator run through `watch`, and reports macs to `add`.
    """

    # The base class counts an optimised layer as the plain layer that it replaces. That is turned off, because
    # a profile must show the operators that really run.
    counts_as_plain = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.sites: dict[Site, Counter[str]] = defaultdict(Counter)

    def add(self, operator: str, *, macs: int) -> None:
        """Count an operator's macs, and charge them to the running layer unless the base class ignores them."""
        before = self.macs
        super().add(operator, macs=macs)
        # The base class ignores the macs inside a layer that it counts as a whole, by a formula.
        if self.macs > before:
            self.sites[self.current_layer, operator]["macs"] += macs

    def watch(self, name: str, given: dict[str, Any], run: partial[Any]) -> Any:
        """Run the operator `name`, whose arguments are `given` by name, and count its bytes at the running layer."""
        result = super().watch(name, given, run)
        # `run` is the operator with its arguments bound. One that only makes a view or an empty tensor is skipped.
        if touches_no_values(name, run.func):
            return result
        read, written = _bytes_read_and_written(name, given, result)
        self.sites[self.current_layer, name].update(calls=1, bytes_read=read, bytes_written=written)
        return result


def traffic_of(call: Call) -> Traffic:
    """Make the call once, and count its work at each site."""
    # This makes the call's inputs ahead, so that this work is not counted.
    call.get_ready()
    # `tallying` makes a `Traffic`, and sends it every operator that runs in the block.
    with torch.no_grad(), tallying(call.module, Traffic) as traffic:
        call()
    return traffic


def conversion_name(operator: str) -> str:
    """The name under which a profile lists the copies that an arithmetic operator makes of its own data."""
    return f"conversion inside {operator}"


def record(call: Call, synchronise: Callable[[], None], *, cuda: bool = False) -> profile:
    """Make the call under torch's profiler, with a named range around each layer."""
    open_ranges: list[record_function] = []

    def enter_layer(name: str) -> None:
        open_ranges.append(record_function(_LAYER_PREFIX + name))
        open_ranges[-1].__enter__()

    def leave_layer() -> None:
        open_ranges.pop().__exit__(None, None, None)

    # `quiet_profile` is torch's profiler without its log messages.
    with quiet_profile(cuda=cuda) as recording, following_layers(call.module, enter_layer, leave_layer):
        call()
        synchronise()
    return recording


def times_ms(recording: profile, counted_sites: Container[Site], *, cuda: bool = False) -> dict[Site, float]:
    """The time at each site, from the profiler's tree of events.

    The tree also has composite operators around the counted ones, such as aten::conv2d around aten::convolution.
    So only an event in `counted_sites` is timed as an operator.
    """
    times_us: dict[Site, float] = defaultdict(float)

    def total_us(event: Any) -> float:
        return float(event.device_time_total if cuda else event.cpu_time_total)

    def movement_us(event: Any) -> float:
        """The time of the operators that only move data, at any depth inside an event."""
        return sum(
            total_us(child) if child.name in MOVEMENT_FORMULAS else movement_us(child) for child in event.cpu_children
        )

    def visit(event: Any, layer: str) -> None:
        if (layer, event.name) in counted_sites:
            conversion_us = movement_us(event) if kind_of(event.name) == "arithmetic" else 0
            times_us[layer, event.name] += total_us(event) - conversion_us
            if conversion_us:
                times_us[layer, conversion_name(event.name)] += conversion_us
            return
        if event.name.startswith(_LAYER_PREFIX):
            layer = event.name.removeprefix(_LAYER_PREFIX)
        # Any other event is a layer, a composite, a view or an allocation. Its time outside its children is overhead.
        times_us[layer, OUTSIDE_OPERATORS] += max(0, total_us(event) - sum(map(total_us, event.cpu_children)))
        for child in event.cpu_children:
            visit(child, layer)

    for event in recording.events():
        if event.cpu_parent is None and event.name.startswith(_LAYER_PREFIX) and event.device_type.name == "CPU":
            visit(event, layer="")
    return {site: microseconds / 1000 for site, microseconds in times_us.items()}


def trace_of(recording: profile) -> bytes:
    """The recording in Chrome's trace format, which Perfetto opens, without the host's name or the file's path."""
    trace = chrome_trace(recording)
    return json.dumps({key: trace[key] for key in ("traceEvents", "displayTimeUnit") if key in trace}).encode()
