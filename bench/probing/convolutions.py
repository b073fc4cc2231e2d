"""Faster float64 convolutions for a probe. torch's own kernel for that type is slow on tiny frames.

A "window" is the part of the input that one position of the output reads.
`x` is the input, and `kernel` is the part of the convolution's weight that is used.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

# If the windows together have more elements than this, copying them takes longer than torch's own kernel does.
_MOST_WINDOW_ELEMENTS = 4_000_000


def _on_both_sides(padding: Sequence[int]) -> list[int]:
    """Write a convolution's padding as nn.functional.pad takes it: two numbers for each axis, the last axis first."""
    return [pad for pad in reversed(padding) for _ in range(2)]


def _depthwise(x: Tensor, kernel: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    """Convolve depthwise as a sum over the kernel's positions. torch would convolve each channel apart."""
    windows = nn.functional.pad(x, _on_both_sides(padding))
    # The kernel slides along the axes after the batch and the channels. Each `unfold` appends one axis of the kernel.
    for axis, step in enumerate(stride):
        windows = windows.unfold(axis + 2, kernel.shape[axis + 2], step)
    # A vector in this shape is broadcast along the channels.
    per_channel = (-1, *[1] * len(stride))
    total = x.new_zeros(windows.shape[: x.dim()])
    for position in product(*map(range, kernel.shape[2:])):
        index: Any = (..., *position)
        total.addcmul_(windows[index], kernel[index].view(per_channel))
    return total if bias is None else total + bias.view(per_channel)


class Convolutions:
    """Runs aten::convolution as one matrix product where it can. It is called with that operator's arguments."""

    def __init__(self) -> None:
        # Each parameter is rearranged into a matrix only once. An entry holds the parameter's data, and that matrix.
        self._matrices: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        transposed: bool,
        output_padding: Sequence[int],
        groups: int,
    ) -> Any:
        # The first two axes of `x` are the batch and the channels. The kernel slides along the others.
        sliding_axes = x.dim() - 2
        is_ordinary = not transposed and len(padding) == len(stride) == sliding_axes and set(dilation) == {1}
        if not is_ordinary:
            return torch.convolution(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups)

        kernel = weight
        padding = list(padding)
        for axis, pad in enumerate(padding):
            # Along an axis of length 1, only the kernel's centre meets the input. The rest meets the padding's zeros,
            # and can be dropped.
            if x.shape[axis + 2] == 1 and weight.shape[axis + 2] == 2 * pad + 1:
                kernel = kernel.narrow(axis + 2, pad, 1)
                padding[axis] = 0
        kernel_fits = all(x.shape[axis + 2] + 2 * pad >= kernel.shape[axis + 2] for axis, pad in enumerate(padding))
        # A depthwise convolution has one group for each input channel, and here also one for each output channel.
        if kernel_fits and 1 < groups == x.shape[1] == len(kernel):
            return _depthwise(x, kernel, bias, stride, padding)
        # The windows have about as many elements as the input's times the kernel's positions, divided by the strides.
        is_small = 0 < x.numel() * kernel.shape[2:].numel() <= _MOST_WINDOW_ELEMENTS * torch.Size(stride).numel()
        if not (kernel_fits and is_small and x.shape[1] == kernel.shape[1] and groups == 1):
            return torch.convolution(x, kernel, bias, stride, padding, dilation, transposed, output_padding, groups)

        # Each window becomes one row of a matrix. With the channels last, it is copied in long contiguous runs.
        windows = nn.functional.pad(x.movedim(1, -1), [0, 0, *_on_both_sides(padding)])
        for axis in range(sliding_axes):
            windows = windows.unfold(axis + 1, kernel.shape[axis + 2], stride[axis])
        # The axes are now (batch, *output positions, channels, *kernel positions). The channels move to the end.
        rows = windows.movedim(sliding_axes + 1, -1).flatten(0, sliding_axes).flatten(1)
        # With few rows, this matrix product is up to twice as fast as its transpose, which has `rows` on the right.
        result = rows @ self._matrix(weight, kernel).T
        if bias is not None:
            result += bias
        return result.unflatten(0, windows.shape[: sliding_axes + 1]).movedim(-1, 1).contiguous()

    def _matrix(self, weight: Tensor, kernel: Tensor) -> Tensor:
        """Rearrange `kernel`, the part of `weight` that is used, into a matrix with one row for each output channel."""
        if not isinstance(weight, nn.Parameter):
            return kernel.movedim(1, -1).flatten(1)
        # torch increments `_version` at each in-place write, so a changed weight gets a new matrix.
        key = (weight.data_ptr(), weight._version, kernel.shape, kernel.stride())
        if key not in self._matrices:
            # The key has the address of the weight's data. Keeping that data alive stops another tensor from getting
            # the same address.
            self._matrices[key] = weight.data, kernel.movedim(1, -1).flatten(1)
        _, matrix = self._matrices[key]
        return matrix
