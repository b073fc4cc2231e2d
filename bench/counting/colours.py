"""Notice a model that is fed (B, C, T, H, W) and reshapes it as if time came before the colours."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from framecost.bench.counting.movement import is_dense
from framecost.bench.workload.call import tensors_in

_RESHAPES = ("aten::view", "aten::_unsafe_view", "aten::_reshape_alias")


class ColourWatch:
    """Follows the clip through the operators that keep its order, such as a normalisation, up to its reshaping."""

    def __init__(self, clip: Tensor) -> None:
        self.shape, self.mixes_with_frames = clip.shape, False
        self._strides: WeakKeyDictionary[torch.UntypedStorage, tuple[int, ...]] = WeakKeyDictionary()
        self._strides[clip.untyped_storage()] = clip.stride()

    def _is_the_clip(self, tensor: Tensor) -> bool:
        fits = is_dense(tensor) and not tensor.is_mkldnn and tensor.shape == self.shape
        return fits and self._strides.get(tensor.untyped_storage()) == tensor.stride()

    def note(self, name: str, given: dict[str, Any], result: Any) -> None:
        if not (isinstance(result, Tensor) and is_dense(result) and any(map(self._is_the_clip, tensors_in(given)))):
            return
        if name in _RESHAPES:
            self.mixes_with_frames |= self._reads_frames_as_colours(result.shape)
        elif result.shape == self.shape and not result.is_mkldnn:
            self._strides.setdefault(result.untyped_storage(), result.stride())

    def _reads_frames_as_colours(self, shape: torch.Size) -> bool:
        batch, channels, frames, *sides = self.shape
        if min(channels, frames) == 1 or len(shape) < 4 or list(shape[-2:]) != sides:
            return False
        if len(shape) > 4 and shape[:2] == (batch, channels):
            return False
        # The whole clip as one stack is fine, and so is each colour's run of frames.
        planes = shape[-3]
        return planes == channels or (planes % channels == 0 and planes not in (frames, channels * frames))
