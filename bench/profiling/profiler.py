"""Profile a case in a worker: its time at each layer and operator, beside the least time that the machine allows.

A ceiling is the machine's best rate, for matrix products or for copying. Plain calls, which are not profiled,
take turns with profiled calls and with readings of the product ceiling, so that any drift in the machine's speed
affects all three alike.

A site is one operator in one layer, and a `Part` is a site's row in the finished profile.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch.profiler import profile

from framecost.bench.host.devices import DEVICES
from framecost.bench.host.load import CpuReading
from framecost.bench.profiling import timeline
from framecost.bench.profiling.timeline import Site, Traffic, kind_of, traffic_of
from framecost.bench.records.case import Case
from framecost.bench.records.files import OwnFiles
from framecost.bench.records.profiles import Ceilings, Part, Profile, Profiled
from framecost.bench.records.statistics import timing_of
from framecost.bench.timing import ceilings
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.later_calls import require_equal_work
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.timing.stopwatch import conversions_ms
from framecost.bench.timing.timings import BUSY_SHARE
from framecost.bench.workload.build import is_all_ours
from framecost.bench.workload.call import Call
from framecost.bench.workload.variations import FreshCall

# At most this many calls are profiled.
_MAX_PROFILED_CALLS = 200
# Each turn of plain calls lasts this long.
_PLAIN_TURN_S = 0.03
# Up to this much of a layer's time outside operators may be the profiler's own overhead.
_MAX_OVERHEAD_PER_LAYER_MS = 1.0


def _trimmed_mean(calls: Sequence[Mapping[Any, float]]) -> dict[Any, float]:
    """Each key's mean time over several calls, without the fastest and the slowest quarter of those calls.

    The medians of the keys would not add up to the time of a call, and these means do.
    """
    ordered = sorted(calls, key=lambda times: sum(times.values()))
    cut = len(ordered) // 4
    kept = ordered[cut : len(ordered) - cut]
    parts = {part for times in kept for part in times}
    return {part: sum(times.get(part, 0) for times in kept) / len(kept) for part in parts}


def _subtract_profiler_overhead(times: dict[Site, float], latency_ms: float) -> None:
    """Reduce `times` towards the latency of an unprofiled call.

    The profiler's overhead falls between the operators, a little in every layer. So the excess is taken only from
    the layers' time outside operators, and from each layer up to a limit. A long wait in Python is real, and stays.
    """
    removable = {}
    for (layer, operator), ms in times.items():
        if operator == timeline.OUTSIDE_OPERATORS:
            removable[layer, operator] = min(ms, _MAX_OVERHEAD_PER_LAYER_MS)
    excess_ms = sum(times.values()) - latency_ms
    removable_ms = sum(removable.values())
    if excess_ms <= 0 or removable_ms == 0:
        return
    for site, ms in removable.items():
        times[site] -= ms * min(1, excess_ms / removable_ms)


def _is_arithmetic_operator(name: str) -> bool:
    # An operator is named like "aten::convolution". Other parts have spaces, as in "conversion inside aten::mm".
    return "::" in name and " " not in name and kind_of(name) == "arithmetic"


def _split_conversions(times: dict[Site, float], conversions: Mapping[str, float]) -> None:
    """Move each layer's time for layout conversions out of its slowest arithmetic operator, into a part of its own.

    oneDNN, torch's library of CPU kernels, copies tensors to and from memory layouts of its own. `conversions` comes
    from its log, which gives that time for each layer, but not for each operator.
    """
    for layer, conversion_ms in conversions.items():
        operators = [name for site_layer, name in times if site_layer == layer and _is_arithmetic_operator(name)]
        if not operators:
            continue
        slowest = max(operators, key=lambda name: times[layer, name])
        moved_ms = min(conversion_ms, times[layer, slowest])
        conversion_site = (layer, timeline.conversion_name(slowest))
        times[layer, slowest] -= moved_ms
        times[conversion_site] = times.get(conversion_site, 0) + moved_ms


def _lower_bound_ms(counts: Mapping[str, int], limits: Ceilings, dtype: str) -> float:
    """The least time that a site can take: its macs at the ceiling, or its bytes at the copy bandwidth if longer."""
    touched_bytes = counts["bytes_read"] + counts["bytes_written"]
    # The counts are sums over all the site's calls, and each call has the whole cache to itself.
    fits_in_cache = touched_bytes <= limits.cache_bytes * counts["calls"]
    gb_per_s = limits.cached_gb_per_s if fits_in_cache else limits.memory_gb_per_s
    # Both rates are in billions for each second, so dividing by them gives nanoseconds.
    nanoseconds = max(counts["macs"] / limits.gmacs_per_s[dtype], touched_bytes / gb_per_s)
    return nanoseconds / 1e6


def _parts(traffic: Traffic, times: Mapping[Site, float], limits: Ceilings, dtype: str) -> list[Part]:
    """Join each site's counts with its time, in the order of the model's layers."""
    # `layer_names` has the layers' dotted names, in the model's order.
    layer_order = {name: position for position, name in enumerate(traffic.layer_names.values())}
    parts = []
    for layer, operator in sorted({*traffic.sites, *times}, key=lambda site: (layer_order[site[0]], site[1])):
        counts = traffic.sites.get((layer, operator))
        if counts is None:
            # A site without counts is either the time outside operators, or a conversion inside an operator.
            kind: Literal["python", "movement"] = "python" if operator == timeline.OUTSIDE_OPERATORS else "movement"
            parts.append(Part(layer=layer, operator=operator, kind=kind, ms=times[layer, operator]))
            continue
        fields = {
            "layer": layer,
            "operator": operator,
            "kind": kind_of(operator, counts["macs"]),
            "bound_ms": _lower_bound_ms(counts, limits, dtype),
            "ms": times.get((layer, operator), 0),
            **counts,
        }
        parts.append(Part.model_validate(fields))
    return parts


@dataclass
class _Readings:
    """What the turns of a profile have measured. Each list has one item for each turn that measured it."""

    plain_samples_ms: list[list[float]] = field(default_factory=list)
    ceilings_gmacs_per_s: list[float] = field(default_factory=list)
    site_times_ms: list[dict[Site, float]] = field(default_factory=list)
    # The time of oneDNN's layout conversions in each layer.
    conversion_times_ms: list[dict[str, float]] = field(default_factory=list)
    # Whether other work took a noticeable share of the cores.
    busy: bool = False


def _take_turns(ready: ReadyWorkload, call: Call, traffic: Traffic, effort: Effort) -> tuple[_Readings, profile]:
    """Alternate plain and profiled calls for the effort's time. Returns the readings, and the last recording."""
    case = ready.case
    sampler = ready.sampler
    cuda = case.device == "cuda"
    readings = _Readings()

    def time_plain_calls() -> None:
        # Parsing the profiler's last recording has pushed the model out of the CPU's caches, so the first sample is
        # discarded.
        sampler.samples_ms(seconds=0)
        readings.plain_samples_ms.append(sampler.samples_ms(_PLAIN_TURN_S))
        readings.ceilings_gmacs_per_s.append(ceilings.product_gmacs_per_s(case.product_type(), case.device))

    # `min_processes` only scales the number of turns with the effort here. All turns run in this process.
    # CUDA's profiler stays attached and slows every later launch, so on a GPU all plain calls come first.
    if ready.device.is_accelerator:
        for _ in range(4 * effort.min_processes):
            time_plain_calls()
    deadline = time.monotonic() + effort.seconds_per_case
    cpu_at_start = CpuReading.now()
    for turn in range(1, _MAX_PROFILED_CALLS + 1):
        if not ready.device.is_accelerator:
            time_plain_calls()
        # `get_ready` makes the next call's inputs, so that this work is not timed.
        call.get_ready()
        recording = timeline.record(call, sampler.synchronise, cuda=cuda)
        call.get_ready()
        readings.conversion_times_ms.append({} if cuda else conversions_ms(call.module, call))
        readings.site_times_ms.append(timeline.times_ms(recording, traffic.sites, cuda=cuda))
        if turn >= 2 * effort.min_processes and time.monotonic() >= deadline:
            break
    readings.busy = cpu_at_start.lost_share(CpuReading.now(), case.threads) > BUSY_SHARE
    return readings, recording


