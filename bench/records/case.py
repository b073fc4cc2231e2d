"""A case: one model at one value of every axis."""

import math
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from framecost.axes import CaseFields

PATCH_SIDE = 16
PRETRAINED = "pretrained"
# A side, or the height and the width.
Size = int | tuple[int, int]


class Strict(BaseModel):
    """A value in which a misspelt field is an error."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    def but(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown))}")
        return self.model_copy(update=changes)


class Case(Strict, CaseFields):
    model_config = ConfigDict(frozen=True)

    # pydantic does not see a dataclass's factory.
    options: dict[str, Any] = {}

    def __hash__(self) -> int:
        return hash(tuple(str(sorted(v.items())) if isinstance(v, dict) else v for v in vars(self).values()))

    def is_block(self) -> bool:
        """Whether its model is a temporal block in one of our backbones."""
        insert, _, reference = self.model.partition(":")
        return insert in ("residual", "features", "blocks") and ":" in reference

    def takes_whole_clips(self) -> bool:
        """Whether each call gets a whole clip, and not one new frame."""
        return self.mode != "stream"

    def tensor_type(self) -> str:
        """The type of its weights and inputs. TF32, autocast and other runtimes all start from float32."""
        return "float32" if self.dtype in ("tf32", "autocast") or self.runtime != "torch" else self.dtype

    def product_type(self) -> str:
        """The type in which it multiplies. Autocast takes torch's default for the device."""
        if self.dtype != "autocast":
            return self.dtype
        return "bfloat16" if self.device == "cpu" else "float16"

    def sides(self) -> tuple[int, int]:
        return self.size, self.frame_width or self.size

    def given_size(self) -> Size:
        """The size as a factory gets it: one number for a square."""
        return self.sides() if self.frame_width else self.size

    def resized(self, size: Size) -> Self:
        height, width = (size, size) if isinstance(size, int) else size
        return self.but(size=height, frame_width=None if width == height else width)

    def clip_shape(self) -> tuple[int, ...]:
        return (self.batch, self.channels or 3, self.frames, *self.sides())

    def area_in_patches(self) -> float:
        """N, which is fractional if a side is no multiple of 16."""
        return math.prod(self.sides()) / PATCH_SIDE**2

    def whole_patches(self) -> int | None:
        return None if any(side % PATCH_SIDE for side in self.sides()) else int(self.area_in_patches())
