"""SlowFast (Feichtenhofer et al., 2019), and the ResNet-50 I3D that shares its code base."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import torch
from torch import Tensor, nn

from framecost.models.backbones.resnet import RESNETS, ResNet, ResNetConfig
from framecost.models.parts.framewise import Classifier
from framecost.models.parts.inflation import Extent, inflate
from framecost.models.protocol import Protocol
from framecost.models.publication import PYSLOWFAST, Publication
from framecost.models.registry import published

RESNET50 = RESNETS["resnet50"]
FAST_WIDTH = 8
# The fast pathway's width after its stem and after each of its first three stages.
LATERAL_WIDTHS = (FAST_WIDTH, 4 * FAST_WIDTH, 8 * FAST_WIDTH, 16 * FAST_WIDTH)
PAPER = Publication("Feichtenhofer et al., 2019", views=(10, 3), checked_against=PYSLOWFAST)
I3D_R50 = replace(
    PAPER,
    source="PySlowFast's I3D 8 x 8",
    params_m="28.04",
    gmacs="37.53",
    note="37.53 G is the macs plus five operations for each batch-norm element, as fvcore counts in training mode.",
)


def resnet3d(config: ResNetConfig, stem: int, stages: Sequence[Sequence[int]]) -> ResNet:
    """Only the stem and each block's first convolution span time. A stage's kernels repeat over its blocks."""
    network = ResNet(config)
    extents = {"conv1": Extent(stem)}
    for number, (depth, kernels) in enumerate(zip(config.depths, stages, strict=True), 1):
        for block, kernel in zip(range(depth), cycle(kernels)):
            extents[f"layer{number}.{block}.conv1"] = Extent(kernel)
    inflate(network, extents)
    return network


class HalveTime(nn.Module):
    def forward(self, x: Tensor, frames: int = 1) -> Tensor:
        return nn.functional.max_pool3d(x, (2, 1, 1))


class SlowFast(nn.Module):
    """The fast pathway reads every frame and the slow one every `alpha`-th."""

    def __init__(self, alpha: int, lateral_kernel: int, classes: int) -> None:
        super().__init__()
        self.alpha = alpha
        doubled = tuple(2 * width for width in LATERAL_WIDTHS)
        self.slow = resnet3d(replace(RESNET50, extra_inputs=doubled), 1, [[1], [1], [3], [3]])
        self.fast = resnet3d(replace(RESNET50, width=FAST_WIDTH), 5, [[3]] * 4)
        geometry = (lateral_kernel, 1, 1), (alpha, 1, 1), (lateral_kernel // 2, 0, 0)
        self.laterals = nn.ModuleList(
            nn.Sequential(
                nn.Conv3d(width, 2 * width, *geometry, bias=False), nn.BatchNorm3d(2 * width), nn.ReLU(inplace=True)
            )
            for width in LATERAL_WIDTHS
        )
        self.head = nn.Linear(self.slow.num_features + self.fast.num_features, classes)

    def forward(self, clip: Tensor) -> Tensor:
        slow, fast = self.slow.stem(clip[:, :, :: self.alpha].contiguous()), self.fast.stem(clip)
        for lateral, slow_stage, fast_stage in zip(self.laterals, self.slow.stages(), self.fast.stages(), strict=True):
            slow, fast = slow_stage(torch.cat([slow, lateral(fast)], 1)), fast_stage(fast)
        logits: Tensor = self.head(torch.cat([self.slow.pool(slow), self.fast.pool(fast)], 1))
        return logits


@published("i3d-r50", I3D_R50, size=256, min_frames=2, time_layer=("layer4", 2), protocol=Protocol(stride=8))
def i3d_r50(*, classes: int) -> Classifier:
    """ResNet-50 with temporal kernels in the stem and about half of its blocks."""
    network = resnet3d(RESNET50, 5, [[3], [3, 1], [3, 1], [1, 3]])
    network.stages()[0].append(HalveTime())
    return Classifier(network, network.num_features, classes)


@published(
    "slowfast-4x16",
    replace(PAPER, params_m="34.48", gmacs="36.1"),
    frames=32,
    size=256,
    time_layer=("slow.layer4", 2),
    protocol=Protocol(stride=2),
)
def slowfast_4x16(*, classes: int) -> SlowFast:
    """A wide pathway on every eighth frame beside a narrow one on all."""
    return SlowFast(8, 5, classes)


@published(
    "slowfast-8x8",
    replace(PAPER, params_m="34.57", gmacs="65.71"),
    frames=32,
    size=256,
    time_layer=("slow.layer4", 2),
    protocol=Protocol(stride=2),
)
def slowfast_8x8(*, classes: int) -> SlowFast:
    """A wide pathway on every fourth frame beside a narrow one on all."""
    return SlowFast(4, 7, classes)
