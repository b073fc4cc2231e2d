"""The results format: one record for each case. docs/results-format.md describes the fields."""

from typing import Any, Literal

from pydantic import BaseModel, Field, computed_field

from framecost.bench.records.case import Case, patches_in
from framecost.bench.records.gate import Gate
from framecost.bench.records.measurements import Profile, Score

FORMAT = 1
WHOLE_CLIP = "whole clip"
APPROXIMATE_WITHIN = 0.05
EXACT_METRICS = ("params", "macs", "bytes_moved")

Status = Literal["ok", "unsupported", "out-of-memory", "timeout", "error"]
Interval = tuple[float, float]
Value = bool | int | float | str | None


class Machine(BaseModel):
    cpu: str
    cores: int
    memory_gb: float
    system: str
    accelerator: str | None = None
    versions: dict[str, str]


class Run(BaseModel):
    kind: str
    command: str
    date: str
    effort: str
    budget_ms: float | None = None
    budget_mb: float | None = None


class ClaimPoint(BaseModel):
    at: dict[str, Any]
    measured: Value
    expected: Value
    holds: bool
    deviation: float | None = None


class ClaimCheck(BaseModel):
    says: str
    relation: str = "="
    verdict: Literal["exact", "approximate", "differs", "unchecked"]
    reason: str = ""
    points: list[ClaimPoint]


class Growth(BaseModel):
    """The article's formula, and its value for this case up to a constant factor. Derived, not measured."""

    says: str
    amount: float


class Published(BaseModel):
    """Printed elsewhere, and never measured here. The figures are for `input`: frames, size and classes."""

    source: str
    input: tuple[int, int, int]
    params_m: str | None
    gmacs: str | None
    views: tuple[int, int] | None
    checked_against: str | None
    note: str
    accuracies: dict[str, float]


class Record(Case):
    format: int = FORMAT
    status: Status = "ok"
    error: str | None = None
    summary: str = ""
    article_row: tuple[int, str] | None = None
    default_options: dict[str, Any] = {}

    params: int | None = None
    macs: int | None = None
    backward_macs: int | None = None
    attention_macs: int | None = None
    flow_macs: int | None = None
    bytes_moved: int | None = None
    uncounted: list[str] = []
    counted_by: str | None = None
    estimated_memory_mb: float | None = None
    own_inputs: list[list[int]] | None = None

    fvcore_macs: int | None = None
    fvcore_total: int | None = None
    stock_fvcore_macs: int | None = None
    stock_fvcore_misses: list[str] = []

    latency_ms: float | None = None
    interval_ms: Interval | None = None
    quartiles_ms: Interval | None = None
    p90_ms: float | None = None
    samples_ms: list[float] = []
    samples_per_process: list[int] = []
    round: int | None = None
    reference_ms: float | None = None
    reference_ratio: float | None = None
    reference_interval: Interval | None = None
    compile_s: float | None = None
    noisy: bool | None = None
    busy: bool | None = None
    flow_ms: float | None = None
    movement_ms: float | None = None
    conversion_ms: float | None = None
    ceiling_gmacs_per_s: float | None = None
    peak_memory_mb: float | None = None
    page_faults: float | None = None
    backend: dict[str, Any] = {}
    optimizations: list[str] = []

    stream_method: str | None = None
    state_bytes: int | None = None
    look_ahead_frames: float | None = None
    p99_ms: float | None = None
    sustainable_fps: float | None = None
    frames_arrived: int | None = None
    frames_missed: int | None = None

    frame_count: int | None = None
    width: int | None = None
    height: int | None = None
    duration_s: float | None = None
    codec: str | None = None
    decoded_by: str | None = None
    sampler: str | None = None
    stride: int | None = None
    indices: list[list[int]] = []
    stages_ms: dict[str, float] = {}
    passes_ms: list[float] = []
    contact_sheet: str | None = None

    baseline: str | None = None
    extra_params: int | None = None
    extra_macs: int | None = None
    extra_bytes_moved: int | None = None
    extra_movement_ms: float | None = None
    latency_ratio: float | None = None
    ratio_interval: Interval | None = None

    order: str | None = None
    causal: bool | None = None
    receptive_field: int | str | None = None
    output_receptive_field: int | str | None = None
    probe_layer: str | None = None
    probe_frames: int | None = None
    probe_size: int | None = None

    views: tuple[int, int] | None = None
    accuracy: float | None = None
    published: Published | None = None

    score: Score | None = None
    profile: Profile | None = None
    gate: Gate | None = None
    growth: Growth | None = None
    claims: list[ClaimCheck] = []
    notes: list[str] = []
    machine: Machine
    run: Run
    node: str | None = None
    code: str | None = None
    key: str | None = None

    # Set when folders are joined for a report, and never stored.
    column: str = Field(default="", exclude=True)
    folder: str = Field(default="", exclude=True)

    def case(self) -> Case:
        return Case(**{name: getattr(self, name) for name in Case.model_fields})

    def with_flow(self, ms: float) -> float:
        """A time of the network's, with that of any optical flow."""
        return ms + (self.flow_ms or 0)

    def is_reconstruction(self) -> bool:
        return self.published is not None and not self.published.checked_against

    @computed_field  # type: ignore[prop-decorator]
    @property
    def patches(self) -> int | None:
        return patches_in(self.size)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def flops(self) -> int | None:
        return None if self.macs is None else 2 * self.macs

    @computed_field  # type: ignore[prop-decorator]
    @property
    def clips_per_s(self) -> float | None:
        return 1000 * self.batch / self.latency_ms if self.latency_ms and self.mode != "stream" else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def frames_per_s(self) -> float | None:
        if self.mode == "stream":
            return self.sustainable_fps and self.sustainable_fps * self.batch
        return self.clips_per_s and self.clips_per_s * self.frames

    @computed_field  # type: ignore[prop-decorator]
    @property
    def gmacs_per_s(self) -> float | None:
        return self.macs / self.latency_ms / 1e6 if self.latency_ms and self.macs is not None else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def movement_share(self) -> float | None:
        if self.movement_ms is None or not self.latency_ms:
            return None
        return (self.movement_ms + (self.conversion_ms or 0)) / self.latency_ms

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ceiling_share(self) -> float | None:
        rate, ceiling = self.gmacs_per_s, self.ceiling_gmacs_per_s
        return rate / ceiling if rate is not None and ceiling else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def video_ms(self) -> float | None:
        return sum(self.stages_ms.values()) or None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def videos_per_s(self) -> float | None:
        return self.video_ms and 1000 / self.video_ms

    @computed_field  # type: ignore[prop-decorator]
    @property
    def real_time_factor(self) -> float | None:
        return self.duration_s and self.video_ms and 1000 * self.duration_s / self.video_ms

    @computed_field  # type: ignore[prop-decorator]
    @property
    def dominant_stage(self) -> str | None:
        return max(self.stages_ms, key=self.stages_ms.__getitem__, default=None)
