"""Real clips, cut from videos and prepared as a trained model expects them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from framecost.bench.records.case import Case
from framecost.bench.video.container import Picture
from framecost.bench.video.preparing import DEVIATION, MEAN, cropped, ready_to_crop, resized
from framecost.bench.video.reading import FrameSampler, Sampled, sample
from framecost.errors import InputError, UnsupportedError
from framecost.models.outside.hub import preprocessed, processor_source, protocol_of_processor
from framecost.models.protocol import Protocol, require_unit_range
from framecost.models.registry import lookup
from framecost.sampling import crops

CALIBRATION_CLIPS = 16
_USUAL = Protocol("dense", 1, mean=(MEAN,), deviation=(DEVIATION,))


def _sides_before_the_crop(protocol: Protocol, case: Case) -> tuple[int, ...]:
    """Return the shorter side to resize to, or both sides, or none if the picture need only cover the crop."""
    scale = min(case.sides()) / protocol.crop if protocol.crop else 1
    return tuple(round(scale * side) for side in protocol.resize or ())


def _ready_to_crop(picture: Picture, protocol: Protocol, case: Case, count: int) -> Picture:
    if not (sides := _sides_before_the_crop(protocol, case)):
        return ready_to_crop(picture, case, count)
    shorter, rounded = min(picture.shape[:2]), int if protocol.rounds_as_torchvision else round
    height, width = sides if len(sides) == 2 else (rounded(sides[0] * side / shorter) for side in picture.shape[:2])
    if height < case.sides()[0] or width < case.sides()[1]:
        # A picture of another shape than the crop must still cover it.
        return ready_to_crop(picture, case, 1)
    if protocol.filter:
        picture = np.array(Image.fromarray(picture).resize((width, height), Image.Resampling[protocol.filter.upper()]))
    else:
        picture = resized(picture, width, height)
    if count == 1 and protocol.rounds_as_torchvision:
        top, left = (round((whole - part) / 2) for whole, part in zip((height, width), case.sides(), strict=True))
        return picture[top : top + case.sides()[0], left : left + case.sides()[1]]
    return picture


@dataclass(frozen=True)
class Footage:
    """How clips are cut from videos. int8 is calibrated on `files`, and checked on `other_files`.

    What was `asked` comes first, then each model's own protocol, which for the user's models is in `stated`.
    """

    files: tuple[Path, ...] = ()
    other_files: tuple[Path, ...] = ()
    asked: Protocol = field(default_factory=Protocol)
    stated: Mapping[str, Protocol] = field(default_factory=dict)

    @staticmethod
    def of(files: list[Path], cases: list[Case], asked: Protocol | None = None) -> "Footage":
        """Take evenly spaced files, in turn for calibrating and for checking."""
        count = min(len(files), 2 * CALIBRATION_CLIPS)
        spread = tuple(files[(2 * step + 1) * len(files) // (2 * count)] for step in range(count))
        stated = {case.model: lookup(case.model).protocol for case in cases}
        return Footage(spread[::2], spread[1::2], asked or Protocol(), stated)

    def swapped(self) -> "Footage":
        return replace(self, files=self.other_files, other_files=self.files)

    def protocol(self, case: Case) -> Protocol:
        protocol = _USUAL.under(self.stated.get(case.model) or lookup(case.model).protocol)
        protocol = replace(protocol, stride=None) if protocol.rate else protocol
        require_unit_range(protocol := protocol.under(self.asked), case.model)
        return protocol

    def processor(self, case: Case) -> str | None:
        """Where a hub model's own processor is, if that prepares the frames."""
        # A video-language model prepares its frames inside its workload.
        if self.asked.mean or self.asked.deviation or lookup(case.model).is_video_language:
            return None
        return processor_source(case.model, case.weights)

    def description(self, case: Case) -> str:
        protocol = self.protocol(case)
        step = f"at {protocol.rate:g} frames a second" if protocol.rate else f"at stride {protocol.stride or 1}"
        frames = "a frame from each segment" if protocol.sampler == "segments" else f"dense clips {step}"
        sides = " × ".join(map(str, _sides_before_the_crop(protocol, case)))
        resizing = f"a {protocol.filter or 'bilinear'} resize to {sides or 'cover the crop'}"
        if self.processor(case):
            return f"{frames}, and the model's own processor" + (f" with a resize to {sides}" if sides else "")
        mean, deviation = (", ".join(f"{n:g}" for n in each or ()) for each in (protocol.mean, protocol.deviation))
        return f"{frames}, {resizing}, and RGB from 0 to 1 less {mean}, over {deviation}"

    def preprocessing(self, case: Case) -> dict[str, Any]:
        """Describe how one picture becomes a stream's frame, for a program that has no framecost."""
        channels = case.channels or 3
        try:
            source = self.processor(case)
            protocol = protocol_of_processor(source, min(case.sides())) if source else self.protocol(case)
            _normalised(np.zeros((1, 1, 1, channels), np.uint8), protocol)
        except InputError:
            # Those errors advise options that a sweep does not have.
            raise InputError(
                "Its export needs a mean and a deviation for each channel, for RGB from 0 to 1. Set the module's "
                "input_mean and input_std to those, or save an hf: model's processor beside it."
            ) from None
        return {
            "layout": "BCHW",
            "batch": case.batch,
            "channels": channels,
            "resize": _sides_before_the_crop(protocol, case),
            "antialiased_by": protocol.filter and protocol.filter.upper(),
            "resize_rounds_down": bool(protocol.rounds_as_torchvision or source),
            "crop": case.sides(),
            "crop_rounds_down": not protocol.rounds_as_torchvision,
            "mean": protocol.mean,
            "std": protocol.deviation,
        }

    def read(self, path: Path, case: Case, views: tuple[int, int]) -> Sampled:
        protocol = self.protocol(case)
        sampler = FrameSampler(case.frames, protocol.sampler or "dense", protocol.stride or 1, views[0], protocol.rate)
        shrink = partial(_ready_to_crop, protocol=protocol, case=case, count=views[1])
        return sample(path, sampler, np.asarray if self.processor(case) else shrink, case.threads)

    def clips(self, sampled: Sampled, case: Case, count: int) -> Iterator[Tensor]:
        """`count` crops of each clip, as (1, C, T, H, W) in float32."""
        (height, width), protocol, processor = case.sides(), self.protocol(case), self.processor(case)
        for indices in sampled.indices:
            pictures = [sampled.pictures[index] for index in indices]
            if not processor:
                yield from (_normalised(crop, protocol) for crop in cropped(pictures, case, count))
                continue
            whole = preprocessed(processor, pictures, min(height, width), *self.asked.resize or ())
            for top, left, flipped in crops(whole.shape[3], whole.shape[4], (height, width), count):
                crop = whole[..., top : top + height, left : left + width]
                yield (crop.flip(4) if flipped else crop).contiguous()

    def _batches(self, case: Case, files: tuple[Path, ...], each: int) -> Iterator[Tensor]:
        """Yield `each` batches from every file. An unreadable file is skipped, and reported when it is measured."""
        for path in files:
            with suppress(InputError):
                clips = self.clips(self.read(path, case, (each, 1)), case, 1)
                yield from (clip.repeat(case.batch, 1, 1, 1, 1) for clip in clips)

    def calibration_clips(self, case: Case) -> list[Tensor]:
        """Cut batches from all over the files. If there is one file, every second batch is left for the check."""
        if self.other_files:
            return list(self._batches(case, self.files, max(1, CALIBRATION_CLIPS // len(self.files))))
        return list(self._batches(case, self.files, 2 * CALIBRATION_CLIPS))[::2]

    def checking_clips(self, case: Case) -> list[Tensor]:
        if self.other_files:
            return list(self._batches(case, self.other_files, 1))
        return list(self._batches(case, self.files, 2 * CALIBRATION_CLIPS))[1::2]


def _normalised(pictures: Picture, protocol: Protocol) -> Tensor:
    mean, deviation = torch.tensor(protocol.mean), torch.tensor(protocol.deviation)
    if {len(mean), len(deviation)} - {1, pictures.shape[-1]}:
        raise UnsupportedError(
            f"Its mean and deviation need one value, or one for each of {pictures.shape[-1]} channels. "
            "`framecost evaluate` takes --mean and --std."
        )
    return ((torch.from_numpy(pictures) / 255 - mean) / deviation).permute(3, 0, 1, 2)[None].contiguous()
