"""Notice a model that is fed (B, C, T, H, W) and reshapes it as if time came before the colours."""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from framecost.bench.counting.movement import is_dense
from framecost.bench.workload.call import tensors_in

_RESHAPES = ("aten::view", "aten::_unsafe_view", "aten::_reshape_alias")


class ColourWatch:
    """Follows the clip through the operators that keep its order, such as a normalisation, up to its reshaping."""

    def __init__(self, clip: Tensor) -> None:
        self.shape, self.mixes_with_frames = clip.shape, False
        self._storages = WeakSet([clip.untyped_storage()])

    def _is_the_clip(self, tensor: Tensor) -> bool:
        return self._has_its_axes(tensor) and tensor.untyped_storage() in self._storages

    def _has_its_axes(self, tensor: Tensor) -> bool:
        """Whether it could be the clip, cropped or resized. The strides tell colours from as many frames."""
        fits = is_dense(tensor) and not tensor.is_mkldnn and tensor.dim() == 5 and tensor.shape[:3] == self.shape[:3]
        return fits and tensor.stride(1) > tensor.stride(2)

    def note(self, name: str, given: dict[str, Any], result: Any) -> None:
        clip = next(filter(self._is_the_clip, tensors_in(given)), None)
        if clip is None or not isinstance(result, Tensor) or not is_dense(result):
            return
        if name in _RESHAPES:
            self.mixes_with_frames |= self._reads_frames_as_colours(clip.shape, result.shape)
        elif self._has_its_axes(result):
            self._storages.add(result.untyped_storage())

    def _reads_frames_as_colours(self, clip: torch.Size, shape: torch.Size) -> bool:
        batch, channels, frames, *sides = clip
        if min(channels, frames) == 1 or len(shape) < 4 or list(shape[-2:]) != sides:
            return False
        if len(shape) > 4 and shape[:2] == (batch, channels):
            return False
        # The whole clip as one stack is fine, and so is each colour's run of frames.
        planes = shape[-3]
        return planes == channels or (planes % channels == 0 and planes not in (frames, channels * frames))
