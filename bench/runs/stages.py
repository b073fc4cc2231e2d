"""The stages that cases go through: those that time nothing, those timed in rounds, and those that run alone.

A stage overrides some members of `Stage`. Its `name` is what drafts and scopes call it, and its `title` is what the
progress bar shows. `scope` gives what it adds to a row's scope, and `is_still_good` says whether a stored row's results
can be reused. The pipeline that runs a stage holds the cases' `rows`, a `pool` of workers, and the folder of `exports`
for other runtimes. A batch is a list of cases that go through all the stages together.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from framecost.bench.counting.cases import counts_of
from framecost.bench.host.allowance import usable_cores
from framecost.bench.host.user_code import is_users
from framecost.bench.planning.sources import watch_worker_files
from framecost.bench.records.case import Case
from framecost.bench.records.files import OwnFiles
from framecost.bench.records.measurement import Measurement
from framecost.bench.records.measurements import Counts, Outcome, Timing
from framecost.bench.records.record import Record
from framecost.bench.records.superseding import scope_at_effort
from framecost.bench.runs.study import Groups, Pipeline, Stage
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.empty_blocks import Insertion
from framecost.bench.timing.rounds import Round
from framecost.bench.timing.splitting import Splitter
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker
from framecost.bench.workload.build import is_all_ours
from framecost.errors import InputError
from framecost.models.registry import lookup

# These are numbers of cases in a round. An interruption loses the round that is being timed, so a sweep's rounds are
# small. A round is larger than the usual size only to keep the models on one input together.
_USUAL_SWEEP_ROUND = 8
_LARGEST_SWEEP_ROUND = 16
_LARGEST_TABLE_ROUND = 32
# The control case is small, and would not keep more than this many threads busy.
_CONTROL_THREADS = 4


Job = Callable[[Case], Measurement]
# A job's measurement, and the user's files that its worker has used.
JobResult = tuple[Measurement, set[Path]]


def refusal(case: Case, failure: CaseFailure) -> InputError:
    """The error that ends the command for a case's failure. It names the model, unless the cause already does."""
    file_name = Path(case.model.rpartition(":")[0]).name or case.model
    return InputError(failure.cause if file_name in failure.cause else f"{case.model}: {failure.cause}")


def _as_it_is(case: Case) -> Case:
    return case


def _with_users_files(job: Job, case: Case) -> JobResult:
    """Run a job in a worker, and say which of the user's files that worker has used."""
    if lookup(case.model).origin != "user":
        return job(case), set()
    # This starts noting the files that the worker reads or imports, and `used` lists them. The video is an input, and
    # no source of the model, so it is left out.
    used = watch_worker_files()
    measurement = job(case)
    video = case.video and Path(case.video).absolute()
    files = {file for file in used() if is_users(file) and not (video and file.is_relative_to(video))}
    return measurement, files


@dataclass
class Untimed(Stage):
    """A job that times nothing, so that cases run side by side in the pool's workers."""

    name: str
    title: str
    job: Job
    # This resets a case's settings that do not matter to the job. Cases that are then equal share one run.
    case_to_run: Callable[[Case], Case] = _as_it_is
    # The cases for which this is false pass the stage untouched.
    applies: Callable[[Case], bool] = lambda case: True
    # If this is set, a failure of the job only adds a note that starts with it. Otherwise the case fails.
    failure_note: str | None = None
    # Whether a failure ends the whole command. `bad_input` means that the user must change the request.
    ends_command: Callable[[Case, CaseFailure], bool] = lambda case, failure: failure.bad_input
    # Whether another case's job may have caused this result, as by holding a lock. The job is then run again alone.
    is_repeated_alone: Callable[[Measurement], bool] = lambda measurement: False

    def scope(self, case: Case) -> dict[str, str]:
        return super().scope(case) if self.applies(case) else {}

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        pipeline.add({case: [] for case in cases if not self.applies(case)})
        # The largest cases go first, so that no worker is left with a long job at the end.
        macs = {case: row.macs for case, row in pipeline.rows.items() if row.macs is not None}
        cases_by_run: dict[Case, list[Case]] = {}
        for case in sorted(filter(self.applies, cases), key=lambda case: macs.get(case, 0), reverse=True):
            cases_by_run.setdefault(self.case_to_run(case), []).append(case)
        for finished, (run, result) in enumerate(self._results(pipeline, cases_by_run), 1):
            pipeline.add({case: self._measurements(pipeline, case, result) for case in cases_by_run[run]})
            pipeline.progress(finished / len(cases_by_run))

    def _results(
        self, pipeline: Pipeline, cases_by_run: Mapping[Case, list[Case]]
    ) -> Iterator[tuple[Case, JobResult | CaseFailure]]:
        """Run the job on each key of `cases_by_run`, and yield the key with its result."""

        def needs_new_worker(run: Case, result: JobResult) -> bool:
            """Whether the model had to run on a real clip to be counted.

            Such a model may have cached the clip in a global, which would affect the worker's next job.
            """
            # In the counting stage the result says so. In later stages the case's row does.
            measurement, _ = result
            counts = measurement if isinstance(measurement, Counts) else pipeline.rows[cases_by_run[run][0]]
            return counts.counted_by == "running"

        job = partial(_with_users_files, self.job)
        to_repeat = []
        for run, result in pipeline.pool.map(job, list(cases_by_run), needs_new_worker):
            if len(cases_by_run) > 1 and not isinstance(result, CaseFailure) and self.is_repeated_alone(result[0]):
                to_repeat.append(run)
            else:
                yield run, result
        for run in to_repeat:
            yield from pipeline.pool.map(job, [run], needs_new_worker)

    def _measurements(self, pipeline: Pipeline, case: Case, result: JobResult | CaseFailure) -> list[Measurement]:
        """What a case's row gets from the job's result or failure. The files that the job used become its sources."""
        if not isinstance(result, CaseFailure):
            row = pipeline.rows[case]
            measurement, files = result
            files = {file for file in files if not file.is_relative_to(pipeline.exports)}
            # A row's `sources` are digests of the user's files, by which a later command notices an edit.
            pipeline.rows[case] = row.but(sources=row.sources | pipeline.sources.describe(case.model, files))
            return self.to_add(case, row, measurement)
        if self.failure_note:
            # A model on the meta device has no values to run on. The stage that fails its case says so, once.
            if pipeline.rows[case].built_on_meta and result.status == "unsupported":
                return []
            return [Outcome(notes=[f"{self.failure_note} {result.cause}"])]
        if self.ends_command(case, result):
            raise refusal(case, result)
        return [result.outcome()]

    def to_add(self, case: Case, row: Record, measurement: Measurement) -> list[Measurement]:
        """What a row gets from the job's result."""
        return [measurement]


