"""Estimate a case on several GPUs: its memory, whether it fits, its largest batch and clip, and its time.

No GPU is needed. Each figure comes from a "replay", which runs the case on shapes alone, under CUDA's rules.

A replay's `peak` counts the bytes at the call's peak by `MemoryUse`, which is a kind of memory, such as "weights", with
a layer's name. Its `kernels` are those that the call would launch. `but` copies an object with some fields changed.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial

from framecost.axes import LARGEST_BATCH, MOST_FRAMES
from framecost.bench.counting.cases import RANDOM_LAYERS_DOUBT, has_random_macs
from framecost.bench.counting.memory import MemoryUse
from framecost.bench.estimating.capacity import Search
from framecost.bench.estimating.latency import latency_of, trains_3d_convolutions
from framecost.bench.estimating.model_state import GrowingState, NoEstimate
from framecost.bench.estimating.replay import Replay, on_the_cpu, replay_case
from framecost.bench.host.user_code import describe, is_our_refusal
from framecost.bench.planning.gpus import Gpu
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Estimated, GpuEstimate
from framecost.bench.workload.build import build_shapes
from framecost.models.registry import lookup

# The driver, the CUDA context and the libraries take this much of a GPU's memory.
CONTEXT_BYTES = 1e9
# CUDA's caching allocator leaves gaps between tensors, so the tensors' total size is multiplied by this. A factor of
# 1.1 is too low on a real GPU.
_ALLOCATOR_FACTOR = 1.2
# A replay should take only seconds, and little of this machine's memory. So a larger batch or clip is replayed only
# while it adds no more than this many operators, and this many bytes of inputs that need real values.
_MOST_ADDED_OPERATORS = 3000
_MOST_ADDED_REAL_BYTES = 60e6
# A model may take frames only in groups, or pad its clip to whole groups. These sizes of group are tried.
_FRAME_STEPS = (1, 2, 4, 8)
# The model is taken to pad its clip if each added frame needs more than this many times an existing frame's memory.
_PADDING_FACTOR = 1.5
# The breakdown of memory names at most this many layers, each with more than this share of the peak.
_MOST_LAYERS = 12
_SMALLEST_SHARE = 0.01
# The breakdown puts all the remaining memory under this name.
OTHER_LAYERS = "(other)"


def _needed_bytes(replay: Replay | None) -> float:
    """The memory that a GPU must have for a replayed call. It is infinite for None, a size that the model refuses.

    Two amounts are added to the peak. `workspace_bytes` is what cuDNN may take to copy a convolution's tensors.
    `later_gradient_bytes` are the gradients that are allocated after the peak, which would be alive at the peak too if
    gradients were accumulated over steps.
    """
    if replay is None:
        return math.inf
    return (
        _ALLOCATOR_FACTOR * (replay.peak.total() + replay.workspace_bytes + replay.later_gradient_bytes) + CONTEXT_BYTES
    )


def _capacity_bytes(gpu: Gpu) -> float:
    return gpu.memory_mib * 2**20


class _AxisReplays:
    """Replays one case at other "sizes", which are values of one axis: "batch" or "frames"."""

    def __init__(self, case: Case, axis: str, case_replay: Replay, replay: Callable[[Case], Replay]) -> None:
        self._case = case
        self._axis = axis
        self._replay = replay
        # The case's own size on this axis, and its replay at that size.
        self.case_size: int = getattr(case, axis)
        self.case_replay = case_replay
        # The part of the needed memory that is the same at every size.
        self.fixed_bytes = _ALLOCATOR_FACTOR * case_replay.bytes_of("weights") + CONTEXT_BYTES
        self._by_size: dict[int, Replay | None] = {self.case_size: case_replay}

    def replay_at(self, size: int) -> Replay | None:
        """Replay the case at a size, once. Return None if the model refuses that size."""
        if size not in self._by_size:
            try:
                self._by_size[size] = self._replay(self._case.but(**{self._axis: size}))
            except (Exception, SystemExit):
                self._by_size[size] = None
        return self._by_size[size]

    def needed_bytes_at(self, size: int) -> float:
        return _needed_bytes(self.replay_at(size))

    def largest(self, gpus: Sequence[Gpu], most: int, step: int = 1) -> dict[float, int | None]:
        """Map each GPU's capacity in bytes to the largest size that fits in it, up to `most`."""
        known = {self.case_size: _needed_bytes(self.case_replay)}
        # The search replays a few more sizes, in multiples of `step` from the case's own, and interpolates between
        # them.
        search = Search(self.needed_bytes_at, known, self.fixed_bytes, step, most, self._replay_limit(step))
        return search.largest_in(map(_capacity_bytes, gpus))

    def _replay_limit(self, step: int) -> int:
        """The largest size that is cheap to replay, judging by what one more step adds.

        A model that loops over frames or clips runs more operators at a larger size.
        """
        affordable_steps: float = LARGEST_BATCH
        larger = self.replay_at(self.case_size + step)
        if larger is not None:
            # `real_bytes` is the size of the inputs that a replay had to give real values.
            added_bytes = larger.real_bytes - self.case_replay.real_bytes
            added_operators = larger.operators - self.case_replay.operators
            if added_bytes > 0:
                affordable_steps = min(affordable_steps, _MOST_ADDED_REAL_BYTES / added_bytes)
            if added_operators > 0:
                affordable_steps = min(affordable_steps, _MOST_ADDED_OPERATORS / added_operators)
        # The search extrapolates beyond this limit from up to four replays, so at least four sizes must be allowed.
        return int(max(4 * step, self.case_size + step * affordable_steps))


