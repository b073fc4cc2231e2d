"""Resize, crop and normalise decoded pictures into a network's input."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from framecost.bench.records.case import Case
from framecost.bench.video.container import Picture
from framecost.sampling import crops

# The mean and the standard deviation by which models trained on the Kinetics data set usually normalise RGB values
# that run from 0 to 1.
MEAN = 0.45
DEVIATION = 0.225
# Five-crop and ten-crop testing cut the corners from a larger picture, by convention 224 pixels from 256.
_CORNER_CROP_SCALE = 256 / 224


def resized(picture: Picture, width: int, height: int) -> Picture:
    """Resize bilinearly, without antialiasing. The result is within one grey level of OpenCV's default resize."""
    # torch.from_numpy warns of a read-only array, and refuses negative strides.
    if not picture.flags.writeable or min(picture.strides) <= 0:
        picture = picture.copy()
    batch = torch.from_numpy(picture)[None].permute(0, 3, 1, 2)
    batch = nn.functional.interpolate(batch, (height, width), mode="bilinear")
    return batch[0].permute(1, 2, 0).contiguous().numpy()


def _with_channels(pictures: Picture, channels: int | None) -> Picture:
    """Convert (..., H, W, 3) RGB to `channels` channels. One is grey, and any other number cycles through R, G, B."""
    if channels is None or channels == 3:
        return pictures
    if channels == 1:
        # Pillow converts one image at a time, so the pictures are stacked into one tall image.
        tall = np.ascontiguousarray(pictures).reshape(-1, *pictures.shape[-2:])
        grey = Image.fromarray(tall).convert("L")
        return np.array(grey).reshape(*pictures.shape[:-1], 1)
    return np.ascontiguousarray(pictures[..., np.arange(channels) % 3])


def centred(picture: Picture, case: Case) -> Picture:
    """Cut the largest centre crop with the aspect ratio of the case's frames, and give it their size and channels."""
    height, width = case.sides()
    picture_height, picture_width = picture.shape[:2]
    scale = min(picture_height / height, picture_width / width)
    crop_height = max(1, round(height * scale))
    crop_width = max(1, round(width * scale))
    # `crops` lists each crop's top, left and whether it is mirrored. By default it gives only the centre crop.
    top, left, _ = crops(picture_height, picture_width, (crop_height, crop_width))[0]
    crop = picture[top : top + crop_height, left : left + crop_width]
    return _with_channels(resized(crop, width, height), case.channels)


def ready_to_crop(picture: Picture, case: Case, crop_count: int) -> Picture:
    """Resize a picture until it just covers the case's frames, or a little more for five or ten crops."""
    height, width = picture.shape[:2]
    margin = _CORNER_CROP_SCALE if crop_count >= 5 else 1
    least_height, least_width = (round(side * margin) for side in case.sides())
    scale = max(least_height / height, least_width / width)
    return resized(picture, round(width * scale), round(height * scale))


def cropped(clip: Sequence[Picture], case: Case, crop_count: int) -> Iterator[Picture]:
    """Yield `crop_count` crops of a clip at the size of the case's frames, each as (T, H, W, C)."""
    height, width = case.sides()
    for top, left, flipped in crops(clip[0].shape[0], clip[0].shape[1], (height, width), crop_count):
        frames = [picture[top : top + height, left : left + width] for picture in clip]
        if flipped:
            frames = [frame[:, ::-1] for frame in frames]
        yield _with_channels(np.stack(frames), case.channels)


def to_input(pictures: Picture, device: str, dtype: str) -> Tensor:
    """Convert (B, ..., H, W, C) bytes to a normalised (B, C, ..., H, W) tensor on the device."""
    # The pictures are sent to the device as bytes, because float32 would take four times as much.
    on_device = torch.from_numpy(pictures).to(device).movedim(-1, 1)
    floats = on_device.to(getattr(torch, dtype), memory_format=torch.contiguous_format)
    return floats.div_(255 * DEVIATION).sub_(MEAN / DEVIATION)


def to_pictures(clip: Tensor) -> Picture:
    """Convert a normalised (C, T, H, W) clip back to (T, H, W, C) bytes, for a model with its own preprocessing."""
    frames = (frame.cpu().float().mul(255 * DEVIATION).add_(255 * MEAN) for frame in clip.permute(1, 2, 3, 0))
    return np.stack([frame.round_().clamp_(0, 255).byte().numpy() for frame in frames])
