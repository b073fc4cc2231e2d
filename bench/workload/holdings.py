"""All that a module holds: hand it back as it was after a run, take its digest, and size its loose arrays."""

import hashlib
import mmap
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framecost.bench.host.user_code import is_users
from framecost.bench.workload.call import Call, tensors_in
from framecost.errors import InputError
from framecost.models.modes import set_training

_STATE_DEPTH = 4
_LARGEST_SEARCHED = 1000


def tensors_of(module: nn.Module) -> list[Tensor]:
    """Parameters, buffers and tensors kept as plain attributes, each once."""
    attributes = (v for layer in module.modules() for v in vars(layer).values() if isinstance(v, Tensor))
    return list({id(t): t for t in (*module.parameters(), *module.buffers(), *attributes)}.values())


def frozen_graphs(module: nn.Module) -> list[Any]:
    """The TorchScript modules that torch.jit.freeze has made, which have no mode and no parameters."""
    scripted: list[Any] = [layer for layer in module.modules() if isinstance(layer, torch.jit.ScriptModule)]
    return [layer for layer in scripted if not layer._c.hasattr("training")]


def has_own_kernels(module: nn.Module) -> bool:
    """Whether TorchScript has optimised it. Those kernels bypass the dispatcher, and crash on a wrong shape."""
    return any("prim::mkldnn_convolution" in str(layer.graph) for layer in frozen_graphs(module))


def quantised_weights(layer: nn.Module) -> list[Tensor]:
    """The weights and biases that a quantised layer keeps packed, where `parameters()` does not find them."""

    def unpacker(each: nn.Module) -> Any:
        is_quantised = any(kind.__module__.startswith("torch.ao.nn") for kind in type(each).__mro__)
        return is_quantised and (getattr(each, "_weight_bias", None) or getattr(each, "_weight", None))

    # A layer may hand on what a child of it holds.
    unpack = unpacker(layer)
    return tensors_in(unpack()) if callable(unpack) and not any(map(unpacker, layer.children())) else []


@contextmanager
def restoring_state(module: nn.Module, *, restore_values: bool, inputs: Sequence[Tensor] = ()) -> Iterator[None]:
    """Put the module in eval mode, and on exit undo what happened to it and to the random state.

    `restore_values` also undoes in-place writes, to `inputs` too, at the price of a copy of every tensor.
    """
    if not isinstance(module, nn.Module):
        fix = f"Give framecost.create({module!r})" if isinstance(module, str) else "Call a factory first"
        raise InputError(f"Expected a torch.nn.Module, not {type(module).__name__}. {fix}, or wrap code in a module.")
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors_of(module)):
        raise InputError("The module has lazy layers whose shapes are not known yet. Call it once first.")
    # A frozen TorchScript module has no mode.
    modes = [(layer, layer.training) for layer in module.modules() if hasattr(layer, "training")]
    containers = [(container, container.copy()) for container in _containers(module)]
    storage = [(tensor, tensor.data) for tensor in tensors_of(module)]
    writable = [tensor.data for tensor in (*tensors_of(module), *inputs)] if restore_values else []
    values = [
        (data, _saved(data)) for data in writable if data.layout == torch.strided and data.numel() and not data.is_meta
    ]
    try:
        with _same_random_state():
            if modes:
                set_training(module, False)
            yield
    finally:
        for container, contents in containers:
            _refill(container, contents)
        for tensor, data in storage:
            tensor.data = data
        for data, saved in values:
            _restore_values(data, saved)
        # A scripted module keeps its mode outside __dict__.
        for layer, training in modes:
            if layer.training != training:
                layer.training = training


def _containers(module: nn.Module) -> Iterator[Any]:
    """Where a forward pass may keep state: the layers' attributes, and containers and helper objects within them."""
    seen = {id(layer) for layer in module.modules()}
    level = [vars(layer) for layer in module.modules()]
    for _ in range(_STATE_DEPTH):
        yield from level
        inside = (v for c in level if len(c) <= _LARGEST_SEARCHED for v in (c.values() if isinstance(c, dict) else c))
        level = []
        for value in inside:
            if id(value) not in seen and (container := _as_container(value)) is not None:
                seen.add(id(value))
                level.append(container)


def _as_container(value: Any) -> Any:
    if type(value) in (dict, OrderedDict, defaultdict, list, set, deque):
        return value
    # Loggers, threads, queues and the like are shared with the rest of the program, and are not rolled back.
    home = type(value).__module__.partition(".")[0]
    is_helper = (
        isinstance(value, SimpleNamespace)
        or (home not in sys.stdlib_module_names and home != "torch")
        or home == "__main__"
    )
    return getattr(value, "__dict__", None) if is_helper and not isinstance(value, type) else None


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _saved(tensor: Tensor) -> Tensor:
    """Copy a tensor outside the heap. A copy inside would change when memory is freed, and so a call's time."""
    if tensor.is_quantized:
        return tensor.clone()
    pages = mmap.mmap(-1, tensor.numel() * tensor.element_size())
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


