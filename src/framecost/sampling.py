"""Which frames of a video a model reads, and which crops of them.

Samplers take the video's length in frames and return a list of indices for each clip. Without `rng` the clips are
centred or evenly spaced, as at test time; with it they are random, as in training. An index past the end of a short
video becomes its last frame.
"""

from typing import NamedTuple

import numpy as np

from framecost.errors import InputError

__all__ = ["Crop", "crops", "dense", "segments", "slowfast"]
# The numbers of crops that `crops` has a layout for.
CROP_COUNTS = (1, 3, 5, 10)


def _require_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise InputError(f"{name} must be a whole number of at least 1, not {count!r}.")


def dense(
    length: int, frames: int, stride: int = 1, *, clips: int = 1, rng: np.random.Generator | None = None
) -> list[list[int]]:
    """`frames` frames, `stride` apart. Several clips reach from the video's first frame to its last."""
    _require_counts(length=length, frames=frames, stride=stride, clips=clips)
    latest_start = max(0, length - 1 - (frames - 1) * stride)
    if rng is not None:
        starts = rng.integers(0, latest_start + 1, clips).tolist()
    elif clips == 1:
        starts = [latest_start // 2]
    else:
        starts = [latest_start * clip // (clips - 1) for clip in range(clips)]
    return [[min(start + step * stride, length - 1) for step in range(frames)] for start in starts]


def segments(
    length: int, count: int, snippet: int = 1, *, clips: int = 1, rng: np.random.Generator | None = None
) -> list[list[int]]:
    """As in TSN: `snippet` consecutive frames from each of `count` equal segments."""
    _require_counts(length=length, count=count, snippet=snippet, clips=clips)
    # A segment is at least a snippet long. So a short video is read once, and its last frame is then repeated.
    span = max(length, count * snippet)

    def start(segment: int, clip: int) -> int:
        first = span * segment // count
        choices = span * (segment + 1) // count - first - snippet + 1
        if rng is not None:
            return first + int(rng.integers(choices))
        # The possible starts are divided equally among the clips, and each clip takes the middle of its share.
        return first + choices * (2 * clip + 1) // (2 * clips)

    starts = [[start(segment, clip) for segment in range(count)] for clip in range(clips)]
    return [[min(first + step, length - 1) for first in clip for step in range(snippet)] for clip in starts]


def slowfast(
    length: int,
    frames: int = 4,
    stride: int = 16,
    alpha: int = 8,
    *,
    clips: int = 1,
    rng: np.random.Generator | None = None,
) -> list[tuple[list[int], list[int]]]:
    """Each clip's slow and fast frames. `frames` and `stride` are the slow pathway's.

    The fast pathway reads `alpha` times as many frames over the same span.
    """
    _require_counts(frames=frames, stride=stride, alpha=alpha)
    if stride % alpha:
        raise InputError(f"The fast pathway's stride is stride / alpha, so {stride} must be a multiple of {alpha}.")
    return [(fast[::alpha], fast) for fast in dense(length, frames * alpha, stride // alpha, clips=clips, rng=rng)]


class Crop(NamedTuple):
    """The pixel at a crop's top left corner, and whether the crop is mirrored left to right."""

    top: int
    left: int
    flipped: bool = False


def crops(height: int, width: int, size: int | tuple[int, int], count: int = 1) -> list[Crop]:
    """Crops of `size`: the centre, three along the longer side, the corners and centre, or those and their flips.

    `size` is a square's side, or a height and a width.
    """
    if count not in CROP_COUNTS:
        raise InputError(f"There are 1, 3, 5 or 10 crops in a view, not {count}.")
    crop_height, crop_width = size if isinstance(size, tuple) else (size, size)
    if not (0 < crop_height <= height and 0 < crop_width <= width):
        raise InputError(f"A crop of {size} does not fit in {width} x {height}. Resize the frame first.")
    # These are the `top` of a crop at the bottom edge, and the `left` of one at the right edge.
    bottom = height - crop_height
    right = width - crop_width
    centre = Crop(bottom // 2, right // 2)
    if count == 1:
        return [centre]
    if count == 3 and right >= bottom:
        return [Crop(centre.top, 0), centre, Crop(centre.top, right)]
    if count == 3:
        return [Crop(0, centre.left), centre, Crop(bottom, centre.left)]
    five = [Crop(0, 0), Crop(0, right), Crop(bottom, 0), Crop(bottom, right), centre]
    return five if count == 5 else [*five, *(crop._replace(flipped=True) for crop in five)]
