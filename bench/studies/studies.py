"""The study that each command makes, which says what stages its cases go through, and a sweep's dry run.

There are three general kinds of stage. An `Untimed` stage runs a job for each case, in several workers at once, and
`Count` is one of those. `InRounds` times the cases in alternation. `RunsAlone` runs a job that does its own timing.

A stage starts with its name in stored rows, its title in the progress bar, and its job. `case_to_run` resets the
settings that do not matter to the job, so that cases which are then equal share one run. `applies` picks the cases that
need the job. With a `failure_note`, a failure of the job only adds that note to the row.

A `Run` describes the command, a `Plan` holds its cases, and `Limits` are the workers' time and memory. A failure has
`bad_input` if the user must change the request. A stage's `ends_command` says whether a failure stops the command, and
by default those with bad input do. A stored row is reused only if its study had the same `settings`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from framecost.bench.claims import probe_and_check
from framecost.bench.counting.cases import count_case, counts_of, is_built_by_user, trace_case
from framecost.bench.host.machine import memory_limit_mb
from framecost.bench.language.generation import Generate
from framecost.bench.planning.gpus import gpus_named
from framecost.bench.planning.plan import Plan
from framecost.bench.planning.suite import Suite
from framecost.bench.probing.search import find_behaviour, probe_order
from framecost.bench.profiling.profiler import profile_case
from framecost.bench.records.case import Case
from framecost.bench.records.journal import Journal
from framecost.bench.records.measurements import Estimate, LaterCalls, Outcome, Supplied
from framecost.bench.records.record import Record, Run
from framecost.bench.runs.pipeline import Progress
from framecost.bench.runs.pipeline import measure as measure_study
from framecost.bench.runs.resume import Worklist
from framecost.bench.runs.stages import Count, InRounds, RunsAlone, Untimed, control_case, sweep_batches
from framecost.bench.runs.study import Stage, Study, all_together
from framecost.bench.runtimes import runtime_of
from framecost.bench.streams.capacity import CountStreams
from framecost.bench.studies.advising import Advise
from framecost.bench.studies.estimates import FIND_SYNCS, Estimates
from framecost.bench.studies.exporting import export_stages
from framecost.bench.timing.effort import EFFORTS
from framecost.bench.timing.later_calls import check_later_calls
from framecost.bench.timing.ready import measure
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker
from framecost.bench.workload.build import build
from framecost.errors import InputError
from framecost.models.registry import lookup

# These figures serve a dry run's estimates. A process makes about this many calls: a warm-up, a turn or two, and its
# share of the calls that time data movement and that fvcore traces.
_CALLS_PER_PROCESS = 4
_PARAMETERS_BUILT_PER_S = 50e6
# The seconds that a case takes if it is only counted.
_TYPICAL_COUNT_S = 0.3


def _without_speed_settings(case: Case) -> Case:
    """The case without the settings that change neither its forward pass nor what it sees."""
    # The allocator "keep" is the default, which reuses freed memory.
    plain_settings = {"runtime": "torch", "optimize": "none", "allocator": "keep", "dtype": "float32", "threads": 1}
    return case.but(**plain_settings, fps=None, optimizer="sgd", new_tokens=None)


def _as_probed(case: Case) -> Case:
    """The case as it is probed, which is always on the CPU."""
    return _without_speed_settings(case).but(device="cpu")


def _refuse_if_too_large(case: Case, need_mb: float) -> list[Outcome]:
    """End the command if the case cannot fit in memory."""
    if need_mb > (free := memory_limit_mb(asked_mb=None, device=case.device)):
        raise InputError(
            f"{case.model} needs at least {need_mb / 1000:.1f} GB, and {free / 1000:.1f} GB can be spared. "
            "Lower --frames, --size or the batch, or use `framecost count`, which needs no memory."
        )
    return []


def _fail_if_too_large(limits: Limits, case: Case, need_mb: float) -> list[Outcome]:
    """Give the case a failed row if it cannot fit in memory."""
    limit = memory_limit_mb(limits.memory_mb, case.device)
    cause = f"It needs at least {need_mb:,.0f} MB, and the limit is {limit:,.0f} MB. Raise --max-memory."
    return [Outcome(status="out-of-memory", error=cause)] if need_mb > limit else []


def count_with_failed_rows(limits: Limits) -> Count:
    """A counting stage in which a failure becomes the case's row, and never ends the command."""
    return Count(ends_command=lambda *_: False, check_memory=partial(_fail_if_too_large, limits))


