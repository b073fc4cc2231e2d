"""Run a user's temporal block inside our backbone, in the layout that the block takes.

Our backbones hold (B*T, C, H, W) maps, (B*T, 1 + N, D) tokens or (B, T, C) features. A block that takes another layout
needs a copy on the way in and on the way out. Those copies are a cost of our backbone, and not of the block, so a count
or a timing can leave them out.
"""

from functools import partial
from inspect import Parameter

import torch
from torch import Tensor, nn

from framecost.errors import Advice, InputError
from framecost.models.layouts import (
    FOLDED,
    TOKENS,
    TOKENS_FIRST,
    from_layout,
    shape_in_layout,
    to_layout,
)
from framecost.models.outside.frames_argument import frames_parameter, named_parameters
from framecost.models.outside.without_copies import Layer, on_all_values, on_first_values

# The names under which a block's `forward` may ask for the number of clips.
_BATCH_NAMES = ("B", "b", "batch", "batch_size")


class Inserted(nn.Module):
    """Runs a block on (B*T, C, H, W) maps, or on (B, T, C) features. The block gets a contiguous tensor in `layout`.

    `frame_shape` is the shape of one frame of a typical input, on which layouts are tried.
    """

    def __init__(self, block: nn.Module, frame_shape: tuple[int, ...]) -> None:
        super().__init__()
        if not isinstance(block, nn.Module):
            raise InputError(f"A temporal block must be an nn.Module, not {type(block).__name__}.")
        self.block = block
        self.frame_shape = frame_shape
        # The harness sets these two. With `skips_copies`, the output has no meaning, and is good only for measuring.
        self.layout = "BCTHW"
        self.skips_copies = False
        # The harness sets this too, if the block would otherwise overwrite a tensor that the backbone still needs.
        self.changes_input = False
        # A block may be told the frames in each call, as in forward(x, T), and the batch, as in forward(x, B, T).
        is_python = not isinstance(block, torch.jit.ScriptModule)
        parameters_after_input = list(named_parameters(block.forward).items())[1:] if is_python else []
        parameter = frames_parameter(dict(parameters_after_input))
        required = [name for name, argument in parameters_after_input if argument.default is Parameter.empty]
        self.frames_argument = parameter.name if parameter else next((name for name in required if name == "t"), None)
        self._batch_argument = next((name for name in required if name in _BATCH_NAMES), None)

    def forward(self, x: Tensor, frames: int | None = None) -> Tensor:
        """`x` holds maps if `frames` is given, and otherwise features."""
        block = partial(self._run_block, self._told(self._clip_shape(x, frames)))
        if self._is_in_layout(x, frames):
            return block(x)
        if self.skips_copies:
            return self._run_without_copies(block, x, frames)
        return self._run_with_copies(block, x, frames)

    def _run_with_copies(self, block: Layer, x: Tensor, frames: int | None) -> Tensor:
        clip = self._as_clip(x, frames)
        arranged = to_layout(clip, self.layout)
        given = arranged.clone(memory_format=torch.contiguous_format) if self.changes_input else arranged.contiguous()
        restored = self._from_clip(from_layout(block(given), self.layout, clip.shape[2]), x)
        # Without this, the copy back would hide inside the next convolution, where it is not counted.
        return restored.contiguous() if x.is_contiguous() and not arranged.is_contiguous() else restored

    def _run_without_copies(self, block: Layer, x: Tensor, frames: int | None) -> Tensor:
        return on_all_values(block, shape_in_layout(self._clip_shape(x, frames), self.layout), x)

    def _is_in_layout(self, x: Tensor, frames: int | None) -> bool:
        """Whether the block takes the backbone's tensor as it is."""
        return frames is not None and self.layout == FOLDED and x.is_contiguous() and not self.changes_input

    def _clip_shape(self, x: Tensor, frames: int | None) -> tuple[int, ...]:
        """The shape that `_as_clip` gives."""
        if frames is None:
            batch, steps, channels = x.shape
            return batch, channels, steps, 1, 1
        images, channels, height, width = x.shape
        return images // frames, channels, frames, height, width

    def _as_clip(self, x: Tensor, frames: int | None) -> Tensor:
        """View the input as (B, C, T, H, W)."""
        by_frame = x[..., None, None] if frames is None else x.reshape(-1, frames, *x.shape[1:])
        return by_frame.transpose(1, 2)

    def _from_clip(self, clip: Tensor, x: Tensor) -> Tensor:
        """Turn a (B, C, T, H, W) result back into the form of the input `x`."""
        return clip.transpose(1, 2).reshape(x.shape)

    def _told(self, clip_shape: tuple[int, ...]) -> dict[str, int]:
        """The arguments that tell the block's `forward` the frames and the batch, if it asks for them."""
        batch, _, frames, _, _ = clip_shape
        told = {self.frames_argument: frames} if self.frames_argument else {}
        if self._batch_argument:
            told[self._batch_argument] = batch
        return told

    def _run_block(self, told: dict[str, int], given: Tensor) -> Tensor:
        """Run the block, and check that it returns the shape that it was given."""
        try:
            result = self.block(given, **told)
        except Exception as error:
            error.add_note(Advice(f"The block was fed {tuple(given.shape)} ({self.layout})."))
            raise
        if not isinstance(result, Tensor) or result.shape != given.shape:
            got = tuple(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise InputError(f"The block was fed {tuple(given.shape)} and returned {got}. Return the same shape.")
        return result


class InsertedOnTokens(Inserted):
    """Runs a block on a ViT's (B*T, 1 + N, D) tokens: on all of them, or on the patches as maps of the size `grid`."""

    def __init__(self, block: nn.Module, width: int, grid: tuple[int, int]) -> None:
        super().__init__(block, (1 + grid[0] * grid[1], width))
        self.grid = grid

    def _run_with_copies(self, block: Layer, x: Tensor, frames: int | None) -> Tensor:
        assert frames is not None
        if self.layout == TOKENS_FIRST:
            return block(x.transpose(0, 1).contiguous()).transpose(0, 1).contiguous()
        if self.layout == "BTND":
            return block(x.unflatten(0, (-1, frames))).flatten(0, 1)
        return super()._run_with_copies(block, x, frames)

    def _run_without_copies(self, block: Layer, x: Tensor, frames: int | None) -> Tensor:
        assert frames is not None
        images, tokens, width = x.shape
        if self.layout == TOKENS_FIRST:
            return on_all_values(block, (tokens, images, width), x)
        if self.layout == "BTND":
            return on_all_values(block, (images // frames, frames, tokens, width), x)
        return on_first_values(block, shape_in_layout(self._clip_shape(x, frames), self.layout), x)

    def _is_in_layout(self, x: Tensor, frames: int | None) -> bool:
        return self.layout == TOKENS

    def _clip_shape(self, x: Tensor, frames: int | None) -> tuple[int, ...]:
        assert frames is not None
        images, _, width = x.shape
        return images // frames, width, frames, *self.grid

    def _as_clip(self, x: Tensor, frames: int | None) -> Tensor:
        return super()._as_clip(x[:, 1:].transpose(1, 2).unflatten(2, self.grid), frames)

    def _from_clip(self, clip: Tensor, x: Tensor) -> Tensor:
        patches = clip.permute(0, 2, 3, 4, 1).flatten(2, 3)
        class_tokens = x[:, :1].unflatten(0, patches.shape[:2])
        return torch.cat([class_tokens, patches], 2).flatten(0, 1)


def inserted_in(network: nn.Module) -> list[Inserted]:
    return [layer for layer in network.modules() if isinstance(layer, Inserted)]
