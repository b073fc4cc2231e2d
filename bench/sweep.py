"""Measure a sweep's cases, saving each record as it completes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from framecost.bench.case import Case
from framecost.bench.counting.cases import count_fields, extra_fields, fvcore_fields
from framecost.bench.fingerprint import code_of
from framecost.bench.journal import Journal
from framecost.bench.machine import memory_limit_mb, usable_cores
from framecost.bench.probing.search import find_order
from framecost.bench.recording import make_record
from framecost.bench.records import Run
from framecost.bench.resuming import Worklist
from framecost.bench.timing.effort import EFFORTS
from framecost.bench.timing.rounds import Round
from framecost.bench.timing.schedule import rounds_of
from framecost.bench.workers.pool import Fields, Pool
from framecost.bench.workers.worker import CaseFailure, Limits, Worker

# Small rounds lose little to an interruption; a group of models on one input may make one larger.
_USUAL_ROUND, _LARGEST_ROUND = 8, 16
_REFERENCE_THREADS = 4


def reference_case(device: str) -> Case:
    """Timed in every round, to show the machine's drift. `classes` keeps it apart from anyone's own case."""
    threads = min(usable_cores(), _REFERENCE_THREADS)
    return Case(model="pool-avg", backbone="resnet18", frames=2, size=112, classes=11, device=device, threads=threads)


def batches(groups: Sequence[Sequence[Case]]) -> Iterator[list[Case]]:
    """Cases to time together. A group is split only if it is too large for a round."""
    batch: list[Case] = []
    for group in groups:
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
        self.progress: Callable[[float], None] = lambda share: None

    def measure(self, groups: Sequence[Sequence[Case]], progress: Callable[[float], None]) -> None:
        self.progress = progress
        remaining = self.work.remaining(groups)
        with Pool(self.limits, self.baselines) as pool:
            for batch in batches(remaining) if not self.counts_only else [[c for g in remaining for c in g]]:
                rows = self._count(pool, batch)
                if not self.counts_only:
                    self._trace(pool, rows)
                    self._probe(pool, rows)
                    pool.free_accelerators()
                    self._time(rows)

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

    def _count(self, pool: Pool, cases: list[Case]) -> dict[Case, Fields]:
        """The cases and baselines that could be counted. What needs no timing is saved."""
        rows: dict[Case, Fields] = {}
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

    def _trace(self, pool: Pool, rows: dict[Case, Fields]) -> None:
        """fvcore counts the plain forward pass, so one trace serves all the ways of running it."""
        plain = {
            case: case.but(optimize="none", dtype="float32", threads=1)
            for case in rows
            if case.mode == "inference" and case in self.todo
        }
        traced = dict(pool.map(fvcore_fields, list(dict.fromkeys(plain.values()))))
        for case, twin in plain.items():
            outcome = traced[twin]
            if isinstance(outcome, CaseFailure):
                outcome = {"notes": [f"fvcore could not trace it. {outcome.cause}"]}
            rows[case] |= outcome

    def _probe(self, pool: Pool, rows: dict[Case, Fields]) -> None:
        """A stream that keeps up is of little use if it cannot see order."""
        for case, outcome in pool.map(find_order, [c for c in rows if c.mode == "stream" and c in self.todo]):
            if isinstance(outcome, CaseFailure):
                outcome = {"notes": [*rows[case].get("notes", []), f"It could not be probed. {outcome.cause}"]}
            rows[case] |= outcome

    def _time(self, rows: dict[Case, Fields]) -> None:
        timeable = {c: self.baselines[c] if self.baselines[c] in rows else None for c in rows if c in self.todo}
        estimates = {case: row["estimated_memory_mb"] for case, row in rows.items()}
        for cases in rounds_of(timeable, estimates, _LARGEST_ROUND + 1):
            self.rounds += 1
            reference = reference_case(cases[0].device)

            def save(case: Case, fields: Fields) -> None:
                if case in rows:
                    self._save(case, rows[case] | fields | {"round": self.rounds})

            start = partial(self._start_worker, reference)
            timed = Round({c: timeable[c] for c in cases}, EFFORTS[self.run.effort], start, reference=reference)
            for case, fields in timed.run(on_failure=lambda case, failure: save(case, failure.fields())).items():
                if case in cases:
                    save(case, fields)

    def _start_worker(self, reference: Case, case: Case) -> Worker:
        return Worker(case.threads, Limits() if case == reference else self.limits, case.device)
