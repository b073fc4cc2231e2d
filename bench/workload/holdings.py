"""Find the tensors and the other state that a module holds, and restore them after the module has been run.

Here "state" means anything in a module that a call can change, and not just the state of a stream.
"""

import builtins
import mmap
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framecost.bench.workload.call import tensors_in
from framecost.bench.workload.stored_weights import is_wrapper, scales_in_layers, stored_parts
from framecost.errors import InputError
from framecost.models.modes import set_training

# State is restored down to this many levels of containers, of which a layer's own attributes are the first.
_STATE_DEPTH = 4
# A container with more items than this is restored, but is not searched for further containers.
_LARGEST_SEARCHED = 1000


def tensors_of(module: nn.Module) -> list[Tensor]:
    """List the parameters, the buffers and the tensors that are kept as plain attributes, each once."""
    tensors: list[Tensor] = [*module.parameters(), *module.buffers()]
    for layer in module.modules():
        tensors += [value for value in vars(layer).values() if isinstance(value, Tensor)]
    return list({id(tensor): tensor for tensor in tensors}.values())


def is_on_meta(module: nn.Module) -> bool:
    """Whether any of the module's parameters is on the meta device, where a tensor has a shape and no values."""
    return any(weight.is_meta for weight in module.parameters())


def stored_tensors_of(module: nn.Module) -> list[Tensor]:
    """List the plain tensors in which those of `tensors_of` are stored, with the scales of any quantised ones."""
    return stored_parts([*tensors_of(module), *scales_in_layers(module)])


def frozen_graphs(module: nn.Module) -> list[Any]:
    """List the TorchScript modules that torch.jit.freeze has made. They have no `training` flag and no parameters."""
    scripted: list[Any] = [layer for layer in module.modules() if isinstance(layer, torch.jit.ScriptModule)]
    # `_c` is the C++ module behind a TorchScript module.
    return [layer for layer in scripted if not layer._c.hasattr("training")]


def has_torchscript_kernels(module: nn.Module) -> bool:
    """Whether torch.jit.optimize_for_inference has given the module convolutions from oneDNN, torch's CPU library.

    Those kernels bypass torch's dispatcher, so they cannot be observed, and they crash on an input of a wrong shape.
    """
    return any("prim::mkldnn_convolution" in str(layer.graph) for layer in frozen_graphs(module))


def _weight_unpacker(layer: nn.Module) -> Callable[[], Any] | None:
    """Find the method by which one of torch's quantised layers returns its packed weights."""
    # torch keeps its quantised layers in this package.
    if not any(base.__module__.startswith("torch.ao.nn") for base in type(layer).__mro__):
        return None
    # Most such layers have `_weight_bias`, and a quantised embedding has `_weight`.
    unpacker = getattr(layer, "_weight_bias", None) or getattr(layer, "_weight", None)
    return unpacker if callable(unpacker) else None


def quantised_weights(layer: nn.Module) -> list[Tensor]:
    """List the weights and biases that a quantised layer keeps packed, where `parameters()` does not find them."""
    unpack = _weight_unpacker(layer)
    # A layer may return the weights that its child holds. Those are listed for the child alone, so they count once.
    if unpack is None or any(map(_weight_unpacker, layer.children())):
        return []
    return tensors_in(unpack())


