"""One call under torch's profiler, as times by layer and operator."""

import json
from collections import defaultdict
from collections.abc import Callable, Container
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch.profiler import profile, record_function

from framecost.bench.counting.movement import MOVERS
from framecost.bench.profiling.traffic import Site, kind_of
from framecost.bench.timing.stopwatch import following_layers, quiet_profile
from framecost.bench.workload.call import Call

PYTHON = "Python and other libraries"
_LAYER = "layer "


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
        return sum(total(child) if child.name in MOVERS else moving(child) for child in event.cpu_children)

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
