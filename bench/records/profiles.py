"""What a profile adds to a record: the parts of a call's time, the lines that take it, and the fixes that save it.

`Strict` is a pydantic model that refuses unknown fields. A `Measurement` is a group of a record's fields, and `Timing`
is the group that holds a case's times.
"""

from typing import Literal

from framecost.bench.records.case import Strict
from framecost.bench.records.measurement import Interval, Measurement
from framecost.bench.records.measurements import Timing


class Part(Strict):
    """One operator's calls in one layer.

    A part can also be time that was measured within or between operators, such as Python's. It then has no calls or
    bytes.
    """

    layer: str
    operator: str
    # "arithmetic" is work with macs, such as a convolution. "movement" only moves data, as a copy does.
    kind: Literal["arithmetic", "elementwise", "movement", "python"]
    ms: float
    calls: int = 0
    macs: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    # The least time in which the machine could do this work, at the rates of `Ceilings`.
    bound_ms: float = 0


class Ceilings(Strict):
    """The machine's highest measured rates."""

    # The rate of large matrix products in billions of macs a second, for each dtype.
    gmacs_per_s: dict[str, float]
    # The bandwidth for data that fits in the processor's cache of `cache_bytes`, and for data that does not.
    cached_gb_per_s: float
    memory_gb_per_s: float
    cache_bytes: int


class Transfer(Strict):
    """The time of copying the input to an accelerator, from page-locked (`pinned`) or ordinary memory."""

    dtype: str
    pinned: bool
    bytes: int
    ms: float


class Profile(Strict):
    """Where a call's time goes."""

    parts: list[Part]
    # The latency less the sum of the parts.
    remainder_ms: float
    # The sum of the parts' `bound_ms`. It is derived, and not measured.
    lower_bound_ms: float
    ceilings: Ceilings
    # There are no transfers if the case runs on the CPU.
    transfers: list[Transfer]


class Profiled(Timing):
    """A timing that also says where the call's time goes."""

    profile: Profile | None = None


class Line(Strict):
    """The cost of one line of the model's code: the torch functions that it calls, and its time outside torch.

    `where` is the line's file and number, and `mostly` names the function that takes the longest. `calls` counts the
    functions' calls, and `bytes` what they read and write.
    """

    where: str
    ms: float
    calls: int
    bytes: int
    mostly: str


class Advice(Strict):
    """An edit to the model that was tried, to make it faster."""

    # The name of the kind of edit, and a sentence that says what to do.
    fix: str
    what: str
    # The line to edit, other lines with the same edit, and the lines that create the layers concerned.
    where: str | None = None
    also_at: list[str] = []
    layers_built_at: list[str] = []
    # The whole call's time with the edit, divided by its time without, and that ratio's 95% interval.
    ratio: float
    interval: Interval
    # The largest difference from the original's output, as a share of that output's largest magnitude.
    output_error: float
    # The Python code to paste. It is None for another runtime, for all edits together, and in older records.
    code: str | None = None
    # Whether the code is written to leave training alone. If not, `training_error` is how far the outputs and the
    # gradients in training are from the original's.
    inference_only: bool | None = None
    training_error: float | None = None
    # An edit is timed on a trace of the call, and not on the model itself. This is true if the trace's ratio cannot
    # simply be taken for the model's, as when it had to be corrected for the time of the model's Python code.
    is_derived: bool = False


class Advised(Measurement):
    """A model's slowest lines of code, and the edits that made it faster."""

    lines: list[Line] = []
    advice: list[Advice] = []
    # The effect of all the edits at once.
    advice_together: Advice | None = None
    # A sentence on each fix that was considered and is not among the advice, with the reason.
    tried: list[str] = []