def profile_case(case: Case, effort: Effort, trace: Path | None) -> Profiled:
    """Profile a case. If `trace` is a path, the last profiled call is also written there, for Perfetto."""
    # A `ReadyWorkload` is the case's workload in this process, with a `sampler` that times its calls.
    ready = ReadyWorkload.built(case)
    # `observed` keeps the operators visible to the profiler. The unoptimised model is then freed.
    ready.prepare(observed=True)
    ready.drop_plain_model()
    ready.warm_up()
    call = ready.call
    if ready.scenario.forward is not call:
        # The scenario's timed call does more than run the model, such as resizing a frame. Only the model is profiled.
        if not is_all_ours(case):
            # A model from outside may cache its result, so each of its calls gets a slightly different clip.
            call = FreshCall.of(call)
        ready.sampler.call = call
        ready.sampler.get_ready = call.get_ready
    # `traffic` holds each site's calls, macs, bytes read and bytes written.
    traffic = traffic_of(call)
    readings, last_recording = _take_turns(ready, call, traffic, effort)
    # `setup` holds the record's fields on how the model ran. The next line raises if the model's later calls did other
    # work than its first, as a model that caches its result would.
    setup = ready.setup()
    require_equal_work(setup)
    if trace:
        # `OwnFiles` writes to a folder, and never replaces a file that framecost did not write.
        OwnFiles(trace.parent).write(trace.name, timeline.trace_of(last_recording))
    timing = timing_of(readings.plain_samples_ms)
    latency_ms = timing.latency_ms
    assert latency_ms is not None
    times = _trimmed_mean(readings.site_times_ms)
    _subtract_profiler_overhead(times, latency_ms)
    _split_conversions(times, _trimmed_mean(readings.conversion_times_ms))
    limits = _ceilings(case, max(readings.ceilings_gmacs_per_s))
    # `product_type` is the dtype in which the case multiplies matrices.
    parts = _parts(traffic, times, limits, case.product_type())
    return Profiled(
        **dict(setup),
        busy=readings.busy,
        latency_ms=latency_ms,
        interval_ms=timing.interval_ms,
        samples_ms=timing.samples_ms,
        samples_per_process=[len(timing.samples_ms)],
        # This is the time to estimate optical flow, for a model that takes it.
        flow_ms=ready.time_flow(),
        # A part that moves data is an operator if it has calls, and otherwise a conversion inside an operator.
        movement_ms=sum(part.ms for part in parts if part.kind == "movement" and part.calls),
        conversion_ms=sum(part.ms for part in parts if part.kind == "movement" and not part.calls),
        ceiling_gmacs_per_s=limits.gmacs_per_s[case.product_type()],
        profile=Profile(
            parts=parts,
            # Adding 0.0 turns a rounded -0.0 into 0.0.
            remainder_ms=round(latency_ms - sum(part.ms for part in parts), 9) + 0.0,
            lower_bound_ms=sum(part.bound_ms for part in parts),
            ceilings=limits,
            # These are the times to copy a clip from the host to an accelerator.
            transfers=ceilings.transfers(case.clip_shape(), case.device),
        ),
    )


def _ceilings(case: Case, measured_rate: float) -> Ceilings:
    """Measure the machine's ceilings. `measured_rate` is the product ceiling in the case's dtype, already measured."""
    cache = ceilings.cache_bytes(case.device)
    # These are the rates of copying data that fits in the cache, and data that does not.
    cached_gb_per_s, memory_gb_per_s = ceilings.copy_rates(cache, case.device)
    rates = {
        dtype: measured_rate if dtype == case.product_type() else ceilings.product_gmacs_per_s(dtype, case.device)
        for dtype in DEVICES[case.device].dtypes()
    }
    return Ceilings(
        gmacs_per_s=rates, cached_gb_per_s=cached_gb_per_s, memory_gb_per_s=memory_gb_per_s, cache_bytes=cache
    )
