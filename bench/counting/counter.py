"""Count a call, from shapes alone where the model allows it, and check that later calls do the same work."""

import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from framecost.bench.counting.dispatch import shapes_only
from framecost.bench.counting.memory import LiveMemory
from framecost.bench.counting.tally import Tally, tallying
from framecost.bench.records.measurements import OUTSIDE_TORCH
from framecost.bench.workload.call import Call, loss_of
from framecost.bench.workload.holdings import frozen_graphs, quantised_weights, restoring_state
from framecost.errors import InputError
from framecost.models.modes import set_training
from framecost.models.outside.video_language import Cache, VideoLanguage


@dataclass(frozen=True)
class Cost:
    """The cost of one call, for the whole batch. `by_module` totals include each layer's children."""

    params: int
    macs: int
    bytes_moved: int
    uncounted: tuple[str, ...]
    elementwise_ops: int
    attention_macs: int = field(repr=False)
    counted_by: Literal["shapes", "running"] = field(repr=False)
    by_module: dict[str, dict[str, int]] = field(repr=False)
    by_operator: dict[str, dict[str, int]] = field(repr=False)
    _backward_macs: int = field(repr=False)
    _draws_numbers: bool = field(repr=False, compare=False)
    _memory: LiveMemory = field(repr=False, compare=False)
    _cache: Cache | None = field(repr=False, compare=False)

    @property
    def flops(self) -> int:
        return 2 * self.macs


def params_of(module: nn.Module) -> int:
    packed = (weight for layer in module.modules() for weight in quantised_weights(layer))
    return sum(tensor.numel() for tensor in (*module.parameters(), *packed))


def _cost(module: nn.Module, tally: Tally, counted_by: Literal["shapes", "running"]) -> Cost:
    by_module = {
        name: {"params": params_of(each), "macs": 0, "bytes_moved": 0} for name, each in module.named_modules()
    }
    for name, amounts in tally.by_layer.items():
        path = name.split(".") if name else []
        for depth in range(len(path) + 1):
            for quantity, amount in amounts.items():
                by_module[".".join(path[:depth])][quantity] += amount
    total = by_module[""]
    return Cost(
        params=total["params"],
        macs=total["macs"],
        bytes_moved=total["bytes_moved"],
        uncounted=tuple(sorted(tally.uncounted)),
        elementwise_ops=tally.elementwise_ops,
        attention_macs=tally.attention_macs,
        counted_by=counted_by,
        by_module=by_module,
        _cache=tally.cache,
        _backward_macs=tally.backward_macs,
        _draws_numbers=tally.draws_numbers,
        _memory=tally.memory,
        by_operator={
            name: {quantity: amounts[quantity] for quantity in ("calls", "macs", "bytes_moved")}
            for name, amounts in tally.by_operator.items()
        },
    )


def tally_of(call: Call, train: bool) -> Tally:
    """Make the call, and count what it does. The module stays as the call leaves it."""
    set_training(call.module, train)
    with torch.set_grad_enabled(train), tallying(call.module, Tally) as tally:
        output = call()
        if isinstance(call.module, VideoLanguage):
            tally.cache = call.module.cache_of(output["cache"])
            # It reads its prompt's tokens in Python, to number their positions.
            tally.uncounted.discard(OUTSIDE_TORCH)
        if train:
            tally.backward(loss_of(output), call.module)
    return tally


def _steady_tally(call: Call, train: bool) -> Tally:
    """Count the call. If it also built a table that the model keeps, count a second call instead."""
    # Each call gets containers of its own, as a model may replace the members of a list that it is given.
    first = tally_of(call.mapped(lambda tensor: tensor), train)
    if train or not first.fixed_macs:
        return first
    second = tally_of(call.mapped(lambda tensor: tensor), train)
    return second if first.macs - first.fixed_macs <= second.macs < first.macs else first


def count_shapes(call: Call, device: str = "cpu", *, train: bool = False) -> Cost:
    """Count without computing. Tensors on the meta device are taken to be on `device`."""
    if isinstance(call.module, nn.Module) and frozen_graphs(call.module):
        raise NotImplementedError("A frozen graph's own kernels would read a fake tensor's missing values.")
    with restoring_state(call.module, restore_values=False), shapes_only(call.module, device) as mode:
        # A prompt's values say where the video's tokens go.
        reads_values = isinstance(call.module, VideoLanguage)
        faked = call if reads_values else call.mapped(mode.fake)
        with mode:
            tally = _steady_tally(faked, train)
        # The model may have put its results into a list that it was given.
        del faked
    if not train and mode.outlived():
        warnings.warn(
            "The model or one of its hooks kept a tensor from the count, outside the module. That tensor has "
            "no values: clear the cache that holds it before you run the model.",
            stacklevel=3,
        )
    return _cost(call.module, tally, "shapes")


def count_running(call: Call, *, train: bool = False) -> Cost:
    with restoring_state(call.module, restore_values=True, inputs=call.tensors()):
        tally = _steady_tally(call, train)
    return _cost(call.module, tally, "running")


def count(module: nn.Module, /, *args: Any, **kwargs: Any) -> Cost:
    """Parameters, macs and bytes moved of `module(*args, **kwargs)` in eval mode."""
    if isinstance(module, nn.Module) and not hasattr(module, "training"):
        raise InputError("Freezing turns a module's parameters into constants. Count it before torch.jit.freeze.")
    call = Call(module, args, kwargs)
    try:
        return count_shapes(call)
    except Exception:
        # The model needs values. If it is simply broken, the real run raises its own error.
        pass
    return count_running(call)
