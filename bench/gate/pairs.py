"""Compare a case's time and memory on the gate's two sides: the base revision and the working tree.

A pair is two fresh processes, one of each side, that take turns. Each pair gives one log ratio of the working tree over
the base. Pairs are added in batches, and each batch forks its processes from two newly started fork servers, one of
each side. This is a sequential test: a look is one analysis of all the pairs so far, and batches are added until a look
gives a verdict.

In names, `now` is the working tree. A `Finding` is the ratio of one quantity, with its interval and its verdict. A job
is named by a string, and is a function of the module `jobs`. "run_for" runs another job for some seconds, or with None
to its end, and then pauses the worker.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any, Literal

import numpy as np
from scipy.special import stdtrit

from framecost.bench.gate.side import Side, on_both
from framecost.bench.host.devices import DEVICES
from framecost.bench.records.case import Case
from framecost.bench.records.gate import Finding, Quantity
from framecost.bench.records.measurements import SLICES, WHOLE_CALLS, Exported, Timing
from framecost.bench.timing.clock_check import SlicedWorker, slices_are_true, slices_may_have_caused
from framecost.bench.timing.effort import EFFORTS
from framecost.bench.timing.rare_costs import PlainLoop, all_uneven
from framecost.bench.timing.ratios import log_ratio
from framecost.bench.timing.turns import Runner, Turn, alternate
from framecost.bench.workers.terms import CaseFailure

# The pairs' log ratios, in one sequence for each batch.
Batches = Sequence[Sequence[float]]
# The probability that any interval of a whole gate, over all cases and looks, misses the true ratio.
ERROR_RATE = 0.01
# The batches before the first look. One start of the servers may favour a side, so a verdict needs two starts.
FIRST_LOOK_BATCHES = 2
_PAIRS_IN_FIRST_BATCHES = 4
_MORE_PAIRS_PER_LOOK = 3
# How long each process of a pair is timed.
_SECONDS_PER_SIDE = 0.35
# A batch has this many pairs even if time has run out, since a variance needs two values.
_FEWEST_PAIRS = 2
# A process's size moves by a few MB whatever it runs. Smaller readings are raised to this floor, so that such noise
# does not read as a tiny model doubling its memory.
_MEMORY_FLOOR_MB = 20.0
# Memory that is allocated outside torch shows only in the process's resident peak. That peak also holds Python's
# objects and the libraries' caches, so the gate ignores a rise of less than this share.
_LEAST_RESIDENT_RISE = 1 / 3
# math.exp overflows a little above this, and the upper end of a very wide interval can be larger.
_LARGEST_LOG = 700


def pairs_in(batch: int) -> int:
    """The number of pairs in a batch. Later batches are larger, since every look uses up some of the error rate."""
    return _PAIRS_IN_FIRST_BATCHES + _MORE_PAIRS_PER_LOOK * max(0, batch - FIRST_LOOK_BATCHES)


def judge(batches: Batches, threshold: float, cases: int) -> Finding:
    """Decide from the log ratios so far whether a quantity changed by more than the share `threshold`.

    `cases` is the number of cases that share the error rate. The interval of look k may miss the true ratio with
    probability ERROR_RATE / (k (k + 1) cases), which sums to ERROR_RATE over all looks and cases.
    """
    logs = np.concatenate(batches)
    look = max(1, len(batches) - FIRST_LOOK_BATCHES + 1)
    alpha = ERROR_RATE / (look * (look + 1) * cases)
    mean = float(logs.mean())
    # These are two estimates of the variance. The pairs of a batch share their servers, so batches may differ by more
    # than their pairs' variance explains. The larger estimate is used.
    between_pairs = float(logs.var(ddof=1))
    between_batches = sum(len(batch) * (np.mean(batch) - mean) ** 2 for batch in batches) / max(1, len(batches) - 1)
    standard_error = math.sqrt(max(between_pairs, between_batches) / len(logs))
    # scipy's `stdtrit` is the quantile function of Student's t distribution.
    t_quantile = float(stdtrit(len(logs) - 1, 1 - alpha / 2))
    low = mean - t_quantile * standard_error
    high = mean + t_quantile * standard_error
    log_threshold = math.log1p(threshold)

    verdict: Literal["up", "down", "unchanged", "inconclusive"]
    if low > 0 and mean > log_threshold:
        verdict = "up"
    elif high < 0 and mean < -log_threshold:
        verdict = "down"
    elif high < log_threshold:
        verdict = "unchanged"
    else:
        verdict = "inconclusive"
    return Finding(
        verdict=verdict,
        ratio=math.exp(mean),
        interval=(math.exp(low), math.exp(min(high, _LARGEST_LOG))),
        threshold=threshold,
        log_ratios=[list(batch) for batch in batches],
    )


def _log_memory_ratio(base_mb: float | None, now_mb: float | None) -> float:
    """The log of the working tree's memory over the base's. A small reading counts as the floor."""
    # The gate's workers hold one case each, so they always read both the peak memory and the resident peak.
    assert base_mb is not None and now_mb is not None
    return math.log(max(now_mb, _MEMORY_FLOOR_MB) / max(base_mb, _MEMORY_FLOOR_MB))


def _with_resident(reading: Timing, resident_mb: float) -> Timing:
    """A copy of a memory reading with another resident peak.

    Some cases have no other measure of their peak memory than the resident peak. Their peak memory changes too.
    """
    peak_mb = resident_mb if reading.peak_memory_method == "resident" else reading.peak_memory_mb
    return reading.but(resident_mb=resident_mb, peak_memory_mb=peak_mb)


@dataclass(frozen=True)
class Question:
    """What the pairs must decide. A threshold is the smallest change that counts, as a share of the base's figure."""

    time_threshold: float
    memory_threshold: float
    # A search for the commit that caused a rise asks about one quantity only. With None, the question is about both
    # time and memory.
    quantity: Quantity | None = None
    # The number of batches that are run before the first look.
    batches_before_verdict: int = FIRST_LOOK_BATCHES


