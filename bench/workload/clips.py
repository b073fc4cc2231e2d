"""The clips that models are timed on: synthetic, or from the middle of a case's video."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from framecost.bench.host.machine import on_one_thread
from framecost.bench.records.case import Case
from framecost.bench.video.pictures import Picture
from framecost.bench.video.preparing import centred, resized, to_input
from framecost.bench.video.reading import FrameSampler, sample

DRIFT_PIXELS = (1, 2)
_GRAIN_PIXELS = 8
CAMERA = (720, 1280)
_CAMERA_ZOOM, _CAMERA_FRAMES = 4, 4
# Neither divides a side of the camera.
_PAN_PIXELS = (7, 11)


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


def camera(case: Case) -> Iterator[Picture]:
    """Frames as a camera would deliver them. The view pans, so that none comes twice in 11,520 synthetic ones."""
    if case.video:
        sampled = sample(Path(case.video), FrameSampler(_CAMERA_FRAMES), lambda picture: picture)
        pictures = list(sampled.pictures.values())
    else:
        texture = drifting_texture(1, 3, 1, *[CAMERA[0] // _CAMERA_ZOOM] * 2)[0, :, 0].permute(1, 2, 0)
        pictures = [resized((50 * texture + 128).clamp(0, 255).byte().contiguous().numpy(), *CAMERA[::-1])]
    steps = enumerate(itertools.cycle(pictures))
    return (np.roll(picture, (step * _PAN_PIXELS[0], step * _PAN_PIXELS[1]), (0, 1)) for step, picture in steps)