@contextmanager
def restoring_state(module: nn.Module, *, restore_values: bool, inputs: Sequence[Tensor] = ()) -> Iterator[None]:
    """Put the module in eval mode, and on exit undo what happened to it and to the random state.

    `restore_values` also undoes in-place writes, to `inputs` too, at the price of a copy of every tensor.
    """
    if not isinstance(module, nn.Module):
        advice = f"Give framecost.create({module!r})" if isinstance(module, str) else "Call a factory first"
        raise InputError(
            f"Expected a torch.nn.Module, not {type(module).__name__}. {advice}, or wrap code in a module."
        )
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors_of(module)):
        raise InputError("The module has lazy layers whose shapes are not known yet. Call it once first.")
    layers = list(module.modules())
    # A frozen TorchScript module has no `training` flag.
    saved_modes = [(layer, layer.training) for layer in layers if hasattr(layer, "training")]
    saved_containers = SavedContainers([vars(layer) for layer in layers], skipped=layers)
    # Assigning to `tensor.data`, as `module.to` does, points a tensor at other memory. `saved_data` undoes it.
    saved_data = [(tensor, tensor.data) for tensor in tensors_of(module) if not is_wrapper(tensor)]
    saved_values = []
    if restore_values:
        for tensor in (*stored_tensors_of(module), *inputs):
            data = tensor.data
            if data.layout == torch.strided and data.numel() and not data.is_meta:
                saved_values.append((data, _copy_outside_heap(data)))
    try:
        with _restoring_random_state():
            if saved_modes:
                set_training(module, training=False)
            yield
    finally:
        saved_containers.restore()
        for tensor, data in saved_data:
            tensor.data = data
        for data, values in saved_values:
            _restore_values(data, values)
        # Refilling __dict__ has restored most layers' modes. A TorchScript module keeps its mode elsewhere.
        for layer, training in saved_modes:
            if layer.training != training:
                layer.training = training


class SavedContainers:
    """The contents of some containers and of those nested in them, but not of the `skipped` objects."""

    def __init__(self, containers: list[Any], skipped: Sequence[Any] = ()) -> None:
        self._saved = [(container, container.copy()) for container in _nested(containers, skipped)]

    def restore(self) -> None:
        for container, contents in self._saved:
            _refill(container, contents)


def _nested(containers: list[Any], skipped: Sequence[Any]) -> Iterator[Any]:
    """Yield the containers, and those nested in them in which a forward pass may keep state."""
    # Every file's globals hold the dict of Python's built-in names, which the whole program shares.
    seen = {id(value) for value in [*skipped, vars(builtins)]}
    level = containers
    for _ in range(_STATE_DEPTH):
        yield from level
        next_level = []
        for container in level:
            if len(container) > _LARGEST_SEARCHED:
                continue
            for value in container.values() if isinstance(container, dict) else container:
                inner = None if id(value) in seen else _as_container(value)
                if inner is not None:
                    seen.add(id(value))
                    next_level.append(inner)
        level = next_level


def _as_container(value: Any) -> Any:
    """Return the container in which a value may keep state, or None if it has none that may be restored.

    That is the value itself if it is a mutable container, and its __dict__ if it is an ordinary object.
    """
    if type(value) in (dict, OrderedDict, defaultdict, list, set, deque):
        return value
    if isinstance(value, type):
        return None
    # Objects of the standard library and of torch, such as loggers, threads and queues, are shared with the rest of the
    # program. They must not be rolled back. A SimpleNamespace only holds its owner's attributes, so it is restored.
    package = type(value).__module__.partition(".")[0]
    is_shared = package == "torch" or (package in sys.stdlib_module_names and package != "__main__")
    if is_shared and not isinstance(value, SimpleNamespace):
        return None
    return getattr(value, "__dict__", None)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, list | deque):
        container.extend(contents)
    else:
        container.update(contents)


def _copy_outside_heap(tensor: Tensor) -> Tensor:
    """Copy a tensor to memory pages that are mapped for it alone.

    A large copy on the heap would change the moments at which the allocator returns memory to the system. That would
    change how long the model's later calls take.
    """
    if tensor.is_quantized:
        return tensor.clone()
    # The file number -1 asks for memory that belongs to no file.
    pages = mmap.mmap(-1, tensor.numel() * tensor.element_size())
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


def _restore_values(tensor: Tensor, saved: Tensor) -> None:
    if not torch.equal(tensor.cpu(), saved.cpu()):
        # A tensor that was made in inference mode can be written only in that mode.
        with torch.inference_mode(tensor.is_inference()):
            tensor.copy_(saved)


@contextmanager
def _restoring_random_state() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled modules eagerly. Their fused kernels bypass torch's dispatcher, and so cannot be observed."""
    with ExitStack() as stack:
        # dynamo is the front end of torch.compile, and importing it takes seconds. If it has not been imported, nothing
        # has been compiled, and there is nothing to switch off.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
