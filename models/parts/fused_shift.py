"""A temporal shift folded into the 1 x 1 convolution after it, so that nothing moves."""

from typing import Any

import torch
from torch import Tensor, nn

from framecost.models.parts.shifts import TemporalShift, frames_of, is_being_recorded


def _is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and x.is_contiguous(memory_format=torch.channels_last)


def _product(weight: Tensor, x: Tensor, bias: Tensor | None, *, channels_last: bool) -> Tensor:
    """The 1 x 1 convolution of some channels of `x`, which are a strided view."""
    frames, _, height, width = x.shape
    if channels_last:
        rows = x.permute(0, 2, 3, 1).flatten(0, 2)
        product = rows @ weight.T if bias is None else torch.addmm(bias, rows, weight.T)
        return product.view(frames, height, width, -1).permute(0, 3, 1, 2)
    factors = weight.expand(frames, -1, -1), x.flatten(2)
    product = torch.bmm(*factors) if bias is None else torch.baddbmm(bias[:, None], *factors)
    return product.view(frames, -1, height, width)


def _add_product(total: Tensor, weight: Tensor, x: Tensor, *, channels_last: bool) -> None:
    # Under autocast the product has another dtype, and an in-place operator does not cast.
    weight, x = weight.to(total.dtype), x.to(total.dtype)
    # view(), as a reshape that copied would lose the sum without a word.
    if channels_last:
        total.permute(0, 2, 3, 1).view(-1, total.shape[1]).addmm_(x.permute(0, 2, 3, 1).flatten(0, 2), weight.T)
    else:
        total.view(*total.shape[:2], -1).baddbmm_(weight.expand(len(x), -1, -1), x.flatten(2))


class FusedShift(TemporalShift):
    """A 1 x 1 convolution is a sum over groups of channels, so each shifted group is read from its own frame."""

    def forward(self, x: Tensor, frames: int, conv: Any) -> Tensor:
        if is_being_recorded():
            return super().forward(x, frames, conv)
        moves, moved = self.moves(x.shape[1])
        weight, channels_last = conv.weight.flatten(1), _is_channels_last(x)
        total = _product(weight[:, moved:], x[:, moved:], conv.bias, channels_last=channels_last)
        # Clip by clip, so that no frame reads another clip's.
        for start in range(0, len(x), frames) if frames > 1 else ():
            clip = slice(start, start + frames)
            for channels, offset in moves:
                written, read, _ = frames_of(offset)
                _add_product(
                    total[clip][written], weight[:, channels], x[clip][read, channels], channels_last=channels_last
                )
        return total

    def _convolve_with(self, earlier: Tensor, x: Tensor, kept: Tensor, conv: Any) -> Tensor:
        if is_being_recorded():
            return super()._convolve_with(earlier, x, kept, conv)
        weight, moved, channels_last = conv.weight.flatten(1), kept.shape[1], _is_channels_last(x)
        total = _product(weight[:, moved:], x[:, moved:], conv.bias, channels_last=channels_last)
        _add_product(total, weight[:, :moved], earlier, channels_last=channels_last)
        return total

    def plain_macs(self, x: Tensor, frames: int, conv: nn.Conv2d) -> int:
        """The plain convolution's macs. This one skips the zeros at a clip's ends, which count like any padding."""
        return x.numel() * conv.out_channels
