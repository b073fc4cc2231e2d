"""Count one call of a module: from shapes alone where the model allows it, and otherwise by running it.

A `Call` is a module with its arguments. A `Tally` holds the running totals of a call, and is filled inside a `tallying`
block. `restoring_state` undoes what a block does to a module, and with `restore_values` also undoes writes to its
tensors.
"""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import nn

from framecost.bench.counting.dispatch import shapes_only
from framecost.bench.counting.flex_attention import FLEX_ATTENTION, UnknownBlockMaskError
from framecost.bench.counting.memory import LiveMemory
from framecost.bench.counting.tally import Tally, tallying
from framecost.bench.records.measurements import OUTSIDE_TORCH
from framecost.bench.workload.call import Call, loss_of
from framecost.bench.workload.holdings import frozen_graphs, quantised_weights, restoring_state
from framecost.bench.workload.stored_weights import parameter_count
from framecost.errors import InputError
from framecost.models.modes import set_training
from framecost.models.outside.video_language import Cache, VideoLanguage

KEPT_TENSOR_WARNING = (
    "The model or one of its hooks kept a tensor from the count, outside the module. That tensor has no values: clear "
    "the cache that holds it before you run the model."
)


@dataclass(frozen=True)
class Cost:
    """The cost of one call, for the whole batch. `by_module` totals include each layer's children."""

    params: int
    macs: int
    # The bytes that are read and written by operators that only move data, such as copies.
    bytes_moved: int
    # The names of any work that may hold macs, and that has no formula.
    uncounted: tuple[str, ...]
    # The work of operators such as activations, at one operation for each element of the largest operand or result.
    elementwise_ops: int
    # The part of `macs` that is in the two products of fused attention, without its projections.
    attention_macs: int = field(repr=False)
    # Whether the call was counted on shapes alone, or had to be run on real values.
    counted_by: Literal["shapes", "running"] = field(repr=False)
    # These give each layer's params, macs and bytes_moved, and each operator's calls, macs and bytes_moved.
    by_module: dict[str, dict[str, int]] = field(repr=False)
    by_operator: dict[str, dict[str, int]] = field(repr=False)
    # Users get this class too, so the fields that only the harness reads start with an underscore. The first is the
    # part of `macs` that is in the backward pass.
    _backward_macs: int = field(repr=False)
    # Whether the model's Python code read a random number, by which it may have chosen the layers to run.
    _reads_random_numbers: bool = field(repr=False, compare=False)
    # Whether the model calls flex_attention without torch.compile.
    _has_unfused_flex: bool = field(repr=False, compare=False)
    # The memory that tensors held during the call, from which its peak is estimated.
    _memory: LiveMemory = field(repr=False, compare=False)
    # The size of a video-language model's key-value cache after the call.
    _cache: Cache | None = field(repr=False, compare=False)
    # The macs of the following call, if those were asked for and the model keeps results from call to call.
    _next_macs: int | None = field(default=None, repr=False, compare=False)

    @property
    def flops(self) -> int:
        return 2 * self.macs


def params_of(module: nn.Module) -> int:
    """Count a module's parameters, with the packed weights of quantised layers, which `parameters()` leaves out."""
    packed = (weight for layer in module.modules() for weight in quantised_weights(layer))
    return parameter_count(module) + sum(weight.numel() for weight in packed)


def _cost(module: nn.Module, tally: Tally, counted_by: Literal["shapes", "running"]) -> Cost:
    """Turn the running totals of a finished call into its cost."""
    by_module = {}
    for name, layer in module.named_modules():
        by_module[name] = {"params": params_of(layer), "macs": 0, "bytes_moved": 0}
    for name, amounts in tally.by_layer.items():
        # A layer's work also counts for each layer that contains it, up to the whole model, whose name is "".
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
        _reads_random_numbers=tally.reads_random_numbers,
        _has_unfused_flex=tally.has_unfused_flex,
        _memory=tally.memory,
        by_operator={
            name: {quantity: amounts[quantity] for quantity in ("calls", "macs", "bytes_moved")}
            for name, amounts in tally.by_operator.items()
        },
    )


