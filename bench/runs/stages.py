"""The stages that cases go through, and the study that each command makes of them."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from framecost.bench.claims import probe_and_check
from framecost.bench.counting.cases import counts_of, is_built_by_user, trace_case
from framecost.bench.host.allowance import usable_cores
from framecost.bench.host.devices import DEVICES
from framecost.bench.host.machine import memory_limit_mb
from framecost.bench.planning.plan import Plan
from framecost.bench.planning.suite import Suite
from framecost.bench.probing.search import find_behaviour, probe_order
from framecost.bench.profiling.profiler import profile_case
from framecost.bench.records.case import Case
from framecost.bench.records.files import OwnFiles
from framecost.bench.records.measurements import Counts, Measurement, Outcome, Supplied, Timing
from framecost.bench.records.record import Record, Run
from framecost.bench.runs.exporting import export_stages
from framecost.bench.runs.pipeline import Groups, Pipeline, Stage, Study
from framecost.bench.runs.untimed import Job, Untimed, refusal
from framecost.bench.timing.effort import EFFORTS, Effort
from framecost.bench.timing.later_calls import check_later_calls
from framecost.bench.timing.rounds import Round, rounds_of
from framecost.bench.timing.timings import levelled_across_rounds
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker
from framecost.errors import InputError
from framecost.models.registry import lookup

# Small rounds lose little to an interruption; a group of models on one input may make one larger.
_USUAL_SWEEP_ROUND, _LARGEST_SWEEP_ROUND, _LARGEST_TABLE_ROUND = 8, 16, 32
_CONTROL_THREADS = 4
_COUNT = partial(counts_of, identify=True)


def _plain(case: Case) -> Case:
    return case.but(runtime="torch", optimize="none", allocator="keep", dtype="float32", threads=1, fps=None)


@dataclass
class Count(Untimed):
    """Counts from shapes. `lacks_room` is told the memory that a case needs at least, before it is ever run."""

    name: str = "count"
    title: str = "Counting"
    job: Job = _COUNT
    lacks_room: Callable[[Case, float], list[Outcome]] = lambda case, need_mb: []

    def verdict(self, case: Case, measurement: Measurement) -> list[Outcome]:
        assert isinstance(measurement, Counts)
        return self.lacks_room(case, measurement.estimated_memory_mb or 0)


def _refuse_if_too_large(case: Case, need_mb: float) -> list[Outcome]:
    if need_mb > (free := memory_limit_mb(None, case.device)):
        raise InputError(
            f"{case.model} needs at least {need_mb / 1000:.1f} GB, and {free / 1000:.1f} GB can be spared. "
            "Lower --frames, --size or --batch, or use `framecost count`, which needs no memory."
        )
    return []


def _fail_if_too_large(limits: Limits, case: Case, need_mb: float) -> list[Outcome]:
    limit = memory_limit_mb(limits.memory_mb, case.device)
    cause = f"It needs at least {need_mb:,.0f} MB, and the limit is {limit:,.0f} MB. Raise --max-memory."
    return [Outcome(status="out-of-memory", error=cause)] if need_mb > limit else []


def count_in_rows(limits: Limits) -> Count:
    """A count whose every failure is a row."""
    return Count(refuses=lambda *_: False, lacks_room=partial(_fail_if_too_large, limits))


TRACE = Untimed(
    "trace",
    "Tracing with fvcore",
    trace_case,
    _plain,
    applies=lambda case: case.mode == "inference" and not lookup(case.model).is_graph,
    excuse="fvcore could not trace it.",
)
LATER_CALLS = Untimed(
    "later calls",
    "Checking later calls",
    check_later_calls,
    lambda case: _plain(case).but(video=None, mode="stream" if case.mode == "stream" else "inference"),
    applies=is_built_by_user,
    excuse="Its later calls could not be checked against the counted one.",
)
_NOT_PROBED = "It could not be probed."


def _can_be_probed(case: Case) -> bool:
    return not (lookup(case.model).is_video_language or lookup(case.model).is_graph)


_CLAIMS = Untimed("claims", "Probing and checking claims", probe_and_check, _plain, _can_be_probed, _NOT_PROBED)


def control_case(device: str) -> Case:
    """The case that every round of a sweep times, to show drift. `classes` keeps it apart from anyone's own case."""
    threads = min(usable_cores(), _CONTROL_THREADS)
    return Case(model="pool-avg", backbone="resnet18", frames=2, size=112, classes=11, device=device, threads=threads)


