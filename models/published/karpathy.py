"""The single-frame, early, late and slow fusion networks of Karpathy et al., 2014."""

from functools import partial

from torch import Tensor, nn

from framecost.models.approaches.fusion import LateFusion, slow_fusion_extents
from framecost.models.parts.clips import Size, require_frames, sides
from framecost.models.parts.convnet import Layers, conv_relu, convnet, flattening, fully_connected, response_norm
from framecost.models.parts.framewise import Classifier, Framewise, Stacked
from framecost.models.parts.inflation import inflate
from framecost.models.publication import Publication
from framecost.models.registry import published

PAPER = Publication("Karpathy et al., 2014", note="The paper states no padding; half the kernel gives its 7 x 7 map.")
SHARED = {"size": 170, "classes": 487}
HIDDEN = 4096


def _layers(channels: int = 3) -> Layers:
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


def _network(size: Size, channels: int = 3) -> nn.Module:
    return convnet(partial(_layers, channels), (channels, *sides(size)), HIDDEN, HIDDEN)


class SlowFusion(Classifier):
    def __init__(self, frames: int, size: Size, classes: int) -> None:
        super().__init__(_network(size), HIDDEN, classes)
        self.frames = frames
        extents = slow_fusion_extents(frames)
        inflate(self.backbone, {f"convs.conv{number}.conv": extent for number, extent in enumerate(extents, 1)})

    def forward(self, clip: Tensor) -> Tensor:
        require_frames(clip, self.frames)
        return super().forward(clip)


@published("karpathy-single", PAPER, frames=1, time_layer=("features", 1), **SHARED)
def karpathy_single(*, size: Size, classes: int) -> Framewise:
    """An AlexNet-like network on one frame; more frames are averaged."""
    return Framewise(_network(size), HIDDEN, classes, over="predictions")


@published("karpathy-early", PAPER, frames=10, **SHARED)
def karpathy_early(*, frames: int, size: Size, classes: int) -> Stacked:
    """The first convolution spans all the frames."""
    return Stacked(_network(size, 3 * frames), HIDDEN, classes, frames)


@published("karpathy-late", PAPER, frames=16, min_frames=2, time_layer=("features", 1), **SHARED)
def karpathy_late(*, size: Size, classes: int) -> LateFusion:
    """One tower on the first and the last frame, joined in FC6."""
    tower, width = flattening(_layers, (3, *sides(size)))
    return LateFusion(tower, fully_connected(2 * width, HIDDEN, HIDDEN).append(nn.Linear(HIDDEN, classes)))


@published("karpathy-slow", PAPER, frames=10, time_layer=("conv2", 2), **SHARED)
def karpathy_slow(*, frames: int, size: Size, classes: int) -> SlowFusion:
    """The first three convolutions merge the frames step by step."""
    return SlowFusion(frames, size, classes)
