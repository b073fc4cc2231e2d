"""Measure everything about each model of a table."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

from framecost.bench.claims import check_claims
from framecost.bench.counting.cases import count_fields, extra_fields
from framecost.bench.host.machine import memory_limit_mb
from framecost.bench.probing.search import find_behaviour
from framecost.bench.records.case import Case
from framecost.bench.runs.stages import Rows, plan_rounds, probe_cases, trace_cases
from framecost.bench.timing.rounds import Effort
from framecost.bench.workers.pool import Fields, Pool
from framecost.bench.workers.worker import CaseFailure, Limits
from framecost.errors import InputError

# Told the stage, and the share of it that is done.
StageProgress = Callable[[str, float], None]

_LARGEST_ROUND = 32


def _behaviour_fields(case: Case) -> Fields:
    probed = find_behaviour(case)
    return probed | {"claims": check_claims(case, probed)}


def measure_table(
    baselines: Mapping[Case, Case | None],
    effort: Effort,
    limits: Limits,
    progress: StageProgress,
    *,
    probe: bool,
    optional: Collection[Case] = (),
) -> Rows:
    """Record fields for each case.

    Raises InputError, before any long work, if one cannot even be counted. Those in `optional` may be unsupported.
    """
    rows: Rows = {case: {} for case in baselines}
    with Pool(limits, baselines) as pool:
        for case, outcome in pool.map(count_fields, list(rows), partial(progress, "Counting")):
            if not isinstance(outcome, CaseFailure):
                rows[case] |= outcome
            elif outcome.bad_input and not (outcome.status == "unsupported" and case in optional):
                raise InputError(outcome.cause if case.model in outcome.cause else f"{case.model}: {outcome.cause}")
            else:
                rows[case] |= outcome.fields()
        counted = {case: row for case, row in rows.items() if "status" not in row}
        _require_room(counted)
        trace_cases(pool, rows, list(counted), partial(progress, "Tracing with fvcore"))
        if probe:
            probe_cases(pool, rows, list(counted), _behaviour_fields, partial(progress, "Probing and checking claims"))

    timeable = {case: baselines[case] for case in counted}
    rounds = list(plan_rounds(counted, timeable, effort, limits, most_cases=_LARGEST_ROUND, with_control=False))
    for number, (cases, timing) in enumerate(rounds, 1):
        title = "Timing" if len(rounds) == 1 else f"Timing, round {number} of {len(rounds)}"
        progress(title, 0)
        timed = timing.run(partial(progress, title))
        for case in cases:
            rows[case] |= timed[case] | {"round": number}
    for case, baseline in baselines.items():
        if baseline in rows:
            rows[case] |= extra_fields(rows[case], baseline, rows[baseline])
    return rows


def _require_room(rows: Rows) -> None:
    for case, row in rows.items():
        if (need := row["estimated_memory_mb"]) > (free := memory_limit_mb(None, case.device)):
            raise InputError(
                f"{case.model} needs at least {need / 1000:.1f} GB, and {free / 1000:.1f} GB can be spared. "
                "Lower --frames, --size or --batch, or use `framecost count`, which needs no memory."
            )
