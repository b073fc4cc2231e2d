"""What a round collects about one case, and the timing that follows from it."""

import math
from dataclasses import dataclass, field
from statistics import median
from typing import TypeVar

import numpy as np

from framecost.bench.records import statistics
from framecost.bench.records.measurements import Setup, StageCost, Timing
from framecost.bench.timing.turns import Turn

# The system counts CPU time in ticks of 10 ms, so a smaller share cannot be told from none.
BUSY_SHARE = 0.15
_OTHER_TIMES = ("movement_ms", "conversion_ms", "extra_movement_ms", "flow_ms")
Levelled = TypeVar("Levelled", bound=Timing)


def p99(delays_ms: list[float]) -> float:
    """The time within which 99% of the frames were answered. Of fewer than 100, that is the slowest."""
    return float(np.percentile(delays_ms, 99, method="inverted_cdf"))


def _add_deadlines(timing: Timing, turns: list[Turn]) -> None:
    samples = [sample for turn in turns for sample in turn.samples_ms]
    paced = [turn.arrivals for turn in turns if turn.arrivals]
    delays = [delay for arrivals in paced for delay in arrivals.delays_ms] or samples
    timing.p99_ms, timing.sustainable_fps = p99(delays), 1000 / float(np.mean(samples))
    if paced:
        timing.frames_arrived, timing.frames_missed = sum(a.arrived for a in paced), sum(a.missed for a in paced)


def _parts(calls: list[dict[str, float]], latency_ms: float) -> dict[str, StageCost]:
    """Divide the latency among a model's parts, by each one's median share of a call."""
    shares = {part: median(call[part] / sum(call.values()) for call in calls) for part in calls[0]}
    return {part: StageCost(latency_ms=latency_ms * share / sum(shares.values())) for part, share in shares.items()}


def levelled(timing: Levelled, baseline: Timing) -> Levelled:
    """Scale a case's times to its baseline's time multiplied by the ratio, so that the three figures agree.

    Two medians from a drifting machine have a noisier quotient than the ratio, which compares moment by moment.
    """
    ratio, interval = timing.latency_ratio, timing.ratio_interval
    if not (ratio and interval and timing.latency_ms and baseline.latency_ms and baseline.interval_ms):
        return timing
    latency_ms = ratio * baseline.latency_ms
    factor = latency_ms / timing.latency_ms
    margin = math.exp(math.hypot(*(math.log(high / low) / 2 for low, high in (interval, baseline.interval_ms))))
    scaled = timing.but(
        levelled_by=factor * (timing.levelled_by or 1),
        latency_ms=latency_ms,
        interval_ms=(latency_ms / margin, latency_ms * margin),
        busy=timing.busy or baseline.busy,
        samples_ms=[float(f"{factor * sample:.6g}") for sample in timing.samples_ms],
        p90_ms=timing.p90_ms and factor * timing.p90_ms,
    )
    if timing.p99_ms and timing.sustainable_fps:
        # The delays of paced frames hold queueing, which does not scale.
        p99_ms = timing.p99_ms * (1 if timing.frames_arrived else factor)
        scaled = scaled.but(p99_ms=p99_ms, sustainable_fps=timing.sustainable_fps / factor)
    if timing.stages:
        parts = {name: cost.but(latency_ms=factor * (cost.latency_ms or 0)) for name, cost in timing.stages.items()}
        scaled = scaled.but(stages=parts)
    if baseline.reference_ratio and baseline.reference_interval:
        low, high = np.multiply(baseline.reference_interval, interval).tolist()
        scaled = scaled.but(reference_ratio=ratio * baseline.reference_ratio, reference_interval=(low, high))
    return scaled


def levelled_across_rounds(timing: Levelled, baseline: Timing) -> Levelled:
    """Level a case to a baseline from another round. The machine's speed differed there, so all its times scale."""
    scaled = levelled(timing, baseline)
    factor = (scaled.latency_ms or 1) / (timing.latency_ms or 1)
    times = {name: factor * ms for name in _OTHER_TIMES if (ms := getattr(timing, name))}
    return scaled.but(**times, ceiling_gmacs_per_s=timing.ceiling_gmacs_per_s and timing.ceiling_gmacs_per_s / factor)


@dataclass(frozen=True)
class Watched:
    """One call, seen operator by operator."""

    movement_ms: float
    conversion_ms: float


@dataclass
class TurnsTaken:
    """What a round has measured of one case. Its nth process belongs to the round's nth generation.

    Each process gives one log of its time over that of the baseline, and one over that of the control case.
    """

    processes: list[list[Turn]] = field(default_factory=list)
    logs_over_baseline: list[float] = field(default_factory=list)
    logs_over_control: list[float] = field(default_factory=list)
    first_calls: Timing = field(default_factory=Timing)
    watched: list[Watched] = field(default_factory=list)
    lost_shares: list[float] = field(default_factory=list)
    flow_ms: list[float] = field(default_factory=list)
    memory: list[Timing] = field(default_factory=list)
    ceilings: list[float] = field(default_factory=list)
    setup: Setup = field(default_factory=Setup)

    def samples(self, generations: int | None = None) -> list[list[float]]:
        return [[sample for turn in turns for sample in turn.samples_ms] for turns in self.processes[:generations]]

    def movement_ms(self) -> float | None:
        # The best, as these are short and one stall would be most of a pass.
        return min((watched.movement_ms for watched in self.watched), default=None)

    def result(self, generations: int) -> Timing:
        """The case's timing, without its ratios. The samples are those of the first `generations`."""
        groups, turns = self.samples(generations), [turn for turns in self.processes[:generations] for turn in turns]
        parts = (self.setup, self.first_calls, statistics.typical_memory(self.memory))
        timing = statistics.timing_of(groups).adding(*parts)
        timing.p90_ms = float(np.percentile(np.concatenate(groups), 90))
        timing.busy = median(self.lost_shares) > BUSY_SHARE
        timing.flow_ms = median(self.flow_ms) if self.flow_ms else None
        timing.page_faults = median(turn.page_faults for turn in turns)
        timing.movement_ms = self.movement_ms()
        timing.conversion_ms = min((watched.conversion_ms for watched in self.watched), default=None)
        # The best, as a reading taken during a stall would flatter the model.
        timing.ceiling_gmacs_per_s = max(self.ceilings, default=None)
        if calls := [call for turn in turns for call in turn.parts_ms]:
            timing.stages = _parts(calls, timing.latency_ms or 0)
        if self.setup.stream_method:
            _add_deadlines(timing, turns)
        return timing
