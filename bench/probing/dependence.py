"""Which frames each element of an output depends on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from framecost.bench.records.measurements import WHOLE_CLIP


class Dependence:
    """The first and the last frame seen to affect each element of some tensors."""

    def __init__(self, frames: int, shapes: Sequence[torch.Size]) -> None:
        self.frames, self.shapes, elements = frames, shapes, sum(shape.numel() for shape in shapes)
        self.first = torch.full((elements,), frames)
        self.last = torch.full((elements,), -1)
        # The elements that each frame changed, if every frame was tried.
        self.changed_by: dict[int, Tensor] = {}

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

    def time_axes(self, known: Sequence[int | None], batch: int, input_axis: int) -> list[int | None]:
        """Find each tensor's time axis, if it has one. `known` gives those of the first tensors."""
        axes = [axis for axis, _ in zip([*known, *[None] * len(self.shapes)], self.shapes, strict=False)]
        for index, shape in enumerate(self.shapes):
            if axes[index] is None:
                axes[index] = self._advancing_axis(index, batch)
            if axes[index] is None and index and shape == self.shapes[0]:
                axes[index] = axes[0]
            # Every step sees the last frame. Other axes can match the clip's length by chance.
            if (
                axes[index] is None
                and not index
                and len(shape) > max(2, input_axis)
                and shape[input_axis] == self.frames
            ):
                axes[index] = input_axis
        return axes

    def causal(self, axes: Sequence[int | None], batch: int) -> bool | None:
        """Whether no step of any tensor depends on a frame after its own share of the clip."""
        verdicts = []
        for index, (axis, shape) in enumerate(zip(axes, self.shapes, strict=False)):
            if axis is not None and axis < len(shape) and shape[axis] > 1:
                latest = self._latest_along(index, axis, batch)
                own_last_frame = (torch.arange(1, len(latest) + 1) * self.frames + len(latest) - 1) // len(latest) - 1
                verdicts.append(bool((latest <= own_last_frame).all()))
        return all(verdicts) if verdicts else None

    def by_step(self, axes: Sequence[int | None], batch: int) -> list[str]:
        """The frames that change each step of the tensor with the widest field, as a 1 or a 0 for each frame.

        A tensor without a time axis is one step. Tokens that outnumber the frames are grouped by their frame.
        """
        filled = [index for index, shape in enumerate(self.shapes) if shape.numel()]
        index = max(filled, key=lambda index: (self._part(self.spans(), index).max(), axes[index] is not None))
        axis, shape = axes[index], self.shapes[index]
        steps = shape[axis] if axis is not None and axis < len(shape) else 1
        clips = batch if axis == 0 and steps == batch * self.frames else 1
        steps = self.frames if steps % self.frames == 0 else steps

        def changed_steps(frame: int) -> Tensor:
            changed = self._part(self.changed_by[frame], index)
            changed = changed.movedim(axis or 0, 0) if steps > 1 else changed
            return changed.reshape(clips, steps, -1).any(2).any(0)

        grid = torch.stack([changed_steps(frame) for frame in range(self.frames)], 1)
        return ["".join(map(str, row)) for row in grid.int().tolist()]

    def _part(self, values: Tensor, index: int) -> Tensor:
        return torch.split(values, [shape.numel() for shape in self.shapes])[index].view(self.shapes[index])

    def _latest_along(self, index: int, axis: int, batch: int) -> Tensor:
        last = self._part(self.last, index)
        latest = last.movedim(axis, 0).reshape(last.shape[axis], -1).amax(1)
        folded_into_batch = axis == 0 and len(latest) == batch * self.frames
        return latest.view(batch, -1).amax(0) if folded_into_batch else latest

    def _advancing_axis(self, index: int, batch: int) -> int | None:
        """The axis along which dependence moves forward: steps, or the tokens of one frame after another's."""
        # A state that holds only the latest frames advances too, and is no sequence of steps.
        if not self.shapes[index].numel() or (index and self._part(self.first, index).min() > self.first.min()):
            return None
        profiles = {axis: self._latest_along(index, axis, batch) for axis in range(len(self.shapes[index]))}
        advancing = [
            axis
            for axis, latest in profiles.items()
            if (len(latest) < self.frames or len(latest) % self.frames == 0)
            and 0 <= latest[0] < latest[-1]
            and (latest.diff() >= 0).all()
        ]
        return min(advancing, key=lambda axis: abs(len(profiles[axis]) - self.frames), default=None)
