"""Sample clips from a file or a folder of frames, and show the sampled frames as one picture."""

from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Literal

from PIL import Image, ImageDraw

from framecost import sampling
from framecost.bench.video.container import Picture, VideoFile
from framecost.bench.video.folders import FrameFolder, is_frames
from framecost.errors import InputError

# For a folder of frames.
_USUAL_FPS = 30
_TILE, _COLUMNS, _MOST_TILES = 160, 8, 80


@dataclass(frozen=True)
class FrameSampler:
    frames: int
    kind: Literal["dense", "segments"] = "dense"
    stride: int = 1
    clips: int = 1
    # Frames a second, in place of a stride.
    rate: float | None = None

    def indices(self, length: int, duration_s: float | None = None) -> list[list[int]]:
        if self.kind == "segments":
            return sampling.segments(length, self.frames, clips=self.clips)
        if self.rate:
            # Rounded, or 29.97 frames a second would take each step a frame early.
            step = max(1, round(length / duration_s) if duration_s else _USUAL_FPS) / self.rate
            resampled = sampling.dense(max(1, int(length / step)), self.frames, clips=self.clips)
            return [[int(index * step) for index in clip] for clip in resampled]
        return sampling.dense(length, self.frames, self.stride, clips=self.clips)

    @property
    def span(self) -> int:
        return (self.frames - 1) * self.stride + 1


@dataclass(frozen=True)
class Sampled:
    """The frames chosen from a video. `width` and `height` are as displayed, before the pictures were shrunk."""

    source: VideoFile | FrameFolder
    indices: list[list[int]]
    pictures: dict[int, Picture]
    width: int
    height: int
    warnings: list[str]


def require_local(path: Path) -> None:
    if not (path.is_file() or is_frames(path)):
        raise InputError(
            f"There is no file or folder {path}. Only local files are opened, so download it first if need be."
        )


def sample(path: Path, sampler: FrameSampler, shrink: Callable[[Picture], Picture], threads: int = 1) -> Sampled:
    """Read the sampler's frames. Each is shrunk as it arrives, so that only one is ever held at full size."""
    pictures: dict[int, Picture] = {}
    shapes = set()

    def take(index: int, picture: Picture) -> None:
        shapes.add(picture.shape[:2])
        pictures[index] = shrink(picture)

    require_local(path)
    try:
        source = FrameFolder(path) if is_frames(path) else VideoFile(path, threads)
        while source.frame_count:
            indices = sampler.indices(source.frame_count, source.duration_s)
            pictures.clear()
            if source.read({index for clip in indices for index in clip}, take):
                break
        else:
            raise InputError(f"No frame of {path} could be decoded. It may be cut off or damaged; copy it again.")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    count, warnings = source.frame_count, []
    if source.damaged:
        warnings.append(f"It is damaged, or shorter than its header says. {count} frames could be read.")
    if count < sampler.span:
        warnings.append(f"A clip spans {sampler.span} frames and it has {count}, so its last frame is repeated.")
    height, width = shapes.pop()
    return Sampled(source, indices, pictures, width, height, warnings)


def contact_sheet(sampled: Sampled) -> bytes:
    """A JPEG of the frames clip after clip, each with its index. Of very many, an even selection."""
    indices = [index for clip in sampled.indices for index in clip]
    indices = indices[:: -(-len(indices) // _MOST_TILES)]
    scale = _TILE / max(sampled.width, sampled.height)
    width, height = (max(20, round(side * scale)) for side in (sampled.width, sampled.height))
    columns = min(_COLUMNS, len(indices))
    sheet = Image.new("RGB", (columns * (width + 4), -(-len(indices) // columns) * (height + 4)), "white")
    for place, index in enumerate(indices):
        tile = Image.fromarray(sampled.pictures[index]).resize((width, height), Image.Resampling.BOX)
        pen = ImageDraw.Draw(tile)
        pen.rectangle((0, 0, 7 * len(str(index)) + 5, 16), "black")
        pen.text((3, 1), str(index), "white", font_size=12)
        sheet.paste(tile, (place % columns * (width + 4) + 2, place // columns * (height + 4) + 2))
    sheet.save(file := BytesIO(), "JPEG", quality=90)
    return file.getvalue()
