"""Profile a case in a worker. Plain calls, profiled calls and the ceiling take turns, so that drift falls on all."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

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
from framecost.bench.workload.clips import FreshCall

_MOST_PASSES = 200
_PLAIN_S = 0.03
_SHORT_GAP_MS = 1.0


def _typical(passes: Sequence[Mapping[Any, float]]) -> dict[Any, float]:
    """Means over the passes whose totals are not extreme. Medians of the parts would not add up to a total."""
    ordered = sorted(passes, key=lambda times: sum(times.values()))
    cut = len(ordered) // 4
    kept = ordered[cut : len(ordered) - cut]
    return {key: sum(times.get(key, 0) for times in kept) / len(kept) for key in {key for t in kept for key in t}}


def _discount_the_profiler(times: dict[Site, float], latency_ms: float) -> None:
    """The profiler's own cost falls between the operators, thinly spread. So a layer's short gaps count only as far
    as the unprofiled call has room for them, and its long ones count in full."""
    short = {site: min(ms, _SHORT_GAP_MS) for site, ms in times.items() if site[1] == timeline.PYTHON}
    excess, total = sum(times.values()) - latency_ms, sum(short.values())
    for site, ms in short.items() if total and excess > 0 else ():
        times[site] -= ms * min(1, excess / total)


def _split_conversions(times: dict[Site, float], conversions: Mapping[str, float]) -> None:
    for layer, converting in conversions.items():
        hosts = [site for site in times if site[0] == layer and "::" in site[1] and " " not in site[1]]
        hosts = [site for site in hosts if kind_of(site[1]) == "arithmetic"]
        if hosts:
            host = max(hosts, key=times.__getitem__)
            moved, hidden = min(converting, times[host]), (layer, timeline.hidden_in(host[1]))
            times[host] -= moved
            times[hidden] = times.get(hidden, 0) + moved


def _parts(traffic: Traffic, times: Mapping[Site, float], limits: Ceilings, dtype: str) -> list[Part]:
    order = {name: position for position, name in enumerate(traffic.layer_names.values())}
    parts = []
    for layer, operator in sorted({*traffic.sites, *times}, key=lambda site: (order[site[0]], site[1])):
        counted = traffic.sites.get((layer, operator))
        if counted is None:
            kind: Literal["python", "movement"] = "python" if operator == timeline.PYTHON else "movement"
            parts.append(Part(layer=layer, operator=operator, kind=kind, ms=times[layer, operator]))
            continue
        touched = counted["bytes_read"] + counted["bytes_written"]
        fits = touched <= limits.cache_bytes * counted["calls"]
        bandwidth = limits.cached_gb_per_s if fits else limits.memory_gb_per_s
        bound = max(counted["macs"] / limits.gmacs_per_s[dtype], touched / bandwidth) / 1e6
        about = {"layer": layer, "operator": operator, "kind": kind_of(operator, counted["macs"]), "bound_ms": bound}
        parts.append(Part.model_validate(about | {"ms": times.get((layer, operator), 0)} | dict(counted)))
    return parts


def profile_case(case: Case, effort: Effort, trace: Path | None) -> Profiled:
    ready = ReadyWorkload.built(case)
    ready.prepare(observed=True)
    ready.drop_plain_model()
    ready.warm_up()
    call, sampler, cuda = ready.call, ready.sampler, case.device == "cuda"
    if ready.scenario.forward is not call:
        # The scenario does more than call the model, as by resizing a frame, and a profile is of the model alone.
        sampler.call = call = call if is_all_ours(case) else FreshCall.of(call)
        sampler.get_ready = call.get_ready
    traffic = traffic_of(call)
    plain: list[list[float]] = []
    profiled: list[dict[Site, float]] = []
    converting, rates = [], []

    def time_plain_calls() -> None:
        # Reading the last profile has emptied the caches.
        sampler.samples_ms(0)
        plain.append(sampler.samples_ms(_PLAIN_S))
        rates.append(ceilings.product_gmacs_per_s(case.product_type(), case.device))

    # CUDA's profiler stays attached and slows every later launch, so there all plain calls come first.
    for _ in range(4 * effort.min_processes if ready.device.is_accelerator else 0):
        time_plain_calls()
    start, load = time.monotonic(), CpuReading.now()
    while len(profiled) < 2 * effort.min_processes or (
        time.monotonic() - start < effort.seconds_per_case and len(profiled) < _MOST_PASSES
    ):
        if not ready.device.is_accelerator:
            time_plain_calls()
        call.get_ready()
        recording = timeline.record(call, sampler.synchronise, cuda=cuda)
        call.get_ready()
        converting.append({} if cuda else conversions_ms(call.module, call))
        profiled.append(timeline.times_ms(recording, traffic.sites, cuda=cuda))
    busy = load.lost_share(CpuReading.now(), case.threads) > BUSY_SHARE
    require_equal_work(setup := ready.setup())
    if trace:
        OwnFiles(trace.parent).write(trace.name, timeline.trace_of(recording))
    timing = timing_of(plain)
    latency_ms = timing.latency_ms or 0
    times = _typical(profiled)
    _discount_the_profiler(times, latency_ms)
    _split_conversions(times, _typical(converting))
    limits = _ceilings(case, max(rates))
    parts = _parts(traffic, times, limits, case.product_type())
    return Profiled(
        **dict(setup),
        busy=busy,
        latency_ms=latency_ms,
        interval_ms=timing.interval_ms,
        samples_ms=timing.samples_ms,
        samples_per_process=[len(timing.samples_ms)],
        flow_ms=ready.time_flow(),
        movement_ms=sum(part.ms for part in parts if part.kind == "movement" and part.calls),
        conversion_ms=sum(part.ms for part in parts if part.kind == "movement" and not part.calls),
        ceiling_gmacs_per_s=limits.gmacs_per_s[case.product_type()],
        profile=Profile(
            parts=parts,
            remainder_ms=round(latency_ms - sum(part.ms for part in parts), 9) + 0.0,
            lower_bound_ms=sum(part.bound_ms for part in parts),
            ceilings=limits,
            transfers=ceilings.transfers(case.clip_shape(), case.device),
        ),
    )


def _ceilings(case: Case, own_rate: float) -> Ceilings:
    cache = ceilings.cache_bytes(case.device)
    cached, memory = ceilings.copy_rates(cache, case.device)
    rates = {
        dtype: own_rate if dtype == case.product_type() else ceilings.product_gmacs_per_s(dtype, case.device)
        for dtype in DEVICES[case.device].dtypes()
    }
    return Ceilings(gmacs_per_s=rates, cached_gb_per_s=cached, memory_gb_per_s=memory, cache_bytes=cache)
