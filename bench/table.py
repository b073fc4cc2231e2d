"""Measure everything about each model of a table."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from framecost.bench.case import Case
from framecost.bench.counting.cases import count_fields, extra_fields, fvcore_fields
from framecost.bench.machine import describe_machine, usable_cores
from framecost.bench.planning import baseline_of
from framecost.bench.probing.search import find_behaviour, probe_case
from framecost.bench.records import Record, Run
from framecost.bench.timing.effort import EFFORTS
from framecost.bench.timing.rounds import Round
from framecost.bench.verdicts import check_claims
from framecost.bench.workers.pool import Fields, Pool
from framecost.bench.workers.worker import CaseFailure, Worker
from framecost.errors import InputError
from framecost.models.article import ARTICLE_ROWS
from framecost.models.registry import lookup

# Told the stage, and the share of it that is done.
Progress = Callable[[str, float], None]
_MOST_UNTIMED_WORKERS = 4


def behaviour_fields(case: Case) -> Fields:
    probed = find_behaviour(probe_case(case))
    return probed | {"claims": check_claims(case, probed)}


def measure_table(cases: Sequence[Case], run: Run, timeout_s: float, progress: Progress) -> list[Record]:
    """A record for each case and each baseline. Raises InputError if one cannot even be counted."""
    baselines = {case: baseline_of(case) for case in cases}
    baselines |= {base: baseline_of(base) for base in baselines.values() if base}
    rows: dict[Case, Fields] = {case: {"notes": []} for case in baselines}

    def healthy() -> list[Case]:
        return [case for case, row in rows.items() if "status" not in row]

    def stage(title: str, job: Callable[[Case], Fields]) -> Iterator[tuple[Case, CaseFailure]]:
        todo = healthy()
        progress(title, 0)
        for done, (case, outcome) in enumerate(pool.map(job, todo), 1):
            progress(title, done / len(todo))
            if isinstance(outcome, CaseFailure):
                yield case, outcome
            else:
                rows[case] |= outcome

    size = min(usable_cores(), _MOST_UNTIMED_WORKERS)
    with Pool(size, partial(Worker, threads=usable_cores() // size, timeout_s=timeout_s)) as pool:
        for case, failure in stage("Counting", count_fields):
            if failure.bad_input:
                raise InputError(failure.cause if case.model in failure.cause else f"{case.model}: {failure.cause}")
            rows[case] |= failure.fields()
        for case, failure in stage("Tracing with fvcore", fvcore_fields):
            rows[case]["notes"].append(f"fvcore could not trace it. {failure.cause}")
        for case, failure in stage("Probing and checking claims", behaviour_fields):
            rows[case]["notes"].append(f"It could not be probed. {failure.cause}")

    progress("Timing", 0)
    timed = Round(
        {case: baselines[case] for case in healthy()},
        EFFORTS[run.effort],
        lambda case: Worker(threads=case.threads, timeout_s=timeout_s),
    ).run(partial(progress, "Timing"))
    for case, fields in timed.items():
        rows[case] |= fields
    for case, baseline in baselines.items():
        if baseline in rows:
            rows[case] |= extra_fields(rows[case], baseline, rows[baseline])
    return [Record(**dict(case), **_about(case), **row, run=run) for case, row in rows.items()]


def _about(case: Case) -> Fields:
    entry = lookup(case.model)
    place = list(ARTICLE_ROWS).index(case.model) if case.model in ARTICLE_ROWS else None
    return {
        "summary": entry.summary,
        "article_row": None if place is None else (place, ARTICLE_ROWS[case.model]),
        "default_options": {key: value for key, value in entry.options.items() if key not in case.options},
        "machine": describe_machine(case.device),
    }