@dataclass
class InRounds(Stage):
    """Times cases in alternation with their baselines. A sweep has many rounds, so each also times a control case."""

    effort: Effort
    # Cases for which this is equal make the same call, and are timed once.
    call_of: Callable[[Case], Hashable] = lambda case: case
    name, title = "time", "Timing"

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        is_sweep, rows = pipeline.work.is_sweep, pipeline.rows
        self._alike: dict[Hashable, list[Case]] = {}
        for case in cases:
            self._alike.setdefault(self.call_of(case), []).append(case)
        cases = [first for first, *_ in self._alike.values()]
        if not is_sweep or pipeline.pool.device != "cpu":
            pipeline.pool.end_workers()
        needs = {case: row.estimated_memory_mb or 0 for case, row in rows.items() if row.status == "ok"}
        baselines = {case: base if (base := pipeline.study.plan.baselines[case]) in needs else None for case in cases}
        most = _LARGEST_SWEEP_ROUND + 1 if is_sweep else _LARGEST_TABLE_ROUND
        rounds = rounds_of(baselines, needs, most, pipeline.study.limits.memory_mb)
        for position, members in enumerate(rounds, 1):
            control = control_case(members[0].device) if is_sweep else None
            progress = partial(pipeline.progress, position=position, rounds=len(rounds))
            self._time(pipeline, {case: baselines[case] for case in members}, control, progress)

    def _time(
        self,
        pipeline: Pipeline,
        baselines: dict[Case, Case | None],
        control: Case | None,
        progress: Callable[[float], None],
    ) -> None:
        number = Timing(round=pipeline.journal.last_round + 1)

        def start_worker(case: Case) -> Worker:
            # The control case comes first, and so starts any worker that is shared.
            is_apart = case == control and not DEVICES[case.device].is_exclusive()
            return Worker(case.threads, Limits() if is_apart else pipeline.study.limits, case.device)

        def save_failure(case: Case, failure: CaseFailure) -> None:
            if case in baselines:
                pipeline.add({each: [failure.outcome(), number] for each in self._alike[self.call_of(case)]})

        timing = Round(baselines, self.effort, start_worker, control=control, exports=pipeline.exports)
        timed = timing.run(progress, save_failure)
        done = [case for case in baselines if case in timed]
        for case in done:
            # A baseline is timed in each round of its followers, and its row shows only one of them.
            if (baseline := baselines[case]) and baseline not in baselines:
                timed[case] = levelled_across_rounds(timed[case], pipeline.work.record_of(baseline) or Timing())
        pipeline.add({each: [timed[case], number] for case in done for each in self._alike[self.call_of(case)]})
        for case in done:
            if stored := pipeline.work.scaled_to_an_earlier(case):
                pipeline.journal.replace(stored, [levelled_across_rounds(row, timed[case]) for row in stored])
        progress(1)


@dataclass
class OneByOne(Stage):
    """A job that times itself, and so runs alone. A worker serves the cases of one runtime, unless one brings it down.

    `setup` is run first in each new worker, and its failure ends the command. So does bad input to a sole case.
    """

    name: str
    title: str
    job_for: Callable[[Pipeline, Case], Job]
    setup: Callable[[Case, Path], Measurement] | None = None
    sole_case: bool = True
    # A file that the job writes.
    leaves: Path | None = None

    def has_left_its_files(self, record: Record) -> bool:
        return self.leaves is None or bool(OwnFiles(self.leaves.parent).matching(self.leaves.name))

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        pipeline.pool.end_workers()
        worker, runtime = None, None
        with ExitStack() as stack:
            for done, case in enumerate(cases, 1):
                if worker is None or worker.closed or case.runtime != runtime:
                    stack.close()
                    runtime = case.runtime
                    worker = stack.enter_context(Worker(case.threads, pipeline.study.limits, case.device))
                    try:
                        shared = [worker.call(self.setup, case, pipeline.exports)] if self.setup else []
                    except CaseFailure as failure:
                        raise refusal(case, failure) from None
                try:
                    if cause := pipeline.rows[case].doubts.get("latency"):
                        raise CaseFailure("error", cause, bad_input=True)
                    measured = [*shared, worker.call(self.job_for(pipeline, case), case)]
                except CaseFailure as failure:
                    if self.sole_case and failure.bad_input:
                        raise InputError(failure.cause) from None
                    measured = [failure.outcome()]
                pipeline.add({case: measured})
                pipeline.progress(done / len(cases))


