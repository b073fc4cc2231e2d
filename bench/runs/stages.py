"""The stages that a table and a sweep both take their counted cases through."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from framecost.bench.counting.cases import fvcore_fields
from framecost.bench.host.machine import usable_cores
from framecost.bench.records.case import Case
from framecost.bench.timing.rounds import Effort, Round, rounds_of
from framecost.bench.workers.pool import Fields, Pool, Progress, silent
from framecost.bench.workers.worker import CaseFailure, Limits, Worker

Rows = dict[Case, Fields]

_CONTROL_THREADS = 4


def control_case(device: str) -> Case:
    """Timed in every round of a sweep, to show the machine's drift. `classes` keeps it apart from anyone's own case."""
    threads = min(usable_cores(), _CONTROL_THREADS)
    return Case(model="pool-avg", backbone="resnet18", frames=2, size=112, classes=11, device=device, threads=threads)


def _add_once(
    pool: Pool, rows: Rows, cases: Sequence[Case], job: Callable[[Case], Fields], failed: str, progress: Progress
) -> None:
    """One run of `job` serves all the ways of running a model. A failure leaves a note, and the case goes on."""
    plain = {case: case.but(optimize="none", dtype="float32", threads=1, fps=None) for case in cases}
    outcomes = dict(pool.map(job, list(dict.fromkeys(plain.values())), progress))
    for case, twin in plain.items():
        outcome = outcomes[twin]
        if isinstance(outcome, CaseFailure):
            outcome = {"notes": [*rows[case].get("notes", []), f"{failed} {outcome.cause}"]}
        rows[case] |= outcome


def trace_cases(pool: Pool, rows: Rows, cases: Sequence[Case], progress: Progress = silent) -> None:
    forward = [case for case in cases if case.mode == "inference"]
    _add_once(pool, rows, forward, fvcore_fields, "fvcore could not trace it.", progress)


def probe_cases(
    pool: Pool, rows: Rows, cases: Sequence[Case], job: Callable[[Case], Fields], progress: Progress = silent
) -> None:
    _add_once(pool, rows, cases, job, "It could not be probed.", progress)


def plan_rounds(
    rows: Rows,
    baselines: Mapping[Case, Case | None],
    effort: Effort,
    limits: Limits,
    *,
    most_cases: int,
    with_control: bool,
) -> Iterator[tuple[list[Case], Round]]:
    """The cases of `baselines`, a round at a time. A baseline that is not in `rows` has failed, and is left out."""
    timeable = {case: baseline if baseline in rows else None for case, baseline in baselines.items()}
    estimates = {case: row["estimated_memory_mb"] for case, row in rows.items()}
    for cases in rounds_of(timeable, estimates, most_cases):
        control = control_case(cases[0].device) if with_control else None

        def start_worker(case: Case, control: Case | None = control) -> Worker:
            return Worker(case.threads, Limits() if case == control else limits, case.device)

        yield cases, Round({case: timeable[case] for case in cases}, effort, start_worker, control=control)
