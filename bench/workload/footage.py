"""Real clips, cut from videos and prepared as a trained model expects them.

A model's protocol says how: its sampling of frames, its resize and crop, and its mean and standard deviation.

A protocol samples in one of two ways. A "dense" clip takes frames that are `stride` apart, or `rate` frames from each
second. "segments" cuts the video into equal parts, and takes a frame from each. A protocol's `crop` is the side of the
crop for which its `resize` is meant, its `filter` names one of Pillow's filters for resizing, and
`rounds_as_torchvision` says that sizes and corners are rounded as torchvision rounds them.

A "picture" is one frame as an (H, W, C) array of bytes. In shapes, B is the batch, C the channels, T the frames, H the
height and W the width. A "processor" is the object with which a Hugging Face model prepares its own frames.
"""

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

# A model that is quantised to int8 is calibrated on about this many clips, and checked on as many others.
CALIBRATION_CLIPS = 16
# This applies wherever neither the model nor the user states a setting. It takes consecutive frames, and normalises
# them by the values that are usual for models trained on Kinetics.
_DEFAULT_PROTOCOL = Protocol(sampler="dense", stride=1, mean=(MEAN,), deviation=(DEVIATION,))


def _sides_before_the_crop(protocol: Protocol, case: Case) -> tuple[int, ...]:
    """Return the size to which a picture is resized before it is cropped.

    One number is the length of the shorter side, and two are the height and the width. An empty tuple means that the
    protocol states no size, so the picture need only be large enough for the crop.
    """
    if protocol.resize is None:
        return ()
    # The protocol's resize belongs to its own size of crop, and is scaled if the case has another.
    scale = min(case.sides()) / protocol.crop if protocol.crop else 1
    return tuple(round(scale * side) for side in protocol.resize)


def _resized_by_protocol(picture: Picture, protocol: Protocol, case: Case, crop_count: int) -> Picture:
    """Resize a picture as the protocol says, so that `crop_count` crops of the case's size can be cut from it."""
    sides = _sides_before_the_crop(protocol, case)
    if not sides:
        # This makes the picture just large enough for the crops.
        return ready_to_crop(picture, case, crop_count)
    if len(sides) == 2:
        height, width = sides
    else:
        shorter_side = min(picture.shape[:2])
        to_pixels = int if protocol.rounds_as_torchvision else round
        height, width = (to_pixels(sides[0] * side / shorter_side) for side in picture.shape[:2])
    crop_height, crop_width = case.sides()
    if height < crop_height or width < crop_width:
        # The protocol's size is too small for this crop, as it is for a wide crop of a tall picture. So the picture is
        # made just large enough for one crop.
        return ready_to_crop(picture, case, crop_count=1)
    if protocol.filter:
        picture = np.array(Image.fromarray(picture).resize((width, height), Image.Resampling[protocol.filter.upper()]))
    else:
        picture = resized(picture, width, height)
    if crop_count == 1 and protocol.rounds_as_torchvision:
        # torchvision rounds a centre crop's corner to the nearest pixel, and framecost's crops round it down. So this
        # crop is cut here.
        top = round((height - crop_height) / 2)
        left = round((width - crop_width) / 2)
        return picture[top : top + crop_height, left : left + crop_width]
    return picture


def _listed(numbers: tuple[float, ...] | None) -> str:
    assert numbers is not None, "The default protocol has a mean and a deviation."
    return ", ".join(f"{number:g}" for number in numbers)


