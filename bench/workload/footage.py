"""Real videos as a model's inputs, prepared as the model was trained."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from framecost.bench.records.case import PRETRAINED, Case
from framecost.bench.video.preparing import DEVIATION, MEAN, cropped, ready_to_crop
from framecost.bench.video.reading import FrameSampler, Sampled, sample
from framecost.errors import InputError, UnsupportedError
from framecost.models.outside.hub import preprocessed
from framecost.models.registry import lookup
from framecost.sampling import crops

CALIBRATION_CLIPS = 16


@dataclass(frozen=True)
class Footage:
    """How clips are cut from videos. `files` are a few of the videos, to calibrate on."""

    files: tuple[Path, ...] = ()
    sampler: FrameSampler = FrameSampler(1)  # noqa: RUF009
    mean: tuple[float, ...] = (MEAN,)
    deviation: tuple[float, ...] = (DEVIATION,)

    def read(self, path: Path, case: Case, views: tuple[int, int]) -> Sampled:
        sampler = replace(self.sampler, frames=case.frames, clips=views[0])
        shrink = np.asarray if has_own_preprocessing(case) else partial(ready_to_crop, case=case, count=views[1])
        return sample(path, sampler, shrink, case.threads)

    def clips(self, sampled: Sampled, case: Case, count: int) -> Iterator[Tensor]:
        """`count` crops of each clip, as (1, C, T, H, W) in float32."""
        height, width = case.sides()
        for indices in sampled.indices:
            pictures = [sampled.pictures[index] for index in indices]
            if not has_own_preprocessing(case):
                yield from map(self._normalised, cropped(pictures, case, count))
                continue
            whole = preprocessed(case.model.removeprefix("hf:"), pictures, min(height, width))
            for top, left, flipped in crops(whole.shape[3], whole.shape[4], (height, width), count):
                crop = whole[..., top : top + height, left : left + width]
                yield (crop.flip(4) if flipped else crop).contiguous()

    def _normalised(self, pictures: np.ndarray) -> Tensor:
        if {len(self.mean), len(self.deviation)} - {1, pictures.shape[-1]}:
            raise UnsupportedError(
                f"--mean and --std take one value, or one for each of {pictures.shape[-1]} channels."
            )
        scaled = (torch.from_numpy(pictures) / 255 - torch.tensor(self.mean)) / torch.tensor(self.deviation)
        return scaled.permute(3, 0, 1, 2)[None].contiguous()

    def calibration_clips(self, case: Case) -> Iterator[Tensor]:
        """Batches from all over the files. One that cannot be read is reported where it is measured."""
        for path in self.files:
            with suppress(InputError):
                sampled = self.read(path, case, (max(1, CALIBRATION_CLIPS // len(self.files)), 1))
                yield from (clip.repeat(case.batch, 1, 1, 1, 1) for clip in self.clips(sampled, case, 1))


def has_own_preprocessing(case: Case) -> bool:
    # A video-language model prepares its frames inside its workload.
    return case.weights == PRETRAINED and not lookup(case.model).is_video_language


def spread_over(files: list[Path]) -> tuple[Path, ...]:
    """Evenly spaced files, enough to calibrate on."""
    count = min(len(files), CALIBRATION_CLIPS)
    return tuple(files[(2 * step + 1) * len(files) // (2 * count)] for step in range(count))
