"""Frame pooling: the frame-wise baseline of the convolutional approaches."""

from typing import Literal

from framecost.models.backbones.catalog import image_network
from framecost.models.claims import (
    COSTS_T_FRAMES,
    LINEAR,
    SEVERAL_LENGTHS,
    Claim,
    field_is,
    one_frame,
    order_is,
    sees_whole_clip,
)
from framecost.models.layouts import Size
from framecost.models.parts.framewise import Framewise
from framecost.models.registry import register

Over = Literal["features", "predictions"]

CLAIMS = [
    Claim(
        "no parameters beyond a single-frame classifier's",
        lambda trial: trial.params_in(""),
        lambda trial: one_frame(trial).params_in(""),
        at=SEVERAL_LENGTHS,
    ),
    COSTS_T_FRAMES,
    field_is("field is one frame before the pooling", 1),
    sees_whole_clip("field is the whole clip at the end"),
    order_is("invariant"),
]


@register("pool-avg", growth=LINEAR, baseline="pool-avg", claims=CLAIMS, time_layer=("features", 1))
def pool_avg(*, size: Size, classes: int, backbone: str = "resnet18", over: Over = "features") -> Framewise:
    """Average per-frame features or predictions over time."""
    return Framewise(*image_network(backbone, size), classes, pool="avg", over=over)


@register("pool-max", growth=LINEAR, baseline="pool-avg", claims=CLAIMS, time_layer=("features", 1))
def pool_max(*, size: Size, classes: int, backbone: str = "resnet18", over: Over = "features") -> Framewise:
    """Take the maximum of per-frame features or predictions over time."""
    return Framewise(*image_network(backbone, size), classes, pool="max", over=over)