@dataclass
class Count(Untimed):
    """Counts a case's work from its tensors' shapes.

    `check_memory` gets the least memory that the case needs, and may fail the case before it runs.
    """

    name: str = "count"
    title: str = "Counting"
    # With `identify`, the counts include a digest of a user's model.
    job: Job = partial(counts_of, identify=True)  # noqa: RUF009
    check_memory: Callable[[Case, float], list[Outcome]] = lambda case, need_mb: []

    def to_add(self, case: Case, row: Record, measurement: Measurement) -> list[Measurement]:
        assert isinstance(measurement, Counts)
        # More memory would not let a model on the meta device run. The stage that needs its values says so.
        if measurement.estimated_memory_mb is None or measurement.built_on_meta:
            return [measurement]
        return [measurement, *self.check_memory(case, measurement.estimated_memory_mb)]


def control_case(device: str) -> Case:
    """The case that every round of a sweep times, to show drift.

    Its unusual number of classes keeps it from being equal to a case that the user asks for.
    """
    threads = min(usable_cores(), _CONTROL_THREADS)
    # The model pool-avg runs its backbone on each frame, and averages the features.
    return Case(model="pool-avg", backbone="resnet18", frames=2, size=112, classes=11, device=device, threads=threads)


@dataclass
class InRounds(Stage):
    """Times cases in alternation with their baselines. A sweep has many rounds, so each also times a control case."""

    effort: Effort
    # Cases for which this is equal make the same call, and are timed once.
    call_of: Callable[[Case], Hashable] = lambda case: case
    name = "time"
    title = "Timing"
    # A stored row loses its fields of this type before the stage runs on it again.
    fills = Timing

    def scope(self, case: Case) -> dict[str, str]:
        # The scope names this effort and every lower one, so that a careful row also answers a request for a quick one.
        return scope_at_effort(self.name, self.effort.name)

    def is_still_good(self, record: Record) -> bool:
        # A row is `busy` if other work took the cores while it was timed. Such a row is timed again.
        return not record.busy

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        is_sweep = pipeline.study.is_sweep
        rows = pipeline.rows
        self._cases_by_call: dict[Hashable, list[Case]] = {}
        for case in cases:
            self._cases_by_call.setdefault(self.call_of(case), []).append(case)
        cases = [first for first, *_ in self._cases_by_call.values()]
        # A sweep on the CPU keeps the pool's workers for its next batch. Otherwise their memory is needed now.
        if not is_sweep or pipeline.pool.device != "cpu":
            pipeline.pool.end_workers()
        memory_mb = {case: row.estimated_memory_mb for case, row in rows.items() if row.estimated_memory_mb is not None}
        baselines: dict[Case, Case | None] = {}
        for case in cases:
            baseline = pipeline.study.plan.baselines[case]
            baselines[case] = baseline if baseline and rows[baseline].status == "ok" else None
        # A sweep's batch may bring along a baseline from another batch.
        most_cases = _LARGEST_SWEEP_ROUND + 1 if is_sweep else _LARGEST_TABLE_ROUND
        splitter = Splitter(baselines, memory_mb, limit_mb=pipeline.study.limits.memory_mb)
        rounds = splitter.rounds(most_cases)
        for position, members in enumerate(rounds, 1):
            control = control_case(members[0].device) if is_sweep else None
            progress = partial(pipeline.progress, position=position, rounds=len(rounds))
            self._time(pipeline, {case: baselines[case] for case in members}, splitter.insertions, control, progress)

    def _time(
        self,
        pipeline: Pipeline,
        baselines: dict[Case, Case | None],
        insertions: Mapping[Case, Insertion],
        control: Case | None,
        progress: Callable[[float], None],
    ) -> None:
        """Time one round, whose cases are the keys of `baselines`, and add the results to the pipeline."""
        # Rounds are numbered through the whole folder, and each row stores the number of its own.
        round_number = Timing(round=pipeline.journal.last_round + 1)

        def start_worker(case: Case, environment: Mapping[str, str] | None = None) -> Worker:
            limits = Limits() if case == control else pipeline.study.limits
            return Worker(case.threads, limits, case.device, environment)

        def save_failure(case: Case, failure: CaseFailure) -> None:
            if case in baselines:
                pipeline.add(
                    {each: [failure.outcome(), round_number] for each in self._cases_by_call[self.call_of(case)]}
                )

        has_foreign = not all(map(is_all_ours, {*baselines, *filter(None, baselines.values())}))
        timing = Round(
            baselines,
            self.effort,
            start_worker,
            control=control,
            exports=pipeline.exports,
            has_foreign=has_foreign,
            insertions=insertions,
        )
        timed = timing.run(progress, save_failure)
        done = [case for case in baselines if case in timed]
        pipeline.add(
            {each: [timed[case], round_number] for case in done for each in self._cases_by_call[self.call_of(case)]}
        )
        progress(1)


