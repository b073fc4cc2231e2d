"""The inputs that a user's factory may return with its module, and the clips among them.

A layout is the order of a clip's axes: one of FIVE_AXES, such as "BCTHW", or FOLDED, which is (B*T, C, H, W).
B is the batch, C the channels, T the frames, H the height and W the width. A factory is a function that builds a model.

`to_layout` rearranges a (B, C, T, H, W) clip into a layout, and `from_layout` rearranges it back. A `Call` is a module
with its arguments, and its `mapped` converts each tensor among them.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from framecost.bench.workload.call import Call
from framecost.errors import InputError
from framecost.models.layouts import FIVE_AXES, FOLDED, from_layout, to_layout


def unpack(name: str, built: Any) -> tuple[nn.Module, Call | None]:
    """Split `built`, which the factory `name` returned, into its module and the call on any inputs that it gave."""
    module, *inputs = built if isinstance(built, tuple) and built else (built,)
    has_bad_kwargs = len(inputs) == 2 and not isinstance(inputs[1], Mapping)
    if not isinstance(module, nn.Module) or len(inputs) > 2 or has_bad_kwargs:
        raise InputError(
            f"{name} returned {type(built).__name__}. Return a module, (module, args) or (module, args, kwargs)."
        )
    if not inputs:
        return module, None
    args = inputs[0]
    kwargs = dict(inputs[1]) if len(inputs) == 2 else {}
    # A list or a dict is spread over the arguments if forward() accepts that, and is one argument otherwise.
    if isinstance(args, tuple) or (isinstance(args, list) and _forward_accepts(module, args, kwargs)):
        return module, Call(module, tuple(args), kwargs)
    if isinstance(args, Mapping) and not kwargs and _forward_accepts(module, (), args):
        return module, Call(module, (), dict(args))
    return module, Call(module, (args,), kwargs)


def _forward_accepts(module: nn.Module, args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def _first_clip(tensor: Tensor) -> Tensor:
    """Take each video's first clip from a tensor of six axes. Some libraries put a clip axis after the batch."""
    return tensor[:, 0] if tensor.dim() == 6 else tensor


@dataclass(frozen=True)
class OwnInputs:
    """A factory's own inputs. Finds the clips among them, so that those can be described and replaced."""

    call: Call
    # The layout of the clips, if it is known. Otherwise it is guessed from their shapes.
    layout: str | None
    # The case's frames and channels.
    frames: int
    channels: int = 3
    # Whether the factory has a `frames` argument. If it has, an axis of that length is taken for time.
    factory_takes_frames: bool = False

    def _likeliest_layout(self, tensor: Tensor) -> str:
        """Guess the layout of a tensor of five axes.

        The best layout gives it the case's number of frames, if the factory was told that number. Among equals, the
        best gives it the case's number of channels.
        """

        def fit(layout: str) -> tuple[bool, bool]:
            _, channels, frames, *_ = from_layout(tensor, layout, self.frames).shape
            return self.factory_takes_frames and frames == self.frames, channels == self.channels

        return max(FIVE_AXES, key=fit)

    def _layout_of(self, tensor: Tensor) -> str | None:
        """Give the tensor's layout, or None if the tensor is not a clip."""
        if self.layout == FOLDED and tensor.dim() == 4 and len(tensor) % self.frames == 0:
            return FOLDED
        if tensor.dim() != 5:
            return None
        return self.layout if self.layout in FIVE_AXES else self._likeliest_layout(tensor)

    def _longest_clip(self) -> tuple[torch.Size, Tensor] | None:
        """Find the clip with the most frames. Returns its shape as (B, C, T, H, W), and the tensor as it was given."""
        clips = []
        for tensor in map(_first_clip, self.call.tensors()):
            layout = self._layout_of(tensor)
            if layout is not None:
                clips.append((from_layout(tensor, layout, self.frames).shape, tensor))
        return max(clips, key=lambda shape_and_tensor: shape_and_tensor[0][2], default=None)

    def clip_shape(self) -> torch.Size | None:
        """Give the (B, C, T, H, W) shape of the clip with the most frames, or None if no input is a clip.

        A model may take several clips. SlowFast, for example, takes the same video at a low and at a high frame rate.
        """
        longest = self._longest_clip()
        return longest[0] if longest else None

    def read_as(self, layout: str) -> "OwnInputs":
        """Take the same inputs to be in this layout."""
        return replace(self, layout=layout)

    def guessed_layout(self) -> str | None:
        """Give the layout that is assumed for the clip, if that layout is only a guess.

        The result is None if the layout was stated, if the clip's shape leaves no doubt, or if no input is a clip.
        """
        longest = None if self.layout else self._longest_clip()
        if longest is None:
            return None
        (_, channels, frames, *_), tensor = longest
        has_requested_frames = self.factory_takes_frames and frames == self.frames
        # The model's first 3D convolution is its "stem". If the stem takes as many channels as the tensor's second axis
        # has, that suggests BCTHW. It disagrees with the guess if the guess gives the clip another number of channels.
        stem = next((layer for layer in self.call.module.modules() if isinstance(layer, nn.Conv3d)), None)
        stem_disagrees = stem is not None and stem.in_channels == tensor.shape[1] and tensor.shape[1] != channels
        # Grey frames have one channel, optical flow has two, and RGB has three. So only an axis that is longer than 3
        # is surely time.
        is_plainly_rgb = channels == 3 and frames > 3 and not stem_disagrees
        if frames != channels and (has_requested_frames or is_plainly_rgb):
            return None
        return self._likeliest_layout(tensor)

    def with_clip(self, clip: Tensor) -> Call:
        """Make the call with each of its clips replaced by the (B, C, T, H, W) `clip`, resampled to fit."""

        def replacement(tensor: Tensor) -> Tensor:
            # Such a tensor holds several clips of each video, and all of them get the same replacement.
            if tensor.dim() == 6:
                return torch.stack([replacement(_first_clip(tensor))] * tensor.shape[1], 1)
            layout = self._layout_of(tensor)
            if layout is None:
                return tensor.to(clip.device, clip.dtype if tensor.is_floating_point() else None)
            resampled = clip
            for axis, length in enumerate(from_layout(tensor, layout, self.frames).shape):
                evenly_spaced = torch.arange(length, device=clip.device) * clip.shape[axis] // length
                resampled = resampled.index_select(axis, evenly_spaced)
            return to_layout(resampled, layout).contiguous()

        return self.call.mapped(replacement)

    def with_batch(self, batch: int) -> "OwnInputs":
        """Repeat or cut to `batch` every input whose first axis is the batch."""
        shape = self.clip_shape()
        if shape is None or shape[0] == batch:
            return self
        old_batch = shape[0]

        def resize(tensor: Tensor) -> Tensor:
            rows_per_clip = self.frames if self._layout_of(tensor) == FOLDED else 1
            if tensor.shape[:1] != (old_batch * rows_per_clip,):
                return tensor
            return tensor[torch.arange(batch * rows_per_clip, device=tensor.device) % len(tensor)]

        return replace(self, call=self.call.mapped(resize))
