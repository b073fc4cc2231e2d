"""Layers that call oneDNN directly: weights stay in its layout, and an activation or a sum rides on the kernel.

The operators are those that torch's own compiler emits.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from framecost.models.parts.shifts import is_being_recorded

Activation = Literal["none", "relu", "gelu"]
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu_,
    "gelu": nn.functional.gelu,
}
_TILE, _POINTS = 4, (0, 1, -1, 2, -2)
_SIDE = len(_POINTS) + 1
# Measured: below these, moving the tiles about costs more than the multiplications that it saves.
_FEWEST_CHANNELS, _LEAST_WORK = 128, 6e6


def can_pack(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available() or not weight.numel():
        return False
    bfloat16 = weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32 or bool(bfloat16)


class Packed(nn.Module):
    """Keeps the plain weight too, so that the layer can be saved, moved or traced like any other."""

    weight: Tensor
    activation: Activation = "none"
    # The weight's storage, a twin that shares its memory until either is written to, and the packed weight.
    _packed: tuple[Any, Tensor, Any] | None = None

    def _takes(self, x: Tensor) -> bool:
        plain = is_being_recorded() or isinstance(x, FakeTensor) or x.is_nested or torch.is_autocast_enabled("cpu")
        wants_gradients = torch.is_grad_enabled() and (x.requires_grad or self.weight.requires_grad)
        return (
            not plain
            and not wants_gradients
            and x.numel() > 0
            and x.dtype == self.weight.dtype
            and can_pack(self.weight)
            # Memory that torch does not own, or shares between processes, can change unseen.
            and (storage := self.weight.untyped_storage()).resizable()
            and not storage.is_shared()
        )

    def _packed_for(self, x: Tensor) -> Tensor:
        # A version number would miss a write through `.data` or NumPy, and any write ends the sharing.
        storage = self.weight.untyped_storage()
        is_shared = torch._C._is_cow_tensor(self.weight)  # type: ignore[attr-defined]
        if self._packed is None or self._packed[0] is not storage or not is_shared:
            self._packed = None
            new = self._pack(x)
            with _disable_current_modes():
                self._packed = storage, torch._lazy_clone(self.weight.detach()), new
        packed: Tensor = self._packed[2]
        return packed

    def _pack(self, x: Tensor) -> Any:
        raise NotImplementedError

    def packed_bytes(self) -> int:
        """The second copy of the weight."""
        return self.weight.nbytes if self._packed else 0

    def activated(self, result: Tensor) -> Tensor:
        return _ACTIVATIONS[self.activation](result)

    def _finishing(self) -> tuple[str, list[float], str]:
        return self.activation, [], "none" if self.activation == "gelu" else ""

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_packed": None}


class PackedConv(Packed, nn.modules.conv._ConvNd):
    def _geometry(self) -> tuple[Any, ...]:
        return self.padding, self.stride, self.dilation, self.groups

    def _pack(self, x: Tensor) -> Any:
        return torch.ops.mkldnn._reorder_convolution_weight(self.weight.detach(), *self._geometry(), x.shape)

    def forward(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """The result is added to `onto` before the activation, and may overwrite it."""
        if not self._takes(x) or x.dim() != self.weight.dim():
            result = self._conv_forward(x, self.weight, self.bias)
            return self.activated(result if onto is None else result + onto)
        return self._run(x, onto)

    def _run(self, x: Tensor, onto: Tensor | None) -> Tensor:
        operands = x, self._packed_for(x), self.bias, *self._geometry()
        if onto is None:
            result = torch.ops.mkldnn._convolution_pointwise.default(*operands, *self._finishing())
        else:
            result = torch.ops.mkldnn._convolution_pointwise_.binary(onto, *operands, "add", None, *self._finishing())
        return cast(Tensor, result)


class PackedConv2d(PackedConv, nn.Conv2d):
    pass


class PackedConv3d(PackedConv, nn.Conv3d):
    pass


class PackedLinear(Packed, nn.Linear):
    def _pack(self, x: Tensor) -> Any:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.detach(), x.numel() // x.shape[-1])

    def forward(self, x: Tensor) -> Tensor:
        if not self._takes(x) or x.dim() < 2 or x.shape[-1] != self.in_features:
            return self.activated(nn.functional.linear(x, self.weight, self.bias))
        result: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            x, self._packed_for(x), self.bias, *self._finishing()
        )
        return result


def pack(layer: nn.Module, *, convolutions: bool) -> bool:
    """Pack a layer's weight in place. Only torch's own classes qualify, as a subclass may compute anything."""
    kinds: dict[type, type] = {nn.Conv2d: PackedConv2d, nn.Conv3d: PackedConv3d} if convolutions else {}
    kind = (kinds | {nn.Linear: PackedLinear}).get(type(layer))
    usual_padding = getattr(layer, "padding_mode", "zeros") == "zeros" and not isinstance(
        getattr(layer, "padding", 0), str
    )
    if kind is None or not usual_padding or not isinstance(layer.weight, Tensor) or not can_pack(layer.weight):
        return False
    layer.__class__ = kind
    return True


def packed_bytes(module: nn.Module) -> int:
    return sum(layer.packed_bytes() for layer in module.modules() if isinstance(layer, Packed))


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
