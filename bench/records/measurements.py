"""What each stage measures, as typed values. A record is a case with all of them, and None is "not measured".

The classes that derive from `Measurement` add their fields to a record directly. Those that derive from `Strict` are
values nested in one field. Five base classes come from other files. `DeviceTime` adds a GPU's device time. For a live
stream, `StreamSetup` adds how it was run, and `Deadlines` whether it kept up. For a video-language model,
`PromptCounts` adds the counts of its prompt, and `PartCosts` the cost of each part, such as its vision encoder.

docs/results-format.md describes every field for users.
"""

from typing import Any, Literal

from framecost.bench.records.case import Strict
from framecost.bench.records.device import DeviceTime
from framecost.bench.records.language import PartCosts, PromptCounts
from framecost.bench.records.measurement import Interval, Measurement
from framecost.bench.records.streams import Deadlines, StreamSetup

# The receptive field of a model in which every position in time depends on all frames.
WHOLE_CLIP = "whole clip"
# To find the ratio of their times, two cases run in alternation: either a slice of a call at a time, or a whole call.
SLICES = "slices"
WHOLE_CALLS = "whole calls"
# A third method, which cancelled the machine's drift by the time of the layers that both models have. Only an earlier
# release used it, so it appears only in stored results.
SHARED_LAYERS = "shared layers"
# How `Setup.backend` describes an allocator that never returns freed memory to the system.
KEEPS_PAGES = "glibc, keeping its pages"
# The value of `Counts.stands_in_for` for a model that calls flex_attention without torch.compile.
FLEX_KERNEL = "flex_attention's compiled kernel"
# The item in `Counts.uncounted` for work that runs in no operator of torch's.
OUTSIDE_TORCH = "work outside torch"
# A claim holds approximately if the measured value is within this share of the expected one.
APPROXIMATE_WITHIN = 0.05
# The counts that are compared exactly: between a case and its baseline, and between the two sides of a gate.
EXACT_METRICS = ("params", "macs", "bytes_moved")

Status = Literal["ok", "unsupported", "out-of-memory", "timeout", "error"]
# A measured or expected value in a claim.
Value = bool | int | float | str | None


class Outcome(Measurement):
    """Whether a case ran, and the cause if it did not."""

    status: Status = "ok"
    error: str | None = None


class Counts(PromptCounts):
    """Exact counts for one call on the whole batch. A mac is one multiplication with its addition."""

    # The name of a paper's custom kernel, if the model only imitates it in plain torch. The model's time then says
    # little about the time of the paper's model.
    stands_in_for: str | None = None
    params: int | None = None
    # The part of `params` that requires a gradient, and so is not frozen.
    trainable_params: int | None = None
    macs: int | None = None
    # The parts of `macs` that are in the backward pass, and in the forward pass's attention products.
    backward_macs: int | None = None
    attention_macs: int | None = None
    # The macs of estimating optical flow, which are no part of `macs`.
    flow_macs: int | None = None
    # The arithmetic that is not in `macs`, such as that of activations and normalisation.
    elementwise_ops: int | None = None
    bytes_moved: int | None = None
    # For a user's block, the bytes of the copies to and from its layout, which are no part of `bytes_moved`.
    layout_bytes: int | None = None
    # A description of each kind of work that the counts leave out.
    uncounted: list[str] = []
    # How the counts were found: from the tensors' "shapes" without computing any values, by "running" the model, or
    # from the "graph" in an ONNX file.
    counted_by: str | None = None
    # Whether a user's factory builds its weights on the meta device, so that the model cannot be run.
    built_on_meta: bool | None = None
    # The peak memory on the CPU, as estimated from shapes.
    estimated_memory_mb: float | None = None
    # The shapes of the inputs, if the model's factory supplied them.
    own_inputs: list[list[int]] | None = None
    # The shape of the latent, if the model is a network of a video generator.
    latent: list[int] | None = None
    # The counts of each layer and of each operator, if `count --by` asked for them.
    by_module: dict[str, dict[str, int]] | None = None
    by_operator: dict[str, dict[str, int]] | None = None
    # For a user's model, a digest of what its factory built and of what a call does.
    model_digest: str | None = None


class LaterCalls(Measurement):
    """The result of watching a model's later calls for work that counting its first call would miss."""

    # The share of a call's time that is spent outside torch's operators, and so is in no count. The field is set
    # only if the share is over a quarter.
    outside_torch_share: float | None = None


