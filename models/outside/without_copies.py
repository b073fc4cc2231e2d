"""Run a temporal block on a backbone's memory as it lies, viewed in the shape that the block takes.

The block does the same work as on a rearranged copy, on values in the wrong places. That is good only for measuring.
"""

from collections.abc import Callable
from math import prod

import torch
from torch import Tensor

Layer = Callable[[Tensor], Tensor]


def _axes_in_memory(x: Tensor) -> list[int]:
    """The tensor's axes from the outermost in memory to the innermost."""
    strides = x.stride()
    return sorted(range(x.dim()), key=lambda axis: -strides[axis])


def _memory_of(x: Tensor) -> Tensor:
    """The tensor with its axes in their order in memory, and so contiguous. Only one with gaps is copied."""
    return x if x.is_contiguous() else x.permute(_axes_in_memory(x)).contiguous()


def _in_shape(memory: Tensor, shape: tuple[int, ...]) -> Tensor:
    """View a contiguous tensor in a shape. Autograd does not tie the view to its base, so a block may change it."""
    if not memory.requires_grad:
        return memory.view(shape)
    view: Tensor = torch.ops.aten._unsafe_view(memory, shape)
    return view


def on_all_values(block: Layer, shape: tuple[int, ...], x: Tensor) -> Tensor:
    """Run the block on the input's memory, and return a tensor with the input's shape and strides."""
    memory = _memory_of(x)
    result = _memory_of(block(_in_shape(memory, shape))).view_as(memory)
    if memory is x:
        return result
    axes = _axes_in_memory(x)
    return result.permute([axes.index(axis) for axis in range(x.dim())])


def on_first_values(block: Layer, shape: tuple[int, ...], tokens: Tensor) -> Tensor:
    """Run the block on as many values as `shape` holds, which are as many as the tokens have without class tokens."""
    memory = tokens.reshape(-1)
    given = _in_shape(memory[: prod(shape)], shape)
    history = given.grad_fn
    result = block(given)
    is_untouched = result is given and result.grad_fn is history
    # The result has no room for the class tokens, so the input goes on in its place. But a backward pass would
    # skip a block whose result is not used, and so training keeps this one copy.
    if result.requires_grad and not is_untouched:
        return torch.cat([_memory_of(result).view(-1), memory[prod(shape) :]]).view_as(tokens)
    return tokens
