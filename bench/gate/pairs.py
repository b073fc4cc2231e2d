"""Time a case in pairs of fresh processes, one of each side, that take turns."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from scipy.special import stdtrit

from framecost.bench.gate.side import Side, on_both
from framecost.bench.host.devices import DEVICES
from framecost.bench.records.case import Case
from framecost.bench.records.gate import Finding, Quantity
from framecost.bench.records.measurements import SLICES, WHOLE_CALLS, Exported, Timing
from framecost.bench.timing.clock_check import SlicedWorker, slices_are_true, slices_may_have_caused
from framecost.bench.timing.rare_costs import PlainLoop, all_uneven
from framecost.bench.timing.ratios import log_ratio
from framecost.bench.timing.turns import Runner, Turn, alternate
from framecost.bench.workers.terms import CaseFailure

Batches = Sequence[Sequence[float]]
ERROR_RATE = 0.01
# One pair of servers may favour a side, so no verdict rests on one.
FIRST_LOOK_BATCHES = 2
# How long each side of a pair runs.
_PAIR_S = 0.35
_FEWEST_PAIRS = 2
# A process's size moves by a few MB whatever it runs, which must not read as a tiny model doubling.
_MEMORY_FLOOR_MB = 20.0
# Memory outside torch shows only in the resident peak. That also holds Python's objects and the libraries' caches,
# so a smaller rise than this is no verdict.
_LEAST_RESIDENT_RISE = 1 / 3


def pairs_in(batch: int) -> int:
    """The size of a batch. Later ones are larger, since every look costs some of the error rate."""
    return 4 + 3 * max(0, batch - FIRST_LOOK_BATCHES)


def judge(batches: Batches, threshold: float, cases: int) -> Finding:
    """Decide a case from its log ratios so far.

    Look k may miss with probability ERROR_RATE / (k (k + 1) cases), which over all looks and cases is ERROR_RATE.
    """
    logs = np.concatenate(batches)
    look = max(1, len(batches) - FIRST_LOOK_BATCHES + 1)
    miss = ERROR_RATE / (look * (look + 1) * cases)
    mean = float(logs.mean())
    between_pairs = float(logs.var(ddof=1))
    between_batches = sum(len(batch) * (np.mean(batch) - mean) ** 2 for batch in batches) / max(1, len(batches) - 1)
    margin = float(stdtrit(len(logs) - 1, 1 - miss / 2)) * math.sqrt(max(between_pairs, between_batches) / len(logs))
    low, high, limit = mean - margin, mean + margin, math.log1p(threshold)
    return Finding(
        verdict="up" if low > 0 and mean > limit
        else "down" if high < 0 and mean < -limit
        else "unchanged" if high < limit
        else "inconclusive",
        ratio=math.exp(mean),
        interval=(math.exp(low), math.exp(min(high, 700))),
        threshold=threshold,
        log_ratios=[list(batch) for batch in batches],
    )  # fmt: skip


def _log_growth(base_mb: float | None, now_mb: float | None) -> float:
    return math.log(max(now_mb or 0, _MEMORY_FLOOR_MB) / max(base_mb or 0, _MEMORY_FLOOR_MB))


def _with_resident(reading: Timing, resident_mb: float) -> Timing:
    peak_mb = resident_mb if reading.peak_memory_method == "resident" else reading.peak_memory_mb
    return reading.but(resident_mb=resident_mb, peak_memory_mb=peak_mb)


@dataclass(frozen=True)
class Question:
    """What the pairs must decide. The gate asks about time and memory, and a search `about` one quantity."""

    time_threshold: float
    memory_threshold: float
    about: Quantity | None = None
    first_look: int = FIRST_LOOK_BATCHES


@dataclass
class PairsTaken:
    """What the pairs have measured of one case. Lists of two are the base's, then the working tree's."""

    case: Case
    time_logs: list[list[float]] = field(default_factory=list)
    mean_logs: list[list[float]] = field(default_factory=list)
    memory_logs: list[list[float]] = field(default_factory=list)
    resident_logs: list[list[float]] = field(default_factory=list)
    samples_ms: tuple[list[list[float]], ...] = field(default_factory=lambda: ([], []))
    memory_readings: tuple[list[Timing], ...] = field(default_factory=lambda: ([], []))
    loops: tuple[list[PlainLoop], ...] = field(default_factory=lambda: ([], []))
    # Read once, in processes of their own. In a timed process it depends on where the heap happens to have gaps.
    resident_mb: list[float] = field(default_factory=list)
    in_slices: bool | None = None
    time: Finding | None = None
    mean: Finding | None = None
    memory: Finding | None = None
    resident: Finding | None = None
    exported: dict[Side, Exported] = field(default_factory=dict)
    failures: dict[Side, CaseFailure] = field(default_factory=dict)

    def may_have_rare_costs(self) -> bool:
        """Whether either side's calls have been uneven in every process so far."""
        return any(map(all_uneven, self.loops))

    def add_pair(self, turns: Sequence[list[Turn]], loops: Sequence[PlainLoop], memory: Sequence[Timing]) -> None:
        base, now = turns
        time_log = log_ratio(now, base, in_slices=bool(self.in_slices))
        self.time_logs[-1].append(time_log)
        for samples, own in zip(self.samples_ms, turns, strict=True):
            samples.append([sample for turn in own for sample in turn.samples_ms])
        if loops:
            base_factor, factor = (
                loop.mean_over(median(samples[-1])) for loop, samples in zip(loops, self.samples_ms, strict=True)
            )
            self.mean_logs[-1].append(time_log + math.log(factor / base_factor))
            for earlier, loop in zip(self.loops, loops, strict=True):
                earlier.append(loop)
        if self.resident_mb:
            memory = list(map(_with_resident, memory, self.resident_mb))
        self.memory_logs[-1].append(_log_growth(*(reading.peak_memory_mb for reading in memory)))
        self.resident_logs[-1].append(_log_growth(*(reading.resident_mb for reading in memory)))
        for readings, reading in zip(self.memory_readings, memory, strict=True):
            readings.append(reading)

    def is_in_doubt(self) -> bool:
        """Whether the peak memory or the mean call seems to have risen, though that is not yet sure."""
        return any(finding.may_be_up() for finding in (self.memory, self.mean) if finding)

    def answer_to(self, question: Question) -> Finding | None:
        # Where the calls are even, the median stands for the mean.
        return {"mean": self.mean or self.time, "memory": self.memory, "resident": self.resident}.get(
            question.about or "", self.time
        )

    def is_open(self, question: Question) -> bool:
        finding = self.answer_to(question)
        undecided = finding is None or finding.verdict == "inconclusive"
        return (undecided or (self.is_in_doubt() and not question.about)) and not self.failures

    def judge(self, question: Question, cases: int) -> None:
        method = SLICES if self.in_slices else WHOLE_CALLS
        self.time = judge(self.time_logs, question.time_threshold, cases).but(method=method)
        self.mean = judge(self.mean_logs, question.time_threshold, cases) if self.may_have_rare_costs() else None
        self.memory = judge(self.memory_logs, question.memory_threshold, cases)
        least = 0 if question.about else _LEAST_RESIDENT_RISE
        self.resident = judge(self.resident_logs, max(question.memory_threshold, least), cases)


