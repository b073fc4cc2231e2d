"""What `--optimize` and `--mode` make of a plain call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from framecost.bench.call import Call
from framecost.bench.structures import tensors_in
from framecost.errors import InputError, UnsupportedError

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# The largest difference from the plain output, as a share of its largest value.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}
_TF32_TOLERANCE = 1e-2
# Small enough that many steps leave the weights, and so the timing, much as they were.
_LEARNING_RATE = 1e-6


def to_channels_last(module: nn.Module) -> None:
    """A convolution with such weights keeps its output, and so the layers after it, in that format."""
    for layer in module.modules():
        if isinstance(layer, nn.modules.conv._ConvNd) and layer.weight.dim() in _CHANNELS_LAST:
            layer.weight.data = layer.weight.data.to(memory_format=_CHANNELS_LAST[layer.weight.dim()])


def require_same_output(plain: Any, optimised: Any, name: str) -> None:
    for expected, got in zip(tensors_in(plain), tensors_in(optimised), strict=True):
        if not expected.is_floating_point() or not expected.numel():
            continue
        tolerance = max(_TOLERANCES.get(expected.dtype, 1e-3), _TF32_TOLERANCE if expected.is_cuda else 0)
        scale = expected.nan_to_num(0, 0, 0).abs().max().item()
        if got.shape != expected.shape or not torch.allclose(got, expected, 0, tolerance * scale, equal_nan=True):
            raise InputError(f"With --optimize {name} the output differs from the plain model's, so it was not timed.")


def loss_of(output: Any) -> Tensor:
    """The mean square of the outputs: it suits any model, and costs next to nothing."""
    terms = [tensor.float().square().mean() for tensor in tensors_in(output) if tensor.requires_grad]
    if not terms:
        raise UnsupportedError("No output has a gradient, so there is nothing to train. Use --mode inference.")
    return sum(terms[1:], terms[0])


def training_step(call: Call) -> Callable[[], None]:
    """Forward, backward, and a step of SGD with momentum."""
    call.module.train()
    optimiser = torch.optim.SGD(call.module.parameters(), _LEARNING_RATE, momentum=0.9)

    def step() -> None:
        with torch.enable_grad():
            loss_of(call()).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step
