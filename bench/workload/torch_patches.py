"""Every place where the harness replaces a part of torch for a while, each with the reason why no hook would do.

A patch holds for the whole process until its `with` block ends.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

Function = Callable[..., Any]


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
def cuda_autocast_on_cpu() -> Iterator[None]:
    """Let a model's own `torch.autocast("cuda")` act on the CPU. Without a GPU, torch would switch it off."""
    plain_init = torch.autocast.__init__

    def init(context: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        plain_init(context, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    def on_the_cpu(method: Function) -> Function:
        """Wrap a method of autocast, so that a context for CUDA acts on the CPU while the method runs.

        This is for a context that was made before `__init__` was patched, such as one that decorates a function.
        """

        def with_cpu_device(context: Any, *args: Any) -> Any:
            with patch.object(context, "device", "cpu" if context.device == "cuda" else context.device):
                return method(context, *args)

        return with_cpu_device

    enter = on_the_cpu(torch.autocast.__enter__)
    leave = on_the_cpu(torch.autocast.__exit__)
    with patch.multiple(torch.autocast, __init__=init, __enter__=enter, __exit__=leave):
        yield
