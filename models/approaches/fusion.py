"""Early, late and slow fusion (Karpathy et al., 2014)."""

import math

import torch
from torch import Tensor, nn

from framecost.models.backbones.catalog import ResNetName, image_network, resnet
from framecost.models.backbones.resnet import ResNet
from framecost.models.claims import (
    SEVERAL_LENGTHS,
    Claim,
    Growth,
    body_macs,
    frame_macs,
    one_frame,
    order_is,
    sees_whole_clip,
)
from framecost.models.layouts import Size, require_frames
from framecost.models.parts.framewise import FrameFeatures, Stacked
from framecost.models.parts.inflation import Extent, inflate
from framecost.models.registry import register


class LateFusion(nn.Module):
    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.features = FrameFeatures(backbone)
        self.head = head

    def forward(self, clip: Tensor) -> Tensor:
        ends = torch.stack([clip[:, :, 0], clip[:, :, -1]], 1).transpose(1, 2)
        logits: Tensor = self.head(self.features(ends).flatten(1))
        return logits


def slow_fusion_extents(frames: int) -> list[Extent]:
    """Three unpadded kernels that cover every frame and leave at most 4, 2 and 1 steps.

    Ten frames give the paper's kernels of 4, 2 and 2.
    """
    extents = []
    for most in (4, 2, 1):
        steps = min(most, math.ceil(frames / 2))
        stride = frames // steps
        extents.append(Extent(frames - stride * (steps - 1), stride, padding=0))
        frames = steps
    return extents


class SlowFusion(nn.Module):
    """Merges time in the stem and in the first convolution of the first two blocks."""

    def __init__(self, backbone: ResNet, classes: int, frames: int) -> None:
        super().__init__()
        self.frames = frames
        stem, *later = slow_fusion_extents(frames)
        for block, extent in zip(backbone.blocks(), later, strict=False):
            inflate(block, {"conv1": extent})
            # The shortcut must lose the same steps as the branch.
            average = nn.AvgPool3d((extent.kernel, 1, 1), (extent.stride, 1, 1))
            projection = block.downsample
            block.downsample = average if projection is None else nn.Sequential(average, projection)
        stem_layers = nn.ModuleDict({n: backbone.get_submodule(n) for n in ("conv1", "bn1", "maxpool")})
        inflate(stem_layers, {"conv1": stem})
        for name, layer in stem_layers.items():
            backbone.set_submodule(name, layer)
        self.backbone = backbone
        self.head = nn.Linear(backbone.num_features, classes)

    def forward(self, clip: Tensor) -> Tensor:
        require_frames(clip, self.frames)
        first, second, *rest = self.backbone.blocks()
        x = second(first(self.backbone.stem(clip))).squeeze(2)
        for block in rest:
            x = block(x)
        logits: Tensor = self.head(self.backbone.pool(x))
        return logits


EARLY_CLAIMS = [
    Claim(
        "the first layer has T times the parameters",
        lambda trial: trial.params_in("conv1"),
        lambda trial: trial.frames * one_frame(trial).params_in("conv1"),
        at=SEVERAL_LENGTHS,
    ),
    Claim(
        "computation is about c",
        body_macs,
        frame_macs,
        at={"frames": (2, 4, 8, 16, 32)},
        reason="The first layer runs on every stacked frame, so each frame after the first adds its cost.",
        gap=lambda trial: (trial.frames - 1) * one_frame(trial).macs_in("conv1"),
    ),
    sees_whole_clip("field is the T stacked frames after the first layer", "conv1"),
    order_is("sensitive"),
]
LATE_CLAIMS = [
    Claim("computation is 2c", body_macs, lambda trial: 2 * frame_macs(trial), at=SEVERAL_LENGTHS),
    order_is("sensitive"),
]
SLOW_CLAIMS = [sees_whole_clip("field reaches the whole clip"), order_is("sensitive")]


@register(
    "fusion-early", growth=Growth("about c", lambda frames, patches: patches), baseline="pool-avg", claims=EARLY_CLAIMS
)
def fusion_early(*, frames: int, classes: int, backbone: ResNetName = "resnet18") -> Stacked:
    """Stack the frames as input channels of one 2D network."""
    network = resnet(backbone, channels=3 * frames)
    return Stacked(network, network.num_features, classes, frames)


@register("fusion-late", baseline="pool-avg", claims=LATE_CLAIMS, time_layer=("features", 1), min_frames=2)
def fusion_late(*, size: Size, classes: int, backbone: str = "resnet18") -> LateFusion:
    """Run one network on the first and the last frame, and join them in the classifier."""
    network, width = image_network(backbone, size)
    return LateFusion(network, nn.Linear(2 * width, classes))


@register("fusion-slow", baseline="pool-avg", claims=SLOW_CLAIMS, time_layer=("layer1.0", 2))
def fusion_slow(*, frames: int, classes: int, backbone: ResNetName = "resnet18") -> SlowFusion:
    """Merge the frames in three steps, with kernels that adapt to their number."""
    return SlowFusion(resnet(backbone), classes, frames)
