"""Try a user's temporal block on random clips, to find its layout and what else it needs in order to run as meant.

A layout is an order of axes. B is the batch, C the channels, T the frames, H the height and W the width. FOLDED
is (B*T, C, H, W). TOKENS is a ViT's (B*T, 1 + N, width), with each frame's class token first. TOKENS_FIRST has the
first two of those axes swapped, and BTND has B and T apart.

A temporal block is a layer that mixes frames, and the backbone is the image network into which it is put. An `Inserted`
wraps the `block` there. It copies the backbone's tensor into its `layout`, runs the block, and copies the result back.
Its `frame_shape` is the shape of one frame of that tensor. `inserted_in` lists a network's wrappers.
"""

import copy
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from framecost.bench.records.case import Case
from framecost.bench.workload.holdings import uncompiled
from framecost.errors import UnsupportedError
from framecost.models.layouts import FOLDED, TOKEN_LAYOUTS, TOKENS, TOKENS_FIRST
from framecost.models.outside.inserted import Inserted, inserted_in
from framecost.models.registry import lookup

# The layouts to try, by the number of axes in one frame of the backbone's tensor: features, tokens and maps.
_CANDIDATES = {
    1: ("BCTHW", "BTC", "BCT", FOLDED, "BTCHW", "BTHWC"),
    2: ("BCTHW", TOKENS, FOLDED, "BTCHW", "BTHWC", TOKENS_FIRST, "BTND"),
    3: ("BCTHW", FOLDED, "BTCHW", "BTHWC"),
}
# In these layouts B and T share an axis, so a block cannot see where a clip ends.
_MERGED_LAYOUTS = (FOLDED, TOKENS, TOKENS_FIRST)
# A longer clip takes too much memory and time to try.
_MOST_TRIED_FRAMES = 1024


def _run(inserted: Inserted, layout: str, clips: Tensor) -> Tensor:
    """Run a copy of the block in a layout. `clips` and the result have the axes B and T, and then those of a frame."""
    trial = copy.deepcopy(inserted).float()
    trial.layout = layout
    are_features = len(inserted.frame_shape) == 1
    with torch.no_grad(), uncompiled():
        # The wrapper takes features as (B, T, C). It takes anything else with B and T merged, and is then told T.
        result: Tensor = trial(clips) if are_features else trial(clips.flatten(0, 1), frames=clips.shape[1])
    return result.reshape(clips.shape)


