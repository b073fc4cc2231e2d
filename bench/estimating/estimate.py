"""Estimate a case on several GPUs: its memory, whether it fits, its largest batch and clip, and its time.

No GPU is needed. Each figure comes from a "replay", which runs the case on shapes alone, under CUDA's rules.

A replay's `peak` counts the bytes at the call's peak by `MemoryUse`, which is a kind of memory, such as "weights", with
a layer's name. Its `kernels` are those that the call would launch. `but` copies an object with some fields changed.
"""

import gc
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from framecost.bench.counting.memory import MemoryUse
from framecost.bench.estimating.capacity import Limit
from framecost.bench.estimating.gpu_work import ReplayedGroup, by_line, replays_for, why_no_replay, why_replay_failed
from framecost.bench.estimating.latency import latency_of, trains_3d_convolutions
from framecost.bench.estimating.limits import largest_batches, most_frames, needed_bytes
from framecost.bench.estimating.model_state import GrowingState
from framecost.bench.estimating.replay import Replay, ReplayOptions, replay_case
from framecost.bench.estimating.side_by_side import has_spare_core, side_by_side
from framecost.bench.planning.gpus import Gpu
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Estimated, GpuEstimate, LimitName
from framecost.models.registry import is_outside, lookup

# The breakdown of memory names at most this many layers, each with more than this share of the peak.
_MOST_LAYERS = 12
_SMALLEST_SHARE = 0.01
# The breakdown puts all the remaining memory under this name.
OTHER_LAYERS = "(other)"
# Computing the masks and tables of positions for a long clip would take a third of a search's time. No model of our
# registry needs their values, so for those models a search computes no constant of this many bytes.
_LARGEST_CONSTANT_IN_A_SEARCH = 1e6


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


def _work_of(replay: Replay) -> dict[str, Any]:
    """An estimate's fields for the kernels and the syncs."""
    return {
        "kernels": replay.kernels.total(),
        "syncs": replay.syncs.total(),
        "kernels_by_line": by_line(replay.kernels_by_site),
        "syncs_by_line": by_line(replay.syncs),
    }


def _megabytes(sizes: Counter[str]) -> dict[str, float]:
    """Convert sizes from bytes, put the largest first, and drop those that are 0."""
    return {name: size / 1e6 for name, size in sizes.most_common() if size}


def exact_figures_on(gpu: Gpu, replay: Replay) -> GpuEstimate:
    """Make an estimate that holds the replayed call's syncs, kernels and memory, and whether that fits on the GPU."""
    bytes_by_kind = Counter({kind: replay.bytes_of(kind) for kind in dict.fromkeys(use.kind for use in replay.peak)})
    return GpuEstimate(
        gpu=gpu.name,
        memory_mb=replay.peak.total() / 1e6,
        # The GPU needs more than the tensors' peak: the allocator's gaps, cuDNN's workspace and the CUDA context.
        needed_mb=needed_bytes(replay) / 1e6,
        capacity_mb=_capacity_bytes(gpu) / 1e6,
        fits=needed_bytes(replay) <= _capacity_bytes(gpu),
        memory_by_kind=_megabytes(bytes_by_kind),
        memory_by_layer=_megabytes(_by_layer(replay.peak)),
        **_work_of(replay),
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


def _find_limits(
    case: Case, capacities: list[float], case_replay: Replay, options: ReplayOptions
) -> tuple[dict[float, Limit], dict[float, Limit]]:
    """Map each capacity to its largest batch, and to its most frames."""
    # No model is alive now. Freezing keeps each later collection from visiting the libraries that the model imported.
    gc.collect()
    gc.freeze()
    # Only a video-language model has a context. Its replays at other sizes skip repeated layers, and the searches
    # compare them with one at the case's size that does so too.
    start = replay_case(case, options) if case_replay.context_share else case_replay
    find_batches = partial(largest_batches, case, start, options, capacities)
    find_lengths = partial(most_frames, case, start, options, capacities)
    # A user's weights and any real inputs would take this machine's memory twice.
    if lookup(case.model).origin != "user" and not case_replay.real_bytes and has_spare_core():
        return side_by_side(find_batches, find_lengths)
    return find_batches(), find_lengths()


def _estimates(case: Case, gpus: Sequence[Gpu], case_replay: Replay, options: ReplayOptions) -> Estimated:
    """Make the full estimates from the case's own replay. `options` are for its replays at other sizes."""
    capacities = [_capacity_bytes(gpu) for gpu in gpus]
    batches, lengths = _find_limits(case, capacities, case_replay, options)
    estimated = Estimated()
    for gpu, capacity in zip(gpus, capacities, strict=True):
        limits: dict[LimitName, Limit] = {"largest_batch": batches[capacity], "most_frames": lengths[capacity]}
        estimate = exact_figures_on(gpu, case_replay).but(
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


def _withheld(cause: str, gpus: Sequence[Gpu], **known: Any) -> Estimated:
    """Make estimates that have only the `known` fields, with the cause as their doubt."""
    return Estimated(estimates=[GpuEstimate(gpu=gpu.name, **known) for gpu in gpus], doubts={"estimates": cause})


def _is_in_our_registry(case: Case) -> bool:
    names = filter(None, [case.model, case.backbone])
    return lookup(case.model).origin != "user" and not any(map(is_outside, names))


def _estimates_of_group(case: Case, group: ReplayedGroup) -> Estimated:
    """Estimate the case on GPUs that would all run the same operators."""
    gpus, has_flash, outcome = group
    if not isinstance(outcome, Replay):
        # A model that keeps more memory with every call fills any GPU in the end. After other failures it is unknown.
        keeps_growing = isinstance(outcome, GrowingState)
        return _withheld(why_replay_failed(outcome), gpus, fits=False if keeps_growing else None)
    # This says why the replayed weights may differ in size from the checkpoint's, as for an unknown quantisation.
    if outcome.size_doubt:
        return _withheld(outcome.size_doubt, gpus)
    if outcome.values_needed_at:
        # Its memory and time may depend on the values, and a larger size cannot be run to find its limits.
        cause = "It does not run on shapes alone, so only its syncs and kernels are counted. Measure it on the GPU."
        return _withheld(f"{cause} {outcome.values_needed_at}", gpus, **_work_of(outcome))
    options = ReplayOptions(has_flash=has_flash, peak_only=True, may_start_late=outcome.state_grew)
    if _is_in_our_registry(case):
        options = options._replace(largest_constant_bytes=_LARGEST_CONSTANT_IN_A_SEARCH)
    return _estimates(case, gpus, outcome, options)


def estimate_case(case: Case, gpus: Sequence[Gpu]) -> Estimated:
    """Estimate the case on each GPU. What cannot be estimated is None, and a doubt says why."""
    if cause := why_no_replay(case):
        return _withheld(cause, gpus)
    groups = [_estimates_of_group(case, group) for group in replays_for(case, gpus)]
    by_name = {estimate.gpu: estimate for group in groups for estimate in group.estimates}
    # `adding` collects the groups' doubts. The estimates are put back in the order of `gpus`.
    return Estimated().adding(*groups).but(estimates=[by_name[gpu.name] for gpu in gpus])
