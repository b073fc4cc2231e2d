"""What the tasks share: noisy videos of a square that grows or shrinks, frozen features, and a linear readout."""

import torch
from torch import Tensor, nn

from framecost.models.parts.framewise import FrameFeatures

SIZE, FEATURES = 24, 8
_NOISE = 0.1
_RIDGE = 1e-3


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


def readout_accuracy(train: Tensor, train_labels: Tensor, test: Tensor, test_labels: Tensor) -> float:
    """Ridge regression on the labels as -1 and 1, with a constant term."""
    seen, unseen = (nn.functional.pad(standardised(x.double(), train.double()), (0, 1), value=1) for x in (train, test))
    penalty = _RIDGE * torch.eye(seen.shape[1], dtype=seen.dtype)
    weights = torch.linalg.solve(seen.T @ seen + penalty, seen.T @ (2 * train_labels.double() - 1))
    return float(((unseen @ weights > 0) == test_labels).double().mean())


def reversal_gap(outputs: Tensor) -> float:
    """The largest difference between a clip's output and its reversal's, over the largest output."""
    forwards, backwards = outputs.chunk(2)
    return float((forwards - backwards).abs().max() / outputs.abs().max().clamp(min=1e-30))
