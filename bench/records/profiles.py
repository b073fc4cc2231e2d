"""What a profile adds to a record: the parts of a call's time, the lines that take it, and the fixes that save it."""

from typing import Literal

from framecost.bench.records.case import Strict
from framecost.bench.records.measurement import Interval, Measurement
from framecost.bench.records.measurements import Timing


class Part(Strict):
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


class Ceilings(Strict):
    gmacs_per_s: dict[str, float]
    cached_gb_per_s: float
    memory_gb_per_s: float
    cache_bytes: int


class Transfer(Strict):
    dtype: str
    pinned: bool
    bytes: int
    ms: float


class Profile(Strict):
    parts: list[Part]
    remainder_ms: float
    lower_bound_ms: float
    ceilings: Ceilings
    transfers: list[Transfer]


class Profiled(Timing):
    profile: Profile | None = None


class Line(Strict):
    """The torch functions that one line of the model's code calls. `mostly` names the one that takes the longest."""

    where: str
    ms: float
    calls: int
    bytes: int
    mostly: str


class Advice(Strict):
    """An edit that was tried. `ratio` is the whole call's time with it, over the time without."""

    fix: str
    what: str
    where: str | None = None
    also_at: list[str] = []
    layers_built_at: list[str] = []
    ratio: float
    interval: Interval
    output_error: float
    is_derived: bool = False


class Advised(Measurement):
    """`tried` has a sentence for each fix that is not offered."""

    lines: list[Line] = []
    advice: list[Advice] = []
    advice_together: Advice | None = None
    tried: list[str] = []