@dataclass
class RunsAlone(Stage):
    """A job that times itself, and so runs alone. Cases on the same runtime share a worker, until one crashes it.

    `setup` is run first in each new worker, and its failure ends the command. `bad_input_ends_command` is set when the
    user named just one thing to measure. Without it, a case with bad input gets a failed row.
    """

    name: str
    title: str
    # This makes the job for a case. It is called in the command's process, and the job in the worker.
    job_for: Callable[[Pipeline, Case], Job]
    # This is given the worker's first case, and the folder of exports.
    setup: Callable[[Case, Path], Measurement] | None = None
    bad_input_ends_command: bool = True
    # A file that the job writes. If it has gone, the case is measured again.
    output_file: Path | None = None

    def is_still_good(self, record: Record) -> bool:
        # `OwnFiles` lists the files that framecost wrote in a folder and that are unchanged since.
        return self.output_file is None or bool(
            OwnFiles(self.output_file.parent).matching(re.escape(self.output_file.name))
        )

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        pipeline.pool.end_workers()
        worker = None
        runtime = None
        with ExitStack() as stack:
            for done, case in enumerate(cases, 1):
                if worker is None or worker.closed or case.runtime != runtime:
                    stack.close()
                    runtime = case.runtime
                    worker = stack.enter_context(Worker(case.threads, pipeline.study.limits, case.device))
                    try:
                        setup_results = [worker.call(self.setup, case, pipeline.exports)] if self.setup else []
                    except CaseFailure as failure:
                        raise refusal(case, failure) from None
                try:
                    # An earlier stage may have found that the case's time must be withheld. The job is then not run.
                    if cause := pipeline.rows[case].doubts.get("latency"):
                        raise CaseFailure("error", cause, bad_input=True)
                    measured = [*setup_results, worker.call(self.job_for(pipeline, case), case)]
                except CaseFailure as failure:
                    if self.bad_input_ends_command and failure.bad_input:
                        raise InputError(failure.cause) from None
                    measured = [failure.outcome()]
                pipeline.add({case: measured})
                pipeline.progress(done / len(cases))


def sweep_batches(groups: Groups) -> Iterator[list[Case]]:
    """Yield the lists of cases to time together.

    Each of the `groups` holds cases that belong in one round. A group is split only if it is too large for that.
    """
    batch: list[Case] = []
    # A sweep that fits in one round is timed in one, and then needs no correction for drift.
    if sum(map(len, groups)) <= _LARGEST_SWEEP_ROUND:
        groups = [list(chain(*groups))]
    for group in groups:
        for start in range(0, len(group), _LARGEST_SWEEP_ROUND):
            part = group[start : start + _LARGEST_SWEEP_ROUND]
            if batch and len(batch) + len(part) > _USUAL_SWEEP_ROUND:
                yield batch
                batch = []
            batch += part
    if batch:
        yield batch
