"""A copy of the module that is tuned for inference, and on a GPU replayed as a graph. Also `framecost.optimize`."""

import copy
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from framecost.bench.host.devices import DEVICES
from framecost.bench.host.user_code import blaming, is_out_of_memory
from framecost.bench.optimizations import Optimization, Prepared, Purpose
from framecost.bench.workload.call import Call, map_tensors, tensors_in, with_noise
from framecost.bench.workload.holdings import restoring_state
from framecost.bench.workload.outputs import require_same_output
from framecost.errors import InputError
from framecost.models.modes import Stream, steps_with_state
from framecost.models.tuning.tune import tune

_STREAM_STEPS = _WARM_UP_CALLS = 3


def _exercise(call: Call) -> Any:
    """Run the call. A stream runs for several frames, since its step takes another path once it has a state."""
    if not steps_with_state(call.module):
        return call.on_copies()()
    frame, outputs, state = call.tensors()[0], [], None
    for _ in range(_STREAM_STEPS):
        output, state = call.module(frame.clone(), state)
        outputs.append(map_tensors(Tensor.clone, output))
    return outputs, state


def _tuned_copy(call: Call, *, channels_last: bool) -> tuple[Call, list[str], Any]:
    """Tune a copy of the module. Returns its call, what was done, and its output."""
    twin = replace(call, module=copy.deepcopy(call.module))
    for layer in twin.module.modules():
        # A copy's weights are no longer in one block, and cuDNN would pack them again in every call.
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()
    applied = tune(twin.module, partial(_exercise, twin), channels_last=channels_last)
    return twin, applied, _exercise(twin)


def _checked_copy(call: Call, *, graphs: bool, doubt_example: bool = False) -> Prepared:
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
        if doubt_example:
            noisy = with_noise(call)
            # A model may rightly refuse such inputs, and then the example must do.
            with suppress(RuntimeError, AssertionError):
                require_same_output(_exercise(noisy), _exercise(replace(noisy, module=twin.module)), "tuned")
        inputs = call.tensors()
        on_cuda = bool(inputs) and all(tensor.is_cuda for tensor in inputs)
        if graphs and on_cuda and not isinstance(call.module, Stream):
            try:
                twin = replace(twin, module=Graphed(twin))
            except RuntimeError:
                applied.append("CUDA graph left out, as the model cannot be captured")
            else:
                applied.append("CUDA graph")
                require_same_output(plain, twin.on_copies()(), "tuned")
    if isinstance(twin.module, Graphed):
        return Prepared(twin, applied, hides_operators=True, hidden_bytes=twin.module.activation_bytes)
    return Prepared(twin, applied)


class Tuned(Optimization):
    # Its layers exist only once it has run, and shapes would give the plain model's bytes.
    trains = shows_bytes = False

    def prepare(self, call: Call, purpose: Purpose) -> Prepared:
        return _checked_copy(call, graphs=not purpose.observed)


OPTIMIZATION = Tuned()


def optimize(module: nn.Module, /, *args: Any, **kwargs: Any) -> nn.Module:
    """A copy of `module` for fast inference on inputs like these: the module that `--optimize tuned` times.

    Its `optimizations` attribute lists what was done. It raises on an input whose path it does not suit.
    """
    if not isinstance(module, nn.Module) or not tensors_in((args, kwargs)):
        raise InputError("framecost.optimize needs a module and example inputs, as in optimize(model, clip).")
    with restoring_state(module, restore_values=True):
        prepared = _checked_copy(Call(module, args, kwargs), graphs=True, doubt_example=True)
    vars(prepared.call.module)["optimizations"] = prepared.optimizations
    return prepared.call.module


def _signature(inputs: Any) -> Any:
    return tree_flatten(map_tensors(lambda tensor: (tensor.shape, tensor.dtype, tensor.device), inputs))


def _ungraphed(module: nn.Module, optimizations: list[str]) -> nn.Module:
    vars(module)["optimizations"] = optimizations
    return module


class Graphed(nn.Module):
    """Replays a call's CUDA kernels without Python.

    Inputs unlike the example run as usual. Copying the inputs in and the outputs out is part of every call.
    """

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.model, self.call, self.training = call.module, call.on_copies(), False
        self.signature = _signature((call.args, call.kwargs))
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        device = DEVICES["cuda"]
        with torch.cuda.stream(side):
            workspace_bytes = device.take_workspaces()
            for _ in range(_WARM_UP_CALLS):
                self.call()
        torch.cuda.current_stream().wait_stream(side)
        self.graph = torch.cuda.CUDAGraph()
        # A capture that fails leaves its own stream current, and the outer block puts ours back.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(self.graph, stream=side):
            device.reset_peak()
            self.output = self.call()
        # The graph keeps this for itself, so a replay allocates none of it. No row is charged for a workspace.
        self.activation_bytes = device.peak_bytes() - device.allocated_bytes() - workspace_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        """A graph cannot be stored, so a stored or copied module runs without it."""
        return _ungraphed, (self.model, [each for each in vars(self).get("optimizations", ()) if each != "CUDA graph"])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if _signature((args, kwargs)) != self.signature:
            return self.model(*args, **kwargs)
        for held, given in zip(self.call.tensors(), tensors_in((args, kwargs)), strict=True):
            held.copy_(given)
        self.graph.replay()
        return map_tensors(Tensor.clone, self.output)
