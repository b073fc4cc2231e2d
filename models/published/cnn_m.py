"""The original two-stream network (Simonyan and Zisserman, 2014), on CNN-M-2048."""

from functools import partial

from torch import nn

from framecost.models.parts.clips import Size, sides
from framecost.models.parts.convnet import Layers, conv_relu, convnet, overlapping_pool, response_norm
from framecost.models.parts.flow import TwoStream
from framecost.models.parts.framewise import MiddleFrame, Stacked
from framecost.models.publication import Publication
from framecost.models.registry import published

PAPER = Publication("Simonyan and Zisserman, 2014", views=(25, 10))
FEATURES = 2048


def _layers(channels: int, second_norm: bool) -> Layers:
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
    return convnet(partial(_layers, channels, second_norm), (channels, *sides(size)), 4096, FEATURES)


@published("cnn-m-two-stream", PAPER, frames=11, size=224, classes=101, min_frames=2, time_layer=("estimate_flow", 2))
def cnn_m_two_stream(*, frames: int, size: Size, classes: int) -> TwoStream:
    """CNN-M on one frame, and again on the stacked flow fields."""
    fields = frames - 1
    appearance = MiddleFrame(_cnn_m(3, size, second_norm=True), FEATURES, classes)
    return TwoStream(appearance, Stacked(_cnn_m(2 * fields, size, second_norm=False), FEATURES, classes, fields))
