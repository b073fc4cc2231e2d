"""The worker's side of a timing round. A worker holds one case."""

import time
from dataclasses import dataclass

from framecost.bench.counting.movement import MOVERS
from framecost.bench.host.load import CpuReading
from framecost.bench.host.memory import MemoryMeter, page_faults
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Setup
from framecost.bench.timing.ceilings import product_gmacs_per_s
from framecost.bench.timing.conversions import conversions_ms
from framecost.bench.timing.live import Arrivals, on_the_clock
from framecost.bench.timing.ready import Timeable
from framecost.bench.timing.stopwatch import operator_times_ms

TURN_S = 0.03
# Enough frames for a 99th percentile, even at quick effort.
_STREAM_TURN_S = 0.6
_LONGEST_SPIN_MS = 300


@dataclass(frozen=True)
class Turn:
    samples_ms: list[float]
    page_faults: float
    flow_ms: float | None
    lost_share: float = 0.0
    arrivals: Arrivals | None = None


_timeable: Timeable
_memory: MemoryMeter


def enter(case: Case) -> None:
    global _timeable
    _timeable = Timeable.built(case)


def warm_up(cache: str) -> float | None:
    """Prepare the workload and make its first calls. Returns the seconds spent compiling, if any."""
    global _memory
    _timeable.prepare(cache=cache)
    _timeable.drop_plain_model()
    _memory = MemoryMeter(_timeable.case.device, _timeable.workload.held_bytes())
    _timeable.warm_up()
    return _timeable.prepared.compile_s


def timeable() -> Timeable:
    return _timeable


def setup() -> Setup:
    return _timeable.setup()


def take_turn() -> Turn:
    network, case = _timeable.sampler, _timeable.case
    # The other workers have emptied the caches, which matters only to a short call.
    if network.typical_s < TURN_S:
        network.samples_ms(0)
    calls, faults = network.calls, page_faults()
    reading, arrivals = CpuReading.now(), None
    if case.fps:
        samples, arrivals = on_the_clock(network, case.fps, _STREAM_TURN_S)
    else:
        samples = network.samples_ms(_STREAM_TURN_S if case.mode == "stream" else TURN_S)
    lost_share = reading.lost_share(case.threads)
    faults_per_call = (page_faults() - faults) / (network.calls - calls)
    flow_ms = _timeable.time_flow()
    wait_for_threads_to_sleep()
    return Turn(samples, faults_per_call, flow_ms, lost_share, arrivals)


def peak_memory_mb() -> float:
    return _memory.peak_mb()


def time_movement() -> tuple[float, float | None] | None:
    """Time the operators that move data, and the conversions inside convolutions, if the runtime shows them."""
    network, case = _timeable.sampler, _timeable.case
    if not _timeable.shows_operators:
        return None
    moving = sum(operator_times_ms(network.call, network.now, MOVERS).values())
    converting = sum(conversions_ms(_timeable.call.module, network.call).values()) if case.device == "cpu" else None
    wait_for_threads_to_sleep()
    return moving, converting


def ceiling() -> float:
    rate = product_gmacs_per_s(_timeable.case.dtype, _timeable.case.device)
    wait_for_threads_to_sleep()
    return rate


def wait_for_threads_to_sleep() -> None:
    """Wait until this process is idle. OpenMP threads spin after their work, and would slow the next worker."""
    for _ in range(_LONGEST_SPIN_MS // 5):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return
