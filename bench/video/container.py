"""A local video file: list its frames from the packets, and decode the wanted ones as they are displayed.

In this file a stream is a track of the file, such as its video or its audio, and not a live video. A packet is a piece
of a stream's compressed data, with a time for decoding it (dts) and a time for displaying it (pts).
"""

from array import array
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path

import av
import numpy as np
from av import AVRational, VideoFrame
from av.container import InputContainer
from av.video.stream import VideoStream
from numpy.typing import NDArray

from framecost.errors import InputError

# The container formats that FFmpeg may open. Playlists and lists of files are left out, because they can make FFmpeg
# open other files or URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,ivf,gif,mxf,h264,hevc,obu,yuv4mpegpipe,mpegvideo,dv"
_LOCAL_ONLY = {"protocol_whitelist": "file", "format_whitelist": _FORMATS}
# Packets tell where each frame is only if the format stores every packet's display time (pts), and the codec puts
# exactly one displayed frame in each packet.
_FORMATS_WITH_DISPLAY_TIMES = {"mov", "matroska"}
_CODECS_WITH_ONE_FRAME_PER_PACKET = {"h264", "hevc", "vp9", "av1", "mjpeg", "prores"}
# A file counts as truncated if its packets end more than this many seconds before its header says that they should.
# An avi also does if it lacks more than this many of the frames that its header counts.
_TOLERATED_MISSING_S = 0.2
_TOLERATED_MISSING_FRAMES = 2

# One decoded frame, as (H, W, 3) RGB bytes.
Picture = NDArray[np.uint8]
# A callback that receives a frame's index and its picture.
OnFrame = Callable[[int, Picture], None]


@contextmanager
def open_video(path: Path, threads: int = 1) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Open a local file, and yield its container and its first video stream that is not cover art."""
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty. Copy it again.")
    try:
        container = av.open(f"file:{path.absolute()}", container_options=_LOCAL_ONLY)
    except av.FFmpegError:
        raise InputError(
            f"{path} is not a video in a known container, or is cut off before its index. Name a whole mp4, mov, mkv, "
            "webm or avi file."
        ) from None
    with container:
        cover_art = av.stream.Disposition.attached_pic
        streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
        if not streams:
            raise InputError(
                f"{path} has {'only audio' if container.streams.audio else 'no video track'}. Name a video."
            )
        stream = streams[0]
        if stream.cctx is None:
            raise InputError(f"FFmpeg has no decoder for the video in {path}. Convert it to H.264.")
        # This lets the decoder's threads work both on several frames at once and on the parts of one frame.
        stream.cctx.thread_type = "AUTO"
        stream.cctx.thread_count = threads
        yield container, stream


def packets(container: InputContainer, stream: VideoStream | None = None) -> Iterator[av.Packet]:  # type: ignore[type-arg]
    """Yield the non-empty packets of one stream or of all, until the file ends or FFmpeg cannot parse it further."""
    try:
        for packet in container.demux(stream) if stream else container.demux():
            if packet.size:
                yield packet
    except av.FFmpegError:
        return


@dataclass(frozen=True)
class Index:
    """Where a video's frames are, as far as its packets show without decoding.

    `times` are the frames' timestamps in display order, and `keyframe_times` those of the keyframes. Both are None
    unless the packets tell exactly which frames a decoder gives. Where they are None, `count` is only a guess.
    """

    codec: str
    count: int
    duration_s: float | None
    is_truncated: bool
    times: NDArray[np.int64] | None
    keyframe_times: NDArray[np.int64] | None


class _PacketScan:
    """Reads all packets of a file, without decoding, and collects their timestamps.

    Timestamps count ticks. A stream's time base is the length of its tick in seconds.
    """

    def __init__(self, container: InputContainer, video: VideoStream) -> None:
        self.frame_count = 0
        # "q" is the type code of 64-bit integers.
        self.times = array("q")
        self.keyframe_times = array("q")
        self.last_frame_duration = 0
        self.has_corrupt_packet = False
        # This stays true while the n-th timestamp can be taken for that of the n-th decoded frame.
        self.times_match_frames = True
        # The time at which each stream ends, by the stream's index. Audio streams are included.
        self.stream_ends: dict[int, int] = {}
        for packet in packets(container):
            time = packet.dts if packet.pts is None else packet.pts
            if time is not None:
                end = time if packet.duration is None else time + packet.duration
                self.stream_ends[packet.stream_index] = max(self.stream_ends.get(packet.stream_index, time), end)
            if packet.stream_index == video.index:
                self._add_video_packet(packet, time)

    def _add_video_packet(self, packet: "av.Packet[VideoStream]", time: int | None) -> None:
        self.has_corrupt_packet |= packet.is_corrupt
        starts_without_keyframe = self.frame_count == 0 and not packet.is_keyframe
        # An mp4's edit list can hide frames. Their packets are still in the file, marked `is_discard`.
        if packet.pts is None or packet.is_discard or starts_without_keyframe:
            self.times_match_frames = False
        if packet.is_discard:
            return
        self.frame_count += 1
        if time is None:
            return
        self.times.append(time)
        if packet.duration:
            self.last_frame_duration = packet.duration
        if packet.is_keyframe:
            self.keyframe_times.append(time)


def _is_truncated(container: InputContainer, video: VideoStream, scan: _PacketScan) -> bool:
    """Whether a packet is corrupt, or the packets end earlier than the file's header says."""
    if scan.has_corrupt_packet:
        return True
    ends_s = {}
    for index, end in scan.stream_ends.items():
        if time_base := container.streams[index].time_base:
            ends_s[index] = end * float(time_base)
    if container.duration is not None:
        # Unlike a stream's time base, `av.time_base` is the number of ticks in a second.
        stated_s = container.duration / av.time_base
        if max(ends_s.values(), default=0) < stated_s - _TOLERATED_MISSING_S:
            return True
    if container.format.name != "avi":
        return False
    # FFmpeg estimates a truncated avi's duration from the part that is left, so only the header's count of frames
    # shows the loss. That count includes dropped frames, which take up time and have no packet.
    frames_present: float = scan.frame_count
    if video.index in ends_s and video.average_rate:
        frames_present = max(frames_present, ends_s[video.index] * float(video.average_rate))
    return video.frames > frames_present + _TOLERATED_MISSING_FRAMES


