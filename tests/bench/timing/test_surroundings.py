"""A model from outside runs as in a plain process: its garbage collector, its threads and its start method."""

import json
import subprocess
import sys

import pytest
from helpers import commit, write

from framecost.bench.timing.effort import EFFORTS, Effort
from framecost.bench.timing.rare_costs import PlainLoop

NETS = """
import gc, multiprocessing, pathlib, time, torch
def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
class Net(torch.nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act, self.calls = act, 0
    def forward(self, x):
        self.calls += 1
        self.act(self.calls)
        return x + 1
def report(calls):
    if calls == 3:
        state = gc.isenabled(), len(gc.get_objects()), multiprocessing.get_start_method()
        pathlib.Path("surroundings").write_text(repr(state))
    pathlib.Path("threads").write_text(str(torch.get_num_threads()))
def reports(): return Net(report)
def sets_threads():
    torch.set_num_threads(1)
    return Net(report)
def sets_threads_in_calls(): return Net(lambda calls: torch.set_num_threads(1))
def from_a_loader():
    loader = torch.utils.data.DataLoader([torch.ones(3, 2, 8, 8)], num_workers=1, collate_fn=lambda b: torch.stack(b))
    return torch.nn.Conv3d(3, 1, 1), (next(iter(loader)),)
def build(): return Net(lambda calls: spin(0.004 + COST * (calls % 5 == 0)))
"""
INPUT = ["--device", "cpu", "--frames", 2, "--size", 8, "--json"]


@pytest.fixture
def run(cli, monkeypatch):
    monkeypatch.setitem(EFFORTS, "quick", Effort(2, 0.05, 10, 0.01, loop_calls=30))
    write({"nets.py": f"COST = 0.04{NETS}"})
    return lambda *words: json.loads(cli("run", *words, *INPUT, "--effort", "quick", "--out", "out").out)


def test_the_collector_and_the_start_method_are_those_of_a_plain_process(run, tmp_path):
    run("nets.py:reports", "--threads", 1)
    is_enabled, objects, method = eval((tmp_path / "surroundings").read_text())
    subprocess.run([sys.executable, "-c", "import nets; nets.report(3)"], check=True)
    _, plain_objects, plain_method = eval((tmp_path / "surroundings").read_text())
    # A collection takes as long as it has objects to visit.
    assert (is_enabled, objects, method) == (True, pytest.approx(plain_objects, rel=0.15), plain_method)


def test_the_recorded_threads_are_those_that_ran(run, tmp_path):
    overruled, refused = run("nets.py:sets_threads", "nets.py:sets_threads_in_calls", "--threads", 2)
    assert (overruled["threads"], (tmp_path / "threads").read_text()) == (2, "2")
    assert (refused["status"], refused["latency_ms"]) == ("unsupported", None)


def test_a_factory_may_use_a_loader_that_cannot_be_pickled(cli):
    write({"nets.py": NETS})
    assert json.loads(cli("count", "nets.py:from_a_loader", "--json").out)["macs"] == 3 * 2 * 8 * 8


def test_throughput_follows_the_mean_and_the_table_shows_it(run, tmp_path):
    (row,) = run("nets.py:build", "--threads", 1)
    assert row["mean_ms"] / row["latency_ms"] == pytest.approx(3, rel=0.1)
    assert row["clips_per_s"] == pytest.approx(1000 / row["mean_ms"])
    assert f"(mean {row['mean_ms']:.1f})" in (tmp_path / "out/report.md").read_text()


def test_slow_calls_that_waited_for_another_threads_core_are_no_cost():
    samples = [10, 10, 10, 10, 50] * 12
    assert PlainLoop(samples, [0] * 60).is_uneven()
    assert not PlainLoop(samples, [sample - 10 for sample in samples]).is_uneven()


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after", "verdict"), [(0, 0.04, "slower"), (0.04, 0, "faster")])
def test_the_gate_judges_a_cost_in_every_fifth_call(cli, before, after, verdict):
    commit({"nets.py": f"COST = {before}{NETS}"})
    write({"nets.py": f"COST = {after}{NETS}"})
    done = cli("gate", "nets.py:build", "--base", "main", "--threshold", "20%", *INPUT)
    gate = json.loads(done.out)[0]["gate"]
    assert (done.status, gate["verdict"], gate["time"]["verdict"]) == (int(after > before), verdict, "unchanged")
    assert gate["mean"]["ratio"] == pytest.approx((4 + 200 * after) / (4 + 200 * before), rel=0.1)


@pytest.mark.slow
def test_a_small_block_that_pins_the_heap_is_no_growth_in_memory(cli):
    source = """
import torch
class Net(torch.nn.Module):
    kept = []
    def forward(self, x):
        for step in range(1, 9):
            y = x.new_ones(step * 500_000) + x.mean()
            if KEEPS and len(self.kept) < 64:
                self.kept.append(bytearray(18_000))
        return y[:1]
def build(): return Net()
"""
    commit({"nets.py": f"KEEPS = False{source}"})
    write({"nets.py": f"KEEPS = True{source}"})
    (row,) = json.loads(cli("gate", "nets.py:build", "--base", "main", "--threshold", "50%", *INPUT).out)
    assert row["gate"]["increases"] == []
    # Three arrays of up to 16 MB are alive at once, and the blocks add 1.2 MB.
    assert row["resident_mb"] == pytest.approx(row["gate"]["base"]["resident_mb"], abs=3)
