"""The fields that a live stream adds to a record. A streaming model is called on one new frame at a time.

A `Measurement` is a group of a record's fields, and `Strict` is a pydantic model that refuses unknown fields.
"""

from typing import Any, Literal

from framecost.bench.records.case import Strict
from framecost.bench.records.measurement import Measurement

# A search runs more and more streams at once, to find how many the machine can serve. It ends because frames missed
# their deadlines ("time"), because memory ran out ("memory"), or at the most streams that it will try ("search").
Limit = Literal["time", "memory", "search"]


class StreamSetup(Measurement):
    """How a model was made to take one frame at a time."""

    # "state" if the model carries state from frame to frame, and "window" if it recomputes the latest frames.
    stream_method: str | None = None
    state_bytes: int | None = None
    # How many frames the model's answer lags behind its input.
    look_ahead_frames: float | None = None


class Deadlines(Measurement):
    """How soon one stream's frames were answered. A frame's delay runs from its arrival to the model's output."""

    # The time within which 99% of the frames were answered, and the frame rate that the mean time allows.
    p99_ms: float | None = None
    sustainable_fps: float | None = None
    # The number of frames in all, and of those that missed their deadline. They are set only where frames arrive at a
    # fixed rate, since only such frames have a deadline to miss.
    frames_arrived: int | None = None
    frames_missed: int | None = None

    def call_times_scaled(self, factor: float) -> dict[str, Any]:
        """The new values of a record's fields if every call took `factor` times as long."""
        scaled = super().call_times_scaled(factor)
        if self.p99_ms is None or self.sustainable_fps is None:
            return scaled
        # The delays of frames that arrive at a set rate include queueing, which does not scale.
        p99_ms = self.p99_ms if self.frames_arrived else factor * self.p99_ms
        return scaled | {"p99_ms": p99_ms, "sustainable_fps": self.sustainable_fps / factor}

    def call_times_withheld(self) -> dict[str, Any]:
        """The new values of a record's fields when a doubt withholds its latency. All fields above become None."""
        own_fields = Deadlines.model_fields.keys() - Measurement.model_fields.keys()
        return super().call_times_withheld() | dict.fromkeys(own_fields)


def keeps_up(missed: int, arrived: int) -> bool:
    """Whether a stream keeps up with its frames, which means that at most 1% miss their deadline."""
    return missed <= 0.01 * arrived


class Capacity(Strict):
    """The most streams that kept up together, and the delays of their frames in that trial.

    If not even one stream kept up, the delays are those of one stream alone. If the machine was `busy` with other work,
    the number of streams is only a lower bound.
    """

    streams: int
    # Why no more streams were counted.
    limit: Limit
    busy: bool
    # The threads and memory of each process. A process serves as many streams as its batch holds.
    threads: int
    memory_mb: float
    # The longest delay that a frame may have. The three fields after it mean what they do in `Deadlines`.
    deadline_ms: float
    frames_arrived: int
    frames_missed: int
    p99_ms: float
    # The longest time that one frame took in that trial, without any wait for the frames before it.
    slowest_ms: float | None = None
    # Whether each stream decoded the case's video. Otherwise it was given frames that were already decoded.
    includes_decoding: bool = False


class Sustained(Measurement):
    """How many live streams the machine sustains."""

    capacity: Capacity | None = None

    def call_times_withheld(self) -> dict[str, Any]:
        """The new values of a record's fields when a doubt withholds its latency. The capacity is withheld too."""
        return super().call_times_withheld() | {"capacity": None}
