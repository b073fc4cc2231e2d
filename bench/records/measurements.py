"""What each stage measures, as typed values. A record is a case with all of them, and None is "not measured"."""

from typing import Any, Literal

from framecost.bench.records.case import Strict
from framecost.bench.records.language import PromptCounts, Staged
from framecost.bench.records.measurement import Interval, Measurement
from framecost.bench.records.streams import Deadlines, StreamSetup

WHOLE_CLIP = "whole clip"
SLICES, WHOLE_CALLS = "slices", "whole calls"
# An earlier release found some ratios by this method, so it stands only in stored results.
SHARED_LAYERS = "shared layers"
KEEPS_PAGES = "glibc, keeping its pages"
OUTSIDE_TORCH = "work outside torch"
APPROXIMATE_WITHIN = 0.05
EXACT_METRICS = ("params", "macs", "bytes_moved")

Status = Literal["ok", "unsupported", "out-of-memory", "timeout", "error"]
Value = bool | int | float | str | None


class Outcome(Measurement):
    status: Status = "ok"
    error: str | None = None


class Counts(PromptCounts):
    params: int | None = None
    macs: int | None = None
    backward_macs: int | None = None
    attention_macs: int | None = None
    flow_macs: int | None = None
    elementwise_ops: int | None = None
    bytes_moved: int | None = None
    uncounted: list[str] = []
    counted_by: str | None = None
    estimated_memory_mb: float | None = None
    own_inputs: list[list[int]] | None = None
    by_module: dict[str, dict[str, int]] | None = None
    by_operator: dict[str, dict[str, int]] | None = None
    model_digest: str | None = None


class LaterCalls(Measurement):
    """`outside_torch_share` is the part of a call's time that no count can see, if that is large."""

    outside_torch_share: float | None = None


class Extras(Measurement):
    """A case's counts less its baseline's."""

    baseline: str | None = None
    extra_params: int | None = None
    extra_macs: int | None = None
    extra_bytes_moved: int | None = None

    @staticmethod
    def between(own: Counts, theirs: Counts, baseline: str) -> "Extras":
        pairs = {name: (getattr(own, name), getattr(theirs, name)) for name in EXACT_METRICS}
        extra = {f"extra_{name}": a - b for name, (a, b) in pairs.items() if None not in (a, b)}
        return Extras(baseline=baseline, **extra)


class FvcoreCount(Measurement):
    fvcore_macs: int | None = None
    fvcore_total: int | None = None
    stock_fvcore_macs: int | None = None
    stock_fvcore_misses: list[str] = []


class Exported(Measurement):
    """`output_error` is the largest difference from plain torch, over the largest output."""

    output_error: float | None = None
    exported_file: str | None = None
    export_folder: str | None = None
    # The script that runs a kept stream, its settings, and its first state or first step.
    stream_files: list[str] = []
    calibrated_on: str | None = None


class Setup(StreamSetup):
    """How a workload was run. None of this needs a clock."""

    backend: dict[str, Any] = {}
    optimizations: list[str] = []


class Timing(Setup, Deadlines, Staged):
    """What timing a case gives. The `reference_` fields are about the round's control case."""

    latency_ms: float | None = None
    interval_ms: Interval | None = None
    # Only where some calls are slow in every process. Otherwise the median stands for the mean.
    mean_ms: float | None = None
    quartiles_ms: Interval | None = None
    p90_ms: float | None = None
    samples_ms: list[float] = []
    samples_per_process: list[int] = []
    round: int | None = None
    latency_ratio: float | None = None
    ratio_interval: Interval | None = None
    ratio_method: str | None = None
    levelled_by: float | None = None
    # These four stand only in the stored results of earlier releases.
    whole_call_ratio: float | None = None
    whole_call_interval: Interval | None = None
    shared_layers_ratio: float | None = None
    shared_layers_share: float | None = None
    reference_ms: float | None = None
    reference_ratio: float | None = None
    reference_interval: Interval | None = None
    compile_s: float | None = None
    noisy: bool | None = None
    busy: bool | None = None
    flow_ms: float | None = None
    movement_ms: float | None = None
    extra_movement_ms: float | None = None
    conversion_ms: float | None = None
    ceiling_gmacs_per_s: float | None = None
    peak_memory_mb: float | None = None
    peak_memory_method: Literal["allocations", "resident", "driver"] | None = None
    resident_mb: float | None = None
    slow_kernel: str | None = None
    page_faults: float | None = None


