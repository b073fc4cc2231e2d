"""The networks from before ResNet: plain stacks of convolutions and fully connected layers."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from framecost.errors import UnsupportedError
from framecost.models.approaches.fusion import LateFusion, slow_fusion_extents
from framecost.models.approaches.lstm import SECOND_LSTM_BIAS, recurrent_network
from framecost.models.entry import Publication
from framecost.models.layouts import Size, require_frames, sides
from framecost.models.parts.flow import TwoStream
from framecost.models.parts.framewise import Classifier, Framewise, MiddleFrame, Stacked
from framecost.models.parts.inflation import inflate
from framecost.models.registry import published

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
    """Build the layers and flatten their output. Also returns that output's length for one input."""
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


# The single-frame, early, late and slow fusion networks.
KARPATHY = Publication(
    "Karpathy et al., 2014", note="The paper states no padding; half the kernel gives its 7 x 7 map."
)
SPORTS_1M = {"size": 170, "classes": 487}
FC_WIDTH = 4096


def _karpathy_layers(channels: int = 3) -> Layers:
    return Layers(
        conv1=conv_relu(channels, 96, 11, stride=3),
        norm1=response_norm(),
        pool1=nn.MaxPool2d(2),
        conv2=conv_relu(96, 256, 5),
        norm2=response_norm(),
        pool2=nn.MaxPool2d(2),
        conv3=conv_relu(256, 384, 3),
        conv4=conv_relu(384, 384, 3),
        conv5=conv_relu(384, 256, 3),
        pool5=nn.MaxPool2d(2),
    )


def _karpathy(size: Size, channels: int = 3) -> nn.Module:
    return convnet(partial(_karpathy_layers, channels), (channels, *sides(size)), FC_WIDTH, FC_WIDTH)


class SlowFusion(Classifier):
    def __init__(self, frames: int, size: Size, classes: int) -> None:
        super().__init__(_karpathy(size), FC_WIDTH, classes)
        self.frames = frames
        extents = slow_fusion_extents(frames)
        inflate(self.backbone, {f"convs.conv{number}.conv": extent for number, extent in enumerate(extents, 1)})

    def forward(self, clip: Tensor) -> Tensor:
        require_frames(clip, self.frames)
        return super().forward(clip)


@published("karpathy-single", KARPATHY, frames=1, time_layer=("features", 1), **SPORTS_1M)
def karpathy_single(*, size: Size, classes: int) -> Framewise:
    """An AlexNet-like network on one frame; more frames are averaged."""
    return Framewise(_karpathy(size), FC_WIDTH, classes, over="predictions")


@published("karpathy-early", KARPATHY, frames=10, **SPORTS_1M)
def karpathy_early(*, frames: int, size: Size, classes: int) -> Stacked:
    """The first convolution spans all the frames."""
    return Stacked(_karpathy(size, 3 * frames), FC_WIDTH, classes, frames)


@published("karpathy-late", KARPATHY, frames=16, min_frames=2, time_layer=("features", 1), **SPORTS_1M)
def karpathy_late(*, size: Size, classes: int) -> LateFusion:
    """One tower on the first and the last frame, joined in FC6."""
    tower, width = flattening(_karpathy_layers, (3, *sides(size)))
    return LateFusion(tower, fully_connected(2 * width, FC_WIDTH, FC_WIDTH).append(nn.Linear(FC_WIDTH, classes)))


@published("karpathy-slow", KARPATHY, frames=10, time_layer=("conv2", 2), **SPORTS_1M)
def karpathy_slow(*, frames: int, size: Size, classes: int) -> SlowFusion:
    """The first three convolutions merge the frames step by step."""
    return SlowFusion(frames, size, classes)


# The original two-stream network, on CNN-M-2048.
CNN_M = Publication("Simonyan and Zisserman, 2014", views=(25, 10))
CNN_M_WIDTH = 2048


def _cnn_m_layers(channels: int, second_norm: bool) -> Layers:
    return Layers(
        conv1=conv_relu(channels, 96, 7, stride=2, padding=0),
        norm1=response_norm(),
        pool1=overlapping_pool(),
        conv2=conv_relu(96, 256, 5, stride=2, padding=1),
        norm2=response_norm() if second_norm else nn.Identity(),
        pool2=overlapping_pool(),
        conv3=conv_relu(256, 512, 3),
        conv4=conv_relu(512, 512, 3),
        conv5=conv_relu(512, 512, 3),
        pool5=overlapping_pool(),
    )


