"""Keep the copies into a temporal block's layout out of the block's cost, and run them alone to measure them.

A temporal block is a user's layer that mixes frames, and the backbone is the image network into which it is put. A
layout is an order of axes. An `Inserted` wraps the `block`: it copies the backbone's tensor into the block's layout,
runs the block, and copies the result back. `inserted_in` lists a network's wrappers.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from framecost.bench.records.case import Case
from framecost.bench.workload.call import Call
from framecost.models.outside.inserted import inserted_in


def leaves_out_copies(case: Case) -> bool:
    """Whether the case's figures leave out the copies between its backbone and its block's layout.

    A network that is streamed or given trained weights is measured as it would be deployed, with them. A compiler, the
    tuned path or another runtime chooses its own copies, and a CUDA graph replays those that it captured.
    """
    runs_as_written = case.runtime == "torch" and case.optimize not in ("compile", "tuned")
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
        empty = copy.deepcopy(inserted, {id(inserted.block): EmptyBlock()})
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


class EmptyBlock(nn.Module):
    """A block that does nothing. It ignores any argument that tells it the number of frames."""

    def forward(self, x: Tensor, **frames: int) -> Tensor:
        return x
