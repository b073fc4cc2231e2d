"""From decoded pictures to a network's input."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from framecost.bench.video.pictures import Picture
from framecost.sampling import crops

# The usual normalisation for Kinetics.
_MEAN, _DEVIATION = 0.45, 0.225
# Corner crops need a margin: 224 is cut from 256.
_MARGIN = 8 / 7


def _resized(picture: Picture, width: int, height: int) -> Picture:
    return np.asarray(cv2.resize(picture, (width, height), interpolation=cv2.INTER_LINEAR), np.uint8)


def centre_square(picture: Picture, size: int) -> Picture:
    side = min(picture.shape[:2])
    ((top, left, _),) = crops(picture.shape[0], picture.shape[1], side)
    return _resized(picture[top : top + side, left : left + side], size, size)


def ready_to_crop(picture: Picture, size: int, count: int) -> Picture:
    """Resize a picture's shorter side to `size`, or to a little more for five or ten crops."""
    height, width = picture.shape[:2]
    scale = round(size * (_MARGIN if count >= 5 else 1)) / min(height, width)
    return _resized(picture, round(width * scale), round(height * scale))


def cropped(clip: Sequence[Picture], size: int, count: int) -> Iterator[Picture]:
    """Each crop as (T, size, size, 3)."""
    height, width = clip[0].shape[:2]
    for top, left, flipped in crops(height, width, size, count):
        squares = (picture[top : top + size, left : left + size] for picture in clip)
        yield np.stack([cv2.flip(square, 1) if flipped else square for square in squares])


def to_input(pictures: Picture, device: str, dtype: str) -> Tensor:
    """(B, ..., H, W, 3) to (B, 3, ..., H, W). Bytes cross to the device, as floats would be four times as many."""
    sent = torch.from_numpy(pictures).to(device).movedim(-1, 1)
    floats = sent.to(getattr(torch, dtype), memory_format=torch.contiguous_format)
    return floats.div_(255 * _DEVIATION).sub_(_MEAN / _DEVIATION)