def index_of(path: Path) -> Index:
    """Index a video file by one pass over its packets."""
    with open_video(path) as (container, stream):
        scan = _PacketScan(container, stream)
        is_truncated = _is_truncated(container, stream, scan)
        codec = stream.cctx.codec.canonical_name
        # FFmpeg names a family of formats by a list, such as "mov,mp4,m4a", and the first stands for them all.
        format_name = container.format.name.split(",")[0]
        time_base = stream.time_base
    times = np.sort(scan.times)
    duration_s = None
    if len(times) and time_base:
        ticks = times[-1] - times[0] + scan.last_frame_duration
        duration_s = float(ticks) * float(time_base) if ticks else None
    can_seek = (
        format_name in _FORMATS_WITH_DISPLAY_TIMES
        and codec in _CODECS_WITH_ONE_FRAME_PER_PACKET
        and scan.times_match_frames
        and scan.frame_count > 0
        and not is_truncated
        # Frames that are shown before the first keyframe cannot be decoded.
        and times[0] == scan.keyframe_times[0]
        and (np.diff(times) > 0).all()
    )
    if can_seek:
        return Index(codec, scan.frame_count, duration_s, is_truncated, times, np.sort(scan.keyframe_times))
    return Index(codec, scan.frame_count, duration_s, is_truncated, None, None)


class Display:
    """Converts decoded frames to pictures as a player shows them: with square pixels, rotated and mirrored.

    The first frame sets the size and the rotation. Later frames get the same, even if they are stored otherwise.
    """

    def __init__(self, first: VideoFrame, pixel_aspect: AVRational, threads: int) -> None:
        self._threads = threads
        self._width = max(1, round(first.width * pixel_aspect)) if pixel_aspect else first.width
        self._height = first.height
        matrix = first.side_data.get("DISPLAYMATRIX")
        # FFmpeg's 3 x 3 display matrix starts with a, b, _, c, d. It shows the point (x, y) at (ax + cy, bx + dy).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self._is_sideways = abs(b) > abs(a)
        row_factor, column_factor = (b, c) if self._is_sideways else (d, a)
        # A negative factor mirrors its axis.
        self._row_step = -1 if row_factor < 0 else 1
        self._column_step = -1 if column_factor < 0 else 1

    def picture(self, frame: VideoFrame) -> Picture:
        stored = frame.to_ndarray(format="rgb24", width=self._width, height=self._height, threads=self._threads)
        upright = stored.transpose(1, 0, 2) if self._is_sideways else stored
        return np.ascontiguousarray(upright[:: self._row_step, :: self._column_step], np.uint8)