def _frame_step(lengths: _AxisReplays) -> int | None:
    """The frames by which the clip can grow: the fewest that the model takes without padding them to more.

    `lengths` replays the case at other numbers of frames. If the model pads after each of _FRAME_STEPS, the smallest
    that it accepts is returned. The result is None if it accepts none of them.
    """
    frames = lengths.case_size
    case_bytes = lengths.needed_bytes_at(frames)
    padded_steps = []
    for step in _FRAME_STEPS:
        added_bytes = lengths.needed_bytes_at(frames + step) - case_bytes
        if added_bytes <= _PADDING_FACTOR * step * (case_bytes - lengths.fixed_bytes) / frames:
            return step
        if added_bytes < math.inf:
            padded_steps.append(step)
    return min(padded_steps, default=None)


def _frames_in_context(lengths: _AxisReplays, step: int) -> int:
    """The most frames that fit in a video-language model's context window. For other models it is MOST_FRAMES."""
    # This is the share of the context window that the case fills. It is 0 for a model that has no such window.
    used_share = lengths.case_replay.context_share
    if not used_share:
        return MOST_FRAMES
    # The model may turn frames into tokens in pairs, so the growth is measured over two steps.
    added_frames = 2 * step
    longer = lengths.replay_at(lengths.case_size + added_frames)
    # If the model refuses the longer clip, the added frames are taken to fill a whole context.
    added_share = 1 if longer is None else longer.context_share - used_share
    if added_share <= 0:
        return MOST_FRAMES
    return min(MOST_FRAMES, lengths.case_size + added_frames * int((1 - used_share) / added_share))


def _most_frames(lengths: _AxisReplays, gpus: Sequence[Gpu]) -> dict[float, int | None]:
    """Map each GPU's capacity in bytes to the most frames that fit. It is empty for a model of only one length."""
    step = _frame_step(lengths)
    if step is None:
        return {}
    return lengths.largest(gpus, _frames_in_context(lengths, step), step)


def _by_layer(peak: Counter[MemoryUse]) -> Counter[str]:
    """Break the peak down by layer, going as deep into the model's nested layers as still gives a short list."""
    deepest = max(use.layer.count(".") for use in peak) + 1
    smallest_shown = _SMALLEST_SHARE * peak.total()
    shown: Counter[str] = Counter()
    for depth in range(1, deepest + 1):
        layers: Counter[str] = Counter()
        for use, size in peak.items():
            layers[".".join(use.layer.split(".")[:depth])] += size
        large = Counter({name: size for name, size in layers.items() if name and size > smallest_shown})
        # If this depth has too many layers, the previous depth's list is kept. But a list of one or two layers says too
        # little, and is replaced by the largest layers at this depth.
        if len(large) > _MOST_LAYERS and len(shown) > 2:
            break
        shown = Counter(dict(large.most_common(_MOST_LAYERS)))
    return shown + Counter({OTHER_LAYERS: peak.total() - shown.total()})


def _megabytes(sizes: Counter[str]) -> dict[str, float]:
    """Convert sizes from bytes, put the largest first, and drop those that are 0."""
    return {name: size / 1e6 for name, size in sizes.most_common() if size}


def _memory_on(gpu: Gpu, replay: Replay) -> GpuEstimate:
    """Make an estimate that holds the replayed call's memory, and whether that fits on the GPU."""
    bytes_by_kind = Counter({use.kind: replay.bytes_of(use.kind) for use in replay.peak})
    return GpuEstimate(
        gpu=gpu.name,
        memory_mb=replay.peak.total() / 1e6,
        needed_mb=_needed_bytes(replay) / 1e6,
        capacity_mb=_capacity_bytes(gpu) / 1e6,
        fits=_needed_bytes(replay) <= _capacity_bytes(gpu),
        memory_by_kind=_megabytes(bytes_by_kind),
        memory_by_layer=_megabytes(_by_layer(replay.peak)),
    )


