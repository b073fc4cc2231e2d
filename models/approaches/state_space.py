"""A selective scan along time at each position of a frame-wise ViT, after VideoMamba and TRecViT (both 2024)."""

import math

from framecost.models.backbones.catalog import ViTName, altered_blocks, vit_config
from framecost.models.claims import (
    LINEAR_IN_TOKENS,
    Claim,
    Trial,
    altered_depth,
    order_is,
    token_width,
)
from framecost.models.entry import Count
from framecost.models.layouts import Size
from framecost.models.parts.mamba import Mamba
from framecost.models.parts.timesformer import TOKENS, AfterTemporalLayer, CausalViT, TimeSformer
from framecost.models.registry import modern


def _extra_macs(trial: Trial) -> int:
    width, directions = token_width(trial), 1 if trial.options["causal"] else 2
    for_a_token = 6 * width**2 + directions * 4 * width * (math.ceil(width / 16) + 18)
    return altered_depth(trial) * trial.frames * (trial.patches + 1) * for_a_token


CLAIMS = [
    Claim(
        "a token costs 6D² in a block, and 4D(D/16 + 18) for each direction, besides the scan",
        "extra_macs",
        _extra_macs,
        at={"frames": (4, 16), "patches": (49,), "causal": (False, True)},
    ),
    Claim(
        "field is the whole clip, or all earlier frames",
        "receptive_field",
        "whole clip",
        at={"blocks": (1,), "causal": (False, True)},
    ),
    Claim(
        "causal without the backward scan",
        "causal",
        lambda trial: trial.options["causal"],
        at={"blocks": (1,), "causal": (False, True)},
    ),
    order_is("sensitive"),
]


@modern("state-space", growth=LINEAR_IN_TOKENS, baseline="attention-space", claims=CLAIMS, time_layer=TOKENS)
def state_space(
    *,
    frames: int,
    size: Size,
    classes: int,
    backbone: ViTName = "vit-s16",
    causal: bool = False,
    blocks: Count | None = None,
) -> TimeSformer:
    """Add a selective scan along time before each block of a frame-wise ViT."""
    config, kind = vit_config(backbone), CausalViT if causal else TimeSformer
    altered = (AfterTemporalLayer(config, Mamba(config.width, causal=causal)) for _ in altered_blocks(backbone, blocks))
    return kind(config, "space", frames=frames, size=size, classes=classes, altered=altered)
