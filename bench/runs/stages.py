"""The stages that cases go through: those without a clock, those timed in rounds, and those that run alone."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from framecost.bench.counting.cases import counts_of
from framecost.bench.host.allowance import usable_cores
from framecost.bench.host.user_code import is_users
from framecost.bench.planning.sources import worker_files
from framecost.bench.records.case import Case
from framecost.bench.records.files import OwnFiles
from framecost.bench.records.measurement import Measurement
from framecost.bench.records.measurements import Counts, Outcome, Timing
from framecost.bench.records.record import Record
from framecost.bench.records.superseding import scope_at_effort
from framecost.bench.runs.study import Groups, Pipeline, Stage
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.rounds import Round, rounds_of
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker
from framecost.errors import InputError
from framecost.models.registry import lookup

# Small rounds lose little to an interruption; a group of models on one input may make one larger.
_USUAL_SWEEP_ROUND, _LARGEST_SWEEP_ROUND, _LARGEST_TABLE_ROUND = 8, 16, 32
_CONTROL_THREADS = 4


Job = Callable[[Case], Measurement]
Done = tuple[Measurement, set[Path]]


def refusal(case: Case, failure: CaseFailure) -> InputError:
    named = Path(case.model.rpartition(":")[0]).name or case.model
    return InputError(failure.cause if named in failure.cause else f"{case.model}: {failure.cause}")


def _as_it_is(case: Case) -> Case:
    return case


def _with_users_files(job: Job, case: Case) -> Done:
    """Run a job in a worker, and say which of the user's files that worker has used."""
    if lookup(case.model).origin != "user":
        return job(case), set()
    used = worker_files()
    measurement, video = job(case), case.video and Path(case.video).absolute()
    files = {file for file in used() if is_users(file) and not (video and file.is_relative_to(video))}
    return measurement, files


@dataclass
class Untimed(Stage):
    """A job that needs no clock, so that cases run side by side.

    It runs on the `stand_in` of each case that it `applies` to, and cases with the same stand-in share one run.
    If it fails, the case fails, and bad input ends the command. With `excuse`, a failure is only a note.
    """

    name: str
    title: str
    job: Job
    stand_in: Callable[[Case], Case] = _as_it_is
    applies: Callable[[Case], bool] = bool
    excuse: str | None = None
    refuses: Callable[[Case, CaseFailure], bool] = lambda case, failure: failure.bad_input
    # Whether another case's job may have caused this result, as by holding a lock. It is then run again alone.
    needs_second_look: Callable[[Measurement], bool] = lambda measurement: False

    def scope(self, case: Case) -> dict[str, str]:
        return super().scope(case) if self.applies(case) else {}

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        sharing: dict[Case, list[Case]] = {}
        # The largest first, so that no worker is left with a long job at the end.
        for case in sorted(filter(self.applies, cases), key=lambda case: -(pipeline.rows[case].macs or 0)):
            sharing.setdefault(self.stand_in(case), []).append(case)
        pipeline.add({case: [] for case in cases if not self.applies(case)})

        def reads_values(stand_in: Case, done: Done) -> bool:
            return getattr(done[0], "counted_by", pipeline.rows[sharing[stand_in][0]].counted_by) == "running"

        def results() -> Iterator[tuple[Case, Done | CaseFailure]]:
            job, again = partial(_with_users_files, self.job), []
            for stand_in, result in pipeline.pool.map(job, list(sharing), reads_values):
                if len(sharing) > 1 and not isinstance(result, CaseFailure) and self.needs_second_look(result[0]):
                    again.append(stand_in)
                else:
                    yield stand_in, result
            for stand_in in again:
                yield from pipeline.pool.map(job, [stand_in], reads_values)

        for done, (stand_in, result) in enumerate(results(), 1):
            pipeline.add({case: self._taken(pipeline, case, result) for case in sharing[stand_in]})
            pipeline.progress(done / len(sharing))

    def _taken(self, pipeline: Pipeline, case: Case, result: Done | CaseFailure) -> list[Measurement]:
        if not isinstance(result, CaseFailure):
            row, (measurement, files) = pipeline.rows[case], result
            files = {file for file in files if not file.is_relative_to(pipeline.exports)}
            pipeline.rows[case] = row.but(sources=row.sources | pipeline.sources.describe(case.model, files))
            return self.to_add(case, row, measurement)
        if self.excuse:
            return [Outcome(notes=[f"{self.excuse} {result.cause}"])]
        if self.refuses(case, result):
            raise refusal(case, result)
        return [result.outcome()]

    def to_add(self, case: Case, row: Record, measurement: Measurement) -> list[Measurement]:
        """What a row gets from the job's result."""
        return [measurement]


@dataclass
class Count(Untimed):
    """Counts from shapes. `lacks_room` is told the memory that a case needs at least, before it is ever run."""

    name: str = "count"
    title: str = "Counting"
    job: Job = partial(counts_of, identify=True)  # noqa: RUF009
    lacks_room: Callable[[Case, float], list[Outcome]] = lambda case, need_mb: []

    def to_add(self, case: Case, row: Record, measurement: Measurement) -> list[Measurement]:
        assert isinstance(measurement, Counts) and measurement.estimated_memory_mb is not None
        return [measurement, *self.lacks_room(case, measurement.estimated_memory_mb)]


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
    name = "time"
    title = "Timing"
    fills = Timing

    def scope(self, case: Case) -> dict[str, str]:
        return scope_at_effort(self.name, self.effort.name)

    def is_still_good(self, record: Record) -> bool:
        return not record.busy

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        is_sweep, rows = pipeline.study.is_sweep, pipeline.rows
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

        def start_worker(case: Case, environment: Mapping[str, str] | None = None) -> Worker:
            limits = Limits() if case == control else pipeline.study.limits
            return Worker(case.threads, limits, case.device, environment)

        def save_failure(case: Case, failure: CaseFailure) -> None:
            if case in baselines:
                pipeline.add({each: [failure.outcome(), number] for each in self._alike[self.call_of(case)]})

        timing = Round(baselines, self.effort, start_worker, control=control, exports=pipeline.exports)
        timed = timing.run(progress, save_failure)
        done = [case for case in baselines if case in timed]
        pipeline.add({each: [timed[case], number] for case in done for each in self._alike[self.call_of(case)]})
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

    def is_still_good(self, record: Record) -> bool:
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
