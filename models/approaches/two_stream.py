"""A second network on stacked optical flow (Simonyan and Zisserman, 2014)."""

from framecost.models.approaches.pooling import pool_avg
from framecost.models.backbones.catalog import ResNetName, resnet
from framecost.models.claims import (
    LINEAR,
    SEVERAL_LENGTHS,
    Claim,
    Trial,
    field_is,
    one_frame,
    order_is,
    sees_whole_clip,
)
from framecost.models.layouts import Size
from framecost.models.parts.flow import TwoStream
from framecost.models.parts.framewise import Stacked
from framecost.models.registry import register


def _wider_stem(trial: Trial, rgb_stem: int) -> int:
    return rgb_stem // 3 * (2 * (trial.frames - 1) - 3)


WIDER_STEM = "The second network's first layer reads 2(T − 1) channels instead of 3."
CLAIMS = [
    Claim(
        "the extra parameters are a second network's",
        "extra_params",
        lambda trial: one_frame(trial).params_in(""),
        at=SEVERAL_LENGTHS,
        reason=WIDER_STEM,
        gap=lambda trial: _wider_stem(trial, one_frame(trial).params_in("conv1")),
    ),
    Claim(
        "the extra computation, flow estimation aside, is one pass of a second network",
        "extra_macs",
        lambda trial: one_frame(trial).macs,
        at=SEVERAL_LENGTHS,
        reason=WIDER_STEM,
        gap=lambda trial: _wider_stem(trial, one_frame(trial).macs_in("conv1")),
    ),
    field_is("a flow field is local: it spans two frames", 2),
    sees_whole_clip("the second network's first layer sees all L = T − 1 fields", "motion.backbone.conv1"),
    order_is("sensitive"),
]


@register(
    "two-stream", growth=LINEAR, baseline="pool-avg", claims=CLAIMS, time_layer=("estimate_flow", 2), min_frames=2
)
def two_stream(*, frames: int, size: Size, classes: int, backbone: ResNetName = "resnet18") -> TwoStream:
    """The frame-wise baseline, plus a second network on the T − 1 flow fields."""
    fields = frames - 1
    motion = resnet(backbone, channels=2 * fields)
    appearance = pool_avg(size=size, classes=classes, backbone=backbone)
    return TwoStream(appearance, Stacked(motion, motion.num_features, classes, fields))
