"""Which frames each element of an output depends on."""

import torch
from torch import Tensor

from framecost.bench.records.measurements import WHOLE_CLIP


class Dependence:
    """The first and the last frame seen to affect each element. `shape` is the first tensor's."""

    def __init__(self, frames: int, elements: int, shape: torch.Size) -> None:
        self.frames, self.shape = frames, shape
        self.first = torch.full((elements,), frames)
        self.last = torch.full((elements,), -1)

    def note(self, frame: int, affected: Tensor | int) -> None:
        self.first[affected] = self.first[affected].clamp(max=frame)
        self.last[affected] = self.last[affected].clamp(min=frame)

    def spans(self) -> Tensor:
        return (self.last - self.first + 1).clamp(min=0)

    def widest(self) -> int:
        return int(self.spans().max())

    def field(self) -> int | str:
        return WHOLE_CLIP if self.widest() == self.frames else self.widest()

    def clear_of_the_ends(self) -> bool:
        """Whether a widest element lies inside the clip, where no end can have cut its field short."""
        inside = (self.first > self.first.min()) & (self.last < self.last.max())
        return bool((inside & (self.spans() == self.widest())).any())

    def causal(self, axis: int | None, batch: int) -> bool | None:
        """Whether no step along `axis` depends on a frame after its own share of the clip."""
        if axis is None or axis >= len(self.shape) or self.shape[axis] < 2:
            return None
        latest = self._latest_along(axis, batch)
        steps = len(latest)
        own_last_frame = (torch.arange(1, steps + 1) * self.frames + steps - 1) // steps - 1
        return bool((latest <= own_last_frame).all())

    def _latest_along(self, axis: int, batch: int) -> Tensor:
        last = self.last[: self.shape.numel()].view(self.shape)
        latest = last.movedim(axis, 0).reshape(self.shape[axis], -1).amax(1)
        folded_into_batch = axis == 0 and len(latest) == batch * self.frames
        return latest.view(batch, -1).amax(0) if folded_into_batch else latest

    def time_axis(self, batch: int, input_axis: int) -> int | None:
        """The axis along which dependence moves forward: steps, or the tokens of one frame after another's."""
        profiles = {axis: self._latest_along(axis, batch) for axis in range(len(self.shape))}
        advancing = [
            axis
            for axis, latest in profiles.items()
            if (len(latest) < self.frames or len(latest) % self.frames == 0)
            and 0 <= latest[0] < latest[-1]
            and (latest.diff() >= 0).all()
        ]
        if advancing:
            return min(advancing, key=lambda axis: abs(len(profiles[axis]) - self.frames))
        # Every step sees the last frame. Other axes can match the clip's length by chance, so only the input's counts.
        kept = len(self.shape) > max(2, input_axis) and self.shape[input_axis] == self.frames
        return input_axis if kept else None
