"""From decoded pictures to a network's input."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from framecost.bench.records.case import Case
from framecost.bench.video.container import Picture
from framecost.sampling import crops

# The usual normalisation for Kinetics.
MEAN, DEVIATION = 0.45, 0.225
# Corner crops need a margin: 224 is cut from 256.
_MARGIN = 8 / 7


def resized(picture: Picture, width: int, height: int) -> Picture:
    """Bilinear, without antialiasing: within one grey level of OpenCV's default."""
    shareable = picture if picture.flags.writeable and min(picture.strides) > 0 else picture.copy()
    planes = torch.from_numpy(shareable)[None].permute(0, 3, 1, 2)
    return nn.functional.interpolate(planes, (height, width), mode="bilinear")[0].permute(1, 2, 0).contiguous().numpy()


def _with_channels(pictures: Picture, channels: int | None) -> Picture:
    """One channel is the grey picture. Any other number takes red, green and blue in turn."""
    if channels == 1:
        grey = Image.fromarray(np.ascontiguousarray(pictures).reshape(-1, *pictures.shape[-2:])).convert("L")
        return np.array(grey).reshape(*pictures.shape[:-1], 1)
    return pictures if channels in (None, 3) else np.ascontiguousarray(pictures[..., np.arange(channels or 3) % 3])


def centred(picture: Picture, case: Case) -> Picture:
    """The largest middle part that has the shape of the case's frames, as one of them."""
    (height, width), whole = case.sides(), picture.shape[:2]
    scale = min(whole[0] / height, whole[1] / width)
    down, across = (max(1, round(side * scale)) for side in (height, width))
    ((top, left, _),) = crops(whole[0], whole[1], (down, across))
    return _with_channels(resized(picture[top : top + down, left : left + across], width, height), case.channels)


def ready_to_crop(picture: Picture, case: Case, count: int) -> Picture:
    """Resize a picture until it just covers the case's frames, or a little more for five or ten crops."""
    height, width = picture.shape[:2]
    down, across = (round(side * (_MARGIN if count >= 5 else 1)) for side in case.sides())
    scale = max(down / height, across / width)
    return resized(picture, round(width * scale), round(height * scale))


def cropped(clip: Sequence[Picture], case: Case, count: int) -> Iterator[Picture]:
    """Each crop as (T, H, W, C)."""
    height, width = case.sides()
    for top, left, flipped in crops(clip[0].shape[0], clip[0].shape[1], (height, width), count):
        parts = (picture[top : top + height, left : left + width] for picture in clip)
        yield _with_channels(np.stack([part[:, ::-1] if flipped else part for part in parts]), case.channels)


def to_input(pictures: Picture, device: str, dtype: str) -> Tensor:
    """(B, ..., H, W, C) to (B, C, ..., H, W). Bytes cross to the device, as floats would be four times as many."""
    sent = torch.from_numpy(pictures).to(device).movedim(-1, 1)
    floats = sent.to(getattr(torch, dtype), memory_format=torch.contiguous_format)
    return floats.div_(255 * DEVIATION).sub_(MEAN / DEVIATION)


def to_pictures(clip: Tensor) -> Picture:
    """A (C, T, H, W) input as (T, H, W, C) bytes again, for a model that has its own way to prepare them."""
    frames = (frame.cpu().float().mul(255 * DEVIATION).add_(255 * MEAN) for frame in clip.permute(1, 2, 3, 0))
    return np.stack([frame.round_().clamp_(0, 255).byte().numpy() for frame in frames])
