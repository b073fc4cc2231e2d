"""A decoded frame as it is displayed."""

from fractions import Fraction

import numpy as np
from av import VideoFrame
from numpy.typing import NDArray

# (H, W, 3) RGB bytes.
Picture = NDArray[np.uint8]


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
