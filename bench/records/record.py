"""The results format: one record for each case. docs/results-format.md describes the fields."""

from collections.abc import Callable
from functools import reduce
from operator import getitem
from typing import Any

from pydantic import Field, ValidationError, computed_field

from framecost.bench.records.case import Case, Strict
from framecost.bench.records.gate import Gate
from framecost.bench.records.language import Generated
from framecost.bench.records.measurement import Doubted, Measurement
from framecost.bench.records.measurements import (
    OUTSIDE_TORCH,
    WHOLE_CALLS,
    Claimed,
    Counts,
    Estimated,
    Evaluated,
    Exported,
    Extras,
    FvcoreCount,
    LaterCalls,
    Scored,
    Supplied,
    VideoCost,
)
from framecost.bench.records.privacy import messages_with_quotations, without_private
from framecost.bench.records.profiles import Advised, Profiled
from framecost.bench.records.streams import Sustained

FORMAT = 1
_RATIO = ("latency_ratio", "ratio_interval", "whole_call_ratio", "whole_call_interval", "extra_movement_ms")
_FIELD = ("receptive_field", "dependence")
_WITHHELD: dict[Doubted, tuple[str, ...]] = {
    "latency": (
        *(*_RATIO, "latency_ms", "interval_ms", "quartiles_ms", "p90_ms", "samples_ms", "samples_per_process"),
        "mean_ms",
        *("levelled_by", "reference_ratio", "reference_interval", "movement_ms", "conversion_ms", "noisy", "busy"),
        "peak_memory_mb",
    ),
    "order": ("order",),
    "field": _FIELD,
    "input": (*_FIELD, "order", "causal", "output_receptive_field"),
}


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
    Advised,
    Estimated,
    Generated,
    Sustained,
    Scored,
    Evaluated,
    Exported,
    Supplied,
    Claimed,
    VideoCost,
    Profiled,
    FvcoreCount,
    LaterCalls,
    Extras,
    Counts,
    Case,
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
    baseline_digest: str | None = None
    key: str | None = None
    # What has been measured, each with the settings that it was measured with. It decides what can be reused.
    scope: dict[str, str] = {}
    # None once the record is finished.
    finished_stages: list[str] | None = None

    # For the terminal: its messages with the source and the exceptions' text that are not stored.
    full_messages: list[str] = Field(default=[], exclude=True)
    # Set for a report, and never stored.
    column: str = Field(default="", exclude=True)
    folder: str = Field(default="", exclude=True)
    shown_label: str | None = Field(default=None, exclude=True)
    baseline_label: str | None = Field(default=None, exclude=True)
    drift_factor: float | None = Field(default=None, exclude=True)
    baseline_is_undercounted: bool = Field(default=False, exclude=True)

    def adding(self, *others: Measurement) -> "Record":
        record = super().adding(*others)
        unseen = [OUTSIDE_TORCH] if record.outside_torch_share and not record.uncounted else []
        return record.but(uncounted=unseen) if unseen else record

    def shareable(self) -> "Record":
        """A copy as it is stored: without what is private, and without figures that would be wrong."""
        fields = self.withheld().model_dump(exclude=set(Record.model_computed_fields))
        full_messages = [*self.full_messages, *messages_with_quotations(fields)]
        return Record.model_validate(without_private(fields) | {"full_messages": full_messages})

    def without(self, kind: type[Measurement]) -> "Record":
        """A copy without the figures of one kind of measurement."""
        own_fields = kind.model_fields.keys() - Counts.model_fields.keys()
        return self.but(**{name: kind.model_fields[name].get_default(call_default_factory=True) for name in own_fields})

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

    def withheld(self) -> "Record":
        """A copy without the figures that its `doubts` are about."""
        # A stored profile or video has no page without its times.
        causes = self.doubts.keys() - ({"latency"} if self.profile or self.stages_ms else set())
        # A look ahead that was seen is proved.
        changes: dict[str, Any] = {"causal": None} if "field" in causes and self.causal else {}
        for name in (name for cause in causes for name in _WITHHELD.get(cause, ())):
            changes[name] = Record.model_fields[name].get_default(call_default_factory=True)
        if self.device != "cpu" and not self.profile:
            # A stored one is mostly the time of waiting for the device.
            changes |= {"movement_ms": None, "extra_movement_ms": None}
        if "accuracy" in causes and self.evaluation:
            shares = (name for name in type(self.evaluation).model_fields if name.startswith("top"))
            changes["evaluation"] = self.evaluation.but(**dict.fromkeys(shares))
        if "latency" in causes:
            changes |= self.call_times_withheld()
        return self.but(**changes) if changes else self

    def without_ratio(self) -> "Record":
        """For a row whose baseline's time is withheld."""
        return self.but(**dict.fromkeys(_RATIO))

    def is_reconstruction(self) -> bool:
        return self.published is not None and not self.published.checked_against

    def streams_within(self, budget_mb: float | None) -> int:
        """The streams that kept up together, as far as they all fit in a budget. Without a count there are none."""
        if not (found := self.capacity):
            return 0
        fitting = int(budget_mb / found.memory_mb) * self.batch if budget_mb and found.memory_mb else found.streams
        return min(found.streams, fitting)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def streams(self) -> int | None:
        return self.streams_within(self.run.budget_mb) if self.capacity and not self.capacity.busy else None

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
        call_ms = self.mean_ms or self.latency_ms
        return 1000 * self.batch / call_ms if call_ms and self.takes_whole_clips() else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def frames_per_s(self) -> float | None:
        if not self.takes_whole_clips():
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
        # It is timed in other calls, which a busy machine can slow, as the clock's own cost does at small sizes.
        return share if (share := (self.movement_ms + (self.conversion_ms or 0)) / self.latency_ms) <= 1 else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ceiling_share(self) -> float | None:
        rate, ceiling = self.gmacs_per_s, self.ceiling_gmacs_per_s
        # Past the ceiling, not all of the macs are performed, so they are no measure of the machine's use.
        return rate / ceiling if rate is not None and ceiling and rate <= ceiling else None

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
    if stored.get("latency_ratio") is not None:
        implied["ratio_method"] = WHOLE_CALLS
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
