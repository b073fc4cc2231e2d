"""Run a user's temporal block inside our backbone, in the layout that the block takes.

Our backbones hold (B*T, C, H, W) maps, (B*T, 1 + N, D) tokens or (B, T, C) features. A block that takes another layout
needs a copy on the way in and on the way out. Those copies are a cost of our backbone, and not of the block, so a count
or a timing can leave them out.
"""

from inspect import Parameter
from math import prod

import torch
from torch import Tensor, nn

from framecost.errors import Advice, InputError
from framecost.models.layouts import (
    FOLDED,
    TOKEN_LAYOUTS,
    TOKENS,
    TOKENS_FIRST,
    from_layout,
    shape_in_layout,
    to_layout,
)
from framecost.models.outside.frames_argument import frames_parameter, named_parameters

# The names under which a block's `forward` may ask for the number of clips.
_BATCH_NAMES = ("B", "b", "batch", "batch_size")


def _axes_in_memory(x: Tensor) -> list[int]:
    """The tensor's axes from the outermost in memory to the innermost."""
    strides = x.stride()
    return sorted(range(x.dim()), key=lambda axis: -strides[axis])


def _memory_of(x: Tensor) -> Tensor:
    """The tensor with its axes in their order in memory, and so contiguous. Only one with gaps is copied."""
    return x if x.is_contiguous() else x.permute(_axes_in_memory(x)).contiguous()


def _in_shape(memory: Tensor, shape: tuple[int, ...]) -> Tensor:
    """View a contiguous tensor in a shape. Autograd does not tie the view to its base, so a block may change it."""
    if not memory.requires_grad:
        return memory.view(shape)
    view: Tensor = torch.ops.aten._unsafe_view(memory, shape)
    return view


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
        # The harness sets these two. If `skips_copies` is true, the block gets the backbone's memory as it lies, in the
        # layout's shape. It then does the same work on values in the wrong places, which is good only for measuring.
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
        # The first two paths are the timed ones. They call few torch functions, since even a view takes time.
        if frames is not None and self._is_in_layout(x):
            return self._run_block(x, x.shape[0] // frames, frames)
        if self.skips_copies:
            clip_shape = self._clip_shape(x, frames)
            return self._run_without_copies(x, shape_in_layout(clip_shape, self.layout), clip_shape[0], clip_shape[2])
        clip = self._as_clip(x, frames)
        arranged = to_layout(clip, self.layout)
        given = arranged.clone(memory_format=torch.contiguous_format) if self.changes_input else arranged.contiguous()
        result = self._run_block(given, clip.shape[0], clip.shape[2])
        restored = self._from_clip(from_layout(result, self.layout, clip.shape[2]), x)
        # Without this, the copy back would hide inside the next convolution, where it is not counted.
        return restored.contiguous() if x.is_contiguous() and not arranged.is_contiguous() else restored

    def _is_in_layout(self, x: Tensor) -> bool:
        """Whether the block takes the backbone's tensor as it is."""
        return self.layout == FOLDED and x.is_contiguous() and not self.changes_input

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

    def _run_block(self, given: Tensor, batch: int, frames: int) -> Tensor:
        told = {self.frames_argument: frames} if self.frames_argument else {}
        if self._batch_argument:
            told[self._batch_argument] = batch
        try:
            result = self.block(given, **told)
        except Exception as error:
            error.add_note(Advice(f"The block was fed {tuple(given.shape)} ({self.layout})."))
            raise
        if not isinstance(result, Tensor) or result.shape != given.shape:
            got = tuple(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise InputError(f"The block was fed {tuple(given.shape)} and returned {got}. Return the same shape.")
        return result

    def _run_without_copies(self, x: Tensor, shape: tuple[int, ...], batch: int, frames: int) -> Tensor:
        """Run the block on the input's memory, and return a tensor with the input's shape and strides."""
        memory = _memory_of(x)
        given = _in_shape(memory, shape)
        result = self._run_block(given, batch, frames)
        if result is given and not result.requires_grad:
            return x
        result = _memory_of(result).view(memory.shape)
        if memory is x:
            return result
        axes = _axes_in_memory(x)
        return result.permute([axes.index(axis) for axis in range(x.dim())])


class InsertedOnTokens(Inserted):
    """Runs a block on a ViT's (B*T, 1 + N, D) tokens: on all of them, or on the patches as maps of the size `grid`."""

    def __init__(self, block: nn.Module, width: int, grid: tuple[int, int]) -> None:
        super().__init__(block, (1 + grid[0] * grid[1], width))
        self.grid = grid

    def forward(self, x: Tensor, frames: int | None = None) -> Tensor:
        if self.layout == TOKENS or self.layout not in TOKEN_LAYOUTS:
            return super().forward(x, frames)
        # The block takes all the tokens, with their axes in another order.
        assert frames is not None
        images, tokens, width = x.shape
        batch = images // frames
        if self.skips_copies:
            shape = (tokens, images, width) if self.layout == TOKENS_FIRST else (batch, frames, tokens, width)
            return super()._run_without_copies(x, shape, batch, frames)
        if self.layout == TOKENS_FIRST:
            return self._run_block(x.transpose(0, 1).contiguous(), batch, frames).transpose(0, 1).contiguous()
        return self._run_block(x.unflatten(0, (batch, frames)), batch, frames).flatten(0, 1)

    def _is_in_layout(self, x: Tensor) -> bool:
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

    def _run_without_copies(self, x: Tensor, shape: tuple[int, ...], batch: int, frames: int) -> Tensor:
        memory = x.reshape(-1)
        given = _in_shape(memory[: prod(shape)], shape)
        history = given.grad_fn
        result = self._run_block(given, batch, frames)
        is_untouched = result is given and result.grad_fn is history
        # The result has no room for the class tokens, so the input goes on in its place. But a backward pass would
        # skip a block whose result is not used, and so training keeps this one copy.
        if result.requires_grad and not is_untouched:
            return torch.cat([_memory_of(result).view(-1), memory[prod(shape) :]]).view(x.shape)
        return x


def inserted_in(network: nn.Module) -> list[Inserted]:
    return [layer for layer in network.modules() if isinstance(layer, Inserted)]
