"""Follow one call operator by operator: the bytes that each must touch, and when it runs."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Container
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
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
    may_multiply,
    touches_nothing,
)
from framecost.bench.counting.tally import Tally, tallying
from framecost.bench.timing.stopwatch import following_layers, quiet_profile
from framecost.bench.workload.call import Call, tensors_in

Site = tuple[str, str]
PYTHON = "Python and other libraries"
_LAYER = "layer "


def kind_of(operator: str, macs: int = 0) -> str:
    """An operator's kind of work. Normalisation, pooling and reductions count as elementwise."""
    if operator in MOVEMENT_FORMULAS:
        return "movement"
    return "arithmetic" if macs or operator in FORWARD_FORMULAS or may_multiply(operator) else "elementwise"


class Traffic(Tally):
    # A profile shows the work that is done, and not the work that it stands for.
    counts_as_plain = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.sites: dict[Site, Counter[str]] = defaultdict(Counter)

    def add(self, operator: str, *, macs: int) -> None:
        before = self.macs
        super().add(operator, macs=macs)
        if self.macs > before:
            self.sites[self.current_layer, operator]["macs"] += macs

    def watch(self, name: str, given: dict[str, Any], run: partial[Any]) -> Any:
        result = super().watch(name, given, run)
        if touches_nothing(name, run.func):
            return result
        dense = all(map(is_dense, tensors_in((given, result))))
        written = bytes_written(result) if dense else 0
        if dense and name in MOVEMENT_FORMULAS:
            total = MOVEMENT_FORMULAS[name](given, result)
            # A scatter returns all of its target, and writes only a part.
            written = written if written <= total else total // 2
            read = total - written
        else:
            read = bytes_read([value for key, value in given.items() if key != "out"]) if dense else 0
        self.sites[self.current_layer, name].update(calls=1, bytes_read=read, bytes_written=written)
        return result


def traffic_of(call: Call) -> Traffic:
    call.get_ready()
    with torch.no_grad(), tallying(call.module, Traffic) as traffic:
        call()
    return traffic


def hidden_in(operator: str) -> str:
    return f"conversion inside {operator}"


def record(call: Call, synchronise: Callable[[], None], *, cuda: bool = False) -> profile:
    scopes: list[record_function] = []

    def enter(name: str) -> None:
        scopes.append(record_function(_LAYER + name))
        scopes[-1].__enter__()

    with (
        quiet_profile(cuda=cuda) as recording,
        following_layers(call.module, enter, lambda: scopes.pop().__exit__(None, None, None)),
    ):
        call()
        synchronise()
    return recording


def times_ms(recording: profile, known: Container[Site], *, cuda: bool = False) -> dict[Site, float]:
    """The time at each site. `known` are the counted operators; the profiler also shows composites around them."""
    times: dict[Site, float] = defaultdict(float)

    def total(event: Any) -> float:
        return float(event.device_time_total if cuda else event.cpu_time_total)

    def moving(event: Any) -> float:
        return sum(total(child) if child.name in MOVEMENT_FORMULAS else moving(child) for child in event.cpu_children)

    def visit(event: Any, layer: str) -> None:
        if (layer, event.name) in known:
            hidden = moving(event) if kind_of(event.name) == "arithmetic" else 0
            times[layer, event.name] += total(event) - hidden
            if hidden:
                times[layer, hidden_in(event.name)] += hidden
            return
        if event.name.startswith(_LAYER):
            layer = event.name.removeprefix(_LAYER)
        # Mere views and allocations are bookkeeping too.
        times[layer, PYTHON] += max(0, total(event) - sum(map(total, event.cpu_children)))
        for child in event.cpu_children:
            visit(child, layer)

    for event in recording.events():
        if event.cpu_parent is None and event.name.startswith(_LAYER) and event.device_type.name == "CPU":
            visit(event, "")
    return {site: microseconds / 1000 for site, microseconds in times.items()}


def trace_of(recording: profile) -> bytes:
    """Chrome's trace format, which Perfetto opens, without the host's name or the file's path."""
    with TemporaryDirectory(prefix="framecost-") as scratch:
        recording.export_chrome_trace(f"{scratch}/trace.json")
        trace = json.loads(Path(scratch, "trace.json").read_bytes())
    return json.dumps({key: trace[key] for key in ("traceEvents", "displayTimeUnit") if key in trace}).encode()
