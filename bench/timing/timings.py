"""What a round collects about one case, and the timing that follows from it."""

import math
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from framecost.bench.records import statistics
from framecost.bench.records.measurements import SHARED_LAYERS, WHOLE_CALLS, Interval, Setup, StageCost, Timing
from framecost.bench.timing.contestant import Turn, Watched
from framecost.bench.timing.shared_clock import Stretches, shared_ratio

# The system counts CPU time in ticks of 10 ms, so a smaller share cannot be told from none.
_BUSY_SHARE = 0.15
_CLOSE = math.log(1.15)


def _add_deadlines(timing: Timing, turns: list[Turn]) -> None:
    samples = [sample for turn in turns for sample in turn.samples_ms]
    paced = [turn.arrivals for turn in turns if turn.arrivals]
    delays = [delay for arrivals in paced for delay in arrivals.delays_ms] or samples
    timing.p99_ms, timing.sustainable_fps = float(np.percentile(delays, 99)), 1000 / float(np.mean(samples))
    if paced:
        timing.frames_arrived, timing.frames_missed = sum(a.arrived for a in paced), sum(a.missed for a in paced)


def _stages(calls: list[dict[str, float]], latency_ms: float) -> dict[str, StageCost]:
    """Each stage's median share of a call, as a part of the latency, so that the parts add up to it."""
    shares = {stage: median(call[stage] / sum(call.values()) for call in calls) for stage in calls[0]}
    return {stage: StageCost(latency_ms=latency_ms * share / sum(shares.values())) for stage, share in shares.items()}


def _is_within(precision: float, interval: Interval | None) -> bool:
    return interval is None or statistics.half_width(interval) <= precision


@dataclass
class Timings:
    """A case's nth process belongs to the round's nth generation. It holds its turns by the moment of each."""

    processes: list[list[tuple[float, Turn]]] = field(default_factory=list)
    first_calls: Timing = field(default_factory=Timing)
    watched: list[Watched] = field(default_factory=list)
    memory: list[Timing] = field(default_factory=list)
    ceilings: list[float] = field(default_factory=list)
    setup: Setup = field(default_factory=Setup)

    def samples(self) -> list[list[float]]:
        return [[sample for _, turn in turns for sample in turn.samples_ms] for turns in self.processes]

    def signatures(self) -> tuple[str, ...]:
        """What each stretch runs. A case that did other work when it was watched again has none."""
        seen = {watched.signatures for watched in self.watched}
        return seen.pop() if len(seen) == 1 else ()

    def _stretches(self) -> Stretches:
        signatures = self.signatures()
        processes = [[call for _, turn in turns for call in turn.stretches_ms] for turns in self.processes]
        if not all(calls and {len(call) for call in calls} == {len(signatures)} for calls in processes):
            return Stretches((), [])
        return Stretches(signatures, list(map(np.array, processes)), self.processes[0][0][1].reading_ms)

    def _logs_over(self, other: "Timings") -> list[float]:
        """The log ratio of whole calls in each generation. A turn is set against the other's just before and after."""
        logs = []
        for pair in zip(self.processes, other.processes, strict=False):
            own, theirs = (np.array([(at, math.log(median(t.samples_ms))) for at, t in turns]).T for turns in pair)
            logs.append(statistics.trimmed_mean(own[1] - np.interp(own[0], *theirs)))
        return logs

    def is_close_to(self, baseline: "Timings") -> bool:
        return abs(median(self._logs_over(baseline))) < _CLOSE

    def compared_with(self, baseline: "Timings | None") -> Timing:
        """The ratio of whole calls, and the shared layers' finer one if whole calls agree with it."""
        if baseline is None:
            return Timing()
        logs = self._logs_over(baseline)
        ratio, interval = statistics.of_logs(logs)
        found = Timing(whole_call_ratio=ratio, whole_call_interval=interval, ratio_method=WHOLE_CALLS)
        if baseline is not self and (shared := shared_ratio(self._stretches(), baseline._stretches())):
            found = found.but(shared_layers_ratio=shared.ratio, shared_layers_share=shared.share)
            if shared.agrees_with(logs):
                ratio, interval, found.ratio_method = shared.ratio, shared.interval, SHARED_LAYERS
        return found.but(latency_ratio=ratio, ratio_interval=interval)

    def within(self, precision: float, baseline: "Timings | None", *, ratio_precision: float | None = None) -> bool:
        own, ratio = statistics.latency(self.samples())[1], self.compared_with(baseline).ratio_interval
        return _is_within(precision, own) and _is_within(ratio_precision or precision, ratio)

    def _movement_ms(self) -> float | None:
        # The best, as these are short and one stall would be most of a pass.
        return min((watched.movement_ms for watched in self.watched), default=None)

    def result(self, precision: float, baseline: "Timings | None", control: "Timings | None") -> Timing:
        groups, turns = self.samples(), [turn for turns in self.processes for _, turn in turns]
        flow = [turn.flow_ms for turn in turns if turn.flow_ms is not None]
        parts = (self.setup, self.first_calls, statistics.typical_memory(self.memory), self.compared_with(baseline))
        timing = statistics.timing_of(groups).adding(*parts)
        timing.p90_ms = float(np.percentile(np.concatenate(groups), 90))
        timing.noisy = not self.within(precision, baseline)
        timing.busy = median(turn.lost_share for turn in turns) > _BUSY_SHARE
        timing.flow_ms = median(flow) if flow else None
        timing.page_faults = median(turn.page_faults for turn in turns)
        timing.movement_ms = self._movement_ms()
        timing.conversion_ms = min((w.conversion_ms for w in self.watched if w.conversion_ms is not None), default=None)
        # The best, as a reading taken during a stall would flatter the model.
        timing.ceiling_gmacs_per_s = max(self.ceilings, default=None)
        if calls := [call for turn in turns for call in turn.stages_ms]:
            timing.stages = _stages(calls, timing.latency_ms or 0)
        if self.setup.stream_method:
            _add_deadlines(timing, turns)
        if baseline and timing.movement_ms is not None and (theirs := baseline._movement_ms()) is not None:
            timing.extra_movement_ms = timing.movement_ms - theirs
        if control:
            timing.reference_ms = statistics.latency(control.samples())[0]
            timing.reference_ratio, timing.reference_interval = statistics.of_logs(self._logs_over(control))
        return timing
