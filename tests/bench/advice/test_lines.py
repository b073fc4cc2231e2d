"""Time outside torch goes to the line that spent it. The clock here moves only when a model calls `spend`."""

import linecache
import time

import numpy as np
import pytest
import torch
from helpers import Apply

from framecost.bench.advice.fixes import all_fixes
from framecost.bench.advice.lines import lines_of, long_python_share
from framecost.bench.advice.recording import record
from framecost.bench.workload.call import Call

NOW = [0.0]
# This stands for a library's function. It is compiled from a string, so it is not the user's code.
spend = eval("lambda seconds: NOW.append(NOW[-1] + seconds)")


@pytest.fixture(autouse=True)
def scripted_clock(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: NOW[-1])


def traced(forward):
    with torch.no_grad():
        trace, _ = record(Call(Apply(forward).eval(), (torch.ones(4),), {}), "cpu")
        return trace.observe(lambda: 0)


def table():
    numbers = np.array([spend(1) or 0 for _ in range(4)])
    return torch.FloatTensor(numbers)


def test_each_line_gets_the_time_that_it_spent_outside_torch():
    def forward(x):
        spend(1)
        x = x + table()
        x = (x.exp(), spend(2))[0]
        spend(3)
        return x

    trace = traced(forward)
    ms = {
        linecache.getline(__file__, int(line.where.rpartition(":")[2])).strip(): line.ms
        for line in lines_of(trace, latency_ms=100)
        if line.ms
    }
    assert ms == {
        "spend(1)": 10,
        "numbers = np.array([spend(1) or 0 for _ in range(4)])": 40,
        "x = (x.exp(), spend(2))[0]": 20,
        "spend(3)": 30,
    }
    assert long_python_share(trace) == pytest.approx(1, abs=1e-3)


def test_a_cache_saves_the_time_that_builds_its_tensor_and_no_other():
    def forward(x):
        x = x + table()
        spend(3)
        return x + torch.arange(4)

    trace = traced(forward)
    edits = all_fixes()["rebuilt constant"](trace)
    cached = trace.edited({step: new for edit in edits for step, new in edit.replacements.items()})
    assert (trace.python_s(), cached.python_s()) == (7, 3)
