"""The optimization `tuned`, and `framecost.optimize`, which gives users the same module.

A copy of the module is rewritten for faster inference with the same output. On a GPU its kernels are also captured as
a CUDA graph, which launches them all at once.
"""

import copy
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from framecost.bench.host.devices import DEVICES
from framecost.bench.host.user_code import as_input_error, is_out_of_memory
from framecost.bench.optimizations import Optimization, Prepared, Purpose
from framecost.bench.workload.call import Call, map_tensors, tensors_in, with_noise
from framecost.bench.workload.holdings import restoring_state
from framecost.bench.workload.outputs import require_same_output
from framecost.errors import InputError
from framecost.models.modes import Stream, steps_with_state
from framecost.models.tuning.tune import tune

# A model for live video is tuned and checked on this many frames.
_STREAM_STEPS = 3
# A call runs this many times before a CUDA graph captures it, so that one-time setup stays out of the graph.
_WARM_UP_CALLS = 3


def _run(call: Call) -> Any:
    """Run the call. A model that carries state gets several frames, since its first step has no state yet."""
    if not steps_with_state(call.module):
        # A model may change its inputs, so it gets copies of them.
        return call.on_copies()()
    frame = call.tensors()[0]
    outputs = []
    state = None
    for _ in range(_STREAM_STEPS):
        output, state = call.module(frame.clone(), state)
        outputs.append(map_tensors(Tensor.clone, output))
    return outputs, state


def _tuned_copy(call: Call, *, channels_last: bool) -> tuple[Call, list[str], Any]:
    """Tune a copy of the module. Returns the copy's call, a list of the changes, and the copy's output."""
    tuned_call = replace(call, module=copy.deepcopy(call.module))
    for layer in tuned_call.module.modules():
        # Copying scatters an RNN's weights. cuDNN needs them in one block, and would otherwise pack them in every call.
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()
    # `tune` rewrites the module in place. It runs the function once, to see which layers feed which.
    applied = tune(tuned_call.module, partial(_run, tuned_call), channels_last=channels_last)
    return tuned_call, applied, _run(tuned_call)


def _checked_copy(call: Call, *, graphs: bool, check_with_noise: bool = False) -> Prepared:
    """Tune a copy of the module, and raise unless the copy gives the plain module's output.

    `graphs` allows a CUDA graph. `check_with_noise` also compares the outputs on noisy inputs, since a user's example
    may be all zeros, which would hide wrong weights. The result holds the copy's call and the list of its changes.
    """
    with torch.inference_mode(False), torch.no_grad():
        plain_output = _run(call)
        # Any exception here becomes an error with these two sentences, which marks the case as unsupported.
        with as_input_error("This model cannot be tuned", "Use it as it is, or compile it.", as_unsupported=True):
            try:
                tuned_call, applied, output = _tuned_copy(call, channels_last=True)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                # The usual cause is a .view() in the model that fails on channels-last strides.
                tuned_call, applied, output = _tuned_copy(call, channels_last=False)
                applied.append("channels-last left out, as the model fails with it")
        require_same_output(plain_output, output, name="tuned")
        if check_with_noise:
            noisy = with_noise(call)
            # A model may rightly refuse noisy inputs. The check on the example is then the only one.
            with suppress(RuntimeError, AssertionError):
                require_same_output(_run(noisy), _run(replace(noisy, module=tuned_call.module)), name="tuned")
        inputs = call.tensors()
        on_cuda = bool(inputs) and all(tensor.is_cuda for tensor in inputs)
        # A `Stream` wraps a model for live video, and is called as `output, state = stream(frame, state)`.
        if graphs and on_cuda and not isinstance(call.module, Stream):
            try:
                tuned_call = replace(tuned_call, module=Graphed(tuned_call))
            except RuntimeError:
                applied.append("CUDA graph left out, as the model cannot be captured")
            else:
                applied.append("CUDA graph")
                require_same_output(plain_output, tuned_call.on_copies()(), name="tuned")
    if isinstance(tuned_call.module, Graphed):
        # A graph's operators cannot be timed one by one, and the memory that it reserves must be added to the peak.
        return Prepared(tuned_call, applied, hides_operators=True, hidden_bytes=tuned_call.module.activation_bytes)
    return Prepared(tuned_call, applied)


