"""The worker's side of a timing round. A worker holds one case, unless its GPU admits only one process."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from framecost.bench.counting.movement import MOVERS
from framecost.bench.host.devices import DEVICES
from framecost.bench.host.load import CpuReading
from framecost.bench.host.memory import ResidentMeter, page_faults
from framecost.bench.host.user_errors import describe, is_out_of_memory
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Setup, Timing
from framecost.bench.timing.ceilings import product_gmacs_per_s
from framecost.bench.timing.conversions import conversions_ms
from framecost.bench.timing.first_calls import inspect_first_calls
from framecost.bench.timing.live import Arrivals, on_the_clock
from framecost.bench.timing.ready import Timeable
from framecost.bench.timing.sampler import Sampler
from framecost.bench.timing.stopwatch import OperatorClock, timing_layers
from framecost.bench.timing.stretches import EventClock, HostClock, Marks, signatures
from framecost.models.outside.video_language import VideoLanguage

TURN_S = 0.03
# Enough frames for a 99th percentile, even at quick effort.
_STREAM_TURN_S = 0.6
_MOST_INSPECTED_CALLS = 3
# Readings that take a larger share of a call are taken in calls of their own, and past the second not at all.
_NEGLIGIBLE_READINGS, _DISTORTING_READINGS = 0.001, 0.05
_MOST_STRETCHES = 5000
# About half a percent of the time.
_FAULTS_PER_MS = 4
_SHARED_WORKER = "Only one process may hold this GPU, so the cases took turns in one worker."
Result = TypeVar("Result")


@dataclass(frozen=True)
class Turn:
    """One turn's times. `stretches_ms` has a row for each call timed in stretches, less `reading_ms` for each."""

    samples_ms: list[float]
    page_faults: float
    flow_ms: float | None
    lost_share: float = 0.0
    arrivals: Arrivals | None = None
    stretches_ms: list[NDArray[np.float64]] = field(default_factory=list)
    reading_ms: float = 0.0
    # For each call of a video-language model.
    stages_ms: list[dict[str, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Watched:
    """One call, seen operator by operator. `signatures` is empty if its stretches cannot be timed."""

    movement_ms: float
    conversion_ms: float | None
    signatures: tuple[str, ...]


@dataclass
class _Contestant:
    timeable: Timeable
    # What the worker's other cases hold on an accelerator.
    others_bytes: int = 0
    own_bytes: int = 0
    resident: ResidentMeter = field(init=False)
    peak_bytes: int = 0
    # glibc's cache of small blocks, which pins the large ones beside them, holds seven of a size.
    repeats: Iterator[bool] = field(default_factory=lambda: repeat(True, 8))

    @cached_property
    def instrument(self) -> tuple[HostClock | EventClock, Marks]:
        clock = EventClock(self.timeable.device) if self.timeable.device.has_events else HostClock()
        return clock, Marks(self.timeable.call.module, clock.read)


_own: _Contestant
_seated: dict[Case, _Contestant] = {}


def enter(case: Case) -> None:
    global _own
    _own = _Contestant(Timeable.built(case))


def in_turn(case: Case, job: Callable[..., Result], *args: Any) -> Result:
    """Run a job for one of several cases that share this worker, and keep their memory apart."""
    global _own
    device = DEVICES[case.device]
    torch.set_num_threads(case.threads)
    device.set_precision(case.dtype)
    others_bytes = device.allocated_bytes()
    if case in _seated:
        _own = _seated[case]
        others_bytes = _own.others_bytes = others_bytes - _own.own_bytes
    device.reset_peak()
    result = job(*args)
    _seated[case], _own.own_bytes = _own, device.allocated_bytes() - others_bytes
    if job is not enter:
        _own.peak_bytes = max(_own.peak_bytes, device.peak_bytes() - others_bytes)
    return result


def warm_up(cache: str, inspect: bool, exports: Path | None = None) -> Timing:
    """Prepare the workload and make its first calls. With `inspect`, they give its peak memory on the CPU."""
    timeable = _own.timeable
    timeable.prepare(cache=cache, exports=exports)
    timeable.drop_plain_model()
    case, held_bytes, found = timeable.case, timeable.workload.held_bytes(), Timing()
    _own.resident = ResidentMeter(0 if timeable.device.is_accelerator else held_bytes)
    timeable.device.reset_peak()
    if not timeable.runs_on_torch:
        # What loading holds for a moment is left out, as what building a torch model does.
        timeable.prepared.load()
        _own.resident.forget_peak()
    elif inspect and not timeable.device.is_accelerator:
        calls = _MOST_INSPECTED_CALLS
        if case.mode == "stream":
            # A stream makes its own frames and state, and may take a whole window to fill that.
            calls, held_bytes = calls + case.frames, timeable.workload.held_bytes(inputs=False)
        call = timeable.call
        found = inspect_first_calls(timeable.sampler.call, call.module, held_bytes, calls, call.get_ready)
    timeable.warm_up()
    return found.but(compile_s=timeable.prepared.compile_s)


def timeable() -> Timeable:
    return _own.timeable


def setup() -> Setup:
    return _own.timeable.setup().adding(Setup(notes=[_SHARED_WORKER] if _seated else []))


def memory() -> Timing:
    """The process's resident peak so far, and an accelerator's peak."""
    device, found = _own.timeable.device, Timing() if _seated else Timing(resident_mb=_own.resident.peak_mb())
    if not _own.timeable.runs_on_torch:
        return found.but(peak_memory_mb=found.resident_mb, peak_memory_method="resident")
    if not device.is_accelerator:
        return found
    peak = max(_own.peak_bytes, device.peak_bytes() - _own.others_bytes) + _own.timeable.prepared.hidden_bytes
    return found.but(peak_memory_mb=peak / 1e6, peak_memory_method=device.peak_method)


def watch() -> Watched | None:
    """Time the operators that move data and the conversions inside convolutions, if they can be seen."""
    try:
        return _watch() if _own.timeable.shows_operators else None
    except Exception as error:
        if is_out_of_memory(error):
            raise
        # The warm-up has shown that the model runs, so the failure is the instrument's.
        _own.timeable.shows_operators = False
        _own.timeable.notes.append(
            f"Its operators could not be timed, so the time in movement is missing. {describe(error)}"
        )
        return None


def _watch() -> Watched:
    network, module = _own.timeable.sampler, _own.timeable.call.module
    network.get_ready()
    operators, found = OperatorClock(network.now, MOVERS), list[str]()
    call: Callable[[], object] = partial(operators.run, network.call)
    if _own.timeable.shows_stretches():
        marks, plain = Marks(module, lambda: len(operators.work)), call

        def call() -> None:
            with marks.in_place():
                found.extend(signatures(operators.work, marks.around(plain)))

    if not _own.timeable.device.is_accelerator:
        converting = sum(conversions_ms(module, call).values())
    else:
        converting = None
        call()
    return Watched(sum(operators.times_ms.values()), converting, tuple(found) if len(found) <= _MOST_STRETCHES else ())


def _time_stretches(stretches: int) -> tuple[list[float], list[NDArray[np.float64]]]:
    """A turn's samples, without the cost of the readings, and the stretches of some calls."""
    network, (clock, marks), readings = _own.timeable.sampler, _own.instrument, []
    cost_ms = stretches * (clock.cost_ms or 0)
    share = cost_ms / 1000 / network.typical_s
    if share > _DISTORTING_READINGS:
        return network.samples_ms(TURN_S), []
    with marks.in_place():
        marking = Sampler(
            lambda: readings.append(marks.around(network.call)), network.synchronise, get_ready=network.get_ready
        )
        marked = marking.samples_ms(TURN_S)
    network.calls += len(marked)
    negligible = clock.cost_ms is not None and share < _NEGLIGIBLE_READINGS
    samples = [sample - cost_ms for sample in marked] if negligible else network.samples_ms(TURN_S)
    return samples, list(map(clock.stretches_ms, readings))


def take_turn(stretches: int = 0) -> Turn:
    """Time some calls. If the case has `stretches` worth timing, those are timed too.

    A heap that keeps its pages takes some calls to stop growing, so a turn in which it grew is taken again.
    """
    turn = _turn(stretches)
    may_repeat = _own.timeable.keeps_pages and _own.timeable.case.mode != "stream"
    while may_repeat and turn.page_faults > _FAULTS_PER_MS * min(turn.samples_ms) and next(_own.repeats, False):
        turn = _turn(stretches)
    return turn


def _turn(stretches: int) -> Turn:
    module = _own.timeable.call.module
    if not isinstance(module, VideoLanguage):
        return _timed_calls(stretches)
    with timing_layers(module, module.stage_of, _own.timeable.sampler.now) as calls:
        turn = _timed_calls(stretches)
    return replace(turn, stages_ms=list(map(module.by_stage, calls)))


def _timed_calls(stretches: int) -> Turn:
    network, case = _own.timeable.sampler, _own.timeable.case
    # The other workers have emptied the caches, which matters only to a short call.
    if network.typical_s < TURN_S:
        network.samples_ms(0)
    reading_ms = (_own.instrument[0].cost_ms or 0) if stretches else 0
    calls, faults = network.calls, page_faults()
    reading, arrivals, stretches_ms = CpuReading.now(), None, list[NDArray[np.float64]]()
    if case.fps:
        samples, arrivals = on_the_clock(network, case.fps, _STREAM_TURN_S)
    elif stretches:
        samples, stretches_ms = _time_stretches(stretches)
    else:
        samples = network.samples_ms(_STREAM_TURN_S if case.mode == "stream" else TURN_S)
    lost_share = reading.lost_share(CpuReading.now(), case.threads)
    faults_per_call = (page_faults() - faults) / (network.calls - calls)
    return Turn(samples, faults_per_call, _own.timeable.time_flow(), lost_share, arrivals, stretches_ms, reading_ms)


def ceiling() -> float:
    return product_gmacs_per_s(_own.timeable.case.dtype, _own.timeable.case.device)
