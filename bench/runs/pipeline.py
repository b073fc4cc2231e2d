"""Measure a sweep's cases, saving each record as it completes."""

from collections.abc import Iterator, Sequence
from itertools import chain

from framecost.bench.counting.cases import count_fields, extra_fields
from framecost.bench.host.machine import memory_limit_mb
from framecost.bench.planning.fingerprint import code_of
from framecost.bench.probing.search import order_fields
from framecost.bench.records.case import Case
from framecost.bench.records.journal import Journal
from framecost.bench.records.record import Run
from framecost.bench.runs.recording import make_record
from framecost.bench.runs.resume import Worklist
from framecost.bench.runs.stages import Rows, plan_rounds, probe_cases, trace_cases
from framecost.bench.timing.rounds import EFFORTS
from framecost.bench.workers.pool import Fields, Pool, Progress, silent
from framecost.bench.workers.worker import CaseFailure, Limits

# Small rounds lose little to an interruption; a group of models on one input may make one larger.
_USUAL_ROUND, _LARGEST_ROUND = 8, 16


def batches(groups: Sequence[Sequence[Case]]) -> Iterator[list[Case]]:
    """Cases to time together. A group is split only if it is too large for a round."""
    batch: list[Case] = []
    # A sweep that fits in one round needs no correction for drift.
    for group in groups if sum(map(len, groups)) > _LARGEST_ROUND else [list(chain(*groups))]:
        for start in range(0, len(group), _LARGEST_ROUND):
            part = group[start : start + _LARGEST_ROUND]
            if batch and len(batch) + len(part) > _USUAL_ROUND:
                yield batch
                batch = []
            batch += part
    if batch:
        yield batch


class Sweep:
    def __init__(self, work: Worklist, journal: Journal, run: Run, limits: Limits) -> None:
        self.work, self.journal, self.run, self.limits = work, journal, run, limits
        self.baselines, self.todo, self.counts_only = work.baselines, work.todo, work.manner == "counts"
        self.rounds = journal.last_round
        self.progress: Progress = silent

    def measure(self, groups: Sequence[Sequence[Case]], progress: Progress = silent) -> None:
        self.progress = progress
        remaining = self.work.remaining(groups)
        with Pool(self.limits, self.baselines) as pool:
            for batch in batches(remaining) if not self.counts_only else [list(chain(*remaining))]:
                rows = self._count(pool, batch)
                if not self.counts_only:
                    due = [case for case in rows if case in self.todo]
                    trace_cases(pool, rows, due)
                    probe_cases(pool, rows, list(filter(self._needs_order, due)), order_fields)
                    pool.free_accelerators()
                    self._time(rows, due)

    def _save(self, case: Case, fields: Fields) -> None:
        if case in self.todo:
            origin = {
                "key": self.work.keys[case],
                "code": code_of(case),
                "node": self.work.place and self.work.place.name,
            }
            self.journal.add(make_record(case, fields | origin, self.run))
            self.todo.remove(case)
            self.progress(1 - len(self.todo) / len(self.baselines))

    def _count(self, pool: Pool, cases: list[Case]) -> Rows:
        """The cases and baselines that could be counted. What needs no timing is saved."""
        rows: Rows = {}
        waiting: dict[Case | None, list[Case]] = {}
        settled: set[Case | None] = {None}
        for case, outcome in pool.map(count_fields, list(self.work.with_baselines(cases))):
            settled.add(case)
            if isinstance(outcome, CaseFailure):
                self._save(case, outcome.fields())
            else:
                rows[case] = outcome
                waiting.setdefault(self.baselines[case], []).append(case)
            for baseline in {case, self.baselines[case]} & settled:
                for ready in waiting.pop(baseline, []):
                    if baseline in rows:
                        rows[ready] |= extra_fields(rows[ready], baseline, rows[baseline])
                    if self.counts_only:
                        self._save(ready, rows[ready])
        return {
            case: rows[case]
            for case in self.work.with_baselines(cases)
            if case in rows and self._fits(case, rows[case])
        }

    def _fits(self, case: Case, row: Fields) -> bool:
        if self.counts_only:
            return True
        need, limit = row["estimated_memory_mb"], memory_limit_mb(self.limits.memory_mb, case.device)
        if need > limit:
            cause = f"It needs at least {need:,.0f} MB, and the limit is {limit:,.0f} MB. Raise --max-memory."
            self._save(case, row | CaseFailure("out-of-memory", cause).fields())
        return bool(need <= limit)

    def _needs_order(self, case: Case) -> bool:
        """A model that keeps up, or that fits a budget, is of little use if it cannot see order."""
        return case.mode == "stream" or bool(self.run.budget_ms or self.run.budget_mb)

    def _time(self, rows: Rows, due: Sequence[Case]) -> None:
        def save(case: Case, fields: Fields) -> None:
            if case in rows:
                self._save(case, rows[case] | fields | {"round": self.rounds})

        baselines, effort = {case: self.baselines[case] for case in due}, EFFORTS[self.run.effort]
        rounds = plan_rounds(rows, baselines, effort, self.limits, most_cases=_LARGEST_ROUND + 1, with_control=True)
        for cases, timing in rounds:
            self.rounds += 1
            timed = timing.run(on_failure=lambda case, failure: save(case, failure.fields()))
            for case in cases:
                save(case, timed[case])
