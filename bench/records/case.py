"""A case: one model at one value of every axis."""

import math
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from framecost.axes import CaseFields

# The side of a vision transformer's patch, in pixels. Reports also give a frame's area in patches, even for a model
# that is no transformer.
PATCH_SIDE = 16
# The value of `weights` that asks for a model's published weights.
PRETRAINED = "pretrained"
# A frame's size: the side of a square, or the height and the width.
Size = int | tuple[int, int]


class Strict(BaseModel):
    """A pydantic model that refuses unknown fields, so that a misspelt one is an error."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    def but(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown))}")
        return self.model_copy(update=changes)


class Case(Strict, CaseFields):
    """A model with all of its settings. `CaseFields` declares a field for each setting.

    `model` is the model's name, and `mode` is "inference", "train" or "stream".
    `size` is the frames' height. `frame_width` is their width, or None if they are square. `dtype` is a torch dtype,
    "int8", or one of these ways to multiply float32 tensors with less precision: "tf32" (NVIDIA's TensorFloat-32),
    "autocast" (torch.autocast) and "autocast-bf16" (torch.autocast to bfloat16).
    """

    model_config = ConfigDict(frozen=True)

    # `CaseFields` is a dataclass, whose default factory pydantic does not see. So the default is repeated here.
    options: dict[str, Any] = {}

    def __hash__(self) -> int:
        # A dictionary, such as the options, cannot be hashed, so it is replaced by its sorted items as text.
        values = [str(sorted(value.items())) if isinstance(value, dict) else value for value in vars(self).values()]
        return hash(tuple(values))

    def is_block(self) -> bool:
        """Whether the model is one of framecost's image networks, with a user's module inserted to mix the frames.

        Such a model is named PLACE:FILE:CLASS, as in residual:my.py:Block. The module goes into every residual branch
        ("residual"), after the pooled features ("features"), or before every transformer block ("blocks").
        """
        place, _, file_and_class = self.model.partition(":")
        return place in ("residual", "features", "blocks") and ":" in file_and_class

    def takes_whole_clips(self) -> bool:
        """Whether each call gets a whole clip, and not one new frame."""
        return self.mode != "stream"

    def is_autocast(self) -> bool:
        return self.dtype in ("autocast", "autocast-bf16")

    def tensor_type(self) -> str:
        """The type of the case's weights and inputs. It is float32 for TF32, autocast and any runtime but torch."""
        return "float32" if self.dtype == "tf32" or self.is_autocast() or self.runtime != "torch" else self.dtype

    def product_type(self) -> str:
        """The type in which matrices are multiplied. The dtype "autocast" takes torch's default for the device."""
        if not self.is_autocast():
            return self.dtype
        return "bfloat16" if self.device == "cpu" or self.dtype == "autocast-bf16" else "float16"

    def sides(self) -> tuple[int, int]:
        """The frames' height and width."""
        return self.size, self.frame_width or self.size

    def given_size(self) -> Size:
        """The size as a model's factory gets it: one number for a square, and otherwise the height and the width."""
        return self.sides() if self.frame_width else self.size

    def resized(self, size: Size) -> Self:
        height, width = (size, size) if isinstance(size, int) else size
        return self.but(size=height, frame_width=None if width == height else width)

    def clip_shape(self) -> tuple[int, ...]:
        """The input's batch, channels, frames, height and width. Without `channels`, frames are RGB."""
        channels = 3 if self.channels is None else self.channels
        return (self.batch, channels, self.frames, *self.sides())

    def area_in_patches(self) -> float:
        """The patches in a frame. The number is fractional if a side is no multiple of PATCH_SIDE."""
        return math.prod(self.sides()) / PATCH_SIDE**2

    def whole_patches(self) -> int | None:
        """The patches in a frame, or None if the frame does not divide into patches."""
        return None if any(side % PATCH_SIDE for side in self.sides()) else int(self.area_in_patches())
