"""The jobs that a round gives to a worker, in the order in which it gives them.

A worker holds one case. Where a GPU admits only one process, the cases have seats in a `SharedWorker` instead.
"""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from framecost.bench.counting.formulas import MOVERS
from framecost.bench.host.allowance import allowed_cpus, usable_cores
from framecost.bench.host.devices import DEVICES
from framecost.bench.host.load import busiest_since, cpu_by_thread, pin
from framecost.bench.host.memory import ResidentMeter, page_faults
from framecost.bench.host.user_code import describe, is_out_of_memory
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Setup, Timing
from framecost.bench.timing.ceilings import product_gmacs_per_s
from framecost.bench.timing.first_calls import inspect_first_calls, with_arrays
from framecost.bench.timing.live import on_the_clock
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.timing.stopwatch import OperatorClock, conversions_ms, timing_layers, wait_for_threads_to_sleep
from framecost.bench.timing.timings import Watched
from framecost.bench.timing.turns import SLICE_S, Turn
from framecost.bench.workers import serving
from framecost.bench.workers.terms import CaseFailure
from framecost.bench.workers.worker import Worker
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


@dataclass
class _Contestant:
    ready: ReadyWorkload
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
    """Build the case that this worker will time."""
    global _own
    workspace_bytes = DEVICES[case.device].take_workspaces()
    _own = _Contestant(ReadyWorkload.built(case), others_bytes=workspace_bytes)


def warm_up(cache: str, inspect: bool, exports: Path | None = None) -> Timing:
    """Prepare the workload and make its first calls. With `inspect`, they give its peak memory on the CPU."""
    ready = _own.ready
    ready.prepare(cache=cache, exports=exports)
    ready.drop_plain_model()
    case, held_bytes, found = ready.case, ready.workload.held_bytes(), Timing()
    outside_bytes = ready.outside_bytes if ready.runs_on_torch else 0
    _own.resident = ResidentMeter(0 if ready.device.is_accelerator else held_bytes + outside_bytes)
    ready.device.reset_peak()
    if not ready.runs_on_torch:
        # What loading holds for a moment is left out, as what building a torch model does.
        ready.prepared.load()
        _own.resident.forget_peak()
    elif inspect and not ready.device.is_accelerator:
        calls = _MOST_INSPECTED_CALLS
        if case.mode == "stream":
            # A stream makes its own frames and state, and may take a whole window to fill that.
            calls, held_bytes = (
                calls + max(case.frames, ready.workload.filling_frames),
                ready.workload.held_bytes(inputs=False),
            )
        sampler, module = ready.sampler, ready.call.module
        inspect_calls = partial(inspect_first_calls, sampler.call, module, held_bytes, calls, sampler.get_ready)
        found = with_arrays(inspect_calls, sampler, outside_bytes) if ready.is_users else inspect_calls()
    before = cpu_by_thread()
    ready.warm_up()
    _own.busy_threads = busiest_since(before)
    return found.but(compile_s=ready.prepared.compile_s)


def workload() -> ReadyWorkload:
    return _own.ready


def setup() -> Setup:
    return _own.ready.setup().adding(Setup(notes=[_SHARED_WORKER] if _seated else []))


def memory() -> Timing:
    """The process's resident peak so far, and an accelerator's peak."""
    device, spare_bytes = _own.ready.device, _own.ready.spare_bytes()
    found = (
        Timing()
        if _seated
        else Timing(resident_mb=_own.resident.peak_mb(spare_bytes if not device.is_accelerator else 0))
    )
    if not _own.ready.runs_on_torch:
        return found.but(peak_memory_mb=found.resident_mb, peak_memory_method="resident")
    if not device.is_accelerator:
        return found
    peak = max(_own.peak_bytes, device.peak_bytes() - _own.others_bytes) + _own.ready.prepared.hidden_bytes
    return found.but(peak_memory_mb=(peak - spare_bytes) / 1e6, peak_memory_method=device.peak_method)


def watch() -> Watched | None:
    """Time the operators that move data and the conversions inside convolutions, if they can be seen."""
    # Waiting for an accelerator around each operator takes many times as long as a copy does there.
    if _own.ready.device.is_accelerator:
        return None
    try:
        return _watch() if _own.ready.shows_operators else None
    except Exception as error:
        if is_out_of_memory(error):
            raise
        # The warm-up has shown that the model runs, so the failure is the instrument's.
        _own.ready.shows_operators = False
        _own.ready.notes.append(
            f"Its operators could not be timed, so the time in movement is missing. {describe(error)}"
        )
        return None


