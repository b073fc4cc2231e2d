"""Compare what a case would cost a GPU on the gate's two sides: its syncs, its kernels, its memory and its fit.

Each side replays the case under CUDA's rules, so the figures have no noise, and need no GPU. No time is estimated.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from framecost.bench.gate.causes import CodeSite, causes_of_rise
from framecost.bench.gate.side import Side
from framecost.bench.planning.gpus import Gpu
from framecost.bench.records.case import Case
from framecost.bench.records.gate import KERNEL_THRESHOLD_PERCENT, GpuComparison, GrownPart
from framecost.bench.records.measurements import Estimated, GpuEstimate
from framecost.bench.workers.terms import CaseFailure

# The most lines that are reported for one quantity.
_LINES_SHOWN = 4
# A line is reported for kernels or memory only if it has this share of the growth of the line that grew most.
_LEAST_SHARE_OF_A_LINE = 0.25
# A search names a commit for them only if it has this share of the whole rise.
_LEAST_SHARE_OF_A_COMMIT = 0.05


@dataclass(frozen=True)
class OnGpu:
    """One side's figures for a case on a GPU. `doubt` says why any of them is unknown."""

    estimate: GpuEstimate
    doubt: str | None = None
    # The syncs, the kernels and the bytes at the peak, each divided among the sites in the model's code.
    by_site: Mapping[str, Mapping[CodeSite, int]] = field(default_factory=dict)
    # This is false if the case's settings have no such figures, as with another runtime than torch.
    applies: bool = True

    @classmethod
    def from_reply(cls, reply: dict[str, Any]) -> Self:
        fields: dict[str, Any] = reply | {"estimate": GpuEstimate(**reply["estimate"])}
        return cls(**fields)

    def figure(self, quantity: str) -> int | None:
        """One of GPU_METRICS as a whole number that is better if lower. So "fits" is 1 if the case does not fit."""
        estimate = self.estimate
        figures = {
            "syncs": estimate.syncs,
            "kernels": estimate.kernels,
            "gpu_memory": None if estimate.memory_mb is None else round(estimate.memory_mb * 1e6),
            "fits": None if estimate.fits is None else int(not estimate.fits),
        }
        return figures[quantity]


def replay_on(side: Side, case: Case, gpus: Sequence[Gpu]) -> list[OnGpu]:
    """Replay the case for each GPU, in a fresh worker, since a replay may leave fake tensors in a model's globals."""
    side.replace_worker()
    try:
        replies = side.call("replay_on_gpus", case.model_dump(), [gpu.model_dump() for gpu in gpus])
    except CaseFailure as failure:
        return [OnGpu(GpuEstimate(gpu=gpu.name), failure.cause) for gpu in gpus]
    return list(map(OnGpu.from_reply, replies))


def differences(before: OnGpu, after: OnGpu, quantities: Iterable[str]) -> dict[str, int]:
    """How much each quantity has risen, of those that are known on both sides."""
    figures = {name: (before.figure(name), after.figure(name)) for name in quantities}
    return {name: new - old for name, (old, new) in figures.items() if old is not None and new is not None}


def clear_changes(before: OnGpu, after: OnGpu, whole_rises: Mapping[str, int]) -> dict[str, int]:
    """The changes between two commits that help to explain the rises since the base.

    Many commits change the kernels or the memory a little, which the gate allows, so small changes are left out.
    """
    changes = {}
    for name, change in differences(before, after, whole_rises).items():
        if change and (name == "syncs" or abs(change) >= _LEAST_SHARE_OF_A_COMMIT * whole_rises[name]):
            changes[name] = change
    return changes


def grown_lines(base: OnGpu, now: OnGpu, quantities: Sequence[str]) -> list[GrownPart]:
    """The working tree's lines that caused the rises in these quantities. A case stops fitting through its memory."""
    grown = []
    for quantity in dict.fromkeys("gpu_memory" if name == "fits" else name for name in quantities):
        if quantity not in base.by_site or quantity not in now.by_site:
            continue
        causes = causes_of_rise(base.by_site[quantity], now.by_site[quantity])
        for where, amount, growth in causes[:_LINES_SHOWN]:
            if quantity == "syncs" or growth >= _LEAST_SHARE_OF_A_LINE * causes[0].growth:
                grown.append(GrownPart(part=where, quantity=quantity, base=amount - growth, now=amount))
    return grown


def compare_on_gpu(base: OnGpu, now: OnGpu, memory_percent: float) -> GpuComparison:
    """Say which figures rose by more than is allowed, and at which lines."""
    allowed_percent = {"syncs": 0, "kernels": KERNEL_THRESHOLD_PERCENT, "gpu_memory": memory_percent, "fits": 0}
    increases = []
    for quantity, percent in allowed_percent.items():
        before = base.figure(quantity)
        after = now.figure(quantity)
        if before is not None and after is not None and 100 * after > (100 + percent) * before:
            increases.append(quantity)
    doubt = None
    if now.applies and now.doubt:
        doubt = f"In the working tree: {now.doubt}"
    elif now.applies and base.doubt:
        doubt = f"At the base: {base.doubt}"
    return GpuComparison(
        base=base.estimate,
        increases=increases,
        grown=grown_lines(base, now, increases),
        memory_threshold=memory_percent / 100,
        doubt=doubt,
    )


def estimates_of(working_tree: Sequence[OnGpu]) -> Estimated:
    """What a record gets of the working tree's figures. Any doubt that concerns the verdict is in the comparison."""
    estimated = Estimated(estimates=[on_gpu.estimate for on_gpu in working_tree])
    for on_gpu in working_tree:
        if on_gpu.doubt and not on_gpu.applies:
            estimated.doubts["estimates"] = on_gpu.doubt
    return estimated