def _cnn_m(channels: int, size: Size, second_norm: bool) -> nn.Module:
    return convnet(partial(_cnn_m_layers, channels, second_norm), (channels, *sides(size)), 4096, CNN_M_WIDTH)


@published("cnn-m-two-stream", CNN_M, frames=11, size=224, classes=101, min_frames=2, time_layer=("estimate_flow", 2))
def cnn_m_two_stream(*, frames: int, size: Size, classes: int) -> TwoStream:
    """CNN-M on one frame, and again on the stacked flow fields."""
    fields = frames - 1
    appearance = MiddleFrame(_cnn_m(3, size, second_norm=True), CNN_M_WIDTH, classes)
    return TwoStream(appearance, Stacked(_cnn_m(2 * fields, size, second_norm=False), CNN_M_WIDTH, classes, fields))


# The long-term recurrent convolutional network.
LRCN = Publication("Donahue et al., 2015", note=SECOND_LSTM_BIAS)


def _lrcn_layers() -> Layers:
    return Layers(
        conv1=conv_relu(3, 96, 7, stride=2, padding=0),
        pool1=overlapping_pool(),
        norm1=response_norm(),
        conv2=conv_relu(96, 384, 5, stride=2, padding=0, groups=2),
        pool2=overlapping_pool(),
        norm2=response_norm(),
        conv3=conv_relu(384, 512, 3),
        conv4=conv_relu(512, 512, 3, groups=2),
        conv5=conv_relu(512, 384, 3, groups=2),
        pool5=overlapping_pool(),
    )


@published("lrcn", LRCN, frames=16, size=227, classes=101, time_layer=("temporal", 1))
def lrcn(*, size: Size, classes: int) -> Framewise:
    """An LSTM of width 256 over an AlexNet-like network's FC6."""
    return recurrent_network(convnet(_lrcn_layers, (3, *sides(size)), 4096), 4096, 256, classes)


# C3D, and its variant with batch norm.
C3D_WIDTHS = ((64,), (128,), (256, 256), (512, 512), (512, 512))
C3D = Publication("Tran et al., 2015", params_m="78.4", gmacs="38.5", checked_against="open-mmlab/mmaction2")
C3D_BN = Publication(
    "Carreira and Zisserman, 2017, Table 1",
    params_m="79",
    note="79 follows only by truncating. The paper gives neither padding nor the fully connected widths, "
    "so C3D's are assumed.",
)


def _c3d_layers(batch_norm: bool) -> Layers:
    layers, inputs = Layers(), 3
    for number, widths in enumerate(C3D_WIDTHS, 1):
        layers[f"conv{number}"] = group = nn.Sequential()
        for width in widths:
            group.append(nn.Conv3d(inputs, width, 3, padding=1, bias=not batch_norm))
            if batch_norm:
                group.append(nn.BatchNorm3d(width))
            group.append(nn.ReLU(inplace=True))
            inputs = width
        # C3D's first pool leaves time alone; the variant's halves it. The last takes 7 to 4.
        span = 1 if number == 1 and not batch_norm else 2
        layers[f"pool{number}"] = nn.MaxPool3d((span, 2, 2), ceil_mode=number == len(C3D_WIDTHS))
    return layers


def _c3d(frames: int, size: Size, classes: int, batch_norm: bool) -> Classifier:
    trunk = convnet(partial(_c3d_layers, batch_norm), (3, frames, *sides(size)), 4096, 4096, batch_norm=batch_norm)
    return Classifier(trunk, 4096, classes)


@published("c3d", C3D, frames=16, classes=101, time_layer=("conv5", 2))
def c3d(*, frames: int, size: Size, classes: int) -> Classifier:
    """Eight 3 x 3 x 3 convolutions and two wide fully connected layers."""
    return _c3d(frames, size, classes, batch_norm=False)


@published("c3d-bn", C3D_BN, frames=16, time_layer=("conv4", 2))
def c3d_bn(*, frames: int, size: Size, classes: int) -> Classifier:
    """C3D with batch norm and an earlier halving of time."""
    return _c3d(frames, size, classes, batch_norm=True)
