"""Count a call, and have pytest-benchmark time it."""

import math
from typing import Any

from torch import nn

from framecost.bench.counting.counter import count
from framecost.bench.host.machine import describe_machine
from framecost.bench.pytest_run.device_time import device_time
from framecost.bench.records.measurements import Timing
from framecost.bench.records.record import Record, Run
from framecost.bench.timing.later_calls import check_own_module, require_equal_work
from framecost.bench.timing.ready import ReadyWorkload, ready_in_this_process
from framecost.bench.workload.call import Call, tensors_in
from framecost.errors import InputError

# pytest-benchmark's word for one timed call is a round.
_MOST_ROUNDS = 2000


def _as_stored(record: Record) -> dict[str, Any]:
    """The record as JSON data, without private details such as the user's paths."""
    return record.shareable().model_dump(mode="json", exclude_none=True)


def _peak_memory(ready: ReadyWorkload) -> Timing:
    """Read the call's peak memory, with its weights and inputs. Whatever else the tests hold is left out."""
    device = ready.device
    if ready.case.device == "cpu":
        return ready.inspect_first_calls()
    # A driver reports the whole process's memory with its caches, from which one call's cannot be told.
    if not device.is_accelerator or device.peak_method != "allocations":
        return Timing()
    ready.sampler.get_ready()
    before_bytes = device.allocated_bytes()
    device.reset_peak()
    ready.sampler.call()
    peak_bytes = ready.workload.held_bytes() + device.peak_bytes() - before_bytes
    return Timing(peak_memory_mb=peak_bytes / 1e6, peak_memory_method=device.peak_method)


def require_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise InputError(f"benchmark_module takes an nn.Module and its inputs, not {type(module).__name__}.")


def benchmark_call(
    benchmark: Any, name: str, run: Run, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Count and time `module(*args, **kwargs)` with pytest-benchmark's `benchmark` fixture, and return its output.

    `name` is the model's name in the record, and `run` describes the command that makes the record.
    """
    require_module(module)
    # This refuses a module whose later calls do other work than its first, as when it caches its result.
    later_calls = check_own_module(Call(module, args, kwargs))
    require_equal_work(later_calls)
    # `ready` is the call prepared for timing, with a case that describes it. On exit, the module is put back as it was.
    with ready_in_this_process(Call(module, args, kwargs), name) as ready:
        cost = count(module, *args, **kwargs)
        shapes = [list(tensor.shape) for tensor in tensors_in((args, kwargs))]
        record = Record(
            **dict(ready.case),
            # The test brings its own inputs, so the record stores their shapes.
            own_inputs=shapes,
            params=cost.params,
            macs=cost.macs,
            elementwise_ops=cost.elementwise_ops,
            bytes_moved=cost.bytes_moved,
            # These are the operators that could not be counted.
            uncounted=list(cost.uncounted),
            # This says whether the model was counted from shapes alone, or had to run.
            counted_by=cost.counted_by,
            machine=describe_machine(ready.case.device),
            run=run,
        )
        # A module may change its inputs, so the output that the test gets is computed on copies of them.
        output = Call(module, args, kwargs).on_copies()()
        # `adding` makes a copy that also has a measurement's fields.
        record = record.adding(later_calls, _peak_memory(ready))
        benchmark.extra_info.update(
            record.model_dump(include={"params", "macs", "bytes_moved", "peak_memory_mb"}),
            shape=shapes[0] if len(shapes) == 1 else shapes,
            framecost=_as_stored(record),
        )

        def call_and_wait_for_device() -> None:
            ready.call()
            ready.synchronise()

        ready.warm_up()
        # Only pytest-benchmark's pedantic mode can prepare each call's clip outside the timing. That mode does not
        # choose the number of rounds, so it is chosen here. `_max_time` and `_min_rounds` are the values of
        # pytest-benchmark's options, and `typical_s` is the time of one call in the warm-up.
        rounds = min(_MOST_ROUNDS, math.ceil(benchmark._max_time / ready.sampler.typical_s))
        benchmark.pedantic(
            call_and_wait_for_device, setup=ready.call.get_ready, rounds=max(rounds, benchmark._min_rounds)
        )
        # `ready.setup()` describes the calls. It holds a doubt if their work changed while they were timed.
        try:
            require_equal_work(ready.setup())
        except InputError:
            # pytest-benchmark leaves a benchmark with this mark out of its JSON results.
            benchmark.has_error = True
            raise
        if benchmark.stats:
            median_ms = 1000 * benchmark.stats["median"]
            on_device = device_time(Call(module, args, kwargs), ready.case, latency_ms=median_ms)
            benchmark.extra_info["framecost"] = _as_stored(record.adding(on_device))
        return output