def _restore_values(tensor: Tensor, saved: Tensor) -> None:
    if not torch.equal(tensor.cpu(), saved.cpu()):
        with torch.inference_mode(tensor.is_inference()):
            tensor.copy_(saved)


@contextmanager
def _same_random_state() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled modules eagerly: their fused kernels never reach the dispatcher."""
    with ExitStack() as stack:
        # Nothing can be compiled before dynamo is imported, and importing it takes seconds.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


_PLAIN = (bool, int, float, complex, str, bytes, type(None), range, Enum, PurePath, np.generic, torch.dtype)
# From a layer to the helpers that it holds. Beyond lie loggers, threads and the rest of the program.
_DEEPEST = 5


def _contents(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return (
            b"" if array.dtype.hasobject or not array.size else np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        )
    if array.is_meta or array.is_nested:
        return b""
    plain = array.detach().dequantize() if array.is_quantized else array.detach().to_dense()
    return plain.resolve_conj().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()


def _is_users(value: Any) -> bool:
    return isinstance(value, FunctionType) and is_users(Path(value.__code__.co_filename))


def _of_users_classes(kind: type) -> list[Any]:
    """The methods and shared values that the user's code gives to a class."""
    bases = (each for each in kind.__mro__ if not each.__module__.startswith(("builtins", "torch.")))
    own = (vars(each) for each in bases if any(map(_is_users, vars(each).values())))
    return [value for each in own for name, value in each.items() if not name.startswith("__") or _is_users(value)]


def _members(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        # Hooks are kept under running numbers.
        return [each for key, item in value.items() for each in ([item] if callable(item) else [key, item])]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(repr(member) for member in value if isinstance(member, _PLAIN))
    if isinstance(value, FunctionType):
        filled = [cell.cell_contents for cell in value.__closure__ or () if not repr(cell).endswith(": empty>")]
        names = value.__code__.co_names if _is_users(value) else ()
        return [value.__qualname__, value.__defaults__, *filled, *map(value.__globals__.get, names)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, torch.jit.ScriptModule):
        constants = value.code_with_constants if hasattr(value, "code") else None
        return [value.state_dict(), *([constants[0], constants[1].const_mapping] if constants else [])]
    if isinstance(value, type | ModuleType | MethodType) or type(value).__module__ in ("logging", "threading"):
        return []
    packed = quantised_weights(value) if isinstance(value, nn.Module) else ()
    return [getattr(value, "__dict__", None), *packed, *_of_users_classes(type(value))]


def _walk(value: Any, members: Callable[[Any], list[Any]], seen: dict[int, Any], depth: int = 0) -> Iterator[Any]:
    """The value and all that it holds, with each object once."""
    if isinstance(value, _PLAIN):
        yield value
    elif id(value) not in seen and (depth < _DEEPEST or isinstance(value, Tensor | nn.Module)):
        seen[id(value)] = value
        yield value
        for member in () if isinstance(value, Tensor | np.ndarray) else members(value):
            yield from _walk(member, members, seen, 0 if isinstance(value, nn.Module) else depth + 1)


def identity_of(*values: Any) -> str:
    """A digest of modules and other values. It changes with whatever a factory read into them, by whatever means."""
    digest = hashlib.sha256()
    for value in _walk(values, _members, {}):
        digest.update((ascii(value) if isinstance(value, _PLAIN) else type(value).__qualname__).encode())
        if isinstance(value, Tensor | np.ndarray):
            digest.update(f"{value.dtype} {getattr(value, 'is_nested', False) or tuple(value.shape)}".encode())
            digest.update(_contents(value))
    return digest.hexdigest()[:16]


def _members_in_memory(value: Any) -> list[Any]:
    """List a value's members, unless it is a scripted or quantised layer, which would copy its weights to show them."""
    makes_copies = isinstance(value, torch.jit.ScriptModule) or (
        isinstance(value, nn.Module) and quantised_weights(value)
    )
    return [] if makes_copies else _members(value)


def other_array_bytes(call: Call) -> int:
    """The size of the arrays and tensors that a module can reach, beside its own tensors and its inputs."""

    def memory(array: Any) -> tuple[int, int]:
        if isinstance(array, np.ndarray):
            whole = array.base if isinstance(array.base, np.ndarray) else array
            return whole.ctypes.data, 0 if isinstance(whole, np.memmap) else whole.nbytes
        is_plain = type(array) in (Tensor, nn.Parameter) and array.layout == torch.strided and array.is_cpu
        return (array.untyped_storage().data_ptr(), array.untyped_storage().nbytes()) if is_plain else (0, 0)

    arrays = (each for each in _walk(call.module, _members_in_memory, {}) if isinstance(each, Tensor | np.ndarray))
    known = dict(map(memory, [*tensors_of(call.module), *call.tensors()]))
    return sum(size for address, size in dict(map(memory, arrays)).items() if address not in known)
