"""The clips of the trained tasks. They come in matched groups, so that no single frame tells the classes apart."""

import torch
from torch import Generator, Tensor

FRAMES, SIZE = 16, 8
_SIDE, _FLASH, _NOISE = 3, 3, 0.1
_LONG_GAP = FRAMES - 2 * _FLASH
_RED, _GREEN = 0, 1


def _squares(groups: int, step: Tensor | int, random: Generator) -> Tensor:
    """Draw (B, 1, T, H, W) squares that start anywhere, move `step` pixels right a frame, and wrap around."""
    top, left = torch.randint(SIZE, (2, groups, 1, 1), generator=random)
    rows = (torch.arange(SIZE) - top) % SIZE < _SIDE
    columns = (torch.arange(SIZE) - left - step * torch.arange(FRAMES)[:, None]) % SIZE < _SIDE
    squares: Tensor = (rows[..., :, None] & columns[..., None, :]).float()
    return squares.unsqueeze(1)


def _noise(groups: int, random: Generator) -> Tensor:
    return _NOISE * torch.randn(groups, 3, FRAMES, SIZE, SIZE, generator=random)


def _flash(colour: int, start: Tensor | int) -> Tensor:
    """Make a (B, 3, T, 1, 1) mask that lights one colour for a few frames."""
    since = torch.arange(FRAMES)[None] - start
    return (torch.eye(3)[colour, :, None] * ((since >= 0) & (since < _FLASH))[:, None])[..., None, None]


def _direction(groups: int, random: Generator) -> list[Tensor]:
    rightwards = _squares(groups, 1, random) + _noise(groups, random)
    return [rightwards, rightwards.flip(2)]


def _speed(groups: int, random: Generator) -> list[Tensor]:
    either_way = 2 * torch.randint(2, (groups, 1, 1), generator=random) - 1
    slow = _squares(groups, either_way, random) + _noise(groups, random)
    # Taking every third frame, round and round, uses each frame once.
    return [slow, slow[:, :, 3 * torch.arange(FRAMES) % FRAMES]]


def _order(groups: int, random: Generator) -> list[Tensor]:
    start = torch.randint(2, _LONG_GAP - 1, (groups, 1), generator=random)
    flashes = _flash(_RED, start) + _flash(_GREEN, start + _FLASH)
    red_first = _squares(groups, 0, random) * flashes + _noise(groups, random)
    return [red_first, red_first.flip(2)]


def _memory(groups: int, random: Generator, shortest_gap: int) -> list[Tensor]:
    """Ask whether two flashes match. Asking which came first would let the padding at the clip's ends answer."""
    gap, last = torch.randint(shortest_gap, _LONG_GAP + 1, (groups, 1), generator=random), FRAMES - _FLASH
    squares, noise = _squares(groups, 0, random), _noise(groups, random)
    colours = [(_RED, _RED), (_GREEN, _GREEN), (_RED, _GREEN), (_GREEN, _RED)]
    return [squares * (_flash(first, last - gap - _FLASH) + _flash(second, last)) + noise for first, second in colours]


def draw(task: str, clips: int, random: Generator, *, easy: bool = False) -> Tensor:
    """Draw new clips, as (class, member, group, 3, T, H, W). `easy` allows shorter gaps."""
    if task == "memory":
        members = _memory(clips // 4, random, 0 if easy else _LONG_GAP)
    else:
        members = {"direction": _direction, "speed": _speed, "order": _order}[task](clips // 2, random)
    return torch.stack(members).view(2, -1, *members[0].shape)
