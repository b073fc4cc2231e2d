"""Every place where the harness replaces a part of torch for a while, each with the reason why no hook would do.

A patch holds for the whole process until its `with` block ends. Only `_note_requested_autocast` is never undone.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from framecost.errors import UnsupportedError

Function = Callable[..., Any]
# An autocast context has this attribute if it was made after this module was imported.
_REQUESTED = "_framecost_requested"


@contextmanager
def replacing_forwards(forwards: Mapping[type[nn.Module], Function]) -> Iterator[None]:
    """Give each of these classes another `forward`.

    A hook cannot run in place of `forward`, and it misses a direct call of `layer.forward()`.
    """
    with ExitStack() as patches:
        for layer_type, forward in forwards.items():
            patches.enter_context(patch.object(layer_type, "forward", forward))
        yield


@contextmanager
def replacing_module_init(init: Function) -> Iterator[None]:
    """Replace `nn.Module.__init__`. torch has a hook for a layer's registration in its parent, but not its creation."""
    with patch.object(nn.Module, "__init__", init):
        yield


@contextmanager
def replacing_from_numpy(from_numpy: Function) -> Iterator[None]:
    """Replace `torch.from_numpy`, which torch does not show to a `TorchFunctionMode`."""
    with patch.object(torch, "from_numpy", from_numpy):
        yield


@contextmanager
def replacing_tolist(tolist: Function) -> Iterator[None]:
    """Replace `Tensor.tolist`.

    That method bypasses torch's dispatcher, so a `TorchDispatchMode` does not see it. A `TorchFunctionMode` would, but
    under such a mode nn.MultiheadAttention stops using its fused kernel, which would change what is being observed.
    """
    with patch.object(Tensor, "tolist", tolist):
        yield


@contextmanager
def replacing_uniform(uniform: Function) -> Iterator[None]:
    """Replace `Tensor.uniform_`, with which layers draw their initial weights.

    A `TorchFunctionMode` does not see the call inside `nn.init.kaiming_uniform_`. A `TorchDispatchMode` would see it,
    but would slow down the building of a model, by running Python code for every operator.
    """
    with patch.object(Tensor, "uniform_", uniform):
        yield


@contextmanager
def replacing_tensor_properties(wrappers: Mapping[str, Callable[[Function], property]]) -> Iterator[None]:
    """Replace properties of tensors, such as `device`. Each wrapper is given the function that reads the real one.

    A `TorchFunctionMode` does not see a fake tensor's `device`, and cannot tell whose code asks.
    """
    with ExitStack() as patches:
        for name, wrap in wrappers.items():
            owners = (FakeTensor, Tensor) if name in vars(FakeTensor) else (Tensor,)
            for owner in owners:
                patches.enter_context(patch.object(owner, name, wrap(getattr(owner, name).__get__)))
        yield


@contextmanager
def replacing_cuda_functions(functions: Mapping[str, Any]) -> Iterator[None]:
    """Replace functions of `torch.cuda`, such as `is_available`. They take no tensor, so no mode sees them."""
    with patch.multiple(torch.cuda, **functions):
        yield


@contextmanager
def replacing_flex_attention(**parts: Any) -> Iterator[None]:
    """Replace globals of torch's module for flex_attention. No mode is shown the call that makes a block mask."""
    with patch.multiple("torch.nn.attention.flex_attention", **parts):
        yield


@contextmanager
def replacing_named_devices(replace: Callable[[Any], Any]) -> Iterator[None]:
    """Replace the device that is given to `torch.Generator` or as `torch.load`'s map_location. No mode sees those."""
    plain_generator = torch.Generator
    plain_restore: Function = torch.serialization.default_restore_location

    class GeneratorType(type):
        """The type of a class that makes and recognises torch's own generators."""

        def __call__(cls, device: Any = "cpu") -> Any:
            return plain_generator(replace(device))

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, plain_generator)

    def restore(storage: Any, location: str) -> Any:
        return plain_restore(storage, replace(location))

    with (
        patch.object(torch, "Generator", GeneratorType("Generator", (), {})),
        patch.object(torch.serialization, "default_restore_location", restore),
    ):
        yield


@contextmanager
def entering_in_backward(mode: AbstractContextManager[Any]) -> Iterator[None]:
    """Keep a `TorchFunctionMode` on in backward passes. torch leaves a mode while the mode handles `backward()`."""
    plain_run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return plain_run(*args, **kwargs)

    with patch.object(torch.autograd, "_engine_run_backward", run):
        yield


