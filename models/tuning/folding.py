"""Fold batch norms into the layers before them, and a residual block's sum and activation into its last one."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from framecost.models.backbones.resnet import Block
from framecost.models.parts.shifts import FusedShift, InPlaceShift, TemporalShift
from framecost.models.tuning.packed import PackedConv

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


class FusedBlock(Block):
    """Every activation rides on its convolution, and the last convolution adds itself to the shortcut in place."""

    def finish(self, branch: Tensor, x: Tensor) -> Tensor:
        shortcut = x if self.downsample is None else self.downsample(x)
        result: Tensor = self.conv3(self.conv2(branch), shortcut) if self.bottleneck else self.conv2(branch, shortcut)
        return result


def _numbers(block: Block) -> str:
    return "123" if block.bottleneck else "12"


def convolutions_of(block: Block) -> list[Any]:
    return [getattr(block, f"conv{number}") for number in _numbers(block)]


def fold_block(block: Block) -> int:
    """Fold a block's batch norms, and return how many."""
    folded = [n for n in _numbers(block) if fold(getattr(block, f"conv{n}"), getattr(block, f"bn{n}"))]
    for number in folded:
        setattr(block, f"bn{number}", nn.Identity())
    return len(folded)


def fuse_block(block: Block) -> bool:
    folded = all(type(getattr(block, f"bn{number}")) is nn.Identity for number in _numbers(block))
    if not folded or not all(isinstance(conv, PackedConv) for conv in convolutions_of(block)):
        return False
    for conv in convolutions_of(block):
        conv.activation = "relu"
    block.__class__ = FusedBlock
    return True


def choose_shift(block: Block) -> str | None:
    """Give a block the shift that suits its kernels. The fused shift needs strided matrix products, which oneDNN's
    kernels do not take. Beside those it is faster to move the shifted channels and keep the kernel."""
    shift = block.temporal
    if not isinstance(shift, TemporalShift):
        return None
    fused = block.bottleneck and not isinstance(block.conv1, PackedConv)
    shift.__class__ = FusedShift if fused else InPlaceShift
    return "fused" if fused else "in-place"
