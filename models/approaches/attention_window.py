"""Attention inside shifted windows of frames, after Video Swin (Liu et al., 2022)."""

import torch
from torch import Tensor

from framecost.models.backbones.catalog import ViTName, altered_blocks, vit_config
from framecost.models.backbones.vit import ViTConfig
from framecost.models.claims import (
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
from framecost.models.parts.timesformer import TOKENS, SinusoidViT, TemporalBlock
from framecost.models.registry import modern


class WindowBlock(TemporalBlock):
    """Attends inside windows, each as a sequence of its own. If `shift` is not 0, the first has that many frames."""

    def __init__(self, config: ViTConfig, window: int, shift: int) -> None:
        super().__init__(config)
        self.window, self.shift = window, shift

    def forward(self, x: Tensor, frames: int = 1) -> Tensor:
        frames, (_, tokens, width) = int(frames), x.shape
        first = min(self.shift, frames)
        last = (frames - first) % self.window
        # The whole windows are one batch, and a short one at either end is another.
        runs = [length for length in (first, frames - first - last, last) if length]
        attended = [
            self.attn(run.reshape(-1, min(length, self.window) * tokens, width)).view(run.shape)
            for length, run in zip(runs, self.norm1(x).unflatten(0, (-1, frames)).split(runs, 1), strict=True)
        ]
        return self.feed_forward(x + (torch.cat(attended, 1) if len(runs) > 1 else attended[0]).flatten(0, 1))


def _extra_products(trial: Trial) -> int:
    """A block's products with the other frames of whole windows."""
    return int(2 * trial.frames * (trial.options["window"] - 1) * (trial.patches + 1) ** 2 * token_width(trial))


CLAIMS = [
    NO_EXTRA_PARAMETERS,
    Claim(
        "a block's products cost 2T × window × (N + 1)²D, which is linear in T",
        "extra_macs",
        _extra_products,
        at={"frames": (8, 16), "patches": (49,), "window": (2, 4), "blocks": (1,)},
    ),
    Claim(
        "a shifted block costs less, as its windows at the ends are short",
        "extra_macs",
        lambda trial: altered_depth(trial) * _extra_products(trial),
        at={"frames": (8, 16), "patches": (49,), "window": (4,), "blocks": (2,)},
        relation="<",
    ),
    Claim(
        "field is blocks × window frames",
        "receptive_field",
        lambda trial: altered_depth(trial) * trial.options["window"],
        at={"window": (2, 4), "blocks": (1, 3)},
    ),
    order_is("sensitive"),
]


@modern("attention-window", growth=WINDOW_GROWTH, baseline="attention-space", claims=CLAIMS, time_layer=TOKENS)
def attention_window(
    *,
    frames: int,
    size: Size,
    classes: int,
    backbone: ViTName = "vit-s16",
    window: Count = 4,
    blocks: Count | None = None,
) -> SinusoidViT:
    """Attend inside windows of frames, which every second block shifts by half."""
    config = vit_config(backbone)
    altered = (WindowBlock(config, window, index % 2 * (window // 2)) for index in altered_blocks(backbone, blocks))
    return SinusoidViT(config, "space", frames=frames, size=size, classes=classes, altered=altered)
