"""A local video file: list its frames from the packets, and decode the wanted ones as they are displayed."""

from array import array
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import dropwhile
from pathlib import Path

import av
import numpy as np
from av import VideoFrame
from av.container import InputContainer
from av.video.stream import VideoStream
from numpy.typing import NDArray

from framecost.errors import InputError

# Playlists and lists of files are left out, since they lead elsewhere.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,ivf,gif,mxf,h264,hevc,obu,yuv4mpegpipe,mpegvideo,dv"
_LOCAL_ONLY = {"protocol_whitelist": "file", "format_whitelist": _FORMATS}
_KEEP_DISPLAY_TIMES = {"mov", "matroska"}
_ONE_FRAME_A_PACKET = {"h264", "hevc", "vp9", "av1", "mjpeg", "prores"}
_MISSING_S = 0.2
# (H, W, 3) RGB bytes.
Picture = NDArray[np.uint8]
# Receives a frame's index and its picture.
Take = Callable[[int, Picture], None]


@contextmanager
def opened(path: Path, threads: int = 1) -> Iterator[tuple[InputContainer, VideoStream]]:
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty. Copy it again.")
    try:
        container = av.open(f"file:{path.absolute()}", container_options=_LOCAL_ONLY, metadata_errors="replace")
    except av.FFmpegError:
        raise InputError(
            f"{path} is not a video in a known container, or is cut off before its index. Name a whole mp4, mov, mkv, "
            "webm or avi file."
        ) from None
    with container:
        streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
        if not streams:
            raise InputError(
                f"{path} has {'only audio' if container.streams.audio else 'no video track'}. Name a video."
            )
        if streams[0].codec_context is None:
            raise InputError(f"FFmpeg has no decoder for the video in {path}. Convert it to H.264.")
        streams[0].thread_type, streams[0].thread_count = "AUTO", threads
        yield container, streams[0]


def packets(container: InputContainer, stream: VideoStream | None = None) -> Iterator[av.Packet]:  # type: ignore[type-arg]
    """A file's packets, up to its end or to where it stops making sense."""
    try:
        for packet in container.demux(stream) if stream else container.demux():
            if packet.size:
                yield packet
    except av.FFmpegError:
        return


@dataclass(frozen=True)
class Index:
    """Where a video's frames are, as far as its packets show without decoding.

    `times` are the frames' timestamps in display order, and `keys` those of the key frames. Both are None unless the
    packets tell exactly which frames a decoder gives. `count` is then only a guess.
    """

    codec: str
    count: int
    duration_s: float | None
    cut_short: bool
    times: NDArray[np.int64] | None
    keys: NDArray[np.int64] | None


def index_of(path: Path) -> Index:
    with opened(path) as (container, stream):
        stamps, keys = array("q"), array("q")
        count, regular, damaged, last_length = 0, True, False, 0
        ends: dict[int, int] = {}
        for packet in packets(container):
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is not None:
                ends[packet.stream_index] = max(ends.get(packet.stream_index, stamp), stamp + (packet.duration or 0))
            if packet.stream_index != stream.index:
                continue
            damaged |= packet.is_corrupt
            # An edit list marks the packets that it hides, and then times no longer match positions.
            regular &= packet.pts is not None and not packet.is_discard and (count > 0 or packet.is_keyframe)
            count += not packet.is_discard
            if stamp is not None and not packet.is_discard:
                stamps.append(stamp)
                last_length = packet.duration or last_length
                if packet.is_keyframe:
                    keys.append(stamp)
        times, tick = np.sort(stamps), float(stream.time_base or 0)
        duration_s = float(times[-1] - times[0] + last_length) * tick if len(times) else 0
        end_s = max((end * float(container.streams[i].time_base or 0) for i, end in ends.items()), default=0)
        rate = float(stream.average_rate or 0)
        cut_short = damaged or end_s < (container.duration or 0) / av.time_base - _MISSING_S
        # An avi's duration is guessed from what is left of it.
        cut_short |= (
            container.format.name == "avi" and stream.frames > max(count, ends.get(stream.index, 0) * tick * rate) + 2
        )
        codec = stream.codec_context.codec.canonical_name
        regular &= container.format.name.split(",")[0] in _KEEP_DISPLAY_TIMES and codec in _ONE_FRAME_A_PACKET
        # Frames shown before the first key frame cannot be decoded.
        regular = bool(regular and count and not cut_short and times[0] == keys[0] and (np.diff(times) > 0).all())
    return Index(codec, count, duration_s or None, cut_short, *((times, np.sort(keys)) if regular else (None, None)))


class Display:
    """The size and turn of a video's first frame. Later frames get the same, even if they are stored otherwise."""

    def __init__(self, first: VideoFrame, pixel_aspect: Fraction | None, threads: int) -> None:
        self._threads = threads
        self._size = max(1, round(first.width * (pixel_aspect or 1))), first.height
        matrix = first.side_data.get("DISPLAYMATRIX")
        # A point (x, y) is shown at (ax + cy, bx + dy).
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self._sideways = abs(b) > abs(a)
        self._steps = [-1 if factor < 0 else 1 for factor in ((b, c) if self._sideways else (d, a))]

    def picture(self, frame: VideoFrame) -> Picture:
        stored = frame.to_ndarray(format="rgb24", width=self._size[0], height=self._size[1], threads=self._threads)
        turned = stored.transpose(1, 0, 2) if self._sideways else stored
        return np.ascontiguousarray(turned[:: self._steps[0], :: self._steps[1]], np.uint8)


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
        """Hand over the wanted frames in order. Returns False if they must be chosen and read again."""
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
