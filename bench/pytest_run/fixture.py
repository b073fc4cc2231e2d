"""Count a call, and have pytest-benchmark time it."""

import math
from typing import Any

from torch import nn

from framecost.bench.counting.counter import count
from framecost.bench.host.machine import describe_machine
from framecost.bench.records.record import Record, Run
from framecost.bench.timing.later_calls import check_own_module, require_equal_work
from framecost.bench.timing.ready import lent
from framecost.bench.workload.call import Call, tensors_in
from framecost.errors import InputError

_MOST_ROUNDS = 2000


def benchmark_call(
    benchmark: Any, name: str, run: Run, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if not isinstance(module, nn.Module):
        raise InputError(f"benchmark_module takes an nn.Module and its inputs, not {type(module).__name__}.")
    require_equal_work(later := check_own_module(Call(module, args, kwargs)))
    with lent(Call(module, args, kwargs), name) as timeable:
        cost, shapes = count(module, *args, **kwargs), [list(tensor.shape) for tensor in tensors_in((args, kwargs))]
        record = Record(
            **dict(timeable.case),
            own_inputs=shapes,
            params=cost.params,
            macs=cost.macs,
            elementwise_ops=cost.elementwise_ops,
            bytes_moved=cost.bytes_moved,
            uncounted=list(cost.uncounted),
            counted_by=cost.counted_by,
            machine=describe_machine(timeable.case.device),
            run=run,
        ).adding(later)
        benchmark.extra_info.update(
            record.model_dump(include={"params", "macs", "bytes_moved"}),
            shape=shapes[0] if len(shapes) == 1 else shapes,
            framecost=record.shareable().model_dump(mode="json", exclude_none=True),
        )

        def finished_call() -> None:
            timeable.call()
            timeable.synchronise()

        output = Call(module, args, kwargs).on_copies()()
        timeable.warm_up()
        # Only its pedantic mode can make each call's clip off the clock, and that leaves the rounds to its caller.
        rounds = min(_MOST_ROUNDS, math.ceil(benchmark._max_time / timeable.sampler.typical_s))
        benchmark.pedantic(finished_call, setup=timeable.call.get_ready, rounds=max(rounds, benchmark._min_rounds))
        try:
            require_equal_work(timeable.setup())
        except InputError:
            benchmark.has_error = True
            raise
        return output
