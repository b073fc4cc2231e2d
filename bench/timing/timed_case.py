"""The jobs that a round gives to a worker, roughly in the order in which it gives them.

A worker holds one case. In a `SharedWorker` it holds several, and every job goes through `for_case`.

A `ReadyWorkload` is a built case with its `device`, its `scenario` and its `sampler`, and its `prepared` call is the
one that the runtime made. The sampler's `samples_ms` samples for some seconds, and always at least once. Its
`typical_s` is the length of a call. SLICE_S is the 15 ms of a turn. A scenario has a `real_time_s` only if it is a live
stream, and that is the length of its turn.
"""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch

from framecost.bench.counting.formulas import MOVEMENT_FORMULAS
from framecost.bench.host.allowance import allowed_cpus, usable_cores
from framecost.bench.host.devices import DEVICES
from framecost.bench.host.load import busiest_since, cpu_by_thread, pin, queued_s
from framecost.bench.host.memory import ResidentMeter
from framecost.bench.host.system import page_faults
from framecost.bench.host.user_code import describe, is_out_of_memory
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Setup, Timing
from framecost.bench.timing.ceilings import product_gmacs_per_s
from framecost.bench.timing.kernels import KernelTimes, NoKernels, read_kernel_times
from framecost.bench.timing.rare_costs import PlainLoop, run_plain_loop
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.timing.stopwatch import (
    WARM_UP_S,
    OperatorClock,
    conversions_ms,
    wait_for_threads_to_sleep,
)
from framecost.bench.timing.timings import MovementReading, Traits
from framecost.bench.timing.turns import SLICE_S, Turn
from framecost.bench.workers import serving

# A foreign case is timed for at least this many calls. A median of three is not moved by one slow call.
_FOREIGN_CALLS = 3
# With more page faults than this in each millisecond, the faults take about half a percent of a call.
_FAULTS_PER_MS = 4
# A worker repeats at most this many of a case's turns because the heap grew during them.
# glibc caches seven small blocks of each size, and a cached block stops the free blocks around it from merging.
# So a heap can go on growing for about that many calls.
_MOST_REPEATED_TURNS = 8
Result = TypeVar("Result")


@dataclass
class _TimedCase:
    """A built case, and what its worker remembers about it from job to job."""

    ready: ReadyWorkload
    # What the libraries and the worker's other cases hold on an accelerator.
    others_bytes: int = 0
    # What this case holds on an accelerator between its jobs.
    own_bytes: int = 0
    # This measures the resident peak. The warm-up creates it.
    resident: ResidentMeter = field(init=False)
    # In a shared worker, this is the case's highest memory on an accelerator in any job since it was built.
    peak_bytes: int = 0
    repeated_turns: int = 0
    # The threads that did a fair part of the warm-up's work.
    busy_threads: list[int] = field(default_factory=list)
    # The cores that the worker may use, as they were before any thread was pinned.
    cores: set[int] = field(default_factory=allowed_cpus)
    in_slices: bool = False


# The case that jobs act on.
_current: _TimedCase
# In a shared worker, all the cases that it has built.
_shared_cases: dict[Case, _TimedCase] = {}


def build(case: Case, beside_foreign: bool = False, *, gives_memory_back: bool = False) -> None:
    """Build the case that this worker will time.

    With `gives_memory_back`, freed memory returns to the system at once. That is slow, but makes resident memory exact.
    `beside_foreign` says that the case is compared with one that has the user's or a zoo's code.
    """
    global _current
    # Libraries such as cuBLAS allocate their scratch space now, so that it does not count as the case's memory.
    workspace_bytes = DEVICES[case.device].take_workspaces()
    ready = ReadyWorkload.built(case, gives_memory_back=gives_memory_back, beside_foreign=beside_foreign)
    _current = _TimedCase(ready, others_bytes=workspace_bytes)


