"""Sliding tile attention (Zhang et al., 2025): a tile of patches in time and space attends to the tiles around it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from framecost.errors import InputError
from framecost.models.backbones.catalog import ViTName, altered_blocks, vit_config
from framecost.models.backbones.vit import ViTConfig, patch_grid
from framecost.models.claims import (
    NO_EXTRA_PARAMETERS,
    Claim,
    Growth,
    Trial,
    altered_depth,
    first_products,
    order_is,
    token_width,
)
from framecost.models.entry import Count
from framecost.models.layouts import Size
from framecost.models.parts.sparse_attention import PatchAttention, overlapping
from framecost.models.parts.timesformer import TOKENS, ClipBlock, SinusoidViT
from framecost.models.registry import modern


class Window(NamedTuple):
    """Along one axis, some positions and those that they attend to."""

    queries: slice
    keys: slice


def windows_along(length: int, tile: int, window: int) -> list[Window]:
    """The windows of `window` tiles along an axis, whose last tile may be short.

    A window is centred on its tile, but stops at the edges. So the tiles near an edge share one.
    """
    last = max(math.ceil(length / tile) - window, 0)
    windows = []
    for first_tile in range(last + 1):
        centre = (first_tile + window // 2) * tile
        queries = slice(0 if first_tile == 0 else centre, length if first_tile == last else centre + tile)
        windows.append(Window(queries, slice(first_tile * tile, min((first_tile + window) * tile, length))))
    return windows


class TileAttention(PatchAttention):
    """A tile has `tile_frames` frames of `tile` × `tile` patches, and sees `window` tiles along each axis."""

    def __init__(self, config: ViTConfig, grid: tuple[int, int], tile: int, tile_frames: int, window: int) -> None:
        super().__init__(config)
        self.grid = grid
        self.tile_frames = tile_frames
        self.window = window
        self.rows = windows_along(grid[0], tile, window)
        self.columns = windows_along(grid[1], tile, window)

    def attend_to_patches(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        in_time = windows_along(int(query.shape[2]), self.tile_frames, self.window)
        query, key, value = (each.unflatten(3, self.grid) for each in (query, key, value))
        strips = []
        for row in self.rows:
            regions = [
                self._attend_along_time(
                    query[:, :, :, row.queries, column.queries],
                    key[:, :, :, row.keys, column.keys],
                    value[:, :, :, row.keys, column.keys],
                    in_time,
                )
                for column in self.columns
            ]
            strips.append(torch.cat(regions, 4))
        return torch.cat(strips, 3).flatten(3, 4)

    def _attend_along_time(self, query: Tensor, key: Tensor, value: Tensor, windows: list[Window]) -> Tensor:
        """Attend from one region of the frames to another. Each is (B, heads, T, rows, columns, D / heads).

        A region is copied once, and its windows in time are views of that copy.
        """
        batch, heads, frames, rows, columns, width = map(int, query.shape)
        key_area = int(key.shape[3]) * int(key.shape[4])
        query, key, value = (each.reshape(batch * heads, -1, width) for each in (query, key, value))

        def in_windows(tokens: Tensor, area: int, spans: list[slice]) -> Tensor:
            covered = tokens[:, spans[0].start * area : spans[-1].stop * area]
            return overlapping(covered, (spans[0].stop - spans[0].start) * area, self.tile_frames * area)

        # The windows between the first and the last have equal sizes, and so share a call.
        calls = [windows[:1], windows[1:-1], windows[1:][-1:]]
        attended = []
        for call in filter(None, calls):
            queries = in_windows(query, rows * columns, [window.queries for window in call])
            keys, values = (in_windows(each, key_area, [window.keys for window in call]) for each in (key, value))
            attended.append(self.attend(queries, keys, values).flatten(1, 2))
        return torch.cat(attended, 1).view(batch, heads, frames, rows, columns, width)


def _pairs(trial: Trial) -> int:
    """The pairs of a query and a key, where whole tiles fill the clip and a window fits in it."""
    options = trial.options
    keys = options["window"] ** 3 * options["tile_frames"] * options["tile"] ** 2
    return int(trial.frames * (trial.patches * keys + trial.patches + 1))


def _field(trial: Trial) -> int:
    return int((1 + altered_depth(trial) * (trial.options["window"] - 1)) * trial.options["tile_frames"])


CLAIMS = [
    NO_EXTRA_PARAMETERS,
    Claim(
        "a patch sees window³ tiles and a class token its frame, so a block's products are linear in NT",
        first_products,
        lambda trial: 2 * token_width(trial) * _pairs(trial),
        at={"frames": (8, 16), "patches": (36, 64), "tile": (2,), "tile_frames": (2,), "window": (3,), "blocks": (1,)},
    ),
    Claim(
        "field is 1 + blocks × (window − 1) tiles",
        "receptive_field",
        _field,
        at={"tile_frames": (1, 2), "window": (3,), "blocks": (1, 2)},
    ),
    order_is("sensitive"),
]
GROWTH = Growth("products: window³ × NT", lambda frames, patches: frames * patches)


@modern("attention-tile", growth=GROWTH, baseline="attention-space", claims=CLAIMS, time_layer=TOKENS)
def attention_tile(
    *,
    frames: int,
    size: Size,
    classes: int,
    backbone: ViTName = "vit-s16",
    tile: Count = 4,
    tile_frames: Count = 2,
    window: Count = 3,
    blocks: Count | None = None,
) -> SinusoidViT:
    """Attend from each tile of patches in time and space to the tiles around it."""
    if window % 2 == 0:
        raise InputError(f"A window is centred on its tile, so it must be odd. Use `--set window={window + 1}`.")
    config = vit_config(backbone)
    grid = patch_grid(config, size)
    altered = (
        ClipBlock(config, TileAttention(config, grid, tile, tile_frames, window))
        for _ in altered_blocks(backbone, blocks)
    )
    return SinusoidViT(config, "space", frames=frames, size=size, classes=classes, altered=altered)
