"""Joint attention that merges similar tokens as it goes, as in ToMe (Bolya et al., 2023)."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from framecost.errors import UnsupportedError
from framecost.models.backbones.catalog import ViTName, altered_blocks, vit_config
from framecost.models.backbones.vit import Block, ViTConfig
from framecost.models.claims import (
    JOINT_GROWTH,
    Claim,
    order_is,
    sees_whole_clip,
)
from framecost.models.entry import Count, Share
from framecost.models.layouts import Size
from framecost.models.parts.timesformer import TimeSformer
from framecost.models.registry import modern


def _rows(x: Tensor, index: Tensor) -> Tensor:
    return x.gather(1, index[..., None].expand(-1, -1, x.shape[2]))


def merge(tokens: Tensor, sizes: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Merge `count` of the (B, 1 + L, D) tokens away, and never the class token. `sizes` are the patches in each.

    Every second token finds the most similar among the others, and those with the closest match are averaged into it.
    """
    keys = nn.functional.normalize(keys, dim=2)
    closeness, match = (keys[:, 2::2] @ keys[:, 1::2].transpose(-2, -1)).max(2)
    ranked = closeness.argsort(1, descending=True)
    merged, spared = ranked[:, :count], ranked[:, count:]
    target = match.gather(1, merged)[..., None]

    def summed(x: Tensor) -> Tensor:
        receivers = x[:, 1::2].scatter_add(1, target.expand(-1, -1, x.shape[2]), _rows(x[:, 2::2], merged))
        return torch.cat([x[:, :1], receivers, _rows(x[:, 2::2], spared)], 1)

    new_sizes = summed(sizes)
    return summed(tokens * sizes) / new_sizes, new_sizes


class MergingBlock(Block):
    """Merges `count` tokens between its attention and its MLP."""

    def forward(self, x: Tensor, sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        query, key, value = self.attn.split(self.norm1(x))
        # A merged token draws the attention of all the patches in it.
        x = x + self.attn.join(
            nn.functional.scaled_dot_product_attention(query, key, value, sizes.log().transpose(-2, -1)[:, None])
        )
        if count:
            x, sizes = merge(x, sizes, key.mean(1), count)
        return self.feed_forward(x), sizes


class MergingViT(TimeSformer):
    """A joint ViT whose first `blocks` blocks each merge an equal number of tokens."""

    def __init__(self, config: ViTConfig, *, frames: int, size: Size, classes: int, keep: float, blocks: int) -> None:
        altered = (MergingBlock(config) for _ in range(config.depth))
        super().__init__(config, "joint", frames=frames, size=size, classes=classes, altered=altered)
        tokens = frames * self.patches
        gone = tokens - math.ceil(round(keep * tokens, 6))
        left = [tokens - math.ceil(gone * done / blocks) for done in range(blocks + 1)]
        if any(2 * after < before for before, after in pairwise(left)):
            raise UnsupportedError(
                f"A block can merge at most half its tokens, so {blocks} cannot get down to keep={keep:g}. "
                f"Use `--set keep={math.ceil(100 / (blocks + 1)) / 100:g}`, or alter more blocks."
            )
        self.merged = [before - after for before, after in pairwise(left)] + [0] * (config.depth - blocks)

    def through_blocks(self, tokens: Tensor, frames: int) -> Tensor:
        sizes = torch.ones_like(tokens[..., :1])
        for block, count in zip(self.blocks, self.merged, strict=True):
            tokens, sizes = block(tokens, sizes, count)
        return tokens


AT_HALF = {"frames": (8, 16), "keep": (0.5,)}
CLAIMS = [
    Claim("costs less than joint attention", "macs", lambda trial: trial.other("attention-joint").macs, AT_HALF, "<"),
    Claim(
        "costs more than joint attention on keep × T frames",
        "macs",
        lambda trial: trial.other("attention-joint", frames=trial.frames // 2).macs,
        AT_HALF,
        ">",
    ),
    sees_whole_clip("field is the whole clip"),
    order_is("sensitive"),
]


@modern("token-merging", growth=JOINT_GROWTH, baseline="attention-space", claims=CLAIMS)
def token_merging(
    *,
    frames: int,
    size: Size,
    classes: int,
    backbone: ViTName = "vit-s16",
    keep: Share = 0.5,
    blocks: Count | None = None,
) -> MergingViT:
    """Joint attention that merges the most similar tokens in each block, until a share of them is left."""
    config, merging = vit_config(backbone), len(altered_blocks(backbone, blocks))
    return MergingViT(config, frames=frames, size=size, classes=classes, keep=keep, blocks=merging)
