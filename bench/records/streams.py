"""The fields of a live stream."""

from typing import Any, Literal

from framecost.bench.records.case import Strict
from framecost.bench.records.measurement import Measurement

# What stood in the way of one more stream. `search` means that the effort tries no more.
Limit = Literal["time", "memory", "search"]


class StreamSetup(Measurement):
    """How a model was made to take one frame at a time."""

    stream_method: str | None = None
    state_bytes: int | None = None
    look_ahead_frames: float | None = None


class Deadlines(Measurement):
    """How soon one stream's frames were answered. Only frames that arrive at a set rate can be missed."""

    p99_ms: float | None = None
    sustainable_fps: float | None = None
    frames_arrived: int | None = None
    frames_missed: int | None = None

    def call_times_scaled(self, factor: float) -> dict[str, Any]:
        scaled = super().call_times_scaled(factor)
        if self.p99_ms is None or self.sustainable_fps is None:
            return scaled
        # The delays of frames that arrive at a set rate include queueing, which does not scale.
        p99_ms = self.p99_ms if self.frames_arrived else factor * self.p99_ms
        return scaled | {"p99_ms": p99_ms, "sustainable_fps": self.sustainable_fps / factor}

    def call_times_withheld(self) -> dict[str, Any]:
        own_fields = Deadlines.model_fields.keys() - Measurement.model_fields.keys()
        return super().call_times_withheld() | dict.fromkeys(own_fields)


def keeps_up(missed: int, arrived: int) -> bool:
    return missed <= 0.01 * arrived


class Capacity(Strict):
    """The most streams that kept up together, each in a process of its own, and how their frames fared.

    If not even one did, the frames are those of one alone. On a `busy` machine the count is only a lower bound.
    """

    streams: int
    limit: Limit
    busy: bool
    threads: int
    # For each process, which serves as many streams as the batch holds.
    memory_mb: float
    deadline_ms: float
    frames_arrived: int
    frames_missed: int
    p99_ms: float


class Sustained(Measurement):
    capacity: Capacity | None = None

    def call_times_withheld(self) -> dict[str, Any]:
        return super().call_times_withheld() | {"capacity": None}