def _works_along_time(inserted: Inserted, layout: str, frames: int) -> bool:
    """Whether one frame reaches other frames of its clip, and no other clip.

    The frame is filled with NaN, which also passes through weights that start at zero, as an adapter's do.
    """
    clips = torch.randn(2, frames, *inserted.frame_shape)
    clips[0, frames // 2] = torch.nan
    reached = _run(inserted, layout, clips).isnan().flatten(2).any(2)
    reached[0, frames // 2] = False
    return bool(reached[0].any() and not reached[1].any())


def _compares_frames(inserted: Inserted, layout: str, frames: int) -> bool:
    """Whether the block's products grow faster than the clip, as those of attention between frames do."""

    def flops(length: int) -> int:
        # torch's counter sees the products of attention on the CPU only if they are not fused.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            _run(inserted, layout, torch.randn(1, length, *inserted.frame_shape))
        return int(counter.get_total_flops())

    with suppress(Exception, SystemExit):
        return flops(2 * frames) > 2 * flops(frames)
    return False


def detect_block_layout(network: nn.Module, frames: int) -> str | None:
    """Try the network's first inserted block in each layout. Return the one to use, or None to keep the default.

    The first layout in which the block works along time is chosen, or else the first in which it runs. The default is
    BCTHW, which also stays if no layout runs. Attention without weights reaches other frames along any axis, so a
    layout in which the block compares frames comes before the others.
    """
    inserted = inserted_in(network)[0]
    running = []
    along_time = []
    for layout in _CANDIDATES[len(inserted.frame_shape)]:
        # A block may fail in any way in the wrong layout.
        with suppress(Exception, SystemExit):
            _run(inserted, layout, torch.randn(1, frames, *inserted.frame_shape))
            running.append(layout)
            if _works_along_time(inserted, layout, frames):
                along_time.append(layout)
    if len(along_time) > 1:
        along_time.sort(key=lambda layout: not _compares_frames(inserted, layout, frames))
    chosen, *_ = [*along_time, *running, "BCTHW"]
    return None if chosen == "BCTHW" else chosen


def _changes_input(inserted: Inserted, layout: str, frames: int) -> bool:
    """Whether the block overwrites the backbone's tensor."""
    clip = torch.randn(1, frames, *inserted.frame_shape)
    given = clip.clone()
    _run(inserted, layout, given)
    return not torch.equal(given, clip)


def _frames_reached(inserted: Inserted, layout: str, frames: int, sources: slice) -> Tensor:
    """For each frame of a clip, whether its output depends on any of the frames `sources`."""
    clip = torch.randn(1, frames, *inserted.frame_shape)
    clip[0, sources] = torch.nan
    return _run(inserted, layout, clip)[0].isnan().flatten(1).any(1)


def _assumed_length(inserted: Inserted, layout: str, frames: int) -> int | None:
    """Find the length of the shorter clips into which the block cuts a clip, or return None if it does not cut it.

    The block mixes frames within such a clip, and nothing crosses its end in either direction.
    """

    def is_cut_at(end: int) -> bool:
        if _frames_reached(inserted, layout, frames, slice(end))[end:].any():
            return False
        return not _frames_reached(inserted, layout, frames, slice(end, None))[:end].any()

    # A block that keeps even and odd frames apart, as one does that mixes no frames, shows no length.
    reaches_odd_frames = _frames_reached(inserted, layout, frames, slice(0, None, 2))[1::2].any()
    reaches_even_frames = _frames_reached(inserted, layout, frames, slice(1, None, 2))[::2].any()
    if not (reaches_odd_frames or reaches_even_frames):
        return None
    return next((length for length in range(2, frames) if frames % length == 0 and is_cut_at(length)), None)


def _runs_on(inserted: Inserted, layout: str, batch: int, frames: int) -> bool:
    with suppress(Exception, SystemExit):
        _run(inserted, layout, torch.randn(batch, frames, *inserted.frame_shape))
        return True
    return False


def _describe_wrong_clips(inserted: Inserted, layout: str, case: Case) -> str | None:
    """Say what a block takes the case's clips for, if it has another number of frames built in."""
    if not _runs_on(inserted, layout, 1, case.frames):
        is_small = case.batch * case.frames <= _MOST_TRIED_FRAMES
        joins_clips = case.batch > 1 and is_small and _runs_on(inserted, layout, case.batch, case.frames)
        return f"takes several clips of {case.frames} frames for one" if joins_clips else None
    length = _assumed_length(inserted, layout, case.frames)
    if length is None:
        return None
    return f"takes a clip of {case.frames} frames for {case.frames // length} clips of {length}"


def set_up_blocks(network: nn.Module, layout: str, case: Case) -> None:
    """Give the network's blocks their layout, and a copy of any tensor of the backbone's that they would overwrite.

    A block that has another number of frames built in is refused, since it would run without an error.
    """
    blocks = inserted_in(network)
    first = blocks[0]
    is_told_frames = lookup(case.model).block_takes_frames or first.frames_argument is not None
    changes_input = False
    wrong_clips = None
    if case.frames <= _MOST_TRIED_FRAMES:
        # A block that fails here fails again when it is counted, where that is reported.
        with torch.random.fork_rng(devices=[]), suppress(Exception, SystemExit):
            if layout in _MERGED_LAYOUTS and not is_told_frames:
                wrong_clips = _describe_wrong_clips(first, layout, case)
            # A ViT reads only what the block returns. A ResNet keeps the block's input for its shortcut.
            changes_input = layout not in TOKEN_LAYOUTS and _changes_input(first, layout, case.frames)
    if wrong_clips:
        raise UnsupportedError(
            f"{case.model} {wrong_clips}, as it is not told the frames. Give its constructor an argument named "
            f"`frames` or `n_segment`, or set its own with `--set NAME={case.frames}`."
        )
    for inserted in blocks:
        inserted.layout = layout
        inserted.changes_input = changes_input
