"""Give each call of a model a slightly different clip, so that it cannot skip its work by caching its results.

A `Call` is a module with its arguments. Its `on_copies` makes the same call on copies of its tensors, and its
`get_ready` does whatever must precede a call without being timed.
"""

import math
from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor

from framecost.bench.workload.call import Call

# The share of noise in a varied clip. It is enough that a model cannot take two clips for the same, and too little to
# change what an adaptive model decides, such as which frames to skip.
_NOISE_SHARE = 0.03
# The inputs that are made ahead of their calls take at most this many bytes, so that they stay in the CPU's cache.
_MOST_BYTES_AHEAD = 2e6
# A last axis up to this long is taken for colour channels, and a longer one for a row of pixels.
_MOST_CHANNELS = 4


def _noise_range(tensor: Tensor) -> tuple[float, float] | None:
    """Find the range from which to draw a tensor's noise, which is that of its values.

    Returns None for a mask, whose values have a meaning and must not change. A tensor is taken for a mask if it has
    only two values, or any that is not finite.
    """
    low, high = map(float, tensor.aminmax())
    if low == high:
        # A constant tensor has no range of its own, so it is given one.
        return low, low + 1
    if math.isfinite(high - low) and ((tensor > low) & (tensor < high)).any():
        return low, high
    return None


def _may_hold_pixels(tensor: Tensor) -> bool:
    # A batch of images has at least four axes.
    is_byte_images = tensor.dtype == torch.uint8 and tensor.dim() > 3
    return tensor.numel() > 0 and (tensor.is_floating_point() or is_byte_images)


class Variations:
    """Makes copies of a call, each with different faint noise in its clips.

    Only clips get noise, and nothing says which inputs are clips. So among the inputs that may hold pixels, these are
    all taken for clips: the first, the largest, and any with five or more axes.
    """

    def __init__(self, call: Call, seed: int = 0) -> None:
        self._call = call
        self._generator = torch.Generator().manual_seed(seed)
        dense = [tensor for tensor in call.tensors() if tensor.layout == torch.strided and not tensor.is_nested]
        # The size of one copy of the inputs. A tensor that is passed twice counts once.
        self.bytes = sum({id(tensor): tensor.nbytes for tensor in dense}.values())
        candidates = [tensor for tensor in dense if _may_hold_pixels(tensor)]
        clips = [tensor for tensor in candidates if tensor.dim() >= 5]
        if candidates:
            by_size = sorted(candidates, key=Tensor.numel)
            clips += [candidates[0], by_size[-1]]
        # The range of each clip's noise, by the clip's id.
        self._noise_ranges: dict[int, tuple[float, float]] = {}
        for clip in clips:
            noise_range = _noise_range(clip.detach()) if clip.dim() > 0 else None
            if noise_range is not None:
                self._noise_ranges[id(clip)] = noise_range

    def _copy(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._noise_ranges:
            return tensor.clone()
        low, high = self._noise_ranges[id(tensor)]
        # Drawing noise for a whole clip takes longer than a small model takes to run. So one row of pixels is drawn,
        # and is broadcast over the clip.
        row_shape = tensor.shape[-2:] if tensor.shape[-1] <= _MOST_CHANNELS else tensor.shape[-1:]
        row = torch.rand(row_shape, generator=self._generator)
        if not tensor.is_floating_point():
            # Adding noise to bytes could overflow. So their three lowest bits are flipped, by an XOR with 0 to 7.
            return tensor ^ (8 * row).to(tensor)
        return tensor.detach().lerp((low + (high - low) * row).to(tensor), _NOISE_SHARE)

    def __call__(self) -> Call:
        return self._call.on_copies(self._copy)


@dataclass
class _PreparedCalls:
    """The part of a FreshCall that changes. It is kept apart because FreshCall is a frozen dataclass."""

    variations: Variations
    # How many calls `get_ready` prepares.
    target_count: int = 1
    # The calls that have been prepared and have not run yet, oldest first.
    unused: deque[Call] = field(default_factory=deque)
    # The inputs of each prepared call, oldest first. They are kept after their call has run, for two reasons. Freeing
    # them would lower a measurement of that call's memory. And the next clip could get the same address, which a model
    # may use as a cache key.
    inputs: list[list[Tensor]] = field(default_factory=list)


@dataclass(frozen=True)
class FreshCall(Call):
    """A call that runs on a new variation of its inputs each time. `get_ready` makes the variations ahead of time."""

    _prepared: _PreparedCalls

    @staticmethod
    def of(call: Call) -> "FreshCall":
        return FreshCall(call.module, call.args, call.kwargs, _PreparedCalls(Variations(call)))

    def prepare_up_to(self, calls: int) -> int:
        """Have `get_ready` prepare so many calls, or as many as fit in the CPU's cache. Returns how many."""
        bytes_per_call = max(1, self._prepared.variations.bytes)
        fitting = int(_MOST_BYTES_AHEAD / bytes_per_call)
        self._prepared.target_count = max(1, min(calls, fitting))
        return self._prepared.target_count

    def spare_bytes(self) -> int:
        """The size of the copies of the inputs, which are no part of the model's memory."""
        return len(self._prepared.inputs) * self._prepared.variations.bytes

    def get_ready(self) -> None:
        prepared = self._prepared
        # Free all inputs but those of the unused calls and of the latest call that ran.
        del prepared.inputs[: -1 - len(prepared.unused)]
        while len(prepared.unused) < prepared.target_count:
            call = prepared.variations()
            prepared.unused.append(call)
            prepared.inputs.append(call.tensors())

    def __call__(self) -> object:
        if not self._prepared.unused:
            self.get_ready()
        return self._prepared.unused.popleft()()
