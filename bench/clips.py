"""The synthetic clip that models are timed on."""

import torch
from torch import Tensor, nn

DRIFT_PIXELS = (1, 2)
_GRAIN_PIXELS = 8


def drifting_texture(batch: int, frames: int, size: int) -> Tensor:
    """A (B, 3, T, H, W) clip of smooth noise that moves down and right by DRIFT_PIXELS a frame."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.randn(batch, 3, *[max(2, size // _GRAIN_PIXELS)] * 2, generator=generator)
    texture = nn.functional.interpolate(coarse, size, mode="bicubic")
    down, right = DRIFT_PIXELS
    return torch.stack([texture.roll((down * t, right * t), (2, 3)) for t in range(frames)], 2)