@contextmanager
def replacing_fast_path(functions: Mapping[str, Any]) -> Iterator[None]:
    """Replace the functions in `torch` that its transformer layers call on their fast path.

    Under inference_mode, a dispatch mode would see those operators before any kernel that replaces them.
    """

    def has_subclass(tensors: Any) -> bool:
        # The layers leave their fast path for a subclass of Tensor. torch's own test is also true under our modes.
        plain_types = (Tensor, nn.Parameter, FakeTensor)
        return any(isinstance(tensor, Tensor) and type(tensor) not in plain_types for tensor in tensors)

    with (
        patch.multiple(torch, **functions),
        patch.object(torch.overrides, "has_torch_function", has_subclass),
        # nn.TransformerEncoder calls this on its nested tensor, for which a plain one stands in.
        patch.object(Tensor, "to_padded_tensor", lambda tensor, *args: tensor.clone()),
    ):
        yield


def _note_requested_autocast() -> None:
    """Make each new autocast context remember whether it was asked to be on.

    Without a GPU, torch switches a context for CUDA off as it is made, and keeps no trace of the request. One that
    decorates a function is made when the user's file is imported, so this patch must always be in place.
    """
    plain_init = torch.autocast.__init__

    @wraps(plain_init)
    def init(self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None) -> None:
        lacks_gpu = enabled and device_type == "cuda" and not torch.cuda.is_available()
        if lacks_gpu:
            # torch's own warning would name a line of this function, and not the user's.
            warnings.warn("There is no GPU, so this autocast acts only in estimates for one.", stacklevel=2)
        plain_init(self, device_type, dtype, enabled and not lacks_gpu, cache_enabled)
        setattr(self, _REQUESTED, enabled)

    patch.object(torch.autocast, "__init__", init).start()


_note_requested_autocast()


def _was_requested(context: Any) -> bool:
    """Whether an autocast context would be on if this machine had a GPU."""
    if hasattr(context, _REQUESTED):
        return bool(getattr(context, _REQUESTED))
    if context.device == "cuda" and not torch.cuda.is_available():
        raise UnsupportedError(
            "Without a GPU, torch forgets whether a CUDA autocast that decorates a function was enabled. "
            "Use `with torch.autocast(...)`, or move the model to a file that is imported."
        )
    return bool(context._enabled)


def _copy_autocast_state(source: str) -> None:
    """Give the CPU's autocast the state of CUDA's, or the other way round."""
    if target := {"cpu": "cuda", "cuda": "cpu"}.get(source):
        torch.set_autocast_enabled(target, torch.is_autocast_enabled(source))
        torch.set_autocast_dtype(target, torch.get_autocast_dtype(source))


@contextmanager
def cuda_autocast_on_cpu() -> Iterator[None]:
    """Make the autocasts of CUDA and of the CPU one, so that a model's own `torch.autocast("cuda")` acts on the CPU.

    The default dtype is then CUDA's, and `torch.is_autocast_enabled()` is true under either.
    """
    plain_enter = torch.autocast.__enter__
    plain_exit = torch.autocast.__exit__

    def enter(context: Any) -> Any:
        with patch.object(context, "_enabled", _was_requested(context)):
            entered = plain_enter(context)  # type: ignore[no-untyped-call]
        _copy_autocast_state(context.device)
        return entered

    def leave(context: Any, *exception: Any) -> Any:
        result = plain_exit(context, *exception)
        _copy_autocast_state(context.device)
        return result

    with ExitStack() as undo:
        undo.callback(torch.set_autocast_enabled, "cpu", torch.is_autocast_enabled("cpu"))
        undo.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
        _copy_autocast_state("cuda")
        undo.enter_context(patch.multiple(torch.autocast, __enter__=enter, __exit__=leave))
        yield


@contextmanager
def running_autograd_code_under(mode: TorchFunctionMode) -> Iterator[None]:
    """Show a mode the hooks for saved tensors, and the backward methods of custom autograd functions.

    torch calls those from inside other functions, and switches a mode off while the mode handles a function.
    """

    def under_mode(function: Function) -> Function:
        def call(*args: Any) -> Any:
            with nullcontext() if mode in _get_current_function_mode_stack() else mode:
                return function(*args)

        return call

    plain_push = torch._C._autograd._push_saved_tensors_default_hooks

    def push(pack: Function, unpack: Function) -> None:
        plain_push(under_mode(pack), under_mode(unpack))

    with (
        patch.object(torch._C._autograd, "_push_saved_tensors_default_hooks", push),
        patch.object(BackwardCFunction, "apply", under_mode(BackwardCFunction.apply)),
    ):
        yield
