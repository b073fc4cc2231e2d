"""The stage of `framecost profile` that finds a model's slow lines of code, and tries fixes for them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from framecost.bench.advice.case import advise_case, retime_case
from framecost.bench.advice.confirming import confirmed
from framecost.bench.records.case import Case
from framecost.bench.records.profiles import Advised
from framecost.bench.records.record import Record
from framecost.bench.runs.study import Pipeline, Stage
from framecost.bench.timing.effort import Effort
from framecost.bench.workers.terms import CaseFailure
from framecost.bench.workers.worker import Worker


@dataclass
class Advise(Stage):
    """Finds the slow lines and tries fixes in one process, and confirms the fixes' gains in several others.

    Without `tries_fixes`, it only finds the time of each line of the model's code.
    """

    effort: Effort
    tries_fixes: bool
    # The earlier stage that measures the latency. Gains are shares of that latency, so they go out of date with it.
    latency_stage: Stage
    # A draft lists the stage under this name. The progress bar shows its `title`.
    name = "advise"

    def is_still_good(self, record: Record) -> bool:
        """Whether a stored row's advice can be reused."""
        return self.latency_stage.is_still_good(record)

    def __post_init__(self) -> None:
        self.title = "Trying fixes" if self.tries_fixes else "Timing lines"

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        """Add each case's advice to its draft. The `pipeline` runs the study's stages, and holds the drafts."""
        for case in cases:
            pipeline.add({case: [self._advised(pipeline, case)]})

    def _advised(self, pipeline: Pipeline, case: Case) -> Advised:
        """Find a case's advice: the fixes and other runtimes that make it faster, each with its gain."""

        def in_fresh_process(job: Callable[..., Any], *arguments: Any) -> Any:
            # The limits are on a worker's time and memory.
            with Worker(case.threads, pipeline.study.limits, case.device) as worker:
                return worker.call(job, case, self.effort, *arguments)

        found = Advised()
        latency_ms = pipeline.rows[case].latency_ms
        assert latency_ms is not None
        try:
            # The first process returns the lines' times and its advice, with an id by which another process can find
            # each fix again. `pipeline.exports` is the folder for the ONNX file that other runtimes need.
            found, advice_ids = in_fresh_process(advise_case, latency_ms, pipeline.exports, self.tries_fixes)
            retime = partial(in_fresh_process, retime_case, pipeline.exports)
            # Only the advice whose gain holds when it is timed again in fresh processes is kept.
            return confirmed(found, advice_ids, retime, processes=self.effort.min_processes)
        except CaseFailure as failure:
            # With `bad_input`, the cause already tells the user what to change. Any lines' times that were found stay.
            cause = failure.cause if failure.bad_input else f"No fix could be tried. {failure.cause}"
            return Advised(lines=found.lines, doubts={"advice": cause})
