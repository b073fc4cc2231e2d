"""Make a workload ready to time. Every timer starts here: rounds, the gate, profiles, videos, pytest and `measure`.

A `Call` is a module with its arguments, and a workload's `plain` call is that of the unoptimised module. A `Sampler`
times a function. Its `get_ready` is untimed work before a sample, and its `block` is the number of calls in a sample.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import nn

from framecost.bench.counting.equal_work import Work, explain_unequal_work, work_of
from framecost.bench.host.devices import DEVICES, synchroniser
from framecost.bench.host.machine import on_one_thread
from framecost.bench.host.memory import give_memory_back, growth_without_imports, keep_pages, settle_allocator
from framecost.bench.optimizations import Purpose
from framecost.bench.records.case import Case
from framecost.bench.records.measurement import Interval
from framecost.bench.records.measurements import KEEPS_PAGES, Setup, Timing
from framecost.bench.records.statistics import latency
from framecost.bench.runtimes import runtime_of
from framecost.bench.timing.first_calls import inspect_first_calls, with_memory_outside_torch
from framecost.bench.timing.later_calls import check_own_module, require_equal_work
from framecost.bench.timing.scenario import scenario_for
from framecost.bench.timing.stopwatch import WARM_UP_S, Sampler, wait_for_threads_to_sleep
from framecost.bench.workers.collector import thaw_plain_objects
from framecost.bench.workload.build import Workload, build, is_all_ours
from framecost.bench.workload.call import Call, training_step
from framecost.bench.workload.holdings import restoring_state, tensors_of
from framecost.bench.workload.inputs import OwnInputs
from framecost.bench.workload.layout_copies import copies_alone, leaves_out_copies, skip_copies
from framecost.bench.workload.reachable import other_array_bytes
from framecost.bench.workload.variations import FreshCall
from framecost.errors import InputError, UnsupportedError
from framecost.models.parts.flow import NEEDS_OPENCV
from framecost.models.registry import lookup

# This is just under the largest block that glibc will serve from its heap.
_LARGE_BLOCK_BYTES = 31 << 20
# Building any model starts thread pools and fills caches in torch, so less growth than this is not the model's.
_NOTICEABLE_GROWTH_BYTES = 20e6
# The work of a user's call is checked again once the number of calls has grown by this factor and this many calls.
_CALLS_BETWEEN_CHECKS = 10
_GROWTH_BETWEEN_CHECKS = 1.25
# Peak memory is read from at most this many calls, since a first call may build a cache that later ones keep.
_MOST_INSPECTED_CALLS = 3
# `measure` samples in this many stretches of time, and its interval is over their medians.
_STRETCHES = 8
_STRETCH_S = 0.15
# The copies to and from a block's layout are timed for this long in each process.
_COPIES_S = 0.03


def _outside_bytes(workload: Workload, grown_bytes: int) -> int:
    """The memory that a model holds beside its weights and inputs.

    It is the larger of two readings: the other arrays that the model can reach, and the rest of `grown_bytes`, by
    which the process grew while the model was built.
    """
    unexplained = grown_bytes - workload.held_bytes()
    return max(other_array_bytes(workload.plain), unexplained if unexplained > _NOTICEABLE_GROWTH_BYTES else 0)


class ReadyWorkload:
    """A workload under its case's runtime. After `prepare`, `sampler` times one step of the case's mode."""

    def __init__(self, case: Case, workload: Workload, devices: Iterable[torch.device], allocator: str = "") -> None:
        self.case = case
        self.workload = workload
        # This describes the C allocator and its settings, for the record.
        self._allocator = allocator
        self.device = DEVICES.get(case.device, DEVICES["cpu"])
        # Whether freed tensors stay in the heap. A timer may then repeat a turn in which the heap still grew.
        self.keeps_pages = allocator == KEEPS_PAGES and not self.device.is_accelerator
        self.synchronise = synchroniser(devices)
        # Whether some of its code is the user's or a zoo's, and whether the model is the user's. Both hold for a
        # module that a caller hands over, and `built` sets them for a case.
        self.is_foreign = True
        self.is_users = True
        # The memory that building the model took outside torch.
        self.outside_bytes = 0
        # The work of the call before the warm-up, with which later calls are compared.
        self._first_work: Work | None = None
        # Why the time is withheld, if a later call did other work than the first.
        self._unequal_work: str | None = None
        self._calls_at_check = 0
        self.notes: list[str] = []

    @classmethod
    def built(cls, case: Case, *, gives_memory_back: bool = False, beside_foreign: bool = False) -> "ReadyWorkload":
        """Build the case in a worker, whose gradient mode and allocator are ours to set.

        With `gives_memory_back`, the allocator returns freed memory to the system, whatever the case asks for.
        With `beside_foreign`, even a model of ours gets a process that is set up for other people's code. Its calls
        take about 0.5% longer there, so the cases of one ratio must be set up alike.
        """
        torch.set_grad_enabled(False)
        as_foreign = beside_foreign or not is_all_ours(case)
        if as_foreign:
            # This makes garbage collection cost others' code what it would in a plain process.
            thaw_plain_objects()
        if gives_memory_back:
            allocator = give_memory_back()
        else:
            # `keep_pages` makes glibc keep all freed memory, and says whether it could. `settle_allocator` gives glibc
            # the thresholds that a long-running program ends up with, and returns a description.
            allocator = KEEPS_PAGES if case.allocator == "keep" and keep_pages() else settle_allocator()
        # Looking a model up imports its file. That comes before memory is metered, as the file may load other data.
        is_users = lookup(case.model).origin == "user"
        # Other people's code may size its own thread pools by torch's, so only our models are built on one thread.
        with growth_without_imports() as grown_bytes, nullcontext() if as_foreign else on_one_thread():
            workload = build(case)
            outside_bytes = _outside_bytes(workload, grown_bytes()) if is_users else 0
        # A test's call keeps the precision that the test has set.
        if lookup(case.model).built_on is None:
            DEVICES[case.device].set_precision(case.dtype)
        if case.cudnn == "tuned":
            if case.device != "cuda":
                raise UnsupportedError("cuDNN runs only on NVIDIA's GPUs. Leave out --cudnn.")
            # Only `--cudnn tuned` changes this setting. Otherwise it stays as the model's own code left it.
            DEVICES[case.device].set_tuning(True)
        ready = cls(case, workload, [torch.device(case.device)], allocator)
        ready.is_foreign = not is_all_ours(case)
        ready.is_users = is_users
        ready.outside_bytes = outside_bytes
        ready._set_threads()
        return ready

    def _set_threads(self) -> None:
        """Run on the case's threads, whatever number the model's code chose while it was imported and built."""
        chosen = torch.get_num_threads()
        threads = self.case.threads
        if chosen != threads:
            torch.set_num_threads(threads)
            self.notes.append(
                f"Its code sets torch's threads to {chosen}, and it was timed with `--threads {threads}`."
            )

    def _require_own_threads(self) -> None:
        chosen = torch.get_num_threads()
        threads = self.case.threads
        if self.runs_on_torch and chosen != threads:
            raise UnsupportedError(
                f"Its calls set torch's threads to {chosen}, so it cannot be timed on {threads}. "
                f"Give `--threads {chosen}`, or take torch.set_num_threads out of its forward pass."
            )

    def prepare(self, *, observed: bool = False, cache: str | None = None, exports: Path | None = None) -> None:
        """Hand the workload to its runtime. If it is to be `observed` by a profiler, its operators stay visible.

        `cache` is the folder of torch.compile's cache, and `exports` that of the files which other runtimes load.
        """
        case = self.case
        runtime = runtime_of(self.case)
        self.runs_on_torch = runtime.runs_on_torch
        # `Purpose` only bundles these settings. The result holds the call to time, and the changes made to the model.
        self.prepared = runtime.prepare(self.workload.call(), Purpose(case, self.synchronise, observed, cache, exports))
        call = self.prepared.call
        # The output is meaningful only with a block's copies. `prepare` has checked it by now, but a profile has yet
        # to check its fixes against it.
        if leaves_out_copies(case) and not observed:
            skip_copies(call.module)
        self.scenario = scenario_for(case, call.module)(case, call, is_foreign=self.is_foreign)
        self.call = self.scenario.call
        # Whether the operators can be timed one by one. A call that replays a CUDA graph hides them.
        self.shows_operators = runtime.shows_operators and not self.prepared.hides_operators
        self._forward = self.scenario.forward
        step: Callable[[], Any] = training_step(self.call, case.optimizer) if case.mode == "train" else self._forward
        self.sampler = Sampler(step, self.synchronise, get_ready=self._forward.get_ready)
        # A workload lacks flow if OpenCV is missing, so that differences of frames stand in for optical flow.
        estimate_flow = None if self.workload.lacks_flow() else self.workload.flow_call()
        self._flow = Sampler(estimate_flow, self.synchronise) if estimate_flow else None

    def drop_plain_model(self) -> None:
        """Free the original torch model once the runtime has its own version, so that it does not count as memory."""
        self.workload = replace(self.workload, plain=self.call, own_inputs=None)

    def inspect_first_calls(self) -> Timing:
        """Read the peak memory and any slow kernel from the first calls. This is for torch on the CPU."""
        # A stream needs further calls, until its state has reached its full size.
        calls = _MOST_INSPECTED_CALLS + self.scenario.calls_to_fill(self.workload.filling_frames)
        held_bytes = self.workload.held_bytes(inputs=self.scenario.holds_inputs)
        sampler = self.sampler
        inspect = partial(inspect_first_calls, sampler.call, self.call.module, held_bytes, calls, sampler.get_ready)
        return with_memory_outside_torch(inspect, sampler, self.outside_bytes) if self.is_users else inspect()

    def warm_up(self, seconds: float = WARM_UP_S) -> None:
        # A stream's state reaches its full size only after this many frames.
        for _ in range(self.workload.filling_frames):
            self._forward()
        self._first_work = self._work()
        # cuDNN chooses its kernels in the first call, and other people's code may set itself up there.
        slow_start = self.device.is_accelerator or self.is_foreign or not self.runs_on_torch
        self.sampler.warm_up(slow_start=slow_start, seconds=seconds)
        self._require_own_threads()
        self.sampler.block = self.scenario.calls_in_a_sample(self.sampler.block)

    def _work(self) -> Work | None:
        """Count the work of one call of the user's code. Our models and the zoos' do the same work in every call."""
        if not (self.is_users and self.runs_on_torch):
            return None
        self._forward.get_ready()
        return work_of(self.call.module, self._forward)

    def check_work(self, *, now: bool = False) -> None:
        """Compare the next call's work with the first one's: `now`, or after many calls since the last check."""
        is_due = self.sampler.calls > _GROWTH_BETWEEN_CHECKS * self._calls_at_check + _CALLS_BETWEEN_CHECKS
        if (now or is_due) and self._first_work and not self._unequal_work:
            self._calls_at_check = self.sampler.calls
            self._unequal_work = explain_unequal_work(self._first_work, self._work())

    def spare_bytes(self) -> int:
        """The size of the input's copies that wait for later calls. A `FreshCall` runs on a new copy each time."""
        return self.call.spare_bytes() if isinstance(self.call, FreshCall) else 0

    def time_flow(self) -> float | None:
        """Time one estimate of optical flow, if the model reads any."""
        if self._flow is None:
            return None
        # torch's threads spin for a while after a call, and would slow the estimate.
        wait_for_threads_to_sleep()
        self._flow.clock = self.sampler.clock
        return self._flow.samples_ms(seconds=0, at_least=1)[0]

    def time_layout_copies(self) -> float | None:
        """Time the copies to and from a block's layout, which the samples leave out. Only plain inference has them."""
        if not (leaves_out_copies(self.case) and self.case.mode == "inference" and self.case.optimize == "none"):
            return None
        copies = copies_alone(self.workload.call())
        sampler = Sampler(copies, self.synchronise)
        sampler.clock = self.sampler.clock
        return median(sampler.samples_ms(_COPIES_S))

    def setup(self) -> Setup:
        """Describe how it ran. Call this after the last sample, since it checks that calls still do the same work."""
        self.check_work(now=True)
        self._require_own_threads()
        backend = self.device.settings() or {"allocator": self._allocator}
        # `load` returns the settings of a runtime other than torch, such as its threads.
        backend |= {f"{self.case.runtime}_{name}": value for name, value in self.prepared.load().items()}
        setup = Setup(backend=backend, optimizations=self.prepared.optimizations, notes=self.notes)
        setup.doubts = {"latency": self._unequal_work} if self._unequal_work else {}
        setup.doubts |= {"flow": f"Its flow was not timed. {NEEDS_OPENCV}"} if self.workload.lacks_flow() else {}
        return setup.adding(self.scenario.setup())