class Tuned(Optimization):
    # A tuned module cannot be trained.
    trains = False
    # The bytes moved are not reported. They are counted from shapes, without running the model, but tuning must run the
    # model to choose its layers. So the count would be that of the plain model.
    shows_bytes = False

    def prepare(self, call: Call, purpose: Purpose) -> Prepared:
        # An observed call is one that will be profiled. A CUDA graph would hide its operators from the profiler.
        return _checked_copy(call, graphs=not purpose.observed)


# The harness finds this file's optimization under this name.
OPTIMIZATION = Tuned()


def optimize(module: nn.Module, /, *args: Any, **kwargs: Any) -> nn.Module:
    """A copy of `module` for fast inference on inputs like these: the module that `--optimize tuned` times.

    The copy's `optimizations` attribute lists the changes. The copy raises an error on an input that takes a path
    through the model for which those changes are not valid.
    """
    if not isinstance(module, nn.Module) or not tensors_in((args, kwargs)):
        raise InputError("framecost.optimize needs a module and example inputs, as in optimize(model, clip).")
    # The user's module is run for comparison. Whatever that changes in it is undone, including writes to its tensors.
    with restoring_state(module, restore_values=True):
        prepared = _checked_copy(Call(module, args, kwargs), graphs=True, check_with_noise=True)
    vars(prepared.call.module)["optimizations"] = prepared.optimizations
    return prepared.call.module


def _signature(inputs: Any) -> Any:
    """All that a CUDA graph fixes of its inputs: their nesting, plain values, and tensor shapes, dtypes and devices."""
    return tree_flatten(map_tensors(lambda tensor: (tensor.shape, tensor.dtype, tensor.device), inputs))


def _ungraphed(module: nn.Module, optimizations: list[str]) -> nn.Module:
    """Unpickle a `Graphed` as the module that it wrapped."""
    vars(module)["optimizations"] = optimizations
    return module


class Graphed(nn.Module):
    """Captures a call as a CUDA graph, and replays its kernels without running the model's Python code.

    Inputs unlike the example run as usual. Copying the inputs in and the outputs out is part of every call.
    """

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.model = call.module
        self.training = False
        # The graph always reads this call's input tensors, so `forward` copies new inputs into them.
        self.call = call.on_copies()
        self.signature = _signature((call.args, call.kwargs))
        # A CUDA stream is a queue of kernels. The default one cannot be captured, so another is used from here on.
        capture_stream = torch.cuda.Stream()
        capture_stream.wait_stream(torch.cuda.current_stream())
        device = DEVICES["cuda"]
        with torch.cuda.stream(capture_stream):
            # Libraries such as cuBLAS are made to allocate their scratch space now, and its size is noted.
            workspace_bytes = device.take_workspaces()
            for _ in range(_WARM_UP_CALLS):
                self.call()
        torch.cuda.current_stream().wait_stream(capture_stream)
        self.graph = torch.cuda.CUDAGraph()
        # A capture that fails leaves the capture's stream current. The outer block then restores the previous stream.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(self.graph, stream=capture_stream):
            device.reset_peak()
            self.output = self.call()
        # The graph reserves its activations' memory, so later calls allocate none, and it must be measured here. The
        # scratch space of libraries such as cuBLAS is left out, as it is in every other memory figure.
        self.activation_bytes = device.peak_bytes() - device.allocated_bytes() - workspace_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        """A graph cannot be stored, so a stored or copied module runs without it."""
        optimizations = [name for name in vars(self).get("optimizations", ()) if name != "CUDA graph"]
        return _ungraphed, (self.model, optimizations)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if _signature((args, kwargs)) != self.signature:
            return self.model(*args, **kwargs)
        for graph_input, new_input in zip(self.call.tensors(), tensors_in((args, kwargs)), strict=True):
            graph_input.copy_(new_input)
        self.graph.replay()
        return map_tensors(Tensor.clone, self.output)
