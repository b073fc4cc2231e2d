"""Peak memory, the kernels that ran, and the allocator."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import FORMAT_1, Apply, stored_rows, write
from torch import nn

import framecost
from framecost.bench.planning.cases import Request, cases_for
from framecost.bench.planning.presets import SMALL_BATCH, SMALL_SIZE, preset_models
from framecost.bench.timing.effort import EFFORTS, Effort
from framecost.bench.timing.first_calls import inspect_first_calls
from framecost.bench.workload.build import build
from framecost.models.registry import select

MB = 250_000


@torch.no_grad()
def inspected(module, *args, held_mb=0):
    return inspect_first_calls(partial(module, *args), module, held_mb * 10**6, 3)


def test_the_peak_is_what_is_held_plus_the_most_that_is_alive_at_once():
    def forward():
        first = torch.empty(3 * MB)
        second = torch.empty(2 * MB)
        del first
        return second, torch.empty(MB)

    assert inspected(Apply(forward), held_mb=7).peak_memory_mb == 7 + 3 + 2


def test_a_cache_that_the_first_call_leaves_counts_beside_the_next_calls_work():
    cache = {}

    def forward():
        torch.empty(3 * MB)
        if not cache:
            cache["table"] = torch.empty(2 * MB)

    assert inspected(Apply(forward)).peak_memory_mb == 2 + 3


def test_a_state_that_is_replaced_counts_twice_and_no_more(capfd):
    module = Apply(lambda: setattr(module, "state", module.state.clone()))
    module.state = torch.empty(MB)
    assert (inspected(module, held_mb=1).peak_memory_mb, capfd.readouterr().err) == (2, "")


def test_torchs_slow_kernel_is_named_and_its_scratch_counts():
    found = inspected(nn.Conv3d(4, 4, 3, padding=1, bias=False), torch.ones(1, 4, 4, 16, 16))
    # The output, and the input unfolded into 27 taps.
    assert (found.slow_kernel, found.peak_memory_mb) == ("slow_conv3d", 4 * 4 * 4 * 16 * 16 * (1 + 27) / 1e6)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("kernel", "batch"), [(3, 2), (1, 1)], ids=["oneDNN's kernel", "a plain product"])
def test_other_convolutions_are_not_marked(kernel, batch):
    assert inspected(nn.Conv3d(4, 4, kernel), torch.ones(batch, 4, 4, 16, 16)).slow_kernel is None


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("name", sorted({*preset_models("small", [], print), *preset_models("modern", [], print)}))
def test_no_row_of_the_default_tables_gets_a_slow_kernel(name, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    (case,) = cases_for(select([name]), Request(device="cpu"))
    workload = build(case.but(size=SMALL_SIZE, batch=SMALL_BATCH))
    assert inspected(workload.plain.module, *workload.plain.args).slow_kernel is None


LARGE = """
import torch
class Net(torch.nn.Module):
    def forward(self, clip):
        return clip.new_ones(10_000_000)
def build(): return Net()
"""


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs glibc")
def test_the_allocator_is_an_axis_that_changes_page_faults_and_not_the_peak(cli, monkeypatch):
    monkeypatch.setitem(EFFORTS, "quick", Effort(2, 0, 10, 0.01))
    write({"large.py": LARGE})
    options = ["--frames", 1, "--size", 10, "--device", "cpu", "--effort", "quick", "--out", "out", "--json"]
    keep, system = json.loads(cli("run", "large.py:build", "--allocator", "keep,system", *options).out)
    # 40 MB is above glibc's highest threshold, and takes 20 faults even with huge pages.
    assert keep["page_faults"] < 19 <= system["page_faults"]
    assert keep["peak_memory_mb"] == system["peak_memory_mb"] == (40_000_000 + 4 * 300) / 1e6
    assert 39 < system["resident_mb"] < 60
    assert "Speed-up by allocator" in Path("out/report.md").read_text()


def test_the_first_releases_records_say_how_they_were_measured():
    for sample in (path for path in FORMAT_1.iterdir() if path.is_dir()):
        for stored, row in zip(stored_rows(sample), framecost.load(sample).itertuples(), strict=True):
            assert row.allocator == ("keep" if stored["optimize"] == "tuned" else "system")
            if stored["peak_memory_mb"]:
                assert (row.peak_memory_method, row.resident_mb) == ("resident", stored["peak_memory_mb"])
            if stored["latency_ratio"]:
                assert (row.ratio_method, row.latency_ratio) == ("whole calls", stored["latency_ratio"])