def case_of_call(call: Call, name: str) -> Case:
    """Describe a call that the user has made, in this process, as a case of the model `name`."""
    inputs = call.tensors()
    tensors = [*inputs, *tensors_of(call.module)]
    # A nested tensor has no shape.
    shape = None if any(tensor.is_nested for tensor in inputs) else OwnInputs(call, layout=None, frames=1).clip_shape()
    # The shape is (batch, channels, frames, height, width). Inputs without a clip get placeholders.
    batch, _, frames, size, _ = shape or (1, 0, 1, 1, 0)
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)
    return Case(
        model=name,
        frames=frames,
        size=size,
        batch=batch,
        device=next((tensor.device.type for tensor in tensors if not tensor.is_cpu), "cpu"),
        threads=torch.get_num_threads(),
        dtype=str(dtype).removeprefix("torch."),
        allocator="system",
    )


@contextmanager
def ready_in_this_process(call: Call, name: str = "") -> Iterator[ReadyWorkload]:
    """Prepare the caller's own module in the caller's process, and hand it back as it was."""
    # Once glibc has freed a large block, it keeps blocks of that size in its heap, as it does in a worker.
    # Until then a call may have to fault its pages in anew, which is a tenth of a small ResNet's time.
    torch.empty(_LARGE_BLOCK_BYTES, dtype=torch.uint8)
    inputs = call.tensors()
    with restoring_state(call.module, restore_values=True, inputs=inputs), torch.no_grad():
        tensors = [*inputs, *tensors_of(call.module)]
        if any(tensor.is_meta for tensor in tensors):
            raise InputError("Meta tensors compute nothing, so there is nothing to time. Use a real device.")
        case = case_of_call(call, name)
        own_inputs = OwnInputs(call, layout=None, frames=1)
        ready = ReadyWorkload(case, Workload(call, "BCTHW", own_inputs), {tensor.device for tensor in tensors})
        ready.prepare()
        yield ready


@dataclass(frozen=True)
class Latency:
    """The median time of a call, and its 95% interval for this process at this moment."""

    latency_ms: float
    interval_ms: Interval
    samples_ms: list[float] = field(repr=False)


def measure(module: nn.Module, /, *args: Any, **kwargs: Any) -> Latency:
    """Time `module(*args, **kwargs)` in eval mode, without gradients, on torch's current threads."""
    # This raises if the module's later calls do other work than its first, as when it caches its output.
    require_equal_work(check_own_module(Call(module, args, kwargs)))
    with ready_in_this_process(Call(module, args, kwargs)) as ready:
        ready.warm_up()
        stretches = []
        for _ in range(_STRETCHES):
            ready.check_work()
            stretches.append(ready.sampler.samples_ms(_STRETCH_S))
        require_equal_work(ready.setup())
    return Latency(*latency(stretches), [sample for stretch in stretches for sample in stretch])
