"""A stage whose job needs no clock, so that its cases run side by side."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from framecost.bench.host.user_files import is_users
from framecost.bench.planning.fingerprint import worker_files, worker_variables
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Measurement, Outcome
from framecost.bench.runs.pipeline import Pipeline, Stage
from framecost.bench.workers.terms import CaseFailure
from framecost.errors import InputError
from framecost.models.registry import lookup

Job = Callable[[Case], Measurement]
Done = tuple[Measurement, set[Path], set[str]]


def refusal(case: Case, failure: CaseFailure) -> InputError:
    named = Path(case.model.rpartition(":")[0]).name or case.model
    return InputError(failure.cause if named in failure.cause else f"{case.model}: {failure.cause}")


def _as_it_is(case: Case) -> Case:
    return case


def _with_users_files(job: Job, case: Case) -> Done:
    """Run a job in a worker, and say which of the user's files and variables that worker has used."""
    # First, since looking a model up imports it.
    variables = worker_variables()
    if lookup(case.model).origin != "user":
        return job(case), set(), set()
    used = worker_files()
    measurement, video = job(case), case.video and Path(case.video).absolute()
    files = {file for file in used() if is_users(file) and not (video and file.is_relative_to(video))}
    return measurement, files, variables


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

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        sharing: dict[Case, list[Case]] = {}
        # The largest first, so that no worker is left with a long job at the end.
        for case in sorted(filter(self.applies, cases), key=lambda case: -(pipeline.rows[case].macs or 0)):
            sharing.setdefault(self.stand_in(case), []).append(case)
        pipeline.add({case: [] for case in cases if not self.applies(case)})

        def reads_values(stand_in: Case, done: Done) -> bool:
            return getattr(done[0], "counted_by", pipeline.rows[sharing[stand_in][0]].counted_by) == "running"

        results = pipeline.pool.map(partial(_with_users_files, self.job), list(sharing), reads_values)
        for done, (stand_in, result) in enumerate(results, 1):
            pipeline.add({case: self._taken(pipeline, case, result) for case in sharing[stand_in]})
            pipeline.progress(done / len(sharing))

    def _taken(self, pipeline: Pipeline, case: Case, result: Done | CaseFailure) -> list[Measurement]:
        if not isinstance(result, CaseFailure):
            row, (measurement, files, variables) = pipeline.rows[case], result
            files = {file for file in files if not file.is_relative_to(pipeline.exports)}
            pipeline.rows[case] = row.but(
                sources=row.sources | pipeline.work.sources.describe(case.model, files, variables)
            )
            return [measurement, *self.verdict(case, measurement)]
        if self.excuse:
            return [Outcome(notes=[f"{self.excuse} {result.cause}"])]
        if self.refuses(case, result):
            raise refusal(case, result)
        return [result.outcome()]

    def verdict(self, case: Case, measurement: Measurement) -> list[Outcome]:
        """Any failure that follows from what was measured."""
        return []
