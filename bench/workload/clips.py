"""The clips that models are timed on: synthetic, or from a video.

In shapes, B is the batch, C the channels, T the frames, H the height and W the width. A "picture" is one frame as an
(H, W, C) array of bytes. The "camera" simulates a live video, for a model that streams.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from framecost.bench.host.machine import on_one_thread
from framecost.bench.records.case import Case
from framecost.bench.video.container import Picture
from framecost.bench.video.preparing import centred, resized, to_input
from framecost.bench.video.reading import FrameSampler, sample

# Counting must not need the memory that a long clip takes. So no input with more elements than this is allocated for
# a count, or to detect a model's layout.
LARGEST_TRIED_CLIP = 50e6
# How far the synthetic texture moves in each frame: down, and to the right.
DRIFT_PIXELS = (1, 2)
# The texture is random noise that has been enlarged by this factor, which makes it smooth.
_GRAIN_PIXELS = 8
# The height and the width of the simulated camera's frames.
CAMERA = (720, 1280)
# The camera's picture is a small texture, enlarged by this factor in height.
_CAMERA_ZOOM = 4
# With --video, the camera cycles through this many of the video's frames.
_CAMERA_FRAMES = 4
# How far the camera's picture moves in each frame, down and to the right, wrapping around. Neither step shares a factor
# with its side of CAMERA, so a synthetic frame comes again only after lcm(720, 1280) = 11,520 frames.
_PAN_PIXELS = (7, 11)


def drifting_texture(batch: int, channels: int, frames: int, *sides: int, seed: int = 0) -> Tensor:
    """Make a (B, C, T, H, W) clip of smooth noise that moves down and right by DRIFT_PIXELS a frame.

    `sides` are the height and the width.
    """
    generator = torch.Generator().manual_seed(seed)
    coarse_sides = [max(2, side // _GRAIN_PIXELS) for side in sides]
    coarse = torch.randn(batch, channels, *coarse_sides, generator=generator)
    texture = nn.functional.interpolate(coarse, sides, mode="bicubic")
    down, right = DRIFT_PIXELS
    return torch.stack([texture.roll((down * frame, right * frame), (2, 3)) for frame in range(frames)], 2)


def clip_of(case: Case) -> Tensor:
    """Make the case's (B, C, T, H, W) clip: from the middle of its video, or synthetic if it has none."""
    if case.video is None:
        # Several workers may do this at once, and more threads in each would mostly wait for each other.
        with on_one_thread():
            return drifting_texture(*case.clip_shape())
    # This decodes one clip of consecutive frames. `centred` crops each picture at its centre, to the case's size.
    sampled = sample(
        Path(case.video), FrameSampler(case.frames), shrink=partial(centred, case=case), threads=case.threads
    )
    # `indices` lists the frame numbers of each clip, and `pictures` maps a frame number to its picture.
    pictures = np.stack([sampled.pictures[index] for index in sampled.indices[0]])
    # `to_input` normalises the bytes, and moves the channels to the second axis.
    return to_input(pictures[None], "cpu", "float32").repeat(case.batch, 1, 1, 1, 1)


def _synthetic_camera_picture() -> Picture:
    height, width = CAMERA
    side = height // _CAMERA_ZOOM
    # This is one RGB frame of one clip, as (H, W, C).
    texture = drifting_texture(1, 3, 1, side, side)[0, :, 0].permute(1, 2, 0)
    # The texture's values are about standard normal, so this spreads them over the range of a byte.
    as_bytes = (50 * texture + 128).clamp(0, 255).byte()
    return resized(as_bytes.contiguous().numpy(), width, height)


def camera(case: Case) -> Iterator[Picture]:
    """Give endless full-size frames, as a live camera would. The view pans, so that no model can cache a frame."""
    if case.video:
        sampled = sample(Path(case.video), FrameSampler(_CAMERA_FRAMES), shrink=lambda picture: picture)
        pictures = list(sampled.pictures.values())
    else:
        pictures = [_synthetic_camera_picture()]
    down, right = _PAN_PIXELS
    steps = enumerate(itertools.cycle(pictures))
    return (np.roll(picture, (step * down, step * right), (0, 1)) for step, picture in steps)