def _why_no_time(case: Case, gpu: Gpu, replay: Replay) -> str | None:
    """Say why the case gets no estimate of its time on this GPU, or return None if it gets one."""
    # These are the names of operators, or of other work, whose cost has no formula.
    if replay.unknown:
        return f"Its time on a GPU is not estimated, as there is no cost for {', '.join(sorted(replay.unknown))}."
    if trains_3d_convolutions(replay.kernels, gpu):
        return "Training 3D convolutions gets no time, as cuDNN's kernels for it vary fivefold. Measure it on the GPU."
    if case.dtype in ("bfloat16", "autocast-bf16", "tf32") and not gpu.is_ampere_or_later:
        return f"GPUs before Ampere have no {case.dtype}, so they get no time. Use `--dtype float16` or autocast."
    return None


def _with_time(estimate: GpuEstimate, gpu: Gpu, replay: Replay) -> GpuEstimate:
    """Add the time of a call to the estimate, and for a video-language model the time of each new token."""
    call = latency_of(replay.kernels, gpu)
    token = latency_of(replay.token_kernels, gpu) if replay.token_kernels else None
    return estimate.but(
        latency_ms=call.ms,
        latency_range=call.range,
        waits_for_launches=call.waits_for_launches,
        token_ms=None if token is None else token.ms,
        token_range=None if token is None else token.range,
    )


def _estimates(case: Case, gpus: Sequence[Gpu], replay: Callable[[Case], Replay]) -> Estimated:
    """Estimate the case on GPUs that would all run the same operators, so that one `replay` serves for them all."""
    case_replay = replay(case)
    largest_batches = _AxisReplays(case, "batch", case_replay, replay).largest(gpus, LARGEST_BATCH)
    most_frames = _most_frames(_AxisReplays(case, "frames", case_replay, replay), gpus)
    estimated = Estimated()
    for gpu in gpus:
        capacity = _capacity_bytes(gpu)
        estimate = _memory_on(gpu, case_replay)
        estimate = estimate.but(largest_batch=largest_batches[capacity], most_frames=most_frames.get(capacity))
        if cause := _why_no_time(case, gpu, case_replay):
            estimated.doubts["estimates"] = cause
        else:
            estimate = _with_time(estimate, gpu, case_replay)
        estimated.estimates.append(estimate)
    return estimated


def _why_no_estimate(case: Case) -> str | None:
    # A "graph" is a model that was given as an ONNX file.
    if lookup(case.model).is_graph or (case.runtime, case.optimize) != ("torch", "none"):
        return "Estimates are for a torch module in plain torch. Leave out --runtime and --optimize."
    if case.mode == "stream":
        return "A stream has no estimate. Use `--mode inference` for one window."
    return None


def _why_replay_failed(error: BaseException) -> str:
    if is_our_refusal(error):
        return f"It has no estimate. {error}"
    return f"It has no estimate, as it does not run on shapes alone. Measure it on the GPU. {describe(error)}"


def estimate_case(case: Case, gpus: Sequence[Gpu]) -> Estimated:
    """Estimate the case on each GPU. What cannot be estimated is None, and a doubt says why."""

    def withheld(cause: str, gpus: Sequence[Gpu] = gpus, *, fits: bool | None = None) -> Estimated:
        return Estimated(estimates=[GpuEstimate(gpu=gpu.name, fits=fits) for gpu in gpus], doubts={"estimates": cause})

    if cause := _why_no_estimate(case):
        return withheld(cause)
    replay_with_flash = cache(replay_case)
    try:
        replay = replay_with_flash(case)
    except NoEstimate as refusal:
        return withheld(str(refusal), fits=False if isinstance(refusal, GrowingState) else None)
    except (Exception, SystemExit) as error:
        return withheld(_why_replay_failed(error))
    if replay.size_doubt:
        return withheld(replay.size_doubt)
    # A model that reads random numbers may choose its layers by them, and one replay then does not stand for all calls.
    if replay.reads_random_numbers:
        cpu_case = on_the_cpu(case)
        if has_random_macs(cpu_case, build_shapes(cpu_case)):
            return withheld(f"It has no estimate. {RANDOM_LAYERS_DOUBT}")

    # GPUs from before Ampere have no flash attention. `flash_mattered` says that the model would run other operators
    # without it, and those GPUs then get a replay of their own.
    older_gpus = [gpu for gpu in gpus if replay.flash_mattered and not gpu.is_ampere_or_later]
    other_gpus = [gpu for gpu in gpus if gpu not in older_gpus]
    groups = []
    if other_gpus:
        groups.append(_estimates(case, other_gpus, replay_with_flash))
    if older_gpus:
        try:
            groups.append(_estimates(case, older_gpus, partial(replay_case, has_flash=False)))
        except (Exception, SystemExit) as error:
            groups.append(withheld(_why_replay_failed(error), older_gpus))
    by_name = {estimate.gpu: estimate for group in groups for estimate in group.estimates}
    # `adding` collects the groups' doubts. The estimates are put back in the order of `gpus`.
    return Estimated().adding(*groups).but(estimates=[by_name[gpu.name] for gpu in gpus])
