"""One call under torch's profiler, as times by layer and operator."""

import json
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Container
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function

from framecost.bench.call import Call
from framecost.bench.counting.movement import MOVERS
from framecost.bench.profiling.scopes import following_layers
from framecost.bench.profiling.traffic import Place, kind_of

PYTHON = "Python and other libraries"
_LAYER = "layer "
_CALIBRATION_LAYERS = 100


def hidden_in(operator: str) -> str:
    return f"conversion inside {operator}"


def record(call: Call, synchronise: Callable[[], None], *, cuda: bool = False) -> profile:
    scopes: list[record_function] = []

    def enter(name: str) -> None:
        scopes.append(record_function(_LAYER + name))
        scopes[-1].__enter__()

    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if cuda else [])]
    recording = profile(activities=activities)
    with (
        warnings.catch_warnings(action="ignore"),
        recording,
        following_layers(call.module, enter, lambda: scopes.pop().__exit__(None, None, None)),
    ):
        call()
        synchronise()
    return recording


@cache
def _scope_overhead_us() -> float:
    """What following a layer adds to its time."""
    chain = Call(nn.Sequential(*(nn.Identity() for _ in range(_CALIBRATION_LAYERS))), (torch.empty(0),), {})

    def overhead_us() -> float:
        start = time.perf_counter()
        chain()
        plain_us = 1e6 * (time.perf_counter() - start)
        return float(max(event.cpu_time_total for event in record(chain, lambda: None).events()) - plain_us)

    return min(overhead_us() for _ in range(3)) / _CALIBRATION_LAYERS


def times_ms(recording: profile, known: Container[Place], *, cuda: bool = False) -> dict[Place, float]:
    """`known` are the operators that were counted. The profiler also shows the composites around them."""
    times: dict[Place, float] = defaultdict(float)

    def total(event: Any) -> float:
        return float(event.device_time_total if cuda else event.cpu_time_total)

    def moving(event: Any) -> float:
        return sum(total(child) if child.name in MOVERS else moving(child) for child in event.cpu_children)

    def visit(event: Any, layer: str) -> None:
        if (layer, event.name) in known:
            hidden = moving(event) if kind_of(event.name) == "arithmetic" else 0
            times[layer, event.name] += total(event) - hidden
            if hidden:
                times[layer, hidden_in(event.name)] += hidden
            return
        own = total(event) - sum(map(total, event.cpu_children))
        if event.name.startswith(_LAYER):
            layer = event.name.removeprefix(_LAYER)
            inner = sum(child.name.startswith(_LAYER) for child in event.cpu_children)
            # A scope's cost falls half inside it and half in its parent.
            own -= 0 if cuda else _scope_overhead_us() * (1 + inner) / 2
        # Mere views and allocations are bookkeeping too.
        times[layer, PYTHON] += max(0, own)
        for child in event.cpu_children:
            visit(child, layer)

    for event in recording.events():
        if event.cpu_parent is None and event.name.startswith(_LAYER) and event.device_type.name == "CPU":
            visit(event, "")
    return {place: microseconds / 1000 for place, microseconds in times.items()}


def write_trace(recording: profile, path: Path) -> None:
    """Chrome's trace format, which Perfetto opens, without the host's name or the file's path."""
    recording.export_chrome_trace(str(path))
    trace = json.loads(path.read_bytes())
    path.write_text(json.dumps({key: trace[key] for key in ("traceEvents", "displayTimeUnit") if key in trace}))
