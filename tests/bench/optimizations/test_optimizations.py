import json

import pytest
import torch
from helpers import Apply, case_of, write
from torch import nn

import framecost
from framecost.bench import optimizations
from framecost.bench.counting.cases import counts_of
from framecost.bench.optimizations import Purpose, optimization_named, optimization_names
from framecost.bench.planning.reading import make_suite
from framecost.bench.records.case import Case
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.workload.build import build
from framecost.bench.workload.call import Call

DOUBLING = """
from framecost.bench.optimizations import Prepared, Optimization
from framecost.bench.workload.call import Call
from helpers import Apply
class Twice(Optimization):
    trains = shows_operators = shows_bytes = False
    def prepare(self, call, purpose):
        return Prepared(Call(Apply(lambda: [call(), call()]), (), {}), ["ran twice"])
OPTIMIZATION = Twice()
"""


def prepared(case):
    timeable = ReadyWorkload(case, build(case), [])
    timeable.prepare()
    return timeable


def test_a_new_optimization_is_one_file(cli, tmp_path, monkeypatch):
    write({"optimizations/run_twice.py": DOUBLING})
    monkeypatch.setattr(optimizations, "__path__", [*optimizations.__path__, str(tmp_path / "optimizations")])
    case = Case(model="pool-avg", frames=1, size=16, optimize="run-twice")

    assert make_suite(None, {"optimize": "none,run-twice"}).optimize == ["none", "run-twice"]
    timeable = prepared(case)
    assert (len(timeable.sampler.call()), timeable.setup().optimizations) == (2, ["ran twice"])
    assert not timeable.shows_operators and counts_of(case).bytes_moved is None
    with pytest.raises(framecost.InputError, match="run-twice path is for inference"):
        counts_of(case.but(mode="train"))
    assert "hides the layers" in cli("profile", "pool-avg", "--optimize", "run-twice").err
    assert "or run-twice" in cli("run", "pool-avg", "--optimize", "twice").err


@pytest.mark.parametrize("name", [name for name in optimization_names() if name != "compile"])
@torch.no_grad()
def test_every_optimization_gives_the_plain_output_and_macs(name, monkeypatch):
    plain = Case(model="shift", frames=2, size=16)
    case = plain.but(optimize=name)
    torch.testing.assert_close(prepared(case).prepared.call(), build(plain).call()(), rtol=1e-3, atol=1e-4)
    assert counts_of(case).macs == counts_of(plain).macs


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("error", [0, 1])
def test_a_compiled_model_is_checked(monkeypatch, train, error):
    monkeypatch.setattr(torch, "compile", lambda module: Apply(lambda x, inner: inner(x) + error, module))
    call = Call(nn.Sequential(nn.Linear(8, 8), nn.Dropout()).eval(), (torch.randn(4, 8),), {})
    case = case_of("lstm").but(mode="train" if train else "inference")
    compiler, purpose = optimization_named("compile"), Purpose(case, lambda: None)
    if error:
        with pytest.raises(framecost.InputError, match="output differs"):
            compiler.prepare(call, purpose)
    else:
        assert compiler.prepare(call, purpose).call.module.parts[0] is call.module


SLEEPS_UNLESS_COMPILED = """
import time, torch, torch._inductor.config
# Trying out each set of vector instructions takes longer than compiling the model.
torch._inductor.config.cpp.vec_isa_ok = torch._inductor.config.cpp_cache_precompile_headers = False
class Net(torch.nn.Linear):
    def forward(self, x):
        if not torch.compiler.is_compiling():
            time.sleep(0.05)
        return super().forward(x).relu().flip(1)
def build(): return Net(4, 3), torch.randn(2, 4)
"""


@pytest.mark.slow
def test_the_real_compiler_makes_the_call_that_is_timed(cli):
    write({"net.py": SLEEPS_UNLESS_COMPILED})
    done = cli("run", "net.py:build", "--optimize", "none,compile", "--effort", "quick", "--json")
    plain, compiled = json.loads(done.out)
    assert (done.status, plain["macs"], compiled["macs"]) == (0, 24, 24)
    assert compiled["latency_ms"] < 25 < 50 < plain["latency_ms"]
    assert (plain["compile_s"], plain["bytes_moved"]) == (None, 2 * 6 * 4)
    assert compiled["compile_s"] > 0.1 and (compiled["bytes_moved"], compiled["movement_ms"]) == (None, None)
