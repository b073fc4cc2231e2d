"""Plain stacks of convolutions and fully connected layers, as networks were before ResNet."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import nn

from framecost.errors import UnsupportedError

Layers = OrderedDict[str, nn.Module]


def conv_relu(
    inputs: int, outputs: int, kernel: int, stride: int = 1, padding: int | None = None, groups: int = 1
) -> nn.Sequential:
    padding = kernel // 2 if padding is None else padding
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups)
    return nn.Sequential(OrderedDict(conv=conv, relu=nn.ReLU(inplace=True)))


def overlapping_pool() -> nn.Module:
    return nn.MaxPool2d(3, 2, ceil_mode=True)


def response_norm() -> nn.Module:
    return nn.LocalResponseNorm(5)


def flattening(make_layers: Callable[[], Layers], input_shape: Sequence[int]) -> tuple[nn.Sequential, int]:
    """The layers with a flattened output, and its length for one input."""
    with torch.device("meta"):
        try:
            width = nn.Sequential(make_layers()).eval()(torch.empty(1, *input_shape)).numel()
        except RuntimeError:
            shape = " x ".join(map(str, input_shape[1:]))
            raise UnsupportedError(
                f"Its pooling leaves nothing of a {shape} input. Raise --size or --frames."
            ) from None
    return nn.Sequential(make_layers() | {"flatten": nn.Flatten()}), width


def fully_connected(*widths: int, batch_norm: bool = False) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        layers.append(nn.Linear(inputs, outputs, bias=not batch_norm))
        if batch_norm:
            layers.append(nn.BatchNorm1d(outputs))
        layers.extend([nn.ReLU(inplace=True), nn.Dropout()])
    return layers


def convnet(
    make_layers: Callable[[], Layers], input_shape: Sequence[int], *hidden: int, batch_norm: bool = False
) -> nn.Sequential:
    convs, width = flattening(make_layers, input_shape)
    return nn.Sequential(OrderedDict(convs=convs, fc=fully_connected(width, *hidden, batch_norm=batch_norm)))
