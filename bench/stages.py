"""The stages that a table and a sweep both take their counted cases through."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from framecost.bench.case import Case
from framecost.bench.counting.cases import fvcore_fields
from framecost.bench.machine import usable_cores
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.rounds import Round
from framecost.bench.timing.schedule import rounds_of
from framecost.bench.workers.pool import Fields, Pool, Progress, silent
from framecost.bench.workers.worker import CaseFailure, Limits, Worker

Rows = dict[Case, Fields]

_REFERENCE_THREADS = 4


def reference_case(device: str) -> Case:
    """Timed in every round of a sweep, to show the machine's drift. `classes` keeps it apart from anyone's own case."""
    threads = min(usable_cores(), _REFERENCE_THREADS)
    return Case(model="pool-avg", backbone="resnet18", frames=2, size=112, classes=11, device=device, threads=threads)


def _add(row: Fields, outcome: Fields | CaseFailure, failed: str) -> None:
    """A side measurement that fails leaves a note, and the case goes on."""
    row |= (
        {"notes": [*row.get("notes", []), f"{failed} {outcome.cause}"]} if isinstance(outcome, CaseFailure) else outcome
    )


def trace_cases(pool: Pool, rows: Rows, cases: Sequence[Case], progress: Progress = silent) -> None:
    """fvcore counts the plain forward pass, so one trace serves all the ways of running it."""
    plain = {case: case.but(optimize="none", dtype="float32", threads=1) for case in cases if case.mode == "inference"}
    traced = dict(pool.map(fvcore_fields, list(dict.fromkeys(plain.values())), progress))
    for case, twin in plain.items():
        _add(rows[case], traced[twin], "fvcore could not trace it.")


def probe_cases(
    pool: Pool, rows: Rows, cases: Sequence[Case], job: Callable[[Case], Fields], progress: Progress = silent
) -> None:
    for case, outcome in pool.map(job, cases, progress):
        _add(rows[case], outcome, "It could not be probed.")


def plan_rounds(
    rows: Rows,
    baselines: Mapping[Case, Case | None],
    effort: Effort,
    limits: Limits,
    *,
    most_cases: int,
    with_reference: bool,
) -> Iterator[tuple[list[Case], Round]]:
    """The cases of `baselines`, a round at a time. A baseline that is not in `rows` has failed, and is left out."""
    timeable = {case: baseline if baseline in rows else None for case, baseline in baselines.items()}
    estimates = {case: row["estimated_memory_mb"] for case, row in rows.items()}
    for cases in rounds_of(timeable, estimates, most_cases):
        reference = reference_case(cases[0].device) if with_reference else None

        def start_worker(case: Case, reference: Case | None = reference) -> Worker:
            return Worker(case.threads, Limits() if case == reference else limits, case.device)

        yield cases, Round({case: timeable[case] for case in cases}, effort, start_worker, reference=reference)