@dataclass
class PairedTimings:
    """What the pairs have measured of one case. Wherever there are two values, the base's comes first."""

    case: Case
    # Each pair's log ratio, batch by batch: of the median call, the mean call, the peak memory, the resident peak,
    # and the time in which a GPU is at work.
    time_logs: list[list[float]] = field(default_factory=list)
    mean_logs: list[list[float]] = field(default_factory=list)
    memory_logs: list[list[float]] = field(default_factory=list)
    resident_logs: list[list[float]] = field(default_factory=list)
    device_logs: list[list[float]] = field(default_factory=list)
    # For each side, one item from each of its processes. A plain loop is a series of uninterrupted calls.
    samples_ms: tuple[list[list[float]], ...] = field(default_factory=lambda: ([], []))
    memory_readings: tuple[list[Timing], ...] = field(default_factory=lambda: ([], []))
    loops: tuple[list[PlainLoop], ...] = field(default_factory=lambda: ([], []))
    # For each side and process, the device time in milliseconds, or why it could not be read.
    device_readings: tuple[list[float | str], ...] = field(default_factory=lambda: ([], []))
    # Each side's resident peak. In a timed process that peak depends on where the heap happens to have gaps, so it is
    # read once, in processes of its own.
    resident_mb: list[float] = field(default_factory=list)
    # Whether the sides alternate in slices, and not in whole calls. The first pair decides.
    in_slices: bool | None = None
    # The verdicts of the latest look.
    time: Finding | None = None
    mean: Finding | None = None
    device: Finding | None = None
    memory: Finding | None = None
    resident: Finding | None = None
    # The result of each side's export to ONNX, for a case on another runtime than torch.
    exported: dict[Side, Exported] = field(default_factory=dict)
    failures: dict[Side, CaseFailure] = field(default_factory=dict)

    def may_have_rare_costs(self) -> bool:
        """Whether a side had a few calls far slower than the rest, in each of its processes. True before any pair."""
        # `all_uneven` says whether every one of a side's loops had such calls, and so is true of an empty list.
        return any(map(all_uneven, self.loops))

    def add_pair(self, turns: Sequence[list[Turn]], loops: Sequence[PlainLoop], memory: Sequence[Timing]) -> None:
        """Add one pair's measurements to the current batch. `loops` is empty once rare costs are ruled out."""
        base, now = turns
        time_log = log_ratio(now, base, in_slices=bool(self.in_slices))
        self.time_logs[-1].append(time_log)
        for samples, side_turns in zip(self.samples_ms, turns, strict=True):
            samples.append([sample for turn in side_turns for sample in turn.samples_ms])
        if loops:
            # A side's factor is its mean call over its median call.
            base_factor, now_factor = (
                loop.mean_to_median(median(samples[-1])) for loop, samples in zip(loops, self.samples_ms, strict=True)
            )
            self.mean_logs[-1].append(time_log + math.log(now_factor / base_factor))
            for side_loops, loop in zip(self.loops, loops, strict=True):
                side_loops.append(loop)
        if self.resident_mb:
            memory = list(map(_with_resident, memory, self.resident_mb))
        self.memory_logs[-1].append(_log_memory_ratio(*(reading.peak_memory_mb for reading in memory)))
        self.resident_logs[-1].append(_log_memory_ratio(*(reading.resident_mb for reading in memory)))
        for readings, reading in zip(self.memory_readings, memory, strict=True):
            readings.append(reading)

    def add_device_times(self, base: float | str | None, now: float | str | None) -> None:
        """Add one pair's times at work on a GPU. Each is None on other devices, or a text if the reading failed."""
        if base is None or now is None:
            return
        self.device_readings[0].append(base)
        self.device_readings[1].append(now)
        if not isinstance(base, str) and not isinstance(now, str):
            self.device_logs[-1].append(math.log(now / base))

    def device_doubt(self) -> str | None:
        """Why the device time is withheld, if any reading of it failed."""
        return next(
            (reading for readings in self.device_readings for reading in readings if isinstance(reading, str)), None
        )

    def may_have_risen(self) -> bool:
        """Whether the peak memory, the mean call or the device time seems to have risen, though not surely."""
        return any(finding.may_be_up() for finding in (self.memory, self.mean, self.device) if finding)

    def answer_to(self, question: Question) -> Finding | None:
        """The latest finding on the quantity that the question is about, or on time if it names none."""
        match question.quantity:
            case "memory":
                return self.memory
            case "resident":
                return self.resident
            case "device" if self.device is not None:
                return self.device
            # Without rare slow calls there is no finding on the mean, and the median stands for it.
            case "mean" if self.mean is not None:
                return self.mean
        return self.time

    def is_undecided(self, question: Question) -> bool:
        """Whether the case needs more pairs. A case that has failed on either side gets no more."""
        if self.failures:
            return False
        finding = self.answer_to(question)
        if finding is None or finding.verdict == "inconclusive":
            return True
        return question.quantity is None and self.may_have_risen()

    def judge(self, question: Question, cases: int) -> None:
        """Take a look: update every finding from the pairs so far."""
        method = SLICES if self.in_slices else WHOLE_CALLS
        self.time = judge(self.time_logs, question.time_threshold, cases).but(method=method)
        self.mean = judge(self.mean_logs, question.time_threshold, cases) if self.may_have_rare_costs() else None
        has_device_times = any(self.device_logs) and self.device_doubt() is None
        self.device = judge(self.device_logs, question.time_threshold, cases) if has_device_times else None
        self.memory = judge(self.memory_logs, question.memory_threshold, cases)
        # A search through commits follows a known rise, which may come in small steps, so no least rise applies.
        least_rise = 0 if question.quantity else _LEAST_RESIDENT_RISE
        self.resident = judge(self.resident_logs, max(question.memory_threshold, least_rise), cases)


