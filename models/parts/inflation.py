"""Turn a 2D network into a 3D one with the same weights (Carreira and Zisserman, 2017)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn


class Extent(NamedTuple):
    """What a layer does along time. Padding defaults to half the kernel."""

    kernel: int = 1
    stride: int = 1
    padding: int | None = None


def inflate(network: nn.Module, extents: Mapping[str, Extent]) -> None:
    """Give every 2D layer a time axis, in place. Layers not in `extents` stay frame-wise."""
    for name, layer in list(network.named_modules()):
        inflated = _inflated(layer, extents.get(name, Extent()))
        if inflated is not layer:
            network.set_submodule(name, inflated.train(layer.training))


def spatial_convolutions(network: nn.Module) -> list[str]:
    """The convolutions wider than 1 x 1, from the input on."""
    layers = network.named_modules()
    return [name for name, layer in layers if isinstance(layer, nn.Conv2d) and layer.kernel_size != (1, 1)]


def _inflated(layer: nn.Module, extent: Extent) -> nn.Module:
    if isinstance(layer, nn.Conv2d):
        conv = nn.Conv3d(
            layer.in_channels, layer.out_channels, *_geometry(layer, extent),
            groups=layer.groups, bias=False, device="meta",
        )  # fmt: skip
        # Dividing by the kernel's length keeps the response to a still video.
        weight = layer.weight.detach().unsqueeze(2).expand(conv.weight.shape) / extent.kernel
        conv.weight, conv.bias = nn.Parameter(weight.contiguous()), layer.bias
        return conv
    if isinstance(layer, nn.BatchNorm2d):
        norm = nn.BatchNorm3d(layer.num_features, layer.eps, layer.momentum)
        norm.load_state_dict(layer.state_dict(), assign=True)
        return norm
    if isinstance(layer, nn.MaxPool2d):
        return nn.MaxPool3d(*_geometry(layer, extent), ceil_mode=layer.ceil_mode)
    if isinstance(layer, nn.AdaptiveAvgPool2d):
        return nn.AdaptiveAvgPool3d(1)
    return layer


def _geometry(layer: nn.Conv2d | nn.MaxPool2d, extent: Extent) -> tuple[Any, Any, Any]:
    """Kernel, stride and padding, with time in front."""

    def with_time(time: int, space: Any) -> tuple[int, ...]:
        return (time, space, space) if isinstance(space, int) else (time, *space)

    padding = extent.kernel // 2 if extent.padding is None else extent.padding
    return (
        with_time(extent.kernel, layer.kernel_size),
        with_time(extent.stride, layer.stride),
        with_time(padding, layer.padding),
    )
