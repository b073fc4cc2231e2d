"""The results format: one record for each case. docs/results-format.md describes the fields."""

from collections.abc import Callable
from functools import reduce
from operator import getitem
from typing import Any

from pydantic import Field, ValidationError, computed_field

from framecost.bench.records.case import Case, Strict
from framecost.bench.records.gate import Gate
from framecost.bench.records.measurements import (
    OUTSIDE_TORCH,
    WHOLE_CALLS,
    Claimed,
    Counts,
    Doubted,
    Evaluated,
    Exported,
    Extras,
    FvcoreCount,
    LaterCalls,
    Measurement,
    Profiled,
    Scored,
    Supplied,
    VideoCost,
)
from framecost.bench.records.privacy import without_paths

FORMAT = 1
# Skipped padding, a causal mask or Winograd's convolutions can take a rate this far past the ceiling.
_PLAUSIBLE_CEILING_SHARE = 2


class Machine(Strict):
    cpu: str
    # Virtual machines give processors of several generations one name.
    cpu_model: str | None = None
    cores: int
    memory_gb: float
    system: str
    accelerator: str | None = None
    versions: dict[str, str]


class Run(Strict):
    kind: str
    command: str
    date: str
    effort: str
    budget_ms: float | None = None
    budget_mb: float | None = None


class Growth(Strict):
    """The formula of its cost, and its value for this case up to a constant factor. Derived, not measured."""

    says: str
    amount: float


class Published(Strict):
    """Printed elsewhere, and never measured here. The figures are for `input`: frames, size and classes."""

    source: str
    input: tuple[int, int, int]
    params_m: str | None
    gmacs: str | None
    views: tuple[int, int] | None
    checked_against: str | None
    note: str
    accuracies: dict[str, float]


class Record(
    Scored, Evaluated, Exported, Supplied, Claimed, VideoCost, Profiled, FvcoreCount, LaterCalls, Extras, Counts, Case
):
    format: int = FORMAT
    summary: str = ""
    article_row: tuple[int, str] | None = None
    # Whose its claims and its growth formula are, if not the article's or the user's.
    formulas_by: str | None = None
    default_options: dict[str, Any] = {}
    published: Published | None = None
    growth: Growth | None = None
    gate: Gate | None = None

    machine: Machine
    run: Run
    node: str | None = None
    code: str | None = None
    sources: dict[str, str] = {}
    key: str | None = None
    # None once the record is finished.
    finished_stages: list[str] | None = None

    # Set for a report, and never stored.
    column: str = Field(default="", exclude=True)
    folder: str = Field(default="", exclude=True)
    shown_label: str | None = Field(default=None, exclude=True)
    baseline_label: str | None = Field(default=None, exclude=True)
    baseline_time_in_doubt: bool = Field(default=False, exclude=True)
    baseline_is_undercounted: bool = Field(default=False, exclude=True)

    def adding(self, *others: Measurement) -> "Record":
        record = super().adding(*others)
        unseen = [OUTSIDE_TORCH] if record.outside_torch_share and not record.uncounted else []
        return record.but(uncounted=unseen) if unseen else record

    def shareable(self) -> "Record":
        """A copy without absolute paths, as it is stored."""
        return Record.model_validate(without_paths(self.model_dump(exclude=set(Record.model_computed_fields))))

    def has_failed(self) -> bool:
        return self.status not in ("ok", "unsupported")

    def case(self) -> Case:
        return Case(**{name: getattr(self, name) for name in Case.model_fields})

    def is_outside(self) -> bool:
        """Whether its model is a factory, a zoo's or a file, and not a registered name."""
        return ":" in self.model or self.model.lower().endswith(".onnx")

    def with_flow(self, ms: float) -> float:
        """Add the time of any optical flow to a time of the network's."""
        return ms + (self.flow_ms or 0)

    def all_doubts(self) -> dict[Doubted, str]:
        """The doubts that were recorded, and those that the figures themselves raise."""
        found: dict[Doubted, str] = {}
        if (share := self.ceiling_share or 0) > 1:
            found["ceiling_share"] = (
                f"Its macs come to {share:.0%} of this machine's ceiling, so not all of them are performed."
            )
        if share > _PLAUSIBLE_CEILING_SHARE:
            found["latency"] = "The timed call seems to skip the work that was counted. Look for a cache or a shortcut."
        if (self.movement_share or 0) > 1:
            found["movement_share"] = (
                "Moving data seems to take longer than the call. It is timed in other calls, which a busy machine "
                "can slow, as the clock's own cost does at small sizes."
            )
        return found | self.doubts

    def is_reconstruction(self) -> bool:
        return self.published is not None and not self.published.checked_against

    @computed_field  # type: ignore[prop-decorator]
    @property
    def patches(self) -> int | None:
        return self.whole_patches()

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


def _from_before_allocators(stored: dict[str, Any]) -> dict[str, Any]:
    """What a record of the first release implies for the fields that it lacks. Nothing that it holds is changed."""
    implied: dict[str, Any] = {"allocator": "keep" if stored.get("optimize") == "tuned" else "system"}
    if ratio := stored.get("latency_ratio"):
        implied |= {
            "ratio_method": WHOLE_CALLS,
            "whole_call_ratio": ratio,
            "whole_call_interval": stored.get("ratio_interval"),
        }
    if (peak := stored.get("peak_memory_mb")) is not None:
        method = {"cuda": "allocations", "mps": "driver"}.get(stored.get("device", "cpu"), "resident")
        implied |= {"peak_memory_method": method, "resident_mb": peak if method == "resident" else None}
    return implied


def stored_record(stored: dict[str, Any], where: str, warn: Callable[[str], None]) -> Record:
    """Rebuild a record from its JSON. A field that this release does not know is reported, and left out."""
    derived = Record.model_computed_fields
    fields = {name: value for name, value in stored.items() if name not in derived}
    if "allocator" not in fields:
        fields = _from_before_allocators(fields) | fields
    try:
        return Record.model_validate(fields)
    except ValidationError as error:
        unknown = [problem["loc"] for problem in error.errors() if problem["type"] == "extra_forbidden"]
    for *path, name in unknown:
        del reduce(getitem, path, fields)[name]  # type: ignore[arg-type]
    record = Record.model_validate(fields)
    names = ", ".join(".".join(map(str, path)) for path in unknown)
    warn(f"{where} has unknown fields, which were left out: {names}. Correct their spelling, or upgrade framecost.")
    return record
