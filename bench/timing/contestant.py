"""The worker's side of a timing round. A worker holds one case, unless its GPU admits only one process."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, TypeVar

import torch

from framecost.bench.counting.movement import MOVERS
from framecost.bench.host.allowance import allowed_cpus, usable_cores
from framecost.bench.host.devices import DEVICES
from framecost.bench.host.memory import ResidentMeter, page_faults
from framecost.bench.host.threads import busiest_since, cpu_by_thread, pin
from framecost.bench.host.user_errors import describe, is_out_of_memory
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Setup, Timing
from framecost.bench.timing.ceilings import product_gmacs_per_s
from framecost.bench.timing.conversions import conversions_ms
from framecost.bench.timing.first_calls import inspect_first_calls, with_arrays
from framecost.bench.timing.live import on_the_clock
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.timing.sampler import wait_for_threads_to_sleep
from framecost.bench.timing.stopwatch import OperatorClock, timing_layers
from framecost.bench.timing.turns import SLICE_S, Turn
from framecost.bench.workers import own_time
from framecost.models.outside.video_language import VideoLanguage

# Enough frames for a 99th percentile, even at quick effort.
_STREAM_TURN_S = 0.6
_MOST_INSPECTED_CALLS = 3
# Its calls may differ, and every process would sample the same one.
_TURNS_OF_A_USERS_MODEL = 3
# About half a percent of the time.
_FAULTS_PER_MS = 4
_SHARED_WORKER = "Only one process may hold this GPU, so the cases took turns in one worker."
Result = TypeVar("Result")


@dataclass(frozen=True)
class Watched:
    """One call, seen operator by operator."""

    movement_ms: float
    conversion_ms: float | None


@dataclass
class _Contestant:
    timeable: ReadyWorkload
    # What the libraries and the worker's other cases hold on an accelerator.
    others_bytes: int = 0
    own_bytes: int = 0
    resident: ResidentMeter = field(init=False)
    peak_bytes: int = 0
    # glibc's cache of small blocks, which pins the large ones beside them, holds seven of a size.
    repeats: Iterator[bool] = field(default_factory=lambda: repeat(True, 8))
    busy_threads: list[int] = field(default_factory=list)
    cores: set[int] = field(default_factory=allowed_cpus)
    cpu_s: float = 0


_own: _Contestant
_seated: dict[Case, _Contestant] = {}


def enter(case: Case) -> None:
    global _own
    workspace_bytes = DEVICES[case.device].take_workspaces()
    _own = _Contestant(ReadyWorkload.built(case), others_bytes=workspace_bytes)


def in_turn(case: Case, job: Callable[..., Result], *args: Any) -> Result:
    """Run a job for one of several cases that share this worker, and keep their memory apart."""
    global _own
    device = DEVICES[case.device]
    torch.set_num_threads(case.threads)
    device.set_precision(case.dtype)
    device.take_workspaces()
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
    outside_bytes = timeable.outside_bytes if timeable.runs_on_torch else 0
    _own.resident = ResidentMeter(0 if timeable.device.is_accelerator else held_bytes + outside_bytes)
    timeable.device.reset_peak()
    if not timeable.runs_on_torch:
        # What loading holds for a moment is left out, as what building a torch model does.
        timeable.prepared.load()
        _own.resident.forget_peak()
    elif inspect and not timeable.device.is_accelerator:
        calls = _MOST_INSPECTED_CALLS
        if case.mode == "stream":
            # A stream makes its own frames and state, and may take a whole window to fill that.
            calls, held_bytes = (
                calls + max(case.frames, timeable.workload.filling_frames),
                timeable.workload.held_bytes(inputs=False),
            )
        sampler, module = timeable.sampler, timeable.call.module
        inspect_calls = partial(inspect_first_calls, sampler.call, module, held_bytes, calls, sampler.get_ready)
        found = with_arrays(inspect_calls, sampler, outside_bytes) if timeable.is_users else inspect_calls()
    before = cpu_by_thread()
    timeable.warm_up()
    _own.busy_threads = busiest_since(before)
    return found.but(compile_s=timeable.prepared.compile_s)


def timeable() -> ReadyWorkload:
    return _own.timeable


def setup() -> Setup:
    return _own.timeable.setup().adding(Setup(notes=[_SHARED_WORKER] if _seated else []))


def memory() -> Timing:
    """The process's resident peak so far, and an accelerator's peak."""
    device, spare_bytes = _own.timeable.device, _own.timeable.spare_bytes()
    found = (
        Timing()
        if _seated
        else Timing(resident_mb=_own.resident.peak_mb(spare_bytes if not device.is_accelerator else 0))
    )
    if not _own.timeable.runs_on_torch:
        return found.but(peak_memory_mb=found.resident_mb, peak_memory_method="resident")
    if not device.is_accelerator:
        return found
    peak = max(_own.peak_bytes, device.peak_bytes() - _own.others_bytes) + _own.timeable.prepared.hidden_bytes
    return found.but(peak_memory_mb=(peak - spare_bytes) / 1e6, peak_memory_method=device.peak_method)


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
    operators = OperatorClock(network.now, MOVERS)
    call = partial(operators.run, network.call)
    if not _own.timeable.device.is_accelerator:
        converting = sum(conversions_ms(module, call).values())
    else:
        converting = None
        call()
    return Watched(sum(operators.times_ms.values()), converting)


def can_be_sliced() -> bool:
    """Whether its calls may be stopped and continued, and timed by their own thread's clock.

    That clock leaves out waits for a core, so the case's threads must not crowd each other. A stream's delays would
    not be those of a live one.
    """
    case = _own.timeable.case
    has_clock = own_time.stops is not None and own_time.OwnTime.available
    has_room = len(_own.busy_threads) <= case.threads <= usable_cores()
    return has_clock and has_room and case.mode != "stream" and not _own.timeable.minds_the_clock()


def start_turns(in_slices: bool, number: int) -> tuple[float, int]:
    """Choose the clock and the cores for the turns to come. Returns a call's seconds, and the fewest turns to take."""
    timeable = _own.timeable
    if own_time.stops is not None:
        pin(_own.busy_threads, _own.cores, number if in_slices else None)
    timeable.sampler.clock = own_time.OwnTime() if in_slices else time.perf_counter
    _own.cpu_s = time.process_time()
    if timeable.case.mode == "stream":
        return _STREAM_TURN_S, 1
    return timeable.sampler.typical_s, _TURNS_OF_A_USERS_MODEL if timeable.is_users else 1


