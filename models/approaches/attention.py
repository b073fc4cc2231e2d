"""Space-time attention, as in TimeSformer (Bertasius et al., 2021)."""

from torch import Tensor

from framecost.models.backbones.catalog import ViTName, vit_config
from framecost.models.backbones.vit import Attention, Block
from framecost.models.claims import (
    JOINT_GROWTH,
    SEVERAL_LENGTHS,
    Claim,
    Growth,
    Trial,
    field_is,
    order_is,
    sees_whole_clip,
    token_width,
    vit_depth,
)
from framecost.models.layouts import Size
from framecost.models.parts.timesformer import TOKENS, TimeSformer
from framecost.models.registry import register

BASELINE = "attention-space"
SPACE_GROWTH = Growth("products: TN²", lambda frames, patches: frames * patches**2)
DIVIDED_GROWTH = Growth("products: NT(N + T)", lambda frames, patches: frames * patches * (frames + patches))
SHAPES = {"frames": (4, 8, 32), "patches": (49, 196)}


class UnfusedAttention(Attention):
    """Writes out every score, as attention did before fused kernels."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scores: Tensor = (query * query.shape[-1] ** -0.5) @ key.transpose(-2, -1)
        return scores.softmax(-1) @ value


def _pair_macs(trial: Trial) -> int:
    """Macs for one query and one key through all layers: a score and a weighted sum in each."""
    return 2 * token_width(trial) * vit_depth(trial)


def _tokens(trial: Trial) -> int:
    return trial.patches * trial.frames


ONLY_THE_EMBEDDING_GROWS = Claim(
    "parameters grow with T only by the T × D time embedding",
    lambda trial: trial.params_in("") - trial.other(trial.model, frames=1).params_in(""),
    lambda trial: (trial.frames - 1) * token_width(trial),
    at=SEVERAL_LENGTHS,
)
WHOLE_CLIP_IN_ONE_LAYER = sees_whole_clip("field is the whole clip in one layer", "blocks.0")
JOINT_CLAIMS = [
    ONLY_THE_EMBEDDING_GROWS,
    Claim(
        "attention products cost 2(NT)²D per layer",
        lambda trial: trial.other(trial.model).attention_macs,
        lambda trial: _tokens(trial) ** 2 * _pair_macs(trial),
        at=SHAPES,
        reason="The class token makes the sequence NT + 1 long.",
        gap=lambda trial: (2 * _tokens(trial) + 1) * _pair_macs(trial),
    ),
    WHOLE_CLIP_IN_ONE_LAYER,
    order_is("sensitive"),
]
DIVIDED_CLAIMS = [
    ONLY_THE_EMBEDDING_GROWS,
    Claim(
        "attention products cost 2NT(N + T)D per layer",
        "attention_macs",
        lambda trial: _tokens(trial) * (trial.patches + trial.frames) * _pair_macs(trial),
        at=SHAPES,
        reason="Each frame's copy of the class token makes its sequence N + 1 long.",
        gap=lambda trial: trial.frames * (2 * trial.patches + 1) * _pair_macs(trial),
    ),
    Claim(
        "costs fewer macs than joint attention, as the orders of growth suggest",
        "macs",
        lambda trial: trial.other("attention-joint").macs,
        at=SHAPES,
        relation="<",
        reason="Its second attention layer and extra linear layer add 5D² macs per patch and block, "
        "which outweighs the smaller products until NT is large.",
    ),
    WHOLE_CLIP_IN_ONE_LAYER,
    order_is("sensitive"),
]
SPACE_CLAIMS = [
    field_is("field is one frame before the pooling", 1),
    order_is("invariant"),
]


@register("attention-space", growth=SPACE_GROWTH, baseline=BASELINE, claims=SPACE_CLAIMS, time_layer=TOKENS)
def attention_space(*, frames: int, size: Size, classes: int, backbone: ViTName = "vit-s16") -> TimeSformer:
    """Attend within each frame, and average the frames' class tokens."""
    return TimeSformer(vit_config(backbone), "space", frames=frames, size=size, classes=classes)


@register("attention-joint", growth=JOINT_GROWTH, baseline=BASELINE, claims=JOINT_CLAIMS, time_layer=TOKENS)
def attention_joint(
    *, frames: int, size: Size, classes: int, backbone: ViTName = "vit-s16", fused: bool = True
) -> TimeSformer:
    """Attend over the patches of all frames at once."""
    config = vit_config(backbone)
    unfused = (Block(config, UnfusedAttention(config)) for _ in range(0 if fused else config.depth))
    return TimeSformer(config, "joint", frames=frames, size=size, classes=classes, altered=unfused)


@register("attention-divided", growth=DIVIDED_GROWTH, baseline=BASELINE, claims=DIVIDED_CLAIMS, time_layer=TOKENS)
def attention_divided(*, frames: int, size: Size, classes: int, backbone: ViTName = "vit-s16") -> TimeSformer:
    """Attend across frames at each position, then within each frame."""
    return TimeSformer(vit_config(backbone), "divided", frames=frames, size=size, classes=classes)


@register(
    "attention-no-position",
    growth=JOINT_GROWTH,
    baseline=BASELINE,
    claims=[WHOLE_CLIP_IN_ONE_LAYER, order_is("invariant")],
    time_layer=TOKENS,
)
def attention_no_position(*, frames: int, size: Size, classes: int, backbone: ViTName = "vit-s16") -> TimeSformer:
    """Joint attention with no embedding of a frame's position in time."""
    config = vit_config(backbone)
    return TimeSformer(config, "joint", frames=frames, size=size, classes=classes, time_embedding=False)