class Pair:
    """Two fresh workers for one case. What they measure, or how they fail, goes into `timings`."""

    def __init__(self, sides: Sequence[Side], timings: PairedTimings) -> None:
        self.sides = sides
        self.timings = timings

    def call(self, side: Side, job: str, *args: Any) -> Any:
        """Run a job in one side's worker. A failure is noted in `timings`, and raised."""
        try:
            return side.call(job, *args)
        except CaseFailure as failure:
            self.timings.failures[side] = failure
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
        """Run a job in a new worker. It gets the case as a dictionary, and the side's folder for temporary files."""
        side.replace_worker(self.timings.case.threads, self.timings.case.device)
        return self.call(side, job, self.timings.case.model_dump(), str(side.scratch))

    def _export(self, side: Side) -> None:
        """Export the case to ONNX, once for each side, if it runs on another runtime than torch."""
        if self.timings.case.runtime != "torch" and side not in self.timings.exported:
            self.timings.exported[side] = Exported(**self._in_fresh_worker(side, "export"))

    def build(self) -> None:
        """Build the case in a fresh worker on each side, and warm it up."""
        self._on_both(self._export)
        self._on_both(partial(self._in_fresh_worker, job="build"))

    def _run_for(self, side: Side, seconds: float | None) -> Turn | None:
        """Let a side work on its turn for `seconds`, or with None to the end. Returns the turn if it is complete."""
        answer = self.call(side, "run_for", seconds, "take_turn")
        return Turn(*answer) if answer else None

    def _runners(self) -> list[Runner]:
        """Get both workers ready to take turns, and return a `Runner` for each.

        A runner holds a function that lets its worker run, the seconds of one call, the fewest turns, and the seconds
        for which to time it. The function `alternate` drives the runners, and they collect their turns.
        """
        # Each earlier pair has left one reading. The number picks the core to which the workers are pinned.
        pair_number = len(self.timings.memory_readings[0])
        paces = [self.call(side, "start_turns", self.timings.in_slices, pair_number) for side in self.sides]
        seconds_per_call, fewest_turns = zip(*paces, strict=True)
        # The time of a call sets the number of calls. Both sides make equally many, unless one is twice as slow.
        slowest_s = max(seconds_per_call)
        if slowest_s < 2 * min(seconds_per_call):
            seconds_per_call = (slowest_s, slowest_s)
        return [
            Runner(partial(self._run_for, side), call_s, max(fewest_turns), _SECONDS_PER_SIDE)
            for side, call_s in zip(self.sides, seconds_per_call, strict=True)
        ]

    def _slices_match_whole_calls(self) -> bool:
        """Whether both sides' calls take as long when they are cut into slices as when they are uninterrupted."""

        def sliced(side: Side, runner: Runner) -> SlicedWorker:
            time_uninterrupted = partial(self.call, side, "run_for", None, "uninterrupted_ms")
            return SlicedWorker(run_for=runner.run_for, call_s=runner.call_s, uninterrupted_ms=time_uninterrupted)

        return slices_are_true(list(map(sliced, self.sides, self._runners())))

    def _take_turns(self) -> list[Runner]:
        """Time both sides in alternation. The runners that are returned hold the turns."""
        timings = self.timings
        if timings.in_slices is None:
            timings.in_slices = all(self.call(side, "can_be_sliced") for side in self.sides)
            timings.in_slices = timings.in_slices and self._slices_match_whole_calls()
        runners = self._runners()
        alternate(runners, timings.in_slices)
        for failure in timings.failures.values():
            raise failure
        return runners

    def measure(self) -> None:
        """Add one pair's times and memory to `timings`."""
        timings = self.timings
        if not timings.resident_mb and not DEVICES[timings.case.device].is_accelerator:
            self._on_both(self._export)
            timings.resident_mb = self._on_both(partial(self._in_fresh_worker, job="resident_mb"))
        self.build()
        loops = []
        if timings.may_have_rare_costs():
            # The gate has no effort of its own. Its plain loops take the seconds and calls of the normal one.
            effort = EFFORTS["normal"]
            loops = [
                PlainLoop(**self.call(side, "plain_loop", effort.loop_s, effort.loop_calls)) for side in self.sides
            ]
        try:
            runners = self._take_turns()
        except CaseFailure as failure:
            if not (timings.in_slices and slices_may_have_caused(failure)):
                raise
            # Pausing a model in the middle of a call can make it fail, so the pair is tried again in whole calls.
            timings.in_slices = False
            timings.failures.clear()
            self.build()
            runners = self._take_turns()
        memory = [Timing(**self.call(side, "memory")) for side in self.sides]
        timings.add_pair([runner.turns for runner in runners], loops, memory)
        timings.add_device_times(*(self.call(side, "device_ms") for side in self.sides))


