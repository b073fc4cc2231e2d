"""What a round collects about one case, and the timing that follows from it."""

from dataclasses import dataclass, field
from statistics import geometric_mean, median

import numpy as np

from framecost.bench.records import statistics
from framecost.bench.records.measurements import Interval, Setup, Timing
from framecost.bench.timing.contestant import Turn

# The system counts CPU time in ticks of 10 ms, so a smaller share cannot be told from none.
_BUSY_SHARE = 0.15


def _add_deadlines(timing: Timing, turns: list[Turn]) -> None:
    samples = [sample for turn in turns for sample in turn.samples_ms]
    paced = [turn.arrivals for turn in turns if turn.arrivals]
    delays = [delay for arrivals in paced for delay in arrivals.delays_ms] or samples
    timing.p99_ms, timing.sustainable_fps = float(np.percentile(delays, 99)), 1000 / float(np.mean(samples))
    if paced:
        timing.frames_arrived, timing.frames_missed = sum(a.arrived for a in paced), sum(a.missed for a in paced)


@dataclass
class Timings:
    # By process, then by pass over the round. A baseline takes several turns in a pass.
    processes: list[list[list[Turn]]] = field(default_factory=list)
    peak_memory_mb: list[float] = field(default_factory=list)
    movement_ms: list[float] = field(default_factory=list)
    compile_s: float | None = None
    conversion_ms: list[float] = field(default_factory=list)
    ceilings: list[float] = field(default_factory=list)
    setup: Setup = field(default_factory=Setup)

    def turn_times(self) -> list[list[float]]:
        return [[geometric_mean(median(t.samples_ms) for t in turns) for turns in passes] for passes in self.processes]

    def samples(self) -> list[list[float]]:
        return [[s for turns in passes for turn in turns for s in turn.samples_ms] for passes in self.processes]

    def within(self, precision: float, baseline: "Timings | None") -> bool:
        intervals = [statistics.latency(self.samples())[1]]
        if baseline:
            intervals.append(self._ratio_to(baseline)[1])
        return all(statistics.half_width(interval) <= precision for interval in intervals)

    def result(self, precision: float, baseline: "Timings | None", control: "Timings | None") -> Timing:
        groups = self.samples()
        turns = [turn for passes in self.processes for each in passes for turn in each]
        flow = [turn.flow_ms for turn in turns if turn.flow_ms is not None]
        timing = statistics.timing_of(groups).but(**dict(self.setup))
        timing.p90_ms = float(np.percentile(np.concatenate(groups), 90))
        timing.noisy = not self.within(precision, baseline)
        timing.busy = median(turn.lost_share for turn in turns) > _BUSY_SHARE
        timing.flow_ms = median(flow) if flow else None
        timing.compile_s = self.compile_s
        timing.peak_memory_mb = median(self.peak_memory_mb)
        timing.page_faults = median(turn.page_faults for turn in turns)
        # These are short, so one stall would be most of a pass.
        timing.movement_ms = min(self.movement_ms, default=None)
        timing.conversion_ms = min(self.conversion_ms, default=None)
        # The best, as a reading taken during a stall would flatter the model.
        timing.ceiling_gmacs_per_s = max(self.ceilings, default=None)
        if self.setup.stream_method:
            _add_deadlines(timing, turns)
        if baseline:
            timing.latency_ratio, timing.ratio_interval = self._ratio_to(baseline)
        if baseline and self.movement_ms and baseline.movement_ms:
            timing.extra_movement_ms = min(self.movement_ms) - min(baseline.movement_ms)
        if control:
            timing.reference_ms = statistics.latency(control.samples())[0]
            timing.reference_ratio, timing.reference_interval = self._ratio_to(control)
        return timing

    def _ratio_to(self, other: "Timings") -> tuple[float, Interval]:
        return statistics.ratio(self.turn_times(), other.turn_times())
