"""The clips of the trained tasks: direction, speed, order and memory. Each task has two classes.

Clips are drawn in groups of two or four. The clips of a group, called its members, share their squares and their noise,
and half of them belong to each class. So no single frame tells the classes apart.

Each task's function returns a list with one (groups, 3, T, H, W) tensor for each member. The first half of that list
belongs to the first class.
"""

import torch
from torch import Generator, Tensor

from framecost.bench.records.tasks import LONGEST_GAP

# The sides of a frame and of the square, in pixels.
SIZE = 8
_SQUARE_SIDE = 3
# In a flash, the square shows in one colour for this many frames.
_FLASH_FRAMES = 3
# A gap is the number of dark frames between two flashes. A clip holds two flashes and the longest gap.
FRAMES = LONGEST_GAP + 2 * _FLASH_FRAMES
# The standard deviation of each pixel's noise. A square's pixels are 1, and the others 0.
_NOISE = 0.1
# The indices of two colour channels.
_RED = 0
_GREEN = 1


def _squares(groups: int, step: Tensor | int, random: Generator) -> Tensor:
    """Draw (groups, 1, T, H, W) squares that start anywhere, move `step` pixels right a frame, and wrap around."""
    top, left = torch.randint(SIZE, (2, groups, 1, 1), generator=random)
    rows = (torch.arange(SIZE) - top) % SIZE < _SQUARE_SIDE
    columns = (torch.arange(SIZE) - left - step * torch.arange(FRAMES)[:, None]) % SIZE < _SQUARE_SIDE
    squares: Tensor = (rows[..., :, None] & columns[..., None, :]).float()
    return squares.unsqueeze(1)


def _noise(groups: int, random: Generator) -> Tensor:
    return _NOISE * torch.randn(groups, 3, FRAMES, SIZE, SIZE, generator=random)


def _flash(colour: int, start: Tensor | int) -> Tensor:
    """Make a (groups, 3, T, 1, 1) mask that is 1 in one colour channel, for a flash that begins at frame `start`."""
    frames_since_start = torch.arange(FRAMES)[None] - start
    is_lit = (frames_since_start >= 0) & (frames_since_start < _FLASH_FRAMES)
    one_hot_colour = torch.eye(3)[colour, :, None]
    return (one_hot_colour * is_lit[:, None])[..., None, None]


def _direction(groups: int, random: Generator) -> list[Tensor]:
    """Does the square move right or left?"""
    rightwards = _squares(groups, step=1, random=random) + _noise(groups, random)
    return [rightwards, rightwards.flip(2)]


def _speed(groups: int, random: Generator) -> list[Tensor]:
    """Does the square move one pixel a frame or three?"""
    left_or_right = 2 * torch.randint(2, (groups, 1, 1), generator=random) - 1
    slow = _squares(groups, step=left_or_right, random=random) + _noise(groups, random)
    # The fast clip takes every third frame, wrapping around. 3 does not divide FRAMES, so it uses each frame once.
    fast = slow[:, :, 3 * torch.arange(FRAMES) % FRAMES]
    return [slow, fast]


def _order(groups: int, random: Generator) -> list[Tensor]:
    """Does a still square flash red and then green, or green and then red?"""
    # The flashes follow each other at once, which leaves LONGEST_GAP dark frames. At least two of those come before the
    # first flash, and two after the second.
    start = torch.randint(2, LONGEST_GAP - 1, (groups, 1), generator=random)
    flashes = _flash(_RED, start) + _flash(_GREEN, start + _FLASH_FRAMES)
    red_first = _squares(groups, step=0, random=random) * flashes + _noise(groups, random)
    return [red_first, red_first.flip(2)]


def _memory(groups: int, random: Generator, gaps: range) -> list[Tensor]:
    """Do an early flash and one at the clip's end have the same colour?

    The number of dark frames between the two flashes is drawn from `gaps`.

    The task does not ask which colour came first. A convolution can tell the clip's start from its end by the padding,
    and could answer that without remembering anything.
    """
    gap = torch.randint(gaps.start, gaps.stop, (groups, 1), generator=random)
    second_start = FRAMES - _FLASH_FRAMES
    first_start = second_start - gap - _FLASH_FRAMES
    squares = _squares(groups, step=0, random=random)
    noise = _noise(groups, random)
    colours = [(_RED, _RED), (_GREEN, _GREEN), (_RED, _GREEN), (_GREEN, _RED)]
    return [squares * (_flash(first, first_start) + _flash(second, second_start)) + noise for first, second in colours]


def draw(task: str, clips: int, random: Generator, *, gap: int = LONGEST_GAP, or_shorter: bool = False) -> Tensor:
    """Draw `clips` new clips, as (class, member within the class, group, 3, T, H, W).

    The flashes of the memory task are `gap` frames apart, or with `or_shorter` any number up to that.
    """
    if task == "memory":
        members = _memory(clips // 4, random, range(0 if or_shorter else gap, gap + 1))
    else:
        draw_pairs = {"direction": _direction, "speed": _speed, "order": _order}[task]
        members = draw_pairs(clips // 2, random)
    return torch.stack(members).view(2, -1, *members[0].shape)
