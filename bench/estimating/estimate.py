"""Estimate a case on several GPUs: its memory, whether it fits, its largest batch and clip, and its time.

No GPU is needed. Each figure comes from a "replay", which runs the case on shapes alone, under CUDA's rules.

A replay's `peak` counts the bytes at the call's peak by `MemoryUse`, which is a kind of memory, such as "weights", with
a layer's name. Its `kernels` are those that the call would launch. `but` copies an object with some fields changed.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial

from framecost.bench.counting.cases import RANDOM_LAYERS_DOUBT, has_random_macs
from framecost.bench.counting.memory import MemoryUse
from framecost.bench.estimating.capacity import Limit
from framecost.bench.estimating.latency import latency_of, trains_3d_convolutions
from framecost.bench.estimating.limits import largest_batches, most_frames, needed_bytes
from framecost.bench.estimating.model_state import GrowingState, NoEstimate
from framecost.bench.estimating.replay import Replay, on_the_cpu, replay_case
from framecost.bench.host.user_code import describe, is_our_refusal
from framecost.bench.planning.gpus import Gpu
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Estimated, GpuEstimate, LimitName
from framecost.bench.workload.build import build_shapes
from framecost.models.registry import lookup

# The breakdown of memory names at most this many layers, each with more than this share of the peak.
_MOST_LAYERS = 12
_SMALLEST_SHARE = 0.01
# The breakdown puts all the remaining memory under this name.
OTHER_LAYERS = "(other)"


def _capacity_bytes(gpu: Gpu) -> float:
    return gpu.memory_mib * 2**20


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
        needed_mb=needed_bytes(replay) / 1e6,
        capacity_mb=_capacity_bytes(gpu) / 1e6,
        fits=needed_bytes(replay) <= _capacity_bytes(gpu),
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


def _estimates(case: Case, gpus: Sequence[Gpu], replay: Callable[..., Replay]) -> Estimated:
    """Estimate the case on GPUs that would all run the same operators, so that one `replay` serves for them all."""
    case_replay = replay(case)
    capacities = [_capacity_bytes(gpu) for gpu in gpus]
    batches = largest_batches(case, case_replay, replay, capacities)
    lengths = most_frames(case, case_replay, replay, capacities)
    estimated = Estimated()
    for gpu, capacity in zip(gpus, capacities, strict=True):
        limits: dict[LimitName, Limit] = {"largest_batch": batches[capacity], "most_frames": lengths[capacity]}
        estimate = _memory_on(gpu, case_replay).but(
            largest_batch=batches[capacity].size,
            most_frames=lengths[capacity].size,
            limited_by={name: limit.limited_by for name, limit in limits.items()},
        )
        for name, limit in limits.items():
            if limit.doubt:
                estimated.doubts[name] = f"It gets no {name.replace('_', ' ')}, as {limit.doubt}."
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
