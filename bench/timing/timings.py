"""What a round collects about one case, and the record fields that follow from it."""

from dataclasses import dataclass, field
from statistics import geometric_mean, median
from typing import Any

import numpy as np

from framecost.bench.records import statistics
from framecost.bench.records.record import Interval
from framecost.bench.timing.contestant import Turn

# The system counts CPU time in ticks of 10 ms, so a smaller share cannot be told from none.
_BUSY_SHARE = 0.15


def _live(turns: list[Turn]) -> dict[str, Any]:
    samples = [sample for turn in turns for sample in turn.samples_ms]
    paced = [turn.arrivals for turn in turns if turn.arrivals]
    delays = [delay for arrivals in paced for delay in arrivals.delays_ms] or samples
    fields = {"p99_ms": float(np.percentile(delays, 99)), "sustainable_fps": 1000 / float(np.mean(samples))}
    if paced:
        fields |= {"frames_arrived": sum(a.arrived for a in paced), "frames_missed": sum(a.missed for a in paced)}
    return fields


@dataclass
class Timings:
    # By process, then by pass over the round. A baseline takes several turns in a pass.
    processes: list[list[list[Turn]]] = field(default_factory=list)
    peak_memory_mb: list[float] = field(default_factory=list)
    movement_ms: list[float] = field(default_factory=list)
    compile_s: float | None = None
    conversion_ms: list[float] = field(default_factory=list)
    ceilings: list[float] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)

    def turn_times(self) -> list[list[float]]:
        return [[geometric_mean(median(t.samples_ms) for t in turns) for turns in passes] for passes in self.processes]

    def samples(self) -> list[list[float]]:
        return [[s for turns in passes for turn in turns for s in turn.samples_ms] for passes in self.processes]

    def within(self, precision: float, baseline: "Timings | None") -> bool:
        intervals = [statistics.latency(self.samples())[1]]
        if baseline:
            intervals.append(self._ratio_to(baseline)[1])
        return all(statistics.half_width(interval) <= precision for interval in intervals)

    def fields(self, precision: float, baseline: "Timings | None", control: "Timings | None") -> dict[str, Any]:
        groups = self.samples()
        turns = [turn for passes in self.processes for each in passes for turn in each]
        flow = [turn.flow_ms for turn in turns if turn.flow_ms is not None]
        latency, interval = statistics.latency(groups)
        fields = {
            "latency_ms": latency,
            "interval_ms": interval,
            "p90_ms": float(np.percentile(np.concatenate(groups), 90)),
            **statistics.sample_fields(groups),
            "noisy": not self.within(precision, baseline),
            "flow_ms": median(flow) if flow else None,
            # These are short, so one stall would be most of a pass.
            "movement_ms": min(self.movement_ms, default=None),
            "compile_s": self.compile_s,
            "peak_memory_mb": median(self.peak_memory_mb),
            "page_faults": median(turn.page_faults for turn in turns),
            "busy": median(turn.lost_share for turn in turns) > _BUSY_SHARE,
            "conversion_ms": min(self.conversion_ms, default=None),
            # The best, as a reading taken during a stall would flatter the model.
            "ceiling_gmacs_per_s": max(self.ceilings, default=None),
            **self.facts,
        }
        if "stream_method" in self.facts:
            fields |= _live(turns)
        if baseline:
            fields["latency_ratio"], fields["ratio_interval"] = self._ratio_to(baseline)
        if baseline and self.movement_ms and baseline.movement_ms:
            fields["extra_movement_ms"] = min(self.movement_ms) - min(baseline.movement_ms)
        if control:
            fields["reference_ms"] = statistics.latency(control.samples())[0]
            fields["reference_ratio"], fields["reference_interval"] = self._ratio_to(control)
        return fields

    def _ratio_to(self, other: "Timings") -> tuple[float, Interval]:
        return statistics.ratio(self.turn_times(), other.turn_times())
