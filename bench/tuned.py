"""`--optimize tuned` and `framecost.optimize`."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from framecost.bench.blame import describe, is_out_of_memory
from framecost.bench.borrowing import borrowed
from framecost.bench.call import Call
from framecost.bench.case import Case
from framecost.bench.cuda_graph import Graphed
from framecost.bench.structures import tensors_in
from framecost.bench.timing.memory import keep_pages
from framecost.bench.variants import channels_last, compiled, require_same_output
from framecost.errors import InputError
from framecost.models.streaming import Stream
from framecost.models.tuning.tune import tune


def _tuned_copy(call: Call, *, channels_last: bool) -> tuple[Call, list[str]]:
    try:
        twin = replace(call, module=copy.deepcopy(call.module))
    except (TypeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"Tuning works on a copy, and this model cannot be copied. {describe(error)}") from None
    return twin, tune(twin.module, twin.on_copies(), channels_last=channels_last)


def tuned(call: Call, *, graphs: bool = True) -> tuple[Call, list[str]]:
    """A call on a tuned copy of the module, and what was done. Its output has been checked."""
    with torch.inference_mode(False), torch.no_grad():
        plain = call.on_copies()()
        twin, applied = _tuned_copy(call, channels_last=True)
        try:
            output = twin.on_copies()()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            # Typically a .view() that assumes the usual strides.
            twin, applied = _tuned_copy(call, channels_last=False)
            applied.append("channels-last left out, as the model fails with it")
            output = twin.on_copies()()
        require_same_output(plain, output, "tuned")
        inputs = tensors_in((call.args, call.kwargs))
        on_cuda = bool(inputs) and all(tensor.is_cuda for tensor in inputs)
        if graphs and on_cuda and not isinstance(call.module, Stream):
            try:
                twin = replace(twin, module=Graphed(twin).eval())
            except RuntimeError:
                applied.append("CUDA graph left out, as the model cannot be captured")
            else:
                applied.append("CUDA graph")
                require_same_output(plain, twin.on_copies()(), "tuned")
    if all(tensor.is_cpu for tensor in inputs) and keep_pages():
        applied.append("glibc keeps freed pages")
    return twin, applied


def optimised(
    call: Call, case: Case, synchronise: Callable[[], None], *, graphs: bool = True
) -> tuple[Call, list[str], float | None]:
    """The call as the case's --optimize has it, what tuning did, and the seconds spent compiling."""
    if case.optimize == "tuned":
        return *tuned(call, graphs=graphs), None
    if case.optimize == "compile":
        call, seconds = compiled(call, synchronise, train=case.mode == "train")
        return call, [], seconds
    if case.optimize == "channels-last":
        channels_last(call)
    return call, [], None


def optimize(module: nn.Module, /, *args: Any, **kwargs: Any) -> nn.Module:
    """A copy of `module` for fast inference on inputs like these: the module that `--optimize tuned` times.

    Its `optimizations` attribute lists what was done. On the CPU, glibc is told to keep this process's freed pages.
    """
    if not isinstance(module, nn.Module) or not tensors_in((args, kwargs)):
        raise InputError("framecost.optimize needs a module and example inputs, as in optimize(model, clip).")
    with borrowed(module, restore_values=True):
        call, applied = tuned(Call(module, args, kwargs))
    vars(call.module)["optimizations"] = applied
    return call.module
