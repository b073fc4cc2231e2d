"""The jobs that a round gives to a worker, in the order in which it gives them.

A worker holds one case. In a `SharedWorker` it holds several, and every job goes through `for_case`.
"""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch

from framecost.bench.counting.formulas import MOVEMENT_FORMULAS
from framecost.bench.host.allowance import allowed_cpus, usable_cores
from framecost.bench.host.devices import DEVICES
from framecost.bench.host.load import busiest_since, cpu_by_thread, pin
from framecost.bench.host.memory import ResidentMeter
from framecost.bench.host.system import page_faults
from framecost.bench.host.user_code import describe, is_out_of_memory
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Setup, Timing
from framecost.bench.timing.ceilings import product_gmacs_per_s
from framecost.bench.timing.first_calls import inspect_first_calls, with_arrays
from framecost.bench.timing.rare_costs import PlainLoop, run_plain_loop
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.timing.stopwatch import (
    WARM_UP_S,
    OperatorClock,
    conversions_ms,
    wait_for_threads_to_sleep,
)
from framecost.bench.timing.timings import Traits, Watched
from framecost.bench.timing.turns import SLICE_S, Turn
from framecost.bench.workers import serving

_MOST_INSPECTED_CALLS = 3
# Other people's models may have slow calls, and the median of three is a typical one.
_FOREIGN_CALLS = 3
# About half a percent of the time.
_FAULTS_PER_MS = 4
Result = TypeVar("Result")


@dataclass
class _TimedCase:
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
    in_slices: bool = False


_own: _TimedCase
_seated: dict[Case, _TimedCase] = {}


def build(case: Case, gives_memory_back: bool = False) -> None:
    """Build the case that this worker will time."""
    global _own
    workspace_bytes = DEVICES[case.device].take_workspaces()
    _own = _TimedCase(ReadyWorkload.built(case, gives_memory_back=gives_memory_back), others_bytes=workspace_bytes)


def warm_up(cache: str, inspect: bool, exports: Path | None = None) -> Timing:
    """Prepare the workload and make its first calls. With `inspect`, they give its peak memory on the CPU."""
    ready = _own.ready
    ready.prepare(cache=cache, exports=exports)
    ready.drop_plain_model()
    held_bytes = ready.workload.held_bytes()
    found = Timing()
    outside_bytes = ready.outside_bytes if ready.runs_on_torch else 0
    _own.resident = ResidentMeter(0 if ready.device.is_accelerator else held_bytes + outside_bytes)
    ready.device.reset_peak()
    if not ready.runs_on_torch:
        # What loading holds for a moment is left out, as what building a torch model does.
        ready.prepared.load()
        _own.resident.forget_peak()
    elif inspect and not ready.device.is_accelerator:
        calls = _MOST_INSPECTED_CALLS + ready.scenario.calls_to_fill(ready.workload.filling_frames)
        held_bytes = ready.workload.held_bytes(inputs=ready.scenario.holds_inputs)
        sampler, module = ready.sampler, ready.call.module
        inspect_calls = partial(inspect_first_calls, sampler.call, module, held_bytes, calls, sampler.get_ready)
        found = with_arrays(inspect_calls, sampler, outside_bytes) if ready.is_users else inspect_calls()
    before = cpu_by_thread()
    # In a shared worker, the cases before this one have already started the threads and grown the heap.
    ready.warm_up(SLICE_S if _seated and not ready.device.is_accelerator else WARM_UP_S)
    _own.busy_threads = busiest_since(before)
    return found.but(compile_s=ready.prepared.compile_s)


def workload() -> ReadyWorkload:
    return _own.ready


def setup() -> Setup:
    return _own.ready.setup()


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
    operators = OperatorClock(network.now, MOVEMENT_FORMULAS)
    converting = sum(conversions_ms(module, partial(operators.run, network.call)).values())
    return Watched(sum(operators.times_ms.values()), converting)


def _has_own_clock() -> bool:
    """Whether `OwnTime` can time the case. It leaves out waits for a core, so the case must not crowd its own cores."""
    has_room = len(_own.busy_threads) <= _own.ready.case.threads <= usable_cores()
    return serving.stops is not None and serving.OwnTime.available and has_room


