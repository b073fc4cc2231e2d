"""Joint attention without softmax, whose cost is linear in the tokens (Katharopoulos et al., 2020)."""

from torch import Tensor
from torch.nn.functional import elu

from framecost.models.backbones.catalog import ViTName, altered_blocks, vit_config
from framecost.models.backbones.vit import Attention, Block
from framecost.models.claims import Claim, Growth, Trial, first_products, order_is, token_width
from framecost.models.entry import Count
from framecost.models.layouts import Size
from framecost.models.parts.timesformer import TOKENS, TimeSformer
from framecost.models.registry import modern

_LEAST_WEIGHT = 1e-6


class LinearAttention(Attention):
    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Means over the tokens, since their sums would overflow float16.
        query, key = elu(query) + 1, (elu(key) + 1) / key.shape[2]
        weights = (query * key.sum(2, keepdim=True)).sum(3, keepdim=True)
        return query @ (key.transpose(-2, -1) @ value) / weights.clamp_min(_LEAST_WEIGHT)


def _formula(trial: Trial) -> int:
    heads: int = vars(trial.module.get_submodule("blocks.0.attn"))["heads"]
    return 2 * (trial.frames * trial.patches + 1) * token_width(trial) ** 2 // heads


CLAIMS = [
    Claim(
        "a block's products cost 2(NT + 1)D² / heads",
        first_products,
        _formula,
        at={"frames": (4, 32), "patches": (49, 196)},
    ),
    Claim("field is the whole clip in one layer", lambda trial: trial.receptive_field_at("blocks.0"), "whole clip"),
    order_is("sensitive"),
]
GROWTH = Growth("products: NT", lambda frames, patches: frames * patches)


@modern("attention-linear", growth=GROWTH, baseline="attention-space", claims=CLAIMS, time_layer=TOKENS)
def attention_linear(
    *, frames: int, size: Size, classes: int, backbone: ViTName = "vit-s16", blocks: Count | None = None
) -> TimeSformer:
    """Joint attention with elu + 1 in place of softmax, which multiplies keys and values first."""
    config = vit_config(backbone)
    altered = (Block(config, LinearAttention(config)) for _ in altered_blocks(backbone, blocks))
    return TimeSformer(config, "joint", frames=frames, size=size, classes=classes, altered=altered)