def _skip_until(time: int, frames: Iterator[VideoFrame]) -> Iterator[VideoFrame]:
    return dropwhile(lambda frame: frame.pts is not None and frame.pts < time, frames)


class VideoFile:
    """A video to read frames from. Until `read` has returned True, `frame_count` may be a guess."""

    def __init__(self, path: Path, threads: int) -> None:
        self.path = path
        self.threads = threads
        self.index = index_of(path)
        self.frame_count = self.index.count
        self.duration_s = self.index.duration_s
        self.codec = self.index.codec
        # "seeking" jumps to the keyframe before each wanted frame, and "sequence" decodes from the file's start.
        self.decoded_by = "sequence" if self.index.times is None else "seeking"
        self.damaged = self.index.is_truncated
        self._has_counted_frames = False

    def read(self, wanted: Collection[int], on_frame: OnFrame) -> bool:
        """Pass the frames with the `wanted` indices to `on_frame`, in order.

        Returns False if the file's `Index` proved wrong. The caller must then choose its frames anew from
        `frame_count`, and read again.
        """
        with open_video(self.path, self.threads) as (container, stream):
            if self.decoded_by == "sequence":
                return self._read_in_sequence(container, stream, set(wanted), on_frame)
            if self._read_by_seeking(container, stream, set(wanted), on_frame):
                return True
        self.decoded_by = "sequence"
        return False

    def _frames(self, container: InputContainer, stream: VideoStream) -> Iterator[VideoFrame]:
        for packet in packets(container, stream):
            yield from self._decode(stream, packet)
        # Decoding None flushes the frames that the decoder still holds.
        yield from self._decode(stream, None)

    def _decode(self, stream: VideoStream, packet: "av.Packet[VideoStream] | None") -> list[VideoFrame]:
        try:
            return stream.decode(packet)
        except av.FFmpegError:
            self.damaged = True
            return []

    def _read_in_sequence(
        self, container: InputContainer, stream: VideoStream, wanted: set[int], on_frame: OnFrame
    ) -> bool:
        """Decode from the start. The first pass counts all frames, and returns False if `frame_count` was wrong."""
        count = 0
        display = None
        last_wanted = max(wanted, default=0)
        for frame in self._frames(container, stream):
            if display is None:
                display = Display(frame, stream.sample_aspect_ratio, self.threads)
            if count in wanted:
                on_frame(count, display.picture(frame))
            if self._has_counted_frames and count == last_wanted:
                return True
            count += 1
        guessed_count = self.frame_count
        self.frame_count = count
        self._has_counted_frames = True
        return count == guessed_count

    def _read_by_seeking(
        self, container: InputContainer, stream: VideoStream, wanted: set[int], on_frame: OnFrame
    ) -> bool:
        """Read the wanted frames by seeking. Returns False if a decoded frame is not the next in the index."""
        times = self.index.times
        keyframe_times = self.index.keyframe_times
        assert times is not None and keyframe_times is not None
        frames = self._frames(container, stream)
        # The index of the frame that `frames` gives next.
        position = 0
        display = None
        # Frame 0 is decoded even if it is not wanted, because it sets the size and the rotation.
        for target in sorted({0, *wanted}):
            keyframe_time = int(keyframe_times[np.searchsorted(keyframe_times, times[target], "right") - 1])
            if keyframe_time > times[position]:
                try:
                    container.seek(keyframe_time, stream=stream)
                except av.FFmpegError:
                    return False
                # Frames before the keyframe are skipped. They appear if the seek lands early, or if the group of
                # pictures (GOP) is open: its first frames then depend on the previous group, which was not decoded.
                frames = _skip_until(keyframe_time, self._frames(container, stream))
                position = int(np.searchsorted(times, keyframe_time))
            while position <= target:
                frame = next(frames, None)
                if frame is None or frame.pts != times[position] or frame.is_corrupt or self.damaged:
                    return False
                if display is None:
                    display = Display(frame, stream.sample_aspect_ratio, self.threads)
                if position == target and target in wanted:
                    on_frame(target, display.picture(frame))
                position += 1
        return True