def _watch() -> Watched:
    network, module = _own.ready.sampler, _own.ready.call.module
    network.get_ready()
    operators = OperatorClock(network.now, MOVERS)
    converting = sum(conversions_ms(module, partial(operators.run, network.call)).values())
    return Watched(sum(operators.times_ms.values()), converting)


def can_be_sliced() -> bool:
    """Whether its calls may be stopped and continued, and timed by their own thread's clock.

    That clock leaves out waits for a core, so the case's threads must not crowd each other. A stream's delays would
    not be those of a live one.
    """
    case = _own.ready.case
    has_clock = serving.stops is not None and serving.OwnTime.available
    has_room = len(_own.busy_threads) <= case.threads <= usable_cores()
    return has_clock and has_room and case.mode != "stream" and not _own.ready.minds_the_clock()


def start_turns(in_slices: bool, number: int) -> tuple[float, int]:
    """Choose the clock and the cores for the turns to come. Returns a call's seconds, and the fewest turns to take."""
    ready = _own.ready
    if serving.stops is not None:
        pin(_own.busy_threads, _own.cores, number if in_slices else None)
    ready.sampler.clock = serving.OwnTime() if in_slices else time.perf_counter
    _own.cpu_s = time.process_time()
    if ready.case.mode == "stream":
        return _STREAM_TURN_S, 1
    return ready.sampler.typical_s, _TURNS_OF_A_USERS_MODEL if ready.is_users else 1


def take_turn() -> Turn:
    """Time one call, or a slice's worth of short ones.

    A heap that keeps its pages takes some calls to stop growing, so a turn in which it grew is taken again.
    """
    turn = _turn()
    may_repeat = _own.ready.keeps_pages and _own.ready.case.mode != "stream"
    while may_repeat and turn.page_faults > _FAULTS_PER_MS * min(turn.samples_ms) and next(_own.repeats, False):
        turn = _turn()
    _own.ready.check_work()
    if serving.stops is None:
        wait_for_threads_to_sleep()
    before, _own.cpu_s = _own.cpu_s, time.process_time()
    return replace(turn, cpu_s=_own.cpu_s - before)


def _turn() -> Turn:
    module = _own.ready.call.module
    if not isinstance(module, VideoLanguage):
        return _timed_calls()
    with timing_layers(module, module.part_of, _own.ready.sampler.now) as calls:
        turn = _timed_calls()
    return replace(turn, parts_ms=list(map(module.by_part, calls)))


def _timed_calls() -> Turn:
    network, case = _own.ready.sampler, _own.ready.case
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
    return _own.ready.time_flow()


def ceiling() -> float:
    return product_gmacs_per_s(_own.ready.case.product_type(), _own.ready.case.device)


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


class SharedWorker:
    """Hands out seats in one worker. It ends when all are left, and the next seat starts a fresh one."""

    def __init__(self, start_worker: Callable[[Case], Worker]) -> None:
        self._start_worker = start_worker
        self.seats: set[Seat] = set()
        self.lock = threading.Lock()

    def seat(self, case: Case) -> "Seat":
        if not self.seats:
            self.worker = self._start_worker(case)
        return Seat(self, case)


class Seat:
    """Stands in for a case's own worker."""

    def __init__(self, shared: SharedWorker, case: Case) -> None:
        self._shared, self._worker, self._case = shared, shared.worker, case
        shared.seats.add(self)

    def call(self, job: Callable[..., Any], *args: Any) -> Any:
        with self._shared.lock:
            if self._worker.closed:
                raise CaseFailure("error", "Another case brought down the worker that they shared. Leave that one out.")
            return self._worker.call(in_turn, self._case, job, *args)

    def run_for(self, seconds: float | None, job: Callable[..., Any], *args: Any) -> Any:
        return self.call(job, *args)

    def pause(self) -> bool:
        # No other process is being timed.
        return True

    def close(self) -> None:
        self._shared.seats.discard(self)
        if not self._shared.seats:
            self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
