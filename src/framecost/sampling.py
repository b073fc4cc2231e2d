"""Which frames of a video a model reads, and which crops of them.

Samplers take the video's length in frames and return a list of indices for each clip. Without `rng` the clips are
centred or evenly spaced, as at test time; with it they are random, as in training. An index past the end of a short
video becomes its last frame.
"""

from typing import NamedTuple

import numpy as np

from framecost.errors import InputError

__all__ = ["Crop", "crops", "dense", "segments", "slowfast"]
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
    room = max(0, length - 1 - (frames - 1) * stride)
    if rng is not None:
        starts = rng.integers(0, room + 1, clips).tolist()
    else:
        starts = [room * clip // (clips - 1) for clip in range(clips)] if clips > 1 else [room // 2]
    return [[min(start + step * stride, length - 1) for step in range(frames)] for start in starts]


def segments(
    length: int, count: int, snippet: int = 1, *, clips: int = 1, rng: np.random.Generator | None = None
) -> list[list[int]]:
    """As in TSN: `snippet` consecutive frames from each of `count` equal segments."""
    _require_counts(length=length, count=count, snippet=snippet, clips=clips)
    # Segments are at least a snippet long, so a short video is read once and then held.
    span = max(length, count * snippet)

    def start(segment: int, clip: int) -> int:
        first = span * segment // count
        choices = span * (segment + 1) // count - first - snippet + 1
        return first + (choices * (2 * clip + 1) // (2 * clips) if rng is None else int(rng.integers(choices)))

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
    """Each clip's slow and fast frames. `frames` and `stride` are the slow pathway's."""
    _require_counts(frames=frames, stride=stride, alpha=alpha)
    if stride % alpha:
        raise InputError(f"The fast pathway's stride is stride / alpha, so {stride} must be a multiple of {alpha}.")
    return [(fast[::alpha], fast) for fast in dense(length, frames * alpha, stride // alpha, clips=clips, rng=rng)]


class Crop(NamedTuple):
    top: int
    left: int
    flipped: bool = False


def crops(height: int, width: int, size: int | tuple[int, int], count: int = 1) -> list[Crop]:
    """Crops of `size`: the centre, three along the longer side, the corners and centre, or those and their flips.

    `size` is a square's side, or a height and a width.
    """
    if count not in CROP_COUNTS:
        raise InputError(f"There are 1, 3, 5 or 10 crops in a view, not {count}.")
    down, across = size if isinstance(size, tuple) else (size, size)
    if not (0 < down <= height and 0 < across <= width):
        raise InputError(f"A crop of {size} does not fit in {width} x {height}. Resize the frame first.")
    bottom, right = height - down, width - across
    centre = Crop(bottom // 2, right // 2)
    if count == 1:
        return [centre]
    if count == 3 and right >= bottom:
        return [Crop(centre.top, 0), centre, Crop(centre.top, right)]
    if count == 3:
        return [Crop(0, centre.left), centre, Crop(bottom, centre.left)]
    five = [Crop(0, 0), Crop(0, right), Crop(bottom, 0), Crop(bottom, right), centre]
    return five if count == 5 else [*five, *(crop._replace(flipped=True) for crop in five)]