class Extras(Measurement):
    """A case's counts minus its baseline's."""

    baseline: str | None = None
    extra_params: int | None = None
    extra_macs: int | None = None
    extra_bytes_moved: int | None = None

    @staticmethod
    def between(counts: Counts, baseline_counts: Counts, baseline: str) -> "Extras":
        """The differences in the counts that both cases have. `baseline` is the baseline's name."""
        differences = {}
        for name in EXACT_METRICS:
            count = getattr(counts, name)
            baseline_count = getattr(baseline_counts, name)
            if count is not None and baseline_count is not None:
                differences[f"extra_{name}"] = count - baseline_count
        return Extras(baseline=baseline, **differences)


class FvcoreCount(Measurement):
    """A second count of the macs, by the library fvcore. `fvcore_total` adds the work of normalisation layers."""

    fvcore_macs: int | None = None
    fvcore_total: int | None = None
    # framecost corrects fvcore's formulas for some operators. These are the macs that fvcore counts without the
    # corrections, and the operators that it then gets wrong.
    stock_fvcore_macs: int | None = None
    stock_fvcore_misses: list[str] = []


class Exported(Measurement):
    """The export of a case to ONNX, for another runtime."""

    # The largest difference from plain torch's output, divided by the largest output.
    output_error: float | None = None
    exported_file: str | None = None
    export_folder: str | None = None
    # If `--export` saved a streaming model, the files that go with it: a script that runs it, its settings, and a file
    # with either the initial state or the graph for the first frame.
    stream_files: list[str] = []
    # Quantising to int8 needs the range of each tensor's values. This says which clips the ranges were measured on.
    calibrated_on: str | None = None


class Setup(StreamSetup):
    """How a workload was run."""

    # The settings that affect speed, such as the memory allocator, and whether a GPU multiplies in TF32.
    backend: dict[str, Any] = {}
    # The changes that `--optimize tuned` made to the model, to make it faster.
    optimizations: list[str] = []


class Timing(Setup, DeviceTime, Deadlines, PartCosts):
    """What timing a case gives. Every interval is a 95% interval."""

    # The time of a typical call, and its interval.
    latency_ms: float | None = None
    interval_ms: Interval | None = None
    # The mean time of a call. It is set only if every process has occasional slow calls, which a median would hide.
    mean_ms: float | None = None
    # An interval needs several processes, and framecost's pytest plugin times in only one. So the plugin stores the
    # samples' first and third quartiles instead.
    quartiles_ms: Interval | None = None
    # The 90th percentile of the samples.
    p90_ms: float | None = None
    # All samples in order, and how many of them came from each process.
    samples_ms: list[float] = []
    samples_per_process: list[int] = []
    # The number of the round that timed the case.
    round: int | None = None
    # The case's time divided by its baseline's, that ratio's interval, and the method, such as SLICES, that gave it.
    latency_ratio: float | None = None
    ratio_interval: Interval | None = None
    ratio_method: str | None = None
    # The factor that the call times were multiplied by, so that `latency_ms` is the baseline's latency × the ratio.
    levelled_by: float | None = None
    # The ratios by the methods WHOLE_CALLS and SHARED_LAYERS, and the shared layers' share of a call. These four fields
    # appear only in the stored results of earlier releases.
    whole_call_ratio: float | None = None
    whole_call_interval: Interval | None = None
    shared_layers_ratio: float | None = None
    shared_layers_share: float | None = None
    # The latency of the round's control case, and this case's ratio to it.
    reference_ms: float | None = None
    reference_ratio: float | None = None
    reference_interval: Interval | None = None
    # The time of compiling the model, which is no part of `latency_ms`.
    compile_s: float | None = None
    # Whether the interval is wider than the effort aims for.
    noisy: bool | None = None
    # Whether other programs took time from the case's cores.
    busy: bool | None = None
    # The time of estimating optical flow, which is no part of `latency_ms`.
    flow_ms: float | None = None
    # For a user's block, the time of the copies to and from its layout, which is no part of `latency_ms`.
    layout_ms: float | None = None
    # The time in operators that only move data, its excess over the baseline's, and the time that convolutions spend in
    # converting tensors to another memory layout.
    movement_ms: float | None = None
    extra_movement_ms: float | None = None
    conversion_ms: float | None = None
    # The machine's highest rate of arithmetic, as measured on large matrix products, in billions of macs a second.
    ceiling_gmacs_per_s: float | None = None
    peak_memory_mb: float | None = None
    # Whether the peak is that of torch's allocations, of the process's resident memory, or of Apple's GPU driver.
    peak_memory_method: Literal["allocations", "resident", "driver"] | None = None
    # The resident peak.
    resident_mb: float | None = None
    # The name of torch's slow fallback for a convolution, if it took much of a call.
    slow_kernel: str | None = None
    # The page faults in one call.
    page_faults: float | None = None