def warm_up(cache: str, inspect: bool, exports: Path | None = None, call_s: float = math.inf) -> Timing:
    """Prepare the workload and make its first calls. With `inspect`, its peak memory on the CPU is read from them.

    `cache` is the folder of torch.compile's cache, and `exports` that of the files which other runtimes load.
    `call_s` is the length of a call in an earlier process, if there was one.
    """
    ready = _current.ready
    ready.prepare(cache=cache, exports=exports)
    # The original torch model is freed if the runtime has its own version, so that it does not count as memory.
    ready.drop_plain_model()
    # `held_bytes` are the weights and inputs. `outside_bytes` is what building the model took beside those.
    held_bytes = ready.workload.held_bytes()
    found = Timing()
    outside_bytes = ready.outside_bytes if ready.runs_on_torch else 0
    # The meter leaves out all that the process holds now, except for the bytes that it is given.
    _current.resident = ResidentMeter(0 if ready.device.is_accelerator else held_bytes + outside_bytes)
    ready.device.reset_peak()
    if not ready.runs_on_torch:
        # Memory that is needed only to load the export is left out, as is the memory for building a torch model.
        ready.prepared.load()
        _current.resident.forget_peak()
    elif inspect and not ready.device.is_accelerator:
        found = ready.inspect_first_calls()
    before = cpu_by_thread()
    # In a shared worker, the cases before this one have already started the threads and grown the heap.
    ready.warm_up(SLICE_S if _shared_cases and not ready.device.is_accelerator else WARM_UP_S)
    # The warm-up may have been a single first call, which is slower than the calls that follow.
    ready.sampler.typical_s = min(ready.sampler.typical_s, call_s)
    if ready.case.cudnn == "tuned":
        # Tuning tries every algorithm in the first call, and their scratch space is no part of the later calls' memory.
        ready.device.reset_peak()
    _current.busy_threads = busiest_since(before)
    return found.but(compile_s=ready.prepared.compile_s)


def workload() -> ReadyWorkload:
    return _current.ready


def setup() -> Setup:
    """Describe how the case was prepared, such as the optimizations that were applied."""
    return _current.ready.setup()


def memory() -> Timing:
    """The process's resident peak so far, and an accelerator's peak."""
    device = _current.ready.device
    # A foreign case is called on copies of its input, which are no part of its memory.
    spare_bytes = _current.ready.spare_bytes()
    found = Timing()
    # Cases that share a process have no resident peak of their own.
    if not _shared_cases:
        found = Timing(resident_mb=_current.resident.peak_mb(0 if device.is_accelerator else spare_bytes))
    if not _current.ready.runs_on_torch:
        return found.but(peak_memory_mb=found.resident_mb, peak_memory_method="resident")
    if not device.is_accelerator:
        return found
    # `hidden_bytes` is memory that a call uses without allocating it, as a CUDA graph does.
    peak = max(_current.peak_bytes, device.peak_bytes() - _current.others_bytes) + _current.ready.prepared.hidden_bytes
    return found.but(peak_memory_mb=(peak - spare_bytes) / 1e6, peak_memory_method=device.peak_method)


def time_movement() -> MovementReading | None:
    """Time the operators that move data and the changes of memory layout inside convolutions, if they can be seen."""
    # Waiting for an accelerator around each operator takes many times as long as a copy does there.
    if _current.ready.device.is_accelerator:
        return None
    try:
        return _time_movement() if _current.ready.shows_operators else None
    except Exception as error:
        if is_out_of_memory(error):
            raise
        # The warm-up has shown that the model runs, so the fault lies with this way of timing it.
        _current.ready.shows_operators = False
        _current.ready.notes.append(
            f"Its operators could not be timed, so the time in movement is missing. {describe(error)}"
        )
        return None


def _time_movement() -> MovementReading:
    sampler = _current.ready.sampler
    module = _current.ready.call.module
    sampler.get_ready()
    # The keys of MOVEMENT_FORMULAS name the operators that only move data. One call is timed in both ways at once.
    operators = OperatorClock(sampler.now, only=MOVEMENT_FORMULAS)
    converting = sum(conversions_ms(module, partial(operators.run, sampler.call)).values())
    return MovementReading(sum(operators.times_ms.values()), converting)


