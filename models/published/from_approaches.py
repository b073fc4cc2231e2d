"""Published networks that are our approaches on a large backbone: TSN, TSM and TimeSformer."""

from dataclasses import replace

from framecost.models.approaches.attention import (
    DIVIDED_GROWTH,
    SPACE_GROWTH,
    attention_divided,
    attention_joint,
    attention_space,
)
from framecost.models.approaches.pooling import pool_avg
from framecost.models.approaches.shift import Implementation
from framecost.models.approaches.shift import shift as shifted
from framecost.models.claims import JOINT_GROWTH, LINEAR
from framecost.models.entry import Publication, Share
from framecost.models.layouts import Size
from framecost.models.parts.framewise import Framewise
from framecost.models.parts.timesformer import TOKENS, TimeSformer
from framecost.models.protocol import Protocol, of_imagenet
from framecost.models.registry import published

TSM_CODE = "mit-han-lab/temporal-shift-module"
TSN = Publication(
    "Wang et al., 2016; accuracies from Lin et al., 2019, Table 1",
    params_m="24.33",
    views=(10, 1),
    checked_against=TSM_CODE,
    accuracies={"Kinetics-400": 70.6, "Something-Something V1": 20.5},
)
TSM = Publication(
    "Lin et al., 2019; accuracies from its Table 1",
    params_m="24.3",
    gmacs="33",
    views=(10, 1),
    checked_against=TSM_CODE,
    accuracies={"Kinetics-400": 74.1, "Something-Something V1": 47.3},
)
SEGMENTS = of_imagenet(sampler="segments", resize=(256,), crop=224, filter="bilinear", rounds_as_torchvision=True)


@published("tsn-r50", TSN, growth=LINEAR, size=224, baseline="tsn-r50", time_layer=("features", 1), protocol=SEGMENTS)
def tsn_r50(*, size: Size, classes: int) -> Framewise:
    """ResNet-50 on each frame, with the scores averaged."""
    return pool_avg(size=size, classes=classes, backbone="resnet50", over="predictions")


@published("tsm-r50", TSM, growth=LINEAR, size=224, baseline="tsn-r50", time_layer=("features", 1), protocol=SEGMENTS)
def tsm_r50(*, classes: int, shift: Implementation = "copy", fraction: Share = 0.25, causal: bool = False) -> Framewise:
    """TSN with a temporal shift in all 16 residual branches."""
    network = shifted(classes=classes, backbone="resnet50", shift=shift, fraction=fraction, causal=causal)
    network.over = "predictions"
    return network


PAPER = Publication(
    "Bertasius et al., 2021; accuracies from its Table 1", views=(1, 3), checked_against="facebookresearch/TimeSformer"
)
SPACE = replace(PAPER, params_m="86.11", gmacs="141", accuracies={"Kinetics-400": 76.9, "Something-Something V2": 36.6})
JOINT = replace(PAPER, source="Bertasius et al., 2021", params_m="86.11", gmacs="180")
DIVIDED = replace(PAPER, params_m="122", gmacs="196", accuracies={"Kinetics-400": 78.0, "Something-Something V2": 59.5})
SHARED = {"size": 224, "baseline": "timesformer-space", "time_layer": TOKENS, "protocol": Protocol(stride=32)}


@published("timesformer-space", SPACE, growth=SPACE_GROWTH, **SHARED)
def timesformer_space(*, frames: int, size: Size, classes: int) -> TimeSformer:
    """ViT-B/16 with attention within each frame."""
    return attention_space(frames=frames, size=size, classes=classes, backbone="vit-b16")


@published("timesformer-joint", JOINT, growth=JOINT_GROWTH, **SHARED)
def timesformer_joint(*, frames: int, size: Size, classes: int) -> TimeSformer:
    """ViT-B/16 with attention over all patches of the clip."""
    return attention_joint(frames=frames, size=size, classes=classes, backbone="vit-b16")


@published("timesformer-divided", DIVIDED, growth=DIVIDED_GROWTH, **SHARED)
def timesformer_divided(*, frames: int, size: Size, classes: int) -> TimeSformer:
    """ViT-B/16 with attention over time and then over space."""
    return attention_divided(frames=frames, size=size, classes=classes, backbone="vit-b16")
