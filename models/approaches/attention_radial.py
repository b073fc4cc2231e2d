"""Radial attention (Li et al., 2025): the window in space halves as the distance in time doubles.

The mask is made of whole blocks, as a kernel computes it. Here a "segment" is such a block: a run of one frame's
patches, row by row. "Block" is kept for the ViT's blocks.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from framecost.models.backbones.catalog import ViTName, altered_blocks, vit_config
from framecost.models.backbones.vit import ViTConfig, patch_grid
from framecost.models.claims import (
    NO_EXTRA_PARAMETERS,
    Claim,
    Growth,
    Trial,
    first_products,
    order_is,
    sees_whole_clip,
    token_width,
)
from framecost.models.entry import Count
from framecost.models.layouts import Size, require_frames
from framecost.models.parts.sparse_attention import GatheredBlocks, PatchAttention
from framecost.models.parts.timesformer import TOKENS, ClipBlock, SinusoidViT
from framecost.models.registry import modern


def window_at(distance: int, segments: int) -> int:
    """How many segments a segment sees on each side, itself included, in a frame at this distance in time.

    A window cannot halve below one segment. From there on, the share of the frames that are seen halves instead.
    """
    # This is the largest power of two that the distance has reached.
    band = 1 << (max(distance, 1).bit_length() - 1)
    if band <= segments:
        return segments // band
    return 1 if distance % math.ceil(band / segments) == 0 else 0


def segments_seen(frames: int, segments: int) -> list[NDArray[np.int64]]:
    """For each of a clip's segments, numbered frame after frame, those that it sees. All see the whole first frame."""
    windows = {step: window for step in range(1 - frames, frames) if (window := window_at(abs(step), segments))}
    # For each segment of a frame, what it sees in a clip without ends, counted from the start of its own frame.
    offsets = []
    for own in range(segments):
        by_frame = [
            step * segments + np.arange(max(own - window + 1, 0), min(own + window, segments))
            for step, window in windows.items()
        ]
        offsets.append(np.concatenate(by_frame))
    first_frame = np.arange(segments)
    seen = []
    for frame in range(frames):
        for own in range(segments):
            keys = frame * segments + offsets[own]
            seen.append(np.concatenate([first_frame, keys[(keys >= segments) & (keys < frames * segments)]]))
    return seen


class RadialAttention(PatchAttention):
    """Cuts each frame into `segments` equal segments, of which the last may be padded, and attends by `gathered`."""

    def __init__(self, config: ViTConfig, segments: int, gathered: GatheredBlocks) -> None:
        super().__init__(config)
        self.segments = segments
        self.gathered = gathered

    def attend_to_patches(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        batch, heads, frames, patches, width = map(int, query.shape)
        length = math.ceil(patches / self.segments)
        padding = self.segments * length - patches

        def in_segments(tokens: Tensor) -> Tensor:
            # All clips have one mask, so their heads stand side by side.
            by_frame = tokens.permute(2, 3, 0, 1, 4)
            if padding:
                by_frame = pad(by_frame, (0, 0, 0, 0, 0, 0, 0, padding))
            return by_frame.contiguous().view(-1, length, batch * heads, width)

        is_real = None
        if padding:
            in_frame = torch.arange(patches + padding, device=query.device) < patches
            is_real = in_frame.repeat(frames).view(-1, length, 1, 1)
        attended: Tensor = self.gathered(in_segments(query), in_segments(key), in_segments(value), is_real)
        return attended.reshape(frames, -1, batch, heads, width)[:, :patches].permute(2, 3, 0, 1, 4)


class RadialViT(SinusoidViT):
    """Its mask is worked out once, so it takes clips of one length."""

    def __init__(self, config: ViTConfig, *, frames: int, size: Size, classes: int, segment: int, blocks: int) -> None:
        segments = math.ceil(math.prod(patch_grid(config, size)) / segment)
        gathered = GatheredBlocks(segments_seen(frames, segments))
        altered = (ClipBlock(config, RadialAttention(config, segments, gathered)) for _ in range(blocks))
        super().__init__(config, "space", frames=frames, size=size, classes=classes, altered=altered)
        self.frames = frames

    def forward(self, x: Tensor) -> Tensor:
        require_frames(x, self.frames)
        return super().forward(x)


def _products_of_whole_frames(trial: Trial) -> int:
    """A block's products if a frame is one segment, and T is a power of two. Class tokens see their own frames."""
    frames = trial.frames
    doublings = frames.bit_length() - 1
    at_powers_of_two = 2 * (frames * doublings - (frames - 1))
    with_first_frame = frames - 1 - doublings
    frame_pairs = frames + at_powers_of_two + with_first_frame
    return 2 * token_width(trial) * (frame_pairs * trial.patches**2 + frames * (trial.patches + 1))


CLAIMS = [
    NO_EXTRA_PARAMETERS,
    Claim(
        "a frame of one segment sees itself, the first frame, and those 1, 2, 4, … frames away",
        first_products,
        _products_of_whole_frames,
        at={"frames": (8, 32), "patches": (49,), "segment": (49,), "blocks": (1,)},
    ),
    Claim(
        "a block's products cost less than 8TN²D log₂ T",
        first_products,
        lambda trial: 8 * trial.frames * trial.patches**2 * token_width(trial) * math.log2(trial.frames),
        at={"frames": (32, 64), "patches": (196,), "segment": (49,), "blocks": (1,)},
        relation="<",
    ),
    sees_whole_clip("field is the whole clip in one layer, as the last frame sees the first", "blocks.0"),
    order_is("sensitive"),
]
GROWTH = Growth("products: TN² log T", lambda frames, patches: frames * patches**2 * math.log2(max(frames, 2)))


@modern("attention-radial", growth=GROWTH, baseline="attention-space", claims=CLAIMS, time_layer=TOKENS)
def attention_radial(
    *,
    frames: int,
    size: Size,
    classes: int,
    backbone: ViTName = "vit-s16",
    segment: Count = 128,
    blocks: Count | None = None,
) -> RadialViT:
    """Attend to the first frame, and to a window in space that halves as the distance in time doubles."""
    depth = len(altered_blocks(backbone, blocks))
    return RadialViT(vit_config(backbone), frames=frames, size=size, classes=classes, segment=segment, blocks=depth)
