"""Open a local video file, and list its frames from the packets, without decoding."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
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
    """Where a video's frames are. `times` are the frames' timestamps in display order, and `keys` those of the key
    frames.

    Both are None unless the packets tell exactly which frames a decoder gives. `count` is then only a guess.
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
