"""Estimate a case on several GPUs: its memory, whether it fits, how far it could grow, and its time."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial

from framecost.axes import LARGEST_BATCH, MOST_FRAMES
from framecost.bench.counting.cases import RANDOM_LAYERS_DOUBT, has_random_macs
from framecost.bench.counting.memory import Use
from framecost.bench.estimating.capacity import Search
from framecost.bench.estimating.latency import latency_of, trains_3d_convolutions
from framecost.bench.estimating.replay import Replay, on_the_cpu, replay_case
from framecost.bench.host.user_code import describe
from framecost.bench.planning.gpus import Gpu
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Estimated, GpuEstimate
from framecost.bench.workload.build import build_shapes
from framecost.models.registry import lookup

# What the driver, the context and the libraries take, and the caching allocator's gaps. A tenth was too little.
CONTEXT_BYTES, SLACK = 1e9, 1.2
# A replay should take seconds, and little memory.
_MOST_OPERATORS, _MOST_REAL_BYTES = 3000, 60e6
_FRAME_STEPS = (1, 2, 4, 8)
# Frames that add this many times their share of the memory were padded.
_PADDED = 1.5
_MOST_LAYERS, _SMALLEST_SHARE = 12, 0.01
OTHER_LAYERS = "(other)"


def _need(replay: Replay | None) -> float:
    """The bytes that a GPU must have. A size that the model refuses fits nowhere."""
    if replay is None:
        return math.inf
    return SLACK * (replay.peak.total() + replay.workspace_bytes + replay.later_gradient_bytes) + CONTEXT_BYTES


def _capacity(gpu: Gpu) -> float:
    return gpu.memory_mib * 2**20


class _Sizes:
    """Replays of one case at other values of one axis."""

    def __init__(self, case: Case, axis: str, own: Replay, replay: Callable[[Case], Replay]) -> None:
        self._case, self._axis, self._replay = case, axis, replay
        self.own: int = getattr(case, axis)
        self.replays: dict[int, Replay | None] = {self.own: own}
        self._own_replay, self.fixed = own, SLACK * own.bytes_of("weights") + CONTEXT_BYTES

    def need_at(self, size: int) -> float:
        if size not in self.replays:
            try:
                self.replays[size] = self._replay(self._case.but(**{self._axis: size}))
            except (Exception, SystemExit):
                self.replays[size] = None
        return _need(self.replays[size])

    def largest(self, gpus: Sequence[Gpu], most: int, step: int = 1) -> dict[float, int | None]:
        search = Search(self.need_at, {self.own: _need(self._own_replay)}, self.fixed, step, most, self._reach(step))
        return search.largest_in(map(_capacity, gpus))

    def _reach(self, step: int) -> int:
        """The largest size that is quick to replay. A loop over frames or clips has more operators for each."""
        self.need_at(self.own + step)
        own, next_one = self._own_replay, self.replays[self.own + step] or self._own_replay
        by_bytes = _MOST_REAL_BYTES / max(1, next_one.real_bytes - own.real_bytes)
        more_operators = next_one.operators - own.operators
        by_operators = _MOST_OPERATORS / more_operators if more_operators > 0 else math.inf
        return int(max(4 * step, self.own + step * min(by_bytes, by_operators, LARGEST_BATCH)))


def _frame_step(frames: _Sizes) -> int | None:
    """The frames by which the clip grows: the fewest that the model takes without padding them to more.

    It is None if the model takes only one length.
    """
    own_need, taken = frames.need_at(frames.own), []
    for step in _FRAME_STEPS:
        added = frames.need_at(frames.own + step) - own_need
        if added <= _PADDED * step * (own_need - frames.fixed) / frames.own:
            return step
        taken += [step] if added < math.inf else []
    return min(taken, default=None)


def _most_frames(frames: _Sizes, own: Replay, gpus: Sequence[Gpu]) -> dict[float, int | None]:
    if (step := _frame_step(frames)) is None:
        return {}
    most = MOST_FRAMES
    if own.context_share:
        # The model's context is a limit too. It may read its frames in pairs, so this goes by two steps.
        frames.need_at(frames.own + 2 * step)
        added = (longer.context_share - own.context_share) if (longer := frames.replays[frames.own + 2 * step]) else 1
        if added > 0:
            most = min(most, frames.own + 2 * step * int((1 - own.context_share) / added))
    return frames.largest(gpus, most, step)


def _by_layer(peak: Counter[Use]) -> Counter[str]:
    """The peak by layer, as deep in the model as gives a short list."""
    shown: Counter[str] = Counter()
    for depth in range(1, max(use.layer.count(".") for use in peak) + 2):
        layers: Counter[str] = Counter()
        for use, size in peak.items():
            layers[".".join(use.layer.split(".")[:depth])] += size
        large = Counter({name: size for name, size in layers.items() if name and size > _SMALLEST_SHARE * peak.total()})
        if len(large) > _MOST_LAYERS and len(shown) > 2:
            break
        shown = Counter(dict(large.most_common(_MOST_LAYERS)))
    return shown + Counter({OTHER_LAYERS: peak.total() - shown.total()})


def _megabytes(sizes: Counter[str]) -> dict[str, float]:
    return {name: size / 1e6 for name, size in sizes.most_common() if size}


def _memory_on(gpu: Gpu, replay: Replay) -> GpuEstimate:
    kinds = Counter({use.kind: replay.bytes_of(use.kind) for use in replay.peak})
    return GpuEstimate(
        gpu=gpu.name,
        memory_mb=replay.peak.total() / 1e6,
        needed_mb=_need(replay) / 1e6,
        capacity_mb=_capacity(gpu) / 1e6,
        fits=_need(replay) <= _capacity(gpu),
        memory_by_kind=_megabytes(kinds),
        memory_by_layer=_megabytes(_by_layer(replay.peak)),
    )


def _why_no_time(case: Case, gpu: Gpu, replay: Replay) -> str | None:
    if replay.unknown:
        return f"Its time on a GPU is not estimated, as there is no cost for {', '.join(sorted(replay.unknown))}."
    if trains_3d_convolutions(replay.kernels, gpu):
        return "Training 3D convolutions gets no time, as cuDNN's kernels for it vary fivefold. Measure it on the GPU."
    if case.dtype in ("bfloat16", "tf32") and not gpu.is_ampere_or_later:
        return f"GPUs before Ampere have no {case.dtype}, so they get no time. Use `--dtype float16` or autocast."
    return None


def _time_on(gpu: Gpu, replay: Replay) -> dict[str, object]:
    call = latency_of(replay.kernels, gpu)
    found = {"latency_ms": call.ms, "latency_range": call.range, "waits_for_launches": call.waits_for_launches}
    token = latency_of(replay.token_kernels, gpu) if replay.token_kernels else None
    return {**found, "token_ms": token and token.ms, "token_range": token and token.range}


def _estimates(case: Case, gpus: Sequence[Gpu], replay: Callable[[Case], Replay]) -> Estimated:
    """Estimate GPUs that share their rules."""
    own, found = replay(case), Estimated()
    batches = _Sizes(case, "batch", own, replay).largest(gpus, LARGEST_BATCH)
    lengths = _most_frames(_Sizes(case, "frames", own, replay), own, gpus)
    for gpu in gpus:
        estimate = _memory_on(gpu, own).but(
            largest_batch=batches[_capacity(gpu)], most_frames=lengths.get(_capacity(gpu))
        )
        if cause := _why_no_time(case, gpu, own):
            found.doubts["estimates"] = cause
        found.estimates.append(estimate if cause else estimate.but(**_time_on(gpu, own)))
    return found


def _why_no_estimate(case: Case) -> str | None:
    if lookup(case.model).is_graph or (case.runtime, case.optimize) != ("torch", "none"):
        return "Estimates are for a torch module in plain torch. Leave out --runtime and --optimize."
    return "A stream has no estimate. Use `--mode inference` for one window." if case.mode == "stream" else None


def estimate_case(case: Case, gpus: Sequence[Gpu]) -> Estimated:
    """Estimate the case on each GPU. What cannot be estimated is null, and a doubt says why."""
    unknown = [GpuEstimate(gpu=gpu.name) for gpu in gpus]
    if cause := _why_no_estimate(case):
        return Estimated(estimates=unknown, doubts={"estimates": cause})
    with_flash = cache(replay_case)
    try:
        flash_matters = with_flash(case).flash_mattered
    except (Exception, SystemExit) as error:
        cause = f"It has no estimate, as it does not run on shapes alone. Measure it on the GPU. {describe(error)}"
        return Estimated(estimates=unknown, doubts={"estimates": cause})
    if with_flash(case).draws_numbers and has_random_macs(here := on_the_cpu(case), build_shapes(here)):
        return Estimated(estimates=unknown, doubts={"estimates": f"It has no estimate. {RANDOM_LAYERS_DOUBT}"})
    older = [gpu for gpu in gpus if flash_matters and not gpu.is_ampere_or_later]
    others = [gpu for gpu in gpus if gpu not in older]
    parts = [_estimates(case, others, with_flash)] if others else []
    parts += [_estimates(case, older, partial(replay_case, has_flash=False))] if older else []
    by_name = {estimate.gpu: estimate for part in parts for estimate in part.estimates}
    return Estimated().adding(*parts).but(estimates=[by_name[gpu.name] for gpu in gpus])
