"""Count a call, and have pytest-benchmark time it."""

from typing import Any

import torch
from torch import nn

from framecost.bench.counting.counter import count
from framecost.bench.host.machine import describe_machine
from framecost.bench.records.privacy import without_paths
from framecost.bench.records.record import Record, Run
from framecost.bench.timing.measure import ready_to_time
from framecost.bench.workload.call import Call, tensors_in
from framecost.bench.workload.own_inputs import OwnInputs
from framecost.bench.workload.restore import tensors_of
from framecost.errors import InputError


def benchmark_call(
    benchmark: Any, name: str, run: Run, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if not isinstance(module, nn.Module):
        raise InputError(f"benchmark_module takes an nn.Module and its inputs, not {type(module).__name__}.")
    call = Call(module, args, kwargs)
    with ready_to_time(call) as synchronise:
        record = _counted(name, run, call)
        shapes = record.own_inputs or [[]]
        benchmark.extra_info.update(
            record.model_dump(include={"params", "macs", "bytes_moved"}),
            shape=shapes[0] if len(shapes) == 1 else shapes,
            framecost=without_paths(record.model_dump(mode="json", exclude_none=True)),
        )

        def finished_call() -> Any:
            output = call()
            synchronise()
            return output

        # pytest-benchmark would take the first, slow call for a typical one.
        finished_call()
        return benchmark(finished_call)


def _counted(name: str, run: Run, call: Call) -> Record:
    inputs = tensors_in((call.args, call.kwargs))
    tensors = [*inputs, *tensors_of(call.module)]
    cost = count(call.module, *call.args, **call.kwargs)
    batch, _, frames, size, _ = OwnInputs(call, None, 1).clip_shape() or (1, 0, 1, 1, 0)
    device = next((tensor.device.type for tensor in tensors if tensor.device.type != "cpu"), "cpu")
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)
    return Record(
        model=name,
        frames=frames,
        size=size,
        batch=batch,
        device=device,
        threads=torch.get_num_threads(),
        dtype=str(dtype).removeprefix("torch."),
        own_inputs=[list(tensor.shape) for tensor in inputs],
        params=cost.params,
        macs=cost.macs,
        bytes_moved=cost.bytes_moved,
        uncounted=list(cost.uncounted),
        counted_by=cost.counted_by,
        machine=describe_machine(device),
        run=run,
    )
