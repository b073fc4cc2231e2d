"""What a sweep would take, without running it."""

from dataclasses import replace
from functools import cache

from framecost.bench.counting.cases import count_case
from framecost.bench.records.case import Case
from framecost.bench.records.journal import Journal
from framecost.bench.records.measurements import Estimate
from framecost.bench.records.record import Record
from framecost.bench.runs.pipeline import Pipeline, Progress, Study, all_together
from framecost.bench.runs.stages import InRounds, control_case
from framecost.bench.runtimes import runtime_of
from framecost.bench.timing.measure import measure
from framecost.bench.workers.terms import Limits
from framecost.bench.workers.worker import Worker
from framecost.bench.workload.build import build

# A warm-up, a turn or two, and a share of the movement passes and of fvcore's trace.
_CALLS_PER_PROCESS = 4
_PARAMETERS_BUILT_PER_S = 50e6
_TYPICAL_COUNT_S = 0.3


def _macs_per_second(case: Case) -> float:
    call = build(case).call()
    return count_case(case).macs / measure(call.module, *call.args).latency_ms * 1000


def dry_run(sweep: Study, progress: Progress) -> list[tuple[Record, Estimate]]:
    """Count the sweep's cases, saving nothing, and estimate their times from a small ResNet's rate on this machine."""
    counting = replace(sweep, stages=sweep.stages[:1], batches=all_together)
    work = counting.worklist(Journal(None, print))
    Pipeline(counting, work, progress).run()
    per_round = len(next(sweep.batches(sweep.plan.groups)))
    effort = next((stage.effort for stage in sweep.stages if isinstance(stage, InRounds)), None)

    @cache
    def rate(device: str, threads: int) -> float:
        with Worker(threads, Limits(), device) as worker:
            return worker.call(_macs_per_second, control_case(device).but(frames=8, threads=threads))

    def estimate(record: Record) -> Estimate:
        if record.macs is None or record.params is None:
            return Estimate()
        if effort is None or record.status != "ok":
            return Estimate(estimated_case_s=_TYPICAL_COUNT_S)
        call_s = record.macs / rate(record.device, record.threads)
        process_s = _CALLS_PER_PROCESS * call_s + record.params / _PARAMETERS_BUILT_PER_S
        case_s = max(effort.budget_s(per_round) / per_round, effort.min_processes * process_s)
        preparation_s = runtime_of(record).typical_preparation_s
        return Estimate(estimated_latency_ms=1000 * call_s, estimated_case_s=case_s + preparation_s)

    return [(record, estimate(record)) for record in work.saved().values()]
