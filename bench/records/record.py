"""The results format: one record for each case. docs/results-format.md describes the fields."""

from collections.abc import Callable
from typing import Any

from pydantic import Field, ValidationError, computed_field

from framecost.bench.records.case import Case, Strict
from framecost.bench.records.gate import Gate
from framecost.bench.records.language import TokenCosts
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
    Synced,
    VideoCost,
)
from framecost.bench.records.privacy import messages_with_quotations, without_private
from framecost.bench.records.profiles import Advised, Profiled
from framecost.bench.records.streams import Sustained

# The version of the results format.
FORMAT = 1
# The fields that compare a case's time with its baseline's.
_BASELINE_COMPARISON_FIELDS = (
    "latency_ratio",
    "ratio_interval",
    # Earlier releases also stored the ratio as measured on calls that were not cut into slices.
    "whole_call_ratio",
    "whole_call_interval",
    # The case's time in operators that only move data, minus the baseline's.
    "extra_movement_ms",
    # The ratio of the two device times, and its interval.
    "device_ratio",
    "device_interval",
)
# The receptive field is how many frames affect one position in time. `dependence` lists them for each position.
_RECEPTIVE_FIELD_FIELDS = ("receptive_field", "dependence")
# For each kind of doubt, the fields that it empties. "order" is whether the output depends on the order of the frames,
# "field" is the receptive field, and "input" is all that a probe finds.
_WITHHELD_FIELDS: dict[Doubted, tuple[str, ...]] = {
    "latency": (
        *_BASELINE_COMPARISON_FIELDS,
        "latency_ms", "interval_ms", "quartiles_ms", "p90_ms", "samples_ms", "samples_per_process", "mean_ms",
        # The factor by which the times were levelled, and the case's ratio to the control with its interval.
        "levelled_by", "reference_ratio", "reference_interval",
        # The time in operators that only move data, and in converting tensors to another memory layout.
        "movement_ms", "conversion_ms",
        # Whether the interval is wider than the effort aims for, and whether other programs used the case's cores.
        "noisy", "busy",
        "peak_memory_mb",
    ),
    "order": ("order",),
    "field": _RECEPTIVE_FIELD_FIELDS,
    # "causal" is whether no position depends on a later frame. The receptive field above is that of a layer inside the
    # model, and the last field here is that of its output.
    "input": (*_RECEPTIVE_FIELD_FIELDS, "order", "causal", "output_receptive_field"),
}  # fmt: skip


class Machine(Strict):
    """The hardware that a record was measured on, with the versions of its libraries."""

    cpu: str
    # Virtual machines give one name to processors of several generations. The family and model tell them apart.
    cpu_model: str | None = None
    cores: int
    memory_gb: float
    system: str
    accelerator: str | None = None
    versions: dict[str, str]


class Run(Strict):
    """The command that made a record.

    `kind`, such as "sweep", chooses the report. The budgets are the user's limits on a model's latency and memory.
    """

    kind: str
    command: str
    date: str
    effort: str
    budget_ms: float | None = None
    budget_mb: float | None = None


class Growth(Strict):
    """How a model's cost grows with its input.

    `says` is a formula as text. `amount` is the formula's value for this case, up to a constant factor. That value is
    derived, and not measured.
    """

    says: str
    amount: float


class Published(Strict):
    """Figures that a paper or a library prints for a model. They are never measured here."""

    source: str
    # The frames, size and classes that the figures are for.
    input: tuple[int, int, int]
    # Millions of parameters and billions of macs. They are text, to keep the digits as printed.
    params_m: str | None
    gmacs: str | None
    # The clips and the crops that the source evaluates of each video.
    views: tuple[int, int] | None
    # The implementation that ours was compared with, if there is one.
    checked_against: str | None
    note: str
    accuracies: dict[str, float]


