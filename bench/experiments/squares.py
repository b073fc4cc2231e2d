"""The parts of the article's experiments: noisy videos of a growing or shrinking square, and how they are classified.

Untrained filters give each frame's features. A readout, which is a linear classifier, is the only part that is fitted.
"""

import torch
from torch import Tensor, nn

from framecost.models.parts.framewise import FrameFeatures

# A frame's side in pixels.
SIZE = 24
# The length of a frame's feature vector.
FEATURES = 8
# The standard deviation of each pixel's noise. A square's pixels are 1, and the others 0.
_NOISE = 0.1
# The readout is a ridge regression, which penalises its squared weights by this factor.
_RIDGE_PENALTY = 1e-3


def noise(videos: int, frames: int, size: int = SIZE) -> Tensor:
    """Draw (videos, 1, T, H, W) Gaussian noise."""
    return _NOISE * torch.randn(videos, 1, frames, size, size)


def growing_squares(videos: int, frames: int, size: int = SIZE) -> Tensor:
    """Draw (videos, 1, T, H, W) squares without noise. At size 24 a side grows from 4 to 16, near the middle."""
    # Each frame has its own length of side, in pixels.
    sides = torch.linspace(size / 6, size * 2 / 3, frames).round()[:, None]
    lowest_centre = size * 3 // 8
    past_highest_centre = max(size * 5 // 8, lowest_centre + 1)
    # The first axis holds the row and the column.
    centres = torch.randint(lowest_centre, past_highest_centre, (2, videos, 1, 1))
    top_left = centres - sides // 2
    offsets = torch.arange(size) - top_left
    # These (videos, T, size) masks are true for the rows and the columns that the square covers.
    rows, columns = (offsets >= 0) & (offsets < sides)
    squares: Tensor = (rows[..., :, None] & columns[..., None, :]).float()
    return squares.unsqueeze(1)


def reversed_pairs(pairs: int, frames: int, size: int = SIZE) -> tuple[Tensor, Tensor]:
    """Draw clips of growing squares, followed by the same clips backwards, and labels that are true for the latter."""
    clips = growing_squares(pairs, frames, size) + noise(pairs, frames, size)
    return torch.cat([clips, clips.flip(2)]), torch.arange(2 * pairs) >= pairs


def frozen_features() -> FrameFeatures:
    """Make the untrained network for each frame: random 5 x 5 filters, a ReLU and an average over the frame."""
    filters = nn.Conv2d(1, FEATURES, 5, bias=False)
    nn.init.normal_(filters.weight)
    # `FrameFeatures` runs these layers on each frame, and so turns (videos, 1, T, H, W) into (videos, T, FEATURES).
    return FrameFeatures(nn.Sequential(filters, nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()))


def standardised(values: Tensor, like: Tensor) -> Tensor:
    """Standardise each feature, which is the last axis, by its mean and deviation in `like`."""
    deviation, mean = torch.std_mean(like.flatten(0, -2), 0)
    return (values - mean) / deviation.masked_fill(deviation == 0, 1)


def readout_accuracy(train: Tensor, train_labels: Tensor, test: Tensor, test_labels: Tensor) -> float:
    """Fit a ridge regression to the training labels as -1 and 1, and return the test accuracy of its sign."""

    def design_matrix(features: Tensor) -> Tensor:
        """Standardise the features, and add a column of ones for the intercept."""
        return nn.functional.pad(standardised(features.double(), train.double()), (0, 1), value=1)

    inputs = design_matrix(train)
    targets = 2 * train_labels.double() - 1
    penalty = _RIDGE_PENALTY * torch.eye(inputs.shape[1], dtype=inputs.dtype)
    weights = torch.linalg.solve(inputs.T @ inputs + penalty, inputs.T @ targets)
    predictions = design_matrix(test) @ weights > 0
    return float((predictions == test_labels).double().mean())


def reversal_gap(outputs: Tensor) -> float:
    """The largest difference between a clip's output and its reversal's, divided by the largest output.

    The second half of `outputs` must belong to the reversals of the first half. 0 means that order made no difference.
    """
    forwards, backwards = outputs.chunk(2)
    return float((forwards - backwards).abs().max() / outputs.abs().max().clamp(min=1e-30))