# The library fvcore counts the model too, as a second opinion. Its trace is unrelated to those of `advice/`.
FVCORE_COUNT = Untimed(
    "trace",
    "Tracing with fvcore",
    trace_case,
    case_to_run=_without_speed_settings,
    # A model that `is_graph` is an ONNX file, which torch cannot run.
    applies=lambda case: case.mode == "inference" and not lookup(case.model).is_graph,
    failure_note="fvcore could not trace it.",
)
# This checks that a user's model does the same work in later calls as in the one that was counted.
LATER_CALLS = Untimed(
    "later calls",
    "Checking later calls",
    check_later_calls,
    case_to_run=lambda case: _without_speed_settings(case).but(
        video=None, mode="stream" if case.mode == "stream" else "inference"
    ),
    applies=is_built_by_user,
    failure_note="Its later calls could not be checked against the counted one.",
    # A call that spends much time outside torch may only have waited for another case's job, so it is checked again
    # alone.
    is_repeated_alone=lambda found: isinstance(found, LaterCalls) and found.outside_torch_share is not None,
)
_NOT_PROBED_NOTE = "It could not be probed."


def _can_be_probed(case: Case) -> bool:
    entry = lookup(case.model)
    return not (entry.is_video_language or entry.is_graph or entry.is_generator)


_CHECK_CLAIMS = Untimed(
    "claims",
    "Probing and checking claims",
    probe_and_check,
    case_to_run=_as_probed,
    applies=_can_be_probed,
    failure_note=_NOT_PROBED_NOTE,
)


def _as_counted(case: Case) -> Case:
    """Count a tf32 case in float32. The counts are the same, and a machine without TF32 can then estimate the case."""
    return case.but(dtype="float32") if case.dtype == "tf32" else case


def _with_estimates(study: Study, suite: Suite) -> Study:
    """Add the estimates for the suite's GPUs, if it names any, after the count."""
    if not (gpus := gpus_named(suite.gpu or ())):
        return study
    count, *others = study.stages
    assert isinstance(count, Count)
    if not any(isinstance(stage, InRounds) for stage in others):
        count = replace(count, case_to_run=_as_counted)
    return replace(study, stages=[count, Estimates(gpus), *others])


def _generation_stages(plan: Plan, effort: str) -> list[Stage]:
    """The stage that times a language model's new tokens, or none if no case asks for any."""
    return [Generate(EFFORTS[effort])] if any(case.new_tokens for case in plan.cases) else []


def sweep_study(plan: Plan, suite: Suite, run: Run, export: Path | None = None) -> Study:
    """A sweep's study, which counts, checks, exports and times. A case that fails gets a failed row."""
    limits = suite.limits()
    if suite.counts_only:
        study = Study(plan, [Count(ends_command=lambda *_: False)], run, limits)
        return _with_estimates(study, suite)

    def needs_order(case: Case) -> bool:
        """Whether to probe if the model's output depends on the order of its frames.

        That matters when a model is being chosen: for a stream, or to fit a budget of time or memory.
        """
        return _can_be_probed(case) and (case.mode == "stream" or bool(suite.budget_ms or suite.budget_mb))

    order = Untimed(
        "order", "Probing", probe_order, case_to_run=_as_probed, applies=needs_order, failure_note=_NOT_PROBED_NOTE
    )
    # With --fps, this finds how many live streams keep up together.
    count_streams = CountStreams(EFFORTS[suite.effort], chooses_threads=not suite.threads, budget_ms=suite.budget_ms)
    stages = [
        count_with_failed_rows(limits),
        FVCORE_COUNT,
        LATER_CALLS,
        order,
        *export_stages(plan.cases, keep=export),
        *_generation_stages(plan, suite.effort),
        *([count_streams] if suite.values_on("fps") else []),
        InRounds(EFFORTS[suite.effort]),
    ]
    # A sweep takes a few cases at a time through all its stages.
    study = Study(plan, stages, run, limits, batches=sweep_batches)
    return _with_estimates(study, suite)


def _ends_command(optional: Collection[Case], case: Case, failure: CaseFailure) -> bool:
    """Whether a failure ends the command. Bad input does, unless the case is `optional` and merely unsupported."""
    return failure.bad_input and not (failure.status == "unsupported" and case in optional)


def table_stages(
    effort: str, *, claims: bool, optional: Collection[Case] = (), before_timing: Sequence[Stage] = ()
) -> list[Stage]:
    """The stages of a table: counting, checking, the claims if asked for, and timing.

    Bad input is refused before any long work, except that an `optional` case which is unsupported gets a row.
    """
    count = Count(ends_command=partial(_ends_command, optional), check_memory=_refuse_if_too_large)
    return [
        count,
        FVCORE_COUNT,
        LATER_CALLS,
        *([_CHECK_CLAIMS] if claims else []),
        *before_timing,
        InRounds(EFFORTS[effort]),
    ]


