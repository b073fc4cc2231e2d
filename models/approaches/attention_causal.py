"""Attention to the latest few frames, with a key-value cache, after MeMViT (Wu et al., 2022)."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from framecost.models.backbones.catalog import ViTName, altered_blocks, vit_config
from framecost.models.backbones.vit import Attention, ViTConfig
from framecost.models.claims import (
    CAUSAL,
    NO_EXTRA_PARAMETERS,
    WINDOW_GROWTH,
    Claim,
    Trial,
    altered_depth,
    order_is,
    token_width,
)
from framecost.models.entry import Count
from framecost.models.layouts import Size
from framecost.models.parts.sparse_attention import overlapping
from framecost.models.parts.timesformer import TOKENS, CausalViT, ClipBlock
from framecost.models.registry import modern

# The keys and values of the frames before, and which of those tokens are real.
Cache = tuple[Tensor, Tensor, Tensor]


class SlidingAttention(Attention):
    """Attends over (B, T, n, D) tokens. A frame's keys are an overlapping view of the clip's, so none is masked."""

    def __init__(self, config: ViTConfig, window: int) -> None:
        super().__init__(config)
        self.window = window

    def forward(self, x: Tensor) -> Tensor:
        batch, frames, tokens = map(int, x.shape[:3])
        window = min(self.window, frames)
        query, key, value = (each.flatten(0, 1) for each in self.split(x.flatten(1, 2)))
        queries = query.unflatten(1, (frames, tokens))
        short = [
            self.attend(queries[:, seen - 1 : seen], key[:, None, : seen * tokens], value[:, None, : seen * tokens])
            for seen in range(1, window)
        ]
        keys, values = (overlapping(each, window * tokens, tokens) for each in (key, value))
        attended = torch.cat([*short, self.attend(queries[:, window - 1 :], keys, values)], 1)
        return self.join(attended.flatten(1, 2).unflatten(0, (batch, -1))).view(x.shape)

    def step(self, x: Tensor, cache: Cache | None) -> tuple[Tensor, Cache]:
        """Attend from one frame's (B, n, D) tokens. The cache starts at its full size, so every step costs the same."""
        query, key, value = self.split(x)
        tokens = x.shape[1]
        own = torch.ones(1, tokens, dtype=torch.bool, device=x.device)
        if cache is None:
            blank = key.new_zeros(*key.shape[:2], (self.window - 1) * tokens, key.shape[3])
            cache = blank, blank, own.new_zeros(1, blank.shape[2])
        key, value, real = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2), torch.cat([cache[2], own], 1)
        attended = scaled_dot_product_attention(query, key, value, real)
        return self.join(attended), (key[:, :, tokens:], value[:, :, tokens:], real[:, tokens:])


class SlidingBlock(ClipBlock):
    attn: SlidingAttention

    def step(self, x: Tensor, cache: Cache | None) -> tuple[Tensor, Cache]:
        attended, cache = self.attn.step(self.norm1(x), cache)
        return self.feed_forward(x + attended), cache


def _extra_products(trial: Trial) -> int:
    earlier = sum(min(frame, trial.options["window"] - 1) for frame in range(trial.frames))
    return int(altered_depth(trial) * 2 * earlier * (trial.patches + 1) ** 2 * token_width(trial))


CLAIMS = [
    NO_EXTRA_PARAMETERS,
    Claim(
        "each earlier frame that a frame sees costs 2(N + 1)²D in a block",
        "extra_macs",
        _extra_products,
        at={"frames": (8, 16), "patches": (49,), "window": (2, 4)},
    ),
    Claim(
        "field is 1 + blocks × (window − 1) frames",
        "receptive_field",
        lambda trial: 1 + altered_depth(trial) * (trial.options["window"] - 1),
        at={"window": (2, 4), "blocks": (1, 2)},
    ),
    CAUSAL,
    order_is("sensitive"),
]


@modern("attention-causal", growth=WINDOW_GROWTH, baseline="attention-space", claims=CLAIMS, time_layer=TOKENS)
def attention_causal(
    *,
    frames: int,
    size: Size,
    classes: int,
    backbone: ViTName = "vit-s16",
    window: Count = 4,
    blocks: Count | None = None,
) -> CausalViT:
    """Attend to a frame's own tokens and those of the few frames before it."""
    config = vit_config(backbone)
    altered = (SlidingBlock(config, SlidingAttention(config, window)) for _ in altered_blocks(backbone, blocks))
    return CausalViT(config, "space", frames=frames, size=size, classes=classes, altered=altered)
