"""Every approach over a small grid of T and N. Run with `pytest --benchmark`."""

from functools import cache

import pytest

from framecost.bench.counting.cases import counts_of
from framecost.bench.planning.cases import Request, cases_for
from framecost.bench.planning.plan import baseline_of
from framecost.bench.probing.search import find_behaviour
from framecost.bench.records.measurements import Extras, Outcome, Timing
from framecost.bench.records.record import Run
from framecost.bench.runs.pipeline import blank_record
from framecost.bench.workload.build import build
from framecost.models.registry import entries, lookup

APPROACHES = [name for name, entry in entries().items() if entry.origin == "ours" and not entry.publication]
counts = cache(counts_of)


@pytest.mark.benchmark(max_time=0.5)
@pytest.mark.parametrize("patches", [16, 49], ids="N{}".format)
@pytest.mark.parametrize("frames", [4, 8], ids="T{}".format)
@pytest.mark.parametrize("model", APPROACHES)
def test_approach(benchmark_module, benchmark, model, frames, patches):
    (case,) = cases_for([lookup(model)], Request(frames=frames, patches=patches))
    benchmark.group = f"T={frames}, N={patches}"
    call = build(case).plain

    logits = benchmark_module(call.module, *call.args)

    assert logits.shape == (1, case.classes) and logits.isfinite().all()
    stored = benchmark.extra_info["framecost"]
    memory = Timing(peak_memory_mb=stored["peak_memory_mb"], peak_memory_method=stored["peak_memory_method"])
    record = blank_record(case, Run(**stored["run"])).adding(counts(case), memory)
    if baseline := baseline_of(case):
        record = record.adding(Extras.between(record, counts(baseline), baseline.model))
    # Probing takes longer than timing, so only the first table has its columns.
    if (frames, patches) == (8, 49):
        record = record.adding(find_behaviour(case))
    if hasattr(call.module, "estimate_flow"):
        record = record.adding(Outcome(notes=["Its latency includes estimating the flow, and its macs do not."]))
    benchmark.extra_info["framecost"] = record.model_dump(mode="json", exclude_none=True)