def _tally_of(call: Call, train: bool) -> Tally:
    """Make the call, and count what it does. Any change that the call makes to the module is not undone here."""
    set_training(call.module, train)
    with torch.set_grad_enabled(train), tallying(call.module, make_tally=Tally) as tally:
        output = call()
        if isinstance(call.module, VideoLanguage):
            # `cache_of` measures the key-value cache that the call returned.
            tally.cache = call.module.cache_of(output["cache"])
            # Such a model reads its prompt's tokens in Python, which the tally notes as uncounted work outside torch.
            # It reads them only to give each token a position, which takes no macs, so the note is dropped.
            tally.uncounted.discard(OUTSIDE_TORCH)
        if train:
            # This runs the backward pass of a stand-in loss, and counts its work.
            tally.backward(loss_of(output), call.module)
    return tally


def _steady_tally(call: Call, train: bool) -> Tally:
    """Count the call as it runs once the model's caches are filled.

    A first call may compute something that depends on no input, such as a table of positions, and keep it. The macs of
    that work are the tally's `fixed_macs`. If a second call has fewer macs than the first, but saves no more than
    `fixed_macs`, the second is the one that is counted.
    """

    def tally_a_call() -> Tally:
        # A model may replace the members of a list that it is given. Mapping each tensor to itself gives each call new
        # lists and dicts of the same tensors.
        return _tally_of(call.mapped(lambda tensor: tensor), train)

    first = tally_a_call()
    if train or not first.fixed_macs:
        return first
    second = tally_a_call()
    saves_only_fixed_work = first.macs - first.fixed_macs <= second.macs < first.macs
    return second if saves_only_fixed_work else first


def count_shapes(call: Call, device: str = "cpu", *, train: bool = False, with_next_call: bool = False) -> Cost:
    """Count a call on fake tensors, which have shapes but no values. Meta tensors are taken to be on `device`.

    `with_next_call` also counts the macs of the following call, if the model has kept any result of this one.
    """
    next_macs = None
    # A module from torch.jit.freeze may hold kernels that bypass torch's dispatcher, and so cannot run without values.
    if isinstance(call.module, nn.Module) and frozen_graphs(call.module):
        raise NotImplementedError("A frozen graph's own kernels would read a fake tensor's missing values.")
    # Inside `mode`, operators compute only shapes. `mode.fake` makes the fake tensor that stands for a real one.
    with restoring_state(call.module, restore_values=False), shapes_only(call.module, device) as mode:
        # A video-language model reads its prompt to find where the video's tokens go, so its inputs stay real.
        reads_values = isinstance(call.module, VideoLanguage)
        faked = call if reads_values else call.mapped(mode.fake)
        with mode:
            tally = _steady_tally(faked, train)
            if with_next_call and mode.has_live_results():
                # A model that fails in its next call has that reported when it is timed.
                with suppress(Exception):
                    next_macs = _tally_of(faked.mapped(lambda tensor: tensor), train).macs
        # The check below warns of fake results that are still alive. The model may have put some into a list among its
        # arguments, which is harmless, so the arguments are freed first.
        del faked
    if FLEX_ATTENTION in tally.uncounted:
        raise UnknownBlockMaskError
    if not train and mode.has_live_results():
        warnings.warn(KEPT_TENSOR_WARNING, stacklevel=3)
    return replace(_cost(call.module, tally, counted_by="shapes"), _next_macs=next_macs)


def count_running(call: Call, *, train: bool = False) -> Cost:
    """Count a call by really running it. Afterwards the module and its inputs are as they were."""
    with restoring_state(call.module, restore_values=True, inputs=call.tensors()):
        tally = _steady_tally(call, train)
    return _cost(call.module, tally, counted_by="running")


def count(module: nn.Module, /, *args: Any, **kwargs: Any) -> Cost:
    """Parameters, macs and bytes moved of `module(*args, **kwargs)` in eval mode."""
    # torch.jit.freeze removes a module's `training` flag.
    if isinstance(module, nn.Module) and not hasattr(module, "training"):
        raise InputError("Freezing turns a module's parameters into constants. Count it before torch.jit.freeze.")
    call = Call(module, args, kwargs)
    try:
        return count_shapes(call)
    except Exception:
        # Either the model needs values, or it is broken. If it is broken, the real run raises the model's own error.
        pass
    return count_running(call)
