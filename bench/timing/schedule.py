"""Split cases into rounds that fit in memory."""

from collections.abc import Mapping

from framecost.bench.case import Case
from framecost.bench.machine import memory_limit_mb

# A worker's own pages, and scratch space that the estimate from shapes does not see.
_WORKER_MB = {"cpu": 100, "mps": 300, "cuda": 700}
_SCRATCH_FACTOR = 1.5


def rounds_of(
    baselines: Mapping[Case, Case | None], estimates_mb: Mapping[Case, float], most_cases: int
) -> list[list[Case]]:
    """Each case once, in order. A round must also have room for its cases' baselines, which are timed again."""

    def fits(cases: list[Case]) -> bool:
        members = {*cases, *filter(None, map(baselines.get, cases))}
        need = sum(_WORKER_MB[case.device] + _SCRATCH_FACTOR * estimates_mb.get(case, 0) for case in members)
        return (
            len(cases) <= most_cases
            and need <= memory_limit_mb(None, cases[0].device)
            and len({case.device for case in members}) == 1
        )

    rounds: list[list[Case]] = []
    for case in baselines:
        if rounds and fits([*rounds[-1], case]):
            rounds[-1].append(case)
        else:
            rounds.append([case])
    return rounds