def _can_be_paused() -> bool:
    """Whether the parent stops this worker between its turns, which not every system allows."""
    # `pause_totals` is the shared memory through which the parent tells a worker of its pauses.
    return serving.pause_totals is not None


def _has_own_clock() -> bool:
    """Whether the case can be timed by `OwnTime`, the clock that leaves out pauses and waits for a core.

    If the case had more busy threads than cores, it would cause such waits itself, and they would have to count.
    """
    has_room = len(_current.busy_threads) <= _current.ready.case.threads <= usable_cores()
    return _can_be_paused() and serving.OwnTime.available and has_room


def traits() -> Traits:
    """Report what decides how the case may take its turns."""
    ready = _current.ready
    case = _current.ready.case
    # Our own torch models never wait for a lock, the wall clock or another process, so a pause cannot hide a cost.
    is_our_torch_model = not ready.is_foreign and ready.runs_on_torch
    # A live stream's frames arrive in real time, so it cannot be paused while another case runs.
    has_no_deadline = ready.scenario.real_time_s is None
    return Traits(
        call_s=ready.sampler.typical_s,
        is_foreign=ready.is_foreign,
        can_be_sliced=_has_own_clock() and has_no_deadline,
        needs_clock_check=not is_our_torch_model,
        can_share=is_our_torch_model and case.device == "cpu" and case.optimize == "none" and has_no_deadline,
        scenario=type(ready.scenario),
    )


def plain_loop(seconds: float, samples: int) -> PlainLoop:
    """Make consecutive calls. Where that is possible, they are timed without the waits for a core that others held."""
    sampler = _current.ready.sampler
    sampler.clock = serving.OwnTime() if _has_own_clock() else time.perf_counter
    # This sample is dropped, so that each call of the loop directly follows another.
    sampler.samples_ms(seconds=0)
    other_threads = [thread for thread in _current.busy_threads if thread != threading.get_native_id()]
    return run_plain_loop(sampler, seconds, samples, other_threads)


def uninterrupted_ms() -> float:
    """Time a call that directly follows another and is not paused, for comparison with calls in slices."""
    sampler = _current.ready.sampler
    sampler.samples_ms(seconds=0)
    return median(sampler.samples_ms(SLICE_S))


def start_turns(in_slices: bool, generation: int) -> tuple[float, int]:
    """Choose the clock and the cores for the turns to come. Returns a call's seconds, and the fewest turns to take.

    The number of the `generation` chooses the first core, so that each of the case's processes is pinned to another.
    """
    ready = _current.ready
    if _can_be_paused():
        # With `first=None` the threads are unpinned.
        pin(_current.busy_threads, _current.cores, first=generation if in_slices else None)
    ready.sampler.clock = serving.OwnTime() if in_slices else time.perf_counter
    _current.in_slices = in_slices
    if _shared_cases and ready.device.is_accelerator:
        # Tuning another case's convolutions has emptied torch's cache of GPU memory, and this call fills it again.
        ready.sampler.samples_ms(seconds=0)
    if ready.scenario.real_time_s is not None:
        return ready.scenario.real_time_s, 1
    return ready.sampler.typical_s, _FOREIGN_CALLS if ready.is_foreign and not _turns_are_loops() else 1


def _turns_are_loops() -> bool:
    """Whether each turn is several calls after an untimed one, so that they run as they would in a plain loop.

    A short call would otherwise be slowed by CPU caches that the other cases have filled. A foreign case may start
    background work in one call and wait for it in the next, and that work would finish unmeasured between two turns.
    """
    return _current.ready.sampler.typical_s < SLICE_S or (_current.ready.is_foreign and not _current.in_slices)


def take_turn() -> Turn:
    """Time one call, or as many short ones as take 15 ms.

    If the allocator keeps freed pages, the heap takes some calls to stop growing. A turn in which it grew is repeated.
    """
    turn = _turn()
    may_repeat = _current.ready.keeps_pages and _current.ready.scenario.real_time_s is None
    while may_repeat and _current.repeated_turns < _MOST_REPEATED_TURNS and _has_grown_the_heap(turn):
        _current.repeated_turns += 1
        turn = _turn()
    # Now and then, this checks that a user's model still does the same work as in its first call.
    _current.ready.check_work()
    if not _can_be_paused():
        # This worker's threads must be idle before the next case's turn.
        wait_for_threads_to_sleep()
    return turn