def time_until_decided(
    sides: Sequence[Side],
    cases: Sequence[PairedTimings],
    question: Question,
    seconds: float,
    restart: Callable[[], None],
    progress: Callable[[float], None],
) -> None:
    """Add batches of pairs until every case is decided, or `seconds` have passed.

    The batches of the first look are always run, with at least their fewest pairs. `restart` starts both sides' servers
    anew, and `progress` is given the share of `seconds` that has passed.
    """
    start = time.monotonic()
    batch = 0

    def share_spent() -> float:
        return (time.monotonic() - start) / seconds

    while batch < question.batches_before_verdict or share_spent() < 1:
        undecided = [timings for timings in cases if timings.is_undecided(question)]
        if not undecided:
            break
        batch += 1
        if batch > 1:
            restart()
        for timings in undecided:
            for logs in (
                timings.time_logs,
                timings.mean_logs,
                timings.device_logs,
                timings.memory_logs,
                timings.resident_logs,
            ):
                logs.append([])
        for pair in range(pairs_in(batch)):
            # The batches of the first look each get an equal part of the time.
            if pair >= _FEWEST_PAIRS and share_spent() >= min(1, batch / question.batches_before_verdict):
                break
            for timings in undecided:
                if not timings.failures:
                    with suppress(CaseFailure):  # The pair has noted the failure in `timings`.
                        Pair(sides, timings).measure()
                progress(share_spent())
        for timings in undecided:
            if batch >= question.batches_before_verdict and not timings.failures:
                timings.judge(question, len(cases))
