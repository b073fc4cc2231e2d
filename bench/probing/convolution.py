"""Float64 convolutions on tiny frames, which are most of a probe's work and which torch's own kernel is slow at."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

# Past this, the windows' copy costs more than torch's kernel loses.
_MOST_WINDOW_ELEMENTS = 4_000_000


def _depthwise(x: Tensor, taps: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    """A sum over the taps, where torch would run one convolution for each channel."""
    windows = nn.functional.pad(x, [pad for pad in reversed(padding) for _ in range(2)])
    for axis, step in enumerate(stride):
        windows = windows.unfold(axis + 2, taps.shape[axis + 2], step)
    by_channel = (-1, *[1] * len(stride))
    total = x.new_zeros(windows.shape[: x.dim()])
    for tap in product(*map(range, taps.shape[2:])):
        at: Any = (..., *tap)
        total.addcmul_(windows[at], taps[at].view(by_channel))
    return total if bias is None else total + bias.view(by_channel)


class Convolutions:
    """Runs aten::convolution as one matrix product. Each parameter is rearranged once, and kept with this object."""

    def __init__(self) -> None:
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
        axes, taps, padding = x.dim() - 2, weight, list(padding)
        ordinary = not transposed and len(padding) == len(stride) == axes and set(dilation) == {1}
        for axis, pad in enumerate(padding) if ordinary else ():
            # Along an axis of length 1, all taps but the centre meet zeros.
            if x.shape[axis + 2] == 1 and weight.shape[axis + 2] == 2 * pad + 1:
                taps, padding[axis] = taps.narrow(axis + 2, pad, 1), 0
        fits = all(x.shape[axis + 2] + 2 * pad >= taps.shape[axis + 2] for axis, pad in enumerate(padding))
        small = 0 < x.numel() * taps.shape[2:].numel() <= _MOST_WINDOW_ELEMENTS * torch.Size(stride).numel()
        if ordinary and fits and 1 < groups == x.shape[1] == len(taps):
            return _depthwise(x, taps, bias, stride, padding)
        if not (ordinary and fits and small and x.shape[1] == taps.shape[1] and groups == 1):
            return torch.convolution(x, taps, bias, stride, padding, dilation, transposed, output_padding, groups)

        # With the channels last, a window is copied in long runs.
        windows = nn.functional.pad(x.movedim(1, -1), [0, 0, *(pad for pad in reversed(padding) for _ in range(2))])
        for axis in range(axes):
            windows = windows.unfold(axis + 1, taps.shape[axis + 2], stride[axis])
        rows = windows.movedim(axes + 1, -1).flatten(0, axes).flatten(1)
        # With few rows, BLAS is up to twice as fast in this order as in the other.
        result = rows @ self._matrix(weight, taps).T
        if bias is not None:
            result += bias
        return result.unflatten(0, windows.shape[: axes + 1]).movedim(-1, 1).contiguous()

    def _matrix(self, weight: Tensor, taps: Tensor) -> Tensor:
        if not isinstance(weight, nn.Parameter):
            return taps.movedim(1, -1).flatten(1)
        key = (weight.data_ptr(), weight._version, taps.shape, taps.stride())
        if key not in self._matrices:
            # Holding the data keeps its address from being used again.
            self._matrices[key] = weight.data, taps.movedim(1, -1).flatten(1)
        return self._matrices[key][1]
