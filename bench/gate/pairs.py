"""Time a case in pairs of fresh processes, one of each side, that take turns."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy.special import stdtrit

from framecost.bench.gate.side import Side, on_both
from framecost.bench.records.case import Case
from framecost.bench.records.gate import Finding, Quantity
from framecost.bench.records.measurements import SLICES, WHOLE_CALLS, Exported, Timing
from framecost.bench.timing.turns import Runner, Turn, alternate, log_ratio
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
# Memory outside torch shows only in the resident peak, which any change to the heap's layout may move by this share.
_HEAP_LAYOUT = 1 / 3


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
    memory_logs: list[list[float]] = field(default_factory=list)
    resident_logs: list[list[float]] = field(default_factory=list)
    samples_ms: tuple[list[list[float]], ...] = field(default_factory=lambda: ([], []))
    memory_readings: tuple[list[Timing], ...] = field(default_factory=lambda: ([], []))
    in_slices: bool | None = None
    time: Finding | None = None
    memory: Finding | None = None
    resident: Finding | None = None
    exported: dict[Side, Exported] = field(default_factory=dict)
    failures: dict[Side, CaseFailure] = field(default_factory=dict)

    def memory_is_in_doubt(self) -> bool:
        memory = self.memory
        return memory is not None and memory.verdict == "inconclusive" and memory.ratio > 1 + memory.threshold

    def answer_to(self, question: Question) -> Finding | None:
        return {"memory": self.memory, "resident": self.resident}.get(question.about or "", self.time)

    def is_open(self, question: Question) -> bool:
        finding = self.answer_to(question)
        undecided = finding is None or finding.verdict == "inconclusive"
        return (undecided or (self.memory_is_in_doubt() and not question.about)) and not self.failures

    def judge(self, question: Question, cases: int) -> None:
        method = SLICES if self.in_slices else WHOLE_CALLS
        self.time = judge(self.time_logs, question.time_threshold, cases).but(method=method)
        self.memory = judge(self.memory_logs, question.memory_threshold, cases)
        heap_layout = 0 if question.about else _HEAP_LAYOUT
        self.resident = judge(self.resident_logs, max(question.memory_threshold, heap_layout), cases)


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

    def enter(self, number: int) -> list[tuple[float, int]]:
        """Get fresh workers ready for their turns. Returns each side's seconds for a call, and its fewest turns."""
        timed, case = self.timed, self.timed.case

        def build(side: Side) -> Any:
            try:
                if case.runtime != "torch" and side not in timed.exported:
                    side.fresh(case.threads, case.device)
                    timed.exported[side] = Exported(**self.call(side, "export", case.model_dump(), str(side.scratch)))
                side.fresh(case.threads, case.device)
                self.call(side, "enter", case.model_dump(), str(side.scratch))
                return self.call(side, "can_be_sliced") if timed.in_slices is None else timed.in_slices
            except CaseFailure as failure:  # raised once the other side has answered too
                return failure

        outcomes = on_both(self.sides, build)
        for outcome in outcomes:
            if isinstance(outcome, CaseFailure):
                raise outcome
        timed.in_slices = all(outcomes)
        return [self.call(side, "start_turns", timed.in_slices, number) for side in self.sides]

    def _run_for(self, side: Side, seconds: float | None) -> Turn | None:
        answer = self.call(side, "run_for", seconds, "take_turn")
        return Turn(*answer) if answer else None

    def measure(self) -> None:
        timed = self.timed
        calls_s, fewest_turns = zip(*self.enter(len(timed.memory_readings[0])), strict=True)
        # As many calls on both sides, unless their times differ by much.
        calls_s = (max(calls_s),) * 2 if max(calls_s) < 2 * min(calls_s) else calls_s
        runners = [
            Runner(partial(self._run_for, side), call_s, max(fewest_turns), _PAIR_S)
            for side, call_s in zip(self.sides, calls_s, strict=True)
        ]
        alternate(runners, bool(timed.in_slices))
        if timed.failures:
            return
        timed.time_logs[-1].append(log_ratio(runners[1].turns, runners[0].turns))
        readings = [Timing(**self.call(side, "memory")) for side in self.sides]
        timed.memory_logs[-1].append(_log_growth(*(reading.peak_memory_mb for reading in readings)))
        timed.resident_logs[-1].append(_log_growth(*(reading.resident_mb for reading in readings)))
        for index, reading in enumerate(readings):
            timed.samples_ms[index].append([sample for turn in runners[index].turns for sample in turn.samples_ms])
            timed.memory_readings[index].append(reading)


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
            for logs in (timed.time_logs, timed.memory_logs, timed.resident_logs):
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
