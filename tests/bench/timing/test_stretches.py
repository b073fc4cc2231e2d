"""Finding and timing the work that two models share."""

import json
from itertools import count
from pathlib import Path

import pytest
import torch
from helpers import Apply, write
from torch import nn

from framecost.bench.host.devices import DEVICES
from framecost.bench.timing import rounds
from framecost.bench.timing.shared_clock import shared_stretches
from framecost.bench.timing.stopwatch import OperatorClock
from framecost.bench.timing.stretches import EventClock, HostClock, Marks, signatures

IMAGE = torch.ones(2, 4, 6, 6)


def signatures_of(module, x=IMAGE):
    operators = OperatorClock(lambda: 0)
    marks = Marks(module, lambda: len(operators.work))
    with marks.in_place():
        return tuple(signatures(operators.work, marks.around(lambda: operators.run(lambda: module(x)))))


def test_work_is_matched_by_what_runs_and_not_by_names_or_weights():
    plain = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU())
    wrapped = Apply(lambda x, a, b: b(a(x).roll(1, 0)), nn.Conv2d(4, 4, 1), nn.ReLU())
    # Stretches 1 and 3 are the two layers. The roll is stretch 2.
    assert shared_stretches(signatures_of(wrapped), signatures_of(plain)) == [(1, 1), (3, 3)]


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (nn.Conv2d(4, 4, 3, padding=2, dilation=2), IMAGE),
        (nn.Conv2d(4, 4, 3, padding=1), IMAGE[:1]),
        (nn.Conv2d(4, 4, 3, padding=1), IMAGE.to(memory_format=torch.channels_last)),
        (nn.Conv2d(4, 4, 3, padding=1).double(), IMAGE.double()),
    ],
    ids=["settings", "shape", "strides", "dtype"],
)
def test_other_work_is_not_shared(layer, x):
    assert shared_stretches(signatures_of(layer, x), signatures_of(nn.Conv2d(4, 4, 3, padding=1))) == []


def test_the_layers_are_handed_back_with_any_forward_of_their_own():
    module = nn.Sequential(nn.ReLU(), nn.ReLU())
    own = module[0].forward = lambda x: -x
    with Marks(module, int).in_place():
        assert not module(IMAGE).any()
    assert module[0].forward is own and "forward" not in vars(module[1])


def test_the_cost_of_a_reading_is_taken_out_of_each_stretch():
    clock = HostClock()
    clock.cost_ms = 1
    assert clock.stretches_ms([0, 0.005, 0.0055]) == pytest.approx([4, 0])


def test_on_cuda_a_call_waits_for_the_device_only_at_its_end(monkeypatch):
    ticks, waits = count(), []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = next(ticks) ** 2

        def synchronize(self):
            waits.append(self.at)

        def elapsed_time(self, end):
            assert waits
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    clock, layer = EventClock(DEVICES["cuda"]), nn.ReLU()
    marks = Marks(layer, clock.read)
    with marks.in_place():
        assert (list(clock.stretches_ms(marks.around(lambda: layer(IMAGE)))), waits) == ([1, 3, 5], [9])


# Waits stand in for work, so that the times are known: the baseline takes 80 ms.
PLANTED = """
import time, torch
class Layer(torch.nn.Module):
    def __init__(self, seconds, work=torch.relu):
        super().__init__()
        self.seconds, self.work = seconds, work
    def forward(self, x):
        time.sleep(self.seconds if type(x) is torch.Tensor and x.dtype == torch.float32 else 0)
        return self.work(x)
def base(seconds=0.02): return torch.nn.Sequential(*(Layer(seconds) for _ in range(4)))
def added(): return base().append(Layer(0.04, torch.tanh))
def slowed(): return base(0.04)
"""


def test_both_sorts_of_slowdown_in_a_users_model_come_out_right(cli, monkeypatch):
    monkeypatch.setitem(rounds.EFFORTS, "quick", rounds.Effort(3, 1, 10, 0.01))
    write({"nets.py": PLANTED})
    models = ["nets.py:added", "nets.py:slowed", "--baseline", "nets.py:base"]
    done = cli("table", *models, "--frames", 2, "--size", 8, "--effort", "quick", "--out", "out", "--json")
    added, slowed, _ = json.loads(done.out)
    assert added["shared_layers_ratio"] == pytest.approx(1.5, rel=0.2) == added["whole_call_ratio"]
    assert slowed["shared_layers_ratio"] == pytest.approx(1, rel=0.2)
    assert (slowed["ratio_method"], slowed["latency_ratio"]) == ("whole calls", pytest.approx(2, rel=0.2))
    assert "slowed: Its ratio is that of whole calls" in Path("out/report.md").read_text()