class VideoCost(Setup, Outcome):
    """The cost of one video file, from decoding to the model's output."""

    frame_count: int | None = None
    width: int | None = None
    height: int | None = None
    duration_s: float | None = None
    codec: str | None = None
    # How the frames were read: by "seeking" to them, by decoding the video in "sequence", or from image "files".
    decoded_by: str | None = None
    # For each sampled clip, the positions of its frames in the video.
    indices: list[list[int]] = []
    # The video is processed several times, and each time is a pass. These are the median time of each step, such as
    # decoding, and the total time of each pass.
    stages_ms: dict[str, float] = {}
    passes_ms: list[float] = []
    # The file name of a picture of the sampled frames.
    contact_sheet: str | None = None


class Probed(Measurement):
    """How a model uses time, as found by changing frames of its input. A step is one position along a time axis."""

    # Whether the output depends on the order of the frames: "sensitive", "invariant", or "reversal-blind" if only
    # orders other than the reversed one change it.
    order: str | None = None
    # Whether no step of `probe_layer` depends on a later frame.
    causal: bool | None = None
    # How many frames affect one step of `probe_layer`, and of the output: a number, or WHOLE_CLIP.
    receptive_field: int | str | None = None
    output_receptive_field: int | str | None = None
    # The layer that was probed, and the length and the frame size of the probe's clip.
    probe_layer: str | None = None
    probe_frames: int | None = None
    probe_size: int | None = None
    # A text for each step of the probed layer. It has a character for each frame of the case's clip, which is 1 if
    # that frame affects the step.
    dependence: list[str] | None = None


class Supplied(Measurement):
    """What the user said about a case."""

    label: str | None = None
    # The number of clips that are taken from each video, and the number of crops of each clip.
    views: tuple[int, int] | None = None
    accuracy: float | None = None
    # The accuracy with its digits as they were typed.
    accuracy_text: str | None = None
    # Whether the row was added only as another row's baseline, while its model also has a row that was asked for.
    only_a_baseline: bool = False
    # The way in which a clip's frames are chosen from a video, and the distance between them.
    sampler: str | None = None
    stride: int | None = None


class ClaimPoint(Strict):
    """A claim's measured and expected values at the settings in `at`, and whether the claim `holds` there."""

    at: dict[str, Any]
    measured: Value
    expected: Value
    holds: bool
    # The measured value minus the expected one, as a share of the expected one.
    deviation: float | None = None


class ClaimCheck(Strict):
    """The check of a claim about a model, such as "no extra macs". `says` is the claim's text."""

    says: str
    # How the measured value should compare with the expected one: "=", "<" or ">".
    relation: str = "="
    verdict: Literal["exact", "approximate", "differs", "unchecked"]
    # Why the claim could not be checked, or why the measured value differs from the expected one.
    reason: str = ""
    points: list[ClaimPoint]


class Claimed(Probed):
    """The checks of a model's claims, with what was probed for them."""

    claims: list[ClaimCheck] = []


class Score(Strict):
    """The result of a synthetic experiment, which trains or tests a small model on generated clips.

    The `printed_` fields are copied from the article, and are not measured.
    """

    name: str
    accuracy: float
    seeds: list[int]
    printed_accuracy: float | None = None
    # The lowest and the highest accuracy among the seeds.
    accuracy_range: tuple[float, float] | None = None
    # In an experiment that compares ways to choose a video's frames, the number of frames that this way takes.
    frames_read: int | None = None
    # The most that reversing a clip changes an output, relative to the largest output.
    reversal_gap: float | None = None
    # The last training loss. `losses` has the whole curve.
    loss: float | None = None
    printed_loss: float | None = None
    losses: list[float] = []