class Record(
    Advised,
    Estimated,
    Synced,
    TokenCosts,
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
    """A case with everything that was measured of it, and where that came from.

    `Case` has the settings, and every other base class adds the fields of one kind of measurement:

        Advised       the slowest lines of code, and the fixes that made the model faster
        Estimated     estimates for GPUs that the case did not run on
        Synced        the lines at which the host would wait for a GPU
        TokenCosts    a video-language model's cost for each token that it generates
        Sustained     `capacity`, which says how many live streams the machine can serve at once
        Scored        scores on synthetic experiments
        Evaluated     `evaluation`, the accuracy on real videos
        Exported      the export to ONNX
        Supplied      what the user typed, such as a label
        Claimed       the checks of the model's claims, and what a probe found
        VideoCost     the cost of one video file, with the time of each step, such as decoding, in `stages_ms`
        Profiled      the latency and the memory, and in `profile` the time of each operator
        FvcoreCount   a second count of the macs, by the library fvcore
        LaterCalls    `outside_torch_share`, the share of a call's time that is in no operator of torch's
        Extras        the counts minus the baseline's
        Counts        the parameters, macs and bytes moved, and in `uncounted` the work that they leave out
    """

    format: int = FORMAT
    # The model's description in one line.
    summary: str = ""
    # The position and title of the model's row in the article's comparison.
    article_row: tuple[int, str] | None = None
    # Who wrote the model's claims and growth formula, if it was not the article's author or the user.
    formulas_by: str | None = None
    # The default values of the options that the case does not set.
    default_options: dict[str, Any] = {}
    published: Published | None = None
    growth: Growth | None = None
    # In a row that the gate made, the case's comparison with the base.
    gate: Gate | None = None

    machine: Machine
    run: Run
    # On a cluster, the user's name for the kind of node.
    node: str | None = None
    # A digest of the code that the case ran.
    code: str | None = None
    # Digests of what else the results depend on. There is one for each of the user's files that was first read while
    # the model ran, after it was built. Others cover the environment variables that the user's files name.
    sources: dict[str, str] = {}
    # For a baseline that is a user's model, a digest of what was built.
    baseline_digest: str | None = None
    # A digest of the case, its code and its machine, by which a later command finds this row.
    key: str | None = None
    # The name of each measurement that was made, with its settings. They decide whether the row can be reused.
    scope: dict[str, str] = {}
    # The stages that a draft has been through. It is None once the record is finished.
    finished_stages: list[str] | None = None

    # The record's messages with the source lines and exception texts that are not stored. The terminal shows them.
    full_messages: list[str] = Field(default=[], exclude=True)
    # A report sets the remaining fields while it names and compares rows. They are never stored.
    # The heading of the row's column in a report that compares machines. It is the machine's name. If one machine has
    # measured the case twice, the heading also names the results that the row came from.
    column: str = Field(default="", exclude=True)
    # The results folder that the row was read from.
    folder: str = Field(default="", exclude=True)
    # The names that the report shows for the row and for its baseline.
    shown_label: str | None = Field(default=None, exclude=True)
    baseline_label: str | None = Field(default=None, exclude=True)
    # The factor by which the row's times were corrected for the drift between rounds.
    drift_factor: float | None = Field(default=None, exclude=True)
    # Whether the baseline's count of macs is only a lower bound.
    baseline_is_undercounted: bool = Field(default=False, exclude=True)
    # Whether a finding may rest on the baseline's time. It may not if, for example, the baseline ran a slow kernel.
    baseline_can_be_explained: bool = Field(default=True, exclude=True)

    def adding(self, *others: Measurement) -> "Record":
        """A copy with more measurements. Where much time is spent outside torch, the counts are marked incomplete."""
        record = super().adding(*others)
        if record.outside_torch_share and not record.uncounted:
            return record.but(uncounted=[OUTSIDE_TORCH])
        return record

    def shareable(self) -> "Record":
        """A copy as it is stored: without what is private, and without figures that would be wrong."""
        fields = self.withheld().model_dump(exclude=set(Record.model_computed_fields))
        full_messages = [*self.full_messages, *messages_with_quotations(fields)]
        return Record.model_validate(without_private(fields) | {"full_messages": full_messages})

    def without(self, kind: type[Measurement]) -> "Record":
        """A copy without the figures of one kind of measurement."""
        # Fields that `kind` shares with the counts stay, such as the notes and the doubts that every measurement has.
        own_fields = kind.model_fields.keys() - Counts.model_fields.keys()
        return self.but(**{name: kind.model_fields[name].get_default(call_default_factory=True) for name in own_fields})

    def has_failed(self) -> bool:
        """Whether the case ended in an error, a timeout or a lack of memory. An unsupported case has not failed."""
        return self.status not in ("ok", "unsupported")

    def case(self) -> Case:
        return Case(**{name: getattr(self, name) for name in Case.model_fields})

    def block_class(self) -> str | None:
        """The class of a user's temporal block, by which reports call it. Any other model gives None."""
        is_users_block = self.is_block() and ":framecost." not in self.model
        return self.model.rpartition(":")[2] if is_users_block else None

    def is_outside(self) -> bool:
        """Whether its model comes from the user's function, a zoo or an ONNX file, and not from a registered name."""
        # The first two kinds of names have a colon, as in my.py:build and torchvision:r3d_18.
        return ":" in self.model or self.model.lower().endswith(".onnx")

    def with_flow(self, ms: float) -> float:
        """Add to the network's time `ms` the time of computing optical flow, the motion that some models read."""
        return ms if self.flow_ms is None else ms + self.flow_ms

    def withheld(self) -> "Record":
        """A copy without the figures that its `doubts` are about."""
        causes = set(self.doubts)
        # The report of a profile or of a video consists of times, so such a record keeps its times despite a doubt.
        if self.profile or self.stages_ms:
            causes.discard("latency")
        changes: dict[str, Any] = {}
        # A model that was seen to read a later frame is not causal, whatever else the probe could not prove.
        # So a doubt about the receptive field withholds a `causal` of True, and leaves one of False.
        if "field" in causes and self.causal:
            changes["causal"] = None
        for cause in causes:
            for name in _WITHHELD_FIELDS.get(cause, ()):
                changes[name] = Record.model_fields[name].get_default(call_default_factory=True)
        if self.device != "cpu" and not self.profile and self.device_ms is None:
            # On an accelerator, a row without a device time may be from an earlier release. Its time of moving data
            # was mostly time spent waiting for the device, and so is left out.
            changes |= {"movement_ms": None, "extra_movement_ms": None}
        if "accuracy" in causes and self.evaluation:
            # The accuracies are top1, top5, and variants of top1.
            accuracy_fields = (name for name in type(self.evaluation).model_fields if name.startswith("top"))
            changes["evaluation"] = self.evaluation.but(**dict.fromkeys(accuracy_fields))
        if "latency" in causes:
            # The base classes empty their own fields that come from the timed calls, such as the device time.
            changes |= self.call_times_withheld()
        return self.but(**changes) if changes else self

    def without_ratio(self) -> "Record":
        """A copy without its comparison in time with the baseline, for a row whose baseline's time is withheld."""
        return self.but(**dict.fromkeys(_BASELINE_COMPARISON_FIELDS))

    def is_reconstruction(self) -> bool:
        """Whether the model was rebuilt from its paper, and never checked against another implementation."""
        return self.published is not None and not self.published.checked_against

    def streams_within(self, budget_mb: float | None) -> int:
        """How many live streams kept up together and also fit in a memory budget. It is 0 if they were not counted."""
        capacity = self.capacity
        if capacity is None:
            return 0
        if not (budget_mb and capacity.memory_mb):
            return capacity.streams
        # `memory_mb` is that of one process, which serves a batch of streams.
        processes = int(budget_mb / capacity.memory_mb)
        return min(capacity.streams, processes * self.batch)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def streams(self) -> int | None:
        """The live streams that the machine sustains. If other work kept it busy, the count may be low, and is None."""
        return self.streams_within(self.run.budget_mb) if self.capacity and not self.capacity.busy else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def patches(self) -> int | None:
        """The 16 × 16 patches in a frame, or None if the frame does not divide into them."""
        return self.whole_patches()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def flops(self) -> int | None:
        # A mac is a multiplication and an addition.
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
            # `sustainable_fps` is the frame rate of one live stream, and a batch holds several streams.
            return self.sustainable_fps and self.sustainable_fps * self.batch
        return self.clips_per_s and self.clips_per_s * self.frames

    @computed_field  # type: ignore[prop-decorator]
    @property
    def gmacs_per_s(self) -> float | None:
        return self.macs / self.latency_ms / 1e6 if self.latency_ms and self.macs is not None else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def movement_share(self) -> float | None:
        """The share of a call that is spent in moving data and converting its layout."""
        if self.movement_ms is None or not self.latency_ms:
            return None
        moving_ms = self.movement_ms
        if self.conversion_ms is not None:
            moving_ms += self.conversion_ms
        share = moving_ms / self.latency_ms
        # Operators are timed in other calls than the latency. A busy machine can slow those calls, and so can the
        # cost of timing tiny operators. A share above 1 shows that this happened.
        return share if share <= 1 else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ceiling_share(self) -> float | None:
        """The rate of macs as a share of the ceiling, which is the machine's rate in large matrix products."""
        rate = self.gmacs_per_s
        ceiling = self.ceiling_gmacs_per_s
        # A rate above the ceiling means that the kernels skip some of the counted macs. The share would then not show
        # how fully the machine is used.
        return rate / ceiling if rate is not None and ceiling and rate <= ceiling else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def video_ms(self) -> float | None:
        """The time for a whole video, from decoding to the model's output."""
        return sum(self.stages_ms.values()) or None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def videos_per_s(self) -> float | None:
        return self.video_ms and 1000 / self.video_ms

    @computed_field  # type: ignore[prop-decorator]
    @property
    def real_time_factor(self) -> float | None:
        """The seconds of video that are processed in a second."""
        return self.duration_s and self.video_ms and 1000 * self.duration_s / self.video_ms

    @computed_field  # type: ignore[prop-decorator]
    @property
    def dominant_stage(self) -> str | None:
        """The step in processing a video that takes longest."""
        return max(self.stages_ms, key=self.stages_ms.__getitem__, default=None)


def _implied_by_first_release(stored: dict[str, Any]) -> dict[str, Any]:
    """What a record of the first release implies for the fields that it lacks. Nothing that it holds is changed."""
    # That release made the allocator keep freed memory under `--optimize tuned`, and otherwise used the system's as is.
    implied: dict[str, Any] = {"allocator": "keep" if stored.get("optimize") == "tuned" else "system"}
    if stored.get("latency_ratio") is not None:
        implied["ratio_method"] = WHOLE_CALLS
    peak = stored.get("peak_memory_mb")
    if peak is not None:
        # It read the peak from torch's allocations on CUDA, from the driver on MPS, and as the resident peak on a CPU.
        method = {"cuda": "allocations", "mps": "driver"}.get(stored.get("device", "cpu"), "resident")
        implied |= {"peak_memory_method": method, "resident_mb": peak if method == "resident" else None}
    return implied


def _implied_stand_in(stored: dict[str, Any]) -> str | None:
    """Work out the field `stands_in_for`, for a row that was stored before that field existed.

    Some of framecost's models imitate a paper's custom kernel in plain torch, and the field names that kernel. They are
    the Mamba models, and the registered models (whose names have no colon) with a temporal shift that is "fused".
    """
    model = str(stored.get("model"))
    options = stored.get("options")
    if model == "state-space" or model.startswith("videomamba-"):
        return "Mamba's fused scan kernel"
    if ":" not in model and isinstance(options, dict) and options.get("shift") == "fused":
        return "a convolution kernel that shifts as it reads"
    return None


def stored_record(stored: dict[str, Any], where: str, warn: Callable[[str], None]) -> Record:
    """Rebuild a record from its JSON. A field that this release does not know is left out, with a warning.

    `where` names the file and the line for that warning.
    """
    derived = Record.model_computed_fields
    fields = {name: value for name, value in stored.items() if name not in derived}
    if "stands_in_for" not in fields:
        fields["stands_in_for"] = _implied_stand_in(fields)
    # Only the first release wrote records without an allocator.
    if "allocator" not in fields:
        fields = _implied_by_first_release(fields) | fields
    try:
        return Record.model_validate(fields)
    except ValidationError as error:
        unknown = [problem["loc"] for problem in error.errors() if problem["type"] == "extra_forbidden"]
    for *path, name in unknown:
        parent: Any = fields
        for key in path:
            parent = parent[key]
        del parent[name]
    record = Record.model_validate(fields)
    names = ", ".join(".".join(map(str, path)) for path in unknown)
    warn(f"{where} has unknown fields, which were left out: {names}. Correct their spelling, or upgrade framecost.")
    return record
