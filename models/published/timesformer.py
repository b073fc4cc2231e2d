"""TimeSformer (Bertasius et al., 2021): the attention approaches on ViT-B/16."""

from dataclasses import replace

from framecost.models.approaches.attention import (
    DIVIDED_GROWTH,
    JOINT_GROWTH,
    SPACE_GROWTH,
    attention_divided,
    attention_joint,
    attention_space,
)
from framecost.models.parts.clips import Size
from framecost.models.parts.timesformer import TOKENS, TimeSformer
from framecost.models.protocol import Protocol
from framecost.models.publication import Publication
from framecost.models.registry import published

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