def traits() -> Traits:
    ready, case = _own.ready, _own.ready.case
    only_computes = not ready.is_foreign and ready.runs_on_torch
    can_wait = ready.scenario.real_time_s is None
    return Traits(
        call_s=ready.sampler.typical_s,
        is_foreign=ready.is_foreign,
        can_be_sliced=_has_own_clock() and can_wait,
        needs_clock_check=not only_computes,
        can_share=only_computes and case.device == "cpu" and case.optimize == "none" and can_wait,
        scenario=type(ready.scenario),
    )


def plain_loop(seconds: float, samples: int) -> PlainLoop:
    """Make consecutive calls. Where that is possible, they are timed without the waits for a core that others held."""
    sampler = _own.ready.sampler
    sampler.clock = serving.OwnTime() if _has_own_clock() else time.perf_counter
    sampler.samples_ms(0)
    other_threads = [thread for thread in _own.busy_threads if thread != threading.get_native_id()]
    return run_plain_loop(sampler, seconds, samples, other_threads)


def uninterrupted_ms() -> float:
    """Time a call that directly follows another and is not paused, for comparison with calls in slices."""
    sampler = _own.ready.sampler
    sampler.samples_ms(0)
    return median(sampler.samples_ms(SLICE_S))


def start_turns(in_slices: bool, number: int) -> tuple[float, int]:
    """Choose the clock and the cores for the turns to come. Returns a call's seconds, and the fewest turns to take."""
    ready = _own.ready
    if serving.stops is not None:
        pin(_own.busy_threads, _own.cores, number if in_slices else None)
    ready.sampler.clock = serving.OwnTime() if in_slices else time.perf_counter
    _own.in_slices = in_slices
    if ready.scenario.real_time_s is not None:
        return ready.scenario.real_time_s, 1
    return ready.sampler.typical_s, _FOREIGN_CALLS if ready.is_foreign and not _turns_are_loops() else 1


def _turns_are_loops() -> bool:
    """Whether each turn is several calls after an untimed one, so that it finds the state that a plain loop leaves.

    A short call would otherwise feel the caches that the other cases emptied. A model from outside may have asked for
    something in one call that it waits for in the next, and that wait would run out between two turns.
    """
    return _own.ready.sampler.typical_s < SLICE_S or (_own.ready.is_foreign and not _own.in_slices)


def take_turn() -> Turn:
    """Time one call, or a slice's worth of short ones.

    A heap that keeps its pages takes some calls to stop growing, so a turn in which it grew is taken again.
    """
    turn = _turn()
    may_repeat = _own.ready.keeps_pages and _own.ready.scenario.real_time_s is None
    while may_repeat and turn.page_faults > _FAULTS_PER_MS * min(turn.samples_ms) and next(_own.repeats, False):
        turn = _turn()
    _own.ready.check_work()
    if serving.stops is None:
        wait_for_threads_to_sleep()
    return turn


def _turn() -> Turn:
    sampler = _own.ready.sampler
    if _turns_are_loops():
        sampler.samples_ms(0)
    calls_before = sampler.calls
    faults_before = page_faults()
    start = time.monotonic()
    samples, details = _own.ready.scenario.take_turn(sampler, _samples_of_a_turn)
    faults_per_call = (page_faults() - faults_before) / (sampler.calls - calls_before)
    return Turn(samples, (start, time.monotonic()), faults_per_call, details)


def _samples_of_a_turn() -> list[float]:
    if not _turns_are_loops():
        return _own.ready.sampler.samples_ms(0)
    return _own.ready.sampler.samples_ms(SLICE_S, at_least=_FOREIGN_CALLS if _own.ready.is_foreign else 1)


def time_flow() -> float | None:
    return _own.ready.time_flow()


def ceiling() -> float:
    return product_gmacs_per_s(_own.ready.case.product_type(), _own.ready.case.device)


def for_case(case: Case, job: Callable[..., Result], *args: Any) -> Result:
    """Run a job for one of several cases that share this worker, and keep their memory apart."""
    global _own
    device = DEVICES[case.device]
    # Setting the threads empties a cache of oneDNN's kernels, even if their number stays the same.
    if torch.get_num_threads() != case.threads:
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
    if job is not build:
        _own.peak_bytes = max(_own.peak_bytes, device.peak_bytes() - others_bytes)
    return result
