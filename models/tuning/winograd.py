"""3 x 3 convolutions by Winograd's F(4, 3) (Lavin and Gray, 2016): 36 multiplications for a 4 x 4 tile, not 144."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from framecost.models.tuning.packed import PackedConv2d

_TILE, _POINTS = 4, (0, 1, -1, 2, -2)
_SIDE = len(_POINTS) + 1
# Measured: below these, moving the tiles about costs more than the multiplications that it saves.
_FEWEST_CHANNELS, _LEAST_WORK = 128, 6e6


def _evaluation(coefficients: int) -> Tensor:
    """Takes a polynomial to its values at the points, and at infinity."""
    rows = [[point**power for power in range(coefficients)] for point in _POINTS]
    return torch.tensor([*rows, [0] * (coefficients - 1) + [1]], dtype=torch.float64, device="cpu")


@cache
def _transforms() -> tuple[Tensor, ...]:
    """For flattened tiles of the input, the kernel and the output: the transpose of a product by interpolation."""
    along_one_axis = (_evaluation(_SIDE).inverse().T, _evaluation(3), _evaluation(_TILE).T)
    return tuple(torch.kron(matrix.contiguous(), matrix.contiguous()).float() for matrix in along_one_axis)


def _tiles_of(shape: torch.Size) -> tuple[int, int, int]:
    return shape[0], -(-shape[2] // _TILE), -(-shape[3] // _TILE)


class WinogradConv(PackedConv2d):
    def _pack(self, x: Tensor) -> Any:
        """One 1 x 1 convolution for each of a tile's positions."""
        kernels = (self.weight.detach().flatten(2) @ _transforms()[1].T).permute(2, 0, 1).flatten(0, 1)
        shape = [1, _SIDE**2 * self.in_channels, 1, torch.Size(_tiles_of(x.shape)).numel()]
        grouped = kernels[..., None, None].contiguous()
        return torch.ops.mkldnn._reorder_convolution_weight(grouped, [0, 0], [1, 1], [1, 1], _SIDE**2, shape)

    def _run(self, x: Tensor, onto: Tensor | None) -> Tensor:
        (images, down, across), (height, width), (inward, _, outward) = _tiles_of(x.shape), x.shape[2:], _transforms()
        count = images * down * across
        padding = (0, 0, 1, _TILE * across + 1 - width, 1, _TILE * down + 1 - height)
        tiles = nn.functional.pad(x.permute(0, 2, 3, 1), padding).unfold(1, _SIDE, _TILE).unfold(2, _SIDE, _TILE)
        values = torch.bmm(inward.expand(count, -1, -1), tiles.movedim(3, 5).reshape(count, _SIDE**2, -1))
        products = torch.ops.mkldnn._convolution_pointwise.default(
            values.view(1, 1, count, -1).permute(0, 3, 1, 2), self._packed_for(x), None,
            [0, 0], [1, 1], [1, 1], _SIDE**2, "none", [], "",
        )  # fmt: skip
        tiles = torch.bmm(outward.expand(count, -1, -1), products.permute(0, 2, 3, 1).view(count, _SIDE**2, -1))
        whole = tiles.view(images, down, across, _TILE, _TILE, -1).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        result = whole[:, :height, :width].permute(0, 3, 1, 2)
        result = result if self.bias is None else result + self.bias[:, None, None]
        return self.activated(result if onto is None else result.add_(onto))

    def _takes(self, x: Tensor) -> bool:
        return x.dtype == torch.float32 and super()._takes(x)

    def packed_bytes(self) -> int:
        return super().packed_bytes() * _SIDE**2 // 9

    def plain_macs(self, x: Tensor, onto: Tensor | None = None) -> int:
        return x.numel() * self.out_channels * 9


def use_winograd(layer: nn.Module, shape: torch.Size | None) -> bool:
    """Switch a layer to Winograd's convolution, where it pays for inputs of `shape`."""
    if type(layer) is not PackedConv2d or shape is None or len(shape) != 4 or layer.weight.dtype != torch.float32:
        return False
    geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
    work = torch.Size(_tiles_of(shape)).numel() * layer.in_channels * layer.out_channels
    wide = min(layer.in_channels, layer.out_channels) >= _FEWEST_CHANNELS
    if geometry != ((3, 3), (1, 1), (1, 1), (1, 1), 1) or not wide or work < _LEAST_WORK:
        return False
    layer.__class__ = WinogradConv
    return True
