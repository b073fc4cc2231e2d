"""Fold a batch norm into the layer before it."""

from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

# Exact classes, as a subclass may do more: timm's batch norms hold an activation.
_NORMS = {nn.Conv1d: nn.BatchNorm1d, nn.Conv2d: nn.BatchNorm2d, nn.Conv3d: nn.BatchNorm3d}


def fold(layer: Any, norm: Any) -> bool:
    """Fold a batch norm into the layer before it. If this returns True, the caller must remove `norm`."""
    if type(norm) is not _NORMS.get(type(layer)) or norm.running_var is None:
        return False
    # In float32 or better, since a half-precision scale would cost accuracy for nothing.
    dtype, wide = layer.weight.dtype, torch.promote_types(layer.weight.dtype, torch.float32)
    given = (layer.weight, layer.bias, norm.running_mean, norm.running_var, norm.weight, norm.bias)
    widened: list[Any] = [tensor if tensor is None else tensor.to(wide) for tensor in given]
    weight, bias, mean, variance, scale, offset = widened
    folded = fuse_conv_bn_weights(weight, bias, mean, variance, norm.eps, scale, offset)
    layer.weight, layer.bias = (nn.Parameter(tensor.to(dtype), requires_grad=False) for tensor in folded)
    return True
