"""What a sweep would take, without running it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from framecost.bench.counting.cases import count_case, count_fields
from framecost.bench.host.machine import memory_limit_mb
from framecost.bench.records.case import Case
from framecost.bench.records.privacy import without_paths
from framecost.bench.runs.stages import control_case
from framecost.bench.timing.measure import measure
from framecost.bench.timing.rounds import Effort
from framecost.bench.workers.pool import Pool, Progress
from framecost.bench.workers.worker import CaseFailure, Limits, Worker
from framecost.bench.workload.build import build

# A warm-up, two turns, and a share of the movement passes and of fvcore's trace.
_CALLS_PER_PROCESS = 4
_PARAMETERS_BUILT_PER_S = 50e6
_TYPICAL_COMPILE_S = 60
_TYPICAL_COUNT_S = 0.3


def _macs_per_second(case: Case) -> float:
    call = build(case).call()
    return count_case(case).macs / measure(call.module, *call.args).latency_ms * 1000


def estimate(cases: Sequence[Case], effort: Effort | None, limits: Limits, progress: Progress) -> list[dict[str, Any]]:
    """Times assume the rate of a small ResNet on this machine. `effort` is None for counts only."""
    with Pool(limits, cases) as pool:
        counts = dict(pool.map(count_fields, cases, progress))

    @cache
    def rate(device: str, threads: int) -> float:
        with Worker(threads, Limits(), device) as worker:
            return worker.call(_macs_per_second, control_case(device).but(frames=8, threads=threads))

    def row(case: Case) -> dict[str, Any]:
        counted = counts[case]
        if isinstance(counted, CaseFailure):
            return counted.fields()
        found = {name: counted[name] for name in ("params", "macs", "uncounted", "estimated_memory_mb")}
        found |= {"status": "ok", "estimated_case_s": _TYPICAL_COUNT_S}
        if effort and found["estimated_memory_mb"] > memory_limit_mb(limits.memory_mb, case.device):
            return found | {"status": "out-of-memory"}
        if effort:
            call_s = counted["macs"] / rate(case.device, case.threads)
            process_s = _CALLS_PER_PROCESS * call_s + counted["params"] / _PARAMETERS_BUILT_PER_S
            case_s = max(effort.seconds_per_case, effort.min_processes * process_s)
            compile_s = _TYPICAL_COMPILE_S if case.optimize == "compile" else 0
            found |= {"estimated_latency_ms": 1000 * call_s, "estimated_case_s": case_s + compile_s}
        return found

    return [without_paths(case.model_dump() | row(case)) for case in cases]
