"""In a worker of one of the gate's sides, replay a case under CUDA's rules, and describe its costs as plain data."""

import linecache
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from framecost.bench.estimating.cuda_attention import NoCudaKernel
from framecost.bench.estimating.estimate import exact_figures_on
from framecost.bench.estimating.gpu_work import replays_for, why_no_replay, why_replay_failed
from framecost.bench.estimating.model_state import GrowingState
from framecost.bench.estimating.replay import Replay
from framecost.bench.estimating.sites import Site, SourceLine
from framecost.bench.gate.causes import CodeLine, CodeSite
from framecost.bench.planning.gpus import Gpu
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import GpuEstimate


def _code_line(line: SourceLine) -> CodeLine:
    text, text_above = (linecache.getline(line.file, number).strip() for number in (line.number, line.number - 1))
    return CodeLine(str(line), text, text_above)


def _code_site(site: Site) -> CodeSite:
    return CodeSite(site.operator, site.where(), tuple(map(_code_line, site.lines)))


def _with_text(amounts: Mapping[Site, int]) -> dict[CodeSite, int]:
    return {_code_site(site): amount for site, amount in amounts.items()}


def _peak_by_site(replay: Replay) -> dict[CodeSite, int]:
    """The bytes at the peak. Those that no operator has allocated, such as the weights, are named by their kind."""
    sizes: Counter[CodeSite] = Counter()
    for use, size in (+replay.peak).items():
        sizes[_code_site(use.site) if isinstance(use.site, Site) else CodeSite("", f"the {use.kind}")] += size
    return dict(sizes)


def _on_gpu(gpu: Gpu, outcome: Replay | BaseException) -> dict[str, Any]:
    if not isinstance(outcome, Replay):
        # After one of these errors, the case is known not to run on that GPU for long, or not at all.
        fits = False if isinstance(outcome, GrowingState | NoCudaKernel) else None
        return {"estimate": GpuEstimate(gpu=gpu.name, fits=fits).model_dump(), "doubt": why_replay_failed(outcome)}
    estimate = exact_figures_on(gpu, outcome)
    if outcome.size_doubt:
        estimate = GpuEstimate(gpu=gpu.name, syncs=estimate.syncs, kernels=estimate.kernels)
    by_site = {
        "syncs": _with_text(outcome.syncs),
        "kernels": _with_text(outcome.kernels_by_site),
        "gpu_memory": _peak_by_site(outcome),
    }
    return {"estimate": estimate.model_dump(), "doubt": outcome.size_doubt, "by_site": by_site}


def replay_on_gpus(case: Case, gpus: Sequence[Gpu]) -> list[dict[str, Any]]:
    """Give the fields of an `OnGpu` for each GPU, in their order."""
    if cause := why_no_replay(case):
        return [{"estimate": {"gpu": gpu.name}, "doubt": cause, "applies": False} for gpu in gpus]
    outcomes = {gpu: group.outcome for group in replays_for(case, gpus) for gpu in group.gpus}
    return [_on_gpu(gpu, outcomes[gpu]) for gpu in gpus]
