"""Time a case in pairs of fresh processes, one of each side, that take turns."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

from framecost.bench.gate.decision import FIRST_LOOK_BATCHES, TimeLogs, judge, judge_time, pairs_in
from framecost.bench.gate.layer_clock import Calls, log_ratio_by_layers
from framecost.bench.gate.side import Side, on_both
from framecost.bench.records.case import Case
from framecost.bench.records.gate import Finding, Quantity
from framecost.bench.records.measurements import Exported, Timing
from framecost.bench.records.statistics import trimmed_mean
from framecost.bench.workers.worker import CaseFailure

_PAIR_S = 0.6
# Of each side's CPU time.
_SIDE_BY_SIDE_S = 0.25
_FEWEST_PAIRS = 2
# A process's size moves by a few MB whatever it runs, which must not read as a tiny model doubling.
_MEMORY_FLOOR_MB = 20.0
# Memory outside torch shows only in the resident peak, which any change to the heap's layout may move by this share.
_HEAP_LAYOUT = 1 / 3


def _log_growth(base_mb: float | None, now_mb: float | None) -> float:
    return math.log(max(now_mb or 0, _MEMORY_FLOOR_MB) / max(base_mb or 0, _MEMORY_FLOOR_MB))


@dataclass(frozen=True)
class Question:
    """What pairs are taken for: both thresholds, or in a search only what it is `about`."""

    time_threshold: float
    memory_threshold: float
    about: Quantity | None = None
    # The slowdown that is sought is known to lie in a few layers.
    is_in_layers: bool = False
    first_look: int = FIRST_LOOK_BATCHES


@dataclass
class Timed:
    """What the pairs have measured of one case. Lists of two are the base's, then the working tree's."""

    case: Case
    time_logs: TimeLogs = field(default_factory=lambda: TimeLogs([], [], []))
    memory_logs: list[list[float]] = field(default_factory=list)
    resident_logs: list[list[float]] = field(default_factory=list)
    samples_ms: tuple[list[list[float]], ...] = field(default_factory=lambda: ([], []))
    memory_readings: tuple[list[Timing], ...] = field(default_factory=lambda: ([], []))
    clock: str = "wall"
    signatures: dict[Side, tuple[str, ...]] = field(default_factory=dict)
    time: Finding | None = None
    whole_calls: Finding | None = None
    memory: Finding | None = None
    resident: Finding | None = None
    exported: dict[Side, Exported] = field(default_factory=dict)
    failures: dict[Side, CaseFailure] = field(default_factory=dict)

    def memory_is_in_doubt(self) -> bool:
        memory = self.memory
        return memory is not None and memory.verdict == "inconclusive" and memory.ratio > 1 + memory.threshold

    def is_open(self, question: Question) -> bool:
        finding = getattr(self, question.about or "time")
        undecided = finding is None or finding.verdict == "inconclusive"
        return (undecided or (self.memory_is_in_doubt() and not question.about)) and not self.failures

    def judge(self, question: Question, cases: int) -> None:
        self.time, self.whole_calls = judge_time(
            self.time_logs, question.time_threshold, cases, is_in_layers=question.is_in_layers
        )
        self.memory = judge(self.memory_logs, question.memory_threshold, cases)
        heap_layout = 0 if question.about else _HEAP_LAYOUT
        self.resident = judge(self.resident_logs, max(question.memory_threshold, heap_layout), cases)


class Pair:
    def __init__(self, sides: Sequence[Side], timed: Timed) -> None:
        self.sides, self.timed = sides, timed

    def _call(self, side: Side, job: str, *args: Any) -> Any:
        try:
            return side.call(job, *args)
        except CaseFailure as failure:
            self.timed.failures[side] = failure
            raise

    def enter(self, number: int) -> None:
        case = self.timed.case

        def build(side: Side) -> Any:
            try:
                if case.runtime != "torch" and side not in self.timed.exported:
                    side.fresh(case.threads, case.device)
                    self.timed.exported[side] = Exported(
                        **self._call(side, "export", case.model_dump(), str(side.scratch))
                    )
                side.fresh(case.threads, case.device)
                return self._call(side, "enter", case.model_dump(), str(side.scratch), number)
            except CaseFailure as failure:  # raised once the other side has answered too
                return failure

        for outcome in on_both(self.sides, build):
            if isinstance(outcome, CaseFailure):
                raise outcome
            self.timed.clock = outcome

    def alternate(self, number: int, job: str, *args: Any) -> Iterator[list[Any]]:
        """Each side's answer, turn after turn. They go first by turns."""
        while True:
            number += 1
            answers = {side: self._call(side, job, *args) for side in self.sides[:: 1 if number % 2 else -1]}
            yield [answers[side] for side in self.sides]

    def _calls(self, at: int, turns: Sequence[Any]) -> Calls:
        """One side's calls, but for any that took another path through its layers."""
        signatures = self.timed.signatures[self.sides[at]]
        calls = [each for turn in turns for each in zip(*turn[at], strict=True) if len(each[1]) == len(signatures)]
        return Calls(signatures, [whole for whole, _ in calls], [stretches for _, stretches in calls])

    def _side_by_side(self) -> float:
        """Run both at once on their one core. The kernel swaps them every few ms, so they meet the same drift."""
        base, now = on_both(self.sides, lambda side: self._call(side, "mean_call_ms", _SIDE_BY_SIDE_S))
        return math.log(now / base)

    def _read_times(self, turns: Sequence[Any], marked: Sequence[Any], question: Question) -> None:
        logs = self.timed.time_logs
        whole = trimmed_mean(np.log([median(head) / median(base) for base, head in turns]))
        by_layers = log_ratio_by_layers(*(self._calls(at, marked) for at in (0, 1))) if marked else None
        logs.whole_calls[-1].append(whole)
        logs.by_layers[-1].append(whole if by_layers is None else by_layers)
        # It can only clear a case, and only with the layers.
        may_clear = by_layers is not None and np.concatenate(logs.by_layers).mean() < question.time_threshold
        is_useful = may_clear and self.timed.clock == "cpu" and not question.is_in_layers
        logs.side_by_side[-1].append(self._side_by_side() if is_useful else whole)

    def measure(self, question: Question) -> None:
        timed, number = self.timed, len(self.timed.memory_readings[0])
        self.enter(number)
        if not timed.signatures:
            timed.signatures = {side: tuple(self._call(side, "signatures")) for side in self.sides}
        is_marked = all(timed.signatures.values())
        turns, marked, start = [], list[Any](), time.monotonic()
        for answers in self.alternate(number, "take_turn", timed.case.threads, is_marked):
            turns.append([samples for samples, _ in answers])
            marked.append(answers)
            # An even number, so that each side has gone first as often.
            if len(turns) % 2 == 0 and time.monotonic() - start > _PAIR_S:
                break
        self._read_times(turns, marked if is_marked else [], question)
        readings = [Timing(**self._call(side, "memory")) for side in self.sides]
        timed.memory_logs[-1].append(_log_growth(*(reading.peak_memory_mb for reading in readings)))
        timed.resident_logs[-1].append(_log_growth(*(reading.resident_mb for reading in readings)))
        for index, reading in enumerate(readings):
            timed.samples_ms[index].append([sample for answers in turns for sample in answers[index]])
            timed.memory_readings[index].append(reading)


def time_until_decided(
    sides: Sequence[Side],
    cases: Sequence[Timed],
    question: Question,
    seconds: float,
    restart: Callable[[], None],
    progress: Callable[[float], None],
) -> None:
    """Add pairs until each case is decided, or `seconds` have passed.

    The first look gets its fewest pairs even past that.
    """
    start, batch = time.monotonic(), 0

    def spent() -> float:
        return (time.monotonic() - start) / seconds

    while (undecided := [t for t in cases if t.is_open(question)]) and (batch < question.first_look or spent() < 1):
        batch += 1
        if batch > 1:
            restart()
        for timed in undecided:
            for logs in (*timed.time_logs, timed.memory_logs, timed.resident_logs):
                logs.append([])
        for pair in range(pairs_in(batch)):
            if pair >= _FEWEST_PAIRS and spent() >= min(1, batch / question.first_look):
                break
            for timed in undecided:
                if not timed.failures:
                    with suppress(CaseFailure):  # noted in `timed`
                        Pair(sides, timed).measure(question)
                progress(spent())
        for timed in undecided:
            if batch >= question.first_look and not timed.failures:
                timed.judge(question, len(cases))
