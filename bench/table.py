"""Measure everything about each model of a table."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

from framecost.bench.case import Case
from framecost.bench.counting.cases import count_fields, extra_fields, fvcore_fields
from framecost.bench.machine import memory_limit_mb
from framecost.bench.planning import with_options
from framecost.bench.probing.search import find_behaviour
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.rounds import Round
from framecost.bench.timing.schedule import rounds_of
from framecost.bench.verdicts import check_claims
from framecost.bench.workers.pool import Fields, Pool
from framecost.bench.workers.worker import CaseFailure, Limits, Worker
from framecost.errors import InputError
from framecost.models.registry import lookup

# Told the stage, and the share of it that is done.
Progress = Callable[[str, float], None]
_LARGEST_ROUND = 32
_SHIFTS: dict[str, tuple[object, ...]] = {"shift": ("copy", "inplace", "fused"), "fraction": (0.125, 0.25, 0.5, 1.0)}


def behaviour_fields(case: Case) -> Fields:
    probed = find_behaviour(case)
    return probed | {"claims": check_claims(case, probed)}


def shift_variants(case: Case, fixed: Collection[str]) -> list[Case]:
    """A model with a shift in every implementation and at several fractions, but for the options in `fixed`."""
    axes = {key: values for key, values in _SHIFTS.items() if key in lookup(case.model).options and key not in fixed}
    return [with_options(case, dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]


def measure_table(
    baselines: Mapping[Case, Case | None], effort: Effort, limits: Limits, progress: Progress, *, probe: bool
) -> dict[Case, Fields]:
    """Record fields for each case. Raises InputError, before any long work, if one cannot even be counted."""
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

    with Pool(limits, baselines) as pool:
        for case, failure in stage("Counting", count_fields):
            # In the study of shifts, the other implementations are still worth timing.
            if failure.bad_input and not (failure.status == "unsupported" and _has_other_shifts(case, baselines)):
                raise InputError(failure.cause if case.model in failure.cause else f"{case.model}: {failure.cause}")
            rows[case] |= failure.fields()
        estimates = {case: rows[case]["estimated_memory_mb"] for case in healthy()}
        _require_room(estimates)
        for case, failure in stage("Tracing with fvcore", fvcore_fields):
            rows[case]["notes"].append(f"fvcore could not trace it. {failure.cause}")
        for case, failure in stage("Probing and checking claims", behaviour_fields) if probe else ():
            rows[case]["notes"].append(f"It could not be probed. {failure.cause}")

    timeable = {case: baselines[case] if baselines[case] in estimates else None for case in estimates}
    rounds = rounds_of(timeable, estimates, _LARGEST_ROUND)
    for number, cases in enumerate(rounds, 1):
        title = "Timing" if len(rounds) == 1 else f"Timing, round {number} of {len(rounds)}"
        progress(title, 0)
        timed = Round(
            {case: timeable[case] for case in cases},
            effort,
            lambda case: Worker(case.threads, limits, case.device),
        ).run(partial(progress, title))
        for case in cases:
            rows[case] |= timed[case] | {"round": number}
    for case, baseline in baselines.items():
        if baseline in rows:
            rows[case] |= extra_fields(rows[case], baseline, rows[baseline])
    return rows


def _has_other_shifts(case: Case, cases: Collection[Case]) -> bool:
    return case.options.get("shift") == "fused" and sum(other.model == case.model for other in cases) > 1


def _require_room(estimates: Mapping[Case, float]) -> None:
    for case, need in estimates.items():
        if need > (free := memory_limit_mb(None, case.device)):
            raise InputError(
                f"{case.model} needs at least {need / 1000:.1f} GB, and {free / 1000:.1f} GB can be spared. "
                "Lower --frames, --size or --batch, or use `framecost count`, which needs no memory."
            )
