"""Decode chosen frames of a file: exactly those that a decode from start to end gives at the same indices."""

from collections.abc import Callable, Collection, Iterator
from itertools import dropwhile
from pathlib import Path

import av
import numpy as np
from av import VideoFrame
from av.container import InputContainer
from av.video.stream import VideoStream

from framecost.bench.video.container import index_of, opened, packets
from framecost.bench.video.pictures import Display, Picture

Take = Callable[[int, Picture], None]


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
