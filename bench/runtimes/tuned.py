"""`--optimize tuned` and `framecost.optimize`."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from framecost.bench.host.memory import keep_pages
from framecost.bench.host.user_errors import blaming, is_out_of_memory
from framecost.bench.records.case import Case
from framecost.bench.runtimes.compile import channels_last, compiled
from framecost.bench.workload.call import Call, map_tensors, tensors_in
from framecost.bench.workload.outputs import require_same_output
from framecost.bench.workload.restore import borrowed
from framecost.errors import InputError
from framecost.models.streaming import Stream
from framecost.models.tuning.tune import tune

_STREAM_STEPS = 3


def _exercise(call: Call) -> Any:
    """A step takes another path once it has a state, so a stream is run from its start for several frames."""
    if not (isinstance(call.module, Stream) and call.module.method == "state"):
        return call.on_copies()()
    frame, outputs, state = tensors_in((call.args, call.kwargs))[0], [], None
    for _ in range(_STREAM_STEPS):
        output, state = call.module(frame.clone(), state)
        outputs.append(map_tensors(Tensor.clone, output))
    return outputs, state


def _tuned_copy(call: Call, *, channels_last: bool) -> tuple[Call, list[str], Any]:
    """With what was done, and its output."""
    twin = replace(call, module=copy.deepcopy(call.module))
    applied = tune(twin.module, partial(_exercise, twin), channels_last=channels_last)
    return twin, applied, _exercise(twin)


def tuned(call: Call, *, graphs: bool = True) -> tuple[Call, list[str]]:
    """A call on a tuned copy of the module, and what was done. Its output has been checked."""
    with torch.inference_mode(False), torch.no_grad():
        plain = _exercise(call)
        with blaming("This model cannot be tuned", "Use it as it is, or compile it.", as_unsupported=True):
            try:
                twin, applied, output = _tuned_copy(call, channels_last=True)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                # Typically a .view() that assumes the usual strides.
                twin, applied, output = _tuned_copy(call, channels_last=False)
                applied.append("channels-last left out, as the model fails with it")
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


_WARM_UP_CALLS = 3


def _signature(inputs: Any) -> Any:
    return tree_flatten(map_tensors(lambda tensor: (tensor.shape, tensor.dtype, tensor.device), inputs))


class Graphed(nn.Module):
    """Inputs unlike the example run as usual. Copying the inputs in and the outputs out is part of every call."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.model, self.call = call.module, call.on_copies()
        self.signature = _signature((call.args, call.kwargs))
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_CALLS):
                self.call()
        torch.cuda.current_stream().wait_stream(side)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output = self.call()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if _signature((args, kwargs)) != self.signature:
            return self.model(*args, **kwargs)
        for held, given in zip(tensors_in((self.call.args, self.call.kwargs)), tensors_in((args, kwargs)), strict=True):
            held.copy_(given)
        self.graph.replay()
        return map_tensors(Tensor.clone, self.output)
