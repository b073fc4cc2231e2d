"""Make small videos, and decode them the plain way."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np

GROUP_OF_12 = {
    "libx264": {"x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0:open-gop=1"},
    "libx265": {"x265-params": "keyint=12:bframes=3:b-adapt=0:log-level=none:pools=1", "preset": "ultrafast"},
    "libvpx-vp9": {"g": "12", "deadline": "realtime"},
    "libsvtav1": {"g": "12", "preset": "12"},
    "mpeg4": {"g": "12", "bf": "2"},
}


def picture(index, width, height):
    """Every frame differs, and so does every way of turning one."""
    rows, columns = np.mgrid[:height, :width]
    return np.stack([4 * columns + 5 * index, 3 * rows + 2 * index, rows * columns // 9], 2).astype(np.uint8)


def make_video(*args, **kwargs):
    """In a thread of its own: as root, the AV1 encoder gives its caller real-time priority and leaves it so."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_encode, *args, **kwargs).result()


def _encode(path, codec="libx264", frames=50, size=(96, 64), pixels="yuv420p", times=None, audio=False, **more):
    """`times` are in milliseconds."""
    with av.open(str(path), "w", options=more.get("muxer", {})) as file:
        if codec:
            video = file.add_stream(codec, 25, GROUP_OF_12.get(codec, {}))
            video.cctx.width, video.cctx.height, video.cctx.pix_fmt = *size, pixels
            if times:
                video.cctx.time_base = Fraction(1, 1000)
            if "rotation" in more:
                video.set_display_rotation(more["rotation"], hflip=more.get("mirrored", False))
            if "aspect" in more:
                video.cctx.sample_aspect_ratio = more["aspect"]
        if audio:
            sound = file.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * 3), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            file.mux([*sound.encode(silence), *sound.encode()])
        for index in range(frames if codec else 0):
            frame = av.VideoFrame.from_ndarray(picture(index, *size))
            frame.pts, frame.time_base = (times[index], Fraction(1, 1000)) if times else (index, Fraction(1, 25))
            file.mux(video.encode(frame))
        file.mux(video.encode() if codec else [])
    return path


def every_frame(path):
    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
