"""The networks of the PySlowFast code base: a ResNet-50 I3D, SlowFast and X3D-M."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import torch
from torch import Tensor, nn

from framecost.models.backbones.resnet import RESNETS, ResNet, ResNetConfig
from framecost.models.entry import Publication
from framecost.models.parts.framewise import Classifier
from framecost.models.parts.inflation import Extent, inflate
from framecost.models.protocol import Protocol
from framecost.models.registry import published

PYSLOWFAST = "facebookresearch/SlowFast"
RESNET50 = RESNETS["resnet50"]
FAST_WIDTH = 8
# The fast pathway's width after its stem and after each of its first three groups.
LATERAL_WIDTHS = (FAST_WIDTH, 4 * FAST_WIDTH, 8 * FAST_WIDTH, 16 * FAST_WIDTH)
PAPER = Publication("Feichtenhofer et al., 2019", views=(10, 3), checked_against=PYSLOWFAST)
SLOWFAST = {"frames": 32, "size": 256, "time_layer": ("slow.layer4", 2), "protocol": Protocol(stride=2)}
I3D_R50 = replace(
    PAPER,
    source="PySlowFast's I3D 8 x 8",
    params_m="28.04",
    gmacs="37.53",
    note="37.53 G is the macs plus five operations for each batch-norm element, as fvcore counts in training mode.",
)


def resnet3d(config: ResNetConfig, stem: int, groups: Sequence[Sequence[int]]) -> ResNet:
    """Inflate a ResNet's stem and each block's first convolution. A group's kernels repeat over its blocks."""
    network = ResNet(config)
    extents = {"conv1": Extent(stem)}
    for number, (depth, kernels) in enumerate(zip(config.depths, groups, strict=True), 1):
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
        for lateral, slow_group, fast_group in zip(self.laterals, self.slow.groups(), self.fast.groups(), strict=True):
            slow, fast = slow_group(torch.cat([slow, lateral(fast)], 1)), fast_group(fast)
        logits: Tensor = self.head(torch.cat([self.slow.pool(slow), self.fast.pool(fast)], 1))
        return logits


@published("i3d-r50", I3D_R50, size=256, min_frames=2, time_layer=("layer4", 2), protocol=Protocol(stride=8))
def i3d_r50(*, classes: int) -> Classifier:
    """ResNet-50 with temporal kernels in the stem and about half of its blocks."""
    network = resnet3d(RESNET50, 5, [[3], [3, 1], [3, 1], [1, 3]])
    network.groups()[0].append(HalveTime())
    return Classifier(network, network.num_features, classes)


@published("slowfast-4x16", replace(PAPER, params_m="34.48", gmacs="36.1"), **SLOWFAST)
def slowfast_4x16(*, classes: int) -> SlowFast:
    """A wide pathway on every eighth frame beside a narrow one on all."""
    return SlowFast(8, 5, classes)


@published("slowfast-8x8", replace(PAPER, params_m="34.57", gmacs="65.71"), **SLOWFAST)
def slowfast_8x8(*, classes: int) -> SlowFast:
    """A wide pathway on every fourth frame beside a narrow one on all."""
    return SlowFast(4, 7, classes)


# X3D has few operations, most of them in depthwise convolutions. Each group has a width and a number of blocks.
X3D_GROUPS = ((24, 3), (48, 5), (96, 11), (192, 7))
EXPANSION = 2.25
X3D_FEATURES = 2048
X3D = Publication("Feichtenhofer, 2020", params_m="3.8", gmacs="4.73", views=(10, 3), checked_against=PYSLOWFAST)


def _pointwise(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv3d(inputs, outputs, 1, (1, stride, stride), bias=False), nn.BatchNorm3d(outputs))


class SqueezeExcite(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        # A sixteenth, rounded to a multiple of 8 but never down by more than a tenth.
        narrow = max(8, int(width / 16 + 4) // 8 * 8)
        narrow += 8 if narrow < 0.9 * width / 16 else 0
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool3d(1), nn.Conv3d(width, narrow, 1), nn.ReLU(), nn.Conv3d(narrow, width, 1), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        gate: Tensor = self.gate(x)
        return x * gate


class X3DBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, excite: bool) -> None:
        super().__init__()
        inner = int(width * EXPANSION)
        self.branch = nn.Sequential(
            _pointwise(inputs, inner),
            nn.ReLU(inplace=True),
            nn.Conv3d(inner, inner, 3, (1, stride, stride), 1, groups=inner, bias=False),
            nn.BatchNorm3d(inner),
            SqueezeExcite(inner) if excite else nn.Identity(),
            nn.SiLU(),
            _pointwise(inner, width),
        )
        self.shortcut = _pointwise(inputs, width, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.branch(x) + self.shortcut(x)
        return total.relu_()


@published("x3d-m", X3D, frames=16, size=224, time_layer=("conv5", 2), protocol=Protocol(stride=5))
def x3d_m(*, classes: int) -> Classifier:
    """Depthwise 3D convolutions with squeeze-excite, at full temporal resolution."""
    inputs = X3D_GROUPS[0][0]
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    layers["stem"] = nn.Sequential(
        nn.Conv3d(3, inputs, (1, 3, 3), (1, 2, 2), (0, 1, 1), bias=False),
        nn.Conv3d(inputs, inputs, (5, 1, 1), padding=(2, 0, 0), groups=inputs, bias=False),
        nn.BatchNorm3d(inputs),
        nn.ReLU(inplace=True),
    )
    for number, (width, depth) in enumerate(X3D_GROUPS, 1):
        later = (X3DBlock(width, width, 1, excite=index % 2 == 0) for index in range(1, depth))
        layers[f"layer{number}"] = nn.Sequential(X3DBlock(inputs, width, 2, excite=True), *later)
        inputs = width
    inner = int(inputs * EXPANSION)
    layers["conv5"] = _pointwise(inputs, inner).append(nn.ReLU(inplace=True))
    layers["pool"] = nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Flatten())
    layers["fc"] = nn.Sequential(nn.Linear(inner, X3D_FEATURES, bias=False), nn.ReLU(inplace=True))
    return Classifier(nn.Sequential(layers), X3D_FEATURES, classes)
