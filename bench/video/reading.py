"""Sample clips from a video file or a folder of frames. A `Picture` is one decoded frame, as (H, W, 3) RGB bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from framecost import sampling
from framecost.bench.video.container import Picture, VideoFile
from framecost.bench.video.folders import FrameFolder, is_frames
from framecost.errors import InputError

# The frame rate that is assumed for a video of unknown duration, such as a folder of frames.
_DEFAULT_FPS = 30


@dataclass(frozen=True)
class FrameSampler:
    """Chooses `clips` clips of `frames` frames each from a video.

    A "dense" clip takes frames that are `stride` apart. "segments" cuts the video into equal parts and takes a
    frame from each part, as Temporal Segment Networks (TSN) do.
    """

    frames: int
    kind: Literal["dense", "segments"] = "dense"
    stride: int = 1
    clips: int = 1
    # If this is set, a dense clip takes so many frames from each second of video, and `stride` is ignored.
    rate: float | None = None

    def indices(self, length: int, duration_s: float | None = None) -> list[list[int]]:
        """List each clip's frame indices, for a video of `length` frames."""
        if self.kind == "segments":
            return sampling.segments(length, self.frames, clips=self.clips)
        if self.rate:
            # The video's frame rate is rounded. Otherwise, at 29.97 frames a second, `step` would be just under a whole
            # number, and rounding the indices down would make each of them one too small.
            fps = max(1, round(length / duration_s)) if duration_s else _DEFAULT_FPS
            step = fps / self.rate
            resampled = sampling.dense(max(1, int(length / step)), self.frames, clips=self.clips)
            return [[int(index * step) for index in clip] for clip in resampled]
        return sampling.dense(length, self.frames, self.stride, clips=self.clips)

    @property
    def span(self) -> int:
        """The number of the video's frames from a clip's first frame to its last."""
        return (self.frames - 1) * self.stride + 1


@dataclass(frozen=True)
class Sampled:
    """The frames chosen from a video. `width` and `height` are as displayed, before the pictures were shrunk."""

    source: VideoFile | FrameFolder
    # The frame indices of each clip.
    indices: list[list[int]]
    # The shrunk picture at each of those indices.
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
    full_sizes = set()

    def keep(index: int, picture: Picture) -> None:
        full_sizes.add(picture.shape[:2])
        pictures[index] = shrink(picture)

    require_local(path)
    try:
        # `is_frames` is true of a folder of images, and of a pattern such as FOLDER/flow_x_*.jpg.
        source = FrameFolder(path) if is_frames(path) else VideoFile(path, threads)
        # Reading a file can correct its frame count. `read` then returns False, and the frames are chosen again.
        while True:
            if source.frame_count == 0:
                raise InputError(f"No frame of {path} could be decoded. It may be cut off or damaged; copy it again.")
            indices = sampler.indices(source.frame_count, source.duration_s)
            pictures.clear()
            if source.read({index for clip in indices for index in clip}, keep):
                break
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    count = source.frame_count
    warnings = []
    if source.damaged:
        warnings.append(f"It is damaged, or shorter than its header says. {count} frames could be read.")
    if count < sampler.span:
        warnings.append(f"A clip spans {sampler.span} frames and it has {count}, so its last frame is repeated.")
    height, width = full_sizes.pop()
    return Sampled(source, indices, pictures, width, height, warnings)
