import json
from pathlib import Path

import pytest
import torch
from helpers import record, write
from torch import nn

from framecost.bench.planning.presets import shift_variants
from framecost.bench.profiling import profiler
from framecost.bench.profiling.timeline import OUTSIDE_OPERATORS, traffic_of
from framecost.bench.records.case import Case
from framecost.bench.records.profiles import Ceilings, Part, Profile
from framecost.bench.timing import ceilings
from framecost.bench.timing.stopwatch import reorders_in
from framecost.bench.workload.call import Call
from framecost.reports.formats.markdown import render
from framecost.reports.pages.movement import movement
from framecost.reports.pages.profile import profile_report

NET = """
import time, torch
from torch import nn

class Wait(nn.Module):
    def forward(self, x):
        time.sleep(0.03)
        return x.flip(2)

def build():
    return nn.Sequential(nn.Conv3d(3, 16, 3, padding=1, bias=False), nn.ReLU(), Wait())
"""


def test_a_profile_counts_each_part_and_finds_the_slow_layer(cli):
    write({"net.py": NET})
    options = ["--frames", 4, "--size", 16, "--batch", 2, "--effort", "quick", "--trace", "--out", "out", "--json"]
    (row,) = json.loads(cli("profile", "net.py:build", "--device", "cpu", *options).out)
    parts = {(part["layer"], part["operator"]): part for part in row["profile"]["parts"]}
    positions = 2 * 4 * 16 * 16
    maps, clip, weights = 4 * 16 * positions, 4 * 3 * positions, 4 * 16 * 3 * 27
    for place, expected in {
        ("0", "aten::convolution"): ("arithmetic", positions * 16 * 3 * 27, clip + weights, maps),
        ("1", "aten::relu"): ("elementwise", 0, maps, maps),
        ("2", "aten::flip"): ("movement", 0, maps, maps),
    }.items():
        assert tuple(parts[place][key] for key in ("kind", "macs", "bytes_read", "bytes_written")) == expected
        assert parts[place]["ms"] > 0
    assert parts["0", "conversion inside aten::convolution"]["kind"] == "movement"
    assert parts["2", "Python and other libraries"]["ms"] > 29
    assert row["profile"]["lower_bound_ms"] < row["latency_ms"]
    assert set(row["profile"]["ceilings"]["gmacs_per_s"]) == {"float32", "bfloat16", "float16"}
    report = Path("out/report.md").read_text()
    assert "holds it back most: Python" in report and "hardware counters" in report
    assert Path("out/roofline.png").stat().st_size > 10_000
    trace = json.loads(Path("out/trace.json").read_text())
    assert "layer 2" in {event.get("name") for event in trace["traceEvents"]} and "host_name" not in trace
    assert cli("profile", "net.py:build", "--out", "out").status == 2


def test_reorders_are_charged_to_the_running_layer():
    log = """framecost enters a
onednn_verbose,v1,primitive,exec,cpu,reorder,jit:blk,undef,src:f32,,8x64,1.5
framecost enters a.b
onednn_verbose,v1,primitive,exec,cpu,convolution,jit,forward,src:f32,,mb8,9
onednn_verbose,primitive,exec,cpu,reorder,jit:uni,undef,src:f32,,64x64,0.25
framecost leaves
onednn_verbose,v1,primitive,exec,cpu,reorder,jit:blk,undef,src:f32,,8x64,2"""
    assert reorders_in(log) == {"a": 3.5, "a.b": 0.25}


def test_the_shares_follow_from_the_times():
    row = record(macs=4 * 10**9, latency_ms=100, movement_ms=5, conversion_ms=15, ceiling_gmacs_per_s=80)
    assert (row.movement_share, row.ceiling_share) == pytest.approx((0.2, 0.5))


def test_the_movement_study_varies_what_was_not_set():
    shift = Case(model="shift", frames=8, size=112)
    cases, optional = shift_variants([shift, shift.but(model="conv3d")], [])
    assert (len(set(cases)), [case.options["shift"] for case in optional]) == (12 + 1, 4 * ["fused"])
    assert [case.options.get("shift") for case in shift_variants([shift], ["fraction"])[0]] == [
        None,
        "inplace",
        "fused",
    ]
    assert shift_variants([shift.but(options={"shift": "fused"})], ["shift"])[1] == []
    timed = {"latency_ratio": 1.06, "ratio_interval": (1.04, 1.08), "default_options": {"fraction": 0.25}}
    report = render(movement([record("shift", "movement", options={"shift": "inplace"}, **timed)]).document)
    assert "+6.0% (4.0 to 8.0)" in report


def test_the_lower_bound_is_the_slower_of_arithmetic_and_copying():
    traffic = traffic_of(Call(nn.Sequential(nn.Linear(100, 100, bias=False), nn.ReLU()), (torch.ones(50, 100),), {}))
    limits = Ceilings(gmacs_per_s={"float32": 1}, cached_gb_per_s=10, memory_gb_per_s=2, cache_bytes=50_000)
    small_cache = limits.model_copy(update={"cache_bytes": 1})
    # 500,000 macs at 1 G a second, then 20,000 bytes in and 20,000 out at 10 or at 2 GB a second.
    for machine, expected_ms in ((limits, [0.5, 0.004]), (small_cache, [0.5, 0.02])):
        assert [part.bound_ms for part in profiler._parts(traffic, {}, machine, "float32")] == pytest.approx(
            expected_ms
        )


def test_the_profilers_cost_comes_out_of_short_gaps_and_never_out_of_operators():
    times = {("a", "aten::convolution"): 10.0, ("a", OUTSIDE_OPERATORS): 0.5, ("b", OUTSIDE_OPERATORS): 31.0}
    profiler._subtract_profiler_overhead(times, latency_ms=35)
    assert list(times.values()) == [10, 0, 30]
    profiler._split_conversions(times, {"a": 4})
    assert (times["a", "aten::convolution"], times["a", "conversion inside aten::convolution"]) == (6, 4)


def test_ceilings_on_a_fake_clock(monkeypatch):
    monkeypatch.setattr(ceilings, "_seconds", lambda *args, **kwargs: 0.001)
    monkeypatch.setattr(ceilings, "_fastest_product", lambda dtype, device: (100**3, None))
    assert ceilings.product_gmacs_per_s("float32", "cpu") == pytest.approx(1)
    # Out of a 1 MB cache: 4 MB read and 4 MB written in a millisecond.
    assert ceilings.copy_rates(10**6, "cpu")[1] == pytest.approx(8)


@pytest.mark.parametrize(
    ("copying_ms", "busy", "shown"),
    [(75.0, True, False), (75.0, False, False), (18.5, True, False), (18.5, False, True), (35.5, True, True)],
)
def test_parts_that_cannot_be_those_of_the_call_are_withheld(copying_ms, busy, shown):
    limits = Ceilings(gmacs_per_s={"float32": 50}, cached_gb_per_s=10, memory_gb_per_s=2, cache_bytes=1)
    part = Part(layer="a", operator="aten::cat", kind="movement", ms=copying_ms, calls=1)
    profile = Profile(parts=[part], remainder_ms=36.9 - copying_ms, lower_bound_ms=0, ceilings=limits, transfers=[])
    row = record(kind="profile", latency_ms=36.9, ceiling_gmacs_per_s=50, profile=profile, busy=busy)
    report = render(profile_report([row]).document)
    assert (str(copying_ms) in report, "withheld" in report) == (shown, not shown)
