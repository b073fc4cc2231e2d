"""What a round collects about one case, and the timing that follows from it."""

import math
from dataclasses import dataclass, field
from statistics import fmean, median

import numpy as np

from framecost.bench.records import statistics
from framecost.bench.records.device import DeviceTime, is_launch_bound
from framecost.bench.records.measurements import Setup, Timing
from framecost.bench.timing.kernels import KernelTimes
from framecost.bench.timing.rare_costs import PlainLoop, mean_with_rare_costs
from framecost.bench.timing.scenario import Scenario
from framecost.bench.timing.turns import Turn

# A timing is marked as busy if other work took more than this share of the case's cores, or if its GPU was throttled
# in more than this share of the turns. The system counts processor time in ticks of 10 ms, so a smaller share of the
# cores could not be told from none.
BUSY_SHARE = 0.15


@dataclass(frozen=True)
class MovementReading:
    """The time that one call spent in operators that move data, and in oneDNN's conversions of memory layout."""

    movement_ms: float
    conversion_ms: float


@dataclass(frozen=True)
class Traits:
    """What a case's first calls have shown, as far as it decides how the case is timed."""

    # The approximate length of a call.
    call_s: float = 0
    # Some of its code is the user's or a zoo's, so its calls may do more than compute.
    is_foreign: bool = False
    # Its worker may be paused in mid-call.
    can_be_sliced: bool = False
    # Before slices are used, its sliced calls must be shown to measure the same as uninterrupted ones.
    needs_clock_check: bool = False
    # It changes nothing in its process that another case would feel, so it can share a worker.
    can_share: bool = False
    scenario: type[Scenario] = Scenario


@dataclass
class CaseReadings:
    """What a round has measured of one case. Its nth process belongs to the round's nth generation.

    Each process gives the logarithm of two ratios: the case's time over the baseline's, and over the control's.
    """

    # The turns that were taken in each process.
    processes: list[list[Turn]] = field(default_factory=list)
    logs_over_baseline: list[float] = field(default_factory=list)
    logs_over_control: list[float] = field(default_factory=list)
    # For each process of a user's block, the log of the share of its time that is not the cost of inserting it.
    logs_without_insertion: list[float] = field(default_factory=list)
    # What the first warm-up found, such as the peak memory and the time to compile.
    first_calls: Timing | None = None
    traits: Traits = field(default_factory=Traits)
    # A foreign case's runs of consecutive calls, which show costs that only some calls have.
    loops: list[PlainLoop] = field(default_factory=list)
    movement: list[MovementReading] = field(default_factory=list)
    # For each process, the share of its cores that other work took.
    lost_shares: list[float] = field(default_factory=list)
    # On a GPU, the times of the kernels in each process, or why they could not be read.
    kernels: list[KernelTimes | str] = field(default_factory=list)
    # For each process, the time to estimate a clip's optical flow, if the model takes any.
    flow_ms: list[float] = field(default_factory=list)
    # For each process, the time of the copies to and from the layout of a user's block.
    layout_ms: list[float] = field(default_factory=list)
    # The readings of memory after timing, such as the resident peak. A `Timing` holds these as well as times.
    memory: list[Timing] = field(default_factory=list)
    # The rates of the fastest matrix product on the case's device, in billions of macs a second.
    ceilings: list[float] = field(default_factory=list)
    # How the workload was run, such as the memory allocator and any optimizations.
    setup: Setup = field(default_factory=Setup)

    def samples(self) -> list[list[float]]:
        return [[sample for turn in turns for sample in turn.samples_ms] for turns in self.processes]

    def device_ms(self) -> list[float]:
        """The device time in each process. If a reading failed, there are none."""
        readings = [reading.device_ms for reading in self.kernels if isinstance(reading, KernelTimes)]
        return readings if len(readings) == len(self.kernels) else []

    def device_ratio(self, baseline: "CaseReadings") -> DeviceTime:
        """The case's device time over its baseline's, with an interval over the generations."""
        if not (self.device_ms() and baseline.device_ms()):
            return DeviceTime()
        logs = [math.log(own / theirs) for own, theirs in zip(self.device_ms(), baseline.device_ms(), strict=True)]
        ratio, interval = statistics.ratio_from_logs(logs)
        return DeviceTime(device_ratio=ratio, device_interval=interval)

    def movement_ms(self) -> float | None:
        """The time that a call spends moving data. On a GPU it comes from the kernels' times."""
        if self.device_ms():
            return median(reading.movement_ms for reading in self.kernels if isinstance(reading, KernelTimes))
        # These times are short, and one stall would multiply them, so the lowest counts.
        return min((reading.movement_ms for reading in self.movement), default=None)

    def _device_time(self, latency_ms: float | None) -> DeviceTime:
        failures = [reading for reading in self.kernels if isinstance(reading, str)]
        found = DeviceTime(doubts={"device": failures[0]} if failures else {})
        if self.device_ms() and latency_ms is not None:
            device_ms = median(self.device_ms())
            found = found.but(device_ms=device_ms, launch_bound=is_launch_bound(device_ms, latency_ms))
        # On a GPU, a turn's `clock` is the GPU's frequency just after the turn, and whether it was throttled.
        if clocks := [turn.clock for turns in self.processes for turn in turns if turn.clock]:
            found = found.but(
                gpu_clock_mhz=median(clock.mhz for clock in clocks),
                throttled_share=fmean(clock.is_throttled for clock in clocks),
            )
        return found

    def result(self) -> Timing:
        """The case's timing, without its ratios."""
        samples_by_process = self.samples()
        turns = [turn for turns in self.processes for turn in turns]
        parts = (self.setup, self.first_calls or Timing(), statistics.typical_memory(self.memory))
        timing = statistics.timing_of(samples_by_process).adding(*parts)
        timing.mean_ms = mean_with_rare_costs(self.loops, timing.latency_ms)
        timing.p90_ms = float(np.percentile(np.concatenate(samples_by_process), 90))
        timing = timing.adding(self._device_time(timing.latency_ms))
        was_throttled = timing.throttled_share is not None and timing.throttled_share > BUSY_SHARE
        timing.busy = median(self.lost_shares) > BUSY_SHARE or was_throttled
        timing.flow_ms = median(self.flow_ms) if self.flow_ms else None
        timing.layout_ms = median(self.layout_ms) if self.layout_ms else None
        timing.page_faults = median(turn.page_faults for turn in turns)
        timing.movement_ms = self.movement_ms()
        timing.conversion_ms = min((reading.conversion_ms for reading in self.movement), default=None)
        # A stall would lower the ceiling and so raise the model's share of it, so the highest reading counts.
        timing.ceiling_gmacs_per_s = max(self.ceilings, default=None)
        # A scenario may add figures of its own, such as a stream's missed frames.
        return self.traits.scenario.with_details(timing, turns)