def table_study(
    plan: Plan,
    suite: Suite,
    run: Run,
    supplied: Mapping[Case, Supplied],
    optional: Sequence[Case],
    export: Path | None = None,
) -> Study:
    """A table's study.

    `supplied` is what the user said about each case, such as its label. An `optional` case may be unsupported without
    ending the command. `export` is the folder in which to keep ONNX files.
    """
    limits = suite.limits()
    if suite.counts_only:
        study = Study(plan, [Count(ends_command=partial(_ends_command, optional))], run, limits, supplied=supplied)
        return _with_estimates(study, suite)
    stages = table_stages(
        run.effort,
        # These kinds are the comparison of the article's approaches, a table for a paper, and the modern preset.
        claims=run.kind in ("comparison", "efficiency", "modern"),
        optional=optional,
        before_timing=[*export_stages(plan.cases, keep=export), *_generation_stages(plan, run.effort)],
    )
    return _with_estimates(Study(plan, stages, run, limits, supplied=supplied), suite)


def count_study(plan: Plan, suite: Suite, run: Run, by: str | None, fvcore: bool) -> Study:
    """A study that only counts. `by` adds a breakdown by "module" or "operator", and `fvcore` that library's count."""
    trace = [Untimed("trace", FVCORE_COUNT.title, trace_case)] if fvcore else []
    # `identify` adds a digest of a user's model, by which a later command can tell that it is unchanged.
    stages = [Count(job=partial(counts_of, identify=True, by=by)), *trace]
    return _with_estimates(Study(plan, stages, run, suite.limits(), settings=f"{by} {fvcore}"), suite)


def probe_study(plan: Plan, run: Run, limits: Limits, layer: str | None, shrink: bool) -> Study:
    """A study that probes each model. `layer` names a layer to watch, and `shrink` allows smaller frames."""
    # Counting comes first, since it gives a clear error for a model that rejects the clip.
    job = partial(find_behaviour, layer=layer, shrink=shrink)
    alone = len(plan.cases) == 1
    stages = [Count(), Untimed("probe", "Probing", job, ends_command=lambda case, failure: alone and failure.bad_input)]
    return Study(plan, stages, run, limits, settings=f"{layer} {shrink}")


def profile_study(case: Case, run: Run, limits: Limits, trace: Path | None, *, tries_fixes: bool) -> Study:
    """A study that profiles one case and advises on it. `trace` is a file for the profiler's timeline."""
    effort = EFFORTS[run.effort]
    profiling = RunsAlone(
        "profile", "Profiling", job_for=lambda *_: partial(profile_case, effort=effort, trace=trace), output_file=trace
    )
    stages = [Count(), LATER_CALLS, FIND_SYNCS, profiling, Advise(effort, tries_fixes, latency_stage=profiling)]
    # `Plan.alone` gives the case no baseline.
    return Study(Plan.alone([case]), stages, run, limits, settings=f"{run.effort} {bool(trace)} {tries_fixes}")


def _macs_per_second(case: Case) -> float:
    call = build(case).call()
    return count_case(case).macs / measure(call.module, *call.args).latency_ms * 1000


def dry_run(sweep: Study, progress: Progress) -> list[tuple[Record, Estimate]]:
    """Count the sweep's cases, saving nothing, and estimate their times from a small ResNet's rate on this machine."""
    counting = replace(sweep, stages=sweep.stages[:1], batches=all_together)
    counted = measure_study(Worklist(counting, Journal(folder=None, warn=print)), progress)
    # A sweep times each batch of cases as one round, and the first batch is taken to be typical.
    per_round = len(next(sweep.batches(sweep.plan.groups)))
    effort = next((stage.effort for stage in sweep.stages if isinstance(stage, InRounds)), None)

    @cache
    def macs_per_second(device: str, threads: int) -> float:
        with Worker(threads, Limits(), device) as worker:
            return worker.call(_macs_per_second, control_case(device).but(frames=8, threads=threads))

    def estimate(record: Record) -> Estimate:
        if record.macs is None or record.params is None:
            return Estimate()
        if effort is None or record.status != "ok":
            return Estimate(estimated_case_s=_TYPICAL_COUNT_S)
        call_s = record.macs / macs_per_second(record.device, record.threads)
        process_s = _CALLS_PER_PROCESS * call_s + record.params / _PARAMETERS_BUILT_PER_S
        case_s = max(effort.budget_s(per_round) / per_round, effort.min_processes * process_s)
        preparation_s = runtime_of(record).typical_preparation_s
        return Estimate(estimated_latency_ms=1000 * call_s, estimated_case_s=case_s + preparation_s)

    return [(record, estimate(record)) for record in counted.values()]
