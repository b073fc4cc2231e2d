"""Keep track of which frames each element of an output depends on, and derive the receptive field and causality."""

from collections.abc import Sequence

import torch
from torch import Tensor

from framecost.bench.records.measurements import WHOLE_CLIP


class Dependence:
    """The first and the last frame that were seen to affect each element of some tensors.

    The elements of all the tensors, whose `shapes` are given, are numbered in one flat sequence. An element's "span" is
    the number of frames from its first to its last. A "step" is one position along a tensor's time axis.
    "Field" always means the receptive field.
    """

    def __init__(self, frames: int, shapes: Sequence[torch.Size]) -> None:
        self.frames = frames
        self.shapes = shapes
        elements = sum(shape.numel() for shape in shapes)
        # Until a frame affects an element, its first frame lies after the clip and its last before the clip.
        self.first = torch.full((elements,), frames)
        self.last = torch.full((elements,), -1)
        # For each frame, a mask of the elements that changed when that frame was changed. The caller fills this only if
        # it changes every frame in turn.
        self.changed_by: dict[int, Tensor] = {}

    def note(self, frame: int, affected: Tensor | int) -> None:
        """Note that a frame affects some elements, which are given as a mask or as one element's number."""
        self.first[affected] = self.first[affected].clamp(max=frame)
        self.last[affected] = self.last[affected].clamp(min=frame)

    def spans(self) -> Tensor:
        return (self.last - self.first + 1).clamp(min=0)

    def widest_span(self) -> int:
        return int(self.spans().max())

    def field(self) -> int | str:
        """The receptive field: the widest span, or WHOLE_CLIP if that covers every frame."""
        return WHOLE_CLIP if self.widest_span() == self.frames else self.widest_span()

    def is_clear_of_the_ends(self) -> bool:
        """Whether some element with the widest span lies inside the clip, away from both of its ends.

        A span that touches an end of the clip may have been cut short by it, and a span inside cannot have been.
        """
        inside = (self.first > self.first.min()) & (self.last < self.last.max())
        return bool((inside & (self.spans() == self.widest_span())).any())

    def time_axes(self, known: Sequence[int | None], batch: int, input_axis: int) -> list[int | None]:
        """Find each tensor's time axis, or None if it has none.

        `known` lists time axes that the caller knows already, in the order of `shapes`. It may hold None, and may be
        shorter than `shapes`. `batch` is the number of clips in the input, and `input_axis` is the input's time axis.
        """
        axes: list[int | None] = []
        for index, shape in enumerate(self.shapes):
            axis = known[index] if index < len(known) else None
            if axis is None:
                axis = self._advancing_axis(index, batch)
            if axis is None and index > 0 and shape == self.shapes[0]:
                axis = axes[0]
            # `_advancing_axis` finds nothing if every step depends on the last frame. The only clue left is then an
            # axis that is as long as the clip. Any axis can have that length by chance, so the clue is trusted only in
            # the first tensor, only if that has more than two axes, and only at the position where the input has its
            # frames.
            if axis is None and index == 0 and len(shape) > max(2, input_axis) and shape[input_axis] == self.frames:
                axis = input_axis
            axes.append(axis)
        return axes

    def causal(self, axes: Sequence[int | None], batch: int) -> bool | None:
        """Whether no step depends on a frame after its own share of the clip. It is None if no tensor has steps.

        `axes` holds each tensor's time axis. With 8 frames and 4 steps, for example, the first step's share is frames 0
        and 1, and the second step may depend on any frame up to 3.
        """
        verdicts = []
        for index, (axis, shape) in enumerate(zip(axes, self.shapes, strict=False)):
            if axis is not None and axis < len(shape) and shape[axis] > 1:
                latest = self._latest_frames(index, axis, batch)
                steps = len(latest)
                # The clip is shared evenly among the steps, and the end of each share is rounded up.
                last_allowed = (torch.arange(1, steps + 1) * self.frames + steps - 1) // steps - 1
                verdicts.append(bool((latest <= last_allowed).all()))
        return all(verdicts) if verdicts else None

    def by_step(self, axes: Sequence[int | None], batch: int) -> list[str]:
        """Show which frames change which steps, in the tensor that has the widest field.

        Each step gets a text with a digit for each frame, such as "0110", in which 1 means that the frame changes the
        step. A tensor without a time axis is one step. An axis whose length is a multiple of the frames holds several
        tokens for each frame, and those make one step.
        """

        def rank(index: int) -> tuple[Tensor, bool]:
            """Prefer the widest span, and then a tensor that has a time axis."""
            return self._of_tensor(self.spans(), index).max(), axes[index] is not None

        index = max((index for index, shape in enumerate(self.shapes) if shape.numel()), key=rank)
        axis = axes[index]
        shape = self.shapes[index]
        steps = shape[axis] if axis is not None and axis < len(shape) else 1
        # The first axis may hold the frames of every clip in the batch.
        clips = batch if axis == 0 and steps == batch * self.frames else 1
        if steps % self.frames == 0:
            steps = self.frames

        def changed_steps(frame: int) -> Tensor:
            changed = self._of_tensor(self.changed_by[frame], index)
            if axis is not None and steps > 1:
                changed = changed.movedim(axis, 0)
            return changed.reshape(clips, steps, -1).any(2).any(0)

        grid = torch.stack([changed_steps(frame) for frame in range(self.frames)], 1)
        return ["".join(map(str, row)) for row in grid.int().tolist()]

    def _of_tensor(self, values: Tensor, index: int) -> Tensor:
        """From one value for every element, take those of the tensor at `index`, in that tensor's shape."""
        return torch.split(values, [shape.numel() for shape in self.shapes])[index].view(self.shapes[index])

    def _latest_frames(self, index: int, axis: int, batch: int) -> Tensor:
        """For each position along one axis of the tensor at `index`, the latest frame that affects it."""
        last = self._of_tensor(self.last, index)
        latest = last.movedim(axis, 0).reshape(last.shape[axis], -1).amax(1)
        folded_into_batch = axis == 0 and len(latest) == batch * self.frames
        return latest.view(batch, -1).amax(0) if folded_into_batch else latest

    def _advancing_axis(self, index: int, batch: int) -> int | None:
        """Find an axis along which later positions depend on later frames. It holds steps, or each frame's tokens.

        If there are several, this is the one whose length is nearest the clip's.
        """
        if self.shapes[index].numel() == 0:
            return None
        # A tensor after the first may be a model's state that holds only the latest frames, and so does not depend on
        # the earliest. Its positions follow the frames too, but they are not steps.
        if index > 0 and self._of_tensor(self.first, index).min() > self.first.min():
            return None
        distances = {}
        for axis in range(len(self.shapes[index])):
            latest = self._latest_frames(index, axis, batch)
            # An axis of steps is shorter than the clip if the model strides in time. Otherwise it has a whole number of
            # positions for each frame.
            could_hold_frames = len(latest) < self.frames or len(latest) % self.frames == 0
            if could_hold_frames and 0 <= latest[0] < latest[-1] and (latest.diff() >= 0).all():
                distances[axis] = abs(len(latest) - self.frames)
        return min(distances, key=lambda axis: distances[axis], default=None)