def take_turn() -> Turn:
    """Time one call, or a slice's worth of short ones.

    A heap that keeps its pages takes some calls to stop growing, so a turn in which it grew is taken again.
    """
    turn = _turn()
    may_repeat = _own.timeable.keeps_pages and _own.timeable.case.mode != "stream"
    while may_repeat and turn.page_faults > _FAULTS_PER_MS * min(turn.samples_ms) and next(_own.repeats, False):
        turn = _turn()
    _own.timeable.check_work()
    if own_time.stops is None:
        wait_for_threads_to_sleep()
    before, _own.cpu_s = _own.cpu_s, time.process_time()
    return replace(turn, cpu_s=_own.cpu_s - before)


def _turn() -> Turn:
    module = _own.timeable.call.module
    if not isinstance(module, VideoLanguage):
        return _timed_calls()
    with timing_layers(module, module.stage_of, _own.timeable.sampler.now) as calls:
        turn = _timed_calls()
    return replace(turn, stages_ms=list(map(module.by_stage, calls)))


def _timed_calls() -> Turn:
    network, case = _own.timeable.sampler, _own.timeable.case
    is_short = network.typical_s < SLICE_S
    # The other workers have emptied the caches, which matters only to a short call.
    if is_short:
        network.samples_ms(0)
    calls, faults, start, arrivals = network.calls, page_faults(), time.monotonic(), None
    if case.fps:
        samples, arrivals = on_the_clock(network, case.fps, _STREAM_TURN_S)
    else:
        samples = network.samples_ms(_STREAM_TURN_S if case.mode == "stream" else (SLICE_S if is_short else 0))
    faults_per_call = (page_faults() - faults) / (network.calls - calls)
    return Turn(samples, (start, time.monotonic()), page_faults=faults_per_call, arrivals=arrivals)


def time_flow() -> float | None:
    return _own.timeable.time_flow()


def ceiling() -> float:
    return product_gmacs_per_s(_own.timeable.case.dtype, _own.timeable.case.device)