@dataclass(frozen=True)
class Footage:
    """How clips are cut from videos for each case, and which videos calibrate int8."""

    # A model that is quantised to int8 is calibrated on `files`, and checked on `other_files`.
    files: tuple[Path, ...] = ()
    other_files: tuple[Path, ...] = ()
    # The settings that the user has given. They override each model's own protocol.
    user_protocol: Protocol = field(default_factory=Protocol)
    # Each model's own protocol, by the model's name. The command's process looks these up, and passes them to workers.
    model_protocols: Mapping[str, Protocol] = field(default_factory=dict)

    @staticmethod
    def of(files: list[Path], cases: list[Case], asked: Protocol | None = None) -> "Footage":
        """Pick evenly spaced files, and use them alternately for calibrating and for checking."""
        count = min(len(files), 2 * CALIBRATION_CLIPS)
        # Each file is the middle one of `count` equal parts of the list.
        picked = tuple(files[(2 * part + 1) * len(files) // (2 * count)] for part in range(count))
        stated = {case.model: lookup(case.model).protocol for case in cases}
        return Footage(picked[::2], picked[1::2], Protocol() if asked is None else asked, stated)

    def swapped(self) -> "Footage":
        """Exchange the files for calibrating with those for checking."""
        return replace(self, files=self.other_files, other_files=self.files)

    def protocol(self, case: Case) -> Protocol:
        """Combine the default protocol, the model's own and the user's settings. Each overrides those before it."""
        models_own = (
            self.model_protocols[case.model] if case.model in self.model_protocols else lookup(case.model).protocol
        )
        # `a.under(b)` is the protocol `a`, with each setting that `b` states replaced.
        protocol = _DEFAULT_PROTOCOL.under(models_own)
        if protocol.rate:
            # A model that samples by frames a second does not use the default's stride.
            protocol = replace(protocol, stride=None)
        protocol = protocol.under(self.user_protocol)
        # This refuses a mean that is stated for pixels up to 255, since pixels are scaled from 0 to 1 here.
        require_unit_range(protocol, case.model)
        return protocol

    def processor(self, case: Case) -> str | None:
        """Give the name or the folder of a Hugging Face model's own processor, if that is to prepare the frames."""
        # If the user has given a mean or a deviation, that is used in place of the processor. A video-language model's
        # workload runs the processor itself, so it must not be run here too.
        if self.user_protocol.mean or self.user_protocol.deviation or lookup(case.model).is_video_language:
            return None
        return processor_source(case.model, case.weights)

    def description(self, case: Case) -> str:
        """Say in words, for the report, how the case's clips are sampled and prepared."""
        protocol = self.protocol(case)
        sampler = self._sampler(case, clip_count=1)
        if sampler.kind == "segments":
            sampling = "a frame from each segment"
        elif sampler.rate:
            sampling = f"dense clips at {sampler.rate:g} frames a second"
        else:
            sampling = f"dense clips at stride {sampler.stride}"
        sides = " × ".join(map(str, _sides_before_the_crop(protocol, case)))
        if self.processor(case):
            return f"{sampling}, and the model's own processor" + (f" with a resize to {sides}" if sides else "")
        resizing = f"a {protocol.filter or 'bilinear'} resize to {sides or 'cover the crop'}"
        normalising = f"RGB from 0 to 1 less {_listed(protocol.mean)}, over {_listed(protocol.deviation)}"
        return f"{sampling}, {resizing}, and {normalising}"

    def preprocessing(self, case: Case) -> dict[str, Any]:
        """Describe how one picture becomes a stream's frame, for a program that has no framecost."""
        channels = 3 if case.channels is None else case.channels
        try:
            processor = self.processor(case)
            # A processor's resize and normalisation are found by trying it, for a crop of the case's shorter side.
            protocol = protocol_of_processor(processor, min(case.sides())) if processor else self.protocol(case)
            # Normalising one pixel checks that the mean and the deviation fit the channels.
            _normalised(np.zeros((1, 1, 1, channels), np.uint8), protocol)
        except InputError:
            # An error from the block above advises flags of `framecost evaluate`. The command that exports a stream has
            # no such flags, so the error is replaced.
            raise InputError(
                "Its export needs a mean and a deviation for each channel, for RGB from 0 to 1. Set the module's "
                "input_mean and input_std to those, or save an hf: model's processor beside it."
            ) from None
        return {
            "layout": "BCHW",
            "batch": case.batch,
            "channels": channels,
            "resize": _sides_before_the_crop(protocol, case),
            "antialiased_by": None if protocol.filter is None else protocol.filter.upper(),
            "resize_rounds_down": bool(protocol.rounds_as_torchvision or processor),
            "crop": case.sides(),
            "crop_rounds_down": not protocol.rounds_as_torchvision,
            "mean": protocol.mean,
            "std": protocol.deviation,
        }

    def _sampler(self, case: Case, clip_count: int) -> FrameSampler:
        protocol = self.protocol(case)
        assert protocol.sampler is not None, "The default protocol has a sampler."
        # A protocol that samples by segments or by a rate has no stride.
        stride = 1 if protocol.stride is None else protocol.stride
        return FrameSampler(case.frames, kind=protocol.sampler, stride=stride, clips=clip_count, rate=protocol.rate)

    def read(self, path: Path, case: Case, views: tuple[int, int]) -> Sampled:
        """Decode a video's frames for `views`, which is the number of clips and the number of crops of each.

        The frames are resized, unless a Hugging Face model's own processor will do that.
        """
        clip_count, crop_count = views
        sampler = self._sampler(case, clip_count)
        resize = partial(_resized_by_protocol, protocol=self.protocol(case), case=case, crop_count=crop_count)
        return sample(path, sampler, shrink=np.asarray if self.processor(case) else resize, threads=case.threads)

    def clips(self, sampled: Sampled, case: Case, crop_count: int) -> Iterator[Tensor]:
        """Yield `crop_count` normalised crops of each clip, as (1, C, T, H, W) in float32."""
        height, width = case.sides()
        protocol = self.protocol(case)
        processor = self.processor(case)
        asked_sides = () if self.user_protocol.resize is None else self.user_protocol.resize
        # `indices` lists the frame numbers of one clip, and `sampled.pictures` maps a frame number to its picture.
        for indices in sampled.indices:
            pictures = [sampled.pictures[index] for index in indices]
            if not processor:
                yield from (_normalised(crop, protocol) for crop in cropped(pictures, case, crop_count))
                continue
            # The processor resizes and normalises the frames. They are cropped here, so that there can be several
            # crops. It scales them for a crop of this side, or to the shorter side that the user has asked for.
            uncropped = preprocessed(processor, pictures, min(height, width), *asked_sides)
            for top, left, flipped in crops(uncropped.shape[3], uncropped.shape[4], (height, width), crop_count):
                crop = uncropped[..., top : top + height, left : left + width]
                yield (crop.flip(4) if flipped else crop).contiguous()

    def _batches(self, case: Case, files: tuple[Path, ...], clips_per_file: int) -> Iterator[Tensor]:
        """Yield the centre crops of clips from every file, each repeated to the case's batch size."""
        for path in files:
            # An unreadable file is skipped here. It is reported when the command comes to measure it.
            with suppress(InputError):
                clips = self.clips(self.read(path, case, views=(clips_per_file, 1)), case, crop_count=1)
                yield from (clip.repeat(case.batch, 1, 1, 1, 1) for clip in clips)

    def calibration_clips(self, case: Case) -> list[Tensor]:
        """Cut the clips that calibrate int8. If there is only one file, every second clip is left for the check."""
        if self.other_files:
            return list(self._batches(case, self.files, max(1, CALIBRATION_CLIPS // len(self.files))))
        return list(self._batches(case, self.files, 2 * CALIBRATION_CLIPS))[::2]

    def checking_clips(self, case: Case) -> list[Tensor]:
        """Cut the clips on which int8 is checked, which are not those that calibrated it."""
        if self.other_files:
            return list(self._batches(case, self.other_files, 1))
        return list(self._batches(case, self.files, 2 * CALIBRATION_CLIPS))[1::2]


def _normalised(pictures: Picture, protocol: Protocol) -> Tensor:
    """Convert (T, H, W, C) bytes to a normalised (1, C, T, H, W) clip."""
    mean = torch.tensor(protocol.mean)
    deviation = torch.tensor(protocol.deviation)
    channels = pictures.shape[-1]
    if len(mean) not in (1, channels) or len(deviation) not in (1, channels):
        raise UnsupportedError(
            f"Its mean and deviation need one value, or one for each of {channels} channels. "
            "`framecost evaluate` takes --mean and --std."
        )
    return ((torch.from_numpy(pictures) / 255 - mean) / deviation).permute(3, 0, 1, 2)[None].contiguous()
