"""A case: one model at one value of every axis."""

from typing import Any

from pydantic import BaseModel, ConfigDict

PATCH_SIDE = 16


class Case(BaseModel):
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
    mode: str = "inference"
    fps: float | None = None
    video: str | None = None
    flow: str | None = None

    def __hash__(self) -> int:
        return hash(tuple(str(sorted(v.items())) if isinstance(v, dict) else v for v in vars(self).values()))

    def but(self, **changes: Any) -> "Case":
        return self.model_copy(update=changes)

    def clip_shape(self) -> tuple[int, ...]:
        return (self.batch, 3, self.frames, self.size, self.size)


def patches_in(size: int) -> int | None:
    return None if size % PATCH_SIDE else (size // PATCH_SIDE) ** 2
