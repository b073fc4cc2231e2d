"""Attention across the frames' pooled features, as temporal blocks for `--insert features --layout BTC`."""

import torch
from torch import Tensor, nn

from framecost.models.backbones.vit import Block, ViTConfig


class WithoutPosition(Block):
    """One transformer block over the frames' features."""

    def __init__(self, channels: int) -> None:
        super().__init__(ViTConfig(channels, heads=4))


class WithPosition(WithoutPosition):
    """One transformer block over the frames' features, with an embedding of each frame's position."""

    def __init__(self, channels: int, frames: int) -> None:
        super().__init__(channels)
        # A ViT's small embedding would take longer to grow than the tasks train for.
        self.time_embed = nn.Parameter(torch.randn(frames, channels))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x + self.time_embed)
