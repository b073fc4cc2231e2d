"""What each stage measures. A record is a case with all of these."""

from typing import Literal

from pydantic import BaseModel


class Part(BaseModel):
    """One operator's calls in one layer. Time that is found inside or between operators has no calls and no bytes."""

    layer: str
    operator: str
    kind: Literal["arithmetic", "elementwise", "movement", "python"]
    ms: float
    calls: int = 0
    macs: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    bound_ms: float = 0


class Ceilings(BaseModel):
    gmacs_per_s: dict[str, float]
    cached_gb_per_s: float
    memory_gb_per_s: float
    cache_bytes: int


class Transfer(BaseModel):
    dtype: str
    pinned: bool
    bytes: int
    ms: float


class Profile(BaseModel):
    parts: list[Part]
    remainder_ms: float
    lower_bound_ms: float
    ceilings: Ceilings
    transfers: list[Transfer]


class Score(BaseModel):
    """An experiment's result. What is `printed` is the article's."""

    name: str
    accuracy: float
    seeds: list[int]
    printed_accuracy: float | None = None
    accuracy_range: tuple[float, float] | None = None
    frames_read: int | None = None
    reversal_gap: float | None = None
    loss: float | None = None
    printed_loss: float | None = None
    losses: list[float] = []