class VideoCost(Setup, Outcome):
    frame_count: int | None = None
    width: int | None = None
    height: int | None = None
    duration_s: float | None = None
    codec: str | None = None
    decoded_by: str | None = None
    indices: list[list[int]] = []
    stages_ms: dict[str, float] = {}
    passes_ms: list[float] = []
    contact_sheet: str | None = None


class Probed(Measurement):
    order: str | None = None
    causal: bool | None = None
    receptive_field: int | str | None = None
    output_receptive_field: int | str | None = None
    probe_layer: str | None = None
    probe_frames: int | None = None
    probe_size: int | None = None
    # A text for each step of the probed layer, with a 1 for each frame of the case's clip that changes it.
    dependence: list[str] | None = None


class Supplied(Measurement):
    """What the user said about a case."""

    label: str | None = None
    views: tuple[int, int] | None = None
    accuracy: float | None = None
    accuracy_text: str | None = None
    # It joined a table for another row to be compared with, beside a row of its model that was asked for.
    only_a_baseline: bool = False
    sampler: str | None = None
    stride: int | None = None


class ClaimPoint(Strict):
    at: dict[str, Any]
    measured: Value
    expected: Value
    holds: bool
    deviation: float | None = None


class ClaimCheck(Strict):
    says: str
    relation: str = "="
    verdict: Literal["exact", "approximate", "differs", "unchecked"]
    reason: str = ""
    points: list[ClaimPoint]


class Claimed(Probed):
    claims: list[ClaimCheck] = []


class Score(Strict):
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


class TaskScore(Strict):
    """A block's result on one trained task. `responds` says whether its output depends on what the task varies."""

    seeds: list[int]
    width: int
    steps: list[int]
    responds: bool
    accuracy: float | None = None
    accuracies: list[float] = []
    withheld: str | None = None


class Scored(Measurement):
    score: Score | None = None
    tasks: dict[str, TaskScore] = {}


class Evaluation(Strict):
    """Shares of the videos, each with its 95% interval under the same name in `intervals`. `clips` were read."""

    clips: int
    top1: float | None = None
    top5: float | None = None
    top1_reversed: float | None = None
    top1_shuffled: float | None = None
    top1_one_frame: float | None = None
    agreement: float | None = None
    intervals: dict[str, Interval] = {}
    matched_by: str | None = None
    preprocessing: str = ""
    # The number of bad files, and the first of them with their causes.
    skipped: int = 0
    bad_files: dict[str, str] = {}
    predictions: str | None = None
    outputs: int | None = None
    class_map: str | None = None
    has_random_weights: bool = False


class Evaluated(Measurement):
    evaluation: Evaluation | None = None


class GpuEstimate(Strict):
    """A case on a GPU that it did not run on. `needed_mb` is `memory_mb` with all that `fits` allows for."""

    gpu: str
    memory_mb: float | None = None
    needed_mb: float | None = None
    capacity_mb: float | None = None
    fits: bool | None = None
    largest_batch: int | None = None
    most_frames: int | None = None
    latency_ms: float | None = None
    latency_range: Interval | None = None
    waits_for_launches: bool | None = None
    token_ms: float | None = None
    token_range: Interval | None = None
    memory_by_kind: dict[str, float] = {}
    memory_by_layer: dict[str, float] = {}


class Estimated(Measurement):
    estimates: list[GpuEstimate] = []


class Estimate(Strict):
    """What a dry run expects of a case. It is never stored."""

    estimated_latency_ms: float | None = None
    estimated_case_s: float | None = None
