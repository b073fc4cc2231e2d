"""Noisy videos of a square that grows or shrinks, and a frozen image network to look at them."""

import torch
from torch import Tensor, nn

from framecost.models.parts.framewise import FrameFeatures

SIZE, FEATURES = 24, 8
_NOISE = 0.1


def noise(videos: int, frames: int, size: int = SIZE) -> Tensor:
    return _NOISE * torch.randn(videos, 1, frames, size, size)


def growing_squares(videos: int, frames: int, size: int = SIZE) -> Tensor:
    """(B, 1, T, H, W) without noise. At size 24 the side goes from 4 to 16, around a point near the middle."""
    sides = torch.linspace(size / 6, size * 2 / 3, frames).round()[:, None]
    centres = torch.randint(size * 3 // 8, max(size * 5 // 8, size * 3 // 8 + 1), (2, videos, 1, 1))
    from_edge = torch.arange(size) - (centres - sides // 2)
    rows, columns = (from_edge >= 0) & (from_edge < sides)
    squares: Tensor = (rows[..., :, None] & columns[..., None, :]).float()
    return squares.unsqueeze(1)


def reversed_pairs(pairs: int, frames: int, size: int = SIZE) -> tuple[Tensor, Tensor]:
    """Growing squares, then the same clips backwards, with labels that are true for the second half."""
    clips = growing_squares(pairs, frames, size) + noise(pairs, frames, size)
    return torch.cat([clips, clips.flip(2)]), torch.arange(2 * pairs) >= pairs


def frozen_features() -> FrameFeatures:
    """Random 5 x 5 filters, a ReLU and an average over the frame."""
    filters = nn.Conv2d(1, FEATURES, 5, bias=False)
    nn.init.normal_(filters.weight)
    return FrameFeatures(nn.Sequential(filters, nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()))


def standardised(values: Tensor, like: Tensor) -> Tensor:
    """Standardise each feature, which is the last axis, by its mean and deviation in `like`."""
    deviation, mean = torch.std_mean(like.flatten(0, -2), 0)
    return (values - mean) / deviation.masked_fill(deviation == 0, 1)
