"""A linear layer with the size and the macs of a quantised one. It has no values, and runs only on shapes."""

from math import prod
from typing import Any, Literal

import torch
from torch import Tensor, nn

PRODUCT = "framecost::quantised_product"
# What a method's kernel holds while it runs: the weight in the input's type, the input in 8 bits, or that and the sums
# as 32-bit integers.
Scratch = Literal["dequantised weight", "8-bit input", "8-bit input and integer sums"]
_INT32_BYTES = 4


@torch.library.custom_op(PRODUCT, mutates_args=())
def _product(features: Tensor, weight: Tensor, width: int, scratch_bytes: int) -> Tensor:
    """Multiply by a packed weight, for a last axis of `width`. The estimate of memory reads `scratch_bytes`."""
    raise NotImplementedError("A layer that was built from a quantization_config has no values.")


def _product_shape(features: Tensor, weight: Tensor, width: int, scratch_bytes: int) -> Tensor:
    return features.new_empty(*features.shape[:-1], width)


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, weight, _, _ = inputs
    ctx.save_for_backward(weight)
    ctx.input_width = features.shape[-1]


def _input_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
    """A quantised weight is frozen, so only the input gets a gradient. For that the weight is dequantised."""
    dequantised_bytes = ctx.input_width * gradient.shape[-1] * gradient.element_size()
    return _product(gradient, *ctx.saved_tensors, ctx.input_width, dequantised_bytes), None, None, None


_product.register_fake(_product_shape)
_product.register_autograd(_input_gradient, setup_context=_keep_for_backward)


class QuantisedLinear(nn.Module):
    """Takes the place of `layer`. Its `weight` has the `stored_bytes` of the packed values and their scales."""

    def __init__(self, layer: nn.Linear, stored_bytes: int, scratch: Scratch) -> None:
        super().__init__()
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.weight = nn.Parameter(torch.empty(stored_bytes, dtype=torch.uint8), requires_grad=False)
        self.bias = None if layer.bias is None else layer.bias.requires_grad_(False)
        self._scratch = scratch

    def _scratch_bytes(self, features: Tensor) -> int:
        if self._scratch == "dequantised weight":
            return self.in_features * self.out_features * features.element_size()
        if self._scratch == "8-bit input":
            return features.numel()
        return features.numel() + prod(features.shape[:-1]) * self.out_features * _INT32_BYTES

    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = _product(features, self.weight, self.out_features, self._scratch_bytes(features))
        return output if self.bias is None else output.add_(self.bias)
