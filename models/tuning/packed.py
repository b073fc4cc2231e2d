"""Layers that call oneDNN directly: weights stay in its layout, and an activation or a sum rides on the kernel.

The operators are those that torch's own compiler emits.
"""

from collections.abc import Callable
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
    """The size of the second copies of the weights."""
    return sum(layer.weight.nbytes for layer in module.modules() if isinstance(layer, Packed) and layer._packed)
