"""From decoded pictures, which are (H, W, 3) RGB bytes, to a network's input."""

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Picture = NDArray[np.uint8]
# The usual normalisation for Kinetics.
_MEAN, _DEVIATION = 0.45, 0.225


def centre_square(picture: Picture, size: int) -> Picture:
    height, width = picture.shape[:2]
    side = min(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    square = picture[top : top + side, left : left + side]
    return np.asarray(cv2.resize(square, (size, size), interpolation=cv2.INTER_LINEAR), np.uint8)


def to_input(pictures: Picture, device: str, dtype: str) -> Tensor:
    """(B, ..., H, W, 3) to (B, 3, ..., H, W). Bytes cross to the device, as floats would be four times as many."""
    sent = torch.from_numpy(pictures).to(device).movedim(-1, 1)
    floats = sent.to(getattr(torch, dtype), memory_format=torch.contiguous_format)
    return floats.div_(255 * _DEVIATION).sub_(_MEAN / _DEVIATION)