class Pair:
    """Two fresh workers for one case. What they measure, or how they fail, goes into `timed`."""

    def __init__(self, sides: Sequence[Side], timed: PairsTaken) -> None:
        self.sides, self.timed = sides, timed

    def call(self, side: Side, job: str, *args: Any) -> Any:
        try:
            return side.call(job, *args)
        except CaseFailure as failure:
            self.timed.failures[side] = failure
            raise

    def _on_both(self, step: Callable[[Side], Any]) -> list[Any]:
        """Run an untimed step on both sides at once. A failure is raised once the other side has answered too."""

        def attempt(side: Side) -> Any:
            try:
                return step(side)
            except CaseFailure as failure:
                return failure

        outcomes = on_both(self.sides, attempt)
        for outcome in outcomes:
            if isinstance(outcome, CaseFailure):
                raise outcome
        return outcomes

    def _in_fresh_worker(self, side: Side, job: str) -> Any:
        side.fresh(self.timed.case.threads, self.timed.case.device)
        return self.call(side, job, self.timed.case.model_dump(), str(side.scratch))

    def _export(self, side: Side) -> None:
        if self.timed.case.runtime != "torch" and side not in self.timed.exported:
            self.timed.exported[side] = Exported(**self._in_fresh_worker(side, "export"))

    def build(self) -> None:
        """Build the case in a fresh worker on each side, and warm it up."""
        self._on_both(self._export)
        self._on_both(partial(self._in_fresh_worker, job="enter"))

    def _run_for(self, side: Side, seconds: float | None) -> Turn | None:
        answer = self.call(side, "run_for", seconds, "take_turn")
        return Turn(*answer) if answer else None

    def _runners(self) -> list[Runner]:
        number = len(self.timed.memory_readings[0])
        paces = [self.call(side, "start_turns", self.timed.in_slices, number) for side in self.sides]
        calls_s, fewest_turns = zip(*paces, strict=True)
        # Both sides make as many calls, unless their times differ by much.
        calls_s = (max(calls_s),) * 2 if max(calls_s) < 2 * min(calls_s) else calls_s
        return [
            Runner(partial(self._run_for, side), call_s, max(fewest_turns), _PAIR_S)
            for side, call_s in zip(self.sides, calls_s, strict=True)
        ]

    def _slices_are_true(self) -> bool:
        def sliced(side: Side, runner: Runner) -> SlicedWorker:
            return SlicedWorker(
                runner.run_for, runner.call_s, partial(self.call, side, "run_for", None, "uninterrupted_ms")
            )

        return slices_are_true(list(map(sliced, self.sides, self._runners())))

    def _take_turns(self) -> list[Runner]:
        timed = self.timed
        if timed.in_slices is None:
            timed.in_slices = all(self.call(side, "can_be_sliced") for side in self.sides)
            timed.in_slices = timed.in_slices and self._slices_are_true()
        runners = self._runners()
        alternate(runners, timed.in_slices)
        for failure in timed.failures.values():
            raise failure
        return runners

    def measure(self) -> None:
        """Add one pair's times and memory to `timed`."""
        timed = self.timed
        if not timed.resident_mb and not DEVICES[timed.case.device].is_accelerator:
            self._on_both(self._export)
            timed.resident_mb = self._on_both(partial(self._in_fresh_worker, job="resident_mb"))
        self.build()
        loops = []
        if timed.may_have_rare_costs():
            loops = [PlainLoop(**self.call(side, "plain_loop")) for side in self.sides]
        try:
            runners = self._take_turns()
        except CaseFailure as failure:
            if not (timed.in_slices and slices_may_have_caused(failure)):
                raise
            timed.in_slices = False
            timed.failures.clear()
            self.build()
            runners = self._take_turns()
        timed.add_pair(
            [runner.turns for runner in runners], loops, [Timing(**self.call(s, "memory")) for s in self.sides]
        )


def time_until_decided(
    sides: Sequence[Side],
    cases: Sequence[PairsTaken],
    question: Question,
    seconds: float,
    restart: Callable[[], None],
    progress: Callable[[float], None],
) -> None:
    """Add pairs until each case is decided, or `seconds` have passed. The first look always gets its fewest pairs."""
    start, batch = time.monotonic(), 0

    def spent() -> float:
        return (time.monotonic() - start) / seconds

    while (undecided := [t for t in cases if t.is_open(question)]) and (batch < question.first_look or spent() < 1):
        batch += 1
        if batch > 1:
            restart()
        for timed in undecided:
            for logs in (timed.time_logs, timed.mean_logs, timed.memory_logs, timed.resident_logs):
                logs.append([])
        for pair in range(pairs_in(batch)):
            if pair >= _FEWEST_PAIRS and spent() >= min(1, batch / question.first_look):
                break
            for timed in undecided:
                if not timed.failures:
                    with suppress(CaseFailure):  # noted in `timed`
                        Pair(sides, timed).measure()
                progress(spent())
        for timed in undecided:
            if batch >= question.first_look and not timed.failures:
                timed.judge(question, len(cases))
