"""Find the layout that a user's temporal block takes, and keep the copies into that layout out of the block's cost.

A layout is an order of axes. B is the batch, C the channels, T the frames, H the height and W the width. FOLDED
is (B*T, C, H, W). TOKENS is a ViT's (B*T, 1 + N, width), with each frame's class token first.

A temporal block is a layer that mixes frames, and the backbone is the image network into which it is put. An `Inserted`
wraps the `block` there. It copies the backbone's tensor into its `layout`, runs the block, and copies the result back.
Its `frame_shape` is the shape of one frame of that tensor. `inserted_in` lists a network's wrappers.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from framecost.bench.records.case import Case
from framecost.bench.workload.call import Call
from framecost.bench.workload.holdings import uncompiled
from framecost.models.layouts import FOLDED, TOKENS
from framecost.models.outside.inserted import Inserted, inserted_in

# The layouts to try, by the number of axes in one frame of the backbone's tensor: features, tokens and maps.
_CANDIDATES = {
    1: ("BCTHW", "BTC", "BCT", FOLDED, "BTCHW", "BTHWC"),
    2: ("BCTHW", TOKENS, FOLDED, "BTCHW", "BTHWC"),
    3: ("BCTHW", FOLDED, "BTCHW", "BTHWC"),
}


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


def detect_block_layout(network: nn.Module, frames: int) -> str | None:
    """Try the network's first inserted block in each layout. Return the one to use, or None to keep the default.

    The first layout in which the block works along time is chosen, or else the first in which it runs. The default is
    BCTHW, which also stays if no layout runs.
    """
    inserted = inserted_in(network)[0]
    running = []
    for layout in _CANDIDATES[len(inserted.frame_shape)]:
        # A block may fail in any way in the wrong layout.
        with suppress(Exception, SystemExit):
            _run(inserted, layout, torch.randn(1, frames, *inserted.frame_shape))
            running.append(layout)
            if _works_along_time(inserted, layout, frames):
                running = [layout]
                break
    return running[0] if running and running[0] != "BCTHW" else None


def leaves_out_copies(case: Case) -> bool:
    """Whether the case's figures leave out the copies between its backbone and its block's layout.

    A network that is streamed or given trained weights is measured as it would be deployed, with them. A compiler or
    another runtime chooses its own copies.
    """
    runs_as_written = case.runtime == "torch" and case.optimize != "compile"
    # `is_block` says that the model is a backbone with a user's block. `weights` names any trained weights to load.
    return case.is_block() and runs_as_written and case.takes_whole_clips() and not case.weights


def skip_copies(network: nn.Module, skip: bool = True) -> None:
    """Switch the copies of the network's blocks off, or on again. Without them it gives no meaningful output."""
    for inserted in inserted_in(network):
        inserted.skips_copies = skip


def copies_alone(call: Call) -> Callable[[], None]:
    """Make a function that does only the copies of a call: it runs an empty block on what each block was given."""
    empty_calls = []

    def note(inserted: Any, args: tuple[Any, ...]) -> None:
        # The second argument tells deepcopy what to put in the block's place.
        empty = copy.deepcopy(inserted, {id(inserted.block): _Empty()})
        # The copy has this very hook too, which must not run again.
        empty._forward_pre_hooks.clear()
        empty.skips_copies = False
        empty_calls.append((empty, args))

    with ExitStack() as hooks:
        for inserted in inserted_in(call.module):
            hooks.enter_context(inserted.register_forward_pre_hook(note))
        call()

    def run() -> None:
        for empty, args in empty_calls:
            empty(*args)

    return run


class _Empty(nn.Module):
    """A block that does nothing. It ignores any argument that tells it the number of frames."""

    def forward(self, x: Tensor, **frames: int) -> Tensor:
        return x
