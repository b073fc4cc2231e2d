"""The clips that models are timed on: synthetic or from a video, and varied for each call to defeat caches."""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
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
from framecost.bench.workload.call import Call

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


# Enough to pass a test for a still picture, and too little to change what an adaptive model decides.
_NOISE_SHARE = 0.03
_MOST_BYTES_AHEAD = 2e6


def _range_of(tensor: Tensor) -> tuple[float, float] | None:
    """The range that its values must stay in, or None for a mask, whose values have a meaning."""
    low, high = map(float, tensor.aminmax())
    if low == high:
        return low, low + 1
    return (low, high) if high - low < float("inf") and ((tensor > low) & (tensor < high)).any() else None


class Variations:
    """Makes copies of a call whose clips each have other faint noise. The clips are its first and its largest input
    of numbers or pixels, and any with five axes."""

    def __init__(self, call: Call, seed: int = 0) -> None:
        self._call, self._generator = call, torch.Generator().manual_seed(seed)
        dense = [t for t in call.tensors() if t.layout == torch.strided and not t.is_nested]
        self.bytes = sum({id(tensor): tensor.nbytes for tensor in dense}.values())
        real = [t for t in dense if t.numel() and (t.is_floating_point() or (t.dtype == torch.uint8 and t.dim() > 3))]
        clips = [*real[:1], *sorted(real, key=Tensor.numel)[-1:], *(tensor for tensor in real if tensor.dim() >= 5)]
        self._ranges = {id(clip): ends for clip in clips if clip.dim() and (ends := _range_of(clip.detach()))}

    def _copy(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._ranges:
            return tensor.clone()
        low, high = self._ranges[id(tensor)]
        # One row serves all, as noise for a whole clip takes longer to draw than a small model takes to run.
        row = torch.rand(tensor.shape[-2:] if tensor.shape[-1] <= 4 else tensor.shape[-1:], generator=self._generator)
        if not tensor.is_floating_point():
            return tensor ^ (8 * row).to(tensor)
        return tensor.detach().lerp((low + (high - low) * row).to(tensor), _NOISE_SHARE)

    def __call__(self) -> Call:
        return self._call.on_copies(self._copy)


@dataclass
class _Stock:
    variations: Variations
    wanted: int = 1
    unused: deque[Call] = field(default_factory=deque)
    # Held past their calls, so that no instrument sees them freed, and the next clip gets another address.
    tensors: list[list[Tensor]] = field(default_factory=list)


@dataclass(frozen=True)
class FreshCall(Call):
    """Runs on a new variation of its inputs each time. `get_ready` makes them ahead, so that no clock sees it."""

    _stock: _Stock

    @staticmethod
    def of(call: Call) -> "FreshCall":
        return FreshCall(call.module, call.args, call.kwargs, _Stock(Variations(call)))

    def prepare_up_to(self, calls: int) -> int:
        """Have `get_ready` provide for so many calls, or for as many as stay in a cache. Returns how many."""
        self._stock.wanted = max(1, min(calls, int(_MOST_BYTES_AHEAD / (self._stock.variations.bytes or 1))))
        return self._stock.wanted

    def spare_bytes(self) -> int:
        """The size of the copies, which are no part of the model's memory."""
        return len(self._stock.tensors) * self._stock.variations.bytes

    def get_ready(self) -> None:
        stock = self._stock
        del stock.tensors[: -1 - len(stock.unused)]
        while len(stock.unused) < stock.wanted:
            stock.unused.append(call := stock.variations())
            stock.tensors.append(call.tensors())

    def __call__(self) -> object:
        if not self._stock.unused:
            self.get_ready()
        return self._stock.unused.popleft()()
