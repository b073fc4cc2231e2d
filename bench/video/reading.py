"""Sample clips from a file or a folder of frames."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Literal

import av
import numpy as np
from av import VideoFrame
from av.container import InputContainer
from av.video.stream import VideoStream

from framecost import sampling
from framecost.bench.video.container import index_of, opened, packets
from framecost.bench.video.folders import FrameFolder, is_frames
from framecost.bench.video.pictures import Display, Picture
from framecost.errors import InputError

Take = Callable[[int, Picture], None]
# For a folder of frames.
_USUAL_FPS = 30


def _from(time: int, frames: Iterator[VideoFrame]) -> Iterator[VideoFrame]:
    return dropwhile(lambda frame: frame.pts is not None and frame.pts < time, frames)


class VideoFile:
    """A video to read frames from. Until `read` has returned True, `frame_count` may be a guess."""

    def __init__(self, path: Path, threads: int) -> None:
        self.path, self.threads = path, threads
        self.index = index_of(path)
        self.frame_count, self.duration_s, self.codec = self.index.count, self.index.duration_s, self.index.codec
        self.decoded_by = "sequence" if self.index.times is None else "seeking"
        self.damaged = self.index.cut_short
        self._counted = False

    def read(self, wanted: Collection[int], take: Take) -> bool:
        """Hands over the wanted frames in order. False means that they must be chosen and read again."""
        with opened(self.path, self.threads) as (container, stream):
            if self.decoded_by == "sequence":
                return self._in_sequence(container, stream, set(wanted), take)
            if self._by_seeking(container, stream, sorted(set(wanted)), take):
                return True
        self.decoded_by = "sequence"
        return False

    def _frames(self, container: InputContainer, stream: VideoStream) -> Iterator[VideoFrame]:
        for packet in packets(container, stream):
            yield from self._decode(stream, packet)
        yield from self._decode(stream, None)

    def _decode(self, stream: VideoStream, packet: "av.Packet[VideoStream] | None") -> list[VideoFrame]:
        try:
            return stream.decode(packet)
        except av.FFmpegError:
            self.damaged = True
            return []

    def _in_sequence(self, container: InputContainer, stream: VideoStream, wanted: set[int], take: Take) -> bool:
        count, display, last = 0, None, max(wanted, default=0)
        for frame in self._frames(container, stream):
            display = display or Display(frame, stream.sample_aspect_ratio, self.threads)
            if count in wanted:
                take(count, display.picture(frame))
            if self._counted and count == last:
                return True
            count += 1
        guess, self.frame_count, self._counted = self.frame_count, count, True
        return count == guess

    def _by_seeking(self, container: InputContainer, stream: VideoStream, wanted: list[int], take: Take) -> bool:
        """Read the wanted frames by seeking. Returns False if a decoded frame is not the next in the index."""
        times, keys = self.index.times, self.index.keys
        assert times is not None and keys is not None
        frames, position, display = self._frames(container, stream), 0, None
        # The first frame sets the size and the turn.
        for target in sorted({0, *wanted}):
            key = int(keys[np.searchsorted(keys, times[target], "right") - 1])
            if key > times[position]:
                try:
                    container.seek(key, stream=stream)
                except av.FFmpegError:
                    return False
                # The seek may land early, and an open group starts with frames that need the one before.
                frames = _from(key, self._frames(container, stream))
                position = int(np.searchsorted(times, key))
            while position <= target:
                frame = next(frames, None)
                if frame is None or frame.pts != times[position] or frame.is_corrupt or self.damaged:
                    return False
                display = display or Display(frame, stream.sample_aspect_ratio, self.threads)
                if position == target and (target or wanted[0] == 0):
                    take(target, display.picture(frame))
                position += 1
        return True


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
