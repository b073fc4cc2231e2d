"""A case: one model at one value of every axis."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict

PATCH_SIDE = 16


class Strict(BaseModel):
    """A value in which a misspelt field is an error."""

    model_config = ConfigDict(extra="forbid")

    def but(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown))}")
        return self.model_copy(update=changes)


class Case(Strict):
    model_config = ConfigDict(frozen=True)

    model: str
    frames: int
    size: int
    batch: int = 1
    classes: int | None = None
    backbone: str | None = None
    options: dict[str, Any] = {}
    layout: str | None = None
    device: str = "cpu"
    threads: int = 1
    dtype: str = "float32"
    optimize: str = "none"
    allocator: str = "keep"
    mode: str = "inference"
    fps: float | None = None
    video: str | None = None
    flow: str | None = None

    def __hash__(self) -> int:
        return hash(tuple(str(sorted(v.items())) if isinstance(v, dict) else v for v in vars(self).values()))

    def clip_shape(self) -> tuple[int, ...]:
        return (self.batch, 3, self.frames, self.size, self.size)


def patches_in(size: int) -> int | None:
    return None if size % PATCH_SIDE else (size // PATCH_SIDE) ** 2
