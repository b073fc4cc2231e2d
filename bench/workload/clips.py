"""The clips that models are timed on: synthetic, or from the middle of a case's video."""

from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from framecost.bench.host.machine import on_one_thread
from framecost.bench.records.case import Case
from framecost.bench.video.pictures import Picture
from framecost.bench.video.preparing import centred, to_input
from framecost.bench.video.reading import FrameSampler, sample

DRIFT_PIXELS = (1, 2)
_GRAIN_PIXELS = 8
CAMERA = (720, 1280)
_CAMERA_ZOOM, _CAMERA_FRAMES = 4, 4


def drifting_texture(batch: int, channels: int, frames: int, *sides: int, seed: int = 0) -> Tensor:
    """A (B, C, T, H, W) clip of smooth noise that moves down and right by DRIFT_PIXELS a frame."""
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randn(batch, channels, *(max(2, side // _GRAIN_PIXELS) for side in sides), generator=generator)
    texture = nn.functional.interpolate(coarse, sides, mode="bicubic")
    down, right = DRIFT_PIXELS
    return torch.stack([texture.roll((down * t, right * t), (2, 3)) for t in range(frames)], 2)


def clip_of(case: Case) -> Tensor:
    if case.video is None:
        with on_one_thread():
            return drifting_texture(*case.clip_shape())
    sampled = sample(Path(case.video), FrameSampler(case.frames), partial(centred, case=case), case.threads)
    pictures = np.stack([sampled.pictures[index] for index in sampled.indices[0]])
    return to_input(pictures[None], "cpu", "float32").repeat(case.batch, 1, 1, 1, 1)


def camera_frames(case: Case) -> list[Picture]:
    """A few frames as a camera would deliver them."""
    if case.video:
        return list(sample(Path(case.video), FrameSampler(_CAMERA_FRAMES), lambda picture: picture).pictures.values())
    height, width = CAMERA
    texture = drifting_texture(1, 3, 1, *[height // _CAMERA_ZOOM] * 2)[0, :, 0].permute(1, 2, 0)
    picture = cv2.resize((50 * texture + 128).clamp(0, 255).byte().contiguous().numpy(), (width, height))
    steps = (_CAMERA_ZOOM * t * np.array(DRIFT_PIXELS) for t in range(_CAMERA_FRAMES))
    return [np.roll(picture, tuple(step), (0, 1)).astype(np.uint8) for step in steps]