class TaskScore(Strict):
    """A result on one synthetic task, such as telling the direction of motion in generated clips.

    The part of a model that mixes frames is put into a tiny image network, and that is trained once for each seed.
    """

    seeds: list[int]
    # The channels of the tiny network, and the training steps of each seed.
    width: int
    steps: list[int]
    # Whether the model's output depends at all on what the task varies, such as the direction.
    responds: bool
    # The mean accuracy over the seeds, and that of each seed.
    accuracy: float | None = None
    accuracies: list[float] = []
    # On the memory task, the most dark frames between two flashes that each seed bridges. None if it bridges no gap.
    longest_gaps: list[int | None] = []
    # The longest gap that was tried and at which any seed's output responded, whether or not the seed solved it.
    gap_in_reach: int | None = None
    # The reason why there is no accuracy.
    withheld: str | None = None


class Scored(Measurement):
    """The result of a synthetic experiment, or of each synthetic task by its name."""

    score: Score | None = None
    tasks: dict[str, TaskScore] = {}


class Evaluation(Strict):
    """Accuracy on real videos, as shares of 1. Each has its 95% interval under the same name in `intervals`."""

    # The number of videos that were read.
    clips: int
    # The share of the videos whose label is the model's top class, and the share whose label is among its top five.
    top1: float | None = None
    top5: float | None = None
    # `top1` with each clip reversed, shuffled, or made of copies of its middle frame.
    top1_reversed: float | None = None
    top1_shuffled: float | None = None
    top1_one_frame: float | None = None
    # The share of the videos on which the top class is that of the same model in plain torch.
    agreement: float | None = None
    intervals: dict[str, Interval] = {}
    # How the videos' labels were matched with the model's outputs, such as by the model's own class names.
    matched_by: str | None = None
    # A description of how the frames were prepared for the model.
    preprocessing: str = ""
    # The number of files that could not be used, and the first 100 of them with their causes.
    skipped: int = 0
    bad_files: dict[str, str] = {}
    # The file of predictions, the model's number of outputs, and the file that maps labels to outputs.
    predictions: str | None = None
    outputs: int | None = None
    class_map: str | None = None
    has_random_weights: bool = False


class Evaluated(Measurement):
    evaluation: Evaluation | None = None


LimitName = Literal["largest_batch", "most_frames"]
# What rules out a larger size: the GPU's memory, a language model's context window, the model's own code, or only the
# end of the sizes that framecost searches.
LimitedBy = Literal["memory", "context", "model", "search"]


class GpuEstimate(Strict):
    """Estimates for a case on a GPU that it did not run on."""

    gpu: str
    # torch's peak allocation, that peak with allowances for overheads, and the memory that the GPU has.
    memory_mb: float | None = None
    needed_mb: float | None = None
    capacity_mb: float | None = None
    fits: bool | None = None
    # The largest batch that fits with the case's frames, and the most frames that fit with the case's batch.
    largest_batch: int | None = None
    most_frames: int | None = None
    limited_by: dict[LimitName, LimitedBy | None] = {"largest_batch": None, "most_frames": None}
    # The likeliest time of a call, and its range.
    latency_ms: float | None = None
    latency_range: Interval | None = None
    # Whether the CPU takes longer to launch the kernels than the GPU takes to run them.
    waits_for_launches: bool | None = None
    # For a video-language model, the time of each new token.
    token_ms: float | None = None
    token_range: Interval | None = None
    # The parts of `memory_mb`, by the kind of tensor and by layer.
    memory_by_kind: dict[str, float] = {}
    memory_by_layer: dict[str, float] = {}
    # The operators that launch work on the GPU, and the times that the host must wait for it. Each is also given by
    # FILE:LINE, with the largest first.
    kernels: int | None = None
    syncs: int | None = None
    kernels_by_line: dict[str, int] = {}
    syncs_by_line: dict[str, int] = {}


class Synced(Measurement):
    """In a profile, the times that the host would wait for a GPU, by FILE:LINE."""

    syncs_by_line: dict[str, int] | None = None


class Estimated(Measurement):
    estimates: list[GpuEstimate] = []


class Estimate(Strict):
    """The guess of `--dry-run` at a case's latency, and at the seconds needed to measure it. It is never stored."""

    estimated_latency_ms: float | None = None
    estimated_case_s: float | None = None