def sweep_batches(groups: Groups) -> Iterator[list[Case]]:
    """The cases to time together. A group is split only if it is too large for a round."""
    batch: list[Case] = []
    # A sweep that fits in one round needs no correction for drift.
    for group in groups if sum(map(len, groups)) > _LARGEST_SWEEP_ROUND else [list(chain(*groups))]:
        for start in range(0, len(group), _LARGEST_SWEEP_ROUND):
            part = group[start : start + _LARGEST_SWEEP_ROUND]
            if batch and len(batch) + len(part) > _USUAL_SWEEP_ROUND:
                yield batch
                batch = []
            batch += part
    if batch:
        yield batch


def sweep_study(plan: Plan, suite: Suite, run: Run, export: Path | None = None) -> Study:
    """Count, trace and time. Any failure is a row, and a record from a more thorough run is as good as done."""
    limits, efforts = suite.limits(), list(EFFORTS)
    if suite.counts_only:
        return Study(plan, [Count(refuses=lambda *_: False)], run, limits, ["counts", *efforts])

    def needs_order(case: Case) -> bool:
        """Whether to probe order: a model that keeps up, or fits a budget, is of little use if it cannot see it."""
        return _can_be_probed(case) and (case.mode == "stream" or bool(suite.budget_ms or suite.budget_mb))

    order = Untimed("order", "Probing", probe_order, _plain, needs_order, _NOT_PROBED)
    stages = [
        count_in_rows(limits),
        TRACE,
        LATER_CALLS,
        order,
        *export_stages(plan.cases, keep=export),
        InRounds(EFFORTS[suite.effort]),
    ]
    return Study(plan, stages, run, limits, efforts[efforts.index(suite.effort) :], batches=sweep_batches)


def _refuses(optional: Collection[Case], case: Case, failure: CaseFailure) -> bool:
    return failure.bad_input and not (failure.status == "unsupported" and case in optional)


def table_stages(
    effort: str, *, claims: bool, optional: Collection[Case] = (), exporting: Sequence[Stage] = ()
) -> list[Stage]:
    """A sweep's stages plus claims. Bad input is refused before any long work, unless the case is `optional`."""
    count = Count(refuses=partial(_refuses, optional), lacks_room=_refuse_if_too_large)
    return [count, TRACE, LATER_CALLS, *([_CLAIMS] if claims else []), *exporting, InRounds(EFFORTS[effort])]


def table_study(
    plan: Plan,
    run: Run,
    limits: Limits,
    supplied: Mapping[Case, Supplied],
    optional: Sequence[Case],
    export: Path | None = None,
    *,
    counts_only: bool = False,
) -> Study:
    if counts_only:
        return Study(plan, [Count(refuses=partial(_refuses, optional))], run, limits, ["counts"], supplied)
    stages = table_stages(
        run.effort,
        claims=run.kind in ("comparison", "efficiency", "modern"),
        optional=optional,
        exporting=export_stages(plan.cases, keep=export),
    )
    return Study(plan, stages, run, limits, [run.effort], supplied)


def count_study(plan: Plan, run: Run, limits: Limits, by: str | None, fvcore: bool) -> Study:
    trace = [Untimed("trace", TRACE.title, trace_case)] if fvcore else []
    return Study(plan, [Count(job=partial(_COUNT, by=by)), *trace], run, limits, [f"{by} {fvcore}"])


def probe_study(plan: Plan, run: Run, limits: Limits, layer: str | None, shrink: bool) -> Study:
    # Counting first gives a model that rejects the clip its clear error.
    job, alone = partial(find_behaviour, layer=layer, shrink=shrink), len(plan.cases) == 1
    stages = [Count(), Untimed("probe", "Probing", job, refuses=lambda case, failure: alone and failure.bad_input)]
    return Study(plan, stages, run, limits, [f"{layer} {shrink}"])


def profile_study(case: Case, run: Run, limits: Limits, trace: Path | None) -> Study:
    job = partial(profile_case, effort=EFFORTS[run.effort], trace=trace)
    stages = [Count(), LATER_CALLS, OneByOne("profile", "Profiling", lambda *_: job, leaves=trace)]
    return Study(Plan.alone([case]), stages, run, limits, [f"{run.effort} {bool(trace)}"])
