"""Inputs that a factory brings along: (module, args) or (module, args, kwargs)."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from framecost.bench.workload.call import Call, map_tensors, tensors_in
from framecost.errors import InputError
from framecost.models.layouts import FOLDED, from_layout, to_layout

FIVE_AXES = ("BCTHW", "BTCHW", "BTHWC")


def unpack(name: str, built: Any) -> tuple[nn.Module, Call | None]:
    """The module that a factory returned, and its own call if it gave inputs."""
    module, *inputs = built if isinstance(built, tuple) and built else (built,)
    if not isinstance(module, nn.Module) or len(inputs) > 2 or (inputs[1:] and not isinstance(inputs[1], Mapping)):
        raise InputError(
            f"{name} returned {type(built).__name__}. Return a module, (module, args) or (module, args, kwargs)."
        )
    if not inputs:
        return module, None
    args, kwargs = inputs[0], dict(inputs[1]) if inputs[1:] else {}
    # A list or a dict is spread over the arguments if forward() has room, and is one argument otherwise.
    if isinstance(args, tuple) or (isinstance(args, list) and _takes(module, args, kwargs)):
        return module, Call(module, tuple(args), kwargs)
    if isinstance(args, Mapping) and not kwargs and _takes(module, (), args):
        return module, Call(module, (), dict(args))
    return module, Call(module, (args,), kwargs)


def _takes(module: nn.Module, args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def _first_view(tensor: Tensor) -> Tensor:
    """Toolboxes give a video's clips an axis of their own, after the batch."""
    return tensor[:, 0] if tensor.dim() == 6 else tensor


@dataclass(frozen=True)
class OwnInputs:
    """Finds the clips among a call's inputs, so that they can be described and replaced."""

    call: Call
    layout: str | None
    frames: int
    channels: int = 3
    # Whether the factory was told `frames`, so that an axis of that length is time.
    told_frames: bool = False

    def _readings(self, tensor: Tensor) -> list[str]:
        """The layouts that a five-dimensional tensor may have, the likeliest first."""

        def fit(layout: str) -> tuple[bool, bool]:
            _, channels, frames, *_ = from_layout(tensor, layout, self.frames).shape
            return self.told_frames and frames == self.frames, channels == self.channels

        return sorted(FIVE_AXES, key=fit, reverse=True)

    def _layout_of(self, tensor: Tensor) -> str | None:
        if self.layout == FOLDED and tensor.dim() == 4 and len(tensor) % self.frames == 0:
            return FOLDED
        if tensor.dim() != 5:
            return None
        return self.layout if self.layout in FIVE_AXES else self._readings(tensor)[0]

    def _longest_clip(self) -> tuple[torch.Size, Tensor] | None:
        tensors = map(_first_view, tensors_in((self.call.args, self.call.kwargs)))
        clips = [(from_layout(t, layout, self.frames).shape, t) for t in tensors if (layout := self._layout_of(t))]
        return max(clips, key=lambda clip: clip[0][2], default=None)

    def clip_shape(self) -> torch.Size | None:
        """(B, C, T, H, W) of the longest clip, as of the fast pathway among several."""
        longest = self._longest_clip()
        return longest[0] if longest else None

    def read_as(self, layout: str) -> "OwnInputs":
        return replace(self, layout=layout)

    def guessed_layout(self) -> str | None:
        """The layout that is assumed, if the clip's shape allows another."""
        if self.layout or not (longest := self._longest_clip()):
            return None
        (_, channels, frames, *_), tensor = longest
        as_told = self.told_frames and frames == self.frames
        stem = next((layer for layer in self.call.module.modules() if isinstance(layer, nn.Conv3d)), None)
        # A first 3D convolution that would take the tensor as it is speaks for BCTHW.
        is_disputed = stem is not None and stem.in_channels == tensor.shape[1] != channels
        # Grey frames have one channel and flow has two, so up to three frames might be channels.
        if frames != channels and (as_told or (channels == 3 and frames > 3 and not is_disputed)):
            return None
        return self._readings(tensor)[0]

    def showing(self, clip: Tensor) -> Call:
        """The call with each of its clips replaced by evenly spaced frames of `clip`."""

        def swap(tensor: Tensor) -> Tensor:
            if tensor.dim() == 6:
                return torch.stack([swap(_first_view(tensor))] * tensor.shape[1], 1)
            layout = self._layout_of(tensor)
            if layout is None:
                return tensor.to(clip.device, clip.dtype if tensor.is_floating_point() else None)
            picked = clip
            for axis, length in enumerate(from_layout(tensor, layout, self.frames).shape):
                picked = picked.index_select(
                    axis, torch.arange(length, device=clip.device) * clip.shape[axis] // length
                )
            return to_layout(picked, layout).contiguous()

        return Call(self.call.module, *map_tensors(swap, (self.call.args, self.call.kwargs)))

    def with_batch(self, batch: int) -> "OwnInputs":
        """Repeat or cut to `batch` every input whose first axis is the batch."""
        shape = self.clip_shape()
        if shape is None or shape[0] == batch:
            return self
        own = shape[0]

        def resize(tensor: Tensor) -> Tensor:
            rows = self.frames if self._layout_of(tensor) == FOLDED else 1
            if tensor.shape[:1] != (own * rows,):
                return tensor
            return tensor[torch.arange(batch * rows, device=tensor.device) % len(tensor)]

        resized = Call(self.call.module, *map_tensors(resize, (self.call.args, self.call.kwargs)))
        return replace(self, call=resized)