def _has_grown_the_heap(turn: Turn) -> bool:
    return turn.page_faults > _FAULTS_PER_MS * min(turn.samples_ms)


def _turn() -> Turn:
    sampler = _current.ready.sampler
    if _turns_are_loops():
        sampler.samples_ms(seconds=0)
    calls_before = sampler.calls
    faults_before = page_faults()
    # A foreign case may itself start work that holds a core, and the waits for that work are a part of its cost.
    # In slices, the clock already leaves out all waits.
    reads_waits = _has_own_clock() and not (_current.ready.is_foreign or _current.in_slices)
    threads = _current.busy_threads if reads_waits else []
    queued_before_s = queued_s(threads)
    start = time.monotonic()
    samples, details = _current.ready.scenario.take_turn(sampler, _samples_of_a_turn)
    end = time.monotonic()
    waiting_share = (queued_s(threads) - queued_before_s) / (end - start)
    faults_per_call = (page_faults() - faults_before) / (sampler.calls - calls_before)
    return Turn(
        samples_ms=samples,
        span=(start, end),
        page_faults=faults_per_call,
        # Whatever else the scenario noted, such as the frames that a stream missed.
        details=details,
        # A GPU's frequency, and whether it is throttled.
        clock=_current.ready.device.clock(),
        waiting_share=waiting_share,
    )


def _samples_of_a_turn() -> list[float]:
    if not _turns_are_loops():
        return _current.ready.sampler.samples_ms(seconds=0)
    return _current.ready.sampler.samples_ms(SLICE_S, at_least=_FOREIGN_CALLS if _current.ready.is_foreign else 1)


def kernel_times() -> KernelTimes | str | None:
    """Trace a GPU's kernels after the last timed call. If that fails, returns the cause. Other devices give None."""
    if not _current.ready.device.traces_kernels:
        return None
    try:
        return read_kernel_times(_current.ready.sampler)
    except Exception as error:
        # The timed calls have shown that the model runs, so the case keeps its other figures.
        return f"Its device time is withheld. {error if isinstance(error, NoKernels) else describe(error)}"


def time_flow() -> float | None:
    """Time one estimate of optical flow, in milliseconds. Returns None if the case has no such estimate to time."""
    return _current.ready.time_flow()


def time_layout_copies() -> float | None:
    """Time the copies to and from a block's layout, in milliseconds. Returns None if the case has none to time."""
    return _current.ready.time_layout_copies()


def ceiling() -> float:
    """Measure the rate of the fastest matrix product on the case's device, in billions of macs a second."""
    return product_gmacs_per_s(_current.ready.case.product_type(), _current.ready.case.device)


def for_case(case: Case, job: Callable[..., Result], *args: Any) -> Result:
    """Run a job for one of several cases that share this worker, and keep their memory apart."""
    global _current
    device = DEVICES[case.device]
    # Setting the threads empties a cache of oneDNN's kernels, even if their number stays the same.
    if torch.get_num_threads() != case.threads:
        torch.set_num_threads(case.threads)
    # TF32 and cuDNN's tuning of its algorithms are settings of the whole process, so they are set for every job.
    device.set_precision(case.dtype)
    device.set_tuning(case.cudnn == "tuned")
    device.take_workspaces()
    others_bytes = device.allocated_bytes()
    if case in _shared_cases:
        _current = _shared_cases[case]
        others_bytes -= _current.own_bytes
        _current.others_bytes = others_bytes
    device.reset_peak()
    result = job(*args)
    _shared_cases[case] = _current
    _current.own_bytes = device.allocated_bytes() - others_bytes
    if job is not build:
        _current.peak_bytes = max(_current.peak_bytes, device.peak_bytes() - others_bytes)
    return result
